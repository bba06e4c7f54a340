//! Sorts the processes in a folder into the attempts of a job that was requeued, restarted or simply run again.
//!
//! Processes that have a communicator's id in common form a group, which is split where a member of a communicator
//! appears again. The groups are then gathered into attempts, in order of their start.

use super::family;
use super::process::Process;
use cclscope_capture::{CommId, CommRank};
use std::collections::{BTreeMap, HashMap};

/// Processes that belong together.
pub struct Attempt {
    pub processes: Vec<Process>,
}

/// Who has held a rank that a launcher gave out.
#[derive(Clone, Copy)]
struct Holder {
    ended: i64,
    communicates: bool,
}

/// The workers of one torchrun agent, in one of its rounds.
#[derive(Clone, Copy)]
struct Round {
    restart: u32,
    ended: i64,
}

/// Some processes, and the places in a job that they hold. Times are in nanoseconds since 1970.
#[derive(Clone)]
struct Group {
    indices: Vec<usize>,
    started: i64,
    ended: i64,
    /// With when the member's process ended.
    members: HashMap<(CommId, CommRank), i64>,
    ranks: HashMap<u32, Holder>,
    /// By the agent's host and pid.
    rounds: HashMap<(String, u32), Round>,
}

impl Group {
    /// A process with its helpers, which hold no place of their own.
    fn of_family(head: usize, indices: Vec<usize>, processes: &[Process]) -> Group {
        let process = &processes[head];
        let ended = process.lifetime().end.0;
        let holder = Holder { ended, communicates: !process.comms.is_empty() };
        let agent = process.info.lineage.get(1).map(|parent| (process.info.host.clone(), parent.pid));
        let round = process.info.restart.map(|restart| Round { restart, ended });
        let lifetimes = || indices.iter().map(|&index| processes[index].lifetime());
        Group {
            started: lifetimes().map(|lifetime| lifetime.start.0).min().unwrap_or(ended),
            ended: lifetimes().map(|lifetime| lifetime.end.0).max().unwrap_or(ended),
            members: process.comms.values().map(|comm| ((comm.id, comm.rank), ended)).collect(),
            ranks: process.info.rank.map(|rank| (rank, holder)).into_iter().collect(),
            rounds: agent.zip(round).into_iter().collect(),
            indices,
        }
    }

    fn union(groups: &[Group]) -> Option<Group> {
        let (first, others) = groups.split_first()?;
        let mut union = first.clone();
        for other in others {
            union.absorb(other);
        }
        Some(union)
    }

    fn absorb(&mut self, other: &Group) {
        self.indices.extend(&other.indices);
        self.started = self.started.min(other.started);
        self.ended = self.ended.max(other.ended);
        self.members.extend(&other.members);
        self.rounds.extend(other.rounds.clone());
        for (&rank, holder) in &other.ranks {
            let known = self.ranks.entry(rank).or_insert(*holder);
            known.ended = known.ended.max(holder.ended);
            known.communicates |= holder.communicates;
        }
    }
}

/// Says whether a later group takes the place of processes of an earlier one, and if so when the last of those ended.
type Replacement = fn(earlier: &Group, later: &Group) -> Option<i64>;

/// A rank of a communicator exists once, and a launcher runs one round at a time.
fn certain_replacement(earlier: &Group, later: &Group) -> Option<i64> {
    let members = later.members.keys().filter_map(|member| earlier.members.get(member).copied());
    let rounds = later.rounds.iter().filter_map(|(agent, round)| {
        earlier.rounds.get(agent).filter(|known| known.restart != round.restart).map(|known| known.ended)
    });
    members.chain(rounds).max()
}

/// For groups that have no communicator in common.
fn likely_replacement(earlier: &Group, later: &Group) -> Option<i64> {
    let ranks = later.ranks.iter().filter_map(|(rank, holder)| {
        let known = earlier.ranks.get(rank)?;
        // A process may run beside the one whose rank it has inherited, but only one of them communicates.
        (known.ended < later.started || (known.communicates && holder.communicates)).then_some(known.ended)
    });
    let everything = (later.ranks.is_empty() && earlier.ended < later.started).then_some(earlier.ended);
    ranks.chain(everything).chain(certain_replacement(earlier, later)).max()
}

/// Joins groups in order of their start, and begins anew at each one that replaces an earlier one.
fn gather(mut groups: Vec<Group>, replacement: Replacement) -> Vec<Group> {
    groups.sort_by_key(|group| group.started);
    let mut gathered = Vec::new();
    let mut parts: Vec<Group> = Vec::new();
    let mut union: Option<Group> = None;
    for group in groups {
        if let Some(replaced_ended) = union.as_ref().and_then(|union| replacement(union, &group)) {
            // A rank that left no trace in the last attempt may have been the first to start in this one.
            let is_of_new = |part: &Group| part.started > replaced_ended && part.ended >= group.started;
            let (new, old): (Vec<_>, Vec<_>) = parts.into_iter().partition(is_of_new);
            gathered.extend(Group::union(&old));
            union = Group::union(&new);
            parts = new;
        }
        match &mut union {
            Some(union) => union.absorb(&group),
            None => union = Some(group.clone()),
        }
        parts.push(group);
    }
    gathered.extend(union);
    gathered
}

/// The sets of groups that are linked, directly or through others, by the id of a communicator.
fn linked_sets(groups: Vec<Group>) -> Vec<Vec<Group>> {
    let mut users: HashMap<CommId, Vec<usize>> = HashMap::new();
    for (index, group) in groups.iter().enumerate() {
        for (comm, _) in group.members.keys() {
            users.entry(*comm).or_default().push(index);
        }
    }
    let mut unplaced: Vec<Option<Group>> = groups.into_iter().map(Some).collect();
    let mut sets = Vec::new();
    for first in 0..unplaced.len() {
        let mut set = Vec::new();
        let mut reached = vec![first];
        while let Some(index) = reached.pop() {
            let Some(group) = unplaced[index].take() else { continue };
            reached.extend(group.members.keys().filter_map(|(comm, _)| users.remove(comm)).flatten());
            set.push(group);
        }
        // So that groups that started at the same moment keep one order.
        set.sort_by_key(|group| group.indices[0]);
        sets.push(set);
    }
    sets
}

/// By the launcher's name for their attempt.
fn families(processes: &[Process]) -> BTreeMap<&str, Vec<Group>> {
    let mut by_head: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (index, head) in family::heads(processes).into_iter().enumerate() {
        by_head.entry(head).or_default().push(index);
    }
    let mut families: BTreeMap<&str, Vec<Group>> = BTreeMap::new();
    for (head, indices) in by_head {
        families.entry(&processes[head].info.attempt).or_default().push(Group::of_family(head, indices, processes));
    }
    families
}

/// Oldest first, each with its processes in order of their start.
pub fn attempts(mut processes: Vec<Process>) -> Vec<Attempt> {
    processes.sort_by_key(|process| process.info.started_wall);
    let mut groups = Vec::new();
    for families in families(&processes).into_values() {
        let linked = linked_sets(families).into_iter().flat_map(|set| gather(set, certain_replacement));
        groups.extend(gather(linked.collect(), likely_replacement));
    }
    groups.sort_by_key(|group| group.started);

    let mut attempt_of = vec![0; processes.len()];
    for (number, group) in groups.iter().enumerate() {
        for &index in &group.indices {
            attempt_of[index] = number;
        }
    }
    let mut attempts = Vec::from_iter(groups.iter().map(|_| Attempt { processes: Vec::new() }));
    for (process, number) in processes.into_iter().zip(attempt_of) {
        attempts[number].processes.push(process);
    }
    attempts
}
