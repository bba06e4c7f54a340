//! Sets of intervals.

use super::figures::total;
use crate::model::{Interval, Nanos};

/// The time that any of some intervals covers, as intervals that are in order and apart.
#[derive(Debug, Default, PartialEq)]
pub struct Cover(Vec<Interval>);

impl FromIterator<Interval> for Cover {
    fn from_iter<I: IntoIterator<Item = Interval>>(intervals: I) -> Cover {
        let mut all = Vec::from_iter(intervals);
        all.sort_unstable();
        all.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Cover(all)
    }
}

impl Cover {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn nanos(&self) -> Nanos {
        total(self.0.iter().map(|interval| interval.nanos()))
    }

    /// The parts of `interval` that it covers.
    pub fn clip(&self, interval: Interval) -> impl Iterator<Item = Interval> {
        let first = self.0.partition_point(|own| own.end <= interval.start);
        let met = self.0[first..].iter().take_while(move |own| own.start < interval.end);
        met.map(move |own| Interval::new(interval.start.max(own.start), interval.end.min(own.end)))
    }

    /// How long both cover.
    pub fn nanos_shared_with(&self, other: &Cover) -> Nanos {
        total(self.0.iter().flat_map(|&own| other.clip(own)).map(Interval::nanos))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Time;

    fn cover(intervals: &[(i64, i64)]) -> Cover {
        intervals.iter().map(|&(start, end)| Interval::new(Time(start), Time(end))).collect()
    }

    #[test]
    fn time_that_is_covered_twice_counts_once() {
        let kernels = cover(&[(50, 60), (0, 20), (10, 30), (12, 14)]);
        assert_eq!(kernels.nanos(), 40);
        assert_eq!(kernels.nanos_shared_with(&cover(&[(25, 55), (60, 70)])), 10);
    }
}
