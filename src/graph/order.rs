//! An order in which a replay can start the nodes: each comes after all that it depends on, across ranks.

use super::launches::Meeting;
use super::node::{Dependency, RankGraph};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

/// The next few nodes of one rank.
#[derive(Clone, Debug)]
pub struct Run {
    pub rank: u32,
    pub length: u32,
}

pub fn find(ranks: &[RankGraph], meetings: &[Meeting]) -> Vec<Run> {
    let mut orderer = Orderer {
        ranks,
        absent: meetings.iter().map(|meeting| meeting.size).collect(),
        first_waiter: vec![None; meetings.len()],
        next_waiter: vec![None; ranks.len()],
        blocked_by: vec![None; ranks.len()],
        next_nodes: vec![0; ranks.len()],
        ready: (0..ranks.len() as u32).collect(),
        runs: Vec::new(),
    };
    // Wrong clocks or matches can make ranks wait for each other in a circle. The meeting that began first is then taken
    // as complete, and the replay's error shows what that did.
    let mut by_time = None;
    loop {
        while let Some(rank) = orderer.ready.pop_front() {
            orderer.advance(rank);
        }
        if by_time.is_none() && orderer.blocked_by.iter().all(Option::is_none) {
            return orderer.runs;
        }
        let by_time = by_time.get_or_insert_with(|| {
            BinaryHeap::from_iter(
                meetings.iter().enumerate().map(|(index, meeting)| Reverse((meeting.last_start, index))),
            )
        });
        match by_time.pop() {
            Some(Reverse((_, meeting))) => orderer.complete(meeting),
            None => return orderer.runs,
        }
    }
}

struct Orderer<'a> {
    ranks: &'a [RankGraph],
    /// For each meeting, how many of its nodes have yet to start.
    absent: Vec<u32>,
    /// For each meeting, a linked list of the ranks that can't go on before it is complete.
    first_waiter: Vec<Option<u32>>,
    next_waiter: Vec<Option<u32>>,
    blocked_by: Vec<Option<u32>>,
    next_nodes: Vec<u32>,
    ready: VecDeque<u32>,
    runs: Vec<Run>,
}

impl Orderer<'_> {
    fn advance(&mut self, rank: u32) {
        let index = rank as usize;
        let graph = &self.ranks[index];
        let first = self.next_nodes[index];
        let mut node = first as usize;
        while node < graph.nodes.len() {
            if let Some(meeting) = self.incomplete_meeting_before(graph, node) {
                self.blocked_by[index] = Some(meeting);
                self.next_waiter[index] = self.first_waiter[meeting as usize].replace(rank);
                break;
            }
            for attendance in graph.attendances_of(node) {
                let meeting = attendance.instance as usize;
                match self.absent[meeting] {
                    0 => {}
                    1 => self.complete(meeting),
                    _ => self.absent[meeting] -= 1,
                }
            }
            node += 1;
        }
        self.next_nodes[index] = node as u32;
        if node as u32 > first {
            self.runs.push(Run { rank, length: node as u32 - first });
        }
    }

    fn incomplete_meeting_before(&self, graph: &RankGraph, node: usize) -> Option<u32> {
        let ends = graph.edges_of(node).iter().filter(|edge| edge.dependency != Dependency::Start);
        let mut attendances = ends.flat_map(|edge| graph.attendances_of(node - usize::from(edge.back)));
        let incomplete = attendances.find(|each| each.waits && self.absent[each.instance as usize] > 0);
        incomplete.map(|attendance| attendance.instance)
    }

    fn complete(&mut self, meeting: usize) {
        self.absent[meeting] = 0;
        let mut waiter = self.first_waiter[meeting].take();
        while let Some(rank) = waiter {
            self.blocked_by[rank as usize] = None;
            self.ready.push_back(rank);
            waiter = self.next_waiter[rank as usize];
        }
    }
}
