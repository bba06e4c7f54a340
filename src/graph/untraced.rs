//! Connects a rank's operations where its compute wasn't traced. The gap before an operation is then its work.

use super::blockers::{
    Blockers, Earlier, LOOKED_BACK, OperationLane, QUEUED_WITHIN, bit, each_back, ended_before, started_before,
};
use super::node::{Dependency, Edge, Length, Node, RankGraph, Standing, Timing};
use super::places::Positions;
use super::stream_waits;
use crate::model::{Job, Nanos, Time};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

pub fn connect(job: &Job, ranks: &mut [RankGraph], positions: &Positions, poll_error: Nanos) {
    let blockers = &Blockers::new(job, ranks, positions, poll_error);
    ranks.par_iter_mut().for_each(|rank| {
        let mut connector = Connector {
            job,
            blockers,
            poll_error,
            awaited_from: stream_waits::awaited_from(job, rank),
            ancestors: Vec::with_capacity(rank.nodes.len()),
            latest_on_lane: FxHashMap::default(),
        };
        connector.connect(rank);
    });
}

/// Gives one rank's nodes their edges.
struct Connector<'a> {
    job: &'a Job,
    blockers: &'a Blockers<'a>,
    poll_error: Nanos,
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
            rank.nodes[node].follows_overlap = edges.iter().any(|edge| self.is_from_overlap(rank, node, *edge));
            let is_comparable = rank.nodes[node].standing == Standing::Comparable;
            let ended = ended_before(&rank.nodes, node, self.poll_error);
            if is_comparable && self.blockers.is_out_of_line(self.job, &rank.nodes, node, ended) {
                rank.nodes[node].standing = Standing::OutOfLine;
            }
        }
    }

    fn is_from_overlap(&self, rank: &RankGraph, node: usize, edge: Edge) -> bool {
        let earlier = node - usize::from(edge.back);
        edge.is_inferred
            && edge.dependency == Dependency::End
            && rank.nodes[node].timing != Timing::Calls
            && self.blockers.may_overlap(&rank.nodes[earlier])
            && !rank.entry(earlier, self.job).op.is_p2p()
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
        for back in each_back((self.blockers.of(nodes, node) | awaited) & ended_before(nodes, node, self.poll_error)) {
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
        if let Some(previous) =
            queued_behind.filter(|&previous| nodes[previous].precedes(&nodes[node], self.poll_error))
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
    /// A busy host takes longer to start a queued operation. Work seldom ends by chance within this part of its length.
    const QUEUED_WITHIN_PARTS: Nanos = 50;
    let queue = rank.edges_of(index).iter().find(|edge| edge.dependency == Dependency::Queue);
    let queue_end = queue.map(|&edge| rank.time_of(index, edge));
    let node = &mut rank.nodes[index];
    if let Some(called) = called {
        node.host = ((called - node.ready()) as Length).min(node.work).max(0.0);
    }
    let within = QUEUED_WITHIN.max(node.work as Nanos / QUEUED_WITHIN_PARTS);
    let is_queued = queue_end.is_some_and(|end| end > node.ready() && node.start - end <= within);
    if is_queued && node.standing == Standing::Comparable {
        node.standing = Standing::Queued;
    }
}
