//! A device's ticks as its host's time.
//!
//! The fit runs straight through the middles of the narrowest samples, so it has an offset and a drift between each
//! two of them, and follows a drift that wanders over a week. A sample whose thread was descheduled has a wide
//! bracket, which tells nothing that its neighbours don't, and is left out.

use super::nearest;
use cclscope_capture::{Backend, ClockSample, Device, HostNanos, Ticks, abi};
use std::cell::Cell;
use std::collections::BTreeMap;

/// No two clocks' rates are taken to differ by more than this.
const MOST_DRIFT: f64 = 200e-6;
/// Nor a rate to change by more than this from one pair of samples to the next.
const MOST_WANDER: f64 = 5e-6;
/// The step of `globaltimer` on the coarsest cards.
const CUDA_STEP_NANOS: f64 = 1024.0;

#[derive(Clone, Copy)]
struct Knot {
    ticks: i64,
    host: i64,
    error: f64,
}

/// The fit between two readings of the clock.
#[derive(Clone, Copy)]
struct Piece {
    from: i64,
    to: i64,
    knot: Knot,
    /// A double can't hold the host's nanoseconds after 104 days, so only the difference from 1:1 goes into one.
    excess: f64,
}

pub struct DeviceClock {
    latest: Cell<Option<Piece>>,
    /// In order. There is none until `anchor` is called, if the device has no samples.
    knots: Vec<Knot>,
    nanos_per_tick: f64,
    backend: Backend,
    sampled: bool,
}

impl DeviceClock {
    pub fn new(device: &Device, samples: impl Iterator<Item = ClockSample>) -> DeviceClock {
        let nanos_per_tick = 1e9 / device.ticks_per_second.max(1) as f64;
        let step = if device.backend == Backend::Cuda { CUDA_STEP_NANOS } else { nanos_per_tick };
        // Some samples have only a record's bits of the ticks, so each is continued from the one before.
        let mut previous: Option<(i64, HostNanos)> = None;
        let mut unwrap = |sample: &ClockSample| {
            let elapsed = |since: HostNanos| (sample.after.0.wrapping_sub(since.0) as f64 / nanos_per_tick) as i64;
            let around = previous.map_or(0, |(ticks, time)| ticks.wrapping_add(elapsed(time)));
            previous.insert((DeviceClock::unwrap(sample.ticks, around), sample.after)).0
        };
        let knot = |sample: ClockSample| Knot {
            ticks: unwrap(&sample),
            host: sample.before.0.midpoint(sample.after.0),
            error: sample.after.0.abs_diff(sample.before.0) as f64 / 2.0 + step,
        };
        let mut candidates: Vec<Knot> = samples.map(knot).collect();
        candidates.sort_by(|a, b| a.error.total_cmp(&b.error));
        let mut kept: BTreeMap<i64, Knot> = BTreeMap::new();
        for candidate in candidates {
            let neighbours = [kept.range(..candidate.ticks).next_back(), kept.range(candidate.ticks..).next()];
            let rate = if neighbours.iter().any(Option::is_none) { MOST_DRIFT } else { MOST_WANDER };
            let tells_more =
                |(_, near): (_, &Knot)| candidate.host.abs_diff(near.host) as f64 * rate > 2.0 * candidate.error;
            if neighbours.into_iter().flatten().all(tells_more) {
                kept.insert(candidate.ticks, candidate);
            }
        }
        if device.backend == Backend::Host {
            kept.insert(0, Knot { ticks: 0, host: 0, error: 0.0 });
        }
        DeviceClock {
            latest: Cell::new(None),
            sampled: !kept.is_empty(),
            knots: kept.into_values().collect(),
            nanos_per_tick,
            backend: device.backend,
        }
    }

    /// Without samples, takes the first record that it is shown to be as old as its chunk.
    pub fn anchor(&mut self, record: Ticks, drained: HostNanos) {
        if self.knots.is_empty() {
            self.knots.push(Knot { ticks: record.0 as i64, host: drained.0, error: 0.0 });
        }
    }

    /// About what the clock read at a host time, for [`DeviceClock::unwrap`].
    pub fn around(&self, host: HostNanos) -> i64 {
        let knot = self.knots[self.knots.partition_point(|knot| knot.host <= host.0).saturating_sub(1)];
        knot.ticks.wrapping_add((host.0.wrapping_sub(knot.host) as f64 / self.nanos_per_tick) as i64)
    }

    /// All the bits of a record's time, which is within hours of `around`.
    pub fn unwrap(record: Ticks, around: i64) -> i64 {
        let spare = 64 - abi::CCLSCOPE_TIME_BITS;
        around.wrapping_add((record.0 as i64).wrapping_sub(around) << spare >> spare)
    }

    /// The knots on either side, or the nearest two.
    fn segment(&self, ticks: i64) -> (Knot, Option<Knot>) {
        let after = self.knots.partition_point(|knot| knot.ticks <= ticks);
        let first = after.saturating_sub(1).min(self.knots.len().saturating_sub(2));
        (self.knots[first], self.knots.get(first + 1).copied())
    }

    fn piece(&self, ticks: i64) -> Piece {
        let (first, second) = self.segment(ticks);
        let slope =
            |second: Knot| second.host.wrapping_sub(first.host) as f64 / second.ticks.wrapping_sub(first.ticks) as f64;
        let is_last = |second: &Knot| self.knots.last().is_some_and(|last| last.ticks == second.ticks);
        Piece {
            from: if first.ticks == self.knots[0].ticks { i64::MIN } else { first.ticks },
            to: second.filter(|second| !is_last(second)).map_or(i64::MAX, |second| second.ticks),
            knot: first,
            excess: second.map_or(self.nanos_per_tick, slope) - 1.0,
        }
    }

    #[inline]
    pub fn host_time(&self, ticks: i64) -> HostNanos {
        let piece = self.latest.get().filter(|piece| (piece.from..piece.to).contains(&ticks)).unwrap_or_else(|| {
            self.latest.set(Some(self.piece(ticks)));
            self.piece(ticks)
        });
        let elapsed = ticks.wrapping_sub(piece.knot.ticks);
        HostNanos(piece.knot.host.wrapping_add(elapsed).wrapping_add(nearest(elapsed as f64 * piece.excess)))
    }

    /// How many nanoseconds `host_time` may be off. None without samples.
    pub fn error(&self, ticks: i64) -> Option<f64> {
        let (first, second) = self.segment(ticks);
        let nanos = |from: Knot| ticks.abs_diff(from.ticks) as f64 * self.nanos_per_tick;
        self.sampled.then(|| match second {
            _ if self.backend == Backend::Host => 0.0,
            None => first.error + nanos(first) * MOST_DRIFT,
            Some(second) => {
                let span = second.ticks.abs_diff(first.ticks) as f64 * self.nanos_per_tick;
                (first.error * nanos(second) + second.error * nanos(first)) / span
                    + nanos(first).min(nanos(second)) * MOST_WANDER
            }
        })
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
        let ticks =
            DeviceClock::unwrap(Ticks(ticks & ((1 << abi::CCLSCOPE_TIME_BITS) - 1)), clock.around(HostNanos(drained)));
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
