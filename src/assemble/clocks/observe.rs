//! What each operation says about the offset between two clocks: no rank ends it before the others have started it.

use super::fit::Observation;
use crate::model::{Ending, Entry, Instance, Job, LocalTime, Nanos, Rank, State, op};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Other tools' traces round to microseconds, and the coarsest GPU's clock steps by one.
const ROUNDING: Nanos = 2000;
/// Two clocks drift apart by at most one nanosecond in so many.
const NANOS_PER_DRIFT: Nanos = 2000;
/// So many operations are observed side by side, before their observations are sorted by clock.
const INSTANCES_PER_BATCH: usize = 4096;

/// The job's clocks, numbered in the order of their lowest ranks.
pub struct Clocks {
    pub count: usize,
    pub of_rank: FxHashMap<Rank, usize>,
}

impl Clocks {
    pub fn of(job: &Job<LocalTime>) -> Clocks {
        let mut numbers = FxHashMap::default();
        let mut of_rank = FxHashMap::default();
        for (&rank, data) in &job.ranks {
            let next = numbers.len();
            of_rank.insert(rank, *numbers.entry(&data.info.clock).or_insert(next));
        }
        Clocks { count: numbers.len(), of_rank }
    }
}

/// The observations of a pair say what its `other` clock must add to read as its `reference`, which has the lower number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClockPair {
    pub reference: usize,
    pub other: usize,
}

pub type Observations = BTreeMap<ClockPair, Vec<Observation>>;

/// The ranks of one operation that share a clock.
#[derive(Clone, Copy)]
struct Side {
    /// None if no rank's start holds the others up.
    last_start: Option<LocalTime>,
    /// None if no rank's end is sure to follow the others' starts.
    first_end: Option<LocalTime>,
    last_end: LocalTime,
    gpu_error: Nanos,
}

impl Side {
    /// A send may end before its receive begins, and a receive may begin before its send. So only the send's start and
    /// the receive's end count.
    fn of(entry: &Entry<LocalTime>, gpu_error: Nanos) -> Option<Side> {
        let gpu = entry.gpu?;
        let start_counts = entry.op != op::RECV;
        let end_counts = entry.op != op::SEND && entry.ending != Ending::Unsure;
        Some(Side {
            last_start: start_counts.then_some(gpu.start - entry.errors.start()),
            first_end: end_counts.then_some(gpu.end),
            last_end: gpu.end,
            gpu_error,
        })
    }

    fn add(&mut self, other: Side) {
        self.last_start = self.last_start.max(other.last_start);
        self.first_end = self.first_end.into_iter().chain(other.first_end).min();
        self.last_end = self.last_end.max(other.last_end);
        self.gpu_error = self.gpu_error.max(other.gpu_error);
    }

    fn waited(&self) -> Nanos {
        self.last_start.map_or(0, |start| self.last_end - start)
    }
}

/// A rank whose times can be trusted to bound the clocks.
struct Witness {
    clock: usize,
    gpu_error: Nanos,
}

/// Whether the entry waited for the operation's other ranks. `first` is the entry of its lowest rank.
fn is_coupled(entry: &Entry<LocalTime>, first: &Entry<LocalTime>) -> bool {
    let is_same_collective = op::synchronises(entry.op) && entry.op == first.op && entry.bytes == first.bytes;
    (entry.op.is_p2p() || is_same_collective) && entry.state == State::Done && entry.bytes != Some(0)
}

/// Each clock's number and side, in order of the clocks.
fn sides(job: &Job<LocalTime>, instance: &Instance, witnesses: &FxHashMap<Rank, Witness>) -> Vec<(usize, Side)> {
    let entries = job.entries_of(instance);
    let mut sides: Vec<(usize, Side)> = Vec::new();
    for entry in entries.iter().filter(|entry| is_coupled(entry, &entries[0])) {
        if let Some(witness) = witnesses.get(&entry.rank)
            && let Some(side) = Side::of(entry, witness.gpu_error)
        {
            // Neighbouring ranks mostly share a clock.
            match sides.last_mut() {
                Some((clock, known)) if *clock == witness.clock => known.add(side),
                _ => sides.push((witness.clock, side)),
            }
        }
    }
    sides.sort_unstable_by_key(|&(clock, _)| clock);
    sides.dedup_by(|(clock, side), (known_clock, known)| {
        if clock == known_clock {
            known.add(*side);
        }
        clock == known_clock
    });
    sides
}

fn observation(reference: &Side, other: &Side) -> Option<Observation> {
    let at_least = reference.last_start.zip(other.first_end).map(|(start, end)| start - end);
    let at_most = reference.first_end.zip(other.last_start).map(|(end, start)| end - start);
    // The bounds are taken at the operation's end, and the clocks drift while it waits.
    let drift = reference.waited().max(other.waited()) / NANOS_PER_DRIFT;
    at_least.or(at_most).map(|_| Observation {
        time: other.last_end,
        at_least,
        at_most,
        guess: reference.last_end - other.last_end,
        slack: reference.gpu_error + other.gpu_error + ROUNDING + drift,
    })
}

pub fn observe(job: &Job<LocalTime>, clocks: &Clocks) -> Observations {
    if clocks.count < 2 {
        return Observations::new();
    }
    let mut witnesses = FxHashMap::default();
    // An abort ends an operation without its other ranks.
    for (&rank, data) in job.ranks.iter().filter(|(_, data)| !data.info.aborted) {
        witnesses.insert(rank, Witness { clock: clocks.of_rank[&rank], gpu_error: data.info.gpu_error });
    }
    let mut observations: FxHashMap<ClockPair, Vec<Observation>> = FxHashMap::default();
    for batch in job.instances.chunks(INSTANCES_PER_BATCH) {
        let found: Vec<_> = batch.par_iter().map(|instance| observe_one(job, instance, &witnesses)).collect();
        for (pair, observation) in found.into_iter().flatten() {
            observations.entry(pair).or_default().push(observation);
        }
    }
    observations.into_iter().collect()
}

/// Against the operation's first clock alone, so that the work grows with the ranks and not with their pairs.
fn observe_one(
    job: &Job<LocalTime>,
    instance: &Instance,
    witnesses: &FxHashMap<Rank, Witness>,
) -> Vec<(ClockPair, Observation)> {
    let mut sides = sides(job, instance, witnesses).into_iter();
    let Some((reference, reference_side)) = sides.next() else { return Vec::new() };
    let mut found = Vec::with_capacity(sides.len());
    for (other, side) in sides {
        if let Some(observation) = observation(&reference_side, &side) {
            found.push((ClockPair { reference, other }, observation));
        }
    }
    found
}
