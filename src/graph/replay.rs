//! Runs the graph again with other durations.

use super::Graph;
use super::change::Change;
use super::node::{Dependency, NodeId, RankGraph};
use crate::model::Time;

/// The node that ends a step on a rank.
#[derive(Clone, Copy, Debug)]
pub struct StepEnd {
    pub step: u32,
    pub node: u32,
}

/// The duration of each of the graph's steps with a change, in nanoseconds.
pub fn steps(graph: &Graph, change: &Change) -> Vec<f64> {
    let mut replay = Replay {
        graph,
        change,
        origin: graph.ranks.first().map_or(Time(0), |rank| rank.nodes[0].start),
        starts: graph.ranks.iter().map(|rank| vec![0.0; rank.nodes.len()]).collect(),
        releases: vec![f64::MIN; graph.meetings.len()],
    };
    for run in &graph.order {
        for node in run.nodes.clone() {
            replay.start(NodeId { rank: run.rank, node });
        }
    }
    replay.step_durations()
}

/// Its times are nanoseconds since `origin`.
struct Replay<'a> {
    graph: &'a Graph,
    change: &'a Change,
    origin: Time,
    starts: Vec<Vec<f64>>,
    /// For each meeting, the latest start of its nodes so far.
    releases: Vec<f64>,
}

impl Replay<'_> {
    #[inline]
    fn end(&self, rank: &RankGraph, starts: &[f64], node: usize) -> f64 {
        let awaited = rank.attendances_of(node).iter().filter(|attendance| attendance.waits);
        let release =
            awaited.map(|attendance| self.releases[attendance.instance as usize]).fold(starts[node], f64::max);
        release + f64::from(self.change.transfer(rank, node))
    }

    #[inline]
    fn start(&mut self, id: NodeId) {
        let rank = &self.graph.ranks[id.rank as usize];
        let starts = &self.starts[id.rank as usize];
        let index = id.node as usize;
        let node = &rank.nodes[index];
        let mut ready = f64::MIN;
        let mut dequeued = f64::MIN;
        for edge in rank.edges_of(index) {
            let earlier = index - usize::from(edge.back);
            match edge.dependency {
                Dependency::End => ready = ready.max(self.end(rank, starts, earlier)),
                Dependency::Start => ready = ready.max(starts[earlier]),
                Dependency::Queue => dequeued = dequeued.max(self.end(rank, starts, earlier)),
            }
        }
        if ready == f64::MIN {
            ready = (node.ready() - self.origin) as f64;
        }
        let start = dequeued.max(ready + f64::from(self.change.work(id, node, &self.graph.places)));
        self.starts[id.rank as usize][index] = start;
        for attendance in rank.attendances_of(index) {
            let release = &mut self.releases[attendance.instance as usize];
            *release = release.max(start);
        }
    }

    /// A step is longer than measured by as much as its end has moved further than the previous step's.
    fn step_durations(&self) -> Vec<f64> {
        let graph = self.graph;
        let mut gains = vec![0.0; graph.steps.len()];
        let mut counts = vec![0u32; graph.steps.len()];
        for ((rank, starts), step_ends) in graph.ranks.iter().zip(&self.starts).zip(&graph.step_ends) {
            let mut previous_shift = 0.0;
            for &StepEnd { step, node } in step_ends {
                let node = node as usize;
                let shift = self.end(rank, starts, node) - (rank.nodes[node].end - self.origin) as f64;
                gains[step as usize] += previous_shift - shift;
                counts[step as usize] += 1;
                previous_shift = shift;
            }
        }
        let mean_gains = gains.into_iter().zip(counts).map(|(gain, count)| gain / f64::from(count.max(1)));
        graph.steps.iter().zip(mean_gains).map(|(step, gain)| (step.measured - gain).max(0.0)).collect()
    }
}
