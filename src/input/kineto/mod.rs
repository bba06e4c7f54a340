//! PyTorch's traces, from NVIDIA's and AMD's GPUs. The files are read side by side, and then put together in order.

mod collectives;
mod event;
mod file;
mod host;
mod operators;
mod parse;

use super::format::{Candidate, Description, Format, Input, Options, Runs};
use super::loose::{LooseLane, LooseSpan};
use super::npkit;
use super::parsed::{self, Parsed, Wanted};
use super::ranks::{FreeRanks, RankLists};
use crate::model::{Interval, LocalTime, Rank, Shows};
use anyhow::{Context, Result};
use file::TraceFile;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::{Path, PathBuf};

pub const FORMAT: Format = Format { name: "a PyTorch trace", recognises, open, runs: Runs::ByReader };

fn recognises(file: &Candidate) -> Result<bool> {
    // An NPKit dump has thousands of binary files, which needn't be opened.
    if npkit::has_name_of_dump_file(file.path) {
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
    let shows = Shows { every_operation: true, ..Shows::LEAST };
    Ok(parsed::input(shows, earlier, move |wanted| parse_all(&files, &devices, wanted)))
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

fn parse_all(paths: &[PathBuf], devices: &KnownDevices, wanted: Wanted) -> Result<Parsed> {
    let lists = RankLists::default();
    let files: Vec<_> = paths.par_iter().with_max_len(1).map(|path| file::read(path, wanted, &lists)).collect();
    let mut parsed = Parsed::default();
    let mut coverage = Coverage::default();
    for (path, file) in paths.iter().zip(files) {
        let mut file = file.with_context(|| format!("can't read {}", path.display()))?;
        let Some(rank) = coverage.admit(path, &file, &mut parsed) else { continue };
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
        add_file(file, rank, &mut parsed);
    }
    if parsed.ranks.len() > 1 && parsed.comms.iter().any(|comm| comm.is_mixed) {
        let note = "The traces don't name their process groups, so operations are matched by order, time and size as if \
                    there were one.";
        parsed.notes.push(note.to_owned());
    }
    Ok(parsed)
}

/// Which files have been taken for each rank.
#[derive(Default)]
struct Coverage<'a> {
    free_ranks: FreeRanks,
    files: FxHashMap<Rank, Vec<CoveredTime<'a>>>,
}

struct CoveredTime<'a> {
    path: &'a Path,
    interval: Interval<LocalTime>,
}

impl<'a> Coverage<'a> {
    /// Returns the file's rank, or None if an earlier file has that rank at the same time.
    fn admit(&mut self, path: &'a Path, file: &TraceFile, parsed: &mut Parsed) -> Option<Rank> {
        let rank = file.rank.unwrap_or_else(|| self.free_ranks.take_from(Rank(0)));
        self.free_ranks.take(rank);
        if file.rank.is_none() && rank != Rank(0) {
            let warning = format!("neither it nor its name says its rank, so it is taken as rank {rank}");
            parsed.warnings.add(format!("{}: {warning}", path.display()));
        }
        let interval = file.covered.unwrap_or_default();
        let earlier = self.files.entry(rank).or_default();
        if let Some(other) = earlier.iter().find(|other| other.interval.overlaps(interval)) {
            let warning = format!("left out, since {} has rank {rank} at the same time", other.path.display());
            parsed.warnings.add(format!("{}: {warning}", path.display()));
            return None;
        }
        earlier.push(CoveredTime { path, interval });
        Some(rank)
    }
}

/// Without kernels, operators' times on the host stand for their work. On a GPU they are only the time to launch it.
fn forget_host_times(file: &mut TraceFile) {
    for spans in file.spans.lanes.values_mut() {
        forget_activity(spans);
    }
    file.operators.with_known_work.clear();
    let warning = "the rank uses a GPU, but the trace has no kernels, so its compute time is unknown. PyTorch's profiler \
                   could not use CUPTI or ROCTracer, or was not asked to: see the job's output";
    file.warnings.push(warning.to_owned());
}

/// Operators count as kernels only on a rank that is known to have no real GPU.
fn forget_host_activity(file: &mut TraceFile) {
    for (lane, spans) in &mut file.spans.lanes {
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

fn add_file(file: TraceFile, rank: Rank, parsed: &mut Parsed) {
    for operation in file.operations {
        operation.add_to(parsed, rank);
    }
    parsed.operators.absorb(file.operators);

    let known = parsed.rank(rank);
    let info = &mut known.info;
    info.host = info.host.take().or(file.host);
    info.device = info.device.take().or(file.device);
    info.has_gpu = info.device.is_some();
    info.clock.get_or_insert_with(|| info.host.clone().unwrap_or_else(|| format!("rank {rank}")));
    if let Some(Interval { start, .. }) = file.covered {
        info.first_span = Some(info.first_span.map_or(start, |first| first.min(start)));
    }
    let tasks = file.spans.iter().filter(|span| span.activity.is_some());
    info.traced.extend(tasks.map(|task| task.interval).reduce(Interval::hull));

    known.steps.extend(file.steps);
    known.stream_waits.extend(file.stream_waits);
    for (lane, spans) in file.spans.lanes {
        known.spans.add_all(lane, spans);
    }
}
