//! Clock samples that need no kernel, for a GPU on which we may launch none: a record was written after the drain
//! last looked, and before the drain saw it. Each sighting is as wide as the drain's period, but among many some are
//! narrow on one side and some on the other.

use crate::base::os;
use crate::record::device::Device;
use cclscope_capture::{ClockSample, HostNanos, Record, Ticks, abi};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

/// The sightings of so long make one sample.
pub const INTERVAL_NANOS: i64 = 250_000_000;
/// How far the clocks may drift apart within an interval, and how long a record may take to reach the host.
const DRIFT_NANOS: i64 = INTERVAL_NANOS / 5000;
const FLIGHT_NANOS: i64 = 50_000;
/// The clock kernel's samples are better, while they keep coming.
const STALE_NANOS: i64 = 2_000_000_000;

pub fn needs_samples(device: &Device, now: HostNanos) -> bool {
    device.has_driver() && now.0 - device.last_sampled.load(Ordering::Relaxed) > STALE_NANOS
}

/// New records, of which the first was written after `not_before`, and the last before `not_after`.
#[derive(Clone, Copy)]
pub struct Sighting {
    not_before: HostNanos,
    first: Ticks,
    last: Ticks,
    not_after: HostNanos,
}

impl Sighting {
    /// Of records that have just been read, and were not there at `not_before`.
    pub fn new(not_before: HostNanos, records: &[Record]) -> Option<Sighting> {
        Some(Sighting { not_before, first: records.first()?.time, last: records.last()?.time, not_after: os::now() })
    }
}

/// By device.
#[derive(Default)]
pub struct Sightings(BTreeMap<u32, Interval>);

/// What the sightings so far say about when the clock read `sample.ticks`.
struct Interval {
    sample: ClockSample,
    nanos_per_tick: f64,
    opened: HostNanos,
}

impl Interval {
    fn new(device: u32, ticks: Ticks, ticks_per_second: u64, opened: HostNanos) -> Interval {
        let sample = ClockSample { device, ticks, before: HostNanos(i64::MIN), after: HostNanos(i64::MAX) };
        Interval { sample, nanos_per_tick: 1e9 / ticks_per_second as f64, opened }
    }

    fn nanos_after_sample(&self, ticks: Ticks) -> i64 {
        // A record has only the low bits of the clock, so the difference is sign-extended from those.
        const SPARE_BITS: u32 = 64 - abi::CCLSCOPE_TIME_BITS;
        let difference = (ticks.0.wrapping_sub(self.sample.ticks.0) as i64) << SPARE_BITS >> SPARE_BITS;
        (difference as f64 * self.nanos_per_tick) as i64
    }

    fn add(&mut self, sighting: Sighting) {
        let before = sighting.not_before.0 - self.nanos_after_sample(sighting.first) - DRIFT_NANOS - FLIGHT_NANOS;
        let after = sighting.not_after.0 - self.nanos_after_sample(sighting.last) + DRIFT_NANOS;
        self.sample.before = self.sample.before.max(HostNanos(before));
        self.sample.after = self.sample.after.min(HostNanos(after));
    }

    fn is_over(&self, now: HostNanos) -> bool {
        now.0 - self.opened.0 > INTERVAL_NANOS
    }
}

impl Sightings {
    pub fn add(&mut self, device: &Device, sighting: Sighting) {
        let now = sighting.not_after;
        if !needs_samples(device, now) {
            return;
        }
        let meta = &device.meta;
        let interval =
            self.0.entry(meta.id).or_insert_with(|| Interval::new(meta.id, sighting.first, meta.ticks_per_second, now));
        if !interval.is_over(now) {
            interval.add(sighting);
        }
    }

    /// Of the intervals that are over, or of `all`. One that contradicts itself saw a writer that was held up.
    pub fn samples(&mut self, all: bool) -> impl Iterator<Item = ClockSample> {
        let now = os::now();
        let over = self.0.extract_if(.., move |_, interval| all || interval.is_over(now));
        over.map(|(_, interval)| interval.sample).filter(|sample| sample.before <= sample.after)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_wide_sightings_make_a_narrow_bracket_that_holds() {
        // A record every 70 us for an interval, on a clock that is 150 ppm fast and wraps on the way.
        let ticks = |host: i64| {
            Ticks((host + host * 150 / 1_000_000 - 100_000_000) as u64 & ((1 << abi::CCLSCOPE_TIME_BITS) - 1))
        };
        let mut interval = Interval::new(0, ticks(70_000), 1_000_000_000, HostNanos(0));
        for looked in (0..INTERVAL_NANOS - 4_000_000).step_by(4_000_000) {
            let saw = looked + 4_000_000;
            interval.add(Sighting {
                not_before: HostNanos(looked),
                first: ticks((looked / 70_000 + 1) * 70_000),
                last: ticks(saw / 70_000 * 70_000),
                not_after: HostNanos(saw),
            });
        }
        let ClockSample { before, after, .. } = interval.sample;
        assert!(before.0 <= 70_000 && 70_000 <= after.0 && after.0 - before.0 < 200_000, "{before:?} {after:?}");
    }
}
