//! Gives a profile's kernels, operations, steps and threads to its ranks.

use super::comms::DeviceComms;
use super::numbering::NumberedProfile;
use super::operations::Purposes;
use super::profile::{Device, Event, Line, Profile};
use crate::input::loose::{LooseLane, LooseSpan};
use crate::input::parsed::{Parsed, Wanted};
use crate::model::{Activity, Entry, Interval, LocalTime, Rank, Step, StreamId, ThreadId};
use rustc_hash::FxHashMap;
use std::ops::Range;

#[derive(Clone, Copy)]
struct Launch {
    thread: ThreadId,
    interval: Interval<LocalTime>,
}

/// The host's side of a profile.
struct Launches {
    by_correlation: FxHashMap<u64, Launch>,
    /// The rank that each thread first launched for.
    thread_ranks: FxHashMap<ThreadId, Rank>,
}

pub fn add(
    NumberedProfile { mut profile, ranks }: NumberedProfile,
    comms: &mut DeviceComms,
    wanted: Wanted,
    parsed: &mut Parsed,
) {
    add_info(&profile, &ranks, parsed);
    let mut launches = Launches::new(&profile.threads);
    for (device, &rank) in std::mem::take(&mut profile.devices).into_iter().zip(&ranks) {
        let mut purposes = Purposes::new(rank, device.is_gpu, &profile.programs, comms);
        for line in device.lines {
            if line.is_stream() {
                add_stream(line, rank, &mut purposes, &mut launches, parsed);
            } else if wanted.drawn_spans {
                draw(LooseLane::Gpu(line.name), line.events, rank, parsed);
            }
        }
    }
    if wanted.drawn_spans {
        for thread in profile.threads {
            let rank = launches.thread_ranks.get(&ThreadId::new(thread.id)).copied().unwrap_or(ranks[0]);
            let name = thread.name.split('/').next().filter(|name| !name.is_empty()).unwrap_or("thread");
            draw(LooseLane::Host(format!("{name} {}", thread.id)), thread.events, rank, parsed);
        }
    }
}

fn add_info(profile: &Profile, ranks: &[Rank], parsed: &mut Parsed) {
    let steps = steps(&profile.threads);
    // A profile without the wall clock counts from its own start.
    let clock = profile.host.clone().filter(|_| profile.has_wall_clock).unwrap_or_else(|| format!("rank {}", ranks[0]));
    for &rank in ranks {
        let known = parsed.rank(rank);
        known.steps.extend(&steps);
        known.info.host.clone_from(&profile.host);
        known.info.pid = profile.pid;
        known.info.clock = Some(clock.clone());
    }
    for (device, &rank) in profile.devices.iter().zip(ranks) {
        let info = &mut parsed.rank(rank).info;
        info.device = Some(device_name(device));
        info.has_gpu = device.is_gpu;
        info.is_emulated = !device.is_gpu;
        let work = device.lines.iter().filter(|line| line.is_stream()).flat_map(|line| &line.events);
        info.traced.extend(work.map(|event| event.interval).reduce(Interval::hull));
    }
}

fn device_name(device: &Device) -> String {
    let name = format!("{} {}", if device.is_gpu { "GPU" } else { "CPU" }, device.ordinal);
    device.model.as_ref().map_or(name.clone(), |model| format!("{name}: {model}"))
}

/// From `StepTraceAnnotation`. A job that numbers several things so has no steps.
fn steps(threads: &[Line]) -> Vec<Step<LocalTime>> {
    let mut steps = Vec::new();
    for &Event { step, interval, .. } in threads.iter().flat_map(|thread| &thread.events) {
        steps.extend(step.map(|number| Step { number, interval, on_host: interval }));
    }
    steps.sort_by_key(|step| (step.interval.start, std::cmp::Reverse(step.interval.end)));
    steps.dedup_by(|inner, outer| inner.interval.start < outer.interval.end);
    if steps.is_sorted_by(|earlier, later| earlier.number < later.number) { steps } else { Vec::new() }
}

impl Launches {
    fn new(threads: &[Line]) -> Launches {
        let mut by_correlation = FxHashMap::default();
        for thread in threads {
            for event in &thread.events {
                let launch = Launch { thread: ThreadId::new(thread.id), interval: event.interval };
                by_correlation.extend(event.correlation.map(|correlation| (correlation, launch)));
            }
        }
        Launches { by_correlation, thread_ranks: FxHashMap::default() }
    }

    fn of(&mut self, kernel: &Event, rank: Rank) -> Option<Launch> {
        let launch = *self.by_correlation.get(&kernel.correlation?)?;
        self.thread_ranks.entry(launch.thread).or_insert(rank);
        Some(launch)
    }
}

/// The latest operation on a stream.
struct Execution {
    scope: Option<u64>,
    correlation: Option<u64>,
    entries: Range<usize>,
}

impl Execution {
    /// A library may split one instruction into several kernels. But all kernels of a graph have one scope and one launch.
    fn goes_on_with(&self, kernel: &Event) -> bool {
        self.scope.is_some() && self.scope == kernel.scope && self.correlation != kernel.correlation
    }
}

fn add_stream(line: Line, rank: Rank, purposes: &mut Purposes, launches: &mut Launches, parsed: &mut Parsed) {
    let mut spans = Vec::with_capacity(line.events.len());
    let mut latest: Option<Execution> = None;
    for event in line.events {
        let purpose = purposes.of(&event, &mut parsed.comms);
        let launch = launches.of(&event, rank);
        let earlier = latest.as_ref().filter(|latest| latest.goes_on_with(&event));
        let earlier = &mut parsed.entries[earlier.map_or(0..0, |earlier| earlier.entries.clone())];
        let is_sized = purpose.kinds.first().is_some_and(|kind| kind.bytes.is_some());
        if is_sized && earlier.iter().map(|entry| &entry.kind).eq(&purpose.kinds) {
            for entry in earlier {
                entry.gpu = entry.gpu.map(|gpu| gpu.hull(event.interval));
            }
        } else if !purpose.kinds.is_empty() {
            let first = parsed.entries.len();
            parsed.entries.extend(purpose.kinds.iter().map(|kind| Entry {
                call: launch.map(|launch| launch.interval),
                gpu: Some(event.interval),
                shared: purpose.kinds.len() > 1,
                stream: Some(StreamId::new(line.id)),
                thread: launch.map(|launch| launch.thread),
                ..Entry::new(rank, None, kind.clone())
            }));
            let entries = first..parsed.entries.len();
            latest = Some(Execution { scope: event.scope, correlation: event.correlation, entries });
        }
        spans.push(span(event, Some(purpose.activity), launch));
    }
    if !spans.is_empty() {
        parsed.rank(rank).spans.add_all(LooseLane::Gpu(format!("stream {}", line.id)), spans);
    }
}

fn draw(lane: LooseLane, events: Vec<Event>, rank: Rank, parsed: &mut Parsed) {
    parsed.rank(rank).spans.add_all(lane, events.into_iter().map(|event| span(event, None, None)).collect());
}

fn span(
    Event { name, interval, arguments, .. }: Event,
    activity: Option<Activity>,
    launch: Option<Launch>,
) -> LooseSpan {
    LooseSpan { name, interval, activity, launched_at: launch.map(|launch| launch.interval.start), arguments }
}
