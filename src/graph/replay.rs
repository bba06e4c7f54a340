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

/// Where a rank's latest starts are kept during a replay: a ring that is long enough for its longest edge. Keeping no more
/// than that lets all ranks' rings stay in the cache.
#[derive(Clone, Copy)]
pub struct Ring {
    offset: usize,
    mask: usize,
}

impl Ring {
    /// One for each rank, side by side.
    pub fn for_all(ranks: &[RankGraph]) -> Vec<Ring> {
        let mut rings = Vec::new();
        let mut offset = 0;
        for rank in ranks {
            let length = rank.edges.iter().map(|edge| usize::from(edge.back)).max().unwrap_or(1).next_power_of_two();
            rings.push(Ring { offset, mask: length - 1 });
            offset += length;
        }
        rings
    }

    #[inline]
    fn slot(self, node: usize) -> usize {
        self.offset + (node & self.mask)
    }
}

/// The duration of each of the graph's steps with a change, in nanoseconds.
pub fn steps(graph: &Graph, change: &Change) -> Vec<f64> {
    let mut replay = Replay {
        graph,
        change,
        origin: graph.ranks.first().map_or(Time(0), |rank| rank.nodes[0].start),
        starts: vec![0.0; graph.rings.last().map_or(0, |ring| ring.offset + ring.mask + 1)],
        last_starts: graph.step_ends.iter().map(|ends| vec![0.0; ends.len()]).collect(),
        releases: vec![f64::MIN; graph.meetings.len()],
    };
    let mut next_nodes = vec![0; graph.ranks.len()];
    for run in &graph.order {
        let next = &mut next_nodes[run.rank as usize];
        for node in *next..*next + run.length {
            replay.start(NodeId { rank: run.rank, node });
        }
        *next += run.length;
    }
    replay.step_durations()
}

/// Its times are nanoseconds since `origin`.
struct Replay<'a> {
    graph: &'a Graph,
    change: &'a Change,
    origin: Time,
    /// All ranks' rings.
    starts: Vec<f64>,
    /// For each rank, the starts of the nodes that end its steps.
    last_starts: Vec<Vec<f64>>,
    /// For each meeting, the latest start of its nodes so far.
    releases: Vec<f64>,
}

impl Replay<'_> {
    #[inline]
    fn end(&self, rank: &RankGraph, node: usize, start: f64) -> f64 {
        let awaited = rank.attendances_of(node).iter().filter(|attendance| attendance.waits);
        let release = awaited.map(|attendance| self.releases[attendance.instance as usize]).fold(start, f64::max);
        release + f64::from(self.change.transfer(rank, node))
    }

    #[inline]
    fn start(&mut self, id: NodeId) {
        let graph = self.graph;
        let rank = &graph.ranks[id.rank as usize];
        let ring = graph.rings[id.rank as usize];
        let index = id.node as usize;
        let node = &rank.nodes[index];
        let mut ready = f64::MIN;
        let mut dequeued = f64::MIN;
        for edge in rank.edges_of(index) {
            let earlier = index - usize::from(edge.back);
            let earlier_start = self.starts[ring.slot(earlier)];
            match edge.dependency {
                Dependency::End => ready = ready.max(self.end(rank, earlier, earlier_start)),
                Dependency::Start => ready = ready.max(earlier_start),
                Dependency::Queue => dequeued = dequeued.max(self.end(rank, earlier, earlier_start)),
            }
        }
        if ready == f64::MIN {
            ready = (node.ready() - self.origin) as f64;
        }
        let start = dequeued.max(ready + f64::from(self.change.work(id, node, &graph.places)));
        self.starts[ring.slot(index)] = start;
        if node.ends_step {
            let step = graph.place_of(node).step;
            let position = graph.step_ends[id.rank as usize].partition_point(|end| Some(end.step) < step);
            self.last_starts[id.rank as usize][position] = start;
        }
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
        for ((rank, starts), step_ends) in graph.ranks.iter().zip(&self.last_starts).zip(&graph.step_ends) {
            let mut previous_shift = 0.0;
            for (&StepEnd { step, node }, &start) in step_ends.iter().zip(starts) {
                let node = node as usize;
                let shift = self.end(rank, node, start) - (rank.nodes[node].end - self.origin) as f64;
                gains[step as usize] += previous_shift - shift;
                counts[step as usize] += 1;
                previous_shift = shift;
            }
        }
        let mean_gains = gains.into_iter().zip(counts).map(|(gain, count)| gain / f64::from(count.max(1)));
        graph.steps.iter().zip(mean_gains).map(|(step, gain)| (step.measured - gain).max(0.0)).collect()
    }
}
