//! Two runs side by side: their steps, what accounts for the difference, and their operations.

pub mod causes;
pub mod operations;
pub mod saved;
pub mod steps;

use super::rules::Rules;
use causes::{Culprit, PhaseRow};
use operations::OperationsDiff;
use saved::{SavedFinding, SavedReport};
use steps::{Incomparable, StepDiff};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    OnlyInA,
    OnlyInB,
    Unknown,
    Slower,
    Faster,
    Same,
}

impl Change {
    pub fn name(self) -> &'static str {
        match self {
            Change::OnlyInA => "only in A",
            Change::OnlyInB => "only in B",
            Change::Unknown => "unknown",
            Change::Slower => "slower",
            Change::Faster => "faster",
            Change::Same => "same",
        }
    }
}

pub struct Diff {
    pub threshold_percent: f64,
    pub step: Result<StepDiff, Incomparable>,
    /// Only for a step that has changed.
    pub culprit: Option<Culprit>,
    /// Empty unless the steps were compared, and both runs have a critical path.
    pub phases: Vec<PhaseRow>,
    pub operations: OperationsDiff,
    /// Those of B whose kind and ranks A has no finding of.
    pub new_findings: Vec<SavedFinding>,
    /// B hangs, and A doesn't.
    pub has_new_hang: bool,
}

impl Diff {
    pub fn new(a: &SavedReport, b: &SavedReport, threshold_percent: f64, rules: &Rules) -> Diff {
        let is_known = |new: &SavedFinding| a.findings.iter().any(|old| old.kind == new.kind && old.ranks == new.ranks);
        let mut diff = Diff {
            threshold_percent,
            step: steps::compare(a, b, threshold_percent, rules),
            culprit: None,
            phases: Vec::new(),
            operations: operations::compare(a, b, threshold_percent),
            new_findings: b.findings.iter().filter(|finding| !is_known(finding)).cloned().collect(),
            has_new_hang: a.hangs.is_empty() && !b.hangs.is_empty(),
        };
        if let Ok(step) = &mut diff.step {
            let culprit = causes::culprit(a, b, step, rules);
            // A fault that comes and goes makes the steps vary, and must not hide in the noise that it makes itself.
            let is_found = culprit.as_ref().is_some_and(|culprit| culprit.is_among(&diff.new_findings));
            if is_found && step.percent() > threshold_percent {
                step.change = Change::Slower;
            }
            diff.culprit = culprit.filter(|_| step.has_changed());
            diff.phases = causes::phases(a, b, step);
        }
        diff
    }

    pub fn is_worse(&self) -> bool {
        let is_slower = self.step.as_ref().is_ok_and(|step| step.change == Change::Slower);
        is_slower || self.operations.slower > 0 || self.has_new_hang
    }

    pub fn has_compared_anything(&self) -> bool {
        self.step.is_ok() || self.operations.compared > 0 || self.has_new_hang
    }
}
