//! Times work on one of the job's streams precisely, by a kernel of ours before it and after it. kernels/stamp.ptx is
//! that kernel.

use crate::Result;
use crate::detail::GRAPH_TAG;
use crate::device::Device;
use crate::drain::{Command, Source};
use crate::gpu::StampArguments;
use crate::runtime::Runtime;
use cclscope_capture::{Owner, abi};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// For all of a device's communicators and streams.
const RING_BYTES: usize = 512 << 10;

/// A device's ring of stamps.
pub struct Stamps {
    ring: abi::cclscope_ring,
    /// The device's replay counters. The first is never claimed, and is the ring's cursor.
    counters: u64,
    /// One could not be launched. Polled events take over, except in graphs.
    has_failed: AtomicBool,
}

/// A pair of stamps.
pub struct Stamp(StampArguments);

/// For stamps and polled events outside graphs.
pub fn next_tag() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed) % GRAPH_TAG
}

fn next_graph_tag() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed) | GRAPH_TAG
}

fn warn(runtime: &Runtime, device: &Device, cause: &str) {
    runtime.warn("stamps", format!("can't time operations precisely on GPU {}: {cause}", device.meta.ordinal));
}

impl Stamps {
    /// Makes the device's ring, if the settings have a use for it. It calls the driver.
    pub fn prepare(runtime: &Runtime, device: &Arc<Device>) {
        let make = || -> Result<Stamps> {
            let counters = device.replay_counters()?;
            let mut source = Source::new(device.clone(), &[RING_BYTES], None)?;
            let ring = source.add_rings(runtime, Owner::Stamps, 1)[0];
            runtime.command(Command::Add(source));
            Ok(Stamps { ring, counters, has_failed: false.into() })
        };
        if device.kernels.stamps && device.has_driver() {
            device.stamps.get_or_init(|| make().inspect_err(|cause| warn(runtime, device, cause)).ok());
        }
    }
}

impl Stamp {
    /// None if the device takes no stamps. Nothing is launched yet.
    pub fn new(runtime: &Runtime, device: &Device, in_graph: bool) -> Option<Stamp> {
        let Stamps { ring, counters, has_failed } = device.stamps.get()?.as_ref()?;
        if !in_graph && has_failed.load(Ordering::Relaxed) {
            return None;
        }
        let counter = if in_graph { counters + 4 * u64::from(device.claim_replay_counters(runtime, 0, 0)?) } else { 0 };
        let tag = if in_graph { next_graph_tag() } else { next_tag() };
        Some(Stamp(StampArguments { base: ring.base, cursor: *counters, counter, mask: ring.mask, code: 0, tag }))
    }

    pub fn tag(&self) -> u32 {
        self.0.tag
    }

    pub fn is_in_graph(&self) -> bool {
        self.0.tag & GRAPH_TAG != 0
    }

    fn launch(&self, runtime: &Runtime, device: &Device, stream: usize, code: u32) -> bool {
        let Err(cause) = device.gpu.launch_stamp(stream, StampArguments { code, ..self.0 }) else { return true };
        warn(runtime, device, &cause);
        if let Some(Some(stamps)) = device.stamps.get() {
            stamps.has_failed.store(true, Ordering::Relaxed);
        }
        false
    }

    /// Both return whether the kernel was launched.
    pub fn begin(&self, runtime: &Runtime, device: &Device, stream: usize) -> bool {
        self.launch(runtime, device, stream, abi::CCLSCOPE_CODE_WORK_BEGIN)
    }

    pub fn end(&self, runtime: &Runtime, device: &Device, stream: usize) -> bool {
        self.launch(runtime, device, stream, abi::CCLSCOPE_CODE_WORK_END)
    }
}
