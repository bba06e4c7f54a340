//! Whether a timeline shows the critical path. That takes the whole job in memory, which a timeline otherwise doesn't.

use crate::analysis::slowness::Model;
use crate::analysis::{Rules, operations};
use crate::export::timeline::DrawnPath;
use crate::model::Job;

/// What a timeline has of the critical path.
pub enum PathChoice {
    Drawn(DrawnPath),
    /// The input is too large to find it unasked.
    TooLarge,
    LeftOut,
}

impl PathChoice {
    pub fn of(job: &Job) -> PathChoice {
        let model = Model::new(job, &operations::measure(job, 0, &Rules::default()));
        PathChoice::Drawn(DrawnPath::new(job, &model.graph))
    }

    /// The default. The path of a job without such a finding runs through its ranks by chance, and would only add slices.
    pub fn if_slow(job: &Job) -> PathChoice {
        let rules = &Rules::default();
        let operations = operations::measure(job, 0, rules);
        let model = Model::new(job, &operations);
        if model.slowness(job, &operations, rules).findings.is_empty() {
            return PathChoice::LeftOut;
        }
        PathChoice::Drawn(DrawnPath::new(job, &model.graph))
    }
}
