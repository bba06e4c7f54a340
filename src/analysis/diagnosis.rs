//! What findings and facts speak of.

use crate::model::{Nanos, Rank};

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

/// An operation, as the table `collectives` names it.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub comm: String,
    pub seq: u64,
    pub name: &'static str,
    pub is_collective: bool,
    pub step: Option<u64>,
}

/// The way from a step to one wait.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub operation: Identity,
    pub waiter: Rank,
    /// The rank that it waited for directly.
    pub peer: Option<Rank>,
    pub is_for_room: bool,
    pub channel: Option<u32>,
    pub primitive: Option<&'static str>,
    /// The part of the wait that began at the origin.
    pub nanos: Nanos,
}
