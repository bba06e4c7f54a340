//! From a job to tables and findings.

mod blame;
pub mod diff;
mod dimensions;
mod hangs;
mod links;
mod onset;
mod operations;
mod operators;
mod performance;
mod pipelines;
mod ranks;
mod summary;
pub mod table;
mod training;
mod waits;

use crate::model::job::Job;
use crate::model::matching::Instance;
use serde::Serialize;
use table::Table;
use training::Training;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// So many of the first operations of each kind and size count neither for performance nor for blame.
    pub warmup: usize,
    /// Nanoseconds after which a wait is a hang. By default that follows the job.
    pub hang_timeout: Option<i64>,
}

/// Something that is wrong with the job, with its evidence.
#[derive(Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub ranks: Vec<u32>,
    pub text: String,
}

/// How late each rank came, over time.
pub struct SkewMap {
    /// The first and the last rank of each row.
    pub rows: Vec<(u32, u32)>,
    /// For each row and column, the most nanoseconds by which a rank followed the first.
    pub cells: Vec<Vec<Option<i64>>>,
    pub collectives: usize,
}

pub struct Report {
    pub findings: Vec<Finding>,
    /// Where the time goes, in sentences.
    pub summary: Vec<String>,
    pub tables: Vec<Table>,
    pub skews: SkewMap,
    pub stalled_ranks: Vec<u32>,
    pub lost_events: u64,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

pub const TABLES: [&str; 19] = [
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
];

impl Report {
    pub fn new(job: &Job, instances: &[Instance], options: Options) -> Report {
        let operations = operations::measure(job, instances, options.warmup, &training::pauses(job));
        let groups = performance::groups(job, &operations);
        let ((waits, shares), (hangs, performance)) = rayon::join(
            || (waits::follow(job, &operations), ranks::shares(job)),
            || (hangs::find(job, instances, options.hang_timeout), performance::table(job, &groups)),
        );
        let (stragglers, blamed) = blame::judge(job, &operations, &waits);
        let (links, slow) = links::compare(job, &operations, &blamed);
        let (training, (dimensions, exposed)) = (Training::new(job), dimensions::table(job));
        let ([launchers, launcher_inputs], [gemm, attention, elementwise]) =
            (operators::launchers(job), operators::sheets(job));
        let findings: Vec<_> = [hangs.findings, training.findings, blamed, slow, performance::slow_comms(job, &groups)]
            .into_iter()
            .flatten()
            .collect();
        let tables = vec![
            hangs.table,
            hangs.mismatches,
            training.stages,
            dimensions,
            performance,
            stragglers,
            ranks::table(job, &shares),
            performance::primitives(job),
            links,
            training.steps,
            training::spans(job),
            ranks::gpu_timeline(&shares),
            launchers,
            launcher_inputs,
            gemm,
            attention,
            elementwise,
            operations::collectives(job, &operations),
            operations::transfers(job, &operations),
        ];
        debug_assert!(tables.iter().map(|table| table.key).eq(TABLES));
        Report {
            summary: summary::sentences(job, &groups, &waits, &shares, findings.is_empty())
                .into_iter()
                .chain(training.sentences)
                .chain(exposed)
                .collect(),
            findings,
            tables,
            skews: operations::skews(job, &operations),
            stalled_ranks: hangs.stalled,
            lost_events: job.lost_events,
            warnings: job.warnings.clone(),
            notes: job.notes.iter().cloned().chain(ranks::note(job, &shares)).chain(operators::note(job)).collect(),
        }
    }

    pub fn table(&self, key: &str) -> &Table {
        self.tables.iter().find(|table| table.key == key).expect("a report has all its tables")
    }
}
