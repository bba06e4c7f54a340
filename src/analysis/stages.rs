//! A pipeline's stages, from the spans that the Megatron hooks record.

use super::diagnosis::SlowestStage;
use super::facts::Fact;
use super::figures::{median, micros, rounded, total};
use super::intervals::Cover;
use super::table::{RankList, table};
use crate::model::{Interval, Job, Nanos, Rank, RankData, UserSpan};
use std::collections::{BTreeMap, BTreeSet};

/// The names of the hooks' spans.
pub const FORWARD: &str = "forward-compute";
pub const BACKWARD: &str = "backward-compute";
pub const OPTIMIZER: &str = "optimizer";

table! {
    /// Each row is a pipeline stage. Its times are for the median step, averaged over the stage's ranks.
    #[table(key = "stages", title = "Pipeline stages, in the median step")]
    pub struct StageRow {
        /// The stage's number, from its ranks' `pp` tag.
        pub stage: u64,
        /// The stage's ranks.
        pub ranks: RankList,
        /// The number of typical steps that were used. With GPUs, only steps that were timed on their streams are used.
        pub steps: usize,
        /// The time in forward passes.
        pub forward_us: Option<f64>,
        /// The time in backward passes.
        pub backward_us: Option<f64>,
        /// The time in the optimizer.
        pub optimizer_us: Option<f64>,
        /// The time from the pipeline's first forward pass to its last backward pass, minus the time in this stage's
        /// own passes.
        pub bubble_us: Option<f64>,
        /// The bubble as a share of the time from the pipeline's first forward pass to its last backward pass.
        pub bubble_pct: Option<f64>,
        /// Whether this stage's passes take the longest.
        pub slowest: Option<bool>,
    }
}

/// A rank's time in one step.
struct Spent {
    forward: Nanos,
    backward: Nanos,
    optimizer: Nanos,
    /// From its first forward pass to the end of its last backward one.
    extent: Nanos,
}

impl Spent {
    /// With a GPU, a step counts only if all its spans were timed on their streams too, since the host runs ahead.
    fn new(mut spans: Vec<&UserSpan>, has_gpu: bool) -> Option<Spent> {
        let on_host_and_stream = spans.len();
        spans.retain(|span| span.on_stream == has_gpu);
        let is_on_streams_only = spans.len() == on_host_and_stream;
        if has_gpu && !is_on_streams_only && 2 * spans.len() != on_host_and_stream {
            return None;
        }
        let passes = spans.iter().filter(|span| span.name != OPTIMIZER);
        Some(Spent {
            forward: time_in(&spans, FORWARD),
            backward: time_in(&spans, BACKWARD),
            optimizer: time_in(&spans, OPTIMIZER),
            extent: passes.map(|span| span.interval).reduce(Interval::hull)?.nanos(),
        })
    }

    fn mean(ranks: &[Spent]) -> Spent {
        let mean_of = |part: fn(&Spent) -> Nanos| total(ranks.iter().map(part)) / ranks.len() as Nanos;
        Spent {
            forward: mean_of(|spent| spent.forward),
            backward: mean_of(|spent| spent.backward),
            optimizer: mean_of(|spent| spent.optimizer),
            extent: mean_of(|spent| spent.extent),
        }
    }

    fn in_passes(&self) -> Nanos {
        self.forward.saturating_add(self.backward)
    }
}

fn time_in(spans: &[&UserSpan], name: &str) -> Nanos {
    Cover::from_iter(spans.iter().filter(|span| span.name == name).map(|span| span.interval)).nanos()
}

fn spans_by_step<'a>(data: &'a RankData, steps: &BTreeSet<u64>) -> BTreeMap<u64, Vec<&'a UserSpan>> {
    let mut by_step: BTreeMap<u64, Vec<&UserSpan>> = BTreeMap::new();
    for span in data.user_spans.iter().filter(|span| [FORWARD, BACKWARD, OPTIMIZER].contains(&span.name)) {
        if let Some(step) = span.step.filter(|step| steps.contains(step)) {
            by_step.entry(step).or_default().push(span);
        }
    }
    by_step
}

struct Stage {
    number: u64,
    ranks: Vec<Rank>,
    /// The mean rank's time, by step.
    steps: BTreeMap<u64, Spent>,
}

impl Stage {
    fn new(job: &Job, number: u64, ranks: Vec<Rank>, steps: &BTreeSet<u64>) -> Stage {
        let mut by_step: BTreeMap<u64, Vec<Spent>> = BTreeMap::new();
        for data in ranks.iter().map(|rank| &job.ranks[rank]) {
            for (step, spans) in spans_by_step(data, steps) {
                if let Some(spent) = Spent::new(spans, data.info.has_gpu) {
                    by_step.entry(step).or_default().push(spent);
                }
            }
        }
        Stage { number, ranks, steps: by_step.into_iter().map(|(step, all)| (step, Spent::mean(&all))).collect() }
    }

    fn median(&self, part: fn(&Spent) -> Nanos) -> Option<Nanos> {
        median(self.steps.values().map(part))
    }

    /// None for a part that the stage doesn't have.
    fn median_micros(&self, part: fn(&Spent) -> Nanos) -> Option<f64> {
        self.median(part).filter(|&nanos| nanos > 0).map(micros)
    }

    fn busy(&self) -> Option<Nanos> {
        self.median(Spent::in_passes)
    }
}

pub struct Stages {
    stages: Vec<Stage>,
    /// The pipeline's time in each step. The first stage begins and ends its work, so no two clocks are compared.
    extents: BTreeMap<u64, Nanos>,
}

impl Stages {
    /// Only `steps` count.
    pub fn new(job: &Job, steps: &BTreeSet<u64>) -> Stages {
        let mut members: BTreeMap<u64, Vec<Rank>> = BTreeMap::new();
        for (&rank, data) in &job.ranks {
            if data.user_spans.iter().any(|span| span.name == FORWARD) {
                let number = data.info.tags.get("pp").and_then(serde_json::Value::as_u64).unwrap_or(0);
                members.entry(number).or_default().push(rank);
            }
        }
        let stages: Vec<_> = members.into_iter().map(|(number, ranks)| Stage::new(job, number, ranks, steps)).collect();
        let mut extents = BTreeMap::new();
        for (&step, spent) in stages.iter().flat_map(|stage| &stage.steps) {
            let longest = extents.entry(step).or_insert(spent.extent);
            *longest = spent.extent.max(*longest);
        }
        Stages { stages, extents }
    }

    fn is_pipeline(&self) -> bool {
        self.stages.len() > 1
    }

    fn bubble(&self, stage: &Stage) -> Option<Nanos> {
        let idle = stage.steps.iter().map(|(step, spent)| (self.extents[step] - spent.in_passes()).max(0));
        median(idle).filter(|_| self.is_pipeline())
    }

    fn bubble_percent(&self, stage: &Stage) -> Option<f64> {
        let bubble = self.bubble(stage)? as f64;
        Some(100.0 * bubble / (bubble + stage.busy()? as f64))
    }

    fn slowest(&self) -> Option<&Stage> {
        let timed = self.stages.iter().filter(|stage| !stage.steps.is_empty());
        timed.max_by_key(|stage| stage.busy()).filter(|_| self.is_pipeline())
    }

    fn against_others(&self, slowest: &Stage) -> Option<SlowestStage> {
        let others = self.stages.iter().filter(|stage| stage.number != slowest.number);
        let usual = median(others.filter_map(Stage::busy))?;
        Some(SlowestStage { number: slowest.number, busy: slowest.busy()?, usual })
    }

    pub fn rows(&self) -> Vec<StageRow> {
        let slowest = self.slowest();
        let mut rows = Vec::new();
        for stage in &self.stages {
            rows.push(StageRow {
                stage: stage.number,
                ranks: RankList::of(&stage.ranks),
                steps: stage.steps.len(),
                forward_us: stage.median_micros(|spent| spent.forward),
                backward_us: stage.median_micros(|spent| spent.backward),
                optimizer_us: stage.median_micros(|spent| spent.optimizer),
                bubble_us: self.bubble(stage).map(micros),
                bubble_pct: self.bubble_percent(stage).and_then(rounded),
                slowest: slowest.map(|slowest| slowest.number == stage.number),
            });
        }
        rows
    }

    pub fn fact(&self) -> Option<Fact> {
        if !self.stages.is_empty() && self.extents.is_empty() {
            return Some(Fact::StagesUntimed);
        }
        let slowest = self.against_others(self.slowest()?)?;
        let percents: Vec<f64> = self.stages.iter().filter_map(|stage| self.bubble_percent(stage)).collect();
        Some(Fact::Bubble { mean_percent: percents.iter().sum::<f64>() / percents.len() as f64, slowest })
    }
}
