//! Tells why ranks are late, from the parts of their work and the sizes of their operations.

use super::period::{Period, mean, median};
use super::problems::{LateCause, SpreadCause};
use crate::analysis::rules::Rules;
use crate::analysis::stages::{BACKWARD, FORWARD};
use crate::graph::{Change, Graph, Node, RankGraph, Standing, Timing};
use crate::model::{Job, Op, op};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// The sizes and the work of a job's peers are those of so many ranks.
const SAMPLED_RANKS: usize = 64;

/// The bytes that a node sends or those that it receives, whichever are more. Counted tokens tell the load better.
fn load(job: &Job, rank: &RankGraph, node: usize) -> f64 {
    let entries = rank.attendances_of(node).iter().map(|attendance| &job.entries[attendance.entry as usize]);
    let bytes = |sends: bool| {
        entries
            .clone()
            .filter(|entry| entry.sends() == sends)
            .filter_map(|entry| entry.work_bytes.or(entry.bytes))
            .map(|bytes| bytes as f64)
            .sum::<f64>()
    };
    bytes(true).max(bytes(false))
}

/// The usual load at each place, over a sample of the ranks of some stages.
pub struct Loads(FxHashMap<u32, UsualLoad>);

struct UsualLoad {
    median: f64,
    mean: f64,
}

impl Loads {
    pub fn new(job: &Job, period: &Period, stages: &[Vec<usize>]) -> Loads {
        let mut loads: FxHashMap<u32, Vec<f64>> = FxHashMap::default();
        for rank in sample(stages).map(|rank| &period.graph.ranks[rank]) {
            for (index, node) in rank.nodes.iter().enumerate().filter(|(_, node)| node.is_operation()) {
                loads.entry(node.place).or_default().push(load(job, rank, index));
            }
        }
        let usual = |loads: Vec<f64>| UsualLoad { mean: mean(loads.iter().copied()), median: median(loads) };
        Loads(loads.into_iter().map(|(place, loads)| (place, usual(loads))).collect())
    }

    /// Shortens the operations in which a rank moves more than its peers.
    pub fn even_out(&self, job: &Job, graph: &Graph, rank: usize, change: &mut Change) {
        let rank = &graph.ranks[rank];
        change.transfer_factors.resize(graph.meetings.len(), 1.0);
        for (index, node) in rank.nodes.iter().enumerate().filter(|(_, node)| node.is_operation()) {
            let Some(usual) = self.0.get(&node.place) else { continue };
            let factor = (usual.mean / load(job, rank, index)).min(1.0);
            for attendance in rank.attendances_of(index) {
                change.transfer_factors[attendance.instance as usize] = factor as f32;
            }
        }
    }

    /// For each node, how many times as large as its peers' the operations on either side of its work are.
    fn ratios(&self, job: &Job, rank: &RankGraph) -> Vec<f64> {
        let mut ratios = vec![1.0; rank.nodes.len()];
        let mut first = 0;
        let mut before: f64 = 1.0;
        for (index, node) in rank.nodes.iter().enumerate().filter(|(_, node)| node.is_operation()) {
            let usual = self.0.get(&node.place).map(|usual| usual.median).filter(|&usual| usual > 0.0);
            let ratio = usual.map_or(1.0, |usual| load(job, rank, index) / usual);
            ratios[first..=index].fill(if (ratio - 1.0).abs() > (before - 1.0).abs() { ratio } else { before });
            before = ratio;
            first = index + 1;
        }
        ratios
    }
}

fn sample(stages: &[Vec<usize>]) -> impl Iterator<Item = usize> {
    stages.iter().flat_map(|ranks| ranks.iter().step_by(ranks.len().div_ceil(SAMPLED_RANKS) | 1).copied())
}

/// What a rank's excess in some steps consists of, in nanoseconds.
#[derive(Default)]
pub struct Parts {
    pub total: f64,
    /// The work of a healthy peer.
    pub usual: f64,
    host: f64,
    /// The part at operations that are larger than the peers', and the sum of each part times that ratio.
    with_more_load: f64,
    weighted_ratio: f64,
    /// The part that comes before or after an exchange of tokens which only the GPU counted.
    at_hidden_routing: f64,
    /// The input has the calls or the kernels, so the host's part is known.
    shows_host: bool,
    by_operation: BTreeMap<Op, f64>,
}

pub struct Examiner<'a> {
    pub job: &'a Job,
    pub period: &'a Period<'a>,
    pub loads: Loads,
    pub rules: &'a Rules,
}

impl Examiner<'_> {
    fn counts(&self, node: &Node, steps: &Range<usize>) -> bool {
        node.standing == Standing::Comparable && self.period.position_of(node).is_some_and(|step| steps.contains(&step))
    }

    /// Adds a rank's excess in some of the period's steps.
    pub fn add(&self, rank: usize, steps: &Range<usize>, parts: &mut Parts) {
        let graph = self.period.graph;
        let rank = &graph.ranks[rank];
        let ratios = self.loads.ratios(self.job, rank);
        let mut since_operation = 0.0;
        let mut follows_hidden_routing = false;
        for (index, node) in rank.nodes.iter().enumerate().filter(|(_, node)| self.counts(node, steps)) {
            let place = graph.place_of(node);
            let excess = f64::from(node.work - node.share * place.usual.min(place.median));
            parts.total += excess;
            parts.usual += f64::from(place.fresh_share * node.share * place.usual);
            parts.host += f64::from(node.host - node.share * place.median_host);
            if ratios[index] >= self.rules.more_load {
                parts.with_more_load += excess;
                parts.weighted_ratio += excess * ratios[index];
            }
            since_operation += excess;
            if node.is_operation() {
                let entry = rank.entry(index, self.job);
                parts.shows_host |= graph.has_kernels || entry.call.is_some();
                if entry.hides_routing || follows_hidden_routing {
                    parts.at_hidden_routing += since_operation;
                }
                follows_hidden_routing = entry.hides_routing && entry.op == op::DISPATCH;
                let op = graph.operation_of(self.job, rank, index);
                *parts.by_operation.entry(op).or_default() += std::mem::take(&mut since_operation);
            }
        }
    }

    /// For jitter or for uneven work. `lapses` are the ranks and steps that stand out.
    pub fn spread_cause(&self, stages: &[Vec<usize>], lapses: impl Iterator<Item = (usize, usize)>) -> SpreadCause {
        let is_strong = |&correlation: &f64| correlation >= self.rules.work_correlation;
        if let Some(correlation) = self.work_and_sizes(stages).filter(is_strong) {
            return SpreadCause::Sizes(correlation);
        }
        if let Some(correlation) = self.forward_and_backward(stages).filter(is_strong) {
            return SpreadCause::Passes(correlation);
        }
        let mut parts = Parts::default();
        for (rank, step) in lapses.take(SAMPLED_RANKS) {
            self.add(rank, &(step..step + 1), &mut parts);
        }
        match parts.cause() {
            LateCause::LateHost => SpreadCause::Hosts,
            LateCause::SlowGpu if !parts.may_be_sent_more() => SpreadCause::Gpus,
            LateCause::SlowGpu | LateCause::GpuOrHost | LateCause::MoreWork { .. } => SpreadCause::Unknown,
        }
    }

    fn work_and_sizes(&self, stages: &[Vec<usize>]) -> Option<f64> {
        let graph = self.period.graph;
        let mut pairs = Vec::new();
        for rank in sample(stages).map(|rank| &graph.ranks[rank]) {
            let ratios = self.loads.ratios(self.job, rank);
            for (node, ratio) in rank.nodes.iter().zip(ratios).filter(|(node, _)| self.counts(node, &(0..usize::MAX))) {
                let usual = f64::from(node.share * graph.place_of(node).median);
                pairs.push((f64::from(node.work) - usual, usual * (ratio - 1.0)));
            }
        }
        correlation(&pairs)
    }

    /// ByteDance's sign of uneven sequences: the microbatch that has a long forward pass has a long backward pass too.
    /// A GPU that is slow for a whole step has that as well, so each pass counts against the rank's others in its step.
    fn forward_and_backward(&self, stages: &[Vec<usize>]) -> Option<f64> {
        let mut pairs = Vec::new();
        for rank in sample(stages).map(|rank| &self.period.graph.ranks[rank]) {
            let data = &self.job.ranks[&rank.rank];
            let on_stream = rank.nodes[0].timing != Timing::Calls && data.user_spans.iter().any(|span| span.on_stream);
            let mut passes: BTreeMap<(u64, &str), Vec<_>> = BTreeMap::new();
            for span in data.user_spans.iter().filter(|span| span.on_stream == on_stream) {
                if let (FORWARD | BACKWARD, Some(step)) = (span.name, span.step) {
                    passes.entry((step, span.name)).or_default().push(span.interval);
                }
            }
            let deviations = |step: u64, name: &'static str| {
                let mut all = passes.get(&(step, name)).cloned().unwrap_or_default();
                all.sort_unstable();
                let mean = all.iter().map(|pass| pass.nanos() as f64).sum::<f64>() / all.len() as f64;
                all.into_iter().map(move |pass| pass.nanos() as f64 - mean)
            };
            for step in (0..self.period.steps.len()).map(|position| self.period.number(position)) {
                pairs.extend(deviations(step, FORWARD).zip(deviations(step, BACKWARD)));
            }
        }
        correlation(&pairs)
    }
}

impl Parts {
    pub fn cause(&self) -> LateCause {
        if self.total > 0.0 && 2.0 * self.with_more_load > self.total {
            LateCause::MoreWork { ratio: self.weighted_ratio / self.with_more_load }
        } else if !self.shows_host {
            LateCause::GpuOrHost
        } else if 2.0 * self.host > self.total {
            LateCause::LateHost
        } else {
            LateCause::SlowGpu
        }
    }

    /// Whether more tokens for the rank's experts would look the same.
    pub fn may_be_sent_more(&self) -> bool {
        matches!(self.cause(), LateCause::SlowGpu | LateCause::GpuOrHost) && 2.0 * self.at_hidden_routing > self.total
    }

    /// The operation that most of the excess comes before.
    pub fn main_operation(&self) -> &'static str {
        self.by_operation.iter().max_by(|a, b| a.1.total_cmp(b.1)).map_or("an operation", |(op, _)| op.name())
    }
}

/// Pearson's. None if either side doesn't vary.
fn correlation(pairs: &[(f64, f64)]) -> Option<f64> {
    let count = pairs.len() as f64;
    let mean_x = pairs.iter().map(|pair| pair.0).sum::<f64>() / count;
    let mean_y = pairs.iter().map(|pair| pair.1).sum::<f64>() / count;
    let sum = |term: fn(f64, f64) -> f64| pairs.iter().map(|(x, y)| term(x - mean_x, y - mean_y)).sum::<f64>();
    Some(sum(|x, y| x * y) / (sum(|x, _| x * x) * sum(|_, y| y * y)).sqrt()).filter(|value| value.is_finite())
}
