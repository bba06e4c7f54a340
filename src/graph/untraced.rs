//! Connects a rank's operations where its compute wasn't traced. The gap before an operation is then its work.
//!
//! The question is which earlier operation that gap begins with. One that runs beside the compute, such as a gradient
//! bucket, may end in the middle of a gap without having held anything up. All steps and all ranks of a stage answer it
//! together: an operation holds up another only if it always ends first, and if the gaps then come out alike.

use super::node::{Dependency, Edge, Length, Node, NodeId, RankGraph, Standing, Timing};
use super::places::{Members, Place};
use super::stream_waits;
use crate::model::{Entry, Job, Time, op};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// A set of the nodes before a node. Bit 0 is the previous one.
type Earlier = u8;
const LOOKED_BACK: usize = Earlier::BITS as usize;

/// The evidence for a position in the step is so many of its places, and so many ranks at each.
const SAMPLED_PLACES: usize = 16;
const SAMPLED_RANKS: usize = 64;
/// An operation "always" ends first if it does so in this percentage of the samples. Times have outliers.
const ALWAYS_PERCENT: usize = 90;
/// A kind of operation runs beside other work if a later operation starts during this percentage of them.
const OVERLAPPED_PERCENT: usize = 3;
/// An operation holds nothing up if the gaps without it vary less than this many times as much as those with it. The
/// limit depends on what is expected of the operation.
const EXPECTED_TO_BLOCK: f64 = 0.6;
const EXPECTED_TO_OVERLAP: f64 = 1.1;
/// An operation that starts within this many nanoseconds of the previous one on its stream has waited for that.
const QUEUED_WITHIN: i64 = 20_000;

pub fn connect(job: &Job, ranks: &mut [RankGraph], places: &[Place]) {
    let overlapped = overlapped_kinds(ranks, places);
    let blockers = Evidence::new(job, ranks, places, &overlapped).blockers();
    ranks.par_iter_mut().for_each(|rank| {
        let mut connector = Connector {
            job,
            places,
            overlapped: &overlapped,
            blockers: &blockers,
            awaited_from: stream_waits::awaited_from(job, rank),
            ancestors: Vec::with_capacity(rank.nodes.len()),
            latest_on_lane: FxHashMap::default(),
        };
        connector.connect(rank);
    });
}

/// Operations on one lane run one after another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum OperationLane {
    Stream(u32),
    Comm(usize),
}

impl OperationLane {
    pub fn of(entry: &Entry) -> OperationLane {
        entry.stream.map_or_else(|| OperationLane::Comm(entry.series.comm.0), |stream| OperationLane::Stream(stream.0))
    }
}

fn bit(back: usize) -> Earlier {
    1 << (back - 1)
}

fn each_back(set: Earlier) -> impl Iterator<Item = usize> {
    (1..=LOOKED_BACK).filter(move |&back| set & bit(back) != 0)
}

/// The earlier nodes that had ended when a node started.
fn ended_before(nodes: &[Node], node: usize) -> Earlier {
    let ended = (1..=LOOKED_BACK.min(node)).filter(|back| nodes[node - back].precedes(&nodes[node]));
    ended.map(bit).sum()
}

/// The nearest earlier node that had started when a node did.
fn started_before(nodes: &[Node], node: usize) -> Option<usize> {
    (1..=node.min(usize::from(u16::MAX))).find(|back| nodes[node - back].start <= nodes[node].start)
}

/// A node's work, if these nodes held it up.
fn gap(nodes: &[Node], node: usize, blockers: Earlier) -> f64 {
    let ends = each_back(blockers & ended_before(nodes, node)).map(|back| nodes[node - back].end);
    let ready = ends.max().or_else(|| started_before(nodes, node).map(|back| nodes[node - back].start));
    ready.map_or(0.0, |ready| (nodes[node].start - ready) as f64)
}

fn is_in_line(nodes: &[Node], node: usize, places: &[Place]) -> bool {
    node > 0 && places[nodes[node].place as usize].previous == Some(nodes[node - 1].place)
}

/// For each kind of place, whether its operations run beside other work.
fn overlapped_kinds(ranks: &[RankGraph], places: &[Place]) -> Vec<bool> {
    #[derive(Clone, Default)]
    struct Count {
        all: usize,
        overlapped: usize,
    }
    let mut counts = vec![Count::default(); places.iter().map(|place| place.kind as usize + 1).max().unwrap_or(0)];
    for pair in ranks.iter().flat_map(|rank| rank.nodes.windows(2)) {
        let count = &mut counts[places[pair[0].place as usize].kind as usize];
        count.all += 1;
        count.overlapped += usize::from(pair[0].standing != Standing::Opaque && !pair[0].precedes(&pair[1]));
    }
    counts.iter().map(|count| 100 * count.overlapped > OVERLAPPED_PERCENT * count.all).collect()
}

struct Evidence<'a> {
    job: &'a Job,
    ranks: &'a [RankGraph],
    places: &'a [Place],
    overlapped: &'a [bool],
    members: Members,
    /// For each kind of place and step, its first and its last number.
    numbers: FxHashMap<(u32, Option<u32>), std::ops::RangeInclusive<u64>>,
}

/// The sampled nodes of each sampled place, all at one position in the step.
type Samples = Vec<Vec<NodeId>>;

impl<'a> Evidence<'a> {
    fn new(job: &'a Job, ranks: &'a [RankGraph], places: &'a [Place], overlapped: &'a [bool]) -> Evidence<'a> {
        let mut numbers = FxHashMap::default();
        for place in places {
            let range = numbers.entry((place.kind, place.step)).or_insert(place.seq..=place.seq);
            *range = place.seq.min(*range.start())..=place.seq.max(*range.end());
        }
        Evidence { job, ranks, places, overlapped, members: Members::new(ranks, places.len()), numbers }
    }

    fn nodes(&self, id: NodeId) -> &[Node] {
        &self.ranks[id.rank as usize].nodes
    }

    /// For each place, the earlier nodes that hold it up.
    fn blockers(&self) -> Vec<Earlier> {
        let mut by_position: FxHashMap<_, Vec<usize>> = FxHashMap::default();
        for (index, place) in self.places.iter().enumerate() {
            let ordinal = place.seq - self.numbers[&(place.kind, place.step)].start();
            let previous_kind = place.previous.map(|previous| self.places[previous as usize].kind);
            by_position.entry((place.kind, ordinal, previous_kind)).or_default().push(index);
        }
        let positions = Vec::from_iter(by_position.into_values());
        let decided: Vec<Earlier> = positions.par_iter().map(|places| self.decide(&self.samples(places))).collect();
        let mut blockers = vec![0; self.places.len()];
        for (places, decided) in positions.iter().zip(decided) {
            for &place in places {
                blockers[place] = decided;
            }
        }
        blockers
    }

    fn samples(&self, places: &[usize]) -> Samples {
        let mut samples = Samples::new();
        for &place in places.iter().step_by(places.len().div_ceil(SAMPLED_PLACES)) {
            let members = self.members.of(place);
            // An odd stride doesn't fall into the rhythm of the ranks' layout.
            let some = members.iter().step_by(members.len().div_ceil(SAMPLED_RANKS) | 1).copied();
            samples.push(some.filter(|&id| is_in_line(self.nodes(id), id.node as usize, self.places)).collect());
        }
        samples.retain(|nodes| !nodes.is_empty());
        samples
    }

    fn always_ended(&self, samples: &Samples) -> Earlier {
        let mut counts = [0; LOOKED_BACK];
        let mut possible = [0; LOOKED_BACK];
        for &id in samples.iter().flatten() {
            for back in each_back(ended_before(self.nodes(id), id.node as usize)) {
                counts[back - 1] += 1;
            }
            for count in possible.iter_mut().take(id.node as usize) {
                *count += 1;
            }
        }
        let is_always =
            |&back: &usize| counts[back - 1] > 0 && 100 * counts[back - 1] >= ALWAYS_PERCENT * possible[back - 1];
        (1..=LOOKED_BACK).filter(is_always).map(bit).sum()
    }

    /// How far each sampled gap is from the median at its place.
    fn deviations(&self, samples: &Samples, blockers: Earlier) -> Vec<f64> {
        let mut deviations = Vec::new();
        for nodes in samples {
            let mut gaps = Vec::from_iter(nodes.iter().map(|&id| gap(self.nodes(id), id.node as usize, blockers)));
            gaps.sort_by(f64::total_cmp);
            deviations.extend(gaps.iter().map(|gap| (gap - gaps[gaps.len() / 2]).abs()));
        }
        deviations
    }

    fn mean_spread(&self, samples: &Samples, blockers: Earlier) -> f64 {
        let deviations = self.deviations(samples, blockers);
        deviations.iter().sum::<f64>() / deviations.len() as f64
    }

    /// This leaves a slow rank out. Ranks that move in lockstep with one have equal gaps even where it held them up.
    fn median_spread(&self, samples: &Samples, blockers: Earlier) -> f64 {
        let mut deviations = self.deviations(samples, blockers);
        deviations.sort_by(f64::total_cmp);
        deviations[deviations.len() * 2 / 3]
    }

    /// Whether the work after an operation of a kind that overlaps is likely to need its result. Data that arrives is
    /// needed soon, but gradients only once the step's last have been reduced.
    fn is_needed_soon(&self, entry: &Entry, place: &Place) -> bool {
        let is_last_in_step = place.seq == *self.numbers[&(place.kind, place.step)].end();
        !entry.sends() && (is_last_in_step || ![op::ALL_REDUCE, op::REDUCE_SCATTER].contains(&entry.op))
    }

    fn decide(&self, samples: &Samples) -> Earlier {
        /// With fewer ranks at a place, one slow rank is half the evidence.
        const LEAST_RANKS: usize = 4;
        let Some(example) = samples.last().map(|nodes| nodes[0]) else { return Earlier::MAX };
        let rank = &self.ranks[example.rank as usize];
        let node = example.node as usize;
        let place_of = |back: usize| &self.places[rank.nodes[node - back].place as usize];
        let lane_of = |back: usize| OperationLane::of(rank.entry(node - back, self.job));
        let candidates = Vec::from_iter(each_back(self.always_ended(samples)).filter(|&back| back <= node));
        // A host that doesn't wait for an operation goes on before its peers have called it, so calls leave no doubt.
        if rank.nodes[node].timing == Timing::Calls {
            return Earlier::MAX;
        }
        let (doubtful, likely): (Vec<usize>, Vec<usize>) =
            candidates.iter().partition(|&&back| self.overlapped[place_of(back).kind as usize]);

        let mut blockers: Earlier = likely.iter().copied().map(bit).sum();
        let has_peers = samples.iter().all(|nodes| nodes.len() >= LEAST_RANKS);
        if let [nearest, _, ..] = likely[..]
            && has_peers
            && lane_of(nearest) != lane_of(0)
        {
            let without = blockers & !bit(nearest);
            if self.median_spread(samples, without) < EXPECTED_TO_BLOCK * self.median_spread(samples, blockers) {
                blockers = without;
            }
        }
        if blockers == 0 {
            blockers = doubtful.iter().find(|&&back| lane_of(back) == lane_of(0)).map_or(0, |&back| bit(back));
        }
        for back in doubtful.into_iter().filter(|&back| lane_of(back) != lane_of(0)) {
            let with = self.mean_spread(samples, blockers | bit(back));
            let without = self.mean_spread(samples, blockers);
            let blocks = if self.is_needed_soon(rank.entry(node - back, self.job), place_of(back)) {
                without >= EXPECTED_TO_BLOCK * with
            } else {
                without > EXPECTED_TO_OVERLAP * with
            };
            blockers |= if blocks { bit(back) } else { 0 };
        }
        blockers
    }
}

/// Gives one rank's nodes their edges.
struct Connector<'a> {
    job: &'a Job,
    places: &'a [Place],
    overlapped: &'a [bool],
    blockers: &'a [Earlier],
    awaited_from: Vec<Option<Time>>,
    /// For each node so far, the earlier nodes that it runs after in any case. Edges from those would say nothing new.
    ancestors: Vec<Earlier>,
    latest_on_lane: FxHashMap<OperationLane, usize>,
}

impl Connector<'_> {
    fn connect(&mut self, rank: &mut RankGraph) {
        let mut edges = Vec::new();
        rank.edges.reserve_exact(rank.nodes.len());
        for node in 0..rank.nodes.len() {
            let entry = rank.entry(node, self.job);
            let called = entry.call.map(|call| call.start);
            let queued_behind = self.latest_on_lane.insert(OperationLane::of(entry), node);
            edges.clear();
            if node > 0 && (rank.nodes[node - 1].timing == Timing::Calls) != (rank.nodes[node].timing == Timing::Calls)
            {
                // A call's time and a GPU's are apart by however far the host runs ahead.
                edges.push(Edge { back: 1, dependency: Dependency::End, is_inferred: true });
                rank.nodes[node].standing = Standing::Opaque;
                self.ancestors.push(Earlier::MAX);
            } else {
                self.add_edges(&rank.nodes, node, called, queued_behind, &mut edges);
            }
            rank.connect(node, &edges);
            finish(rank, node, called);
        }
    }

    fn blockers_of(&self, nodes: &[Node], node: usize) -> Earlier {
        if is_in_line(nodes, node, self.places) {
            return self.blockers[nodes[node].place as usize];
        }
        let blocks = |&back: &usize| !self.overlapped[self.places[nodes[node - back].place as usize].kind as usize];
        match (1..=LOOKED_BACK.min(node)).filter(blocks).map(bit).sum() {
            0 => Earlier::MAX,
            blockers => blockers,
        }
    }

    /// The earlier nodes that the host had made a stream wait for when it called this one.
    fn awaited(&self, node: usize, called: Option<Time>) -> Earlier {
        let Some(called) = called.filter(|_| !self.awaited_from.is_empty()) else { return 0 };
        let is_awaited = |&back: &usize| self.awaited_from[node - back].is_some_and(|from| from <= called);
        (1..=LOOKED_BACK.min(node)).filter(is_awaited).map(bit).sum()
    }

    fn add_edges(
        &mut self,
        nodes: &[Node],
        node: usize,
        called: Option<Time>,
        queued_behind: Option<usize>,
        edges: &mut Vec<Edge>,
    ) {
        let awaited = self.awaited(node, called);
        let mut ancestors: Earlier = 0;
        for back in each_back((self.blockers_of(nodes, node) | awaited) & ended_before(nodes, node)) {
            if ancestors & bit(back) == 0 {
                let is_inferred = awaited & bit(back) == 0 && queued_behind != Some(node - back);
                edges.push(Edge { back: back as u16, dependency: Dependency::End, is_inferred });
                ancestors |= bit(back) | self.ancestors[node - back].checked_shl(back as u32).unwrap_or(0);
            }
        }
        if edges.is_empty()
            && let Some(back) = started_before(nodes, node)
        {
            edges.push(Edge { back: back as u16, dependency: Dependency::Start, is_inferred: true });
            ancestors |= self.ancestors[node - back].checked_shl(back as u32).unwrap_or(0);
        }
        if let Some(previous) = queued_behind.filter(|&previous| nodes[previous].precedes(&nodes[node]))
            && let Ok(back) = u16::try_from(node - previous)
            && nodes[node].timing != Timing::Calls
            && (node - previous > LOOKED_BACK || ancestors & bit(node - previous) == 0)
        {
            edges.push(Edge { back, dependency: Dependency::Queue, is_inferred: false });
        }
        self.ancestors.push(ancestors);
    }
}

/// Says how much of a connected node's work was the host's, and whether a queue hides its work.
fn finish(rank: &mut RankGraph, index: usize, called: Option<Time>) {
    let queue = rank.edges_of(index).iter().find(|edge| edge.dependency == Dependency::Queue);
    let queue_end = queue.map(|&edge| rank.time_of(index, edge));
    let node = &mut rank.nodes[index];
    if let Some(called) = called {
        node.host = ((called - node.ready()) as Length).min(node.work).max(0.0);
    }
    let is_queued = queue_end.is_some_and(|end| end > node.ready() && node.start - end <= QUEUED_WITHIN);
    if is_queued && node.standing == Standing::Comparable {
        node.standing = Standing::Queued;
    }
}
