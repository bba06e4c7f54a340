//! Gives a process's kernels, copies, ranges, steps and stream waits to its ranks.

use super::launches::Attributed;
use super::process::{DeviceNumber, GpuWork, HostRange, ProfiledProcess, WorkType, step_number};
use crate::input::loose::{LooseLane, LooseSpan};
use crate::input::parsed::{Parsed, Wanted};
use crate::model::{Interval, LocalTime, Rank, Step, StreamId, ThreadId};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// The ranks of one process.
pub struct ProcessRanks {
    pub by_device: BTreeMap<DeviceNumber, Rank>,
    /// It gets what belongs to no GPU in particular.
    pub first: Rank,
}

impl ProcessRanks {
    fn all(&self) -> Vec<Rank> {
        if self.by_device.is_empty() { vec![self.first] } else { self.by_device.values().copied().collect() }
    }

    /// A copy may be booked on the GPU at its other end. A kernel on a GPU that is no rank belongs to none.
    fn of_work(&self, work: &GpuWork) -> Option<Rank> {
        let is_copy = matches!(work.work_type, WorkType::DeviceCopy | WorkType::Memory);
        self.by_device.get(&work.device).copied().or(is_copy.then_some(self.first))
    }
}

/// `attributed` has an item for each of the process's `work`.
pub fn add(
    process: ProfiledProcess,
    attributed: &[Attributed],
    ranks: &ProcessRanks,
    wanted: Wanted,
    parsed: &mut Parsed,
) {
    add_info(&process, ranks, parsed);
    let mut thread_ranks: FxHashMap<ThreadId, Rank> = FxHashMap::default();
    let mut lanes: FxHashMap<(Rank, Option<StreamId>), Vec<LooseSpan>> = FxHashMap::default();
    for (work, attributed) in process.work.into_iter().zip(attributed) {
        let Some(rank) = ranks.of_work(&work) else { continue };
        if let Some(launch) = attributed.launch {
            thread_ranks.entry(launch.thread).or_insert(rank);
        }
        lanes.entry((rank, work.stream)).or_default().push(LooseSpan {
            arguments: if wanted.drawn_spans { arguments(&work) } else { None },
            name: work.name,
            interval: work.interval,
            activity: attributed.activity,
            launched_at: attributed.launch.map(|launch| launch.interval.start),
        });
    }
    let all = ranks.all();
    for wait in process.stream_waits {
        let owner = all.iter().copied().find(|&rank| lanes.contains_key(&(rank, Some(wait.waiting))));
        parsed.rank(owner.unwrap_or(ranks.first)).stream_waits.push(wait);
    }
    for ((rank, stream), spans) in lanes {
        let name = stream.map_or("copies".to_owned(), |stream| format!("stream {}", stream.number()));
        parsed.rank(rank).spans.add_all(LooseLane::Gpu(name), spans);
    }
    let steps = steps(&process.ranges);
    for rank in all {
        let of_rank = parsed.rank(rank);
        let tasks = of_rank.spans.iter().filter(|span| span.activity.is_some());
        of_rank.info.traced.extend(tasks.map(|task| task.interval).reduce(Interval::hull));
        of_rank.steps = steps.clone();
    }
    if wanted.drawn_spans {
        draw_ranges(process.ranges, |thread| thread_ranks.get(&thread).copied().unwrap_or(ranks.first), parsed);
    }
}

fn add_info(process: &ProfiledProcess, ranks: &ProcessRanks, parsed: &mut Parsed) {
    for rank in ranks.all() {
        let info = &mut parsed.rank(rank).info;
        info.host = process.host.clone();
        info.pid = process.pid;
        info.clock = Some(process.clock.clone());
        info.first_span = process.extent.map(|extent| extent.start);
    }
    for (device, &rank) in &ranks.by_device {
        let info = &mut parsed.rank(rank).info;
        info.device = Some(process.device_names.get(device).cloned().unwrap_or_else(|| format!("GPU {}", device.0)));
        info.has_gpu = true;
    }
}

fn arguments(work: &GpuWork) -> Option<Box<str>> {
    let numbers = [("correlation", work.correlation), ("blocks", work.blocks.map(u64::from)), ("bytes", work.bytes)];
    let members = Vec::from_iter(numbers.iter().filter_map(|&(key, value)| Some(format!("\"{key}\":{}", value?))));
    (!members.is_empty()).then(|| format!("{{{}}}", members.join(",")).into())
}

/// A job may number its steps anew in each epoch, or use such names for something else. Then it has no steps.
fn steps(ranges: &[HostRange]) -> Vec<Step<LocalTime>> {
    let mut steps = Vec::new();
    for range in ranges {
        let interval = range.place.interval;
        steps.extend(step_number(&range.name).map(|number| Step { number, interval, on_host: interval }));
    }
    steps.sort_by_key(|step| (step.interval.start, std::cmp::Reverse(step.interval.end)));
    steps.dedup_by(|inner, outer| inner.interval.start < outer.interval.end);
    if steps.is_sorted_by(|earlier, later| earlier.number < later.number) { steps } else { Vec::new() }
}

fn draw_ranges(ranges: Vec<HostRange>, rank_of: impl Fn(ThreadId) -> Rank, parsed: &mut Parsed) {
    let mut threads: BTreeMap<ThreadId, Vec<LooseSpan>> = BTreeMap::new();
    for HostRange { name, place } in ranges {
        let span = LooseSpan { name, interval: place.interval, activity: None, arguments: None, launched_at: None };
        threads.entry(place.thread).or_default().push(span);
    }
    for (thread, spans) in threads {
        parsed.rank(rank_of(thread)).spans.add_all(LooseLane::Host(format!("thread {}", thread.number())), spans);
    }
}
