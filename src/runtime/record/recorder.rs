//! Rings for users' own kernels: one for each block on each stream.

use super::device::Device;
use super::gpu::STREAM_PER_THREAD;
use super::source::{Source, SourceChange, Sources};
use crate::Result;
use crate::base::{Base, os};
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
    /// In order of first use.
    streams: Vec<StreamRings>,
    pinned_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
struct StreamKey {
    device: u32,
    handle: usize,
    /// Set if the handle stands for a different stream in each thread.
    thread: Option<u32>,
}

struct StreamRings {
    key: StreamKey,
    /// The address on the device of the rings' writing ends.
    writers: u64,
    blocks: u32,
}

/// Returns the address on the device of the new rings' writing ends.
fn make_rings(base: &Base, sources: &Sources, device: &Arc<Device>, owner: Owner, sizes: &[usize]) -> Result<u64> {
    let mut source = Source::new(device.clone(), sizes, None)?;
    let writers = sources.add_rings(base, &mut source, owner, sizes.len());
    // SAFETY: a `cclscope_ring` is three integers with no padding.
    let bytes = unsafe { std::slice::from_raw_parts(writers.as_ptr().cast(), size_of_val(&writers[..])) };
    let address = device.gpu.upload(bytes)?;
    sources.send(SourceChange::Add(source));
    Ok(address)
}

impl Recorders {
    /// It makes new rings if the stream has none, or too few.
    pub fn get(
        &mut self,
        base: &Base,
        sources: &Sources,
        device: &Arc<Device>,
        stream: usize,
        blocks: u32,
        on_new_rings: impl FnOnce(),
    ) -> Result<abi::cclscope_recorder> {
        if blocks > MOST_BLOCKS {
            base.warn("blocks", format!("a kernel has {blocks} blocks: only the first {MOST_BLOCKS} record"));
        }
        let blocks = blocks.clamp(1, MOST_BLOCKS).next_power_of_two();
        let thread = (stream == STREAM_PER_THREAD).then(os::thread_id);
        let key = StreamKey { device: device.meta.id, handle: stream, thread };
        let number = self.streams.iter().position(|rings| rings.key == key).unwrap_or(self.streams.len());
        if self.streams.get(number).is_none_or(|rings| rings.blocks < blocks) {
            let sizes = vec![(STREAM_BYTES / blocks as usize).min(LARGEST_RING_BYTES); blocks as usize];
            let bytes: usize = sizes.iter().sum();
            if self.pinned_bytes + bytes > PROCESS_BYTES {
                let mebibytes = self.pinned_bytes >> 20;
                base.warn("streams", format!("recorders have pinned {mebibytes} MiB: further streams record nothing"));
                return Ok(abi::cclscope_recorder::default());
            }
            let writers = make_rings(base, sources, device, Owner::Blocks { stream: number as u32 }, &sizes)?;
            self.pinned_bytes += bytes;
            on_new_rings();
            let rings = StreamRings { key, writers, blocks };
            match self.streams.get_mut(number) {
                Some(smaller) => *smaller = rings,
                None => self.streams.push(rings),
            }
        }
        let rings = &self.streams[number];
        let events = base.settings.events.0.into();
        Ok(abi::cclscope_recorder { rings: rings.writers as _, blocks: rings.blocks, events })
    }
}
