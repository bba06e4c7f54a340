//! Aligns the clocks of a job whose operations are spread over partitions.

use crate::assemble::clocks::{self, ClockPair, Clocks, Observation, Observations, Placed};
use crate::model::{Job, LocalTime, Rank};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A part of what one partition says about the job's time.
#[derive(Serialize, Deserialize)]
pub enum Observed {
    Clocks {
        pair: ClockPair,
        observations: Vec<Observation>,
    },
    /// The job's times count from the earliest of these, once they are aligned.
    FirstStarts(BTreeMap<Rank, LocalTime>),
}

pub fn observe(job: &Job<LocalTime>) -> impl Iterator<Item = Observed> {
    let mut first_starts = BTreeMap::new();
    for entry in &job.entries {
        for interval in [entry.call, entry.gpu].into_iter().flatten() {
            keep_earliest(&mut first_starts, entry.rank, interval.start);
        }
    }
    let pairs = clocks::observe(job, &Clocks::of(job)).into_iter();
    pairs
        .map(|(pair, observations)| Observed::Clocks { pair, observations })
        .chain([Observed::FirstStarts(first_starts)])
}

fn keep_earliest(starts: &mut BTreeMap<Rank, LocalTime>, rank: Rank, start: LocalTime) {
    let earliest = starts.entry(rank).or_insert(start);
    *earliest = start.min(*earliest);
}

/// What it takes to put any part of a job on the whole job's clock.
#[derive(Serialize, Deserialize)]
pub struct Alignment {
    clocks: Vec<Placed>,
    first_starts: BTreeMap<Rank, LocalTime>,
}

impl Alignment {
    pub fn place(outline: &Job<LocalTime>, parts: impl Iterator<Item = Result<Observed>>) -> Result<Alignment> {
        let count = Clocks::of(outline).count;
        let mut all = Observations::new();
        let mut first_starts = BTreeMap::new();
        for part in parts {
            match part? {
                Observed::Clocks { pair, observations } => {
                    ensure!(pair.reference.max(pair.other) < count, "the observations are of another job");
                    all.entry(pair).or_default().extend(observations);
                }
                Observed::FirstStarts(starts) => {
                    for (rank, start) in starts {
                        keep_earliest(&mut first_starts, rank, start);
                    }
                }
            }
        }
        Ok(Alignment { clocks: clocks::place(&all, count), first_starts })
    }

    pub fn apply(&self, mut job: Job<LocalTime>) -> Result<Job> {
        let clocks = Clocks::of(&job);
        ensure!(clocks.count == self.clocks.len(), "the alignment is of another job");
        for (rank, data) in &mut job.ranks {
            let first_start = self.first_starts.get(rank).copied();
            data.info.first_span = data.info.first_span.into_iter().chain(first_start).min();
        }
        Ok(clocks::apply(job, &clocks, &self.clocks))
    }
}
