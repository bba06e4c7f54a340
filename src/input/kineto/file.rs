//! What one trace holds.

use super::collectives::{self, Distributed, TracedOperation};
use super::event::{Class, TraceSpan};
use super::host::HostSide;
use super::operators;
use super::parse::{Trace, parse};
use crate::input::json::Raw;
use crate::input::loose::{LooseLane, LooseSpan, LooseSpans};
use crate::input::parsed::Wanted;
use crate::input::ranks::{RankLists, rank_in_name};
use crate::input::{kernels, text};
use crate::model::{Activity, Interval, LocalTime, Operators, Rank, Step, StreamWait};
use anyhow::{Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

/// The key that our Python package adds to the trace of a process that uses a GPU.
const USES_GPU: &str = "cclscope_uses_gpu";

pub struct TraceFile {
    /// None if neither the file nor its name says.
    pub rank: Option<Rank>,
    pub host: Option<String>,
    pub device: Option<String>,
    /// From the start of its first span to the end of its last.
    pub covered: Option<Interval<LocalTime>>,
    pub has_kernels: bool,
    pub uses_gpu: bool,
    pub operations: Vec<TracedOperation>,
    pub operators: Operators,
    pub spans: LooseSpans,
    pub steps: Vec<Step<LocalTime>>,
    pub stream_waits: Vec<StreamWait<LocalTime>>,
    /// These don't name the file.
    pub warnings: Vec<String>,
}

pub fn read(path: &Path, wanted: Wanted, lists: &RankLists) -> Result<TraceFile> {
    let file = text::map(path)?;
    let source = text::as_str(&file.bytes);
    let mended;
    let trace = match parse(&source) {
        Ok(trace) => trace,
        Err(_) => {
            mended = text::finite(&source);
            parse(&mended)?
        }
    };
    let mut warnings = Vec::new();
    if trace.is_cut || file.is_cut {
        ensure!(trace.event_count() > 0, "it is cut short before its first event");
        warnings.push(format!("it is cut short, after {} events", trace.event_count()));
    }
    if trace.has_untimed_spans() {
        warnings.push("spans without a time or a duration are left out".to_owned());
    }

    let spans = &trace.sorted_spans();
    let host = HostSide::new(spans);
    let distributed = Distributed::new(&trace, lists);
    let has_kernels = spans.iter().any(|span| span.class == Class::Kernel);
    let (operators, loose_spans) = rayon::join(
        || if wanted.operators { operators::gather(spans, &host) } else { Operators::default() },
        || loose_spans(spans, &host, has_kernels, wanted),
    );
    Ok(TraceFile {
        rank: distributed.rank.or_else(|| rank_in_name(path)),
        host: trace.about("host_name").and_then(Raw::text).map(Cow::into_owned),
        device: device(&trace, spans),
        covered: spans.iter().map(|span| span.interval).reduce(Interval::hull),
        has_kernels,
        uses_gpu: trace.about(USES_GPU).is_some(),
        operations: collectives::operations(spans, &host, &distributed, lists),
        operators,
        spans: loose_spans,
        steps: spans.iter().copied().filter_map(step).collect(),
        stream_waits: spans.iter().filter_map(|span| host.stream_wait(span)).collect(),
        warnings,
    })
}

fn step(span: &TraceSpan) -> Option<Step<LocalTime>> {
    if span.class.is_on_gpu() {
        return None;
    }
    let number = span.name.strip_prefix("ProfilerStep#")?.parse().ok()?;
    Some(Step { number, interval: span.interval, on_host: span.interval })
}

/// Such as `GPU 0: NVIDIA H100`.
fn device(trace: &Trace, spans: &[&TraceSpan]) -> Option<String> {
    let id = spans.iter().copied().filter(|span| span.class.is_kernel_or_copy()).find_map(device_id)?;
    Some(match device_model(trace, id) {
        Some(model) => format!("GPU {id}: {model}"),
        None => format!("GPU {id}"),
    })
}

fn device_id(kernel: &TraceSpan) -> Option<i64> {
    let given = kernel.arguments.member("device").and_then(Raw::whole);
    given.map(|id| id as i64).or(kernel.process.parse().ok())
}

fn device_model<'a>(trace: &Trace<'a>, id: i64) -> Option<Cow<'a, str>> {
    let mut devices = trace.about("deviceProperties")?.items();
    let device = devices.find(|device| device.member("id").is_some_and(|own| own.0.parse() == Ok(id)))?;
    device.member("name")?.text()
}

fn activity(span: &TraceSpan, has_kernels: bool) -> Option<Activity> {
    match span.class {
        Class::Kernel if span.is_own_kernel() => None,
        Class::Kernel => Some(match kernels::communication(&span.name) {
            Some(kernel) if kernel.is_nccl => kernel.activity(),
            Some(_) => Activity::Communication,
            None => Activity::Compute,
        }),
        Class::Memory => Some(Activity::Memory),
        _ => (!has_kernels && span.name.starts_with("aten::")).then_some(Activity::Compute),
    }
}

/// Gloo runs collectives on threads of its own, but sends and receives on the caller's.
fn is_on_gloo_thread(span: &TraceSpan) -> bool {
    span.name.strip_prefix("gloo:").is_some_and(|op| !op.starts_with("send") && !op.starts_with("recv"))
}

/// What all spans with the same name and class share.
struct Label {
    name: Arc<str>,
    activity: Option<Activity>,
}

fn loose_spans(spans: &[&TraceSpan], host: &HostSide, has_kernels: bool, wanted: Wanted) -> LooseSpans {
    let mut gloo_threads = FxHashSet::default();
    if !has_kernels {
        gloo_threads.extend(spans.iter().filter(|span| is_on_gloo_thread(span)).map(|span| span.thread));
    }
    let mut labels = FxHashMap::default();
    let mut on_streams: FxHashMap<&str, Vec<LooseSpan>> = FxHashMap::default();
    let mut on_threads: FxHashMap<&str, Vec<LooseSpan>> = FxHashMap::default();
    for span in spans {
        let on_gpu = span.class.is_on_gpu();
        if has_kernels && !on_gpu && !wanted.drawn_spans {
            continue;
        }
        let Label { name, activity } = labels
            .entry((&*span.name, span.class))
            .or_insert_with(|| Label { name: Arc::from(&*span.name), activity: activity(span, has_kernels) });
        let has_arguments = wanted.drawn_spans && span.arguments.0.starts_with('{');
        let lanes = if on_gpu { &mut on_streams } else { &mut on_threads };
        lanes.entry(span.lane_name()).or_default().push(LooseSpan {
            name: name.clone(),
            interval: span.interval,
            launched_at: host.launch_of(span).filter(|_| on_gpu).map(|launch| launch.interval.start),
            activity: activity.filter(|_| on_gpu || !gloo_threads.contains(span.thread)),
            arguments: has_arguments.then(|| span.arguments.0.into()),
        });
    }
    let mut loose = LooseSpans::default();
    for (stream, spans) in on_streams {
        loose.add_all(LooseLane::Gpu(format!("stream {stream}")), spans);
    }
    for (thread, spans) in on_threads {
        loose.add_all(LooseLane::Host(format!("CPU {thread}")), spans);
    }
    loose
}
