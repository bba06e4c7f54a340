//! A device that we record on, and all that we keep on it.

pub mod events;
mod memory;
mod replay_counters;
pub mod sampler;

use super::gpu::{Current, Gpu};
use super::ring::Region;
use crate::Result;
use crate::base::settings::{ClockKernel, Kernels};
use cclscope_capture::abi;
use cclscope_capture::streams::GpuStream;
use events::EventPool;
pub use memory::Allocation;
use memory::PinnedMemory;
use replay_counters::ReplayCounters;
use sampler::Sampler;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock};

const PAGE_BYTES: usize = 4096;

pub struct Device {
    pub current: Current,
    pub meta: cclscope_capture::Device,
    pub gpu: Box<dyn Gpu>,
    pub kernels: Kernels,
    pub events: EventPool,
    pub replay_counters: ReplayCounters,
    /// None where no clock kernel may run, and once sampling has failed.
    pub sampler: Mutex<Option<Sampler>>,
    /// When the clock kernel last gave a sample, or 0.
    pub last_sampled: AtomicI64,
    /// Communicators and recorders. Without any, the job may be about to reset the device, and we leave it alone.
    pub users: AtomicU32,
    /// Users' spans have been timed on it, and count as one of its users for good.
    pub has_spans: AtomicBool,
    /// None inside if it could not be set up.
    pub stamps: OnceLock<Option<StampRing>>,
    memory: PinnedMemory,
}

/// The ring that all of a device's stamps write to.
pub struct StampRing {
    pub ring: abi::cclscope_ring,
    /// The address of the device's replay counters. The first is never claimed, and is the ring's cursor.
    pub counters: u64,
    /// A stamp could not be launched. Polled events take over, except in graphs.
    pub has_failed: AtomicBool,
}

impl Device {
    pub fn open(current: Current, id: u32, kernels: Kernels) -> Result<Device> {
        let (gpu, meta) = current.open(id)?;
        let memory = PinnedMemory::new(meta.backend);
        let mut sampler = None;
        if current.has_driver() && kernels.clock != ClockKernel::Never {
            sampler = Some(Sampler::new(id, memory.pin(&*gpu, PAGE_BYTES, PAGE_BYTES)?));
        }
        Ok(Device {
            current,
            meta,
            gpu,
            kernels,
            events: EventPool::default(),
            replay_counters: ReplayCounters::new(),
            sampler: Mutex::new(sampler),
            last_sampled: AtomicI64::new(0),
            users: AtomicU32::new(0),
            has_spans: AtomicBool::new(false),
            stamps: OnceLock::new(),
            memory,
        })
    }

    pub fn has_driver(&self) -> bool {
        self.current.has_driver()
    }

    /// The capture's name for one of its streams.
    pub fn stream(&self, handle: usize) -> GpuStream {
        GpuStream { ordinal: self.meta.ordinal, handle: handle as u64 }
    }

    pub fn is_in_use(&self) -> bool {
        self.users.load(Ordering::Relaxed) > 0
    }

    /// Zeroed memory in pieces of these sizes, which are powers of two. On the device each is aligned to its size.
    pub fn allocate(&self, sizes: &[usize]) -> Result<Allocation> {
        self.memory.allocate(&*self.gpu, sizes)
    }

    /// Takes back the whole of an allocation. No kernel may write to it any more.
    pub fn release(&self, whole: Region) {
        self.memory.release(whole);
    }
}
