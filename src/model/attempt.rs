//! Sorts the processes in a folder into the attempts of a job that was requeued, restarted or simply run again.

use super::process::Process;
use cclscope_capture::{CommId, CommRank};
use std::collections::{HashMap, HashSet};

/// Processes that belong together.
#[derive(Default)]
pub struct Attempt {
    pub processes: Vec<Process>,
    /// The launcher's name for it.
    label: String,
    comms: HashSet<CommId>,
    members: HashSet<(CommId, CommRank)>,
    /// For each rank that a launcher gave out: when its last process ended, and whether one had a communicator.
    ranks: HashMap<u32, (i64, bool)>,
    started: i64,
    ended: i64,
}

impl Attempt {
    fn of(process: Process) -> Attempt {
        let (started, ended) = process.lifetime();
        Attempt {
            label: process.info.attempt.clone(),
            comms: process.comms.values().map(|comm| comm.id).collect(),
            members: process.comms.values().map(|comm| (comm.id, comm.rank)).collect(),
            ranks: process.info.rank.map(|rank| (rank, (ended, !process.comms.is_empty()))).into_iter().collect(),
            started,
            ended,
            processes: vec![process],
        }
    }

    fn absorb(&mut self, other: Attempt) {
        self.processes.extend(other.processes);
        self.comms.extend(other.comms);
        self.members.extend(other.members);
        for (rank, (ended, communicates)) in other.ranks {
            let known = self.ranks.entry(rank).or_insert((ended, communicates));
            *known = (known.0.max(ended), known.1 || communicates);
        }
        (self.started, self.ended) = (self.started.min(other.started), self.ended.max(other.ended));
    }

    /// A rank of a communicator exists once. If both have it, the id was used again.
    fn shares_comm_with(&self, other: &Attempt) -> bool {
        self.label == other.label && !self.comms.is_disjoint(&other.comms) && self.members.is_disjoint(&other.members)
    }

    /// Whether processes that started later, and share no communicator with these, are of the same attempt.
    fn continues_with(&self, later: &Attempt) -> bool {
        // A rank's helper, such as a data loader, runs beside it and has no communicator.
        let replaces = |(rank, &(_, communicates)): (&u32, &(i64, bool))| {
            self.ranks
                .get(rank)
                .is_some_and(|&(ended, communicated)| ended < later.started || (communicates && communicated))
        };
        let is_new_run =
            if later.ranks.is_empty() { self.ended < later.started } else { later.ranks.iter().any(replaces) };
        !is_new_run && self.members.is_disjoint(&later.members)
    }
}

/// Oldest first, each with its processes in order of their start.
pub fn attempts(mut processes: Vec<Process>) -> Vec<Attempt> {
    processes.sort_by_key(|process| process.info.started_wall);
    let mut linked: Vec<Attempt> = Vec::new();
    for process in processes {
        let mut group = Attempt::of(process);
        while let Some(index) = linked.iter().rposition(|other| other.shares_comm_with(&group)) {
            let mut other = linked.remove(index);
            other.absorb(group);
            group = other;
        }
        linked.push(group);
    }
    linked.sort_by_key(|group| group.started);
    let mut attempts: Vec<Attempt> = Vec::new();
    for group in linked {
        match attempts
            .iter_mut()
            .rfind(|attempt| attempt.label == group.label)
            .filter(|attempt| attempt.continues_with(&group))
        {
            Some(attempt) => attempt.absorb(group),
            None => attempts.push(group),
        }
    }
    attempts.iter_mut().for_each(|attempt| attempt.processes.sort_by_key(|process| process.info.started_wall));
    attempts
}
