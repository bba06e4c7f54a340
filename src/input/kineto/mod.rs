//! PyTorch's traces, from NVIDIA's and AMD's GPUs. The files are read side by side, and then put together in order.

mod calls;
mod collectives;
mod comms;
mod damage;
mod devices;
pub mod event;
mod file;
mod groups;
mod host;
mod lost_groups;
mod operators;
mod parameters;
pub mod parse;
mod runs;
mod timestamps;

use super::format::{Candidate, Description, Format, Input, Options, Runs};
use super::loose::{LooseLane, LooseSpan};
use super::npkit;
use super::parsed::{self, Parsed, Wanted};
use super::ranks::{FreeRanks, RankLists};
use crate::model::{Interval, LocalTime, Rank, Shows, rank_list};
use anyhow::{Result, anyhow};
use comms::RankOperations;
use file::TraceFile;
use groups::Distributed;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub const FORMAT: Format = Format {
    name: "a PyTorch trace",
    recognises,
    open,
    runs: Runs::ByFile { place: runs::place, origin: runs::origin },
};

/// XLA's JSON begins with the names of its planes, within so many bytes.
const XLA_HEADER_BYTES: usize = 16 << 10;

/// XLA writes the same format, with other contents.
pub fn is_of_xla(file: &Candidate) -> Result<bool> {
    let start = file.start()?;
    let has = |text: &str| memchr::memmem::find(&start[..start.len().min(XLA_HEADER_BYTES)], text.as_bytes()).is_some();
    let names_plane = || ["/device:GPU:", "/device:TPU:", "/host:CPU"].into_iter().any(has) && has("\"process_name\"");
    Ok(matches!(file.first_byte()?, Some(b'{' | b'[')) && (names_plane() || has("\"hlo_op\"")))
}

fn recognises(file: &Candidate) -> Result<bool> {
    // An NPKit dump has thousands of binary files, which needn't be opened.
    if npkit::has_name_of_dump_file(file.path) || is_of_xla(file)? {
        return Ok(false);
    }
    Ok(match file.first_byte()? {
        Some(b'{') if file.has("\"traceEvents\"")? => true,
        // The events may be cut off, or begin after the head.
        Some(b'{') => file.has("\"schemaVersion\"")? && file.has("\"deviceProperties\"")?,
        Some(b'[') => file.has("\"ph\"")?,
        _ => false,
    })
}

fn open(mut files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    files.retain(|path| is_of_attempt(path, earlier));
    let devices = KnownDevices::new(earlier);
    let shows = Shows { every_operation: true, waits_for_device: true, ..Shows::LEAST };
    Ok(parsed::input(shows, earlier, move |wanted| Ok(parse_all(&files, &devices, wanted))))
}

/// Our Python package names a trace `NAME.PID.torch.json`. Beside a capture, only the traces of that capture's
/// processes count: the others are from other attempts of the job.
fn is_of_attempt(path: &Path, earlier: &[&Description]) -> bool {
    let Some(pid) = pid_in_name(path) else { return true };
    earlier.iter().all(|input| input.pids.is_empty() || input.pids.contains(&pid))
}

fn pid_in_name(path: &Path) -> Option<u32> {
    path.file_name()?.to_str()?.strip_suffix(".torch.json")?.rsplit('.').next()?.parse().ok()
}

/// What a capture says about the ranks. A trace alone can't tell a job without GPUs from one whose GPUs weren't traced.
#[derive(Default)]
struct KnownDevices {
    with_gpu: FxHashSet<Rank>,
    emulated: FxHashSet<Rank>,
}

impl KnownDevices {
    fn new(earlier: &[&Description]) -> KnownDevices {
        let mut devices = KnownDevices::default();
        for (&rank, info) in earlier.iter().flat_map(|input| &input.ranks) {
            if info.has_gpu {
                devices.with_gpu.insert(rank);
            }
            if info.is_emulated {
                devices.emulated.insert(rank);
            }
        }
        devices
    }
}

/// A trace that could be read.
struct NamedTrace<'a> {
    path: &'a Path,
    /// None if neither the file nor its name says.
    rank: Option<Rank>,
    file: TraceFile,
}

fn parse_all(paths: &[PathBuf], devices: &KnownDevices, wanted: Wanted) -> Parsed {
    let lists = RankLists::default();
    let files: Vec<_> = paths.par_iter().with_max_len(1).map(|path| file::read(path, wanted, &lists)).collect();
    let mut parsed = Parsed::default();
    let mut traces = Vec::new();
    for (path, file) in paths.iter().zip(files) {
        match file {
            Ok(file) => {
                let rank = file.distributed.rank.or_else(|| runs::rank_in_trace_name(path));
                traces.push(NamedTrace { path, rank, file });
            }
            Err(cause) => parsed.leave_out(path, cause),
        }
    }
    leave_out_bystanders(&mut traces, &mut parsed);
    // A trace that doesn't say its rank must not take one that another trace says.
    traces.sort_by_key(|trace| trace.rank.is_none());

    let mut coverage = Coverage::default();
    let mut operations = Vec::new();
    for trace in traces {
        let Some(ranks) = coverage.admit(&trace, &mut parsed) else { continue };
        let NamedTrace { path, mut file, .. } = trace;
        let rank = ranks[0];
        let has_gpu = file.uses_gpu || devices.with_gpu.contains(&rank) || parsed.rank(rank).info.has_gpu;
        if has_gpu && !file.has_kernels {
            forget_host_times(&mut file);
        }
        if !devices.emulated.contains(&rank) {
            forget_host_activity(&mut file);
        }
        for warning in &file.warnings {
            parsed.warnings.add(format!("{}: {warning}", path.display()));
        }
        operations.extend(add_file(file, &ranks, &mut parsed));
    }
    comms::add_operations(operations, &mut parsed);
    parsed
}

/// A process that has no GPU and is in no process group, such as vLLM's front end, is no rank of the job beside it.
fn leave_out_bystanders(traces: &mut Vec<NamedTrace>, parsed: &mut Parsed) {
    let is_bystander = |trace: &NamedTrace| {
        trace.file.distributed.rank.is_none() && !trace.file.uses_gpu && trace.file.ranks[0].device.is_none()
    };
    let has_workers = traces.iter().any(|trace| !is_bystander(trace));
    for trace in traces.extract_if(.., |trace| has_workers && is_bystander(trace) && !trace.file.has_kernels) {
        if trace.file.covered.is_none() {
            parsed.leave_out(trace.path, anyhow!("it has no spans"));
        } else {
            let cause = "it has no GPU and is in no process group, so it is no rank of the job";
            parsed.warnings.add(format!("{}: left out, since {cause}", trace.path.display()));
        }
    }
}

/// Which files have been taken for each rank.
#[derive(Default)]
struct Coverage<'a> {
    free_ranks: FreeRanks,
    /// The ranks that were given to processes that don't say theirs. Their later windows get the same.
    given: FxHashMap<TracedGpu, Rank>,
    files: FxHashMap<Rank, Vec<CoveredTime<'a>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct TracedGpu {
    host: Option<String>,
    pid: u32,
    device: Option<String>,
}

struct CoveredTime<'a> {
    path: &'a Path,
    interval: Interval<LocalTime>,
}

impl<'a> Coverage<'a> {
    /// Returns the ranks of the file's GPUs, or None if an earlier file has one of them at the same time.
    fn admit(&mut self, trace: &NamedTrace<'a>, parsed: &mut Parsed) -> Option<Vec<Rank>> {
        let NamedTrace { path, file, .. } = trace;
        let ranks = Vec::from_iter((0..file.ranks.len()).map(|gpu| self.rank_of(trace, gpu)));
        let interval = file.covered.unwrap_or_default();
        for rank in &ranks {
            if let Some(other) = self.at_same_time(*rank, interval) {
                let warning = format!("left out, since {} has rank {rank} at the same time", other.display());
                parsed.warnings.add(format!("{}: {warning}", path.display()));
                return None;
            }
        }
        for &rank in &ranks {
            self.free_ranks.take(rank);
            self.files.entry(rank).or_default().push(CoveredTime { path, interval });
        }
        if ranks.len() > 1 {
            let ranks = rank_list(ranks.iter().copied());
            parsed.notes.push(format!("{} has several GPUs, which are taken as ranks {ranks}.", path.display()));
        } else if trace.rank.is_none() && ranks[0] != Rank(0) {
            let warning = format!("neither it nor its name says its rank, so it is taken as rank {}", ranks[0]);
            parsed.warnings.add(format!("{}: {warning}", path.display()));
        }
        Some(ranks)
    }

    fn at_same_time(&self, rank: Rank, interval: Interval<LocalTime>) -> Option<&'a Path> {
        self.files.get(&rank)?.iter().find(|other| other.interval.overlaps(interval)).map(|other| other.path)
    }

    fn rank_of(&mut self, NamedTrace { rank, file, .. }: &NamedTrace, gpu: usize) -> Rank {
        if let Some(Rank(process)) = rank {
            return Rank(process.saturating_mul(file.ranks.len() as u32).saturating_add(gpu as u32));
        }
        let key =
            file.pid.map(|pid| TracedGpu { host: file.host.clone(), pid, device: file.ranks[gpu].device.clone() });
        let earlier = key.as_ref().and_then(|key| self.given.get(key).copied());
        // Processes in different containers may have one pid.
        let earlier = earlier.filter(|&rank| self.at_same_time(rank, file.covered.unwrap_or_default()).is_none());
        let rank = earlier.unwrap_or_else(|| self.free_ranks.take_from(Rank(0)));
        self.given.extend(key.map(|key| (key, rank)));
        rank
    }
}

/// Without kernels, operators' times on the host stand for their work. On a GPU they are only the time to launch it.
fn forget_host_times(file: &mut TraceFile) {
    for spans in file.ranks[0].spans.lanes.values_mut() {
        forget_activity(spans);
    }
    file.operators.with_known_work.clear();
    let warning = "the rank uses a GPU, but the trace has no kernels, so its compute time is unknown. PyTorch's profiler \
                   could not use CUPTI or ROCTracer, or was not asked to: see the job's output";
    file.warnings.push(warning.to_owned());
}

/// Operators count as kernels only on a rank that is known to have no real GPU.
fn forget_host_activity(file: &mut TraceFile) {
    for (lane, spans) in &mut file.ranks[0].spans.lanes {
        if let LooseLane::Host(_) = lane {
            forget_activity(spans);
        }
    }
}

fn forget_activity(spans: &mut [LooseSpan]) {
    for span in spans {
        span.activity = None;
    }
}

/// Returns the operations, which get their communicators once all files are known.
fn add_file(file: TraceFile, ranks: &[Rank], parsed: &mut Parsed) -> Vec<RankOperations> {
    parsed.operators.absorb(file.operators);
    // `distributedInfo` counts processes, which are not the ranks if they have several GPUs.
    let distributed = Arc::new(if ranks.len() > 1 { Distributed::default() } else { file.distributed });
    let mut operations = Vec::new();
    for (&rank, traced) in ranks.iter().zip(file.ranks) {
        let known = parsed.rank(rank);
        let info = &mut known.info;
        info.host = info.host.take().or(file.host.clone());
        info.pid = info.pid.or(file.pid);
        info.device = info.device.take().or(traced.device);
        info.has_gpu = info.device.is_some();
        info.clock.get_or_insert_with(|| info.host.clone().unwrap_or_else(|| format!("rank {}", ranks[0])));
        if let Some(Interval { start, .. }) = file.covered {
            info.first_span = Some(info.first_span.map_or(start, |first| first.min(start)));
        }
        let tasks = traced.spans.iter().filter(|span| span.activity.is_some());
        info.traced.extend(tasks.map(|task| task.interval).reduce(Interval::hull));

        known.steps.extend(&file.steps);
        known.stream_waits.extend(traced.stream_waits);
        for (lane, spans) in traced.spans.lanes {
            known.spans.add_all(lane, spans);
        }
        let distributed = distributed.clone();
        operations.push(RankOperations { rank, distributed, groups: traced.groups, operations: traced.operations });
    }
    operations
}
