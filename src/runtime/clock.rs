//! Samples of the GPUs' clocks against the host's. kernels/clock.ptx says how one is taken; the model fits them.

use crate::device::Device;
use crate::ring::Region;
use crate::runtime::Runtime;
use crate::settings::ClockKernel;
use crate::{Result, os};
use cclscope_capture::{ClockSample, HostNanos, Meta, Ticks};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// How long we watch for the kernel's answer. A later one is picked up in passing, with a wide bracket.
const WATCH_NANOS: i64 = 300_000;
const TRIES: usize = 3;
/// Rounds start this often, for short jobs, and slow down to the period that is set.
const FIRST_PERIOD_NANOS: i64 = 10_000_000;

pub struct Sampler {
    cells: Region,
    /// When the kernel that has yet to answer was launched.
    in_flight: Option<HostNanos>,
    created: HostNanos,
    last_round: HostNanos,
}

impl Sampler {
    pub fn new(cells: Region) -> Sampler {
        Sampler { cells, in_flight: None, created: os::now(), last_round: os::now() }
    }

    fn cells(&self) -> [&'static AtomicU64; 3] {
        std::array::from_fn(|index| &self.cells.words[index])
    }

    fn poll(&mut self, device: u32) -> Option<ClockSample> {
        let [host, seen, ticks] = self.cells();
        host.store(os::now().0 as u64, Ordering::SeqCst);
        let (before, ticks) = (seen.load(Ordering::Acquire), ticks.load(Ordering::Acquire));
        if before == 0 || ticks == 0 {
            return None;
        }
        self.in_flight.take()?;
        Some(ClockSample { device, ticks: Ticks(ticks), before: HostNanos(before as i64), after: os::now() })
    }

    /// The narrowest of a few samples. One kernel is in flight at a time, and none is ever waited for.
    fn round(&mut self, device: &Device, may_launch: bool) -> Result<Option<ClockSample>> {
        let mut samples = Vec::from_iter(self.poll(device.meta.id));
        while may_launch && self.in_flight.is_none() && samples.len() < TRIES {
            let [host, seen, ticks] = self.cells();
            seen.store(0, Ordering::Relaxed);
            ticks.store(0, Ordering::Relaxed);
            host.store(os::now().0 as u64, Ordering::SeqCst);
            device.gpu.launch_clock(self.cells.device_address)?;
            self.last_round = os::now();
            self.in_flight = Some(self.last_round);
            while self.in_flight.is_some() && os::now().0 < self.last_round.0 + WATCH_NANOS {
                std::thread::yield_now();
                samples.extend(self.poll(device.meta.id));
            }
        }
        Ok(samples.into_iter().min_by_key(|sample| sample.after.0 - sample.before.0))
    }

    fn next_round(&self, period_ms: Option<u64>) -> Option<i64> {
        let age = self.last_round.0 - self.created.0;
        Some(self.last_round.0 + (age / 2).max(FIRST_PERIOD_NANOS).min(period_ms? as i64 * 1_000_000))
    }
}

/// Takes a round of samples if one is due, or `now` says so. Returns the nanoseconds until there is more to do.
pub fn sample(runtime: &Runtime, device: &Device, now: bool) -> Option<i64> {
    // The other holder may be stuck in the driver, and a thread of the job must not wait for it.
    let Ok(mut slot) = device.sampler.try_lock() else { return Some(FIRST_PERIOD_NANOS) };
    let sampler = slot.as_mut()?;
    let in_use = device.users.load(Ordering::Relaxed) > 0 && runtime.may_call_driver();
    let period = match device.kernels.clock {
        ClockKernel::EveryMillis(period) if in_use => Some(period),
        _ => None,
    };
    let due = sampler.next_round(period).is_some_and(|time| time <= os::now().0);
    match sampler.round(device, due || (now && in_use)) {
        Ok(None) => {}
        Ok(Some(sample)) => {
            device.last_sampled.store(sample.after.0, Ordering::Relaxed);
            runtime.describe(Meta::Clock(sample));
        }
        Err(cause) => {
            runtime.warn(
                "clock",
                format!("can't sample the clock of GPU {}, so its times will be rough: {cause}", device.meta.ordinal),
            );
            *slot = None;
            return None;
        }
    }
    match sampler.in_flight {
        Some(launched) => Some(((os::now().0 - launched.0) / 4).min(1_000_000_000)),
        None => Some(sampler.next_round(period)? - os::now().0),
    }
}

/// The clock thread. A new user of a device wakes it.
pub fn run(runtime: &Runtime, wake: &std::sync::mpsc::Receiver<()>) {
    while runtime.may_call_driver() {
        let next = runtime.devices().iter().filter_map(|device| sample(runtime, device, false)).min();
        let _ = wake
            .recv_timeout(next.map_or(Duration::from_secs(3600), |nanos| Duration::from_nanos(nanos.max(0) as u64)));
    }
}
