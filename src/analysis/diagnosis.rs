//! What can be wrong with a job, with the evidence. `export::wording` puts each into a sentence.

use super::hangs::HangDiagnosis;
use crate::model::{CommIndex, Nanos, Rank};
use std::collections::BTreeSet;

#[derive(Debug, PartialEq)]
pub enum Diagnosis {
    Hang(HangDiagnosis),
    SlowStage(SlowStage),
    Straggler(Straggler),
    SlowLink(SlowLink),
    SlowComm(SlowComm),
}

/// One operation of a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OperationId {
    pub comm: CommIndex,
    pub seq: u64,
    pub name: &'static str,
}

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

#[derive(Debug, PartialEq)]
pub struct SlowStage {
    pub stage: SlowestStage,
    pub ranks: Vec<Rank>,
}

#[derive(Debug, PartialEq)]
pub struct Straggler {
    pub rank: Rank,
    pub pattern: LatePattern,
    /// How long the other ranks waited for it, in all.
    pub caused_wait: Nanos,
    /// On how many communicators they did.
    pub comms_reached: usize,
}

/// How a straggler was late by its own doing.
#[derive(Debug, PartialEq)]
pub enum LatePattern {
    Often { times: usize, collectives: usize, mean: Nanos, mostly_on: CommIndex },
    Lately { since: OperationId, times: usize, mean: Nanos },
    Once { operation: OperationId, by: Nanos },
}

/// The slow channels from one rank to another, together.
#[derive(Debug, Default, PartialEq)]
pub struct SlowLink {
    pub from: Rank,
    pub to: Rank,
    pub channels: BTreeSet<u32>,
    pub bytes: f64,
    /// The nanoseconds that those bytes took, and that they would have taken on the links like it.
    pub nanos: f64,
    pub usual_nanos: f64,
}

#[derive(Debug, PartialEq)]
pub struct SlowComm {
    pub comm: CommIndex,
    pub workload: Workload,
    pub latency: Nanos,
    /// The median of the communicators of its shape, and how many others those are.
    pub usual: Nanos,
    pub others: usize,
}
