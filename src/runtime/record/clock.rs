//! The clock thread, which decides when each GPU's clock is sampled. The reader fits a line to the samples.

use super::device::Device;
use super::device::sampler::FIRST_PERIOD_NANOS;
use super::devices::Devices;
use crate::base::settings::ClockKernel;
use crate::base::{Base, os};
use cclscope_capture::Meta;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::Duration;

/// The longest time between two looks for the answer of a kernel that is held up.
const LONGEST_WATCH_NANOS: i64 = 1_000_000_000;
const IDLE_SLEEP: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    IfDue,
    Now,
}

/// Picks up a kernel's answer, and may take a round of samples. Returns the nanoseconds until there is more to do.
pub fn sample(base: &Base, device: &Device, round: Round) -> Option<i64> {
    // The other holder may be stuck in the driver, and a thread of the job must not wait for it.
    let Ok(mut slot) = device.sampler.try_lock() else { return Some(FIRST_PERIOD_NANOS) };
    let sampler = slot.as_mut()?;
    let may_launch = device.is_in_use() && base.may_call_driver();
    let period_ms = match device.kernels.clock {
        ClockKernel::EveryMillis(period) if may_launch => Some(period),
        _ => None,
    };
    let is_due = round == Round::Now || period_ms.is_some_and(|period| sampler.next_round(period) <= os::now().0);
    let outcome = if may_launch && is_due { sampler.round(&*device.gpu) } else { Ok(sampler.poll()) };
    match outcome {
        Ok(None) => {}
        Ok(Some(sample)) => {
            device.last_sampled.store(sample.after.0, Ordering::Relaxed);
            base.describe(Meta::Clock(sample));
        }
        Err(cause) => {
            let ordinal = device.meta.ordinal;
            base.warn("clock", format!("can't sample the clock of GPU {ordinal}, so its times will be rough: {cause}"));
            *slot = None;
            return None;
        }
    }
    match sampler.in_flight {
        Some(launched) => Some(((os::now().0 - launched.0) / 4).min(LONGEST_WATCH_NANOS)),
        None => Some(sampler.next_round(period_ms?) - os::now().0),
    }
}

/// A new user of a device sends to `wake`.
pub fn run(base: &Base, devices: &Devices, wake: &Receiver<()>) {
    while base.may_call_driver() {
        let next = devices.all().iter().filter_map(|device| sample(base, device, Round::IfDue)).min();
        let _ = wake.recv_timeout(next.map_or(IDLE_SLEEP, |nanos| Duration::from_nanos(nanos.max(0) as u64)));
    }
}
