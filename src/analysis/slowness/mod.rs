//! Says what makes a job slow, and what fixing that would gain.
//!
//! Statistics over the steps find the suspects: ranks, stages and routes that take longer than their peers. The replay of
//! the job's graph then says which of them matter.

mod causes;
mod checkpoints;
pub mod critical_path;
mod durations;
mod episode;
mod excess;
mod exposure;
mod judge;
mod late;
mod lineup;
mod period;
pub mod problems;
mod routes;
mod shadows;
mod spread;
mod stage_work;
mod stragglers;
mod suspect;
pub mod unjudged;
pub mod waits;
pub mod what_if;

use super::operations::Measured;
use super::rules::Rules;
use crate::graph::{Change, Graph, Level, StepSource};
use crate::model::{Job, Rank};
use checkpoints::Chosen;
use critical_path::{CriticalPath, PathKind, PathRow};
use lineup::Lineup;
use problems::{Gain, Problem, Slow};
use rayon::prelude::*;
use std::collections::BTreeSet;
use unjudged::Unjudged;
use what_if::{Changes, Refusal, Trial, WhatIfRow};

/// The mean of the judged steps, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Replayed {
    pub measured: f64,
    pub replayed: f64,
    /// None if the replay's error is too large.
    pub ideal: Option<f64>,
    pub steps: usize,
    /// The standard deviation of the measured steps. None for a single step.
    pub deviation: Option<f64>,
    /// How many operations the first rank launches in a step.
    pub launches: f64,
    pub source: StepSource,
    /// The critical path's shares, in the order of `PathKind::ALL`.
    pub path_shares: [f64; 4],
}

#[derive(Default)]
pub struct Slowness {
    /// With the largest gain first.
    pub findings: Vec<Slow>,
    pub unjudged: Vec<Unjudged>,
    pub replayed: Option<Replayed>,
    pub what_if: Vec<WhatIfRow>,
    pub critical_path: Vec<PathRow>,
    /// The steps that were judged.
    pub steps: Vec<usize>,
    /// The work of its ideal ranks.
    ideal_level: Level,
    /// Those of its findings.
    fixes: Vec<Trial>,
}

/// A job's graph, and its replay without a change.
pub struct Model {
    pub graph: Graph,
    unchanged: Vec<f64>,
}

impl Model {
    pub fn new(job: &Job, operations: &[Measured]) -> Model {
        // Only an input that follows its processes from their start has the library's very first calls.
        let is_set_up =
            |each: &Measured| each.is_warmup || each.is_first && job.comm(each.series().comm).shows.lifetimes;
        let graph = Graph::new(job, &Vec::from_iter(operations.iter().map(is_set_up)));
        Model { unchanged: graph.replay(&graph.no_change()), graph }
    }

    /// The steps to judge by: those with times from the GPUs, or else those with calls alone. If a job has both, the
    /// second come second. Set-up counts only if there is nothing else.
    fn periods(&self) -> Vec<Vec<usize>> {
        let steps = &self.graph.steps;
        let after_set_up = (0..steps.len()).filter(|&step| !steps[step].is_set_up);
        let (timed, untimed): (Vec<usize>, Vec<usize>) = after_set_up.partition(|&step| steps[step].is_timed);
        let mut periods = Vec::from_iter([timed, untimed].into_iter().filter(|period| !period.is_empty()));
        if periods.is_empty() && !steps.is_empty() {
            periods.push((0..steps.len()).collect());
        }
        periods
    }

    /// Judges each period in turn, until one has a finding. Without any, the first counts.
    fn judge(&self, job: &Job, rules: &Rules) -> Option<(Chosen<'_>, Slowness)> {
        let mut first = None;
        for steps in self.periods() {
            let chosen = checkpoints::choose(job, &self.graph, &self.unchanged, steps, rules);
            let slowness = examine(job, &chosen, rules);
            if !slowness.findings.is_empty() {
                return Some((chosen, slowness));
            }
            first.get_or_insert((chosen, slowness));
        }
        first
    }

    pub fn slowness(&self, job: &Job, operations: &[Measured], rules: &Rules) -> Slowness {
        let by_durations =
            || durations::stragglers(job, operations, rules).into_iter().map(Slow::without_gain).collect();
        let Some((_, slowness)) = self.judge(job, rules) else {
            return Slowness {
                findings: by_durations(),
                unjudged: vec![unjudged::without_graph(job)],
                ..Slowness::default()
            };
        };
        // Durations need no common clock. In a pipeline, the rank that comes last to them may only have the first stage.
        let has_loose_clock = job.ranks.values().any(|data| data.clock_error.is_none());
        let is_withheld = slowness.replayed.is_some_and(|replayed| replayed.ideal.is_none());
        if has_loose_clock && is_withheld && self.graph.stages.len() == 1 {
            return Slowness { findings: by_durations(), ..slowness };
        }
        slowness
    }

    /// What a change gains in the steps that `slowness` has judged.
    pub fn gain(&self, slowness: &Slowness, change: &Change) -> Gain {
        period::Period::new(&self.graph, &self.unchanged, slowness.steps.clone()).gain(change)
    }

    /// Makes all the changes at once. Without any, it gives those that the report tries.
    pub fn what_if(&self, job: &Job, question: &Question, rules: &Rules) -> Result<Answer, Refusal> {
        let (chosen, slowness) = self.judge(job, rules).ok_or(Refusal::NoTimes)?;
        let replayed = slowness.replayed.ok_or(Refusal::NoTimes)?;
        let changes = Changes::new(job, &chosen.period, &chosen.excess);
        let fixes = question.fixes.iter().map(|fix| slowness.fix(fix, &changes));
        let trials: Vec<Trial> =
            fixes.chain(question.scales.iter().map(|scale| changes.scale(scale))).collect::<Result<_, _>>()?;
        if replayed.ideal.is_none() {
            return Err(Refusal::BadReplay(chosen.period.replay_error()));
        }
        let mut all = self.graph.no_change();
        for trial in &trials {
            all.add(&trial.change);
        }
        let name = Vec::from_iter(trials.iter().map(|trial| trial.name.as_str())).join(", ");
        let ranks = trials.iter().flat_map(|trial| &trial.ranks).copied().collect();
        let asked = (!trials.is_empty()).then(|| WhatIfRow::new(name, &ranks, chosen.period.gain(&all)));
        Ok(Answer { replayed, asked, tried: slowness.what_if, unjudged: slowness.unjudged })
    }
}

/// The arguments of `cclscope what-if`.
#[derive(Clone, Debug, Default)]
pub struct Question {
    pub fixes: Vec<String>,
    pub scales: Vec<String>,
}

pub struct Answer {
    pub replayed: Replayed,
    /// None if nothing was asked.
    pub asked: Option<WhatIfRow>,
    pub tried: Vec<WhatIfRow>,
    pub unjudged: Vec<Unjudged>,
}

fn examine(job: &Job, chosen: &Chosen, rules: &Rules) -> Slowness {
    let Chosen { period, excess, .. } = chosen;
    let path = CriticalPath::new(job, period);
    let mut replayed = Replayed {
        measured: period.measured(),
        replayed: period.replayed(),
        ideal: None,
        steps: period.steps.len(),
        deviation: period.deviation(),
        launches: period.launches(),
        source: period.graph.step_source,
        path_shares: PathKind::ALL.map(|kind| path.share(kind)),
    };
    let mut slowness =
        Slowness { unjudged: unjudged::find(job, chosen, rules), critical_path: path.rows(), ..Slowness::default() };
    slowness.steps = period.steps.clone();
    if period.replay_error() > rules.replay_error {
        return Slowness { replayed: Some(replayed), ..slowness };
    }

    let mut changes = Changes::new(job, period, excess);
    let Lineup { suspects, unexplained } = lineup::gather(job, &mut changes, &path, rules);
    for convicted in judge::judge(job, period, suspects, rules) {
        let ranks = convicted.slow.problem.ranks(job);
        slowness.what_if.push(WhatIfRow::new(convicted.name.clone(), &ranks, convicted.overall));
        slowness.fixes.push(Trial { name: convicted.name, ranks, change: convicted.fix });
        slowness.findings.push(convicted.slow);
    }

    if slowness.findings.is_empty() {
        slowness.unjudged.extend(unexplained);
    } else if !slowness.blamed(job).is_empty() {
        slowness.unjudged.retain(|each| !matches!(each, Unjudged::FewSteps { .. }));
    }

    let has_lost_time = slowness.findings.iter().any(|slow| slow.problem.is_lost_time());
    slowness.ideal_level = if has_lost_time { Level::Median } else { Level::Mean };
    let mut trials = changes.most_promising();
    trials.retain(|trial| slowness.what_if.iter().all(|row| row.change != trial.name));
    let (ideal, gains) = rayon::join(
        || period.gain(&changes.ideal(slowness.ideal_level).change),
        || trials.par_iter().map(|trial| period.gain(&trial.change)).collect::<Vec<Gain>>(),
    );
    slowness
        .what_if
        .extend(trials.into_iter().zip(gains).map(|(trial, gain)| WhatIfRow::new(trial.name, &trial.ranks, gain)));
    slowness.what_if.sort_by(|a, b| a.step_us.total_cmp(&b.step_us));
    replayed.ideal = Some(ideal.after * replayed.replayed / replayed.measured.max(1.0));
    Slowness { replayed: Some(replayed), ..slowness }
}

impl Slowness {
    /// The change that a user's `--fix` names. If a finding has that name, it is the finding's.
    fn fix(&self, text: &str, changes: &Changes) -> Result<Trial, Refusal> {
        let of_finding = |name: &str| self.fixes.iter().find(|trial| trial.name == name).cloned();
        if let Some(trial) = of_finding(text.trim()) {
            return Ok(trial);
        }
        changes.fix(text, self.ideal_level).map(|trial| of_finding(&trial.name).unwrap_or(trial))
    }

    /// The ranks that are late by their own doing.
    pub fn blamed(&self, job: &Job) -> BTreeSet<Rank> {
        let is_late = |problem: &&Problem| matches!(problem, Problem::Late(_) | Problem::Briefest { .. });
        self.findings.iter().map(|slow| &slow.problem).filter(is_late).flat_map(|problem| problem.ranks(job)).collect()
    }
}
