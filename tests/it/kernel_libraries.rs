//! The hooks for libraries with kernels of their own: DeepEP, and the all-reduces of vLLM and SGLang. The kernels are
//! stand-ins on the virtual GPU. In CI the Python classes are too, and by hand they are those of releases.

use crate::harness::{Job, Ran, by_hand, repository, succeed};
use crate::report::Report;
use crate::timeline::{Slice, Timeline};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Each stand-in kernel runs for 2 ms, by a clock that may be a little off.
const LEAST_KERNEL_NANOS: i64 = 1_900_000;
/// Of moe.py: a token in bfloat16, and a rank's own tokens.
const TOKEN_BYTES: u64 = 256;
const OWN_BYTES: u64 = 16 * TOKEN_BYTES;
/// What rank 1 receives in `moe.py forms`.
const RECEIVED_BYTES: u64 = 21 * TOKEN_BYTES;

fn programs(path: &str) -> PathBuf {
    repository("tests/programs/kernel_libraries").join(path)
}

fn on_virtual_gpu(job: &Job, python_path: &[&Path]) -> Command {
    let mut command = job.torch(None);
    command.env("PYTHONPATH", std::env::join_paths(python_path).unwrap()).env("VGPU_STRICT", "1");
    command
}

/// `script` has its arguments, and imports the libraries from `tree`.
#[track_caller]
fn record(tree: &Path, script: &str) -> (Job, Ran) {
    let job = Job::new();
    let mut command = on_virtual_gpu(&job, &[tree]);
    let mut words = script.split(' ');
    command.args(["cclscope", "run", "-o", "capture", "--hooks", "--", "python"]).arg(programs(words.next().unwrap()));
    let ran = succeed(command.args(words));
    (job, ran)
}

#[track_caller]
fn record_stand_ins(script: &str) -> (Job, Ran) {
    record(&programs("stand_ins"), script)
}

fn what_ran(ran: &Ran) -> Vec<&str> {
    ran.stdout.lines().filter_map(|line| line.strip_prefix("ran ")).collect()
}

fn trees(variable: &str) -> Vec<PathBuf> {
    std::env::split_paths(&by_hand(variable)).collect()
}

/// A rank's operations on the GPU, in their order.
fn operations(timeline: &Timeline, rank: u64) -> Vec<&Slice> {
    let mut slices = timeline.of_rank(rank, "collective");
    slices.retain(|slice| slice.args["timed_by"] != "host");
    slices.sort_by_key(|slice| slice.end);
    slices
}

/// Those of rank 1 that were called in a span of this name, and the later replays of those.
fn within<'a>(timeline: &'a Timeline, span: &str) -> Vec<&'a Slice> {
    let all = operations(timeline, 1);
    let called = all.chunk_by(|_, next| next.args["replay"].as_u64() > Some(0));
    called.filter(|slices| slices[0].args["within"] == span).flatten().copied().collect()
}

fn sizes(slices: &[&Slice]) -> Value {
    slices.iter().map(|slice| json!([slice.args["op"], slice.args["bytes"]])).collect()
}

#[track_caller]
fn assert_both_ranks_have_the_same_operations(timeline: &Timeline) {
    let identities = |rank| -> Vec<[Value; 3]> {
        let slices = operations(timeline, rank);
        slices.iter().map(|slice| ["comm", "op", "seq"].map(|key| slice.args[key].clone())).collect()
    };
    assert_eq!(identities(0), identities(1));
}

fn expected_sizes(form: &str) -> Value {
    let pair = |dispatched: u64, combined: u64| vec![json!(["dispatch", dispatched]), json!(["combine", combined])];
    let counted = pair(RECEIVED_BYTES, RECEIVED_BYTES);
    let low_latency = pair(OWN_BYTES / 2, OWN_BYTES);
    Value::from(match form {
        "normal" | "asynchronous" | "after_event" | "elastic" | "elastic_async" => counted,
        "cached" | "across_hosts" | "elastic_cached" => [&counted[..], &counted[..1]].concat(),
        "fp8" => pair(RECEIVED_BYTES / 2, RECEIVED_BYTES),
        "uncounted" | "elastic_uncounted" => pair(OWN_BYTES, OWN_BYTES),
        "low_latency" | "low_latency_async" | "low_latency_hook" => low_latency,
        "graph_with_hook" | "graph_async" => [&low_latency[..]; 3].concat(),
        "refused" => Vec::new(),
        _ => panic!("{form}"),
    })
}

#[track_caller]
fn assert_has_tokens_only_where_the_host_counted(slice: &Slice, form: &str) {
    let keys = ["own_tokens", "received_tokens", "expert_tokens", "busiest_expert", "busiest_expert_tokens"];
    let tokens = Value::from_iter(keys.map(|key| slice.args[key].clone()));
    if ["uncounted", "low_latency", "graph"].iter().any(|word| form.contains(word)) {
        assert_eq!(tokens, json!([null, null, null, null, null]), "{slice:?}");
        assert!(slice.args["hides_routing"] == true && slice.args["algbw_gbps"].is_null(), "{slice:?}");
    } else {
        assert_eq!(tokens, json!([16, 21, 26, 1, 16]), "{slice:?}");
    }
}

/// Returns how many forms the library has.
#[track_caller]
fn check_forms(tree: &Path) -> usize {
    let (job, ran) = record(tree, "moe.py forms");
    let timeline = job.timeline();
    timeline.assert_whole();
    assert_both_ranks_have_the_same_operations(&timeline);
    for form in what_ran(&ran) {
        let slices = within(&timeline, form);
        assert_eq!(sizes(&slices), expected_sizes(form), "{form} of {tree:?}");
        for slice in slices {
            assert!(slice.nanos() >= LEAST_KERNEL_NANOS, "{slice:?}");
            assert_has_tokens_only_where_the_host_counted(slice, form);
        }
    }
    // An asynchronous call starts when the work that it waits for has ended, and not when its idle stream gets it.
    let work = timeline.named("before").into_iter().filter(|slice| slice.rank == 1 && !slice.lane.starts_with("CPU"));
    let dispatches = ["asynchronous", "after_event"].map(|form| within(&timeline, form));
    for (work, dispatch) in work.zip(dispatches) {
        assert!(dispatch[0].start > work.start + work.nanos() / 2, "{:?} starts during {work:?}", dispatch[0]);
    }
    assert_eq!(timeline.named("dispatch (refused)").len(), 2);
    assert!(
        job.report().rows("communicators").iter().any(|comm| comm["role"] == "ep" && comm["ranks"] == json!([0, 1]))
    );
    what_ran(&ran).len()
}

#[test]
fn every_form_of_dispatch_and_combine_is_one_operation_with_its_size_and_times() {
    assert_eq!(check_forms(&programs("stand_ins")), 17);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_DEEP_EP"]
fn so_is_every_form_of_released_deep_ep() {
    for tree in trees("CCLSCOPE_TEST_DEEP_EP") {
        assert!(check_forms(&tree) >= 8);
    }
}

/// The kind, the ranks and the cause of the finding that gains the most.
fn first_finding(report: &Report) -> Value {
    let finding = &report["findings"][0];
    json!([finding["kind"], finding["ranks"], finding["cause"]])
}

#[track_caller]
fn finding_of(script: &str) -> Value {
    first_finding(&record_stand_ins(script).0.report())
}

#[test]
fn a_rank_that_dispatches_late_is_named() {
    assert_eq!(finding_of("moe.py elastic_async late"), json!(["straggler", [2], "late host"]));
}

#[test]
fn a_rank_that_is_sent_more_tokens_is_an_imbalance() {
    assert_eq!(finding_of("moe.py normal hot"), json!(["imbalance", [2], "more work"]));
}

#[test]
fn a_gpu_is_not_called_slow_where_only_it_counted_its_tokens() {
    assert_eq!(finding_of("moe.py low_latency_hook hot"), json!(["straggler", [2], "more tokens or slow GPU"]));
}

#[test]
fn a_dispatch_that_timed_out_is_called_and_never_ends() {
    let timeline = record_stand_ins("moe.py hang").0.timeline();
    let is_fourth_dispatch = |slice: &&Slice| slice.args["op"] == "dispatch" && slice.args["seq"] == 6;
    let calls = timeline.of("call").into_iter().filter(is_fourth_dispatch);
    assert_eq!(BTreeSet::from_iter(calls.map(|call| call.rank)), [0, 1, 3].into());
    assert!(
        timeline.of("collective").into_iter().filter(is_fourth_dispatch).all(|each| each.args["cut"] == "unfinished")
    );
}

#[test]
fn a_servers_all_reduces_count_once_whatever_comes_of_the_call() {
    let (job, ran) = record_stand_ins("serving.py calls");
    let timeline = job.timeline();
    assert_both_ranks_have_the_same_operations(&timeline);
    let all_reduce = |floats: u64| json!(["all_reduce", 4 * floats]);
    let expected = [
        ("plain", vec![all_reduce(10)]),
        ("disabled", vec![]),
        ("too_large", vec![all_reduce(4096)]),
        ("falls_back_inside", vec![all_reduce(20)]),
        ("fails_on_one_rank", vec![]),
        ("gather", vec![json!(["all_gather", 2 * 40])]),
        ("graph", vec![all_reduce(30); 3]),
        ("compiled", vec![all_reduce(40); 2]),
        ("fused", vec![all_reduce(50)]),
    ];
    for (span, operations) in &expected {
        assert_eq!(sizes(&within(&timeline, span)), json!(operations), "{span}");
    }
    assert_eq!(operations(&timeline, 1).len(), expected.iter().map(|(_, all)| all.len()).sum::<usize>());
    assert_eq!(within(&timeline, "falls_back_inside")[0].args["comm"], within(&timeline, "too_large")[0].args["comm"]);
    assert!(ran.stderr.contains("the hook for SGLang custom all-reduce doesn't fit"), "{}", ran.stderr);
    let report = job.report();
    let custom = report.rows("communicators").iter().find(|comm| comm["library"] == "vLLM 0.0 custom all-reduce");
    assert_eq!(custom.unwrap()["role"], "attention_tp");
}

#[test]
fn a_slow_rank_is_named_from_the_replays_of_a_servers_graph() {
    let (job, _) = record_stand_ins("serving.py late");
    assert_eq!(first_finding(&job.report()), json!(["straggler", [2], "slow GPU or late host"]));
    assert_eq!(job.timeline().of_rank(0, "step").len(), 12);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_SERVERS"]
fn the_capture_has_each_kernel_that_released_all_reduces_launch() {
    for tree in trees("CCLSCOPE_TEST_SERVERS") {
        let (job, ran) = record(&programs(""), &format!("released_all_reduces.py {}", tree.display()));
        let timeline = job.timeline();
        timeline.assert_whole();
        assert_both_ranks_have_the_same_operations(&timeline);
        let line = |slice: &&Slice| format!("{} {}", slice.name, slice.number("bytes"));
        let captured = Vec::from_iter(operations(&timeline, 0).iter().map(line));
        assert_eq!(captured, what_ran(&ran), "{tree:?}");
        assert!(captured.len() >= 3, "{tree:?}");
    }
}

/// `recipe` is one of vllm_job/recipe.sh. The variable lists the folders that hold vLLM, Ray and what they import.
#[track_caller]
fn check_vllm(recipe: &str) {
    let job = Job::new();
    let folders = [vec![programs("vllm_job"), programs("")], trees("CCLSCOPE_TEST_VLLM")].concat();
    let mut command = on_virtual_gpu(&job, &Vec::from_iter(folders.iter().map(PathBuf::as_path)));
    succeed(command.env_remove("VGPU_STRICT").arg("bash").arg(programs("vllm_job/recipe.sh")).arg(recipe));
    let report = job.report();
    assert_eq!([&first_finding(&report)[0], &first_finding(&report)[1]], [&json!("straggler"), &json!([1])]);
    for library in ["NCCL", "vLLM"] {
        let is_its = |comm: &&Value| comm["library"].as_str().is_some_and(|name| name.starts_with(library));
        assert!(report.rows("communicators").iter().filter(is_its).any(|comm| comm["role"] == "tp"), "{library}");
    }
    let timeline = job.timeline();
    let count = |bytes: u64| operations(&timeline, 0).iter().filter(|slice| slice.args["bytes"] == bytes).count();
    // One pass warms up. Each of the 12 steps then has both all-reduces, and the custom one again in a graph.
    assert_eq!([count(1024), count(12), timeline.of_rank(0, "step").len()], [1 + 2 * 12, 1 + 12, 12]);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_VLLM"]
fn vllm_is_recorded_under_its_multiprocessing_executor() {
    check_vllm("mp");
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_VLLM"]
fn vllm_is_recorded_on_a_ray_cluster_that_was_running() {
    check_vllm("running-cluster");
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_VLLM"]
fn vllm_is_recorded_on_a_ray_cluster_that_was_started_under_cclscope() {
    check_vllm("recorded-cluster");
}
