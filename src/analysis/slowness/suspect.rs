//! A problem that the statistics show, before the replay has said whether it matters.

use super::period::Period;
use super::problems::{Extent, Problem};
use crate::graph::Change;
use std::ops::Range;

pub struct Suspect {
    pub problem: Problem,
    /// How `what-if` names its fix.
    pub name: String,
    pub fix: Change,
    /// The positions among the period's steps in which it is at work.
    pub steps: Range<usize>,
    /// It is a finding if fixing it saves this share of those steps.
    pub least_gain: f64,
}

impl Suspect {
    /// Whether it slows only some ranks or steps, so that the others wait and their own faults don't show.
    pub fn hides_others(&self) -> bool {
        !matches!(self.problem, Problem::Exposed(_) | Problem::HostBound { .. })
    }

    pub fn extent(&self, period: &Period) -> Extent {
        Extent {
            first_step: (self.steps.start > 0).then(|| period.number(self.steps.start)),
            last_step: (self.steps.end < period.steps.len()).then(|| period.number(self.steps.end - 1)),
        }
    }
}
