//! From a job to tables, diagnoses and facts. Nothing here does I/O, and `export` has all the wording.
//!
//! Most analyses start from `operations::measure`. Each table's rows come from a function that can be called by itself.

pub mod blame;
pub mod collectives;
mod communicators;
pub mod diagnosis;
pub mod diff;
mod dimensions;
pub mod facts;
mod figures;
pub mod hangs;
mod intervals;
mod latencies;
pub mod links;
mod onset;
pub mod operations;
mod operators;
pub mod performance;
mod pipelines;
mod primitives;
pub mod ranks;
mod rules;
pub mod skews;
mod slow_comms;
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
use diagnosis::Diagnosis;
use dimensions::Dimensions;
use facts::{Caveat, Fact};
use skews::SkewMap;
use stages::Stages;
use std::collections::BTreeSet;
use steps::Steps;
use summary::Measurements;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// So many of the first operations of each kind and size count neither for performance nor for blame.
    pub warmup: usize,
    /// After how long a wait is a hang. By default that follows the job.
    pub hang_timeout: Option<Nanos>,
}

/// The keys of a report's tables, in order.
pub const TABLES: [&str; 20] = [
    "hangs",
    "mismatches",
    "stages",
    "dimensions",
    "performance",
    "stragglers",
    "ranks",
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
];

/// All that the analyses say about a job.
pub struct Report {
    /// What is wrong with it, the gravest kinds first.
    pub diagnoses: Vec<Diagnosis>,
    /// Where its time goes.
    pub facts: Vec<Fact>,
    pub caveats: Vec<Caveat>,
    /// In the order of `TABLES`.
    pub tables: Vec<Table>,
    pub skews: SkewMap,
    /// The ranks at the root of its hangs.
    pub stalled_ranks: BTreeSet<Rank>,
}

impl Report {
    pub fn new(job: &Job, options: Options) -> Report {
        let rules = &Rules::default();
        let operations = operations::measure(job, options.warmup, rules);
        let groups = performance::groups(job, &operations, rules);
        // These four read every entry, and take most of the time.
        let ((waits, gpu_times), (hangs, performance_rows)) = rayon::join(
            || (waits::follow(job, &operations, rules), ranks::gpu_times(job)),
            || (hangs::find(job, options.hang_timeout, rules), performance::rows(job, &groups)),
        );
        let blame = blame::judge(job, &operations, &waits, rules);
        let links = links::compare(job, &operations, &blame.stragglers, rules);
        let steps = Steps::new(job);
        let stages = Stages::new(job, &steps.typical);
        let dimensions = Dimensions::new(job);

        let mut diagnoses = Vec::from_iter(hangs.diagnoses.into_iter().map(Diagnosis::Hang));
        diagnoses.extend(stages.slow_stage(job, rules).map(Diagnosis::SlowStage));
        diagnoses.extend(blame.stragglers.into_iter().map(Diagnosis::Straggler));
        diagnoses.extend(links.slow.into_iter().map(Diagnosis::SlowLink));
        diagnoses.extend(slow_comms::find(job, &groups, rules).into_iter().map(Diagnosis::SlowComm));

        let has_findings = !diagnoses.is_empty();
        let mut facts =
            Measurements { job, groups: &groups, waits: &waits, gpu_times: &gpu_times, has_findings }.facts(rules);
        facts.extend([steps.fact(), stages.fact(), dimensions.fact()].into_iter().flatten());

        let tables = vec![
            Table::new(hangs.rows),
            Table::new(hangs.mismatch_rows),
            Table::new(stages.rows()),
            Table::new(dimensions.rows()),
            Table::new(performance_rows),
            Table::new(blame.rows),
            Table::new(ranks::rows(job, &gpu_times)),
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
        ];
        debug_assert!(tables.iter().map(Table::key).eq(TABLES));
        Report {
            diagnoses,
            facts,
            caveats: [ranks::caveat(job, &gpu_times), operators::caveat(job)].into_iter().flatten().collect(),
            tables,
            skews: skews::map(job, &operations),
            stalled_ranks: hangs.stalled,
        }
    }
}
