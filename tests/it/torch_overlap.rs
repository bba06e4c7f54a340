//! Whether communication still overlaps compute, in the virtual GPU's model of `CUDA_DEVICE_MAX_CONNECTIONS=1`.

use crate::harness::{Job, repository, succeed};
use crate::timeline::Slice;

const ONE_QUEUE: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");
/// PyTorch then records an event with the timing flag before and after each collective.
const TIMING_EVENTS: (&str, &str) = ("TORCH_NCCL_ENABLE_TIMING", "1");
const UNDER_CCLSCOPE: [&str; 6] = ["cclscope", "run", "-o", "capture", "--hooks", "--"];

/// The job's kernels end in one of these orders. The first all-reduce only connects the ranks.
const OVERLAPPED: [&str; 5] = ["all-reduce", "compute", "all-reduce", "compute", "all-reduce"];
const SERIALIZED: [&str; 5] = ["all-reduce", "all-reduce", "compute", "all-reduce", "compute"];

/// How many seconds rank 0 waits for its compute kernel. If that overlaps, the wait ends as soon as it has run.
const UNTIL_IT_RUNS: &str = "60";
const LONG_ENOUGH_TO_RUN: &str = "1";

/// What the streams of rank 0's GPU did, such as `end spin_kernel`.
struct GpuLog(Vec<String>);

impl GpuLog {
    fn of(job: &Job, wrapper: &[&str], variables: &[(&str, &str)], patience: &str) -> GpuLog {
        let mut command = job.torch(None);
        command.envs(variables.iter().copied()).env("VGPU_LOG", job.path("gpu.log")).args(wrapper);
        command.args(["torchrun", "--nproc-per-node=2"]).arg(repository("tests/programs/torch/overlap.py"));
        succeed(command.arg(patience));
        let mut lines = Vec::new();
        for line in std::fs::read_to_string(job.path("gpu.log")).unwrap().lines() {
            if let [_pid, "0", what] = line.splitn(3, ' ').collect::<Vec<_>>()[..] {
                lines.push(what.to_owned());
            }
        }
        GpuLog(lines)
    }

    /// In the order in which they ended.
    fn kernels(&self) -> Vec<&str> {
        let mut kernels = Vec::new();
        for name in self.0.iter().filter_map(|line| line.strip_prefix("end ")) {
            kernels.push(match name {
                "spin_kernel" => "compute",
                _ if name.contains("ncclKernel") => "all-reduce",
                _ => name,
            });
        }
        kernels
    }

    fn timing_events(&self) -> usize {
        self.0.iter().filter(|line| *line == "event timing").count()
    }
}

#[test]
fn with_one_queue_communication_overlaps_compute() {
    let log = GpuLog::of(&Job::new(), &[], &[ONE_QUEUE], UNTIL_IT_RUNS);
    assert_eq!(log.kernels(), OVERLAPPED);
    assert_eq!(log.timing_events(), 0);
}

#[test]
fn timing_events_end_the_overlap_only_with_one_queue() {
    let log = GpuLog::of(&Job::new(), &[], &[ONE_QUEUE, TIMING_EVENTS], LONG_ENOUGH_TO_RUN);
    // PyTorch times only the call that runs on the group's own stream.
    assert_eq!(log.kernels()[..3], SERIALIZED[..3]);

    let log = GpuLog::of(&Job::new(), &[], &[TIMING_EVENTS], UNTIL_IT_RUNS);
    assert_eq!(log.kernels(), OVERLAPPED);
    assert!(log.timing_events() > 0);
}

/// Within the error bounds of their polled times.
fn may_start_before_end(starting: &Slice, ending: &Slice) -> bool {
    let error_us = starting.args["start_error_us"].as_f64().unwrap() + ending.args["end_error_us"].as_f64().unwrap();
    starting.start - ending.end < (error_us * 1e3) as i64
}

#[test]
fn with_one_queue_the_defaults_keep_the_overlap_and_add_no_kernel_and_no_timing_event() {
    let job = Job::new();
    let log = GpuLog::of(&job, &UNDER_CCLSCOPE, &[ONE_QUEUE], UNTIL_IT_RUNS);
    assert_eq!(log.kernels(), OVERLAPPED);
    assert_eq!(log.timing_events(), 0);

    // Everything still has its times on the GPU, and they show the overlap.
    let timeline = job.timeline();
    let collectives = timeline.of_rank(0, "collective");
    assert_eq!(collectives.len(), 3);
    let mut on_streams = timeline.of_rank(0, "user");
    on_streams.retain(|span| span.lane.starts_with("GPU stream"));
    assert_eq!(on_streams.iter().filter(|span| span.name == "communicate").count(), 1);
    on_streams.retain(|span| span.name == "compute");
    assert_eq!(on_streams.len(), 2);
    for (collective, compute) in collectives[1..].iter().zip(on_streams) {
        assert!(may_start_before_end(compute, collective), "{compute:?} {collective:?}");
        assert!(may_start_before_end(collective, compute), "{compute:?} {collective:?}");
    }
}

#[test]
fn with_one_queue_stamp_kernels_end_the_overlap() {
    let job = Job::new();
    let log = GpuLog::of(&job, &UNDER_CCLSCOPE, &[ONE_QUEUE, ("CCLSCOPE_TIMING", "stream")], LONG_ENOUGH_TO_RUN);
    let mut kernels = log.kernels();
    assert!(kernels.iter().any(|name| name.contains("stamp")), "{kernels:?}");
    kernels.retain(|name| SERIALIZED.contains(name));
    assert_eq!(kernels, SERIALIZED);
}
