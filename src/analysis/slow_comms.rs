//! Finds communicators that take much longer than others of their shape for the same work, once all ranks are there.

use super::diagnosis::SlowComm;
use super::figures::median;
use super::performance::Group;
use super::rules::Rules;
use crate::model::{Comm, CommIndex, Job, Nanos, op};
use std::collections::{BTreeMap, BTreeSet};

/// What the communicators of one role have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CommShape {
    /// Each member's distance from the first.
    distances: Vec<u32>,
    hosts: usize,
}

/// None for a communicator whose times can't be compared with another's.
fn shape(job: &Job, comm: &Comm) -> Option<CommShape> {
    if comm.shows.mesh_axes || comm.size != Some(comm.members.len() as u32) {
        return None;
    }
    let mut hosts = BTreeSet::new();
    for rank in &comm.members {
        let data = job.ranks.get(rank).filter(|data| !data.info.is_emulated)?;
        hosts.insert(&data.info.host);
    }
    let first = comm.members.first()?;
    Some(CommShape { distances: comm.members.iter().map(|rank| rank.0 - first.0).collect(), hosts: hosts.len() })
}

/// For each communicator that has a shape, a number that it shares with those of the same shape.
fn shape_numbers(job: &Job) -> Vec<Option<usize>> {
    let mut known = BTreeMap::new();
    let mut numbers = Vec::new();
    for comm in &job.comms {
        let next = known.len();
        numbers.push(shape(job, comm).map(|shape| *known.entry(shape).or_insert(next)));
    }
    numbers
}

fn is_comparable(group: &Group, rules: &Rules) -> bool {
    group.latencies.sample.count() >= rules.comm_operations
        && group.latencies.is_precise()
        && op::synchronises(group.first().op)
        && group.first().bytes.is_some()
        && group.members.iter().all(|operation| operation.is_alone)
}

/// The sets of groups that do the same work on communicators of the same shape.
fn peer_sets<'a>(job: &Job, groups: &'a [Group<'a>], rules: &Rules) -> Vec<Vec<&'a Group<'a>>> {
    let shapes = shape_numbers(job);
    let mut alike: BTreeMap<_, Vec<&Group>> = BTreeMap::new();
    for group in groups.iter().filter(|group| is_comparable(group, rules)) {
        let first = group.first();
        if let Some(shape) = shapes[first.series().comm.0] {
            let key = (shape, first.op, first.bytes, first.datatype, first.algorithm, first.protocol);
            alike.entry(key).or_default().push(group);
        }
    }
    alike.into_values().filter(|peers| peers.len() >= rules.comm_peers).collect()
}

fn median_latency(group: &Group) -> Nanos {
    group.latencies.sample.median().unwrap_or(0)
}

/// Gives each slow communicator once, in the job's order.
pub fn find<'a>(job: &Job, groups: &'a [Group<'a>], rules: &Rules) -> Vec<SlowComm> {
    let mut spent: Vec<Nanos> = vec![0; job.comms.len()];
    for group in groups {
        let sum = &mut spent[group.first().series().comm.0];
        *sum = sum.saturating_add(group.latencies.sample.sum());
    }
    let mut slow: BTreeMap<CommIndex, SlowComm> = BTreeMap::new();
    for peers in peer_sets(job, groups, rules) {
        let usual = median(peers.iter().map(|group| median_latency(group))).unwrap_or(0);
        for group in &peers {
            let comm = group.first().series().comm;
            let latency = median_latency(group);
            let matters = group.latencies.sample.sum() >= spent[comm.0] / rules.comm_time_parts;
            if matters && latency / rules.comm_ratio >= usual.max(1) {
                let others = peers.len() - 1;
                slow.entry(comm).or_insert(SlowComm { comm, workload: group.workload(), latency, usual, others });
            }
        }
    }
    slow.into_values().collect()
}
