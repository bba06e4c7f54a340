//! Joins what several inputs tell of one job. Where they have the same operations, each rank keeps those of the input
//! that says most.

use super::assembler::add_rank_info;
use super::in_kernels;
use crate::model::{Entry, Interval, Job, LocalTime, Nanos, Rank, RankData, Shows, State, Summary};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;

/// A trace's clock and a capture's are both the host's, and agree so closely.
const SAME_CALL_NANOS: Nanos = 100_000;
/// Without clock samples, a GPU's times are placed by when they were drained, and may be so far off.
const UNSAMPLED_GPU_ERROR: Nanos = 25_000_000;
/// Keeps sums of errors from overflowing.
const LARGEST_GPU_ERROR: f64 = 1e15;

/// The inputs so far, from the one that says most.
#[derive(Default)]
pub struct Gathered {
    pub job: Job<LocalTime>,
    inputs: Vec<Shows>,
    /// For each communicator, the index of its input.
    comm_inputs: Vec<usize>,
}

impl Gathered {
    /// `parts` are what the input's sinks have kept.
    pub fn add_input(&mut self, parts: impl Iterator<Item = Job<LocalTime>>, shows: Shows, summary: &Summary) {
        let job = &mut self.job;
        let has_steps: FxHashSet<Rank> =
            job.ranks.iter().filter(|(_, data)| !data.steps.is_empty()).map(|(&rank, _)| rank).collect();
        for mut part in parts {
            for (rank, mut data) in part.ranks {
                if has_steps.contains(&rank) {
                    data.steps.clear();
                }
                add_rank_data(job.ranks.entry(rank).or_default(), data);
            }
            for mut comm in part.comms {
                comm.shows = shows;
                job.comms.push(comm);
            }
            // The longer list stays where it is, since it may take gigabytes.
            if job.entries.len() < part.entries.len() {
                std::mem::swap(&mut job.entries, &mut part.entries);
            }
            job.entries.append(&mut part.entries);
            in_kernels::absorb(&mut job.in_kernels, part.in_kernels);
            job.operators.absorb(part.operators);
        }
        for (&rank, error) in &summary.gpu_clock_errors {
            job.ranks.entry(rank).or_default().info.gpu_error =
                error.map_or(UNSAMPLED_GPU_ERROR, |nanos| nanos.min(LARGEST_GPU_ERROR) as Nanos);
        }
        job.input_start = job.input_start.into_iter().chain(summary.start).min();
        job.lost_events = job.lost_events.saturating_add(summary.lost_events);
        job.silent_ranks.extend(&summary.silent_ranks);
        self.comm_inputs.resize(job.comms.len(), self.inputs.len());
        self.inputs.push(shows);
    }

    pub fn without_duplicates(mut self) -> Job<LocalTime> {
        if self.inputs.len() > 1 {
            self.lend_gpu_times();
            self.keep_best_entries();
        }
        forget_unused_comms(&mut self.job);
        for data in self.job.ranks.values_mut() {
            data.tasks.sort_by_key(|task| (task.interval.start, Reverse(task.interval.end)));
            data.health.sort_by_key(|sample| sample.time);
        }
        self.job
    }

    /// A call that wasn't timed, or was only polled, gets the times of the kernel that another input saw for it.
    fn lend_gpu_times(&mut self) {
        let Job { comms, entries, .. } = &mut self.job;
        let may_borrow = |entry: &Entry<LocalTime>| comms[entry.series.comm.0].shows.untimed_calls;
        let mut lenders: FxHashMap<Rank, Vec<Entry<LocalTime>>> = FxHashMap::default();
        for entry in entries.iter().filter(|entry| !may_borrow(entry) && entry.call.is_some() && entry.gpu.is_some()) {
            lenders.entry(entry.rank).or_default().push(entry.clone());
        }
        for of_rank in lenders.values_mut() {
            of_rank.sort_by_key(|lender| lender.call);
        }
        for entry in entries.iter_mut().filter(|entry| may_borrow(entry)) {
            let is_timed = entry.gpu.is_some() && !entry.errors.any();
            if !is_timed && let Some(lender) = lenders.get(&entry.rank).and_then(|of_rank| same_call(entry, of_rank)) {
                entry.gpu = lender.gpu;
                entry.errors = lender.errors;
                entry.state = State::Done;
            }
        }
    }

    fn keep_best_entries(&mut self) {
        let mut best_inputs: FxHashMap<Rank, usize> = FxHashMap::default();
        for entry in &self.job.entries {
            let input = self.comm_inputs[entry.series.comm.0];
            let best = best_inputs.entry(entry.rank).or_insert(input);
            *best = input.min(*best);
        }
        self.job.entries.retain(|entry| {
            let input = self.comm_inputs[entry.series.comm.0];
            let best = best_inputs[&entry.rank];
            // A trace can't tell of a hang, and a dump beside it can.
            let adds_hang = entry.state == State::Pending && !self.inputs[best].pending_operations;
            input == best || adds_hang
        });
    }
}

fn add_rank_data(known: &mut RankData<LocalTime>, more: RankData<LocalTime>) {
    add_rank_info(&mut known.info, more.info);
    known.steps.extend(more.steps);
    known.tasks.extend(more.tasks);
    known.user_spans.extend(more.user_spans);
    known.stream_waits.extend(more.stream_waits);
    known.health.extend(more.health);
    if let Some(phases) = more.phases {
        in_kernels::add_phase_times(&mut known.phases, phases);
    }
}

/// The one among `others`, which are in order of their calls, that is the same call as `entry`.
fn same_call<'a>(entry: &Entry<LocalTime>, others: &'a [Entry<LocalTime>]) -> Option<&'a Entry<LocalTime>> {
    let called = entry.call?.start;
    let distance = |other: &Entry<LocalTime>| match other.call {
        Some(Interval { start, end }) => (start - called).max(called - end).max(0),
        None => Nanos::MAX,
    };
    let next = others.partition_point(|other| other.call.is_some_and(|call| call.start <= called));
    let neighbours = &others[next.saturating_sub(2)..others.len().min(next + 2)];
    let nearest = neighbours.iter().filter(|other| other.op == entry.op).min_by_key(|other| distance(other))?;
    (distance(nearest) <= SAME_CALL_NANOS).then_some(nearest)
}

/// A communicator that has no operations left must not count as one that lacks ranks, unless its input saw it being made.
fn forget_unused_comms(job: &mut Job<LocalTime>) {
    if job.comms.iter().all(|comm| comm.shows.lifetimes) {
        return;
    }
    let mut is_used = vec![false; job.comms.len()];
    for entry in &job.entries {
        is_used[entry.series.comm.0] = true;
    }
    for (comm, is_used) in job.comms.iter_mut().zip(is_used) {
        if !is_used && !comm.shows.lifetimes {
            comm.info.size = None;
            comm.info.is_mixed = false;
        }
    }
}
