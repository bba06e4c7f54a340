//! The critical path: the chain of work and transfers, across ranks, that the job's time consists of.

use super::Graph;
use super::node::{Dependency, Edge, NodeId};
use crate::model::{Interval, Nanos};

/// The last end of a rank is that of one of so many last nodes.
const SEARCHED_NODES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stretch {
    /// The work before a node's start.
    Work,
    Transfer,
    /// An operation that has a member outside the input, so that the wait for that member can't be told from the transfer.
    Waiting,
}

#[derive(Clone, Copy, Debug)]
pub struct PathPart {
    pub node: NodeId,
    pub stretch: Stretch,
    pub interval: Interval,
    /// The edge that leads to it was inferred.
    pub is_inferred: bool,
}

/// Which of a node's two times the walk is at.
#[derive(Clone, Copy)]
enum Point {
    Start(NodeId),
    End(NodeId),
}

/// The path to the last end of all, in order of time.
pub fn find(graph: &Graph) -> Vec<PathPart> {
    let ends = (0..).zip(&graph.ranks).flat_map(|(rank, own)| {
        let last_nodes = own.nodes.iter().enumerate().rev().take(SEARCHED_NODES);
        last_nodes.map(move |(node, each)| (each.end, NodeId { rank, node: node as u32 }))
    });
    let mut point = ends.max_by_key(|&(end, _)| end).map(|(_, id)| Point::End(id));
    let mut parts = Vec::new();
    // Wrong clocks can lead in a circle, so the walk stops once it has taken a step for every point.
    for _ in 0..2 * graph.ranks.iter().map(|rank| rank.nodes.len()).sum::<usize>() {
        point = match point {
            Some(Point::End(id)) => Some(Point::Start(before_end(graph, id, &mut parts))),
            Some(Point::Start(id)) => before_start(graph, id, &mut parts),
            None => break,
        };
    }
    parts.retain(|part| part.interval.nanos() > 0);
    parts.reverse();
    parts
}

/// Adds a node's transfer, and returns the node that it waited for, which may be itself.
fn before_end(graph: &Graph, id: NodeId, parts: &mut Vec<PathPart>) -> NodeId {
    let node = graph.node(id);
    let attendances = graph.ranks[id.rank as usize].attendances_of(id.node as usize);
    let is_whole = attendances.iter().all(|attendance| graph.meetings[attendance.instance as usize].is_whole);
    parts.push(PathPart {
        node: id,
        stretch: if is_whole { Stretch::Transfer } else { Stretch::Waiting },
        interval: Interval::new(node.end - node.transfer as Nanos, node.end),
        is_inferred: false,
    });
    graph.last_to_arrive(id)
}

fn before_start(graph: &Graph, id: NodeId, parts: &mut Vec<PathPart>) -> Option<Point> {
    let rank = &graph.ranks[id.rank as usize];
    let index = id.node as usize;
    let node = &rank.nodes[index];
    let let_it_start = |edge: &Edge| {
        rank.time_of(index, *edge) + if edge.dependency == Dependency::Queue { 0 } else { node.work as Nanos }
    };
    let edge = rank.edges_of(index).iter().max_by_key(|edge| let_it_start(edge));
    parts.push(PathPart {
        node: id,
        stretch: Stretch::Work,
        interval: Interval::new(edge.map_or(node.ready(), |&edge| rank.time_of(index, edge)), node.start),
        is_inferred: edge.is_some_and(|edge| edge.is_inferred),
    });
    let edge = edge?;
    let earlier = NodeId { rank: id.rank, node: id.node - u32::from(edge.back) };
    Some(if edge.dependency == Dependency::Start { Point::Start(earlier) } else { Point::End(earlier) })
}
