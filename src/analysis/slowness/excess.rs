//! By how much each rank's own work was longer than its peers', in each step.

use super::period::{Period, mean, median, quantile};
use crate::graph::{RankGraph, Standing};
use rayon::prelude::*;

/// A normal distribution's standard deviation, over the median and over the lower quartile of its absolute values.
const DEVIATIONS_PER_MEDIAN: f64 = 1.483;
const DEVIATIONS_PER_QUARTILE: f64 = 3.138;
/// The noise is estimated from so many pairs of ranks in each stage.
const SAMPLED_PAIRS: usize = 256;

/// How much a rank's work differs from step to step for no reason, as a standard deviation in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Noise {
    pub overall: f64,
    /// That of the quietest steps. It stays small where ranks are late in many of them.
    pub quiet: f64,
}

pub struct Excess {
    /// For each of the graph's ranks and each of the period's steps, in nanoseconds.
    pub by_rank: Vec<Vec<f32>>,
    /// For each stage, its ranks and their noise.
    pub stages: Vec<Vec<usize>>,
    pub noise: Vec<Noise>,
    /// For each stage and step, by how much a healthy rank's work is longer than the sum of the medians at each place.
    pub centres: Vec<Vec<f64>>,
}

impl Excess {
    pub fn new(period: &Period) -> Excess {
        let graph = period.graph;
        let mut stages = vec![Vec::new(); graph.stages.len()];
        for (index, rank) in graph.ranks.iter().enumerate() {
            stages[rank.stage].push(index);
        }
        let by_rank = graph.ranks.par_iter().map(|rank| over_usual(period, rank)).collect();
        let mut excess = Excess { by_rank, stages, noise: Vec::new(), centres: Vec::new() };
        for stage in 0..excess.stages.len() {
            let noise = excess.noise_of(stage, period);
            excess.centre(stage, noise, period.steps.len());
            excess.noise.push(noise);
        }
        excess
    }

    pub fn series(&self, rank: usize) -> impl ExactSizeIterator<Item = f64> + Clone {
        self.by_rank[rank].iter().map(|&nanos| f64::from(nanos))
    }

    /// That of a stage's mean rank, in one of the period's steps.
    pub fn mean_in(&self, stage: usize, position: usize) -> f64 {
        mean(self.stages[stage].iter().map(|&rank| f64::from(self.by_rank[rank][position])))
    }

    /// It takes differences between two ranks and between two steps, which neither a slow rank nor a slow step changes.
    fn noise_of(&self, stage: usize, period: &Period) -> Noise {
        let ranks = &self.stages[stage];
        let mut changes = Vec::new();
        for pair in ranks.windows(2).step_by(ranks.len().div_ceil(SAMPLED_PAIRS).max(1)) {
            let apart = Vec::from_iter(self.series(pair[0]).zip(self.series(pair[1])).map(|(a, b)| a - b));
            changes.extend(apart.windows(2).map(|steps| (steps[1] - steps[0]).abs() / 2.0));
        }
        // Polled times come in whole intervals, so many differences are 0. The errors of a step's times add up as squares.
        let graph = period.graph;
        let times = ranks.first().map_or(0, |&rank| 2 * graph.ranks[rank].nodes.len()) as f64;
        let polling = graph.poll_error as f64 * (times / graph.steps.len().max(1) as f64 / 12.0).sqrt();
        // That sum is no lower limit, since times that one poll sees have the same error.
        let polling = polling.min(graph.poll_error as f64);
        Noise {
            overall: (DEVIATIONS_PER_MEDIAN * median(changes.iter().copied())).max(polling),
            quiet: (DEVIATIONS_PER_QUARTILE * quantile(changes, 0.25)).max(polling),
        }
    }

    /// Makes a healthy rank's excess 0 on average. That is the median rank's, unless half of the ranks are slow.
    fn centre(&mut self, stage: usize, noise: Noise, steps: usize) {
        let ranks = &self.stages[stage];
        let mut centres = Vec::new();
        for step in 0..steps {
            let all = || ranks.iter().map(|&rank| f64::from(self.by_rank[rank][step]));
            let centre = median(all()).min(quantile(all(), 0.25) + 2.0 * noise.overall) as f32;
            for &rank in ranks {
                self.by_rank[rank][step] -= centre;
            }
            centres.push(centre.into());
        }
        self.centres.push(centres);
    }
}

fn over_usual(period: &Period, rank: &RankGraph) -> Vec<f32> {
    let mut excess = vec![0.0; period.steps.len()];
    for node in rank.nodes.iter().filter(|node| node.standing == Standing::Comparable) {
        if let Some(position) = period.position_of(node) {
            excess[position] += period.graph.excess(node);
        }
    }
    excess
}
