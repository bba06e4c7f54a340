//! Times a launch of a library without probes, by a kernel of ours before it and after it on the job's stream.
//! kernels/stamp.ptx is that kernel.

use crate::device::Device;
use crate::drain::{Command, Source};
use crate::gpu::StampArguments;
use crate::runtime::Runtime;
use crate::{Result, detail, host_queue};
use cclscope_capture::stock::StockEvent;
use cclscope_capture::{Owner, abi};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// For all of a device's communicators and streams.
const RING_BYTES: usize = 512 << 10;

/// A device's ring of stamps.
pub struct Stamps {
    ring: abi::cclscope_ring,
    /// The device's replay counters. The first is never claimed, and is the ring's cursor.
    counters: u64,
}

/// A pair of stamps. Its end has yet to be launched.
pub struct Stamp {
    pub tag: u32,
    pub stream: usize,
    device: Arc<Device>,
    arguments: StampArguments,
}

fn give_up(runtime: &Runtime, device: &Device, cause: &str) {
    runtime.warn("stamps", format!("can't time operations on the streams of GPU {}: {cause}", device.meta.ordinal));
}

impl Stamps {
    /// Makes the device's ring, if the settings have a use for it. It calls the driver.
    pub fn prepare(runtime: &Runtime, device: &Arc<Device>) {
        let make = || -> Result<Stamps> {
            let counters = device.replay_counters()?;
            let mut source = Source::new(device.clone(), &[RING_BYTES], None)?;
            let ring = source.add_rings(runtime, Owner::Stamps, 1)[0];
            runtime.command(Command::Add(source));
            Ok(Stamps { ring, counters })
        };
        if runtime.settings.timing.has_stamps() && device.has_driver() {
            device.stamps.get_or_init(|| make().inspect_err(|cause| give_up(runtime, device, cause)).ok());
        }
    }
}

impl Stamp {
    /// None if the device takes no stamps. Nothing is launched yet.
    pub fn new(runtime: &Runtime, device: &Arc<Device>, stream: usize, in_graph: bool) -> Option<Stamp> {
        static NEXT_TAGS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
        let Stamps { ring, counters } = device.stamps.get()?.as_ref()?;
        let counter = if in_graph { counters + 4 * u64::from(device.claim_replay_counters(runtime, 0, 0)?) } else { 0 };
        let tag = NEXT_TAGS[usize::from(in_graph)].fetch_add(1, Ordering::Relaxed) % detail::GRAPH_TAG;
        let tag = if in_graph { tag | detail::GRAPH_TAG } else { tag };
        let arguments = StampArguments { base: ring.base, cursor: *counters, counter, mask: ring.mask, code: 0, tag };
        Some(Stamp { tag, stream, device: device.clone(), arguments })
    }

    fn launch(&self, runtime: &Runtime, code: u32) -> bool {
        let launched = self.device.gpu.launch_stamp(self.stream, StampArguments { code, ..self.arguments });
        if let Err(cause) = &launched {
            give_up(runtime, &self.device, cause);
            self.abandon(runtime);
        }
        launched.is_ok()
    }

    pub fn is_capturing(&self) -> bool {
        self.device.gpu.is_capturing(self.stream)
    }

    pub fn begin(self, runtime: &Runtime) -> Option<Stamp> {
        self.launch(runtime, abi::CCLSCOPE_CODE_WORK_BEGIN).then_some(self)
    }

    pub fn end(self, runtime: &Runtime) {
        self.launch(runtime, abi::CCLSCOPE_CODE_WORK_END);
    }

    /// The launch has failed, or we can't tell where on the stream it is.
    pub fn abandon(&self, runtime: &Runtime) {
        host_queue::record_stock(runtime, StockEvent::StampDropped(self.tag));
    }
}
