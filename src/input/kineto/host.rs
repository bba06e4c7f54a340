//! The host's side of the GPU's work: launches, the annotations around them, and waits between streams.

use super::calls::{CallKind, HostCall, HostCalls};
use super::event::{Class, TraceSpan};
use crate::model::{LocalTime, StreamId, StreamWait, ThreadId};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct HostSide<'a> {
    pub calls: HostCalls<'a>,
    launches_by_correlation: FxHashMap<u64, &'a TraceSpan<'a>>,
    /// When each thread launched kernels, in order.
    kernel_launches: FxHashMap<&'a str, Vec<LocalTime>>,
}

impl<'a> HostSide<'a> {
    pub fn new(spans: &[&'a TraceSpan<'a>]) -> HostSide<'a> {
        let mut host = HostSide::default();
        for span in spans.iter().filter(|span| !span.class.is_on_gpu()) {
            if span.class != Class::Launch {
                host.calls.add(span);
                continue;
            }
            if let Some(correlation) = span.correlation {
                host.launches_by_correlation.insert(correlation, span);
            }
            if span.name.contains("LaunchKernel") || is_graph_launch(span) {
                host.kernel_launches.entry(span.thread).or_default().push(span.interval.start);
            }
        }
        host
    }

    /// The call of CUDA or HIP that put something on a stream.
    pub fn launch_of(&self, on_stream: &TraceSpan) -> Option<&'a TraceSpan<'a>> {
        self.launches_by_correlation.get(&on_stream.correlation?).copied()
    }

    /// Innermost first. The calls that made a graph's kernels are long past, and those around its launch say nothing of them.
    pub fn calls_around_launch(&self, on_stream: &TraceSpan) -> Vec<&HostCall<'a>> {
        match self.launch_of(on_stream) {
            Some(launch) if is_graph_launch(launch) => Vec::new(),
            Some(launch) => self.calls.around(launch),
            None => self.calls.linked_with(on_stream).map(|call| self.calls.around(call.span)).unwrap_or_default(),
        }
    }

    /// The descriptions of collectives between a launch and its thread's previous launch of a kernel, the latest first.
    pub fn records_since_previous_kernel(
        &self,
        launch: &TraceSpan,
    ) -> impl Iterator<Item = &HostCall<'a>> + use<'_, 'a> {
        let time = launch.interval.start;
        let launches = self.kernel_launches.get(launch.thread).map_or(&[][..], Vec::as_slice);
        let previous = launches[..launches.partition_point(|&other| other < time)].last().copied();
        let calls = self.calls.begun_by(launch.thread, time);
        let since = calls.take_while(move |call| Some(call.span.interval.start) > previous);
        since.filter(|call| call.kind == CallKind::Parameters)
    }

    /// A trace has these spans if the profiler had `enable_cuda_sync_events`. Kineto writes -1 for the stream and the
    /// call of an event that it didn't see being recorded, and such a wait is left out.
    pub fn stream_wait(&self, span: &TraceSpan) -> Option<StreamWait<LocalTime>> {
        if span.name != "Stream Wait Event" {
            return None;
        }
        let awaited = span.arguments.member("wait_on_stream")?.whole()?;
        let record = span.arguments.member("wait_on_cuda_event_record_corr_id")?.whole()?;
        Some(StreamWait {
            waiting: stream_of(span)?,
            awaited: StreamId::new(awaited.try_into().ok()?),
            recorded: self.launches_by_correlation.get(&record)?.interval.start,
            requested: self.launch_of(span).unwrap_or(span).interval.start,
        })
    }
}

pub fn is_graph_launch(launch: &TraceSpan) -> bool {
    launch.name.contains("GraphLaunch")
}

/// For a span on a stream.
pub fn stream_of(span: &TraceSpan) -> Option<StreamId> {
    stream_named(span.lane_name())
}

pub fn stream_named(lane_name: &str) -> Option<StreamId> {
    lane_name.parse().ok().map(StreamId::new)
}

/// For a span on the host. Some versions write a thread's address, whose low bits still tell the threads apart.
pub fn thread_of(span: &TraceSpan) -> Option<ThreadId> {
    span.thread.parse::<i64>().ok().map(|id| ThreadId::new(id as u32))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::kineto::parse::parse;

    #[test]
    fn a_wait_has_the_times_of_its_two_calls_unless_its_record_is_unknown() {
        let mut trace = parse(
            r#"[
            {"ph": "X", "cat": "cuda_runtime", "name": "cudaEventRecord", "tid": 90, "ts": 1, "dur": 1,
             "args": {"correlation": 11}},
            {"ph": "X", "cat": "cuda_runtime", "name": "cudaStreamWaitEvent", "tid": 90, "ts": 3, "dur": 1,
             "args": {"correlation": 12}},
            {"ph": "X", "cat": "cuda_sync", "name": "Stream Wait Event", "tid": 20, "ts": 4, "dur": 1,
             "args": {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 11, "correlation": 12}},
            {"ph": "X", "cat": "cuda_sync", "name": "Stream Wait Event", "tid": 20, "ts": 6, "dur": 1,
             "args": {"wait_on_stream": -1, "wait_on_cuda_event_record_corr_id": -1, "correlation": 13}}]"#,
        )
        .unwrap();
        let spans = Vec::from_iter(trace.events.sorted_spans().into_iter().map(|span| &*span));
        let host = HostSide::new(&spans);
        let expected = StreamWait {
            waiting: StreamId::new(20),
            awaited: StreamId::new(7),
            recorded: LocalTime(1000),
            requested: LocalTime(3000),
        };
        assert_eq!(Vec::from_iter(spans.iter().filter_map(|span| host.stream_wait(span))), [expected]);
        assert_eq!(host.launch_of(spans[2]).and_then(thread_of), Some(ThreadId::new(90)));
    }
}
