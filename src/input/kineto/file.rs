//! What one trace holds.

use super::collectives::{self, GpuOperations, KernelNames, SpanSet, TracedOperation};
use super::devices::{self, GpuSpans};
use super::event::{Class, TraceSpan};
use super::groups::{Distributed, TracedGroup, TracedGroups};
use super::host::{HostSide, stream_named};
use super::parse::{self, About, Trace};
use super::{lost_groups, operators, timestamps};
use crate::input::json::Raw;
use crate::input::loose::{LooseLane, LooseSpan, LooseSpans};
use crate::input::parsed::Wanted;
use crate::input::ranks::RankLists;
use crate::input::text;
use crate::model::{Activity, Interval, LocalTime, Operators, Step, StreamWait};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

/// The key that our Python package adds to the trace of a process that uses a GPU.
const USES_GPU: &str = "cclscope_uses_gpu";
/// The key that marks our own exports. They have all of a communicator's operations on one stream, where they may overlap.
const EXPORTER: &str = "exporter";

pub struct TraceFile {
    pub distributed: Distributed,
    pub host: Option<String>,
    pub pid: Option<u32>,
    /// From the start of its first span to the end of its last.
    pub covered: Option<Interval<LocalTime>>,
    pub has_kernels: bool,
    pub uses_gpu: bool,
    /// One for each GPU that is a rank. There is always one, which also has the host's spans.
    pub ranks: Vec<TracedRank>,
    pub operators: Operators,
    pub steps: Vec<Step<LocalTime>>,
    /// These don't name the file.
    pub warnings: Vec<String>,
}

#[derive(Default)]
pub struct TracedRank {
    pub device: Option<String>,
    pub groups: Vec<TracedGroup>,
    pub operations: Vec<TracedOperation>,
    pub spans: LooseSpans,
    pub stream_waits: Vec<StreamWait<LocalTime>>,
}

pub fn read(path: &Path, wanted: Wanted, lists: &RankLists) -> Result<TraceFile> {
    parse::with_trace(&text::map(path)?, |Trace { mut events, about, mut warnings, .. }| {
        let spans = with_possible_times(events.sorted_spans(), &about, &mut warnings);
        let host = HostSide::new(&spans);
        let distributed = Distributed::new(&about, lists);
        let has_kernels = spans.iter().any(|span| span.class == Class::Kernel);
        let reader = RankReader { about: &about, host: &host, distributed: &distributed, lists, wanted };
        let (operators, ranks) = rayon::join(
            || if wanted.operators { operators::gather(&spans, &host) } else { Operators::default() },
            || reader.ranks(&spans, has_kernels, &mut warnings),
        );
        Ok(TraceFile {
            host: host_name(&about),
            pid: spans.iter().copied().find_map(pid),
            covered: spans.iter().map(|span| span.interval).reduce(Interval::hull),
            has_kernels,
            uses_gpu: about.get(USES_GPU).is_some(),
            ranks,
            operators,
            steps: spans.iter().copied().filter_map(step).collect(),
            warnings,
            distributed,
        })
    })
}

pub fn host_name(about: &About) -> Option<String> {
    about.get("host_name").and_then(Raw::text).map(Cow::into_owned)
}

/// The process that made a span, if that is on the host.
pub fn pid(span: &TraceSpan) -> Option<u32> {
    matches!(span.class, Class::Operator | Class::Launch).then(|| span.process.parse().ok())?
}

pub fn step(span: &TraceSpan) -> Option<Step<LocalTime>> {
    if span.class.is_on_gpu() {
        return None;
    }
    let number = span.name.strip_prefix("ProfilerStep#")?.parse().ok()?;
    Some(Step { number, interval: span.interval, on_host: span.interval })
}

pub fn with_possible_times<'a, 'text>(
    mut spans: Vec<&'a mut TraceSpan<'text>>,
    about: &About,
    warnings: &mut Vec<String>,
) -> Vec<&'a TraceSpan<'text>> {
    let strays = timestamps::remove_strays(&mut spans, about.base_time());
    if strays > 0 {
        warnings.push(format!("spans whose timestamp is 0 or far from all others are left out ({strays} in all)"));
    }
    let overlong = if about.get(EXPORTER).is_some() { 0 } else { timestamps::shorten_overlong_kernels(&mut spans) };
    if overlong > 0 {
        warnings.push(format!(
            "kernels that cover later kernels of their own stream have a wrong duration, and are taken to end where the \
             next one starts ({overlong} in all)"
        ));
    }
    spans.into_iter().map(|span| &*span).collect()
}

/// All that a file's ranks have in common.
struct RankReader<'a> {
    about: &'a About<'a>,
    host: &'a HostSide<'a>,
    distributed: &'a Distributed,
    lists: &'a RankLists,
    wanted: Wanted,
}

impl<'a> RankReader<'a> {
    fn ranks(&self, spans: &[&'a TraceSpan<'a>], has_kernels: bool, warnings: &mut Vec<String>) -> Vec<TracedRank> {
        let mut names = KernelNames::default();
        let gpus = devices::split(spans, self.distributed.rank.is_some(), &mut names);
        let mut ranks = Vec::from_iter(gpus.ranks.iter().map(|gpu| self.rank(gpu, &mut names)));
        if ranks.is_empty() {
            ranks.push(TracedRank::default());
        }
        for span in spans {
            if let Some(wait) = self.host.stream_wait(span) {
                let index = gpus.ranks.iter().position(|gpu| gpu.spans[0].process == span.process);
                ranks[index.unwrap_or(0)].stream_waits.push(wait);
            }
        }
        self.host_lanes(spans, has_kernels)
            .add_to(&mut ranks[0].spans, |thread| LooseLane::Host(format!("CPU {thread}")));
        for gpu in &gpus.others {
            let name = gpu.name(self.about).unwrap_or_else(|| "another GPU".to_owned());
            warnings.push(format!(
                "its kernels on {name} don't count for its rank, which communicates or mostly runs on another"
            ));
            let mut lanes = LaneSpans::new(self.wanted);
            for span in &gpu.spans {
                lanes.add(span, None, None);
            }
            lanes.add_to(&mut ranks[0].spans, |stream| LooseLane::Gpu(format!("{name}, stream {stream}")));
        }
        ranks
    }

    fn rank(&self, gpu: &GpuSpans<'a>, names: &mut KernelNames<'a>) -> TracedRank {
        let mut groups = TracedGroups::new(self.distributed, self.lists);
        let GpuOperations { mut operations, copies } = collectives::find(&gpu.spans, self.host, names, &mut groups);
        let lanes = self.gpu_lanes(gpu, &copies, names);
        let computes = |spans: &[LooseSpan]| spans.iter().any(|span| span.activity == Some(Activity::Compute));
        let compute_streams = lanes.by_lane.iter().filter(|(_, spans)| computes(spans));
        let compute_streams = compute_streams.filter_map(|(name, _)| stream_named(name)).collect();
        lost_groups::fill_in(&mut groups, &mut operations, &compute_streams);
        let mut rank =
            TracedRank { device: gpu.name(self.about), groups: groups.all, operations, ..TracedRank::default() };
        lanes.add_to(&mut rank.spans, |stream| LooseLane::Gpu(format!("stream {stream}")));
        rank
    }

    fn gpu_lanes(
        &self,
        gpu: &GpuSpans<'a>,
        operations_copies: &SpanSet<'a>,
        names: &mut KernelNames<'a>,
    ) -> LaneSpans<'a> {
        let mut lanes = LaneSpans::new(self.wanted);
        for &span in &gpu.spans {
            let is_operation = operations_copies.contains(&(span as *const TraceSpan));
            let activity = if is_operation { Some(Activity::Operation) } else { names.activity(span) };
            lanes.add(span, activity, self.host.launch_of(span).map(|launch| launch.interval.start));
        }
        lanes
    }

    /// Without kernels, operators' times on the host stand for their work.
    fn host_lanes(&self, spans: &[&'a TraceSpan<'a>], has_kernels: bool) -> LaneSpans<'a> {
        let mut lanes = LaneSpans::new(self.wanted);
        if has_kernels && !self.wanted.drawn_spans {
            return lanes;
        }
        let gloo_threads =
            FxHashSet::from_iter(spans.iter().filter(|span| is_on_gloo_thread(span)).map(|span| span.thread));
        for span in spans.iter().filter(|span| !span.class.is_on_gpu()) {
            let computes = !has_kernels && span.name.starts_with("aten::") && !gloo_threads.contains(span.thread);
            lanes.add(span, computes.then_some(Activity::Compute), None);
        }
        lanes
    }
}

/// Gloo runs collectives on threads of its own, but sends and receives on the caller's.
fn is_on_gloo_thread(span: &TraceSpan) -> bool {
    span.name.strip_prefix("gloo:").is_some_and(|op| !op.starts_with("send") && !op.starts_with("recv"))
}

/// The spans of some threads or streams, which share their names.
struct LaneSpans<'a> {
    by_lane: FxHashMap<&'a str, Vec<LooseSpan>>,
    names: FxHashMap<&'a str, Arc<str>>,
    keeps_arguments: bool,
}

impl<'a> LaneSpans<'a> {
    fn new(wanted: Wanted) -> LaneSpans<'a> {
        LaneSpans { by_lane: FxHashMap::default(), names: FxHashMap::default(), keeps_arguments: wanted.drawn_spans }
    }

    fn add(&mut self, span: &'a TraceSpan<'a>, activity: Option<Activity>, launched_at: Option<LocalTime>) {
        let has_arguments = self.keeps_arguments && !span.is_damaged && span.arguments.0.starts_with('{');
        self.by_lane.entry(span.lane_name()).or_default().push(LooseSpan {
            name: self.names.entry(&span.name).or_insert_with(|| Arc::from(&*span.name)).clone(),
            interval: span.interval,
            activity,
            launched_at,
            arguments: has_arguments.then(|| span.arguments.0.into()),
        });
    }

    fn add_to(self, loose: &mut LooseSpans, lane: impl Fn(&str) -> LooseLane) {
        for (name, spans) in self.by_lane {
            loose.add_all(lane(name), spans);
        }
    }
}
