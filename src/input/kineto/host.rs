//! The host's side of the GPU's work: launches, the annotations around them, and waits between streams.

use super::event::{Class, TraceSpan};
use crate::model::{LocalTime, StreamId, StreamWait, ThreadId};
use rustc_hash::FxHashMap;

/// The annotation in which PyTorch describes a collective. The others are called `nccl:all_reduce` and so on.
pub const PARAMETERS_ANNOTATION: &str = "record_param_comms";
/// The annotations around a launch are among so many that began last before it.
const NEAREST_ANNOTATIONS: usize = 4;

#[derive(Default)]
pub struct HostSide<'a> {
    launches_by_correlation: FxHashMap<u64, &'a TraceSpan<'a>>,
    /// Each thread's are in order of their start.
    annotations_by_thread: FxHashMap<&'a str, Vec<&'a TraceSpan<'a>>>,
    annotations_by_external_id: FxHashMap<u64, &'a TraceSpan<'a>>,
}

impl<'a> HostSide<'a> {
    pub fn new(spans: &[&'a TraceSpan<'a>]) -> HostSide<'a> {
        let mut host = HostSide::default();
        for span in spans.iter().filter(|span| !span.class.is_on_gpu()) {
            if span.class == Class::Launch {
                if let Some(correlation) = span.correlation {
                    host.launches_by_correlation.insert(correlation, span);
                }
            } else if span.name.starts_with("nccl:") || span.name == PARAMETERS_ANNOTATION {
                host.annotations_by_thread.entry(span.thread).or_default().push(span);
                if let Some(id) = span.external_id() {
                    host.annotations_by_external_id.insert(id, span);
                }
            }
        }
        host
    }

    /// The call of CUDA or HIP that put something on a stream.
    pub fn launch_of(&self, on_stream: &TraceSpan) -> Option<&'a TraceSpan<'a>> {
        self.launches_by_correlation.get(&on_stream.correlation?).copied()
    }

    /// For a trace that lacks a kernel's launch.
    pub fn annotation_of(&self, kernel: &TraceSpan) -> Option<&'a TraceSpan<'a>> {
        self.annotations_by_external_id.get(&kernel.external_id()?).copied()
    }

    /// Innermost first.
    pub fn annotations_around(&self, launch: &TraceSpan) -> Vec<&'a TraceSpan<'a>> {
        let Some(all) = self.annotations_by_thread.get(launch.thread) else { return Vec::new() };
        let time = launch.interval.start;
        let begun = &all[..all.partition_point(|annotation| annotation.interval.start <= time)];
        let nearest = begun.iter().rev().take(NEAREST_ANNOTATIONS);
        nearest.copied().filter(|annotation| time <= annotation.interval.end).collect()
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
            awaited: StreamId(awaited.try_into().ok()?),
            recorded: self.launches_by_correlation.get(&record)?.interval.start,
            requested: self.launch_of(span).unwrap_or(span).interval.start,
        })
    }
}

/// For a span on a stream.
pub fn stream_of(span: &TraceSpan) -> Option<StreamId> {
    span.lane_name().parse().ok().map(StreamId)
}

/// For a span on the host. Some versions write a thread's address, whose low bits still tell the threads apart.
pub fn thread_of(span: &TraceSpan) -> Option<ThreadId> {
    span.thread.parse::<i64>().ok().map(|id| ThreadId(id as u32))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::kineto::parse::parse;

    #[test]
    fn a_wait_has_the_times_of_its_two_calls_unless_its_record_is_unknown() {
        let trace = parse(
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
        let spans = trace.sorted_spans();
        let host = HostSide::new(&spans);
        let expected = StreamWait {
            waiting: StreamId(20),
            awaited: StreamId(7),
            recorded: LocalTime(1000),
            requested: LocalTime(3000),
        };
        assert_eq!(Vec::from_iter(spans.iter().filter_map(|span| host.stream_wait(span))), [expected]);
        assert_eq!(host.launch_of(spans[2]).and_then(thread_of), Some(ThreadId(90)));
    }
}
