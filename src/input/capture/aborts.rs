//! Finds the operations that an abort ended. Their kernels return as if they had completed.

use crate::model::{CommIndex, Ending, Entry, LocalTime, Rank, State};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// When each rank began to abort a communicator. A capture doesn't say which.
#[derive(Default)]
pub struct Aborts {
    times: FxHashMap<Rank, BTreeSet<LocalTime>>,
}

impl Aborts {
    pub fn add(&mut self, rank: Rank, time: LocalTime) {
        self.times.entry(rank).or_default().insert(time);
    }

    /// A communicator takes no call once it is aborted, so its abort is taken to be the first after its last call.
    pub fn cut_off(&self, entries: &mut [Entry<LocalTime>]) {
        if self.times.is_empty() {
            return;
        }
        let mut last_calls: FxHashMap<(Rank, CommIndex), LocalTime> = FxHashMap::default();
        for entry in entries.iter() {
            if let Some(interval) = entry.call.or(entry.gpu) {
                let last = last_calls.entry((entry.rank, entry.series.comm)).or_default();
                *last = interval.start.max(*last);
            }
        }
        for entry in entries {
            if let Some(times) = self.times.get(&entry.rank)
                && let Some(last_call) = last_calls.get(&(entry.rank, entry.series.comm))
                && let Some(&abort) = times.range(last_call..).next()
            {
                cut_off(entry, abort);
            }
        }
    }
}

fn cut_off(entry: &mut Entry<LocalTime>, abort: LocalTime) {
    let Some(gpu) = entry.gpu.filter(|gpu| gpu.end >= abort) else { return };
    if gpu.start - entry.errors.start() >= abort {
        // It was queued behind a hang, and never ran as an operation.
        entry.gpu = None;
        entry.state = State::Called;
    } else if gpu.end - entry.errors.end() >= abort {
        entry.state = State::Pending;
    } else {
        // Polling can't tell whether it ended just before.
        entry.ending = Ending::Unsure;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Interval, Kind};

    fn states_after_abort_at_100(calls_starts_and_ends: &[[i64; 3]]) -> Vec<State> {
        let mut entries = Vec::new();
        for times in calls_starts_and_ends {
            let [call, start, end] = times.map(LocalTime);
            let entry = Entry::new(Rank(0), None, Kind::default());
            entries.push(Entry {
                call: Some(Interval::new(call, call)),
                gpu: Some(Interval::new(start, end)),
                ..entry
            });
        }
        let mut aborts = Aborts::default();
        aborts.add(Rank(0), LocalTime(100));
        aborts.cut_off(&mut entries);
        entries.iter().map(|entry| entry.state).collect()
    }

    #[test]
    fn what_ran_at_an_abort_is_pending_and_what_was_queued_never_ran() {
        let states = states_after_abort_at_100(&[[0, 1, 5], [2, 6, 110], [3, 111, 112]]);
        assert_eq!(states, [State::Done, State::Pending, State::Called]);
    }

    #[test]
    fn a_communicator_that_takes_calls_afterwards_was_not_the_one_aborted() {
        assert_eq!(states_after_abort_at_100(&[[2, 6, 110], [120, 121, 122]]), [State::Done; 2]);
    }
}
