//! The whole report and timeline for an input of each format. A change to a snapshot is a change that users see.
//! `INSTA_UPDATE=always` writes them anew.

use crate::harness::{Job, cclscope, repository, succeed};
use crate::import::{dump, inspector_logs, tt_metal_profile};
use crate::made_up::{MS, data_parallel, three_dimensions};
use crate::npkit;
use serde_json::json;
use std::path::Path;

/// What a command prints, with the input's folder as its working directory, so that no message has a full path.
fn printed(input: &Path, arguments: &[&str]) -> String {
    let ran = succeed(cclscope(arguments).current_dir(input));
    ran.stderr + &ran.stdout
}

fn assert_snapshots(name: &str, input: &Path) {
    let output = Job::new();
    let timeline = output.path("trace.json");
    printed(input, &["trace", ".", "-o", timeline.to_str().unwrap()]);
    let outputs = [
        ("report", printed(input, &["report", "."])),
        ("json", printed(input, &["report", ".", "--json"])),
        ("timeline", std::fs::read_to_string(timeline).unwrap()),
    ];
    for (kind, text) in outputs {
        let text = text.replace(&format!("\"{}\"", env!("CARGO_PKG_VERSION")), "\"VERSION\"");
        insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!(format!("{name}-{kind}"), text);
        });
    }
}

#[test]
fn captures() {
    for name in ["v1/nccl", "v1/stock", "v1/python", "v1/graph", "v2/polled"] {
        assert_snapshots(&format!("capture-{}", name.replace('/', "-")), &repository("tests/captures").join(name));
    }
}

#[test]
fn captures_of_hosts_whose_clocks_differ() {
    let job = data_parallel(4, 2, 12, |rank, _| if rank == 3 { 30 * MS } else { 10 * MS });
    let captures = job.captures_with(&|host, time| time + 7 * MS * host as i64);
    assert_snapshots("capture-two-hosts", &captures.capture());
}

#[test]
fn pytorch_traces() {
    let job = three_dimensions([2, 2, 1], 1, |rank, _| if rank == 1 { 9 * MS } else { 3 * MS });
    assert_snapshots("pytorch", &job.traces().capture());
}

#[test]
fn a_pytorch_trace_with_operators_and_steps() {
    let span = |category: &str, name: &str, thread: u32, start: u32, duration: u32, arguments| json!({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread, "ts": start, "dur": duration, "args": arguments});
    let shapes = json!({"Input Dims": [[64, 128], [128, 256]], "Input type": ["c10::BFloat16", "c10::BFloat16"]});
    let tensor = json!({"Input Dims": [[1000]], "Input type": ["float"]});
    let events = [
        span("user_annotation", "ProfilerStep#3", 1, 100, 900, json!({})),
        span("cpu_op", "aten::mm", 1, 110, 50, shapes),
        span("cuda_runtime", "cudaLaunchKernel", 1, 120, 10, json!({"correlation": 1})),
        span("kernel", "sm90_xmma_gemm", 7, 140, 300, json!({"correlation": 1, "device": 0})),
        span("user_annotation", "nccl:all_reduce", 1, 200, 60, tensor),
        span("cuda_runtime", "cudaLaunchKernel", 1, 210, 10, json!({"correlation": 2})),
        span("kernel", "ncclKernel_AllReduce_RING_LL_Sum_float", 20, 400, 200, json!({"correlation": 2})),
        span("gpu_memcpy", "Memcpy DtoH", 7, 700, 40, json!({})),
    ];
    let job = Job::new();
    job.put("rank0.json", json!({"distributedInfo": {"rank": 0, "world_size": 2}, "traceEvents": events}).to_string());
    assert_snapshots("pytorch-operators", &job.capture());
}

#[test]
fn an_npkit_dump() {
    let events = [(1, 0), (0x23, 500), (0x24, 1900), (0x25, 2000), (0x26, 7998), (2, 8000), (1, 9000), (2, 16000)];
    assert_snapshots("npkit", &npkit::dump(512, "2000000", &[0x34, 0x33], &events).capture());
}

#[test]
fn flight_recorder_dumps() {
    let job = Job::new();
    job.put("trace_0", dump(&[("01", 1, true), ("01", 2, false)]).to_string());
    job.put("trace_1", dump(&[("01", 1, true), ("12", 1, false)]).to_string());
    job.put("trace_2", dump(&[]).to_string());
    assert_snapshots("flight-recorder", &job.capture());
}

#[test]
fn an_inspectors_logs() {
    assert_snapshots("inspector", &inspector_logs().capture());
}

#[test]
fn a_tt_metal_profile() {
    let job = Job::new();
    job.put("ops.csv", tt_metal_profile());
    assert_snapshots("tt-metal", &job.capture());
}
