//! What findings and facts speak of.

use crate::model::Nanos;

/// Operations of one kind and size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Workload {
    pub name: &'static str,
    pub bytes: Option<u64>,
}

/// The slowest stage of a pipeline, by its forward and backward passes in the median step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlowestStage {
    pub number: u64,
    pub busy: Nanos,
    /// The median of the other stages.
    pub usual: Nanos,
}
