//! Says whether the bandwidth is right for the hardware, and why not.
//!
//! `slowness` compares ranks and routes with their peers, and so misses what slows all of them alike. Here the
//! transfers are compared with a baseline or with a model of the hardware, and the set-up is searched for the cause.

pub mod baseline;
pub mod differences;
pub mod expected;
mod gains;
mod hardware;
pub mod health;
pub mod pairs;
mod shape;
pub mod shortfalls;
pub mod small_messages;
pub mod transports;
pub mod tuning;

use super::performance::Group;
use super::rules::Rules;
use super::slowness::problems::{Gain, Problem, Route};
use super::slowness::{Model, Slowness};
use crate::model::{CommIndex, Job};
use expected::Expectations;
use gains::Gains;
use std::collections::BTreeSet;

#[derive(Clone, Debug, PartialEq)]
pub enum Diagnosis {
    Slow(shortfalls::SlowComms),
    SmallMessages(small_messages::SmallMessages),
    SlowRuns(pairs::SlowRuns),
    SetupDiffers(differences::OddRanks),
    Throttled(health::Throttled),
}

impl Diagnosis {
    /// None if the replay can't tell.
    pub fn gain(&self) -> Option<Gain> {
        match self {
            Diagnosis::Slow(slow) => slow.gain,
            Diagnosis::SmallMessages(small) => Some(small.gain),
            Diagnosis::Throttled(throttled) => throttled.gain,
            Diagnosis::SlowRuns(_) | Diagnosis::SetupDiffers(_) => None,
        }
    }
}

pub struct Examination<'a> {
    pub job: &'a Job,
    pub groups: &'a [Group<'a>],
    pub expectations: &'a Expectations,
    pub model: &'a Model,
    pub slowness: &'a Slowness,
    pub rules: &'a Rules,
}

impl Examination<'_> {
    pub fn diagnoses(&self) -> Vec<Diagnosis> {
        let Examination { job, groups, expectations, model, slowness, rules } = *self;
        let gains = Gains { job, model, slowness };
        let slow_runs = pairs::find(job, groups, expectations, rules);
        let mut explained = BTreeSet::from_iter(slow_runs.iter().flat_map(|slow| &slow.runs).map(|run| run.comm));
        explained.extend(slower_than_peers(slowness));

        let mut found = Vec::from_iter(
            health::find(job, &model.graph, &slowness.findings, rules).into_iter().map(Diagnosis::Throttled),
        );
        found
            .extend(shortfalls::find(&gains, groups, expectations, &explained, rules).into_iter().map(Diagnosis::Slow));
        found.extend(small_messages::find(&gains, groups, expectations, rules).map(Diagnosis::SmallMessages));
        found.extend(slow_runs.into_iter().map(Diagnosis::SlowRuns));
        found.extend(differences::find(job).into_iter().map(Diagnosis::SetupDiffers));
        found
    }
}

fn slower_than_peers(slowness: &Slowness) -> impl Iterator<Item = CommIndex> {
    slowness.findings.iter().filter_map(|slow| match &slow.problem {
        Problem::SlowRoute(slow) => match slow.route {
            Route::Comm(comm) => Some(comm),
            Route::Link(..) => None,
        },
        _ => None,
    })
}
