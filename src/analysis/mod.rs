//! From a job to tables, diagnoses and facts. Nothing here does I/O, and `export` has all the wording.
//!
//! Most analyses start from `operations::measure`. Each table's rows come from a function that can be called by itself.

mod all_to_alls;
pub mod bandwidth;
pub mod collectives;
mod communicators;
pub mod comparison;
pub mod diagnosis;
pub mod diff;
mod dimensions;
pub mod facts;
mod figures;
pub mod hangs;
mod hardware;
mod intervals;
mod latencies;
pub mod links;
pub mod operations;
mod operators;
pub mod performance;
pub mod plots;
mod primitives;
pub mod ranks;
mod rules;
pub mod slowness;
mod spans;
pub mod stages;
mod steps;
mod summary;
#[cfg(test)]
mod synthetic;
pub mod table;
pub mod waits;

pub use rules::Rules;
pub use table::Table;

use crate::model::{Job, Nanos, Rank};
use all_to_alls::AllToAlls;
use bandwidth::Examination;
use bandwidth::baseline::Baseline;
use bandwidth::expected::Expectations;
use dimensions::Dimensions;
use facts::{Caveat, Fact};
use hangs::HangDiagnosis;
use plots::Plots;
use slowness::problems::{Gain, Problem, Slow};
use slowness::unjudged::Unjudged;
use slowness::{Model, Replayed};
use stages::Stages;
use std::collections::BTreeSet;
use steps::Steps;
use summary::Measurements;
use waits::{Coverage, Culprit, OpenedCollective, Waits};

#[derive(Clone, Default)]
pub struct Options {
    /// So many of the first operations of each kind and size count neither for performance nor for blame.
    pub warmup: usize,
    /// After how long a wait is a hang. By default that follows the job.
    pub hang_timeout: Option<Nanos>,
    pub baseline: Baseline,
}

/// The keys of a report's tables, in order.
pub const TABLES: [&str; 29] = [
    "hangs",
    "mismatches",
    "last_calls",
    "what_if",
    "critical_path",
    "stages",
    "dimensions",
    "performance",
    "stragglers",
    "ranks",
    "wait_origins",
    "waits",
    "collective_paths",
    "primitives",
    "links",
    "steps",
    "spans",
    "gpu_timeline",
    "launchers",
    "launcher_inputs",
    "gemm",
    "attention",
    "elementwise",
    "collectives",
    "transfers",
    "communicators",
    "connections",
    "setup",
    "health",
];

/// What can be wrong with a job, with the evidence. `export::wording` puts each into sentences.
#[derive(Debug, PartialEq)]
pub enum Diagnosis {
    Hang(HangDiagnosis),
    Slow(Slow),
    InKernels(Culprit),
    Bandwidth(bandwidth::Diagnosis),
}

impl Diagnosis {
    /// Hangs come first, then the largest gains, and then what has no gain.
    fn urgency(&self) -> f64 {
        let gain = match self {
            Diagnosis::Hang(_) => return f64::INFINITY,
            Diagnosis::Slow(slow) => slow.gain,
            Diagnosis::InKernels(_) => None,
            Diagnosis::Bandwidth(found) => found.gain(),
        };
        gain.map_or(f64::NEG_INFINITY, Gain::share)
    }
}

/// All that the analyses say about a job.
pub struct Report {
    /// What is wrong with it, the gravest kinds first.
    pub diagnoses: Vec<Diagnosis>,
    /// The checks for slowness that couldn't run.
    pub unjudged: Vec<Unjudged>,
    /// None for a job without times.
    pub replayed: Option<Replayed>,
    /// Where its time goes.
    pub facts: Vec<Fact>,
    pub caveats: Vec<Caveat>,
    /// In the order of `TABLES`.
    pub tables: Vec<Table>,
    pub plots: Plots,
    /// The longest collectives that were recorded in detail.
    pub opened: Vec<OpenedCollective>,
    pub wait_coverage: Coverage,
    /// The ranks at the root of its hangs.
    pub stalled_ranks: BTreeSet<Rank>,
    /// Where the check for hangs could not run or decide.
    pub unchecked_hangs: Vec<hangs::BlindSpot>,
}

impl Report {
    pub fn new(job: &Job, options: Options) -> Report {
        let rules = &Rules::default();
        let operations = operations::measure(job, options.warmup, rules);
        // These read every entry, and take most of the time.
        let (model, (hangs, gpu_times)) = rayon::join(
            || Model::new(job, &operations),
            || (hangs::find(job, options.hang_timeout, rules), ranks::gpu_times(job)),
        );
        let all_to_alls = AllToAlls::find(job, &model.graph);
        let exchanges = all_to_alls.measure(job, options.warmup, rules);
        let groups = performance::groups(job, all_to_alls.others(&operations).chain(&exchanges), rules);
        let expectations = Expectations::new(job, &groups, &options.baseline, rules);
        let (slowness, mut performance_rows) =
            rayon::join(|| model.slowness(job, &operations, rules), || performance::rows(job, &all_to_alls, &groups));
        for (row, of_group) in performance_rows.iter_mut().zip(&expectations.groups) {
            row.expected_busbw_gbps = of_group.best.and_then(|expected| figures::rounded(expected.bus_gbps));
            row.expected_from = of_group.best.map(|expected| expected.source.name());
        }
        let of_bandwidth = Examination {
            job,
            groups: &groups,
            expectations: &expectations,
            model: &model,
            slowness: &slowness,
            rules,
        }
        .diagnoses();
        let straggler_rows = slowness::waits::rows(job, &model.graph, &operations, &slowness.blamed(job));
        let waits = Waits::new(job, rules);
        let links = links::compare(job, &operations, &slowness, &waits, rules);
        let steps = Steps::new(job);
        let stages = Stages::new(job, &steps.typical);
        let dimensions = Dimensions::new(job);

        let plots = Plots::new(plots::Subject {
            job,
            graph: &model.graph,
            operations: &operations,
            slowness: &slowness,
            opened: &waits.opened,
            has_hang: !hangs.diagnoses.is_empty(),
            stalled: &hangs.stalled,
        });

        let mut diagnoses = Vec::from_iter(hangs.diagnoses.into_iter().map(Diagnosis::Hang));
        let slow_channels = links.slow.into_iter().map(|link| Slow::without_gain(Problem::SlowChannels(link)));
        let with_chain = |slow: Slow| Diagnosis::Slow(Slow { chain: waits.chain_for(job, &slow), ..slow });
        diagnoses.extend(slowness.findings.into_iter().chain(slow_channels).map(with_chain));
        diagnoses.extend(waits.findings().cloned().map(Diagnosis::InKernels));
        diagnoses.extend(of_bandwidth.into_iter().map(Diagnosis::Bandwidth));
        diagnoses.sort_by(|a, b| b.urgency().total_cmp(&a.urgency()));

        let mut facts = Vec::new();
        if diagnoses.is_empty() && !job.entries.is_empty() {
            facts.push(Fact::NoFinding { is_all_clear: slowness.unjudged.is_empty() && hangs.unchecked.is_empty() });
        }
        facts.extend(
            slowness
                .replayed
                .map(|replayed| replayed.path_shares)
                .filter(|&shares| shares != [0.0; 4])
                .map(Fact::CriticalPath),
        );
        facts.extend(Measurements { job, groups: &groups, graph: &model.graph, gpu_times: &gpu_times }.facts(rules));
        facts.extend(expectations.costliest(&groups).map(Fact::Bandwidth));
        facts.extend([steps.fact(), stages.fact(), dimensions.fact()].into_iter().flatten());
        // The graph is as large as the job, and the tables need its memory.
        drop(model);

        let tables = vec![
            Table::new(hangs.rows),
            Table::new(hangs.mismatch_rows),
            Table::new(hangs.last_call_rows),
            Table::new(slowness.what_if),
            Table::new(slowness.critical_path),
            Table::new(stages.rows()),
            Table::new(dimensions.rows()),
            Table::new(performance_rows),
            Table::new(straggler_rows),
            Table::new(ranks::rows(job, &gpu_times)),
            Table::new(waits.origins),
            Table::new(waits.matrix),
            Table::new(waits.paths),
            Table::new(primitives::rows(job)),
            Table::new(links.rows),
            Table::new(steps.rows()),
            Table::new(spans::rows(job)),
            Table::new(ranks::timeline_rows(&gpu_times)),
            Table::new(operators::launcher_rows(job)),
            Table::new(operators::launcher_inputs_rows(job)),
            operators::work_table(job, "gemm"),
            operators::work_table(job, "attention"),
            operators::work_table(job, "elementwise"),
            Table::new(collectives::rows(job, &operations, job.origin())),
            Table::new(collectives::transfer_rows(job, &operations)),
            Table::new(communicators::rows(job)),
            Table::new(hardware::connection_rows(job)),
            Table::new(hardware::setup_rows(job)),
            Table::new(hardware::health_rows(job)),
        ];
        debug_assert!(tables.iter().map(Table::key).eq(TABLES));
        Report {
            diagnoses,
            unjudged: slowness.unjudged,
            replayed: slowness.replayed,
            facts,
            caveats: [
                ranks::caveat(job, &gpu_times),
                operators::caveat(job),
                expectations.unjudged(&groups).map(Caveat::Bandwidth),
            ]
            .into_iter()
            .flatten()
            .collect(),
            tables,
            plots,
            opened: waits.opened,
            wait_coverage: waits.coverage,
            stalled_ranks: hangs.stalled,
            unchecked_hangs: hangs.unchecked,
        }
    }
}
