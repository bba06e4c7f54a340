//! Puts ndtimeline's steps on one time axis, and estimates how well its ranks' clocks agree.

use super::records::Record;
use crate::model::{Entry, Interval, LocalTime, Nanos, Rank, Series, op};
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Steps that had to be moved are so far apart, so that no time belongs to two.
const GAP_BETWEEN_STEPS: Nanos = 1_000;
/// The error of a rank that shares no collective with another. ndtimeline aligns its clocks by barriers, and in public
/// traces the ends of one collective are up to 4 ms apart.
pub const UNCHECKED_CLOCK_ERROR: Nanos = 5_000_000;
/// A float of 32 bits resolves 4 us in a step of a minute.
const ROUNDING: Nanos = 4_000;

/// When each step begins, on any rank.
pub struct StepStarts {
    starts: BTreeMap<u64, LocalTime>,
    were_moved: bool,
}

impl StepStarts {
    pub fn start_of(&self, step: u64) -> LocalTime {
        self.starts[&step]
    }

    pub fn note(&self) -> Option<String> {
        let note = "The file doesn't say how its steps follow each other, so they are laid end to end. The time between \
                    two steps is unknown.";
        self.were_moved.then(|| note.to_owned())
    }
}

/// Moves each step that begins before the previous step's end to just after that. Public traces start every step at 0.
pub fn lay_out(records: &mut [Record]) -> Result<StepStarts> {
    let mut extents: BTreeMap<u64, Interval<LocalTime>> = BTreeMap::new();
    for record in records.iter() {
        let extent = extents.entry(record.step).or_insert(record.interval);
        *extent = extent.hull(record.interval);
    }
    let mut steps = StepStarts { starts: BTreeMap::new(), were_moved: false };
    let mut free_from = LocalTime(0);
    for (&step, extent) in &extents {
        let start = extent.start.max(free_from);
        ensure!(extent.nanos() < LocalTime::LATEST - start, "the times of ndtimeline's step {step} are not seconds");
        steps.were_moved |= start != extent.start && !steps.starts.is_empty();
        steps.starts.insert(step, start);
        free_from = start + extent.nanos() + GAP_BETWEEN_STEPS;
    }
    for record in records {
        let shift = steps.starts[&record.step] - extents[&record.step].start;
        record.interval = Interval::new(record.interval.start + shift, record.interval.end + shift);
    }
    Ok(steps)
}

/// The ranks of a collective end it at about the same time. So a rank's clock is about as far off as its ends are from the
/// others'. This gives the distance from the middle of the ends that nine in ten of a rank's collectives keep.
pub fn clock_errors(entries: &[Entry<LocalTime>]) -> FxHashMap<Rank, Nanos> {
    let mut collectives: FxHashMap<(Series, Option<u64>), Vec<&Entry<LocalTime>>> = FxHashMap::default();
    for entry in entries.iter().filter(|entry| op::synchronises(entry.op)) {
        collectives.entry((entry.series, entry.seq)).or_default().push(entry);
    }
    let mut distances: FxHashMap<Rank, Vec<Nanos>> = FxHashMap::default();
    for members in collectives.values().filter(|members| members.len() > 1) {
        let mut ends = Vec::from_iter(members.iter().map(|member| end_of(member)));
        ends.sort_unstable();
        let middle = LocalTime(ends[(ends.len() - 1) / 2].0.midpoint(ends[ends.len() / 2].0));
        for member in members {
            distances.entry(member.rank).or_default().push((end_of(member) - middle).abs());
        }
    }
    distances.into_iter().map(|(rank, distances)| (rank, ninth_decile(distances) + ROUNDING)).collect()
}

fn end_of(entry: &Entry<LocalTime>) -> LocalTime {
    entry.gpu.unwrap_or_default().end
}

fn ninth_decile(mut values: Vec<Nanos>) -> Nanos {
    let place = values.len() * 9 / 10;
    *values.select_nth_unstable(place).1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn laid_out(spans: &[(u64, i64, i64)]) -> Vec<i64> {
        let mut records = Vec::new();
        for &(step, start, end) in spans {
            records.push(Record {
                step,
                interval: Interval::new(LocalTime(start), LocalTime(end)),
                ..Record::default()
            });
        }
        lay_out(&mut records).unwrap();
        records.iter().map(|record| record.interval.start.0).collect()
    }

    #[test]
    fn steps_that_restart_follow_each_other_in_order_of_their_numbers() {
        assert_eq!(laid_out(&[(9, 0, 100), (9, 50, 300), (4, 0, 5000)]), [6000, 6050, 0]);
    }

    #[test]
    fn steps_that_are_apart_keep_their_times() {
        assert_eq!(laid_out(&[(1, 7000, 8000), (2, 20_000, 30_000)]), [7000, 20_000]);
    }
}
