//! Finds the barriers that an input doesn't have, such as those over Gloo or in a collective that wasn't timed.
//!
//! Ranks that become ready at very different times and then start an operation together have waited for each other.
//! Without a barrier that wait would pass for work, and the ranks that came first would be blamed.

use super::launches::Meeting;
use super::node::{Attendance, Dependency, Edge, Length, Node, NodeId, RankGraph, Standing, Timing};
use super::places::Positions;
use super::steps::GraphStep;
use crate::model::{Nanos, Time};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// The starts are together if they are this many times closer than the times at which the ranks were ready.
const TIMES_CLOSER: f64 = 10.0;
/// A barrier matters if those times differ by this share of a step, on average.
const LEAST_SHARE: f64 = 0.005;
/// To rule out chance, they start together in so many steps, and in this percentage of those that can tell.
const LEAST_STEPS: usize = 3;
const TOGETHER_PERCENT: usize = 80;
/// The stages of a pipeline leave one barrier if they start within this time, and the polling error, of each other.
const SAME_BARRIER: Nanos = 1_000_000;
/// A position is judged by so many of its places.
const SAMPLED_PLACES: usize = 16;

pub struct Barrier {
    members: Vec<NodeId>,
    /// Nodes that wait here although their peers don't, each with its peers' work.
    guests: Vec<(NodeId, Nanos)>,
    /// When the members went on.
    release: Time,
}

fn node(ranks: &[RankGraph], id: NodeId) -> &Node {
    &ranks[id.rank as usize].nodes[id.node as usize]
}

/// All nodes must be connected operations.
pub fn find(ranks: &[RankGraph], positions: &Positions, steps: &[GraphStep], poll_error: Nanos) -> Vec<Barrier> {
    let members_of = |place: usize| {
        let all = positions.members.of(place).iter().copied();
        Vec::from_iter(all.filter(|&id| node(ranks, id).standing == Standing::Comparable))
    };
    let step = steps.iter().map(|step| step.measured).filter(|&nanos| nanos > 0.0).reduce(f64::min).unwrap_or(0.0);
    let least_spread = (LEAST_SHARE * step).max(2.0 * poll_error as f64);
    let is_behind_barrier = |places: &&Vec<usize>| {
        let sample = places.iter().step_by(places.len().div_ceil(SAMPLED_PLACES)).map(|&place| members_of(place));
        start_together(ranks, sample, least_spread)
    };
    let places: Vec<usize> = positions.all.par_iter().filter(is_behind_barrier).flatten().copied().collect();

    let mut barriers = Vec::new();
    for members in places.into_iter().map(members_of).filter(|members| members.len() > 1) {
        barriers.push(Barrier {
            release: median(members.iter().map(|&id| node(ranks, id).start)),
            members,
            guests: Vec::new(),
        });
    }
    barriers.sort_by_key(|barrier| (barrier.release, barrier.members[0].rank));
    let stage = |id: &NodeId| ranks[id.rank as usize].stage;
    barriers.dedup_by(|later, first| {
        let is_same = later.release - first.release <= SAME_BARRIER + poll_error
            && first.members.iter().all(|id| stage(id) != stage(&later.members[0]));
        if is_same {
            first.members.append(&mut later.members);
        }
        is_same
    });
    add_guests(&mut barriers, ranks, positions, SAME_BARRIER + poll_error);
    barriers
}

impl Barrier {
    /// All members are taken to have as much work before it as the last to be ready.
    fn work(&self, ranks: &[RankGraph]) -> Nanos {
        let last_ready = self.members.iter().map(|&id| node(ranks, id).ready()).max().unwrap_or(self.release);
        (self.release - last_ready).max(0)
    }
}

/// A single rank may wait for a barrier too, as one that logs the loss does. It starts with the members in most steps,
/// after a longer gap than its peers', and the members didn't wait for it.
fn add_guests(barriers: &mut [Barrier], ranks: &[RankGraph], positions: &Positions, tolerance: Nanos) {
    let mut meetings: FxHashMap<(u32, u32), Vec<(usize, NodeId)>> = FxHashMap::default();
    let steps = |id: NodeId| positions.places[node(ranks, id).place as usize].step;
    let step_count = BTreeSet::from_iter(barriers.iter().map(|barrier| steps(barrier.members[0]))).len();
    for (index, barrier) in barriers.iter().enumerate() {
        let member_stages = BTreeSet::from_iter(barrier.members.iter().map(|id| ranks[id.rank as usize].stage));
        for (rank, own) in (0..).zip(ranks).filter(|(_, own)| !member_stages.contains(&own.stage)) {
            let first = own.nodes.partition_point(|each| each.start < barrier.release - tolerance);
            if let Some(found) = own.nodes.get(first).filter(|each| each.start <= barrier.release + tolerance) {
                let kind = positions.places[found.place as usize].kind;
                meetings.entry((rank, kind)).or_default().push((index, NodeId { rank, node: first as u32 }));
            }
        }
    }
    let regular = meetings.into_values().filter(|all| all.len() >= LEAST_STEPS && 2 * all.len() > step_count);
    for (index, id) in regular.flatten() {
        let peers = positions.members.of(node(ranks, id).place as usize);
        let usual: Nanos = median(peers.iter().map(|&peer| node(ranks, peer).work as Nanos));
        if node(ranks, id).work as Nanos - usual > 2 * barriers[index].work(ranks) {
            barriers[index].guests.push((id, usual));
        }
    }
}

/// Whether the nodes start together at nearly all places at which they were ready at different times.
fn start_together(ranks: &[RankGraph], places: impl Iterator<Item = Vec<NodeId>>, least_spread: f64) -> bool {
    let mut telling = 0;
    let mut together = 0;
    for members in places.filter(|members| members.len() > 1) {
        let of_readiness = spread(members.iter().map(|&id| node(ranks, id).ready()));
        if of_readiness > least_spread * members.len() as f64 {
            let of_starts = spread(members.iter().map(|&id| node(ranks, id).start));
            telling += 1;
            together += usize::from(of_readiness > TIMES_CLOSER * of_starts);
        }
    }
    together >= LEAST_STEPS && 100 * together >= TOGETHER_PERCENT * telling
}

fn median<T: Copy + Ord>(times: impl Iterator<Item = T>) -> T {
    let mut times = Vec::from_iter(times);
    let middle = times.len() / 2;
    *times.select_nth_unstable(middle).1
}

/// The sum of the times' distances from their median.
fn spread(times: impl Iterator<Item = Time> + Clone) -> f64 {
    let middle = median(times.clone());
    times.map(|time| (time - middle).abs() as f64).sum()
}

/// One rank's way through a barrier.
struct Passage {
    meeting: u32,
    work: Nanos,
    release: Time,
}

/// Gives each barrier a meeting, and puts a node for it before each of its members.
pub fn insert(barriers: &[Barrier], ranks: &mut [RankGraph], meetings: &mut Vec<Meeting>) {
    let mut passages: Vec<FxHashMap<u32, Passage>> = ranks.iter().map(|_| FxHashMap::default()).collect();
    for barrier in barriers {
        let work = barrier.work(ranks);
        let all = barrier.members.iter().map(|&id| (id, work)).chain(barrier.guests.iter().copied());
        let release = all.clone().map(|(id, work)| node(ranks, id).ready() + work).max().unwrap_or(barrier.release);
        for (id, work) in all {
            passages[id.rank as usize].insert(id.node, Passage { meeting: meetings.len() as u32, work, release });
        }
        meetings.push(Meeting::of_barrier(barrier.members.len() + barrier.guests.len()));
    }
    ranks.par_iter_mut().zip(passages).for_each(|(rank, passages)| *rank = with_barriers(rank, &passages));
}

fn with_barriers(old: &RankGraph, passages: &FxHashMap<u32, Passage>) -> RankGraph {
    let mut new = RankGraph { rank: old.rank, stage: old.stage, ..RankGraph::default() };
    let mut new_indices: Vec<usize> = Vec::new();
    for (index, node) in old.nodes.iter().enumerate() {
        let moved = |edge: &Edge| {
            let back = new.nodes.len() - new_indices[index - usize::from(edge.back)];
            Some(Edge { back: back.try_into().ok()?, ..*edge })
        };
        let mut edges = Vec::from_iter(old.edges_of(index).iter().filter_map(moved));
        let mut node = node.clone();
        if let Some(&Passage { meeting, work, release }) = passages.get(&(index as u32)) {
            let barrier = Node {
                place: node.place,
                host: node.host.min(work as Length),
                // Any member may have been slow on its way there, and the others would only have waited.
                standing: Standing::OutOfLine,
                ..Node::new(node.ready() + work, release, Timing::Barrier)
            };
            new.push(barrier, &edges, &[Attendance { instance: meeting, waits: true, ..old.attendances_of(index)[0] }]);
            edges = vec![Edge { back: 1, dependency: Dependency::End, is_inferred: true }];
            node.host = 0.0;
        }
        new_indices.push(new.push(node, &edges, old.attendances_of(index)));
    }
    new
}
