//! The counters in device memory by which a work or a stamp in a graph numbers its replays.

use crate::Result;
use crate::base::{Base, os};
use crate::record::gpu::Gpu;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

/// 2 MiB, the least that a driver sets aside anyway. A work takes one for each of its channels.
const COUNTERS: u32 = 1 << 19;
/// More than a library has channels.
const FIRST_COUNTER: u32 = 1024;

pub struct ReplayCounters {
    address: Mutex<Option<u64>>,
    next: AtomicU32,
}

impl ReplayCounters {
    pub fn new() -> ReplayCounters {
        ReplayCounters { address: Mutex::new(None), next: AtomicU32::new(FIRST_COUNTER) }
    }

    /// Their address on the device. The first call makes them.
    pub fn address(&self, gpu: &dyn Gpu) -> Result<u64> {
        let mut address = os::lock(&self.address);
        match *address {
            Some(address) => Ok(address),
            None => Ok(*address.insert(gpu.upload(&vec![0; COUNTERS as usize * size_of::<u32>()])?)),
        }
    }

    /// Sets counters aside for the channels from `first` to `last`, and returns what channel 0's index would be.
    pub fn claim(&self, base: &Base, first: u32, last: u32) -> Option<u32> {
        let advance = |next: u32| Some(next + (last - first + 1)).filter(|&end| end <= COUNTERS);
        let Ok(start) = self.next.try_update(Ordering::Relaxed, Ordering::Relaxed, advance) else {
            base.warn("graphs", "graphs hold too many collectives: those captured from now on have no GPU times");
            return None;
        };
        start.checked_sub(first).filter(|&index| index > 0)
    }
}
