//! A device's ticks as its host's time.
//!
//! The fit runs straight through the middles of the narrowest samples, so it has an offset and a drift between each
//! two of them, and follows a drift that wanders over a week. A sample whose thread was descheduled has a wide
//! bracket, which tells nothing that its neighbours don't, and is left out.

use crate::model::nearest;
use cclscope_capture::{Backend, ClockSample, Device, HostNanos, Ticks, abi};
use std::cell::Cell;
use std::collections::BTreeMap;

/// No two clocks' rates are taken to differ by more than this.
const MOST_DRIFT: f64 = 200e-6;
/// No rate is taken to change by more than this from one pair of samples to the next.
const MOST_WANDER: f64 = 5e-6;
/// The step of `globaltimer` on the coarsest cards.
const CUDA_STEP_NANOS: f64 = 1024.0;

/// Both clocks at one moment.
#[derive(Clone, Copy)]
struct Reading {
    ticks: i64,
    host: i64,
    /// By how many nanoseconds `host` may be off.
    error: f64,
}

/// The readings that place a time: those on either side of it, or the nearest two.
struct Neighbours {
    first: Reading,
    /// None if the clock has only one reading.
    second: Option<Reading>,
}

/// The straight part of the fit that holds for the ticks `from..to`.
#[derive(Clone, Copy)]
struct Line {
    from: i64,
    to: i64,
    through: Reading,
    /// The slope less 1. A double can't hold the host's nanoseconds after 104 days, so only this goes into one.
    excess: f64,
}

pub struct DeviceClock {
    /// Records come in order of time, so the next one is nearly always on the same line.
    latest_line: Cell<Option<Line>>,
    /// In order. A device without samples has none until `anchor` is called.
    readings: Vec<Reading>,
    nanos_per_tick: f64,
    backend: Backend,
    is_sampled: bool,
}

/// A record has only the low bits of its time. This gives all the bits, if the time is within hours of `around`.
#[inline(always)]
pub fn unwrap(record: Ticks, around: i64) -> i64 {
    let spare = 64 - abi::CCLSCOPE_TIME_BITS;
    around.wrapping_add((record.0 as i64).wrapping_sub(around) << spare >> spare)
}

/// A reading at the middle of each sample.
fn readings_of(samples: impl Iterator<Item = ClockSample>, backend: Backend, nanos_per_tick: f64) -> Vec<Reading> {
    let step = if backend == Backend::Cuda { CUDA_STEP_NANOS } else { nanos_per_tick };
    let mut readings: Vec<Reading> = Vec::new();
    let mut previous_time = HostNanos::default();
    for sample in samples {
        // Some samples have only a record's bits of the ticks, so each is continued from the one before.
        let elapsed_ticks = (sample.after.0.wrapping_sub(previous_time.0) as f64 / nanos_per_tick) as i64;
        let around = readings.last().map_or(0, |previous| previous.ticks.wrapping_add(elapsed_ticks));
        previous_time = sample.after;
        readings.push(Reading {
            ticks: unwrap(sample.ticks, around),
            host: sample.before.0.midpoint(sample.after.0),
            error: sample.after.0.abs_diff(sample.before.0) as f64 / 2.0 + step,
        });
    }
    readings
}

/// Keeps a reading only if the clocks could drift by more than its error between it and each more precise neighbour.
fn informative(mut candidates: Vec<Reading>) -> BTreeMap<i64, Reading> {
    candidates.sort_by(|a, b| a.error.total_cmp(&b.error));
    let mut kept: BTreeMap<i64, Reading> = BTreeMap::new();
    for candidate in candidates {
        let before = kept.range(..candidate.ticks).next_back().map(|(_, reading)| reading);
        let after = kept.range(candidate.ticks..).next().map(|(_, reading)| reading);
        // Between two readings the drift is known, and only its change isn't.
        let rate = if before.is_some() && after.is_some() { MOST_WANDER } else { MOST_DRIFT };
        let mut neighbours = before.into_iter().chain(after);
        if neighbours.all(|near| candidate.host.abs_diff(near.host) as f64 * rate > 2.0 * candidate.error) {
            kept.insert(candidate.ticks, candidate);
        }
    }
    kept
}

impl DeviceClock {
    pub fn new(device: &Device, samples: impl Iterator<Item = ClockSample>) -> DeviceClock {
        let nanos_per_tick = 1e9 / device.ticks_per_second.max(1) as f64;
        let mut readings = informative(readings_of(samples, device.backend, nanos_per_tick));
        // The host back end's ticks are the host's own nanoseconds.
        if device.backend == Backend::Host {
            readings.insert(0, Reading { ticks: 0, host: 0, error: 0.0 });
        }
        DeviceClock {
            latest_line: Cell::new(None),
            is_sampled: !readings.is_empty(),
            readings: readings.into_values().collect(),
            nanos_per_tick,
            backend: device.backend,
        }
    }

    /// Call it before placing a record. A clock without samples takes its first record to be as old as its chunk.
    pub fn anchor(&mut self, record: Ticks, drained: HostNanos) {
        if self.readings.is_empty() {
            self.readings.push(Reading { ticks: record.0 as i64, host: drained.0, error: 0.0 });
        }
    }

    /// About what the clock read at a host time, for [`unwrap`].
    pub fn around(&self, host: HostNanos) -> i64 {
        let near = self.readings[self.readings.partition_point(|reading| reading.host <= host.0).saturating_sub(1)];
        near.ticks.wrapping_add((host.0.wrapping_sub(near.host) as f64 / self.nanos_per_tick) as i64)
    }

    fn neighbours(&self, ticks: i64) -> Neighbours {
        let after = self.readings.partition_point(|reading| reading.ticks <= ticks);
        let first = after.saturating_sub(1).min(self.readings.len().saturating_sub(2));
        Neighbours { first: self.readings[first], second: self.readings.get(first + 1).copied() }
    }

    /// The first line and the last go on for ever.
    #[cold]
    fn line(&self, ticks: i64) -> Line {
        let Neighbours { first, second } = self.neighbours(ticks);
        let from = if first.ticks == self.readings[0].ticks { i64::MIN } else { first.ticks };
        let Some(second) = second else {
            return Line { from, to: i64::MAX, through: first, excess: self.nanos_per_tick - 1.0 };
        };
        let is_last = self.readings.last().is_some_and(|last| last.ticks == second.ticks);
        let slope = second.host.wrapping_sub(first.host) as f64 / second.ticks.wrapping_sub(first.ticks) as f64;
        Line { from, to: if is_last { i64::MAX } else { second.ticks }, through: first, excess: slope - 1.0 }
    }

    #[inline]
    pub fn host_time(&self, ticks: i64) -> HostNanos {
        let line = self.latest_line.get().filter(|line| (line.from..line.to).contains(&ticks)).unwrap_or_else(|| {
            let line = self.line(ticks);
            self.latest_line.set(Some(line));
            line
        });
        let elapsed = ticks.wrapping_sub(line.through.ticks);
        HostNanos(line.through.host.wrapping_add(elapsed).wrapping_add(nearest(elapsed as f64 * line.excess)))
    }

    fn nanos_between(&self, ticks: i64, reading: Reading) -> f64 {
        ticks.abs_diff(reading.ticks) as f64 * self.nanos_per_tick
    }

    /// How many nanoseconds `host_time` may be off. None without samples.
    pub fn error(&self, ticks: i64) -> Option<f64> {
        if !self.is_sampled {
            return None;
        }
        if self.backend == Backend::Host {
            return Some(0.0);
        }
        let Neighbours { first, second } = self.neighbours(ticks);
        let from_first = self.nanos_between(ticks, first);
        let Some(second) = second else { return Some(first.error + from_first * MOST_DRIFT) };
        let from_second = self.nanos_between(ticks, second);
        let of_readings =
            (first.error * from_second + second.error * from_first) / self.nanos_between(second.ticks, first);
        Some(of_readings + from_first.min(from_second) * MOST_WANDER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn device(backend: Backend, ticks_per_second: u64) -> Device {
        Device { id: 0, backend, ordinal: 0, name: String::new(), pci: String::new(), ticks_per_second }
    }

    /// The host time of a record, as the replay finds it, and its bound.
    fn place(clock: &DeviceClock, ticks: u64, drained: i64) -> (i64, Option<f64>) {
        let ticks = unwrap(Ticks(ticks & ((1 << abi::CCLSCOPE_TIME_BITS) - 1)), clock.around(HostNanos(drained)));
        (clock.host_time(ticks).0, clock.error(ticks))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_bound_holds_and_descheduled_samples_do_no_harm(
            drift in -100e-6..100e-6f64,
            (backend, rate) in prop::sample::select(vec![(Backend::Cuda, 1_000_000_000u64), (Backend::Hip, 25_000_000)]),
            epoch in 0..1_800_000_000_000_000_000u64,
            brackets in prop::collection::vec((0..2000i64, 0..2000i64, prop::bool::weighted(0.3)), 1..40),
            at in 0.0..1.1f64,
        ) {
            const START: i64 = 20_000_000_000_000_000;
            let ticks = |host: i64| epoch + ((host - START) as f64 * (1.0 + drift) * rate as f64 / 1e9) as u64;
            let count = brackets.len() as i64;
            let samples = brackets.iter().zip(0..).map(|(&(early, late, descheduled), index)| {
                let host = START + index * 1_000_000_000;
                let pause = if descheduled && index > 0 && index < count - 1 { 30_000_000 } else { 0 };
                ClockSample { device: 0, ticks: Ticks(ticks(host)), before: HostNanos(host - early), after: HostNanos(host + late + pause) }
            });
            let clock = DeviceClock::new(&device(backend, rate), samples);
            let truth = START + (at * (count - 1) as f64 * 1e9) as i64;
            let (found, bound) = place(&clock, ticks(truth), truth + 5_000_000);
            prop_assert!((found - truth).abs() as f64 <= bound.unwrap(), "{} > {bound:?}", found - truth);
            prop_assert!((found - truth).abs() < 5000, "{}", found - truth);
        }
    }

    #[test]
    fn the_fit_follows_a_drift_that_changes_and_ticks_that_wrap_around() {
        const SECOND: i64 = 1_000_000_000;
        let first_tick = (1 << abi::CCLSCOPE_TIME_BITS) - 50 * SECOND;
        // The device gains 2 µs in each of the first 100 seconds, and then keeps time.
        let ticks_at = |second: i64| (first_tick + second * SECOND + second.min(100) * 2000) as u64;
        let samples = [0, 100, 200].map(|second| {
            let time = HostNanos(second * SECOND);
            let low_bits = ticks_at(second) % (1 << abi::CCLSCOPE_TIME_BITS);
            ClockSample { device: 0, ticks: Ticks(low_bits), before: time, after: time }
        });
        let clock = DeviceClock::new(&device(Backend::Cuda, SECOND as u64), samples.into_iter());
        for second in [25, 75, 150, 250] {
            assert_eq!(place(&clock, ticks_at(second), second * SECOND).0, second * SECOND);
        }
    }

    #[test]
    fn the_host_back_end_is_exact_after_a_year_of_uptime() {
        let now = 31_536_000_000_000_001;
        assert_eq!(
            place(&DeviceClock::new(&device(Backend::Host, 1_000_000_000), [].into_iter()), now as u64, now + 9),
            (now, Some(0.0))
        );
    }

    #[test]
    fn a_device_without_samples_keeps_its_durations_and_has_no_bound() {
        let mut clock = DeviceClock::new(&device(Backend::Hip, 100_000_000), [].into_iter());
        clock.anchor(Ticks(500), HostNanos(1_000_000));
        assert_eq!(place(&clock, 400, 1_000_000), (999_000, None));
    }
}
