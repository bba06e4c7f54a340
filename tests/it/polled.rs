//! The timing that is always on, under the packaged NCCL on the virtual GPU.

use crate::harness::{Backend, Job, assert_warnings, built, program, succeed};
use crate::stock::{assert_job, c_job, rows};
use crate::timeline::{Slice, Timeline};
use std::process::Command;

pub const ONE_QUEUE: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");
const NO_WINDOWS: [(&str, &str); 2] = [("CCLSCOPE_FIRST_WINDOW", "0"), ("CCLSCOPE_WINDOW", "0")];
const MS: i64 = 1_000_000;

fn error(slice: &Slice, key: &str) -> i64 {
    slice.number(key) as i64 * 1000
}

/// Each operation is polled and begins after its call, and none ends before a rank that it needs has begun.
#[track_caller]
pub fn assert_polled_and_causal(timeline: &Timeline) {
    let operations = timeline.of("collective");
    let is_same = |a: &Slice, b: &Slice| a.args["comm"] == b.args["comm"] && a.args["seq"] == b.args["seq"];
    for &slice in &operations {
        assert_eq!(slice.args["timed_by"], "polled", "{slice:?}");
        assert!(error(slice, "start_error_us") > 0 && error(slice, "end_error_us") > 0);
        let is_needed = |other: &&&Slice| match slice.name.as_str() {
            "all_reduce" => other.name == "all_reduce",
            "recv" => other.name == "send" && other.rank == slice.number("peer") && other.number("peer") == slice.rank,
            _ => false,
        };
        for other in operations.iter().filter(is_needed).filter(|other| is_same(slice, other)) {
            assert!(other.start <= slice.end, "{slice:?} ends before {other:?}");
        }
    }
}

fn steps(job: &Job, case: &str) -> Command {
    let mut command = job.preloaded(None);
    command.arg(program("steps.cc", Backend::Cuda)).arg(case);
    command
}

#[test]
fn every_operation_is_timed_between_windows_and_with_one_queue() {
    for variables in [&NO_WINDOWS[..], &[ONE_QUEUE]] {
        let job = Job::new();
        let timeline = job.whole_timeline(c_job(&job, None).envs(variables.iter().copied()));
        assert_job(&timeline, &["call", "collective"]);
        assert_polled_and_causal(&timeline);
        assert!(timeline.has_note("Operations that were timed by polling: 20.") && timeline.arrows == 10);
        timeline.assert_opens();
    }
}

#[test]
fn with_one_queue_the_defaults_launch_no_kernel_and_record_no_timing_event() {
    let job = Job::new();
    succeed(steps(&job, "run-ahead").envs([ONE_QUEUE]).env("VGPU_LOG", job.path("log")));
    let log = std::fs::read_to_string(job.path("log")).unwrap();
    assert!(log.contains("event plain") && !log.contains("event timing") && !log.contains("cclscope"), "{log}");
}

#[test]
fn an_all_to_all_with_one_queue_is_timed_like_all_else() {
    let job = Job::new();
    let mut command = job.preloaded(None);
    command.arg(built("samples/nccl_sweep-cuda")).envs([ONE_QUEUE]);
    command.args(["--ranks=2", "--iterations=2", "--ops=all_to_all,all_reduce", "--min=4096", "--max=4096"]);
    let timeline = job.whole_timeline(&mut command);
    assert_eq!(rows(&timeline, 0, "collective"), rows(&timeline, 0, "call"));
    assert!(!timeline.named("recv").is_empty());
    assert_polled_and_causal(&timeline);
}

#[test]
fn the_stamped_times_lie_within_the_bounds_of_the_polled_ones() {
    let job = Job::new();
    let timeline = job.whole_timeline(job.preloaded_case(None, "steps", 2).env("CCLSCOPE_TIMING", "stream,polled"));
    let clocks = timeline.metadata["gpu_clock_errors"].as_array().unwrap();
    let slack = clocks.iter().map(|rank| rank["us"].as_f64().unwrap()).fold(2.0, f64::max);
    assert_eq!(timeline.of("collective").len(), 24);
    for slice in timeline.of("collective") {
        let micros = |key: &str| slice.args[key].as_f64().unwrap();
        // The stamps are inside the events, so a busy stream may put any time between the two.
        assert!(micros("polled_start_us") <= slack && micros("polled_end_us") >= -slack, "{slice:?}");
        assert!(micros("polled_start_error_us") > 0.0 && slice.args["timed_by"] == "stream");
    }
    assert!(timeline.of("collective").iter().any(|slice| slice.args["polled_start_us"].as_f64() < Some(0.0)));
}

#[test]
fn a_late_rank_and_a_hang_are_found_between_windows() {
    let job = Job::new();
    succeed(job.preloaded_case(None, "steps", 2).envs(NO_WINDOWS).env("LATE_RANK", "1"));
    job.report().assert_finds(&[("straggler", &[1])]);
    let job = Job::new();
    succeed(job.preloaded_case(None, "hang", 2).envs(NO_WINDOWS));
    assert_eq!(rows(&job.timeline(), 0, "collective"), [("all_reduce", 0, 1024), ("all_reduce (unfinished)", 1, 1024)]);
    job.report().assert_finds(&[("stalled", &[1]), ("hang", &[1])]);
}

#[test]
fn a_backlog_a_non_blocking_communicator_and_two_gpus_in_a_process_are_polled() {
    for (case, ranks, count) in [("unsynchronised", 2, 4000), ("non-blocking", 2, 4), ("one-process", 1, 2)] {
        let job = Job::new();
        let timeline = job.whole_timeline(job.preloaded_case(None, case, ranks).envs(NO_WINDOWS));
        assert_eq!(timeline.of("collective").len(), count, "{case}");
        assert_polled_and_causal(&timeline);
    }
}

#[test]
fn the_last_operation_before_a_destroy_is_timed_however_slow_the_polling() {
    let job = Job::new();
    let timeline = job
        .whole_timeline(job.preloaded_case(None, "many-comms", 1).envs(NO_WINDOWS).env("CCLSCOPE_POLL_US", "100000"));
    assert_eq!(timeline.of("collective").len(), 100);
}

#[test]
fn polling_does_not_spoil_a_capture() {
    let job = Job::new();
    let timeline = job.whole_timeline(steps(&job, "capture-while-pending").envs(NO_WINDOWS));
    assert_eq!(rows(&timeline, 0, "collective"), [("all_reduce", 0, 4)]);
}

#[test]
fn steps_and_spans_have_the_streams_time_when_the_host_runs_ahead() {
    let job = Job::new();
    let timeline = job.whole_timeline(steps(&job, "run-ahead").envs([ONE_QUEUE]));
    let spans: Vec<_> = timeline.named("compute").into_iter().filter(|slice| slice.lane.ends_with("polled")).collect();
    assert_eq!((spans.len(), timeline.of("step").len()), (4, 4));
    for (span, step) in spans.into_iter().zip(timeline.of("step")) {
        let slack = error(span, "start_error_us") + error(span, "end_error_us") + error(step, "start_error_us");
        assert!(span.nanos() + slack >= 200 * MS && step.nanos() + slack >= 200 * MS, "{span:?} {step:?}");
        assert!(step.start <= span.start && span.end <= step.end, "{span:?} {step:?}");
    }
}

#[test]
fn the_first_window_begins_anew_at_the_first_step_the_first_graph_or_the_hundredth_call() {
    for case in ["late-step", "late-graph", "late-calls"] {
        let job = Job::new();
        let timeline = job.whole_timeline(steps(&job, case).envs([("CCLSCOPE_FIRST_WINDOW", "1"), NO_WINDOWS[1]]));
        let timed_by = |elements: u64| {
            let slices = timeline.of("collective").into_iter().filter(|slice| slice.number("bytes") == 4 * elements);
            slices.map(|slice| slice.args["timed_by"].as_str().unwrap()).collect::<Vec<_>>()
        };
        assert_eq!([1, 2, 3].map(timed_by), [["stream"], ["polled"], ["stream"]], "{case}");
        assert!(case != "late-graph" || timed_by(4) == ["stream"; 2]);
    }
}

#[test]
fn with_one_queue_a_graph_is_said_to_stay_unseen_unless_stamps_are_asked_for() {
    let job = Job::new();
    assert_warnings(&succeed(job.preloaded_case(None, "replays", 2).envs([ONE_QUEUE])), 2, "CCLSCOPE_TIMING=stream");
    assert_eq!(job.timeline().of("collective").len(), 2);
    let job = Job::new();
    let timeline =
        job.whole_timeline(job.preloaded_case(None, "replays", 2).envs([ONE_QUEUE, ("CCLSCOPE_TIMING", "stream")]));
    assert_eq!(timeline.of("collective").len(), 202);
}
