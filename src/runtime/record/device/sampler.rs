//! Takes samples of one GPU's clock against the host's. kernels/clock.ptx says how.

use crate::Result;
use crate::base::os;
use crate::record::gpu::Gpu;
use crate::record::ring::Region;
use cclscope_capture::{ClockSample, HostNanos, Ticks};
use std::sync::atomic::{AtomicU64, Ordering};

/// How long we watch for the kernel's answer. A later one is picked up in passing, with a wide bracket.
const WATCH_NANOS: i64 = 300_000;
const TRIES: usize = 3;
/// Rounds start this often, for short jobs, and slow down to the period that is set.
pub const FIRST_PERIOD_NANOS: i64 = 10_000_000;

pub struct Sampler {
    device: u32,
    cells_on_device: u64,
    /// The host keeps its time in this cell.
    host_time: &'static AtomicU64,
    /// The kernel answers with the host's time as it saw it, and with its own clock.
    seen_time: &'static AtomicU64,
    ticks: &'static AtomicU64,
    /// When the kernel that has yet to answer was launched.
    pub in_flight: Option<HostNanos>,
    created: HostNanos,
    last_round: HostNanos,
}

impl Sampler {
    pub fn new(device: u32, cells: Region) -> Sampler {
        Sampler {
            device,
            cells_on_device: cells.device_address,
            host_time: &cells.words[0],
            seen_time: &cells.words[1],
            ticks: &cells.words[2],
            in_flight: None,
            created: os::now(),
            last_round: os::now(),
        }
    }

    fn publish_time(&self) {
        self.host_time.store(os::now().0 as u64, Ordering::SeqCst);
    }

    /// The answer of the kernel that is in flight, if it has come.
    pub fn poll(&mut self) -> Option<ClockSample> {
        self.publish_time();
        let before = self.seen_time.load(Ordering::Acquire);
        let ticks = self.ticks.load(Ordering::Acquire);
        if before == 0 || ticks == 0 {
            return None;
        }
        self.in_flight.take()?;
        let before = HostNanos(before as i64);
        Some(ClockSample { device: self.device, ticks: Ticks(ticks), before, after: os::now() })
    }

    fn launch(&mut self, gpu: &dyn Gpu) -> Result<()> {
        self.seen_time.store(0, Ordering::Relaxed);
        self.ticks.store(0, Ordering::Relaxed);
        self.publish_time();
        gpu.launch_clock(self.cells_on_device)?;
        self.last_round = os::now();
        self.in_flight = Some(self.last_round);
        Ok(())
    }

    /// The narrowest of a few samples. One kernel is in flight at a time, and none is ever waited for.
    pub fn round(&mut self, gpu: &dyn Gpu) -> Result<Option<ClockSample>> {
        let mut samples = Vec::from_iter(self.poll());
        while self.in_flight.is_none() && samples.len() < TRIES {
            self.launch(gpu)?;
            while self.in_flight.is_some() && os::now().0 < self.last_round.0 + WATCH_NANOS {
                std::thread::yield_now();
                samples.extend(self.poll());
            }
        }
        Ok(samples.into_iter().min_by_key(|sample| sample.after.0 - sample.before.0))
    }

    /// When the next round is due.
    pub fn next_round(&self, period_ms: u64) -> i64 {
        let age = self.last_round.0 - self.created.0;
        self.last_round.0 + (age / 2).max(FIRST_PERIOD_NANOS).min(period_ms as i64 * 1_000_000)
    }
}
