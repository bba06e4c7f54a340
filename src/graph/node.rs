//! The nodes and edges of one rank.

use crate::model::{Entry, Job, Nanos, Rank, Time};
use std::ops::Range;

/// A duration in nanoseconds. Seven digits are enough for one, and a graph may have ten million nodes.
pub type Length = f32;

/// Where a node's times come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Timing {
    /// An operation, as it ran on the GPU.
    Gpu,
    /// The same, as a polling thread saw it.
    Polled,
    /// An operation of which only the calls are known. It is taken to end when its last member has called it.
    Calls,
    /// The end of a run of traced kernels.
    Kernels,
    /// A barrier that the input doesn't have, and that follows from the times.
    Barrier,
}

/// Some work of a rank's own, and then the launch of an operation that this work leads up to.
///
/// ```text
/// ready --work--> start --wait for the last member--> release --transfer--> end
/// ```
///
/// A node is ready when the nodes that it depends on are over. A run of kernels has only work, so it ends at its start.
#[derive(Clone, Debug)]
pub struct Node {
    pub start: Time,
    pub end: Time,
    pub work: Length,
    /// The part of the work in which the GPU had nothing to do, because the host had yet to launch it.
    pub host: Length,
    pub transfer: Length,
    /// Its part of all the work that its rank did for its place.
    pub share: f32,
    /// An index into the graph's places.
    pub place: u32,
    /// Where its edges and its attendances end, in its rank's lists.
    pub edges_end: u32,
    pub attendances_end: u32,
    pub timing: Timing,
    pub standing: Standing,
    /// Its work is measured from the end of a collective that may have run beside it. The rank that comes last to that
    /// collective then seems to have more work.
    pub follows_overlap: bool,
    /// It is its rank's last to end in its step.
    pub ends_step: bool,
}

/// Whether a node's work says anything about its rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// It is the same work as that of the other nodes at its place.
    Comparable,
    /// It follows another operation than at the other ranks, so it may hold an operation that was lost.
    OutOfLine,
    /// It waited behind the previous operation of its stream, or its host ran ahead during a wait. Either hides how long
    /// its work took.
    Queued,
    /// It holds set-up, or time that the input doesn't cover.
    Opaque,
}

impl Node {
    pub fn new(start: Time, end: Time, timing: Timing) -> Node {
        Node {
            start,
            end,
            work: 0.0,
            host: 0.0,
            transfer: 0.0,
            share: 1.0,
            place: 0,
            edges_end: 0,
            attendances_end: 0,
            timing,
            standing: Standing::Comparable,
            follows_overlap: false,
            ends_step: false,
        }
    }

    pub fn is_operation(&self) -> bool {
        !matches!(self.timing, Timing::Kernels | Timing::Barrier)
    }

    pub fn ready(&self) -> Time {
        self.start - self.work as Nanos
    }

    /// How long it waited for other ranks.
    pub fn wait(&self) -> Length {
        ((self.end - self.start) as Length - self.transfer).max(0.0)
    }

    /// Whether it was over when `later` started, as far as their times can tell.
    pub fn precedes(&self, later: &Node, poll_error: Nanos) -> bool {
        /// Kernels on one stream may overlap by this much, and traces round to microseconds.
        const LEAST_SLACK: Nanos = 5_000;
        /// Times from events on two streams may overlap by this much, which is little beside a long operation.
        const MOST_SLACK: Nanos = 100_000;
        let slack = if self.timing == Timing::Polled || later.timing == Timing::Polled {
            // One look at the streams may see the later one start, and only the next one see this end.
            poll_error + poll_error / 2
        } else {
            ((self.end - self.start) / 4).clamp(LEAST_SLACK, MOST_SLACK)
        };
        self.end <= later.start + slack
    }
}

/// What a node needs of an earlier node of its rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dependency {
    /// Its work begins when the earlier node has ended.
    End,
    /// Its work begins when the earlier node has started, and runs beside that.
    Start,
    /// It can't start before the earlier node has ended, but its work doesn't wait.
    Queue,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edge {
    /// How many nodes earlier the other one is.
    pub back: u16,
    pub dependency: Dependency,
    /// The input shows neither one stream nor a wait between streams, so it follows from the times alone.
    pub is_inferred: bool,
}

/// A node's part in one operation. A launch of several sends and receives has several.
#[derive(Clone, Copy, Debug)]
pub struct Attendance {
    /// An index into the graph's meetings. That of an operation is also one into the job's instances.
    pub instance: u32,
    /// An index into the job's entries. A barrier has that of the operation after it.
    pub entry: u32,
    /// Whether the node can't end before all members have started.
    pub waits: bool,
}

/// Names a node of a graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeId {
    /// An index into the graph's ranks.
    pub rank: u32,
    pub node: u32,
}

/// One rank's nodes, in the order of its program.
#[derive(Debug, Default)]
pub struct RankGraph {
    pub rank: Rank,
    /// An index into the graph's stages.
    pub stage: usize,
    pub nodes: Vec<Node>,
    pub edges: Vec<Edge>,
    pub attendances: Vec<Attendance>,
}

impl RankGraph {
    #[inline]
    fn range(&self, node: usize, end: fn(&Node) -> u32) -> Range<usize> {
        let start = node.checked_sub(1).map_or(0, |previous| end(&self.nodes[previous]));
        start as usize..end(&self.nodes[node]) as usize
    }

    #[inline]
    pub fn edges_of(&self, node: usize) -> &[Edge] {
        &self.edges[self.range(node, |node| node.edges_end)]
    }

    #[inline]
    pub fn attendances_of(&self, node: usize) -> &[Attendance] {
        &self.attendances[self.range(node, |node| node.attendances_end)]
    }

    /// The first entry of a node that is an operation.
    pub fn entry<'a>(&self, node: usize, job: &'a Job) -> &'a Entry {
        &job.entries[self.attendances_of(node)[0].entry as usize]
    }

    /// When the host began to call a node that is an operation.
    pub fn called(&self, node: usize, job: &Job) -> Option<Time> {
        self.entry(node, job).call.map(|call| call.start)
    }

    /// When an edge of `node` was satisfied.
    pub fn time_of(&self, node: usize, edge: Edge) -> Time {
        let earlier = &self.nodes[node - usize::from(edge.back)];
        if edge.dependency == Dependency::Start { earlier.start } else { earlier.end }
    }

    /// When a connected node's work could begin. None if it depends on no other node.
    pub fn ready(&self, node: usize) -> Option<Time> {
        let before_work = self.edges_of(node).iter().filter(|edge| edge.dependency != Dependency::Queue);
        before_work.map(|&edge| self.time_of(node, edge)).max()
    }

    /// Adds a node after all others, connects it, and returns its index.
    pub fn push(&mut self, node: Node, edges: &[Edge], attendances: &[Attendance]) -> usize {
        self.attendances.extend(attendances);
        self.nodes.push(Node { attendances_end: self.attendances.len() as u32, ..node });
        self.connect(self.nodes.len() - 1, edges);
        self.nodes.len() - 1
    }

    /// Gives the next node without edges its edges, and the work that follows from them.
    pub fn connect(&mut self, node: usize, edges: &[Edge]) {
        self.edges.extend(edges);
        self.nodes[node].edges_end = self.edges.len() as u32;
        match self.ready(node) {
            Some(ready) => self.nodes[node].work = (self.nodes[node].start - ready) as Length,
            None => self.nodes[node].standing = Standing::Opaque,
        }
    }
}
