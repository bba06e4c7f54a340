//! Whether a timeline shows the critical path. That takes the whole job in memory, which a timeline otherwise doesn't.

use crate::analysis::slowness::Model;
use crate::analysis::waits::{OpenedCollective, Waits};
use crate::analysis::{Rules, operations};
use crate::export::timeline::{DrawnCollectives, DrawnPath};
use crate::model::Job;

/// What a timeline has of the critical path.
pub enum PathChoice {
    /// The job's path, and those through single collectives.
    Drawn(DrawnPath, DrawnCollectives),
    /// The input is too large to find it unasked.
    TooLarge,
    LeftOut,
}

impl PathChoice {
    pub fn of(job: &Job) -> PathChoice {
        let rules = &Rules::default();
        let model = Model::new(job, &operations::measure(job, 0, rules));
        PathChoice::Drawn(DrawnPath::new(job, &model.graph), DrawnCollectives::new(job, &Waits::new(job, rules).opened))
    }

    pub fn of_collective(job: &Job, opened: OpenedCollective) -> PathChoice {
        PathChoice::Drawn(DrawnPath::default(), DrawnCollectives::new(job, &[opened]))
    }

    /// The default. The path of a job without such a finding runs through its ranks by chance, and would only add slices.
    pub fn if_slow(job: &Job) -> PathChoice {
        let rules = &Rules::default();
        let operations = operations::measure(job, 0, rules);
        let model = Model::new(job, &operations);
        let waits = Waits::new(job, rules);
        let is_slow = !model.slowness(job, &operations, rules).findings.is_empty();
        if !is_slow && waits.findings().next().is_none() {
            return PathChoice::LeftOut;
        }
        let of_job = if is_slow { DrawnPath::new(job, &model.graph) } else { DrawnPath::default() };
        PathChoice::Drawn(of_job, DrawnCollectives::new(job, &waits.opened))
    }
}
