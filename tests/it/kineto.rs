//! PyTorch's traces as real jobs leave them: damaged, with odd times, and with communication that is no NCCL kernel.

use crate::harness::{Job, repository};
use crate::made_up::{MS, data_parallel};
use crate::report::Report;
use serde_json::{Value, json};

fn case(name: &str) -> Report {
    Report::of(&repository("tests/cases").join(format!("trace-{name}")), &[])
}

#[test]
fn one_bad_string_costs_no_operation() {
    for name in ["control-character", "bad-trailer"] {
        let report = case(name);
        assert_eq!(report.column("collectives", "ranks_seen"), json!(vec![2; 6]), "{name}");
        report.assert_finds(&[("straggler", &[1])]);
        report.assert_says("warnings", "no valid JSON");
    }
}

#[test]
fn impossible_times_are_left_out_with_a_warning() {
    let zero = case("zero-timestamp");
    assert_eq!(zero["ranks"][0]["span_us"], 2300.0);
    zero.assert_says("warnings", "timestamp is 0");

    let overlong = case("overlong-kernel");
    assert_eq!(overlong["ranks"][0]["overlap_pct"], 0.0);
    overlong.assert_says("warnings", "wrong duration");
}

#[test]
fn a_batch_of_sends_has_the_peers_and_sizes_of_its_calls() {
    let report = case("batched-p2p");
    assert_eq!(report.column("transfers", "bytes"), json!(vec![4096; 4]));
    assert_eq!(report.column("transfers", "ranks_seen"), json!(vec![2; 4]));
    assert!(report.rows("collectives").is_empty());
}

#[test]
fn kernels_that_lost_their_group_stay_in_it() {
    let report = case("group-missing-on-some");
    assert_eq!(report.column("collectives", "ranks_seen"), json!(vec![2; 6]));
    report.assert_finds(&[("straggler", &[1])]);
    assert_eq!(report["warnings"], json!([]));
}

#[test]
fn a_subgroups_all_gather_has_the_size_of_its_operators_shapes() {
    let row = &case("subgroup-all-gather")["performance"][0];
    assert_eq!(json!([row["op"], row["bytes"], row["ranks"]]), json!(["all_gather", 32_000, 8]));
}

#[test]
fn copies_make_a_collective() {
    let report = case("copy-engine");
    assert_eq!(report.column("collectives", "op"), json!(["all_gather"]));
    assert_eq!(report.column("collectives", "bytes"), json!([2_000_000]));
    assert_eq!(report.column("ranks", "exposed_comm_us"), json!([500.0, 500.0]));
}

#[test]
fn a_rank_is_a_gpu_and_not_a_file() {
    let with_front_end = case("frontend-beside-workers");
    assert_eq!(with_front_end.column("ranks", "rank"), json!([0, 1]));
    with_front_end.assert_finds(&[("straggler", &[0])]);

    let one_file = case("two-gpus-one-file");
    assert_eq!(one_file.column("ranks", "overlap_pct"), json!([0.0, 0.0]));
    assert_eq!(one_file.column("collectives", "ranks_seen"), json!(vec![2; 6]));
    one_file.assert_finds(&[("straggler", &[1])]);
}

#[test]
fn the_time_between_two_windows_is_not_idle() {
    let report = case("two-windows");
    report.assert_finds(&[("straggler", &[1])]);
    assert_eq!(report.rows("collectives").len(), 12);
    assert_eq!(report.column("ranks", "idle_us"), json!([1000.0, 1000.0]));
}

/// Two ranks with ten all-reduces, of which the second one's trace is changed.
fn damaged(change: impl Fn(String) -> Vec<u8>) -> Report {
    let made_up = data_parallel(2, 2, 10, |_, _| MS);
    let job = Job::new();
    job.put("0.json", made_up.trace(0, &|_, time| time).to_string());
    job.put("1.json", change(made_up.trace(1, &|_, time| time).to_string()));
    job.report()
}

#[test]
fn damage_around_the_events_loses_none() {
    let deep = format!("\"args\":{{\"deep\":{}{},", "[".repeat(100_000), "]".repeat(100_000));
    for report in [
        damaged(|text| [text.as_bytes(), &[0; 4096]].concat()),
        damaged(|text| text.repeat(2).into()),
        damaged(|text| text.replacen("\"traceEvents\":[", "\"traceEvents\":[{\"ph\":7},", 1).into()),
        damaged(|text| text.replacen("\"args\":{", &deep, 1).into()),
    ] {
        assert_eq!(report.column("collectives", "ranks_seen"), json!(vec![2; 10]));
        report.assert_says("warnings", "1.json: ");
    }
}

#[test]
fn nuls_in_the_middle_lose_only_what_they_cover() {
    let report = damaged(|text| {
        let mut bytes = text.into_bytes();
        let middle = bytes.len() / 2;
        bytes[middle..middle + 300].fill(0);
        bytes
    });
    assert_eq!(report.rows("collectives").len(), 10);
    assert!(report.mean("collectives", "ranks_seen") >= 1.8);
    report.assert_says("warnings", "1.json: it has a run of NUL bytes");
}

#[test]
fn events_that_never_close_are_passed_one_by_one() {
    let open = r#"{"ph":"i","args":{"a":[{},"#.repeat(5000);
    let report = damaged(|text| text.replacen("\"traceEvents\":[", &format!("\"traceEvents\":[{open}"), 1).into());
    assert_eq!(report.column("collectives", "ranks_seen"), json!(vec![2; 10]));
    report.assert_says("warnings", "1.json: events that are damaged are left out");
}

#[test]
fn a_stray_file_takes_no_rank() {
    let job = data_parallel(2, 2, 3, |_, _| MS).traces();
    job.put("stray.json", r#"[{"ph":7}]"#);
    let report = job.report();
    assert_eq!(report.column("collectives", "ranks_seen"), json!([2, 2, 2]));
    assert_eq!(report.column("ranks", "rank"), json!([0, 1]));
    report.assert_says("warnings", "stray.json");
}

/// Two ranks, on each of which an operator with a tensor of 64 by 512 halves launches these kernels or copies.
fn launched_by(operator: &str, works: &[&str]) -> Report {
    let job = Job::new();
    for rank in 0..2 {
        let span = |category, name: &str, ts: u64, dur: u64, args: Value| {
            let (pid, tid) = if ["kernel", "gpu_memcpy"].contains(&category) { (rank, 7) } else { (90, 90) };
            json!({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args})
        };
        let shapes = json!({"Input Dims": [[64, 512]], "Input type": ["c10::Half"]});
        let mut events = vec![span("cpu_op", operator, 1000, 90, shapes)];
        for (index, name) in (0..).zip(works) {
            let category = if name.starts_with("Memcpy") { "gpu_memcpy" } else { "kernel" };
            let args = json!({"correlation": index + 1});
            events.push(span("cuda_runtime", "cudaLaunchKernel", 1010 + 10 * index, 5, args.clone()));
            events.push(span(category, name, 1100 + 50 * index, 50, args));
        }
        let trace = json!({"distributedInfo": {"rank": rank, "world_size": 2}, "traceEvents": events});
        job.put(&format!("{rank}.json"), trace.to_string());
    }
    job.report()
}

#[test]
#[rustfmt::skip]
fn other_libraries_operations_have_rows_with_sizes() {
    const TENSOR: u64 = 64 * 512 * 2;
    let cases: [(&str, &[&str], &str, u64); 12] = [
        ("_C_custom_ar::all_reduce", &["void vllm::cross_device_reduce_1stage<half, 2>(vllm::RankData*)"], "all_reduce", TENSOR),
        ("sgl_kernel::all_reduce", &["void sglang::cross_device_reduce_2stage<half, 2>(sglang::RankData*)"], "all_reduce", TENSOR),
        ("vllm::flashinfer_trtllm_fused_allreduce_norm", &["void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<(flashinfer::Pattern)1, half, 2, true>()"], "all_reduce", TENSOR),
        ("trtllm::allreduce", &["void tensorrt_llm::kernels::ar_fusion::allreduce_fusion_kernel_twoshot_sync<(tensorrt_llm::Pattern)1, half, 2, true>()"], "all_reduce", TENSOR),
        ("FusedDispatch", &["void deep_ep::intranode::dispatch<2, 768>(int4*)"], "dispatch", TENSOR),
        ("FusedCombine", &["void deep_ep::intranode::combine<half, 2, 768>(half*)"], "combine", TENSOR),
        ("symm_mem::two_shot_all_reduce_", &["void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<half>()"], "all_reduce", TENSOR),
        ("symm_mem::multimem_all_gather_out", &["void (anonymous namespace)::multimem_all_gather_kernel<16>()"], "all_gather", 2 * TENSOR),
        ("symm_mem::nvshmem_all_to_all", &["void alltoall_on_stream_kernel<char>(int)"], "all_to_all", TENSOR),
        ("symm_mem::_low_contention_all_gather", &["Memcpy PtoP (Device -> Device)"; 2], "all_gather", 2 * TENSOR),
        ("nccl:_all_gather_base", &["Memcpy DtoD (Device -> Device)"; 2], "all_gather", 2 * TENSOR),
        ("nccl:_all_gather_base", &["__amd_rocclr_copyBuffer"; 2], "all_gather", 2 * TENSOR),
    ];
    for (operator, works, op, bytes) in cases {
        let report = launched_by(operator, works);
        let rows = Vec::from_iter(report.rows("collectives").iter().map(|row| json!([row["op"], row["bytes"], row["ranks_seen"]])));
        assert_eq!(rows, [json!([op, bytes, 2])], "{operator}");
        assert_eq!(report["ranks"][0]["comm_us"], 50.0 * works.len() as f64, "{operator}");
    }
}

#[test]
fn a_copy_outside_a_collective_is_no_operation() {
    assert!(launched_by("aten::copy_", &["Memcpy DtoD (Device -> Device)"]).rows("collectives").is_empty());
}
