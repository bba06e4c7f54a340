//! A training job's steps, and which of them stand for the job.

use super::facts::Fact;
use super::figures::{Sample, micros};
use super::intervals::Cover;
use super::table::table;
use crate::model::{Entry, Interval, Job, Nanos, Rank, Step};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// The Python package's span around starting or stopping PyTorch's profiler.
const PAUSE: &str = "cclscope: torch.profiler";

table! {
    /// Each row is a training step, summarised over all ranks.
    #[table(key = "steps", title = "Training steps")]
    pub struct StepRow {
        /// The step's number.
        pub step: u64,
        /// The number of ranks that recorded the step.
        pub ranks: usize,
        /// The step's shortest duration on any rank.
        pub min_us: Option<f64>,
        /// The step's mean duration over the ranks.
        pub mean_us: Option<f64>,
        /// The step's longest duration on any rank.
        pub max_us: Option<f64>,
        /// Whether the step is used for medians. The first step, the last step, and the steps around the start and the
        /// stop of `torch.profiler` are not, unless there are no others.
        pub typical: bool,
    }
}

/// The times in which PyTorch's profiler held a rank up, each until the end of the step after it.
pub fn pauses(job: &Job) -> Cover {
    let mut pauses = Vec::new();
    for data in job.ranks.values() {
        for pause in data.user_spans.iter().filter(|span| span.name == PAUSE) {
            let next_step = data.steps.iter().find(|step| step.interval.start >= pause.interval.end);
            let end = next_step.map_or(pause.interval.end, |step| step.interval.end);
            pauses.push(Interval::new(pause.interval.start, end));
        }
    }
    Cover::from_iter(pauses)
}

pub struct Steps {
    /// Each step's durations on its ranks.
    durations: BTreeMap<u64, Sample>,
    /// The steps that stand for the job.
    pub typical: BTreeSet<u64>,
}

impl Steps {
    pub fn new(job: &Job) -> Steps {
        let mut durations: BTreeMap<u64, Vec<Nanos>> = BTreeMap::new();
        for step in job.ranks.values().flat_map(|data| &data.steps) {
            durations.entry(step.number).or_default().push(step.interval.nanos());
        }
        Steps {
            typical: typical(job, durations.keys().copied().collect()),
            durations: durations.into_iter().map(|(step, all)| (step, Sample::from_iter(all))).collect(),
        }
    }

    pub fn rows(&self) -> Vec<StepRow> {
        let mut rows = Vec::new();
        for (&step, durations) in &self.durations {
            rows.push(StepRow {
                step,
                ranks: durations.count(),
                min_us: durations.min().map(micros),
                mean_us: durations.mean().map(micros),
                max_us: durations.max().map(micros),
                typical: self.typical.contains(&step),
            });
        }
        rows
    }

    pub fn fact(&self) -> Option<Fact> {
        let means = Sample::from_iter(self.typical.iter().filter_map(|step| self.durations[step].mean()));
        Some(Fact::StepTime { median: means.median()?, steps: means.count() })
    }
}

/// The first step sets things up, and the last may be cut short. Those and the steps around a pause count only where
/// there are no others.
fn typical(job: &Job, mut steps: BTreeSet<u64>) -> BTreeSet<u64> {
    let mut unusual = Vec::from_iter(steps.first().copied());
    for span in job.ranks.values().flat_map(|data| &data.user_spans) {
        if let (PAUSE, Some(step)) = (span.name, span.step) {
            unusual.extend([step, step.saturating_add(1)]);
        }
    }
    unusual.extend(steps.last());
    for step in unusual {
        if steps.len() > 1 {
            steps.remove(&step);
        }
    }
    steps
}

/// Tells which step an operation was called in.
pub struct StepFinder {
    /// The steps of each rank that has any, in order of time.
    by_rank: FxHashMap<Rank, Vec<Step>>,
    /// An input without the host's calls has marked its steps on the GPUs.
    has_calls: bool,
}

impl StepFinder {
    pub fn new(job: &Job) -> StepFinder {
        let mut by_rank = FxHashMap::default();
        for (&rank, data) in job.ranks.iter().filter(|(_, data)| !data.steps.is_empty()) {
            let mut steps = data.steps.clone();
            steps.sort_by_key(|step| step.on_host);
            by_rank.insert(rank, steps);
        }
        StepFinder { by_rank, has_calls: job.entries.iter().any(|entry| entry.call.is_some()) }
    }

    /// The step of more than half of those entries whose steps are known.
    pub fn step_of(&self, entries: &[Entry]) -> Option<u64> {
        let mut numbers: Vec<u64> = entries.iter().filter_map(|entry| self.step_of_call(entry)).collect();
        numbers.sort_unstable();
        let majority = numbers.chunk_by(|a, b| a == b).find(|same| 2 * same.len() > numbers.len())?;
        Some(majority[0])
    }

    fn step_of_call(&self, entry: &Entry) -> Option<u64> {
        let steps = self.by_rank.get(&entry.rank)?;
        let called = if self.has_calls { entry.call?.start } else { entry.start()? };
        let latest = steps[..steps.partition_point(|step| step.on_host.start <= called)].last()?;
        (called <= latest.on_host.end).then_some(latest.number)
    }
}
