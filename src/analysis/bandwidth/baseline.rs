//! The times of a run that the user trusts.

use super::shape::{Shape, middle, transfer_times};
use crate::analysis::performance::{self, Group};
use crate::analysis::rules::Rules;
use crate::model::{Job, Op};
use std::collections::BTreeMap;

/// A baseline says nothing of sizes that are more than this factor beyond its own.
const MOST_EXTRAPOLATION: f64 = 2.0;

/// The median nanoseconds for each size.
type Curve = BTreeMap<u64, f64>;

#[derive(Clone, Debug, Default)]
pub struct Baseline {
    curves: BTreeMap<(Op, Shape), Curve>,
}

impl Baseline {
    pub fn new(job: &Job, warmup: usize) -> Baseline {
        performance::with_groups(job, warmup, &Rules::default(), |groups| Baseline::of_groups(job, groups))
    }

    fn of_groups(job: &Job, groups: &[Group]) -> Baseline {
        let shapes = Vec::from_iter(job.comms.iter().map(|comm| Shape::of(job, comm)));
        let mut times: BTreeMap<_, Vec<f64>> = BTreeMap::new();
        for group in groups {
            let first = group.first();
            if let (Some(shape), Some(bytes @ 1..)) = (shapes[first.series().comm.0], first.bytes) {
                times.entry((first.op, shape, bytes)).or_default().extend(transfer_times(job, group));
            }
        }
        let mut baseline = Baseline::default();
        for ((op, shape, bytes), mut times) in times {
            times.sort_by(f64::total_cmp);
            if let Some(nanos) = middle(&times) {
                baseline.curves.entry((op, shape)).or_default().insert(bytes, nanos);
            }
        }
        baseline
    }

    pub fn is_empty(&self) -> bool {
        self.curves.is_empty()
    }

    /// None also if the baseline has several shapes that this one may be.
    pub(super) fn nanos(&self, op: Op, shape: Shape, bytes: u64) -> Option<f64> {
        let mut fitting = self.curves.iter().filter(|((own_op, own), _)| *own_op == op && own.may_be(shape));
        let only = fitting.next().filter(|_| fitting.next().is_none()).map(|(_, curve)| curve);
        interpolated(self.curves.get(&(op, shape)).or(only)?, bytes)
    }
}

/// Beyond the curve's ends it errs on the slow side.
fn interpolated(curve: &Curve, bytes: u64) -> Option<f64> {
    let point = |(&size, &nanos): (&u64, &f64)| (size as f64, nanos);
    let size = bytes as f64;
    match (curve.range(..=bytes).next_back().map(point), curve.range(bytes..).next().map(point)) {
        (Some((low, shorter)), Some((high, longer))) => {
            Some(shorter + (longer - shorter) * (size - low) / (high - low).max(1.0))
        }
        (Some((largest, nanos)), None) => (size <= MOST_EXTRAPOLATION * largest).then(|| nanos * size / largest),
        (None, Some((smallest, nanos))) => (size * MOST_EXTRAPOLATION >= smallest).then_some(nanos),
        (None, None) => None,
    }
}
