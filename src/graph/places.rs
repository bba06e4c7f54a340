//! Places in the program. The ranks of a stage run the same program, so the launches that they make with one number on
//! communicators of one role are at the same place, and the work that leads up to them can be compared.

use super::node::{Length, NodeId, RankGraph, Timing};
use crate::model::{Comm, Job, Op, Rank, Time, op};
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;

#[derive(Clone, Debug, Default)]
pub struct Place {
    /// Places of one stage, role and operation have the same number here.
    pub kind: u32,
    /// A collective's places have the same number here in all stages.
    pub family: u32,
    pub seq: u64,
    /// Its first node.
    pub example: NodeId,
    /// An index into the graph's steps.
    pub step: Option<u32>,
    /// The place that comes before it on most ranks.
    pub previous: Option<u32>,
    /// How many ranks' work at this place can be compared.
    pub peers: u32,
    /// The work of a healthy rank here. It is the lower quartile, so that half the ranks may be slow.
    pub usual: Length,
    pub median: Length,
    pub mean: Length,
    /// The median of the parts of that work that were the host's.
    pub median_host: Length,
    /// Most ranks were queued here, so their work follows from that of the few that came late.
    pub is_mostly_queued: bool,
    /// An estimate of the work that ran beside the previous operation, if all ranks were queued behind that.
    pub hidden: Length,
    /// The share of the work here that is not also the work before an earlier operation. Two operations on different
    /// streams may wait for the same work, which must count once in a sum.
    pub fresh_share: f32,
}

/// What the communicators have in common that do one job for different ranks, such as all tensor-parallel groups.
#[derive(PartialEq, Eq, Hash)]
struct Role<'a> {
    name: Option<&'a str>,
    size: usize,
    /// The distance between its first two members.
    stride: u32,
    /// Tells apart the communicators that have the very same members, in the order of their first use.
    ordinal: usize,
}

/// A number for the role of each of the job's communicators.
pub fn roles(job: &Job) -> Vec<u32> {
    let mut first_uses = vec![Time(i64::MAX); job.comms.len()];
    for series in job.instances.chunk_by(|a, b| a.series == b.series) {
        let entry = &job.entries_of(&series[0])[0];
        let first_use = &mut first_uses[series[0].series.comm.0];
        *first_use = entry.call.or(entry.gpu).map_or(*first_use, |interval| interval.start.min(*first_use));
    }
    let mut in_order = Vec::from_iter(0..job.comms.len());
    in_order.sort_by_key(|&index| (first_uses[index], &job.comms[index].name));

    let mut alike: FxHashMap<(Option<Rank>, Role), usize> = FxHashMap::default();
    let mut numbers = FxHashMap::default();
    let mut roles = vec![0; job.comms.len()];
    for index in in_order {
        let comm = &job.comms[index];
        let earlier = alike.entry((comm.members.first().copied(), role(comm, 0))).or_default();
        let next = numbers.len() as u32;
        roles[index] = *numbers.entry(role(comm, *earlier)).or_insert(next);
        *earlier += 1;
    }
    roles
}

fn role(comm: &Comm, ordinal: usize) -> Role<'_> {
    let mut members = comm.members.iter();
    let stride = members.next().zip(members.next()).map_or(0, |(first, second)| second.0 - first.0);
    Role {
        name: comm.role.as_deref(),
        size: comm.size.map_or(comm.members.len(), |size| size as usize),
        stride,
        ordinal,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PlaceKind {
    stage: usize,
    role: u32,
    op: Op,
    /// For a pipeline's transfer, the distance to its peer.
    direction: i64,
    is_timed: bool,
}

/// Gives each node its place, and returns the places.
pub fn assign(job: &Job, ranks: &mut [RankGraph], roles: &[u32], has_pipeline: bool) -> Vec<Place> {
    let mut kinds: FxHashMap<PlaceKind, u32> = FxHashMap::default();
    let mut families: FxHashMap<PlaceKind, u32> = FxHashMap::default();
    let mut known: FxHashMap<(u32, u64), u32> = FxHashMap::default();
    let mut places = Vec::new();
    for (rank_index, rank) in (0..).zip(ranks) {
        for index in 0..rank.nodes.len() {
            let (kind, seq) = identify(job, rank, index, roles, has_pipeline);
            let family = PlaceKind { stage: if kind.op.is_p2p() { kind.stage } else { 0 }, ..kind };
            let kind = number(&mut kinds, kind);
            let place = *known.entry((kind, seq)).or_insert(places.len() as u32);
            if place as usize == places.len() {
                let example = NodeId { rank: rank_index, node: index as u32 };
                places.push(Place { kind, family: number(&mut families, family), seq, example, ..Place::default() });
            }
            rank.nodes[index].place = place;
        }
    }
    places
}

fn number(numbers: &mut FxHashMap<PlaceKind, u32>, kind: PlaceKind) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(kind).or_insert(next)
}

/// A launch of sends and receives with more entries than this is an all-to-all, and no step of a pipeline.
const MOST_PIPELINE_ENTRIES: usize = 4;

pub fn operation(job: &Job, rank: &RankGraph, node: usize, has_pipeline: bool) -> Op {
    let op = rank.entry(node, job).op;
    let attendances = rank.attendances_of(node);
    let is_collective = |entry: u32| !job.entries[entry as usize].op.is_p2p();
    let most_entries = if has_pipeline { MOST_PIPELINE_ENTRIES } else { 1 };
    let to_itself = |entry: u32| job.entries[entry as usize].peer == Some(rank.rank);
    let is_exchange = attendances.len() > most_entries || attendances.iter().any(|each| to_itself(each.entry));
    if is_exchange && !attendances.iter().any(|each| is_collective(each.entry)) { op::ALL_TO_ALL } else { op }
}

fn identify(job: &Job, rank: &RankGraph, node: usize, roles: &[u32], has_pipeline: bool) -> (PlaceKind, u64) {
    let attendances = rank.attendances_of(node);
    let instance = &job.instances[attendances[0].instance as usize];
    let entry = rank.entry(node, job);
    let mut kind = PlaceKind {
        stage: rank.stage,
        role: roles[instance.series.comm.0],
        op: operation(job, rank, node, has_pipeline),
        direction: 0,
        is_timed: rank.nodes[node].timing != Timing::Calls,
    };
    if kind.op.is_p2p() && has_pipeline {
        kind.direction = entry.peer.map_or(0, |peer| i64::from(peer.0) - i64::from(entry.rank.0));
    }
    if kind.op == entry.op {
        return (kind, instance.seq);
    }
    // An all-to-all leaves out the peers that it has nothing for, so its pairs' numbers may differ.
    let numbers = attendances.iter().map(|attendance| job.instances[attendance.instance as usize].seq);
    (kind, numbers.max().unwrap_or(0))
}

/// The operations at each place.
pub struct Members {
    nodes: Vec<NodeId>,
    /// Where each place's nodes begin, and where the last one's end.
    starts: Vec<u32>,
}

impl Members {
    pub fn new(ranks: &[RankGraph], places: usize) -> Members {
        let mut starts = vec![0; places + 1];
        for node in ranks.iter().flat_map(|rank| &rank.nodes) {
            starts[node.place as usize + 1] += 1;
        }
        for place in 0..places {
            starts[place + 1] += starts[place];
        }
        let mut nodes = vec![NodeId::default(); starts[places] as usize];
        let mut next = starts.clone();
        for (rank, graph) in (0..).zip(ranks) {
            for (index, node) in (0..).zip(&graph.nodes) {
                let slot = &mut next[node.place as usize];
                nodes[*slot as usize] = NodeId { rank, node: index };
                *slot += 1;
            }
        }
        Members { nodes, starts }
    }

    pub fn of(&self, place: usize) -> &[NodeId] {
        &self.nodes[self.starts[place] as usize..self.starts[place + 1] as usize]
    }
}

/// The places, grouped by their position in the step. It holds while all nodes are operations.
pub struct Positions<'a> {
    pub places: &'a [Place],
    /// Each is a list of indices into the places.
    pub all: Vec<Vec<usize>>,
    pub members: Members,
    /// For each kind of place and step, its first and its last number.
    numbers: FxHashMap<(u32, Option<u32>), RangeInclusive<u64>>,
}

impl<'a> Positions<'a> {
    pub fn new(ranks: &[RankGraph], places: &'a [Place]) -> Positions<'a> {
        let numbers = numbers_in_steps(places);
        Positions { places, all: by_position(places), members: Members::new(ranks, places.len()), numbers }
    }

    pub fn is_last_in_step(&self, place: &Place) -> bool {
        place.seq == *self.numbers[&(place.kind, place.step)].end()
    }
}

fn numbers_in_steps(places: &[Place]) -> FxHashMap<(u32, Option<u32>), RangeInclusive<u64>> {
    let mut numbers = FxHashMap::default();
    for place in places {
        let range = numbers.entry((place.kind, place.step)).or_insert(place.seq..=place.seq);
        *range = place.seq.min(*range.start())..=place.seq.max(*range.end());
    }
    numbers
}

/// The indices of the places at each position in the step.
pub fn by_position(places: &[Place]) -> Vec<Vec<usize>> {
    let numbers = numbers_in_steps(places);
    let mut by_position: FxHashMap<_, Vec<usize>> = FxHashMap::default();
    for (index, place) in places.iter().enumerate() {
        let ordinal = place.seq - numbers[&(place.kind, place.step)].start();
        let previous_kind = place.previous.map(|previous| places[previous as usize].kind);
        by_position.entry((place.kind, ordinal, previous_kind)).or_default().push(index);
    }
    by_position.into_values().collect()
}

/// Sets each place's `previous`, by Boyer and Moore's majority vote. All nodes must still be operations.
pub fn find_previous(ranks: &[RankGraph], places: &mut [Place]) {
    let successions = || ranks.iter().flat_map(|rank| rank.nodes.windows(2)).map(|pair| (pair[0].place, pair[1].place));
    let mut leads = vec![0; places.len()];
    for (before, place) in successions() {
        let lead = &mut leads[place as usize];
        let candidate = &mut places[place as usize].previous;
        if *lead == 0 {
            *candidate = Some(before);
        }
        *lead += if *candidate == Some(before) { 1 } else { -1 };
    }
    leads.fill(0);
    for (before, place) in successions() {
        leads[place as usize] += if places[place as usize].previous == Some(before) { 1 } else { -1 };
    }
    for (place, lead) in places.iter_mut().zip(leads) {
        place.previous = place.previous.filter(|_| lead > 0);
    }
}
