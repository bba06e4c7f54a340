//! Jobs of PyTorch's CUDA build with real NCCL, on the virtual GPU. Each runs without cclscope and with it: the results
//! must be equal, and the capture must have the calls that NCCL itself has logged.

use crate::harness::{Job, Ran, cclscope, first_stock_nccl, repository, run, succeed};
use crate::timeline::{Slice, Timeline};
use crate::torch_calls;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::PathBuf;

const ONE_QUEUE: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");
/// With no window, times come from the polled events alone, as they do for most of a long job.
const NO_WINDOWS: [(&str, &str); 2] = [("CCLSCOPE_FIRST_WINDOW", "0"), ("CCLSCOPE_WINDOW", "0")];

#[derive(Default)]
struct Case<'a> {
    /// A file of tests/programs/torch, and its arguments.
    script: &'a str,
    ranks: usize,
    /// `None` is the packaged library.
    nccl: Option<PathBuf>,
    variables: &'a [(&'a str, &'a str)],
    torchrun_options: &'a [&'a str],
    hooks: bool,
    exit_status: i32,
}

impl Case<'_> {
    fn packaged(script: &str, ranks: usize) -> Case<'_> {
        Case { script, ranks, ..Case::default() }
    }

    fn by_hand(script: &str, ranks: usize) -> Case<'_> {
        Case { script, ranks, nccl: Some(first_stock_nccl()), ..Case::default() }
    }

    #[track_caller]
    fn launch(&self, job: &Job, recorded: bool) -> Ran {
        let mut command = job.torch(self.nccl.as_deref());
        command.env("VGPU_STRICT", "1").envs(self.variables.iter().copied());
        if recorded {
            torch_calls::ask_for_logs(&mut command, job);
            command.args(["cclscope", "run", "-o", "capture"]).args(self.hooks.then_some("--hooks")).arg("--");
        }
        command.arg("torchrun").arg(format!("--nproc-per-node={}", self.ranks)).args(self.torchrun_options);
        let mut words = self.script.split(' ');
        let ran = run(command.arg(repository("tests/programs/torch").join(words.next().unwrap())).args(words));
        assert_eq!(ran.code, Some(self.exit_status), "{command:?}\n{}\n{}", ran.stdout, ran.stderr);
        ran
    }

    /// Returns the job that was recorded, and what it printed.
    #[track_caller]
    fn run_both_ways(&self) -> (Job, Ran) {
        let plain = self.launch(&Job::new(), false);
        let job = Job::new();
        let recorded = self.launch(&job, true);
        assert_eq!(results(&plain).len(), self.ranks, "{}", plain.stdout);
        assert_eq!(results(&recorded), results(&plain));
        (job, recorded)
    }

    /// Of a job that ends well.
    #[track_caller]
    fn timeline(&self) -> Timeline {
        let (job, _) = self.run_both_ways();
        let timeline = job.timeline();
        timeline.assert_whole();
        assert_eq!(torch_calls::captured(&[&timeline]), torch_calls::logged(&job));
        assert_each_call_has_gpu_times(&timeline);
        assert_no_receive_ends_before_its_send_starts(&timeline);
        timeline
    }
}

/// What each rank says at its end: a digest of its tensors, and the GPUs on which it has a context.
fn results(ran: &Ran) -> Vec<&str> {
    let mut lines: Vec<&str> = ran.stdout.lines().filter(|line| line.starts_with("rank ")).collect();
    lines.sort();
    lines
}

fn is_same_operation(one: &Slice, other: &Slice) -> bool {
    one.rank == other.rank && ["comm", "op", "seq", "peer"].iter().all(|key| one.args[key] == other.args[key])
}

/// In nanoseconds, how far a rank's GPU times may be from its host's. Polled times are the host's own.
fn clock_error(timeline: &Timeline, slice: &Slice) -> i64 {
    if slice.args["timed_by"] == "polled" {
        return 0;
    }
    let errors = timeline.metadata["gpu_clock_errors"].as_array().unwrap();
    let micros = errors.iter().find(|error| error["rank"] == slice.rank).and_then(|error| error["us"].as_f64());
    (micros.unwrap_or_else(|| panic!("{slice:?} has no bound in {errors:?}")) * 1000.0).ceil() as i64
}

#[track_caller]
fn assert_each_call_has_gpu_times(timeline: &Timeline) {
    let on_gpu = timeline.of("collective");
    let calls = timeline.of("call");
    for call in &calls {
        let found = on_gpu.iter().find(|slice| is_same_operation(slice, call));
        let found = found.unwrap_or_else(|| panic!("{call:?} has no GPU times"));
        assert!(found.end + clock_error(timeline, found) >= call.start, "{found:?} ends before {call:?}");
    }
    let later_replays = on_gpu.iter().filter(|slice| slice.args["replay"].as_u64() > Some(0)).count();
    assert_eq!(on_gpu.len(), calls.len() + later_replays);
}

#[track_caller]
fn assert_no_receive_ends_before_its_send_starts(timeline: &Timeline) {
    for receive in operations(timeline, "recv") {
        let is_its_send = |send: &&Slice| {
            let same_message = ["comm", "seq", "bytes"].iter().all(|key| send.args[key] == receive.args[key]);
            same_message && send.rank == receive.number("peer") && send.number("peer") == receive.rank
        };
        let send = operations(timeline, "send").into_iter().find(is_its_send).unwrap();
        let error = clock_error(timeline, send) + clock_error(timeline, receive);
        // An empty message has nothing to wait for.
        assert!(receive.number("bytes") == 0 || send.start <= receive.end + error, "{receive:?} ends before {send:?}");
    }
}

/// As they ran on the GPUs.
fn operations<'a>(timeline: &'a Timeline, operation: &str) -> Vec<&'a Slice> {
    timeline.of("collective").into_iter().filter(|slice| slice.args["op"] == operation).collect()
}

/// One argument of each of a rank's operations on the GPU.
fn column(timeline: &Timeline, rank: u64, key: &str) -> Value {
    let mut slices = timeline.of_rank(rank, "collective");
    slices.sort_by_key(|slice| slice.end);
    slices.iter().map(|slice| slice.args[key].clone()).collect()
}

/// How many of the operations were called inside a span of the hooks with this name.
fn count_within(timeline: &Timeline, span: &str) -> usize {
    let is_within = |slice: &&Slice| slice.args["within"].as_str().is_some_and(|spans| spans.contains(span));
    timeline.of("collective").into_iter().filter(is_within).count()
}

#[test]
fn the_report_names_a_rank_that_turns_slow_after_the_first_window() {
    let job = Job::new();
    let mut command = job.torch(None);
    // The script's healthy steps take at least 2 seconds.
    command.envs([ONE_QUEUE, ("CCLSCOPE_FIRST_WINDOW", "1"), ("VGPU_STRICT", "1")]);
    command.args(["cclscope", "run", "-o", "capture", "--", "torchrun", "--nproc-per-node", "4"]);
    succeed(command.arg(repository("tests/programs/torch/train.py")));

    let text = succeed(cclscope(["report", "capture"]).current_dir(job.path(""))).stdout;
    assert!(text.to_lowercase().contains("rank 2"), "{text}");
    job.report().assert_finds(&[("straggler", &[2])]);
    assert_each_call_has_gpu_times(&job.timeline());
}

#[test]
fn all_reduces_are_recorded() {
    let timeline = Case { variables: &NO_WINDOWS, ..Case::packaged("collectives.py all_reduce", 2) }.timeline();
    assert_eq!(column(&timeline, 1, "bytes"), json!([4, 1024, 16384, 16384, 262144]));
}

#[test]
fn ddp_is_recorded() {
    let timeline = Case { hooks: true, variables: &[ONE_QUEUE], ..Case::packaged("training.py ddp", 2) }.timeline();
    // On each rank, the first of the four steps has one bucket, and the others have one for each of the three layers.
    assert_eq!(count_within(&timeline, "backward-compute"), 2 * (1 + 3 * 3));
}

#[test]
fn fsdp2_is_recorded() {
    let timeline = Case { hooks: true, ..Case::packaged("training.py fsdp", 2) }.timeline();
    // Each rank has four steps and three layers.
    assert_eq!(operations(&timeline, "reduce_scatter").len(), 2 * 4 * 3);
}

fn assert_sub_groups(variables: &[(&str, &str)]) {
    let timeline = Case { variables, ..Case::by_hand("collectives.py sub_groups", 4) }.timeline();
    let members = |bytes: u64| {
        let mut slices = operations(&timeline, "all_reduce");
        slices.retain(|slice| slice.number("bytes") == bytes);
        let communicator = &slices.iter().find(|slice| slice.rank == 0).unwrap().args["comm"];
        let sharing = slices.iter().filter(|slice| &slice.args["comm"] == communicator);
        sharing.map(|slice| slice.rank).collect::<BTreeSet<_>>()
    };
    // The job's first all-reduce is among the even ranks, and its second among neighbours.
    assert_eq!(members(400), BTreeSet::from([0, 2]));
    assert_eq!(members(440), BTreeSet::from([0, 1]));
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn sub_groups_are_recorded() {
    assert_sub_groups(&[]);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn non_blocking_communicators_are_recorded() {
    assert_sub_groups(&[("TORCH_NCCL_USE_COMM_NONBLOCKING", "1"), ONE_QUEUE]);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn each_replay_of_a_cuda_graph_is_recorded() {
    let timeline = Case::by_hand("collectives.py graph", 2).timeline();
    assert_eq!(column(&timeline, 0, "bytes"), json!([64, 1024, 256, 1024, 256, 1024, 256, 128]));
    assert_eq!(column(&timeline, 0, "replay"), json!([null, 0, 0, 1, 1, 2, 2, null]));
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn with_one_queue_the_operations_around_a_cuda_graph_have_gpu_times() {
    let (job, _) = Case { variables: &[ONE_QUEUE], ..Case::by_hand("collectives.py graph", 2) }.run_both_ways();
    let timeline = job.timeline();
    timeline.assert_warns("the replays of graphs are not recorded");
    assert_eq!(torch_calls::captured(&[&timeline]), torch_calls::logged(&job));
    assert_eq!(column(&timeline, 0, "bytes"), json!([64, 128]));
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn calls_through_ctypes_are_recorded() {
    let timeline = Case::by_hand("through_ctypes.py", 2).timeline();
    assert_eq!(column(&timeline, 1, "bytes"), json!([2048, 512, 1024, 1024, 1024]));
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn with_one_queue_an_all_to_all_of_experts_does_not_end_the_gpu_times() {
    let timeline = Case { variables: &[ONE_QUEUE], ..Case::by_hand("collectives.py experts", 4) }.timeline();
    // On each rank, each of the four steps ends with an all-reduce.
    assert_eq!(operations(&timeline, "all_reduce").len(), 4 * 4);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn a_restart_is_a_second_attempt() {
    let case = Case { torchrun_options: &["--max-restarts=1"], ..Case::by_hand("collectives.py restart", 2) };
    let (job, _) = case.run_both_ways();
    let first = job.timeline_with(&["--attempt=1"]);
    let second = job.timeline();
    assert_eq!(torch_calls::captured(&[&first, &second]), torch_calls::logged(&job));
    assert_eq!(column(&first, 1, "bytes"), json!([1024, 1024]));
    assert_eq!(column(&second, 1, "bytes"), json!([2048, 2048, 2048, 2048]));
    assert_each_call_has_gpu_times(&second);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn after_the_watchdogs_timeout_the_report_names_the_rank_that_never_came() {
    // The watchdog would wait a minute for its dump before it ends the process.
    let variables = &[("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000")];
    let (job, ran) = Case { variables, exit_status: 1, ..Case::by_hand("collectives.py timeout", 2) }.run_both_ways();
    assert!(ran.stderr.contains("Watchdog caught collective operation timeout"), "{}", ran.stderr);
    assert_eq!(torch_calls::captured(&[&job.timeline()]), torch_calls::logged(&job));
    job.report().assert_finds(&[("stalled", &[1]), ("hang", &[1])]);
}

fn megatron(script: &str) -> Timeline {
    Case { hooks: true, variables: &[ONE_QUEUE], ..Case::by_hand(script, 4) }.timeline()
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn megatron_with_tensor_and_pipeline_parallelism_is_recorded() {
    let timeline = megatron("megatron_job.py 2 2 1 1");
    // In each of four steps, each rank receives the activations or the gradients of four microbatches.
    let mut receives = operations(&timeline, "recv");
    receives.retain(|receive| receive.number("bytes") == 2048);
    assert_eq!(receives.len(), 4 * 4 * 4);
    assert!(count_within(&timeline, "tp-allreduce") >= 4 * 4 * 4);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn megatron_with_context_and_expert_parallelism_is_recorded() {
    let timeline = megatron("megatron_job.py 1 1 2 2");
    // A microbatch's forward pass has one all-to-all for the context and two for the experts, and so has its backward.
    let for_context = count_within(&timeline, "cp-alltoall");
    assert!(for_context > 0);
    assert_eq!(count_within(&timeline, "ep-alltoall"), 2 * for_context);
    // In each step, each rank reduces two buffers: the dense weights' and the experts'. Each has an optimizer of its
    // own, and each optimizer gathers both.
    assert_eq!(count_within(&timeline, "grads-reduce-scatter"), 4 * 4 * 2);
    assert_eq!(count_within(&timeline, "params-all-gather"), 4 * 4 * 2 * 2);
}
