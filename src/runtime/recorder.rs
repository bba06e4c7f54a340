//! Rings for users' own kernels: one for each block on each stream.

use crate::device::Device;
use crate::drain::{Command, Source};
use crate::gpu::STREAM_PER_THREAD;
use crate::runtime::Runtime;
use crate::{Result, os};
use cclscope_capture::{Owner, abi};
use std::sync::Arc;

/// The rings of a stream share this much.
const STREAM_BYTES: usize = 16 << 20;
const MOST_BLOCKS: u32 = STREAM_BYTES as u32 / abi::CCLSCOPE_MIN_RING_BYTES;
const LARGEST_RING_BYTES: usize = 1 << 20;
/// We can't tell when a stream's last kernel is over, so its rings are never used again.
const PROCESS_BYTES: usize = 512 << 20;

#[derive(Default)]
pub struct Recorders {
    streams: Vec<Stream>,
    pinned: usize,
}

struct Stream {
    /// Its device, its handle, and its thread if it is a thread's own.
    key: (u32, usize, u32),
    rings: u64,
    blocks: u32,
}

impl Recorders {
    pub fn get(
        &mut self,
        runtime: &Runtime,
        device: &Arc<Device>,
        stream: usize,
        blocks: u32,
    ) -> Result<abi::cclscope_recorder> {
        if blocks > MOST_BLOCKS {
            runtime.warn("blocks", format!("a kernel has {blocks} blocks: only the first {MOST_BLOCKS} record"));
        }
        let blocks = blocks.clamp(1, MOST_BLOCKS).next_power_of_two();
        let key = (device.meta.id, stream, if stream == STREAM_PER_THREAD { os::thread_id() } else { 0 });
        let number = self.streams.iter().position(|stream| stream.key == key).unwrap_or(self.streams.len());
        if self.streams.get(number).is_none_or(|stream| stream.blocks < blocks) {
            let ring = (STREAM_BYTES / blocks as usize).min(LARGEST_RING_BYTES);
            if self.pinned + ring * blocks as usize > PROCESS_BYTES {
                runtime.warn(
                    "streams",
                    format!("recorders have pinned {} MiB: further streams record nothing", self.pinned >> 20),
                );
                return Ok(abi::cclscope_recorder::default());
            }
            let mut source = Source::new(device.clone(), &vec![ring; blocks as usize], None)?;
            self.pinned += ring * blocks as usize;
            let writers = source.add_rings(runtime, Owner::Blocks { stream: number as u32 }, blocks as usize);
            // SAFETY: a `cclscope_ring` is three integers with no padding.
            let rings = device
                .gpu
                .upload(unsafe { std::slice::from_raw_parts(writers.as_ptr().cast(), size_of_val(&writers[..])) })?;
            runtime.command(Command::Add(source));
            runtime.start_using(device);
            self.streams.splice(number..self.streams.len().min(number + 1), [Stream { key, rings, blocks }]);
        }
        let stream = &self.streams[number];
        Ok(abi::cclscope_recorder {
            rings: stream.rings as _,
            blocks: stream.blocks,
            events: runtime.settings.events.0.into(),
        })
    }
}
