//! PyTorch's traces, from NVIDIA's and AMD's GPUs. Files are read side by side, each into a job of its own.

mod collectives;
mod operators;
mod parse;

use super::text::{self, rank_in_name};
use super::words::{self, whole};
use crate::model::activity::{Activity, Event};
use crate::model::job::{Entry, Interval, Job, Kind, RankData, Series};
use anyhow::{Context, Result, ensure};
use collectives::{Host, entry};
use parse::{Class, Timed, Trace};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The key that the Python package adds to the trace of a process that uses a GPU.
const USES_GPU: &str = "cclscope_uses_gpu";

/// What one file holds.
struct Part {
    job: Job,
    data: RankData,
    /// None if neither the file nor its name says.
    rank: Option<u32>,
    covered: Interval,
    has_kernels: bool,
    uses_gpu: bool,
}

impl Part {
    /// Without kernels, operators' times on the host stand for their work. On a GPU they are only the time to launch it.
    fn forget_host_times(&mut self, path: &Path) {
        for event in self.data.events.iter_mut() {
            event.activity = None;
        }
        self.job.operators.clear();
        self.job.warn(format!(
            "{}: the rank uses a GPU, but the trace has no kernels, so its compute time is unknown. PyTorch's profiler \
             could not use CUPTI or ROCTracer, or was not asked to: see the job's output",
            path.display()
        ));
    }
}

fn spans<'a>(trace: &'a Trace<'a>, path: &Path, job: &mut Job) -> Vec<Timed<'a>> {
    let base = whole(trace.about.get("baseTimeNanoseconds")).map_or(0, |base| base.min(1 << 61) as i64);
    let mut spans = Vec::with_capacity(trace.events.len());
    for event in &trace.events {
        match (event.class(), event.interval()) {
            (None, _) => {}
            // Old versions have the time since 1970 in each event.
            (Some(class), Some((start, end))) => spans.push(Timed {
                event,
                class,
                interval: if start < base { (base + start, base + end) } else { (start, end) },
            }),
            (_, None) => job.warn(format!("{}: spans without a time or a duration are left out", path.display())),
        }
    }
    spans.sort_by_key(|span| (span.interval.0, std::cmp::Reverse(span.interval.1)));
    spans
}

/// Unless it `draws`, only what an analysis needs.
fn events(spans: &[Timed], draws: bool) -> Vec<Event> {
    let has_gpu = spans.iter().any(|span| span.class == Class::Kernel);
    // Its collectives have threads of their own, and its sends and receives the caller's.
    let is_gloos =
        |name: &str| name.strip_prefix("gloo:").is_some_and(|op| !op.starts_with("send") && !op.starts_with("recv"));
    let gloos: FxHashSet<&str> =
        spans.iter().filter(|span| is_gloos(span.event.name())).map(|span| span.event.thread()).collect();
    let (mut names, mut lanes): (FxHashMap<_, (Arc<str>, _)>, FxHashMap<_, Arc<str>>) = Default::default();
    let mut events = Vec::new();
    for &Timed { event, class, interval } in spans.iter().filter(|span| draws || !has_gpu || span.class.is_on_gpu()) {
        let (name, thread, on_gpu) = (event.name(), event.thread(), class.is_on_gpu());
        let (name, activity) = names.entry((name, class)).or_insert_with(|| {
            let activity = match class {
                Class::Kernel if event.is_own_kernel() => None,
                Class::Kernel if words::is_communication(name) => Some(Activity::Communication),
                Class::Kernel => Some(Activity::Compute),
                Class::Memory => Some(Activity::Memory),
                _ => (!has_gpu && name.starts_with("aten::")).then_some(Activity::Compute),
            };
            (name.into(), activity)
        });
        let lane = lanes.entry((thread, on_gpu)).or_insert_with(|| {
            format!("{} {}", if on_gpu { "stream" } else { "CPU" }, thread.trim_start_matches("stream ")).into()
        });
        let arguments = event.args.map(|raw| raw.get()).filter(|raw| draws && raw.starts_with('{')).map(Box::from);
        let activity = activity.filter(|_| on_gpu || !gloos.contains(thread));
        events.push(Event { lane: lane.clone(), on_gpu, activity, name: name.clone(), interval, arguments });
    }
    events
}

fn device(trace: &Trace, spans: &[Timed]) -> Option<String> {
    let on_gpu = spans.iter().filter(|span| matches!(span.class, Class::Kernel | Class::Memory));
    let id = { on_gpu }.find_map(|span| span.event.ids().device.or(span.event.process().parse().ok()))?;
    let mut properties = trace.about.get("deviceProperties").and_then(Value::as_array).into_iter().flatten();
    let model =
        properties.find(|each| each["id"].as_i64() == Some(id)).and_then(|each| collectives::text(each.get("name")));
    Some(format!("GPU {id}{}", model.map_or(String::new(), |model| format!(": {model}"))))
}

fn read_one(path: &Path, otherwise: u32, draws: bool) -> Result<Part> {
    let (content, mut job) = (text::read(path, None)?, Job::default());
    let source = str::from_utf8(&content.bytes).map_or_else(|_| String::from_utf8_lossy(&content.bytes), Into::into);
    let mended;
    let trace = match parse::parse(&source) {
        Ok(trace) => trace,
        Err(_) => {
            mended = text::finite(&source);
            parse::parse(&mended)?
        }
    };
    if trace.is_cut || content.is_cut {
        ensure!(trace.count > 0, "it is cut short before its first event");
        job.warn(format!("{}: it is cut short, after {} events", path.display(), trace.count));
    }
    let given = whole(trace.about.get("distributedInfo").and_then(|info| info.get("rank")));
    let rank = given.and_then(|rank| u32::try_from(rank).ok()).or_else(|| rank_in_name(path));
    let spans = spans(&trace, path, &mut job);
    let host = Host::new(&spans);
    for span in spans.iter().filter(|span| span.class == Class::Kernel && words::is_library_kernel(span.event.name())) {
        let entry = entry(&mut job, rank.unwrap_or(otherwise), &trace.about, span.event, &host);
        job.entries.push(Entry { gpu: Some(span.interval), ..entry });
    }
    if !draws {
        operators::gather(&spans, &host, &mut job);
    }
    let step = |span: &Timed| Some((span.event.name().strip_prefix("ProfilerStep#")?.parse().ok()?, span.interval));
    let data = RankData {
        host: collectives::text(trace.about.get("host_name")),
        device: device(&trace, &spans),
        events: events(&spans, draws),
        steps: spans.iter().filter(|span| !span.class.is_on_gpu()).filter_map(step).collect(),
        ..RankData::default()
    };
    let covered =
        (spans.first().map_or(0, |span| span.interval.0), spans.iter().map(|span| span.interval.1).max().unwrap_or(0));
    let has_kernels = spans.iter().any(|span| span.class == Class::Kernel);
    Ok(Part { job, data, rank, covered, has_kernels, uses_gpu: trace.about.contains_key(USES_GPU) })
}

/// `has_steps` if the rank's steps are known from a capture.
fn absorb(job: &mut Job, rank: u32, Part { job: own, mut data, .. }: Part, has_steps: bool) {
    let mut indices = Vec::new();
    for comm in own.comms {
        let index = job.comm(comm.source, &comm.name);
        let known = &mut job.comms[index];
        known.members.extend(comm.members);
        (known.size, known.is_mixed) = (known.size.or(comm.size), comm.is_mixed);
        (known.description, known.role) =
            (known.description.take().or(comm.description), known.role.take().or(comm.role));
        indices.push(index);
    }
    for entry in own.entries {
        let series = Series { comm: indices[entry.series.comm], ..entry.series };
        job.entries.push(Entry { kind: Kind { series, ..Kind::clone(&entry) }.into(), ..entry });
    }
    for (all, own) in [(&mut job.launchers, own.launchers), (&mut job.operators, own.operators)] {
        own.into_iter().for_each(|(launcher, launches)| all.entry(launcher).or_default().absorb(launches));
    }
    own.warnings.into_iter().for_each(|warning| job.warn(warning));
    let known = job.ranks.entry(rank).or_default();
    (known.host, known.device) = (known.host.take().or(data.host), known.device.take().or(data.device));
    if known.clock.is_empty() {
        known.clock = known.host.clone().unwrap_or_else(|| format!("rank {rank}"));
    }
    // Only a capture can tell a job without GPUs from a trace without their activity.
    data.events.iter_mut().filter(|event| !event.on_gpu && !known.on_cpu).for_each(|event| event.activity = None);
    let active = data.events.iter().filter(|event| event.activity.is_some()).map(|event| event.interval);
    known.traced.extend(active.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))));
    known.steps.extend(data.steps.into_iter().filter(|_| !has_steps));
    known.events.extend(data.events);
}

pub fn read(paths: &[PathBuf], draws: bool, job: &mut Job) -> Result<()> {
    let read =
        |path: &PathBuf, rank| read_one(path, rank, draws).with_context(|| format!("can't read {}", path.display()));
    let stepped: FxHashSet<u32> =
        job.ranks.iter().filter(|(_, data)| !data.steps.is_empty()).map(|(&rank, _)| rank).collect();
    // For each rank, its files and the time that each covers.
    let mut seen: BTreeMap<u32, Vec<(&Path, Interval)>> = BTreeMap::new();
    for (path, part) in paths.iter().zip(paths.par_iter().map(|path| read(path, 0)).collect::<Vec<_>>()) {
        let mut part = part?;
        let rank = part.rank.unwrap_or_else(|| (0..).find(|rank| !seen.contains_key(rank)).unwrap_or(0));
        if part.rank.is_none() && rank > 0 {
            job.warn(format!(
                "{}: neither it nor its name says its rank, so it is taken as rank {rank}",
                path.display()
            ));
            part = read(path, rank)?;
        }
        let earlier = seen.entry(rank).or_default();
        if let Some((other, _)) = earlier.iter().find(|(_, time)| time.0 < part.covered.1 && part.covered.0 < time.1) {
            job.warn(format!(
                "{}: left out, since {} has rank {rank} at the same time",
                path.display(),
                other.display()
            ));
            continue;
        }
        earlier.push((path, part.covered));
        let device = job.ranks.get(&rank).and_then(|known| known.device.as_deref());
        if !part.has_kernels && (part.uses_gpu || device.is_some_and(|device| device.starts_with("GPU"))) {
            part.forget_host_times(path);
        }
        absorb(job, rank, part, stepped.contains(&rank));
    }
    if seen.len() > 1 && job.comms.iter().any(|comm| comm.is_mixed) {
        job.notes.push("The traces don't name their process groups, so operations are matched by order, time and size as if there were one.".to_owned());
    }
    Ok(())
}
