//! Sorts the processes in a folder into the attempts of a job that was requeued, restarted or simply run again.
//!
//! Processes that have a communicator's id in common form a cohort, which is split where a member of a communicator
//! appears again. The cohorts are then gathered into attempts, in order of their start.

use super::family;
use super::process::Process;
use crate::model::{Interval, LocalTime};
use cclscope_capture::{CommId, CommRank};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Member {
    comm: CommId,
    rank: CommRank,
}

/// The processes that have held a rank that a launcher gave out.
#[derive(Clone, Copy)]
struct Holder {
    ended: LocalTime,
    communicates: bool,
}

/// A torchrun agent.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Agent<'a> {
    host: &'a str,
    pid: u32,
}

/// The workers of one agent, in one of its rounds.
#[derive(Clone, Copy)]
struct Round {
    restart: u32,
    ended: LocalTime,
}

/// The places in a job that some processes hold.
#[derive(Default)]
struct Places<'a> {
    /// With when each member's process ended.
    members: FxHashMap<Member, LocalTime>,
    ranks: FxHashMap<u32, Holder>,
    rounds: FxHashMap<Agent<'a>, Round>,
}

/// Processes that belong to one attempt.
struct Cohort<'a> {
    /// The indices of the processes.
    processes: Vec<usize>,
    lifetime: Interval<LocalTime>,
    places: Places<'a>,
}

impl<'a> Places<'a> {
    fn of(process: &'a Process) -> Places<'a> {
        let info = &process.info;
        let ended = process.lifetime().end;
        let mut places = Places::default();
        for comm in process.comms.values() {
            places.members.insert(Member { comm: comm.id, rank: comm.rank }, ended);
        }
        if let Some(rank) = info.rank {
            places.ranks.insert(rank, Holder { ended, communicates: !process.comms.is_empty() });
        }
        if let Some((parent, restart)) = info.lineage.get(1).zip(info.restart) {
            places.rounds.insert(Agent { host: &info.host, pid: parent.pid }, Round { restart, ended });
        }
        places
    }

    fn add(&mut self, other: &Places<'a>) {
        self.members.extend(&other.members);
        self.rounds.extend(&other.rounds);
        for (&rank, holder) in &other.ranks {
            let known = self.ranks.entry(rank).or_insert(*holder);
            known.ended = known.ended.max(holder.ended);
            known.communicates |= holder.communicates;
        }
    }
}

impl<'a> Cohort<'a> {
    /// A process with its helpers, which hold no place of their own.
    fn of_family(head: &'a Process, family: Vec<usize>, all: &[Process]) -> Cohort<'a> {
        let lifetime = family.iter().map(|&index| all[index].lifetime()).fold(head.lifetime(), Interval::hull);
        Cohort { processes: family, lifetime, places: Places::of(head) }
    }

    /// None if there are no cohorts.
    fn union(cohorts: &[Cohort<'a>]) -> Option<Cohort<'a>> {
        let mut union = None;
        for cohort in cohorts {
            cohort.add_to(&mut union);
        }
        union
    }

    fn add_to(&self, union: &mut Option<Cohort<'a>>) {
        let empty = Cohort { processes: Vec::new(), lifetime: self.lifetime, places: Places::default() };
        let union = union.get_or_insert(empty);
        union.processes.extend(&self.processes);
        union.lifetime = union.lifetime.hull(self.lifetime);
        union.places.add(&self.places);
    }
}

/// Says whether a later cohort takes the place of processes of an earlier one, and if so when the last of those ended.
type Replacement = fn(earlier: &Cohort, later: &Cohort) -> Option<LocalTime>;

/// A rank of a communicator exists once, and a launcher runs one round at a time.
fn certain_replacement(earlier: &Cohort, later: &Cohort) -> Option<LocalTime> {
    let members = later.places.members.keys().filter_map(|member| earlier.places.members.get(member).copied());
    let rounds = later.places.rounds.iter().filter_map(|(agent, round)| {
        let known = earlier.places.rounds.get(agent)?;
        (known.restart != round.restart).then_some(known.ended)
    });
    members.chain(rounds).max()
}

/// For cohorts that have no communicator in common. The later one also replaces the earlier if it has one of its ranks.
/// If its ranks are unknown, it does so when all earlier processes have exited.
fn likely_replacement(earlier: &Cohort, later: &Cohort) -> Option<LocalTime> {
    let ranks = later.places.ranks.iter().filter_map(|(rank, holder)| {
        let known = earlier.places.ranks.get(rank)?;
        // A process may run beside the one whose rank it has inherited, but only one of them communicates.
        (known.ended < later.lifetime.start || (known.communicates && holder.communicates)).then_some(known.ended)
    });
    let follows_all = later.places.ranks.is_empty() && earlier.lifetime.end < later.lifetime.start;
    ranks.chain(follows_all.then_some(earlier.lifetime.end)).chain(certain_replacement(earlier, later)).max()
}

/// Joins cohorts in order of their start, and begins anew at each one that replaces an earlier one.
fn gather(mut cohorts: Vec<Cohort>, replacement: Replacement) -> Vec<Cohort> {
    cohorts.sort_by_key(|cohort| cohort.lifetime.start);
    let mut gathered = Vec::new();
    let mut current: Vec<Cohort> = Vec::new();
    let mut union: Option<Cohort> = None;
    for cohort in cohorts {
        if let Some(replaced_ended) = union.as_ref().and_then(|union| replacement(union, &cohort)) {
            // A rank that left no trace in the last attempt may have been the first to start in this one.
            let (new, old): (Vec<_>, Vec<_>) = current.into_iter().partition(|Cohort { lifetime, .. }| {
                lifetime.start > replaced_ended && lifetime.end >= cohort.lifetime.start
            });
            gathered.extend(Cohort::union(&old));
            union = Cohort::union(&new);
            current = new;
        }
        cohort.add_to(&mut union);
        current.push(cohort);
    }
    gathered.extend(union);
    gathered
}

/// The sets of cohorts that are linked, directly or through others, by the id of a communicator.
fn linked_sets(cohorts: Vec<Cohort>) -> Vec<Vec<Cohort>> {
    let mut users: FxHashMap<CommId, Vec<usize>> = FxHashMap::default();
    for (index, cohort) in cohorts.iter().enumerate() {
        for member in cohort.places.members.keys() {
            users.entry(member.comm).or_default().push(index);
        }
    }
    let mut unplaced: Vec<Option<Cohort>> = cohorts.into_iter().map(Some).collect();
    let mut sets = Vec::new();
    for first in 0..unplaced.len() {
        let mut set = Vec::new();
        let mut reached = vec![first];
        while let Some(index) = reached.pop() {
            let Some(cohort) = unplaced[index].take() else { continue };
            reached.extend(cohort.places.members.keys().filter_map(|member| users.remove(&member.comm)).flatten());
            set.push(cohort);
        }
        // This gives cohorts that started at the same moment a fixed order.
        set.sort_by_key(|cohort| cohort.processes[0]);
        sets.push(set);
    }
    sets
}

/// By the launcher's name for their attempt.
fn families(processes: &[Process]) -> BTreeMap<&str, Vec<Cohort<'_>>> {
    let mut by_head: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (index, head) in family::heads(processes).into_iter().enumerate() {
        by_head.entry(head).or_default().push(index);
    }
    let mut families: BTreeMap<&str, Vec<Cohort>> = BTreeMap::new();
    for (head, family) in by_head {
        let head = &processes[head];
        families.entry(&head.info.attempt).or_default().push(Cohort::of_family(head, family, processes));
    }
    families
}

/// The attempts, oldest first. Each has the indices of its processes in ascending order. `processes` must be in order
/// of their start.
pub fn attempts(processes: &[Process]) -> Vec<Vec<usize>> {
    let mut cohorts = Vec::new();
    for families in families(processes).into_values() {
        let linked = linked_sets(families).into_iter().flat_map(|set| gather(set, certain_replacement));
        cohorts.extend(gather(linked.collect(), likely_replacement));
    }
    cohorts.sort_by_key(|cohort| cohort.lifetime.start);
    let mut attempts = Vec::from_iter(cohorts.into_iter().map(|cohort| cohort.processes));
    for attempt in &mut attempts {
        attempt.sort_unstable();
    }
    attempts
}

#[cfg(test)]
mod tests {
    use super::*;
    use cclscope_capture::{Comm, Relative};

    /// A process that ends as soon as it has started, as a child of process 1.
    fn process(started: u32, rank: Option<u32>) -> Process {
        let mut process = Process::default();
        process.info.started_wall = started.into();
        process.info.rank = rank;
        let own = Relative { pid: started, started_tick: started.into(), forked: false };
        process.info.lineage = vec![own, Relative { pid: 1, started_tick: 1, forked: false }];
        process
    }

    fn member(started: u32, comm: u64, rank: u32) -> Process {
        let mut process = process(started, Some(rank));
        process.comms.insert(0, Comm { id: CommId(comm), rank: CommRank(rank), ..Comm::default() });
        process
    }

    #[test]
    fn a_communicator_holds_an_attempt_together_until_one_of_its_ranks_appears_again() {
        for second_comm in [1, 2] {
            let processes =
                [member(10, 1, 0), member(11, 1, 1), member(20, second_comm, 1), member(21, second_comm, 0)];
            assert_eq!(attempts(&processes), [[0, 1], [2, 3]]);
        }
    }

    #[test]
    fn a_worker_that_inherits_its_parents_rank_starts_no_attempt() {
        let parent = member(10, 1, 0);
        let mut worker = process(20, Some(0));
        worker.info.lineage.splice(1.., parent.info.lineage.clone());
        assert_eq!(attempts(&[parent, worker]), [[0, 1]]);
        assert_eq!(attempts(&[member(10, 1, 0), process(20, Some(0))]), [[0], [1]]);
    }

    #[test]
    fn a_new_round_of_an_agent_or_a_new_name_from_the_launcher_is_a_new_attempt() {
        let mut processes = [process(10, Some(0)), process(20, Some(1))];
        assert_eq!(attempts(&processes), [[0, 1]]);
        processes[1].info.attempt = "requeued".to_owned();
        assert_eq!(attempts(&processes), [[0], [1]]);
        processes[1].info.attempt.clear();
        processes[0].info.restart = Some(0);
        processes[1].info.restart = Some(1);
        assert_eq!(attempts(&processes), [[0], [1]]);
    }
}
