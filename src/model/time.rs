//! Times on a rank's own clock and on the job's, and the correction that leads from one to the other.

use serde::{Deserialize, Serialize};
use std::ops::{Add, Sub};

/// A duration, in nanoseconds.
pub type Nanos = i64;

/// Nanoseconds since 1970 on a rank's own clock. Every input gives these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LocalTime(pub i64);

impl LocalTime {
    /// In the year 2043. Inputs give no later time, so that sums of times can't overflow.
    pub const LATEST: LocalTime = LocalTime(1 << 61);
}

/// Nanoseconds since 1970 on the job's clock, which is that of its first rank. These compare across ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub i64);

/// A time plus or minus a duration is a time, and the difference of two times is a duration.
macro_rules! arithmetic {
    ($time:ident) => {
        impl Add<Nanos> for $time {
            type Output = $time;

            #[inline]
            fn add(self, nanos: Nanos) -> $time {
                $time(self.0 + nanos)
            }
        }

        impl Sub<Nanos> for $time {
            type Output = $time;

            #[inline]
            fn sub(self, nanos: Nanos) -> $time {
                $time(self.0 - nanos)
            }
        }

        impl Sub for $time {
            type Output = Nanos;

            #[inline]
            fn sub(self, earlier: $time) -> Nanos {
                self.0 - earlier.0
            }
        }
    };
}
arithmetic!(LocalTime);
arithmetic!(Time);

/// Intervals are ordered by their start, and then by their end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Interval<T = Time> {
    pub start: T,
    pub end: T,
}

impl<T: Copy + Ord + Sub<T, Output = Nanos>> Interval<T> {
    pub fn new(start: T, end: T) -> Interval<T> {
        Interval { start, end }
    }

    #[inline]
    pub fn nanos(self) -> Nanos {
        self.end - self.start
    }

    /// The shortest interval that holds both.
    pub fn hull(self, other: Interval<T>) -> Interval<T> {
        Interval { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    pub fn overlaps(self, other: Interval<T>) -> bool {
        self.start < other.end && other.start < self.end
    }
}

/// Rounds without `f64::round`, which calls the C library and is too slow to use for every record.
#[inline(always)]
pub fn nearest(value: f64) -> i64 {
    (value + 0.5f64.copysign(value)) as i64
}

/// What a clock must add at one time to read as another clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Knot {
    pub time: LocalTime,
    pub offset: Nanos,
}

/// A clock's offset over time. It runs straight between its knots, and stays level before the first and after the last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Correction {
    /// In order of time. Without any, the correction changes nothing.
    pub knots: Vec<Knot>,
}

impl Correction {
    #[inline]
    pub fn offset_at(&self, time: LocalTime) -> Nanos {
        let next = self.knots.partition_point(|knot| knot.time <= time);
        let before = next.checked_sub(1).map(|index| &self.knots[index]);
        match (before, self.knots.get(next)) {
            (Some(before), Some(after)) if before.offset != after.offset => {
                let rise = (after.offset - before.offset) as f64;
                before.offset + nearest(rise * (time - before.time) as f64 / (after.time - before.time) as f64)
            }
            (Some(knot), _) | (None, Some(knot)) => knot.offset,
            (None, None) => 0,
        }
    }

    #[inline]
    pub fn time(&self, local: LocalTime) -> Time {
        Time(local.0 + self.offset_at(local))
    }

    /// The time on the rank's own clock that reads as `time`.
    pub fn undo(&self, time: Time) -> LocalTime {
        /// Each round shrinks the error by the drift, which is less than a thousandth.
        const ROUNDS: usize = 5;
        (0..ROUNDS).fold(LocalTime(time.0), |local, _| LocalTime(time.0 - self.offset_at(local)))
    }

    /// A clock that was stepped could put the end before the start, so the end is held there.
    #[inline]
    pub fn interval(&self, local: Interval<LocalTime>) -> Interval {
        let start = self.time(local.start);
        Interval { start, end: self.time(local.end).max(start) }
    }

    pub fn changes_times(&self) -> bool {
        self.knots.iter().any(|knot| knot.offset != 0)
    }

    /// The correction that applies this one, and then `next` to the result.
    pub fn then(&self, next: &Correction) -> Correction {
        let undo = |corrected: LocalTime| corrected - self.offset_at(corrected - self.offset_at(corrected));
        let own_times = self.knots.iter().map(|knot| knot.time);
        let mut times: Vec<LocalTime> = own_times.chain(next.knots.iter().map(|knot| undo(knot.time))).collect();
        times.sort_unstable();
        times.dedup();
        let mut knots = Vec::new();
        for time in times {
            let first = self.offset_at(time);
            knots.push(Knot { time, offset: first + next.offset_at(time + first) });
        }
        Correction { knots }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn correction(knots: &[(i64, Nanos)]) -> Correction {
        Correction { knots: knots.iter().map(|&(time, offset)| Knot { time: LocalTime(time), offset }).collect() }
    }

    #[test]
    fn a_correction_runs_straight_between_its_knots_and_level_beyond() {
        let drift = correction(&[(1000, 10), (2000, 30)]);
        assert_eq!([0, 1000, 1500, 2000, 9000].map(|time| drift.offset_at(LocalTime(time))), [10, 10, 20, 30, 30]);
    }

    #[test]
    fn a_stepped_clock_puts_no_end_before_its_start() {
        let step = correction(&[(1000, 0), (1001, -500)]);
        assert_eq!(step.interval(Interval::new(LocalTime(900), LocalTime(1100))), Interval::new(Time(900), Time(900)));
    }

    #[test]
    fn the_second_of_two_corrections_reads_the_time_that_the_first_gives() {
        let both = correction(&[(0, 1000)]).then(&correction(&[(2000, 0), (3000, 100)]));
        assert_eq!([1000, 1500, 2000].map(|time| both.offset_at(LocalTime(time))), [1000, 1050, 1100]);
    }
}
