//! Which latencies may stand for a set of operations that are alike.

use super::figures::Sample;
use super::operations::Measured;
use super::rules::Rules;
use crate::model::{Nanos, is_precise};

pub struct Latencies<'a> {
    /// The operations whose latencies count.
    pub counted: Vec<&'a Measured<'a>>,
    pub sample: Sample,
    pub mean_error: Nanos,
}

impl<'a> Latencies<'a> {
    /// Polled latencies count only if nearly all of them are known, and beside exact ones only if they are precise too.
    pub fn new(operations: &[&'a Measured<'a>], rules: &Rules) -> Latencies<'a> {
        let exact = Latencies::of_known(operations, |operation| operation.error == 0);
        let polled = Latencies::of_known(operations, |operation| operation.error > 0);
        let all_polled = operations.iter().filter(|operation| operation.error > 0).count();
        let is_representative = all_polled > 0 && 100 * polled.counted.len() >= rules.polled_known_percent * all_polled;
        if is_representative && (exact.counted.is_empty() || polled.is_precise()) {
            Latencies::of_known(operations, |_| true)
        } else {
            exact
        }
    }

    fn of_known(operations: &[&'a Measured<'a>], counts: fn(&Measured) -> bool) -> Latencies<'a> {
        let counted: Vec<_> =
            operations.iter().copied().filter(|operation| operation.latency.is_some() && counts(operation)).collect();
        Latencies {
            sample: counted.iter().filter_map(|operation| operation.latency).collect(),
            mean_error: Sample::from_iter(counted.iter().map(|operation| operation.error)).mean().unwrap_or(0),
            counted,
        }
    }

    pub fn is_precise(&self) -> bool {
        self.sample.mean().is_none_or(|mean| is_precise(mean, self.mean_error))
    }
}
