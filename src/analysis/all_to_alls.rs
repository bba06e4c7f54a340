//! Finds the all-to-alls that a job makes of sends and receives, so that the time of each counts once.

use super::operations::{self, Measured};
use super::rules::Rules;
use crate::graph::{Graph, RankGraph};
use crate::model::{CommIndex, Ending, Entry, Instance, Interval, Job, Kind, Nanos, Rank, Series, op};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A step of a ring is one send and one receive.
const RING_ENTRIES: usize = 2;

/// Each is described as a collective would be: by one entry for each of its ranks.
#[derive(Default)]
pub struct AllToAlls {
    pub entries: Vec<Entry>,
    /// In order of communicator and time. Their entries are numbered as if they followed the job's.
    instances: Vec<Instance>,
    /// For each of the job's instances, whether it is a part of one. It is empty if there are none.
    is_part: Vec<bool>,
}

impl AllToAlls {
    pub fn find(job: &Job, graph: &Graph) -> AllToAlls {
        let launches: Vec<Launch> = graph.ranks.par_iter().flat_map_iter(|rank| launches(job, graph, rank)).collect();
        let groups = groups(job, launches);
        if groups.is_empty() {
            return AllToAlls::default();
        }
        let mut found = AllToAlls { is_part: vec![false; job.instances.len()], ..AllToAlls::default() };
        for of_comm in groups.chunk_by(|a, b| a[0].comm == b[0].comm) {
            for (seq, group) in (0..).zip(of_comm) {
                found.add(job, seq, group);
            }
        }
        found.add_empty_transfers(job, &groups);
        found
    }

    fn add(&mut self, job: &Job, seq: u64, group: &[Launch]) {
        let series = Series { comm: group[0].comm, pair: None, op: Some(op::ALL_TO_ALL) };
        let first = job.entries.len() + self.entries.len();
        for of_rank in group.chunk_by(|a, b| a.rank.rank == b.rank.rank) {
            let parts = Vec::from_iter(of_rank.iter().flat_map(|launch| launch.entries(job)));
            self.entries.push(merged(job, &parts, series, seq));
        }
        self.instances.push(Instance { series, seq, entries: first..job.entries.len() + self.entries.len() });
        for instance in group.iter().flat_map(Launch::instances) {
            self.is_part[instance] = true;
        }
    }

    /// The graph leaves out the transfers of no bytes, but they have the times of their launch too.
    fn add_empty_transfers(&mut self, job: &Job, groups: &[Vec<Launch>]) {
        let mut times: FxHashMap<(Rank, CommIndex), Vec<Interval>> = FxHashMap::default();
        for launch in groups.iter().flatten() {
            times.entry((launch.rank.rank, launch.comm)).or_default().push(launch.interval());
        }
        let is_within = |entry: &Entry| {
            let (Some(own), Some(all)) = (entry.gpu.or(entry.call), times.get(&(entry.rank, entry.series.comm))) else {
                return false;
            };
            all[..all.partition_point(|launch| launch.start <= own.end)]
                .last()
                .is_some_and(|last| own.start <= last.end)
        };
        for (instance, is_part) in job.instances.iter().zip(&mut self.is_part) {
            let entries = job.entries_of(instance);
            let is_empty = instance.series.pair.is_some() && entries.iter().all(|entry| entry.bytes == Some(0));
            *is_part |= is_empty && entries.iter().any(is_within);
        }
    }

    pub fn measure(&self, job: &Job, warmup: usize, rules: &Rules) -> Vec<Measured<'_>> {
        let entries_of = |instance: &Instance| {
            &self.entries[instance.entries.start - job.entries.len()..instance.entries.end - job.entries.len()]
        };
        let instances = self.instances.iter().map(|each| (each, entries_of(each)));
        let mut all = operations::measure_all(job, instances, warmup, rules);
        for each in &mut all {
            each.latency = until_last_end(job, each, rules).max(each.latency);
        }
        all
    }

    /// Those of all the job's operations that are no part of an all-to-all.
    pub fn others<'a>(&self, operations: &'a [Measured<'a>]) -> impl Iterator<Item = &'a Measured<'a>> {
        let others = operations.iter().enumerate().filter(|&(index, _)| self.is_part.get(index) != Some(&true));
        others.map(|(_, operation)| operation)
    }
}

/// A rank is through when its own transfers are, so an all-to-all lasts from the last start to the last end. None unless
/// the times and the clocks are good enough to tell that.
fn until_last_end(job: &Job, all_to_all: &Measured, rules: &Rules) -> Option<Nanos> {
    let arrivals = all_to_all.arrivals.filter(|_| !all_to_all.is_polled)?;
    let ended = all_to_all.entries.iter().filter(|entry| entry.nanos().is_some());
    let (end, rank) = ended.filter_map(|entry| Some((entry.gpu?.end, entry.rank))).max()?;
    let clock_error = job.clock_error_between(arrivals.last_rank, rank)?;
    Some(end - arrivals.last).filter(|&nanos| nanos > clock_error.saturating_mul(rules.transfer_clock_margin))
}

/// A launch that has only sends and receives, all on one communicator.
struct Launch<'a> {
    rank: &'a RankGraph,
    node: usize,
    comm: CommIndex,
    reach: Reach,
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// No more than a step of a pipeline or of a ring.
    Neighbours,
    Several,
    /// It sends to every other rank of the communicator, and receives from every one.
    AllPeers,
}

impl Launch<'_> {
    fn instances(&self) -> impl Iterator<Item = usize> {
        self.rank.attendances_of(self.node).iter().map(|attendance| attendance.instance as usize)
    }

    fn entries<'a>(&self, job: &'a Job) -> impl Iterator<Item = &'a Entry> {
        self.rank.attendances_of(self.node).iter().map(|attendance| &job.entries[attendance.entry as usize])
    }

    fn interval(&self) -> Interval {
        let node = &self.rank.nodes[self.node];
        Interval::new(node.start, node.end)
    }

    fn find_reach(&self, job: &Job, graph: &Graph) -> Reach {
        let count = self.entries(job).count();
        if count <= RING_ENTRIES || graph.operation_of(job, self.rank, self.node) != op::ALL_TO_ALL {
            return Reach::Neighbours;
        }
        let comm = job.comm(self.comm);
        let peers = comm.size.map_or(comm.members.len(), |size| size as usize).saturating_sub(1);
        let with_others = self.entries(job).filter(|entry| !is_with_itself(entry));
        let directions = FxHashSet::from_iter(with_others.map(|entry| (entry.sends(), entry.peer, entry.series.pair)));
        let sends = directions.iter().filter(|&&(sends, ..)| sends).count();
        if sends >= peers && directions.len() - sends >= peers { Reach::AllPeers } else { Reach::Several }
    }
}

fn is_with_itself(entry: &Entry) -> bool {
    entry.peer == Some(entry.rank)
}

fn launches<'a>(job: &Job, graph: &Graph, rank: &'a RankGraph) -> Vec<Launch<'a>> {
    let mut launches = Vec::new();
    for node in (0..rank.nodes.len()).filter(|&node| rank.nodes[node].is_operation()) {
        let mut launch = Launch { rank, node, comm: rank.entry(node, job).series.comm, reach: Reach::Neighbours };
        if launch.entries(job).all(|entry| entry.op.is_p2p() && entry.series.comm == launch.comm) {
            launch.reach = launch.find_reach(job, graph);
            launches.push(launch);
        }
    }
    launches
}

/// The launches of each all-to-all, which their transfers link together. One that leaves out the peers that it has
/// nothing for counts too, if its communicator has a launch that reaches all.
fn groups<'a>(job: &Job, mut launches: Vec<Launch<'a>>) -> Vec<Vec<Launch<'a>>> {
    let whole = launches.iter().filter(|launch| launch.reach == Reach::AllPeers);
    let comms = FxHashSet::from_iter(whole.map(|launch| launch.comm));
    launches.retain(|launch| comms.contains(&launch.comm));
    if launches.is_empty() {
        return Vec::new();
    }
    let mut sets = DisjointSets(Vec::from_iter(0..launches.len()));
    let mut first_launches: Vec<Option<u32>> = vec![None; job.instances.len()];
    for (index, launch) in launches.iter().enumerate() {
        for instance in launch.instances() {
            sets.join(index, *first_launches[instance].get_or_insert(index as u32) as usize);
        }
    }
    let mut linked: BTreeMap<usize, Vec<Launch>> = BTreeMap::new();
    for (index, launch) in launches.into_iter().enumerate() {
        linked.entry(sets.root(index)).or_default().push(launch);
    }
    let mut groups = Vec::from_iter(linked.into_values().filter(|group| is_all_to_all(job, group)));
    groups.sort_by_key(|group| (group[0].comm, group[0].interval()));
    groups
}

/// In a gather or a scatter, only the root has several peers.
fn is_all_to_all(job: &Job, group: &[Launch]) -> bool {
    let goes_both_ways = |launch: &Launch| {
        let with_others = || launch.entries(job).filter(|entry| !is_with_itself(entry));
        with_others().any(Entry::sends) && !with_others().all(Entry::sends)
    };
    group.iter().any(|launch| launch.reach != Reach::Neighbours && goes_both_ways(launch))
}

/// Each element's parent. A root is its own.
struct DisjointSets(Vec<usize>);

impl DisjointSets {
    fn root(&mut self, mut element: usize) -> usize {
        while self.0[element] != element {
            self.0[element] = self.0[self.0[element]];
            element = self.0[element];
        }
        element
    }

    fn join(&mut self, a: usize, b: usize) {
        let root = self.root(a);
        self.0[root] = self.root(b);
    }
}

/// One rank's sends and receives as one entry. Its copy to itself has only the times of the whole launch, which may
/// hold the making of connections, so the times are those of the others.
fn merged(job: &Job, parts: &[&Entry], series: Series, seq: u64) -> Entry {
    let mut timed = Vec::from_iter(parts.iter().copied().filter(|entry| !is_with_itself(entry)));
    if timed.is_empty() {
        timed = parts.to_vec();
    }
    let first = timed[0];
    let kind =
        Kind { series, op: op::ALL_TO_ALL, bytes: size(job, parts), datatype: first.datatype, ..Kind::default() };
    Entry {
        state: first.state,
        call: parts.iter().filter_map(|entry| entry.call).reduce(Interval::hull),
        gpu: timed.iter().filter_map(|entry| entry.gpu).reduce(Interval::hull),
        errors: first.errors,
        ending: ending(&timed),
        ..Entry::new(first.rank, Some(seq), Arc::new(kind))
    }
}

/// A send ends once its data is buffered, so the receives say when the launch ended.
fn ending(parts: &[&Entry]) -> Ending {
    let receives = parts.iter().filter(|entry| !entry.sends());
    receives.map(|entry| entry.ending).find(|&ending| ending != Ending::Known).unwrap_or(Ending::Known)
}

/// All that a rank sends. nccl-tests counts the rank's own share too, so one that sends to all but itself gets that added.
fn size(job: &Job, parts: &[&Entry]) -> Option<u64> {
    let sends = Vec::from_iter(parts.iter().filter(|entry| entry.sends()));
    let sent = sends.iter().try_fold(0u64, |sum, entry| sum.checked_add(entry.bytes?))?;
    let count = sends.len() as u64;
    let lacks_own_share = job.comm(parts[0].series.comm).size.is_some_and(|size| u64::from(size) == count + 1)
        && !sends.iter().any(|entry| is_with_itself(entry));
    if lacks_own_share { sent.checked_add(sent.checked_div(count)?) } else { Some(sent) }
}
