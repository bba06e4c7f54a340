//! Where a communicator's ranks are. Only operations of communicators with one shape can be compared.

use crate::analysis::performance::Group;
use crate::model::{Comm, Job, RankInfo, Time};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub ranks: u32,
    pub hosts: Option<u32>,
    pub is_emulated: bool,
}

/// The members that the input has.
pub fn members<'a>(job: &'a Job, comm: &'a Comm) -> impl Iterator<Item = &'a RankInfo<Time>> + Clone {
    comm.members.iter().filter_map(|rank| Some(&job.ranks.get(rank)?.info))
}

/// How many members each host has. None unless the input has all members, with their hosts.
pub fn ranks_by_host<'a>(job: &'a Job, comm: &'a Comm) -> Option<BTreeMap<&'a str, u32>> {
    let size = comm.size.filter(|&size| members(job, comm).count() == size as usize && !comm.shows.mesh_axes)?;
    let mut counts = BTreeMap::new();
    for member in members(job, comm) {
        match &member.host {
            Some(host) => *counts.entry(host.as_str()).or_default() += 1,
            None => return is_on_one_host(job).then(|| BTreeMap::from([("", size)])),
        }
    }
    Some(counts)
}

/// Older traces name no host. Each host numbers its GPUs from 0, so a job in which no number repeats has only one.
fn is_on_one_host(job: &Job) -> bool {
    let mut devices = BTreeSet::new();
    job.ranks
        .values()
        .all(|data| data.info.host.is_none() && data.info.device.as_ref().is_some_and(|own| devices.insert(own)))
}

impl Shape {
    pub fn of(job: &Job, comm: &Comm) -> Option<Shape> {
        Some(Shape {
            ranks: comm.size.filter(|&size| size > 1 && !comm.shows.mesh_axes)?,
            hosts: ranks_by_host(job, comm).map(|hosts| hosts.len() as u32),
            is_emulated: members(job, comm).any(|member| member.is_emulated),
        })
    }

    /// An unknown number of hosts may be any.
    pub fn may_be(self, other: Shape) -> bool {
        let has_same_hosts = self.hosts.zip(other.hosts).is_none_or(|(own, other)| own == other);
        self.ranks == other.ranks && self.is_emulated == other.is_emulated && has_same_hosts
    }
}

/// The nanoseconds of those of a group's operations that are pure transfers, in ascending order. Without all ranks, the
/// shortest duration may still hold a wait for one that is out of sight.
pub fn transfer_times(job: &Job, group: &Group) -> Vec<f64> {
    let comm = job.comm(group.first().series().comm);
    let mut times = Vec::new();
    for operation in group.latencies.counted.iter().filter(|each| each.is_alone && group.latencies.is_precise()) {
        let ends = if operation.op.is_p2p() { Some(2) } else { comm.size };
        let timed = operation.entries.iter().filter(|entry| entry.nanos().is_some()).count();
        if comm.is_benchmark || Some(timed as u32) == ends {
            times.extend(operation.latency.filter(|&nanos| nanos > 0).map(|nanos| nanos as f64));
        }
    }
    times.sort_by(f64::total_cmp);
    times
}

/// Of values in ascending order. It is the lower one of two in the middle.
pub fn middle(sorted: &[f64]) -> Option<f64> {
    sorted.get(sorted.len().checked_sub(1)? / 2).copied()
}
