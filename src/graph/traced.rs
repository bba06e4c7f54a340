//! Connects a rank's operations through its traced kernels.
//!
//! The kernels are cut into runs wherever an operation depends on them or they on an operation. Each run is one node,
//! whose work is its kernels and the idle time among them.

use super::blockers::OperationLane;
use super::node::{Dependency, Edge, Length, Node, RankGraph, Timing};
use super::stream_waits;
use crate::model::{Activity, Interval, Job, Nanos, RankData, Task, Time};
use rustc_hash::FxHashMap;

/// Kernels on two streams may seem to overlap by this much although one waited for the other.
const SLACK: Nanos = 5_000;
/// An operation may have waited for one of so many operations before it.
const LOOKED_BACK: usize = 8;
/// Kernels are used only if they cover this percentage of a rank's operations. A window of them in a capture doesn't.
const COVERED_PERCENT: usize = 80;

pub fn has_kernels(job: &Job, rank: &RankGraph) -> bool {
    let data = &job.ranks[&rank.rank];
    let has_compute = data.tasks.iter().any(|task| task.activity == Activity::Compute);
    let is_covered = |node: &&Node| {
        let windows = &data.info.traced;
        node.timing == Timing::Gpu
            && (windows.is_empty()
                || windows.iter().any(|window| window.start <= node.start && node.start <= window.end))
    };
    // An emulated rank's operators go on while it waits for an operation.
    has_compute
        && !data.info.is_emulated
        && 100 * rank.nodes.iter().filter(is_covered).count() >= COVERED_PERCENT * rank.nodes.len()
}

/// The tasks that make up a rank's work, in order of their start. Copies count only on the stream that computes most,
/// since those beside it, such as the prefetch of a batch, hold nothing up.
pub fn work_tasks(data: &RankData) -> Vec<&Task> {
    let mut computed: FxHashMap<Option<u64>, Nanos> = FxHashMap::default();
    for task in data.tasks.iter().filter(|task| task.activity == Activity::Compute) {
        let sum = computed.entry(task.lane_id).or_default();
        *sum = sum.saturating_add(task.interval.nanos());
    }
    let main_lane = computed.into_iter().max_by_key(|&(lane, nanos)| (nanos, lane)).map(|(lane, _)| lane);
    let is_work = |task: &&Task| match task.activity {
        Activity::Compute => true,
        Activity::Memory => Some(task.lane_id) == main_lane,
        Activity::Operation | Activity::Communication => false,
    };
    data.tasks.iter().filter(is_work).collect()
}

/// A rank's kernels, with running totals. Element `n` of a total is that of the first `n` kernels.
struct Kernels<'a> {
    tasks: Vec<&'a Task>,
    latest_ends: Vec<Time>,
    busy: Vec<Nanos>,
}

impl<'a> Kernels<'a> {
    fn new(data: &'a RankData) -> Kernels<'a> {
        let mut kernels = Kernels { tasks: work_tasks(data), latest_ends: vec![Time(i64::MIN)], busy: vec![0] };
        let mut latest_end = Time(i64::MIN);
        let mut busy = 0;
        for Interval { start, end } in kernels.tasks.iter().map(|task| task.interval) {
            busy += (end - start.max(latest_end)).max(0);
            latest_end = latest_end.max(end);
            kernels.latest_ends.push(latest_end);
            kernels.busy.push(busy);
        }
        kernels
    }

    /// How many kernels an operation runs after: those that had ended by its start, and were launched before its call.
    fn before(&self, operation: &Node, called: Option<Time>) -> usize {
        let ended = self.latest_ends[1..].partition_point(|&end| end <= operation.start + SLACK);
        let is_later = |task: &&&Task| task.launched_at.zip(called).is_some_and(|(launched, called)| launched > called);
        ended - self.tasks[..ended].iter().rev().take_while(is_later).count()
    }

    /// The first kernel that runs after an operation: the one that the GPU was idle for when the operation ended, or else
    /// the first that was launched once the host had asked to wait for it.
    fn first_after(&self, operation: &Node, awaited_from: Option<Time>) -> Option<usize> {
        let next = self.tasks.partition_point(|task| task.interval.start < operation.end - SLACK);
        let was_idle = self.latest_ends[next] <= operation.end + SLACK;
        let launched_after =
            |from| self.tasks[next..].iter().position(|task| task.launched_at.is_none_or(|time| time >= from));
        let later = if was_idle { Some(0) } else { awaited_from.and_then(launched_after) };
        later.map(|later| next + later).filter(|&first| first < self.tasks.len())
    }
}

/// An operation's place among the kernels.
struct Position {
    operation: usize,
    after_kernels: usize,
    holds_up: Option<usize>,
}

/// A kernel that waits for a node of the new graph.
struct Awaiting {
    kernel: usize,
    node: usize,
    is_inferred: bool,
}

/// All nodes must be operations. Runs of kernels are put among them.
pub fn connect(job: &Job, rank: &mut RankGraph) {
    let kernels = Kernels::new(&job.ranks[&rank.rank]);
    let awaited_from = stream_waits::awaited_from(job, rank);
    let mut positions = Vec::new();
    for (operation, node) in rank.nodes.iter().enumerate() {
        let after_kernels = kernels.before(node, rank.called(operation, job));
        let first_after = kernels.first_after(node, awaited_from.get(operation).copied().flatten());
        positions.push(Position {
            operation,
            after_kernels,
            holds_up: first_after.map(|first| first.max(after_kernels)),
        });
    }
    positions.sort_by_key(|position| position.after_kernels);

    let mut weaver = Weaver {
        kernels: &kernels,
        graph: RankGraph { rank: rank.rank, stage: rank.stage, ..RankGraph::default() },
        woven_kernels: 0,
        latest_run: None,
        operations: Vec::new(),
        awaiting: Vec::new(),
        latest_on_lane: FxHashMap::default(),
    };
    for Position { operation, after_kernels, holds_up } in positions {
        weaver.add_kernels(after_kernels, rank.nodes[operation].place);
        let node = weaver.add_operation(job, rank, operation);
        let is_inferred = awaited_from.get(operation).is_none_or(Option::is_none);
        weaver.awaiting.extend(holds_up.map(|kernel| Awaiting { kernel, node, is_inferred }));
    }
    *rank = weaver.graph;
}

/// Builds a rank's graph anew, of runs of kernels and operations.
struct Weaver<'a> {
    kernels: &'a Kernels<'a>,
    graph: RankGraph,
    woven_kernels: usize,
    latest_run: Option<usize>,
    /// The operations among the new nodes.
    operations: Vec<usize>,
    awaiting: Vec<Awaiting>,
    latest_on_lane: FxHashMap<OperationLane, usize>,
}

impl Weaver<'_> {
    /// An edge from an earlier node to the next one.
    fn edge(&self, earlier: usize, dependency: Dependency, is_inferred: bool) -> Option<Edge> {
        Some(Edge { back: u16::try_from(self.graph.nodes.len() - earlier).ok()?, dependency, is_inferred })
    }

    /// Adds the kernels up to `end`, as work for a place.
    fn add_kernels(&mut self, end: usize, place: u32) {
        while self.woven_kernels < end {
            let first = self.woven_kernels;
            let cuts = self.awaiting.iter().map(|awaiting| awaiting.kernel).filter(|&kernel| kernel > first);
            self.woven_kernels = cuts.fold(end, usize::min);
            self.add_run(first, place);
        }
    }

    fn add_run(&mut self, first: usize, place: u32) {
        let first_start = self.kernels.tasks[first].interval.start;
        let mut edges = Vec::from_iter(self.latest_run.and_then(|run| self.edge(run, Dependency::End, false)));
        for awaiting in self.awaiting.iter().filter(|awaiting| awaiting.kernel <= first) {
            edges.extend(self.edge(awaiting.node, Dependency::End, awaiting.is_inferred));
        }
        self.awaiting.retain(|awaiting| awaiting.kernel > first);
        // Idle time before an operation that started in the same gap is that operation's work already.
        let started_in_gap = |&&operation: &&usize| {
            (self.kernels.latest_ends[first]..=first_start).contains(&self.graph.nodes[operation].start)
        };
        if let Some(&operation) = self.operations.last().filter(started_in_gap) {
            edges.extend(self.edge(operation, Dependency::Start, true));
        }

        let end = self.kernels.latest_ends[self.woven_kernels];
        let index = self.graph.push(Node { place, ..Node::new(end, end, Timing::Kernels) }, &edges, &[]);
        let node = &mut self.graph.nodes[index];
        if edges.is_empty() {
            node.work = (end - first_start) as Length;
        }
        node.host = (node.work - (self.kernels.busy[self.woven_kernels] - self.kernels.busy[first]) as Length).max(0.0);
        self.latest_run = Some(index);
    }

    fn add_operation(&mut self, job: &Job, old: &RankGraph, operation: usize) -> usize {
        let node = &old.nodes[operation];
        let nodes = &self.graph.nodes;
        let on_lane = self.latest_on_lane.insert(OperationLane::of(old.entry(operation, job)), nodes.len());
        let known =
            [self.latest_run, on_lane].into_iter().flatten().filter(|&earlier| nodes[earlier].precedes(node, 0));
        let mut edges = Vec::from_iter(known.clone().filter_map(|earlier| self.edge(earlier, Dependency::End, false)));

        // An operation that ended after all of those has held this one up, as a receive does the send that passes it on.
        let ready = known.map(|earlier| nodes[earlier].end).max();
        let recent =
            self.operations.iter().rev().take(LOOKED_BACK).filter(|&&earlier| nodes[earlier].precedes(node, 0));
        if let Some(&last) = recent.max_by_key(|&&earlier| nodes[earlier].end)
            && Some(nodes[last].end) > ready
        {
            edges.extend(self.edge(last, Dependency::End, true));
        }

        let index = self.graph.push(node.clone(), &edges, old.attendances_of(operation));
        self.graph.nodes[index].host = self.graph.nodes[index].work.max(0.0);
        self.operations.push(index);
        index
    }
}
