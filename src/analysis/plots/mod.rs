//! What the page draws beside the tables, cut to a size that a browser holds for any job.
//!
//! Times are in microseconds. Wherever something is left out, the result says how much, and keeps the extremes.

mod arrivals;
mod heat;
pub mod operation;
pub mod precision;
mod ranks;
pub mod schedule;
mod steps;

use super::hangs::last_calls::{self, LastCallRow};
use super::operations::Measured;
use super::slowness::Slowness;
use super::waits::OpenedCollective;
use crate::graph::Graph;
use crate::model::{Job, Rank};
use arrivals::ArrivalWaits;
use heat::HeatMap;
use operation::OperationDetail;
use precision::Precision;
use ranks::Ranks;
use schedule::Schedule;
use serde::Serialize;
use std::collections::BTreeSet;
use steps::StepTimes;

/// The table `last_calls` has the ranks at fault. The page has the calls of so many ranks beside them.
const MOST_RANKS_WITH_CALLS: usize = 64;

#[derive(Serialize)]
pub struct Plots {
    pub ranks: Ranks,
    pub steps: StepTimes,
    pub heat: Option<HeatMap>,
    pub arrival_waits: Option<ArrivalWaits>,
    /// The most telling step comes first.
    pub schedules: Vec<Schedule>,
    /// The most telling operation comes first.
    pub operations: Vec<OperationDetail>,
    /// Empty unless the job hangs.
    pub last_calls: Vec<LastCallRow>,
    pub precision: Precision,
}

/// What the plots are made from.
pub struct Subject<'a> {
    pub job: &'a Job,
    pub graph: &'a Graph,
    pub operations: &'a [Measured<'a>],
    pub slowness: &'a Slowness,
    pub opened: &'a [OpenedCollective],
    pub has_hang: bool,
    /// The ranks at the root of the hangs.
    pub stalled: &'a BTreeSet<Rank>,
}

impl Plots {
    pub fn new(Subject { job, graph, operations, slowness, opened, has_hang, stalled }: Subject) -> Plots {
        let of_findings = slowness.findings.iter().filter_map(|slow| slow.problem.ranks(job).first().copied());
        let suspects = Vec::from_iter(stalled.first().copied().into_iter().chain(of_findings));
        let schedules = schedule::most_telling(job, graph, &slowness.steps, &suspects);
        let first_step = schedules.first().map(|schedule| schedule.interval);
        let with_calls = job.ranks.keys().copied().take(if has_hang { MOST_RANKS_WITH_CALLS } else { 0 });
        Plots {
            ranks: Ranks::new(job, graph),
            steps: StepTimes::new(graph, &slowness.steps),
            heat: HeatMap::new(job, graph),
            arrival_waits: ArrivalWaits::new(graph, &slowness.steps),
            operations: operation::most_telling(job, operations, opened, first_step, &suspects),
            schedules,
            last_calls: last_calls::of_ranks(job, with_calls),
            precision: Precision::new(job),
        }
    }
}

/// Keeps the `most` items with the largest size, in their order. Returns how many it left out.
fn keep_largest<T>(items: &mut Vec<T>, most: usize, size: impl Fn(&T) -> f64) -> usize {
    let left_out = items.len().saturating_sub(most);
    if left_out > 0 {
        let mut numbered = Vec::from_iter(items.drain(..).enumerate());
        numbered.sort_by(|a, b| size(&b.1).total_cmp(&size(&a.1)));
        numbered.truncate(most);
        numbered.sort_by_key(|&(place, _)| place);
        items.extend(numbered.into_iter().map(|(_, item)| item));
    }
    left_out
}
