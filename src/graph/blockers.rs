//! Says which earlier operations hold up the work before an operation, where compute wasn't traced.
//!
//! One that runs beside the compute, such as a gradient bucket, may end in the middle of a gap without having held
//! anything up. All steps and all ranks of a stage answer the question together. An operation holds up another only if it
//! always ends first. The gaps then come out alike if they are measured from the right end. Where they do so from either
//! end, the choice matters little, and the kind of operation decides.

use super::node::{Node, NodeId, RankGraph, Standing, Timing};
use super::places::{Members, Place, Positions};
use crate::model::{Entry, Job, Nanos, Time, op};
use rayon::prelude::*;

/// A set of the nodes before a node. Bit 0 is the previous one.
pub type Earlier = u8;
pub const LOOKED_BACK: usize = Earlier::BITS as usize;

/// The evidence for a position in the step is so many of its places, and so many ranks at each.
const SAMPLED_PLACES: usize = 16;
const SAMPLED_RANKS: usize = 64;
/// An operation "always" ends first if it does so in this percentage of the samples. Times have outliers.
const ALWAYS_PERCENT: usize = 90;
/// A kind of operation runs beside other work if a later operation starts during this percentage of them.
const OVERLAPPED_PERCENT: usize = 3;
/// Gaps are clearly more alike if they vary less than this many times as much. The difference must also be more than
/// the polling error and this share of the gaps.
const CLEARLY_ALIKE: f64 = 0.6;
const NOTABLE_SHARE: f64 = 0.01;
/// With fewer ranks at a place, one slow rank is half the evidence.
const LEAST_RANKS: usize = 4;
/// An operation that starts within this many nanoseconds of the previous one on its stream has waited for that.
pub const QUEUED_WITHIN: Nanos = 20_000;
/// An operation starts within this time once nothing holds it up.
const LAUNCH_LATENCY: Nanos = 200_000;

/// Operations on one lane run one after another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum OperationLane {
    Stream(u32),
    Comm(usize),
}

impl OperationLane {
    pub fn of(entry: &Entry) -> OperationLane {
        entry
            .stream
            .map_or_else(|| OperationLane::Comm(entry.series.comm.0), |stream| OperationLane::Stream(stream.number()))
    }
}

pub fn bit(back: usize) -> Earlier {
    1 << (back - 1)
}

pub fn each_back(set: Earlier) -> impl Iterator<Item = usize> {
    (1..=LOOKED_BACK).filter(move |&back| set & bit(back) != 0)
}

/// The earlier nodes that had ended when a node started.
pub fn ended_before(nodes: &[Node], node: usize, poll_error: Nanos) -> Earlier {
    let ended = (1..=LOOKED_BACK.min(node)).filter(|back| nodes[node - back].precedes(&nodes[node], poll_error));
    ended.map(bit).sum()
}

/// The nearest earlier node that had started when a node did.
pub fn started_before(nodes: &[Node], node: usize) -> Option<usize> {
    (1..=node.min(usize::from(u16::MAX))).find(|back| nodes[node - back].start <= nodes[node].start)
}

/// Whether an operation is of a kind that may do that.
pub fn reduces_gradients(entry: &Entry) -> bool {
    [op::ALL_REDUCE, op::REDUCE_SCATTER].contains(&entry.op)
}

fn is_in_line(nodes: &[Node], node: usize, places: &[Place]) -> bool {
    node > 0 && places[nodes[node].place as usize].previous == Some(nodes[node - 1].place)
}

pub struct Blockers<'a> {
    places: &'a [Place],
    /// For each family of places, whether its operations run beside other work.
    overlapped: Vec<bool>,
    of_places: Vec<Earlier>,
}

impl<'a> Blockers<'a> {
    pub fn new(job: &Job, ranks: &[RankGraph], positions: &Positions<'a>, poll_error: Nanos) -> Blockers<'a> {
        let places = positions.places;
        let overlapped = overlapped_families(ranks, places, poll_error);
        let evidence = Evidence { job, ranks, positions, overlapped: &overlapped, poll_error };
        let decided: Vec<Earlier> = positions.all.par_iter().map(|alike| evidence.decide(alike)).collect();
        let mut of_places = vec![0; places.len()];
        for (alike, decided) in positions.all.iter().zip(decided) {
            for &place in alike {
                of_places[place] = decided;
            }
        }
        Blockers { places, overlapped, of_places }
    }

    /// Whether a node's work begins elsewhere than its peers': one of its blockers had yet to end, or may have been lost.
    pub fn is_out_of_line(&self, job: &Job, nodes: &[Node], node: usize, ended: Earlier) -> bool {
        let blockers = self.of_places[nodes[node].place as usize];
        let has_overtaken =
            nodes[node].timing != Timing::Calls && each_back(blockers & !ended).any(|back| back <= node);
        has_overtaken && blockers != Earlier::MAX || job.lost_events > 0 && self.may_lack_one(nodes, node)
    }

    /// Whether operations like this one run beside other work.
    pub fn may_overlap(&self, node: &Node) -> bool {
        self.overlapped[self.places[node.place as usize].family as usize]
    }

    fn may_lack_one(&self, nodes: &[Node], node: usize) -> bool {
        let mut place = Some(nodes[node].place);
        let mut is_broken = false;
        for back in 1..=LOOKED_BACK.min(node) {
            place = place.and_then(|place| self.places[place as usize].previous);
            let Some(place) = place else { break };
            is_broken |= nodes[node - back].place != place;
            let blocks = self.of_places[nodes[node].place as usize] & bit(back) != 0;
            if is_broken && blocks && self.overlapped[self.places[place as usize].family as usize] {
                return true;
            }
        }
        false
    }

    /// The earlier nodes that hold a node up, as far as they had ended when it started.
    pub fn of(&self, nodes: &[Node], node: usize) -> Earlier {
        if is_in_line(nodes, node, self.places) {
            return self.of_places[nodes[node].place as usize];
        }
        let blocks = |&back: &usize| !self.may_overlap(&nodes[node - back]);
        match (1..=LOOKED_BACK.min(node)).filter(blocks).map(bit).sum() {
            0 => Earlier::MAX,
            blockers => blockers,
        }
    }
}

fn overlapped_families(ranks: &[RankGraph], places: &[Place], poll_error: Nanos) -> Vec<bool> {
    #[derive(Clone, Default)]
    struct Count {
        all: usize,
        overlapped: usize,
    }
    let mut counts = vec![Count::default(); places.iter().map(|place| place.family as usize + 1).max().unwrap_or(0)];
    for pair in ranks.iter().flat_map(|rank| rank.nodes.windows(2)) {
        let count = &mut counts[places[pair[0].place as usize].family as usize];
        count.all += 1;
        count.overlapped +=
            usize::from(pair[0].standing != Standing::Opaque && !pair[0].precedes(&pair[1], poll_error));
    }
    counts.iter().map(|count| 100 * count.overlapped > OVERLAPPED_PERCENT * count.all).collect()
}

struct Evidence<'a> {
    job: &'a Job,
    ranks: &'a [RankGraph],
    positions: &'a Positions<'a>,
    overlapped: &'a [bool],
    poll_error: Nanos,
}

/// The sampled nodes of each sampled place, all at one position in the step.
type Samples = Vec<Vec<NodeId>>;

/// The sampled gaps, if some operations held them up, in nanoseconds.
#[derive(Default)]
struct Gaps {
    mean: f64,
    /// How far they are from the median at their place, as the root of the mean square.
    spread: f64,
    /// The same for the closest two in five. This leaves slow ranks out: ranks that move in lockstep with one have equal
    /// gaps even where it held them up.
    usual_spread: f64,
}

impl Evidence<'_> {
    fn nodes(&self, id: NodeId) -> &[Node] {
        &self.ranks[id.rank as usize].nodes
    }

    fn samples(&self, places: &[usize], members: &Members) -> Samples {
        let mut samples = Samples::new();
        for &place in places.iter().step_by(places.len().div_ceil(SAMPLED_PLACES)) {
            let members = members.of(place);
            // An odd stride doesn't fall into the rhythm of the ranks' layout.
            let some = members.iter().step_by(members.len().div_ceil(SAMPLED_RANKS) | 1).copied();
            samples
                .push(some.filter(|&id| is_in_line(self.nodes(id), id.node as usize, self.positions.places)).collect());
        }
        samples.retain(|nodes| !nodes.is_empty());
        samples
    }

    fn always_ended(&self, samples: &Samples) -> Earlier {
        let mut counts = [0; LOOKED_BACK];
        let mut possible = [0; LOOKED_BACK];
        for &id in samples.iter().flatten() {
            for back in each_back(ended_before(self.nodes(id), id.node as usize, self.poll_error)) {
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

    /// A node's work since its call, if these nodes held it up. A late host says nothing about them.
    fn gap(&self, id: NodeId, blockers: Earlier) -> f64 {
        let nodes = self.nodes(id);
        let node = id.node as usize;
        let ends = each_back(blockers & ended_before(nodes, node, self.poll_error)).map(|back| nodes[node - back].end);
        let ready = ends.max().or_else(|| started_before(nodes, node).map(|back| nodes[node - back].start));
        let called = self.ranks[id.rank as usize].called(node, self.job);
        ready.max(called).map_or(0.0, |ready| (nodes[node].start - ready) as f64)
    }

    /// Whether a node started as soon as an earlier one of its lane had ended.
    fn is_queued_behind(&self, id: NodeId, back: usize) -> bool {
        let rank = &self.ranks[id.rank as usize];
        let node = id.node as usize;
        let lane_of = |node| OperationLane::of(rank.entry(node, self.job));
        back <= node
            && (rank.nodes[node].start - rank.nodes[node - back].end).abs() <= QUEUED_WITHIN
            && lane_of(node - back) == lane_of(node)
    }

    /// A node that was queued says nothing about its work, and is left out.
    fn gaps(&self, samples: &Samples, blockers: Earlier) -> Gaps {
        let mut sum = 0.0;
        let mut deviations = Vec::new();
        for nodes in samples {
            let unqueued = nodes.iter().filter(|&&id| !(1..=LOOKED_BACK).any(|back| self.is_queued_behind(id, back)));
            let mut gaps = Vec::from_iter(unqueued.map(|&id| self.gap(id, blockers)));
            gaps.sort_by(f64::total_cmp);
            sum += gaps.iter().sum::<f64>();
            deviations.extend(gaps.iter().map(|gap| (gap - gaps[gaps.len() / 2]).abs()));
        }
        deviations.sort_by(f64::total_cmp);
        let Some(last) = deviations.len().checked_sub(1) else { return Gaps::default() };
        let count = deviations.len() as f64;
        Gaps {
            mean: sum / count,
            spread: (deviations.iter().map(|deviation| deviation * deviation).sum::<f64>() / count).sqrt(),
            usual_spread: deviations[last * 2 / 5],
        }
    }

    fn is_clearly_less(&self, spread: f64, other: f64, mean_gap: f64) -> bool {
        spread < CLEARLY_ALIKE * other && other - spread > self.poll_error as f64 + NOTABLE_SHARE * mean_gap
    }

    fn are_often_queued(&self, samples: &Samples, back: usize) -> bool {
        let all = samples.iter().flatten();
        100 * all.clone().filter(|&&id| self.is_queued_behind(id, back)).count() > (100 - ALWAYS_PERCENT) * all.count()
    }

    /// Whether the operation before these nodes is a bucket of gradients, beside which the work for the next goes on. That
    /// shows where some nodes were queued behind it, while others still waited for their GPU.
    fn follow_a_bucket(&self, samples: &Samples, entry: &Entry, place: &Place) -> bool {
        let waited_for_gpu = |id: &NodeId| {
            let rank = &self.ranks[id.rank as usize];
            let node = id.node as usize;
            let could_start = rank.nodes[node - 1].end.max(rank.called(node, self.job).unwrap_or(Time(i64::MIN)));
            rank.nodes[node].start - could_start > LAUNCH_LATENCY + 2 * self.poll_error
        };
        let with_work = samples.iter().filter(|nodes| nodes.iter().any(waited_for_gpu)).count();
        !self.is_needed_soon(entry, place) && self.are_often_queued(samples, 1) && 2 * with_work > samples.len()
    }

    /// Whether the work after an operation of a kind that overlaps is likely to need its result. Data that arrives is
    /// needed soon, but gradients only once the step's last have been reduced.
    fn is_needed_soon(&self, entry: &Entry, place: &Place) -> bool {
        (!entry.sends() || entry.shared) && (!reduces_gradients(entry) || self.positions.is_last_in_step(place))
    }

    /// `places` are at one position in the step.
    fn decide(&self, places: &[usize]) -> Earlier {
        let samples = &self.samples(places, &self.positions.members);
        let Some(example) = samples.last().map(|nodes| nodes[0]) else { return Earlier::MAX };
        let rank = &self.ranks[example.rank as usize];
        let node = example.node as usize;
        // A host that doesn't wait for an operation goes on before its peers have called it, so calls leave no doubt.
        if rank.nodes[node].timing == Timing::Calls {
            return Earlier::MAX;
        }
        let place_of = |back: usize| &self.positions.places[rank.nodes[node - back].place as usize];
        let lane_of = |back: usize| OperationLane::of(rank.entry(node - back, self.job));
        if place_of(1).kind == place_of(0).kind
            && self.follow_a_bucket(samples, rank.entry(node - 1, self.job), place_of(1))
        {
            return 0;
        }
        let candidates = each_back(self.always_ended(samples)).filter(|&back| back <= node);
        let (doubtful, likely): (Vec<usize>, Vec<usize>) =
            candidates.partition(|&back| self.overlapped[place_of(back).family as usize]);

        let mut blockers: Earlier = likely.iter().copied().map(bit).sum();
        let has_peers = samples.iter().all(|nodes| nodes.len() >= LEAST_RANKS);
        if let [nearest, _, ..] = likely[..]
            && has_peers
            && lane_of(nearest) != lane_of(0)
        {
            let with = self.gaps(samples, blockers);
            let without = self.gaps(samples, blockers & !bit(nearest));
            if self.is_clearly_less(without.usual_spread, with.usual_spread, without.mean) {
                blockers &= !bit(nearest);
            }
        }
        if blockers == 0 {
            blockers = doubtful.iter().find(|&&back| lane_of(back) == lane_of(0)).map_or(0, |&back| bit(back));
        }
        for back in doubtful {
            if lane_of(back) == lane_of(0) && self.are_often_queued(samples, back) {
                continue;
            }
            let with = self.gaps(samples, blockers | bit(back));
            let without = self.gaps(samples, blockers);
            let entry = rank.entry(node - back, self.job);
            let blocks = if !self.is_needed_soon(entry, place_of(back)) {
                self.is_clearly_less(with.spread, without.spread, with.mean)
            } else if entry.op.is_p2p() {
                !self.is_clearly_less(without.usual_spread, with.usual_spread, without.mean)
            } else {
                // Weights are fetched ahead, for any of the next few pieces of work, and the last gradients may be needed
                // only after those.
                !self.is_clearly_less(without.spread, with.spread, without.mean)
            };
            blockers |= if blocks { bit(back) } else { 0 };
        }
        blockers
    }
}
