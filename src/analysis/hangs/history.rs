//! What ranks did before a hang: their calls in order, and until when they lived.

use super::found::{Hang, Numbered};
use crate::analysis::rules::Rules;
use crate::model::{Entry, Job, Nanos, Rank, State, Time};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;

/// The time that orders a rank's operations.
pub fn called_at(entry: &Entry) -> Option<Time> {
    entry.call.or(entry.gpu).map(|interval| interval.start)
}

/// The calls of each of these ranks, across its communicators and in order. It reads all entries of the job.
pub fn calls_of(job: &Job, ranks: impl IntoIterator<Item = Rank>) -> FxHashMap<Rank, Vec<&Entry>> {
    let mut calls = FxHashMap::from_iter(ranks.into_iter().map(|rank| (rank, Vec::new())));
    if calls.is_empty() {
        return calls;
    }
    for entry in &job.entries {
        if let Some(own) = calls.get_mut(&entry.rank) {
            own.push(entry);
        }
    }
    for own in calls.values_mut() {
        own.sort_by_key(|entry| called_at(entry));
    }
    calls
}

/// It reads all entries of the job.
pub fn last_call(job: &Job, rank: Rank) -> Option<Numbered> {
    let last = job.entries.iter().filter(|entry| entry.rank == rank).max_by_key(|entry| called_at(entry))?;
    Some(Numbered::new(last, last.seq?))
}

/// Until when a hang's waiting ranks were alive, and how long they had waited by then.
#[derive(Clone, Copy)]
pub struct WaitEnd {
    alive_until: Time,
    waited: Nanos,
}

impl WaitEnd {
    /// None if the input has no such times.
    pub fn of(job: &Job, hang: &Hang) -> Option<WaitEnd> {
        let alive_until = hang.waiting.iter().filter_map(|rank| job.ranks[rank].info.last_alive).max()?;
        Some(WaitEnd { alive_until, waited: hang.waited? })
    }

    fn middle(self) -> Time {
        self.alive_until - self.waited / 2
    }
}

pub struct Lives<'a> {
    job: &'a Job,
    rules: &'a Rules,
    /// A job without an unfinished operation doesn't need it.
    last_active: OnceCell<FxHashMap<Rank, Time>>,
}

impl<'a> Lives<'a> {
    pub fn new(job: &'a Job, rules: &'a Rules) -> Lives<'a> {
        Lives { job, rules, last_active: OnceCell::new() }
    }

    /// When a rank last began or ended an operation.
    pub fn last_active(&self, rank: Rank) -> Option<Time> {
        self.last_active.get_or_init(|| last_activity(self.job)).get(&rank).copied()
    }

    /// Whether a rank was still making calls in the second half of a wait.
    pub fn is_busy(&self, rank: Rank, end: WaitEnd) -> bool {
        self.last_active(rank) > Some(end.middle())
    }

    /// By how long the waiting ranks outlived a rank that ended in the first half of their wait. A later end is the
    /// work of a watchdog or a launcher, and an end within a heartbeat of theirs may be none.
    pub fn outlived_by(&self, rank: Rank, end: WaitEnd) -> Option<Nanos> {
        let last_alive = self.job.ranks.get(&rank)?.info.last_alive?;
        let idle = self.last_active(rank).map_or(Nanos::MAX, |active| last_alive - active);
        let silence = (idle / self.rules.heartbeat_parts).clamp(0, self.rules.longest_heartbeat);
        let outlived_by = end.alive_until - last_alive;
        (last_alive < end.middle() && outlived_by > silence + self.rules.died_together).then_some(outlived_by)
    }
}

fn last_activity(job: &Job) -> FxHashMap<Rank, Time> {
    let mut latest: FxHashMap<Rank, Time> = FxHashMap::default();
    for entry in &job.entries {
        let on_gpu = entry.gpu.map(|gpu| if entry.state == State::Done { gpu.end } else { gpu.start });
        if let Some(time) = on_gpu.max(entry.call.map(|call| call.start)) {
            let known = latest.entry(entry.rank).or_insert(time);
            *known = time.max(*known);
        }
    }
    latest
}
