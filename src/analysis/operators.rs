//! The operators that launched the compute kernels, and how fast those ran.

use super::facts::Caveat;
use super::figures::{Sample, micros, percent, rounded};
use super::table::{Table, table};
use crate::model::work::{self, Family};
use crate::model::{Job, Launcher, Launches, Pass};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

table! {
    /// Each row is an operator that launched compute kernels. A kernel is attributed to the innermost operator around
    /// its launch.
    #[table(key = "launchers", title = "Kernels by the operator that launched them")]
    pub struct LauncherRow {
        /// The operator's name.
        pub operator: String,
        /// The number of calls.
        pub calls: usize,
        /// The total time of the operator's kernels.
        pub total_us: f64,
        /// The mean kernel time of one call.
        pub mean_us: Option<f64>,
        /// This operator's share of the kernel time of all operators.
        pub percent: Option<f64>,
    }
}

table! {
    /// Each row is an operator that launched compute kernels, with one combination of input shapes and types. This
    /// needs `record_shapes`.
    #[table(key = "launcher_inputs", title = "The same by the operator's inputs")]
    pub struct LauncherInputsRow {
        /// The operator's name.
        pub operator: String,
        /// The shapes of the operator's inputs.
        pub input_dims: String,
        /// The types of the operator's inputs.
        pub input_types: String,
        /// The number of calls with these inputs.
        pub calls: usize,
        /// The total time of these calls' kernels.
        pub total_us: f64,
        /// The shortest kernel time of one call.
        pub min_us: Option<f64>,
        /// The mean kernel time of one call.
        pub mean_us: Option<f64>,
        /// The median kernel time of one call.
        pub p50_us: Option<f64>,
        /// The longest kernel time of one call.
        pub max_us: Option<f64>,
        /// This row's share of the kernel time of all operators.
        pub percent: Option<f64>,
        /// The names of the kernels.
        pub kernels: String,
    }
}

table! {
    /// Each row is one combination of an operator, a pass and a shape. This needs `record_shapes`.
    #[table(key = "gemm", title = "Matrix products")]
    #[table(key = "attention", title = "Attention")]
    #[table(key = "elementwise", title = "Elementwise operators")]
    pub struct WorkRow {
        /// The operator's name.
        pub operator: String,
        /// `forward`, `backward`, `input gradient` or `weight gradient`.
        pub pass: &'static str,
        /// The dimensions that determine the amount of work.
        pub shape: String,
        /// The data type.
        pub dtype: Option<&'static str>,
        /// The number of calls.
        pub calls: usize,
        /// The total time of these calls' kernels.
        pub total_us: f64,
        /// The shortest kernel time of one call.
        pub min_us: Option<f64>,
        /// The mean kernel time of one call.
        pub mean_us: Option<f64>,
        /// The median kernel time of one call.
        pub p50_us: Option<f64>,
        /// The longest kernel time of one call.
        pub max_us: Option<f64>,
        /// [The FLOPs](report.md#flops) of one call.
        pub flops: u64,
        /// The bytes that one call reads and writes, counting each input and output once.
        pub bytes: Option<u64>,
        /// `flops` divided by `bytes`.
        pub flops_per_byte: Option<f64>,
        /// The compute throughput, in 10¹² FLOPs per second of kernel time.
        pub tflops: Option<f64>,
        /// The memory throughput, in 10¹² bytes per second of kernel time.
        pub tbps: Option<f64>,
        /// What had to be assumed because the trace doesn't record it.
        pub assumed: Option<&'static str>,
    }
}

/// The calls of the launchers that have the same key.
struct Calls<'a, K> {
    key: K,
    times: Sample,
    kernels: BTreeSet<&'a str>,
}

/// Leaves out the launchers without a key. The calls that took the most time come first.
fn calls_by<'a, K: Ord>(
    launchers: &'a BTreeMap<Launcher, Launches>,
    key_of: impl Fn(&'a Launcher) -> Option<K>,
) -> Vec<Calls<'a, K>> {
    let mut by_key: BTreeMap<K, Vec<&Launches>> = BTreeMap::new();
    for (launcher, launches) in launchers {
        if let Some(key) = key_of(launcher) {
            by_key.entry(key).or_default().push(launches);
        }
    }
    let mut calls = Vec::new();
    for (key, all) in by_key {
        let times = all.iter().flat_map(|launches| &launches.nanos).copied().collect();
        let kernels = all.iter().flat_map(|launches| &launches.kernels).map(|name| &**name).collect();
        calls.push(Calls { key, times, kernels });
    }
    calls.sort_by_cached_key(|calls| Reverse(calls.times.sum()));
    calls
}

/// The nanoseconds of all kernels that operators launched.
fn launched_time(job: &Job) -> f64 {
    job.operators.innermost.values().flat_map(|launches| &launches.nanos).map(|&nanos| nanos as f64).sum()
}

pub fn launcher_rows(job: &Job) -> Vec<LauncherRow> {
    let whole = launched_time(job);
    let mut rows = Vec::new();
    for Calls { key: name, times, .. } in calls_by(&job.operators.innermost, |launcher| Some(&launcher.name)) {
        rows.push(LauncherRow {
            operator: name.clone(),
            calls: times.count(),
            total_us: micros(times.sum()),
            mean_us: times.mean().map(micros),
            percent: percent(times.sum() as f64, whole),
        });
    }
    rows
}

pub fn launcher_inputs_rows(job: &Job) -> Vec<LauncherInputsRow> {
    let whole = launched_time(job);
    let by_inputs = calls_by(&job.operators.innermost, |launcher| {
        (!launcher.dims.is_empty()).then_some((&launcher.name, &launcher.dims, &launcher.types))
    });
    let mut rows = Vec::new();
    for Calls { key: (name, dims, types), times, kernels } in by_inputs {
        rows.push(LauncherInputsRow {
            operator: name.clone(),
            input_dims: format!("{dims:?}"),
            input_types: types.join(", "),
            calls: times.count(),
            total_us: micros(times.sum()),
            min_us: times.min().map(micros),
            mean_us: times.mean().map(micros),
            p50_us: times.median().map(micros),
            max_us: times.max().map(micros),
            percent: percent(times.sum() as f64, whole),
            kernels: Vec::from_iter(kernels).join("; "),
        });
    }
    rows
}

/// What the calls of one `WorkRow` have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct WorkKey<'a> {
    operator: &'a str,
    pass: Pass,
    shape: String,
    datatype: Option<&'static str>,
    flops: u64,
    bytes: Option<u64>,
    assumed: Option<&'static str>,
}

fn table_key(family: Family) -> &'static str {
    match family {
        Family::Product { .. } | Family::Linear => "gemm",
        Family::Attention { .. } | Family::FusedAttention => "attention",
        Family::Elementwise { .. } => "elementwise",
    }
}

/// None unless the launcher has known work, and belongs in the table with that key.
fn work_key<'a>(launcher: &'a Launcher, table: &str) -> Option<WorkKey<'a>> {
    if table_key(work::family(&launcher.name)?) != table {
        return None;
    }
    let work = launcher.work()?;
    Some(WorkKey {
        operator: &launcher.name,
        pass: launcher.pass,
        shape: work.shape,
        datatype: work.datatype,
        flops: work.flops as u64,
        bytes: work.bytes.map(|bytes| bytes as u64),
        assumed: work.assumed,
    })
}

/// `key` is one of those of `WorkRow`.
pub fn work_table(job: &Job, key: &str) -> Table {
    let calls = calls_by(&job.operators.with_known_work, |launcher| work_key(launcher, key));
    Table::with_key(key, calls.into_iter().map(|calls| work_row(calls.key, &calls.times)).collect())
}

fn work_row(work: WorkKey, times: &Sample) -> WorkRow {
    WorkRow {
        operator: work.operator.to_owned(),
        pass: match work.pass {
            Pass::Forward => "forward",
            Pass::Backward | Pass::OneGradient => "backward",
            Pass::InputGradient => "input gradient",
            Pass::WeightGradient => "weight gradient",
        },
        shape: work.shape,
        dtype: work.datatype,
        calls: times.count(),
        total_us: micros(times.sum()),
        min_us: times.min().map(micros),
        mean_us: times.mean().map(micros),
        p50_us: times.median().map(micros),
        max_us: times.max().map(micros),
        flops: work.flops,
        bytes: work.bytes,
        flops_per_byte: work.bytes.and_then(|bytes| rounded(work.flops as f64 / bytes as f64)),
        tflops: tera_per_second(work.flops, times),
        tbps: work.bytes.and_then(|bytes| tera_per_second(bytes, times)),
        assumed: work.assumed,
    }
}

fn tera_per_second(per_call: u64, times: &Sample) -> Option<f64> {
    rounded(per_call as f64 * times.count() as f64 / times.sum() as f64 / 1e3)
}

pub fn caveat(job: &Job) -> Option<Caveat> {
    let operators = &job.operators.with_known_work;
    if operators.is_empty() {
        None
    } else if operators.keys().all(|launcher| launcher.dims.is_empty()) {
        Some(Caveat::NoShapes)
    } else {
        operators.values().any(|launches| launches.kernels.is_empty()).then_some(Caveat::OperatorsTimedOnCpu)
    }
}
