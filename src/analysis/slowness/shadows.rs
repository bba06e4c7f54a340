//! Recognises ranks that only seem to be late, because of another fault.
//!
//! Where a collective runs beside the work, the input may not show which part of that work waits for it. A rank that waits
//! is then seen to do only the rest, so a rank that comes last to the collective, and doesn't wait, seems to do more.

use super::problems::{Late, LateCause, Problem};
use super::suspect::Suspect;
use crate::graph::Graph;
use crate::model::{Job, Rank, op};
use std::collections::BTreeSet;

fn late(suspect: &Suspect) -> Option<&Late> {
    match &suspect.problem {
        Problem::Late(late) => Some(late),
        _ => None,
    }
}

/// Whether the late ranks are just the members of a slow communicator, which makes them come last.
pub fn is_of_route(job: &Job, problem: &Problem, route: &Problem) -> bool {
    let Problem::Late(late) = problem else { return false };
    let has_own_cause = matches!(late.cause, LateCause::MoreWork { .. });
    !has_own_cause && matches!(route, Problem::SlowRoute(_)) && route.ranks(job) == late.ranks
}

/// The names of the suspects that only share a communicator with a slower rank, as its tensor-parallel partners do. In a
/// job that gathers its weights layer by layer, that rank makes them come last to their own all-gathers.
pub fn of_later_ranks(job: &Job, graph: &Graph, suspects: &[Suspect]) -> Vec<String> {
    let are_partners = |partners: &Late, later: &Late| {
        let together = &partners.ranks | &later.ranks;
        let is_theirs = |members: &BTreeSet<Rank>| {
            2 * together.len() > members.len()
                && together.is_subset(members)
                && gathers_layers_from_others(job, graph, members)
        };
        later.excess > partners.excess
            && later.ranks.len() == 1
            && job.comms.iter().any(|comm| is_theirs(&comm.members))
    };
    let is_shadow = |suspect: &&Suspect| {
        let Some(partners) = late(suspect).filter(|late| late.cause == LateCause::SlowGpu) else { return false };
        suspects.iter().filter_map(late).any(|later| are_partners(partners, later))
    };
    suspects.iter().filter(is_shadow).map(|suspect| suspect.name.clone()).collect()
}

/// Whether the first of these ranks gathers from ranks beyond them, between its other operations and often in a step.
fn gathers_layers_from_others(job: &Job, graph: &Graph, ranks: &BTreeSet<Rank>) -> bool {
    /// A sharded optimizer gathers once a step.
    const LEAST_IN_STEP: usize = 2;
    let Some(index) = ranks.first().and_then(|&rank| graph.index_of(rank)) else { return false };
    let rank = &graph.ranks[index];
    let is_gather = |node: usize| {
        let entry = rank.entry(node, job);
        entry.op == op::ALL_GATHER && !job.comm(entry.series.comm).members.is_subset(ranks)
    };
    let operations = (0..rank.nodes.len()).filter(|&node| rank.nodes[node].is_operation());
    let are_gathers = Vec::from_iter(operations.map(is_gather));
    let runs = are_gathers.windows(2).filter(|pair| pair[1] && !pair[0]).count();
    runs >= LEAST_IN_STEP * graph.steps.len()
}
