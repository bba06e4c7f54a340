//! What is counted during a replay.

use crate::model::{PollErrors, Rank, RankInfo};
use cclscope_capture::Detail;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Tally {
    pub spans: u64,
    pub lost_events: u64,
    /// Events that a later release wrote, and those after them that could not be found.
    pub unknown_events: u64,
    /// Spans that were open when the capture ended.
    pub unfinished: u64,
    /// Operations that were launched and have no record from the GPU.
    pub never_started: u64,
    /// Calls of a library without probes that have no GPU time.
    pub untimed: u64,
    /// Calls that the library never reported to its profiler plugin.
    pub bypassed: u64,
    pub polled: PollTally,
    pub wrong_channel_times: u64,
    /// Proxy operations for a process that is not in the capture.
    pub strange_proxy_operations: u64,
    /// How many operations had their primitives recorded, and how many didn't for each reason.
    pub details: BTreeMap<Detail, u64>,
    /// The largest error of each rank's GPU clock in nanoseconds, or None if nothing bounds it.
    pub clock_errors: BTreeMap<Rank, Option<f64>>,
    /// The ranks that aborted a communicator.
    pub aborted: BTreeSet<Rank>,
    /// What the ranks that had open spans were doing at the end.
    pub last_states: Vec<(Rank, RankInfo)>,
    /// A sentence for each damaged chunk.
    pub damage: Vec<String>,
}

impl Tally {
    pub fn absorb(&mut self, other: Tally) {
        self.spans += other.spans;
        self.lost_events = self.lost_events.saturating_add(other.lost_events);
        self.unknown_events = self.unknown_events.saturating_add(other.unknown_events);
        self.unfinished += other.unfinished;
        self.never_started += other.never_started;
        self.untimed += other.untimed;
        self.bypassed += other.bypassed;
        self.polled.absorb(&other.polled);
        self.wrong_channel_times += other.wrong_channel_times;
        self.strange_proxy_operations += other.strange_proxy_operations;
        for (detail, count) in other.details {
            *self.details.entry(detail).or_default() += count;
        }
        for (rank, error) in other.clock_errors {
            self.note_clock_error(rank, error);
        }
        self.aborted.extend(other.aborted);
        self.last_states.extend(other.last_states);
        self.damage.extend(other.damage);
    }

    pub fn note_clock_error(&mut self, rank: Rank, error: Option<f64>) {
        let worst = self.clock_errors.entry(rank).or_insert(Some(0.0));
        *worst = worst.zip(error).map(|(worst, error)| worst.max(error));
    }
}

/// How precise the polled operations are.
#[derive(Default)]
pub struct PollTally {
    pub operations: u64,
    sum_us: u64,
    worst_us: u32,
}

impl PollTally {
    pub fn add(&mut self, errors: PollErrors) {
        let error = errors.start_us.max(errors.end_us);
        self.absorb(&PollTally { operations: 1, sum_us: error.into(), worst_us: error });
    }

    fn absorb(&mut self, other: &PollTally) {
        self.operations += other.operations;
        self.sum_us = self.sum_us.saturating_add(other.sum_us);
        self.worst_us = self.worst_us.max(other.worst_us);
    }

    pub fn note(&self) -> String {
        format!(
            "Operations that were timed by polling: {}. Their times are right to within {:.1} ms on average and {:.1} ms at \
             worst, and a shorter delay or latency can't be seen in them.",
            self.operations,
            self.sum_us as f64 / self.operations.max(1) as f64 / 1e3,
            f64::from(self.worst_us) / 1e3
        )
    }
}
