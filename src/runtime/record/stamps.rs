//! Times work on one of the job's streams precisely, by a kernel of ours before it and after it. kernels/stamp.ptx is
//! that kernel.

use super::device::{Device, StampRing};
use super::gpu::StampArguments;
use super::source::{Source, SourceChange, Sources};
use super::tags;
use crate::Result;
use crate::base::Base;
use cclscope_capture::{Owner, abi};
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// For all of a device's communicators and streams.
const RING_BYTES: usize = 512 << 10;

/// A pair of stamps.
pub struct Stamp(StampArguments);

fn warn(base: &Base, device: &Device, cause: &str) {
    base.warn("stamps", format!("can't time operations precisely on GPU {}: {cause}", device.meta.ordinal));
}

fn make_ring(base: &Base, sources: &Sources, device: &Arc<Device>) -> Result<StampRing> {
    let counters = device.replay_counters.address(&*device.gpu)?;
    let mut source = Source::new(device.clone(), &[RING_BYTES], None)?;
    let ring = sources.add_rings(base, &mut source, Owner::Stamps, 1)[0];
    sources.send(SourceChange::Add(source));
    Ok(StampRing { ring, counters, has_failed: false.into() })
}

/// Makes the device's ring, if the settings have a use for it. It calls the driver.
pub fn prepare(base: &Base, sources: &Sources, device: &Arc<Device>) {
    if device.kernels.stamps && device.has_driver() {
        device
            .stamps
            .get_or_init(|| make_ring(base, sources, device).inspect_err(|cause| warn(base, device, cause)).ok());
    }
}

impl Stamp {
    /// None if the device takes no stamps. Nothing is launched yet.
    pub fn new(device: &Device) -> Option<Stamp> {
        let ring = device.stamps.get()?.as_ref().filter(|ring| !ring.has_failed.load(Ordering::Relaxed))?;
        Some(Stamp::in_ring(ring, tags::next_timer_tag(), 0))
    }

    /// The same for stamps that go into a graph, and so need a counter for their replays.
    pub fn for_graph(base: &Base, device: &Device) -> Option<Stamp> {
        let ring = device.stamps.get()?.as_ref()?;
        let offset = device.replay_counters.claim(base, 0, 0)? as usize * size_of::<u32>();
        Some(Stamp::in_ring(ring, tags::next_graph_timer_tag(), ring.counters + offset as u64))
    }

    fn in_ring(stamps: &StampRing, tag: u32, counter: u64) -> Stamp {
        let StampRing { ring, counters, .. } = stamps;
        Stamp(StampArguments { base: ring.base, cursor: *counters, counter, mask: ring.mask, code: 0, tag })
    }

    pub fn tag(&self) -> u32 {
        self.0.tag
    }

    pub fn is_in_graph(&self) -> bool {
        tags::is_in_graph(self.0.tag)
    }

    fn launch(&self, base: &Base, device: &Device, stream: usize, code: u32) -> bool {
        let Err(cause) = device.gpu.launch_stamp(stream, StampArguments { code, ..self.0 }) else { return true };
        warn(base, device, &cause);
        if let Some(Some(ring)) = device.stamps.get() {
            ring.has_failed.store(true, Ordering::Relaxed);
        }
        false
    }

    /// Returns whether the kernel was launched.
    pub fn begin(&self, base: &Base, device: &Device, stream: usize) -> bool {
        self.launch(base, device, stream, abi::CCLSCOPE_CODE_WORK_BEGIN)
    }

    /// Returns whether the kernel was launched.
    pub fn end(&self, base: &Base, device: &Device, stream: usize) -> bool {
        self.launch(base, device, stream, abi::CCLSCOPE_CODE_WORK_END)
    }
}
