//! What each rank's GPU spent its time on.

use super::facts::Caveat;
use super::figures::{micros, percent};
use super::intervals::Cover;
use super::table::table;
use crate::model::{Activity, Interval, Job, Nanos, Rank, RankData};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

table! {
    /// Each row is a rank.
    #[table(key = "ranks", title = "Each rank's time")]
    pub struct RankRow {
        /// The rank.
        pub rank: Rank,
        /// The rank's host.
        pub host: Option<String>,
        /// The rank's GPU.
        pub device: Option<String>,
        /// The rank's tags, such as `tp 1 pp 0`.
        pub position: Option<String>,
        /// The time from the first to the last event on the rank's GPU, or the time during which its kernels were
        /// traced.
        pub span_us: Option<f64>,
        /// The time during which a compute kernel ran.
        pub compute_us: Option<f64>,
        /// The time during which communication ran.
        pub comm_us: Option<f64>,
        /// The time during which communication ran and no compute kernel did.
        pub exposed_comm_us: Option<f64>,
        /// The time during which no kernel and no copy ran.
        pub idle_us: Option<f64>,
        /// The share of the communication time that overlapped with a compute kernel.
        pub overlap_pct: Option<f64>,
        /// The time spent waiting for peers inside the kernels, summed over their groups of threads.
        pub peer_wait_us: Option<f64>,
        /// The time spent copying data inside the kernels, summed over their groups of threads.
        pub copy_us: Option<f64>,
        /// [How far this rank's clock may be off](timeline.md#time) from the other ranks' clocks.
        pub clock_error_us: Option<f64>,
    }
}

table! {
    /// Each row is one category of GPU time, averaged over the GPUs. The categories are the same as in TraceLens.
    #[table(key = "gpu_timeline", title = "The mean GPU's time")]
    pub struct GpuTimelineRow {
        /// `computation`, `exposed_comm`, `exposed_memcpy`, `busy`, `idle`, `total`, `total_comm` or `total_memcpy`.
        pub r#type: &'static str,
        /// The time in this category, averaged over the ranks that have compute kernels.
        pub time_us: f64,
        /// The time as a share of the row `total`.
        pub percent: Option<f64>,
    }
}

#[derive(Clone, Copy)]
pub struct GpuTime {
    pub span: Nanos,
    pub communication: Nanos,
    /// Only an input with compute kernels tells this.
    pub breakdown: Option<Breakdown>,
}

#[derive(Clone, Copy)]
pub struct Breakdown {
    pub compute: Nanos,
    /// Communication with no compute beside it.
    pub exposed: Nanos,
    pub idle: Nanos,
    /// The time of copies and memsets, and how much of it no kernel covers.
    pub memory: Nanos,
    pub exposed_memory: Nanos,
}

/// It has only the ranks that have any GPU times.
pub type GpuTimes = BTreeMap<Rank, GpuTime>;

pub fn gpu_times(job: &Job) -> GpuTimes {
    let mut operations: FxHashMap<Rank, Vec<Interval>> = FxHashMap::default();
    for entry in &job.entries {
        if let Some(gpu) = entry.gpu {
            operations.entry(entry.rank).or_default().push(gpu);
        }
    }
    let mut times = GpuTimes::new();
    for (&rank, data) in &job.ranks {
        if let Some(time) = gpu_time(data, operations.remove(&rank).unwrap_or_default()) {
            times.insert(rank, time);
        }
    }
    times
}

/// A rank's intervals, by what it did in them.
#[derive(Default)]
struct Busy {
    compute: Vec<Interval>,
    communication: Vec<Interval>,
    memory: Vec<Interval>,
}

impl Busy {
    fn new(data: &RankData, operations: Vec<Interval>, traced: &Cover) -> Busy {
        let mut busy = Busy::default();
        for task in &data.tasks {
            match task.activity {
                Activity::Compute => busy.compute.push(task.interval),
                Activity::Operation | Activity::Communication => busy.communication.push(task.interval),
                Activity::Memory => busy.memory.push(task.interval),
            }
        }
        if data.tasks.is_empty() {
            busy.communication = operations;
        } else if data.info.is_emulated {
            // The operations of a library without kernels are in no trace of kernels.
            busy.communication.extend(operations.into_iter().flat_map(|operation| traced.clip(operation)));
        }
        busy
    }
}

/// How long any of the intervals lasts.
fn covered(lists: &[&[Interval]]) -> Nanos {
    Cover::from_iter(lists.concat()).nanos()
}

fn gpu_time(data: &RankData, operations: Vec<Interval>) -> Option<GpuTime> {
    let traced = Cover::from_iter(data.info.traced.iter().copied());
    let Busy { compute, communication, memory } = Busy::new(data, operations, &traced);
    let whole = compute.iter().chain(&communication).chain(&memory).copied().reduce(Interval::hull)?;
    let span = if traced.is_empty() { whole.nanos() } else { traced.nanos() };
    let mut time = GpuTime { span, communication: covered(&[&communication]), breakdown: None };
    if !compute.is_empty() {
        let computing = covered(&[&compute]);
        let in_kernels = covered(&[&compute, &communication]);
        let busy = covered(&[&compute, &communication, &memory]);
        time.breakdown = Some(Breakdown {
            compute: computing,
            exposed: in_kernels - computing,
            idle: span - busy,
            memory: covered(&[&memory]),
            exposed_memory: busy - in_kernels,
        });
    }
    Some(time)
}

pub fn rows(job: &Job, times: &GpuTimes) -> Vec<RankRow> {
    job.ranks.iter().map(|(&rank, data)| row(rank, data, times.get(&rank))).collect()
}

fn row(rank: Rank, data: &RankData, time: Option<&GpuTime>) -> RankRow {
    let breakdown = time.and_then(|time| time.breakdown);
    RankRow {
        rank,
        host: data.info.host.clone(),
        device: data.info.device.clone(),
        position: data.info.position(),
        span_us: time.map(|time| micros(time.span)),
        compute_us: breakdown.map(|parts| micros(parts.compute)),
        comm_us: time.map(|time| micros(time.communication)),
        exposed_comm_us: breakdown.map(|parts| micros(parts.exposed)),
        idle_us: breakdown.map(|parts| micros(parts.idle)),
        overlap_pct: time.and_then(overlap_percent),
        peer_wait_us: data.phases.map(|phases| micros(phases.wait)),
        copy_us: data.phases.map(|phases| micros(phases.copy)),
        clock_error_us: data.clock_error.map(micros),
    }
}

fn overlap_percent(time: &GpuTime) -> Option<f64> {
    percent((time.communication - time.breakdown?.exposed) as f64, time.communication as f64)
}

pub fn timeline_rows(times: &GpuTimes) -> Vec<GpuTimelineRow> {
    type Reader = fn(&GpuTime, Breakdown) -> Nanos;
    const KINDS: [(&str, Reader); 8] = [
        ("computation", |_, parts| parts.compute),
        ("exposed_comm", |_, parts| parts.exposed),
        ("exposed_memcpy", |_, parts| parts.exposed_memory),
        ("busy", |time, parts| time.span - parts.idle),
        ("idle", |_, parts| parts.idle),
        ("total", |time, _| time.span),
        ("total_comm", |time, _| time.communication),
        ("total_memcpy", |_, parts| parts.memory),
    ];
    let known: Vec<_> = times.values().filter_map(|time| Some((time, time.breakdown?))).collect();
    if known.is_empty() {
        return Vec::new();
    }
    let spans: f64 = known.iter().map(|(time, _)| time.span as f64).sum();
    let mut rows = Vec::new();
    for (name, read) in KINDS {
        let sum: f64 = known.iter().map(|&(time, parts)| read(time, parts) as f64).sum();
        let mean = (sum / known.len() as f64).round() as Nanos;
        rows.push(GpuTimelineRow { r#type: name, time_us: micros(mean), percent: percent(sum, spans) });
    }
    rows
}

pub fn caveat(job: &Job, times: &GpuTimes) -> Option<Caveat> {
    let mut lacking = Vec::from_iter(job.ranks.keys().copied());
    lacking.retain(|rank| times.get(rank).is_none_or(|time| time.breakdown.is_none()));
    match lacking.len() {
        0 => None,
        count if count == job.ranks.len() => Some(Caveat::NoComputeKernels),
        _ => Some(Caveat::NoComputeKernelsOf(lacking)),
    }
}
