//! The steps that a job is judged by, and its replay over them.

use super::problems::Gain;
use crate::analysis::figures::standard_deviation;
use crate::graph::{Change, Graph, Node};

pub struct Period<'a> {
    pub graph: &'a Graph,
    /// Indices into the graph's steps, in order.
    pub steps: Vec<usize>,
    /// For each of the graph's steps, its place among `steps`.
    positions: Vec<Option<u32>>,
    /// The replay of each of the graph's steps without a change.
    pub unchanged: &'a [f64],
}

impl<'a> Period<'a> {
    pub fn new(graph: &'a Graph, unchanged: &'a [f64], steps: Vec<usize>) -> Period<'a> {
        let mut positions = vec![None; graph.steps.len()];
        for (position, &step) in (0..).zip(&steps) {
            positions[step] = Some(position);
        }
        Period { graph, steps, positions, unchanged }
    }

    /// The place among `steps` of one of the graph's steps.
    pub fn position(&self, step: Option<u32>) -> Option<usize> {
        self.positions[step? as usize].map(|position| position as usize)
    }

    pub fn position_of(&self, node: &Node) -> Option<usize> {
        self.position(self.graph.place_of(node).step)
    }

    pub fn number(&self, position: usize) -> u64 {
        self.graph.steps[self.steps[position]].number
    }

    /// The mean step, in nanoseconds.
    pub fn measured(&self) -> f64 {
        mean(self.steps.iter().map(|&step| self.graph.steps[step].measured))
    }

    /// The standard deviation of the measured steps.
    pub fn deviation(&self) -> Option<f64> {
        standard_deviation(&Vec::from_iter(self.steps.iter().map(|&step| self.graph.steps[step].measured)))
    }

    /// How many operations the first rank launches in the mean step.
    pub fn launches(&self) -> f64 {
        let nodes = self.graph.ranks.iter().take(1).flat_map(|rank| &rank.nodes);
        let launches = nodes.filter(|node| node.is_operation() && self.position_of(node).is_some()).count();
        launches as f64 / self.steps.len().max(1) as f64
    }

    /// The mean step in the replay without a change.
    pub fn replayed(&self) -> f64 {
        mean_over(self.unchanged, &self.steps)
    }

    /// As a share of the measured step.
    pub fn replay_error(&self) -> f64 {
        (self.replayed() - self.measured()).abs() / self.measured().max(1.0)
    }

    pub fn gain(&self, change: &Change) -> Gain {
        self.gain_in(&self.steps, &self.graph.replay(change))
    }

    /// The replay's error is left out: the measured steps are shortened by the share that the replay saves.
    pub fn gain_in(&self, steps: &[usize], changed: &[f64]) -> Gain {
        let before = mean(steps.iter().map(|&step| self.graph.steps[step].measured));
        Gain { before, after: before * mean_over(changed, steps) / mean_over(self.unchanged, steps).max(1.0) }
    }
}

/// It is 0 without values.
pub fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1);
    values.sum::<f64>() / count as f64
}

pub fn mean_over(durations: &[f64], steps: &[usize]) -> f64 {
    mean(steps.iter().map(|&step| durations[step]))
}

/// The value that a share of the values is below, rounding down. It is 0 without values.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by((last as f64 * share) as usize, f64::total_cmp).1
}

/// The lower one of two middle values.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}
