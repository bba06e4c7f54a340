//! A training job: its steps, its pipeline's stages, and the user's spans.

use super::Finding;
use super::table::{Sample, Table, median, micros, rounded, row, time, total};
use crate::model::activity::OwnSpan;
use crate::model::job::{Interval, Job, RankData, rank_list};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// The Python package's span around starting or stopping PyTorch's profiler.
const PAUSE: &str = "cclscope: torch.profiler";
const WORK: [&str; 3] = ["forward-compute", "backward-compute", "optimizer"];
/// A stage is a finding if it takes so many times as long as the usual other. CPU threads are far less steady.
const LEAST_RATIO: f64 = 1.3;
const LEAST_RATIO_ON_CPU: f64 = 3.0;

/// The times in which a rank was held up by that, each until the end of the step after it.
pub fn pauses(job: &Job) -> Vec<Interval> {
    let of_rank = |data: &RankData| {
        let until = |end: i64| data.steps.iter().find(|step| step.1.0 >= end).map_or(end, |step| step.1.1);
        data.spans
            .iter()
            .filter(|span| span.name == PAUSE)
            .map(|span| (span.interval.0, until(span.interval.1)))
            .collect::<Vec<_>>()
    };
    super::ranks::merged(job.ranks.values().flat_map(of_rank))
}

/// The steps that stand for the job. The first sets things up, and the last may be cut short. Those and the ones around a
/// pause count only where there are no others.
fn typical_steps(job: &Job) -> BTreeSet<u64> {
    let mut steps: BTreeSet<u64> = job.ranks.values().flat_map(|data| &data.steps).map(|step| step.0).collect();
    let paused = job.ranks.values().flat_map(|data| &data.spans).filter(|span| span.name == PAUSE);
    let around: Vec<u64> =
        paused.filter_map(|span| span.step).flat_map(|step| [step, step.saturating_add(1)]).collect();
    for step in steps.first().copied().into_iter().chain(around).chain(steps.last().copied()) {
        if steps.len() > 1 {
            steps.remove(&step);
        }
    }
    steps
}

/// A rank's nanoseconds in one step.
#[derive(Default)]
struct Spent {
    work: [i64; 3],
    /// From its first forward pass to the end of its last backward one.
    extent: i64,
    /// How far polling may have put its passes' time off.
    error: i64,
}

/// With a GPU, only the steps whose spans were all timed on it: the host runs ahead.
fn spent(data: &RankData, steps: &BTreeSet<u64>) -> BTreeMap<u64, Spent> {
    let mut by_step: BTreeMap<u64, Vec<&OwnSpan>> = BTreeMap::new();
    for span in data.spans.iter().filter(|span| WORK.contains(&span.name)) {
        span.step
            .filter(|step| steps.contains(step))
            .into_iter()
            .for_each(|step| by_step.entry(step).or_default().push(span));
    }
    let is_on_gpu = data.device.as_ref().is_some_and(|device| device.starts_with("GPU"));
    let of_step = |(step, mut spans): (u64, Vec<&OwnSpan>)| {
        let all = spans.len();
        spans.retain(|span| span.on_stream == is_on_gpu);
        let passes = spans.iter().filter(|span| span.name != WORK[2]).map(|span| span.interval);
        let (start, end) =
            passes.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).filter(|_| !is_on_gpu || 2 * spans.len() == all)?;
        let work = WORK
            .map(|name| super::ranks::union(spans.iter().filter(|span| span.name == name).map(|span| span.interval)));
        let error = total(spans.iter().filter(|span| span.name != WORK[2]).map(|span| span.error));
        Some((step, Spent { work, extent: end - start, error }))
    };
    by_step.into_iter().filter_map(of_step).collect()
}

pub struct Training {
    pub steps: Table,
    pub stages: Table,
    pub findings: Vec<Finding>,
    pub sentences: Vec<String>,
}

struct Stage {
    number: u64,
    ranks: Vec<u32>,
    /// By step, for the mean rank.
    steps: BTreeMap<u64, Spent>,
}

impl Stage {
    fn median(&self, part: impl Fn(u64, &Spent) -> i64) -> Option<i64> {
        median(self.steps.iter().map(|(&step, spent)| part(step, spent)))
    }

    fn busy(&self) -> Option<i64> {
        self.median(|_, spent| spent.work[0].saturating_add(spent.work[1]))
    }
}

fn stages(job: &Job, steps: &BTreeSet<u64>) -> Vec<Stage> {
    let mut members: BTreeMap<u64, Vec<u32>> = BTreeMap::new();
    for (&rank, data) in job.ranks.iter().filter(|(_, data)| data.spans.iter().any(|span| span.name == WORK[0])) {
        members.entry(data.tags.get("pp").and_then(serde_json::Value::as_u64).unwrap_or(0)).or_default().push(rank);
    }
    let stage = |(number, ranks): (u64, Vec<u32>)| {
        let mut all: BTreeMap<u64, Vec<Spent>> = BTreeMap::new();
        ranks
            .iter()
            .flat_map(|rank| spent(&job.ranks[rank], steps))
            .for_each(|(step, spent)| all.entry(step).or_default().push(spent));
        let mean = |own: Vec<Spent>| {
            let of = |part: &dyn Fn(&Spent) -> i64| total(own.iter().map(part)) / own.len() as i64;
            Spent {
                work: [0, 1, 2].map(|kind| of(&|spent| spent.work[kind])),
                extent: of(&|spent| spent.extent),
                error: of(&|spent| spent.error),
            }
        };
        Stage { number, ranks, steps: all.into_iter().map(|(step, own)| (step, mean(own))).collect() }
    };
    members.into_iter().map(stage).collect()
}

impl Training {
    pub fn new(job: &Job) -> Training {
        let steps = Table::new("steps", "Training steps", "step ranks min_us mean_us max_us typical");
        let columns = "stage ranks steps forward_us backward_us optimizer_us bubble_us bubble_pct slowest";
        let stages = Table::new("stages", "Pipeline stages, in the median step", columns);
        let (mut training, typical) =
            (Training { steps, stages, findings: Vec::new(), sentences: Vec::new() }, typical_steps(job));
        training.add_steps(job, &typical);
        training.add_stages(job, &self::stages(job, &typical));
        training
    }

    fn add_steps(&mut self, job: &Job, typical: &BTreeSet<u64>) {
        let (mut durations, mut usual): (BTreeMap<u64, Vec<i64>>, _) = (BTreeMap::new(), Vec::new());
        job.ranks
            .values()
            .flat_map(|data| &data.steps)
            .for_each(|&(step, (start, end))| durations.entry(step).or_default().push(end - start));
        for (step, times) in durations.into_iter().map(|(step, all)| (step, Sample::from_iter(all))) {
            row!(
                self.steps,
                step,
                times.count(),
                micros(times.percentile(0)),
                micros(times.mean()),
                micros(times.percentile(100)),
                typical.contains(&step)
            );
            usual.extend(times.mean().filter(|_| typical.contains(&step)));
        }
        let count = usual.len();
        self.sentences
            .extend(median(usual).map(|nanos| format!("A step takes {}, as the median of {count}.", time(nanos))));
    }

    fn add_stages(&mut self, job: &Job, stages: &[Stage]) {
        // The first stage begins and ends the pipeline's work, so no two clocks are compared.
        let pipeline =
            |step: u64| stages.iter().filter_map(|stage| Some(stage.steps.get(&step)?.extent)).max().unwrap_or(0);
        let bubble = |stage: &Stage| {
            stage
                .median(|step, spent| (pipeline(step) - spent.work[0] - spent.work[1]).max(0))
                .filter(|_| stages.len() > 1)
        };
        let share = |stage: &Stage| {
            bubble(stage).zip(stage.busy()).map(|(bubble, busy)| 100.0 * bubble as f64 / (bubble as f64 + busy as f64))
        };
        let slowest = stages
            .iter()
            .filter_map(|stage| Some((stage.busy()?, stage)))
            .max_by_key(|(busy, _)| *busy)
            .filter(|_| stages.len() > 1);
        for stage in stages {
            let [forward, backward, optimizer] =
                [0, 1, 2].map(|kind| micros(stage.median(|_, spent| spent.work[kind]).filter(|&nanos| nanos > 0)));
            let is_slowest = slowest.map(|(_, slowest)| slowest.number == stage.number);
            row!(
                self.stages,
                stage.number,
                stage.ranks,
                stage.steps.len(),
                forward,
                backward,
                optimizer,
                micros(bubble(stage)),
                rounded(share(stage)),
                is_slowest
            );
        }
        if !stages.is_empty() && stages.iter().all(|stage| stage.steps.is_empty()) {
            self.sentences.push(
                "No whole step has its spans timed, so the stages' times are unknown: see CCLSCOPE_POLL_US.".to_owned(),
            );
        }
        let others = |slowest: &Stage| {
            median(stages.iter().filter(|stage| stage.number != slowest.number).filter_map(Stage::busy))
        };
        let Some((busy, stage, usual)) = slowest.and_then(|(busy, stage)| Some((busy, stage, others(stage)?))) else {
            return;
        };
        let shares: Vec<f64> = stages.iter().filter_map(share).collect();
        let mean = shares.iter().sum::<f64>() / shares.len() as f64;
        let evidence = format!(
            "its forward and backward passes take {} a step, against {} on the others",
            time(busy),
            time(usual)
        );
        self.sentences.push(format!(
            "The pipeline's bubble is {mean:.0}% on the mean stage. Stage {} is the slowest: {evidence}.",
            stage.number
        ));
        let first = stage.ranks[0];
        let error = stages.iter().filter_map(|stage| stage.median(|_, spent| spent.error)).max().unwrap_or(0);
        if busy as f64 >= usual as f64 * if job.ranks[&first].on_cpu { LEAST_RATIO_ON_CPU } else { LEAST_RATIO }
            && (busy - usual) / 2 >= error
            && stage.steps.len() >= 2
        {
            let ranks = rank_list(stage.ranks.iter().copied());
            let text = format!(
                "Pipeline stage {} holds the others up: {evidence}. It is rank {ranks}, starting with {}.",
                stage.number,
                job.describe(first)
            );
            self.findings.push(Finding { kind: "slow_stage", ranks: stage.ranks.clone(), text });
        }
    }
}

pub fn spans(job: &Job) -> Table {
    let mut times: FxHashMap<(&str, &str), Vec<i64>> = FxHashMap::default();
    let mut errors: FxHashMap<&str, i64> = FxHashMap::default();
    for span in job.ranks.values().flat_map(|data| &data.spans) {
        if span.error > 0 {
            let sum = errors.entry(span.name).or_default();
            *sum = sum.saturating_add(span.error);
        }
        times
            .entry((span.name, if span.on_stream { "stream" } else { "host" }))
            .or_default()
            .push(span.interval.1 - span.interval.0);
    }
    times.extend(job.kernel_spans.iter().map(|(name, nanos)| ((name.as_str(), "kernel"), nanos.clone())));
    let mut called: FxHashMap<&str, (u64, u64)> = FxHashMap::default();
    for entry in &job.entries {
        for name in entry.within.into_iter().flat_map(|within| within.split('/')) {
            let (count, bytes) = called.entry(name).or_default();
            (*count, *bytes) = (*count + 1, bytes.saturating_add(entry.bytes.unwrap_or(0)));
        }
    }
    let mut rows: Vec<_> = times.into_iter().map(|(key, nanos)| (key, Sample::from_iter(nanos))).collect();
    rows.sort_by_cached_key(|(key, times)| (std::cmp::Reverse(times.sum()), *key));
    let mut table = Table::new(
        "spans",
        "Spans of the framework's and your own",
        "name timed_on count total_us mean_us p50_us p99_us max_us operations bytes error_us",
    );
    for ((name, place), times) in rows {
        let ([p50, p99, max], inside) = (
            [50, 99, 100].map(|percent| micros(times.percentile(percent))),
            called.get(name.replace('/', "|").as_str()).filter(|_| place != "kernel"),
        );
        row!(
            table,
            name,
            place,
            times.count(),
            micros(times.sum()),
            micros(times.mean()),
            p50,
            p99,
            max,
            inside.map(|inside| inside.0),
            inside.map(|inside| inside.1),
            micros(errors.get(name).filter(|_| place == "stream").map(|sum| sum / times.count() as i64))
        );
    }
    table
}
