//! Other tools' files, made up from their formats.

use crate::harness::{Job, cclscope, run, succeed};
use crate::made_up::{MS, MadeUp, data_parallel};
use crate::report::{Report, assert_near};
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use std::io::Write;

fn folder(files: &[(&str, &[u8])]) -> Job {
    let job = Job::new();
    files.iter().for_each(|(name, bytes)| job.put(name, bytes));
    job
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut out = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    out.write_all(bytes).unwrap();
    out.finish().unwrap()
}

fn kernels(all: &[(&str, u64, u64)]) -> Job {
    let event = |&(name, ts, dur): &(&str, u64, u64)| json!({"ph": "X", "cat": if name == "copy" { "gpu_memcpy" } else { "kernel" }, "name": name, "pid": 0, "tid": 7, "ts": ts, "dur": dur});
    folder(&[("trace.json", json!({"traceEvents": all.iter().map(event).collect::<Vec<_>>()}).to_string().as_bytes())])
}

#[test]
fn a_ranks_time_is_split_and_custom_kernels_are_communication() {
    for name in [
        "ncclKernel_AllReduce_RING_LL_Sum_float",
        "ncclDevKernel_SendRecv",
        "void rcclGenericKernel<2>()",
        "void vllm::cross_device_reduce_1stage<half>()",
    ] {
        let job = kernels(&[("gemm", 0, 10), (name, 5, 20), ("gemm", 8, 1), ("copy", 30, 10)]);
        let rank = &job.report()["ranks"][0].clone();
        let figures = ["span_us", "compute_us", "comm_us", "exposed_comm_us", "idle_us", "overlap_pct"]
            .map(|key| rank[key].as_f64().unwrap());
        assert_eq!(figures, [40.0, 10.0, 20.0, 15.0, 5.0, 25.0]);
        // These overlap without nesting, on one stream.
        assert_eq!(job.timeline().perfetto("select count(*) from slice where category = 'kernel'"), json!([[4]]));
    }
}

#[test]
fn a_trace_without_communication_or_without_a_gpu_says_so() {
    let (alone, none) = (kernels(&[("gemm", 0, 10)]).report(), kernels(&[]).report());
    alone.assert_says("summary", "no communication");
    assert_eq!((&alone["ranks"][0]["comm_us"], &alone["ranks"][0]["overlap_pct"]), (&json!(0.0), &Value::Null));
    none.assert_says("summary", "no GPU events");
    assert!(none["ranks"][0]["span_us"].is_null());
}

#[test]
fn nanoseconds_survive_timestamps_since_1970() {
    let event = |ts| format!(r#"{{"ph":"X","cat":"kernel","name":"gemm","pid":0,"tid":7,"ts":{ts},"dur":0.003}}"#);
    let job = folder(&[(
        "a.json",
        format!("[{},{}]", event("1700000000000000.001"), event("1700000000000000.008")).as_bytes(),
    )]);
    assert_eq!(
        job.timeline().slices.iter().map(|slice| (slice.start, slice.end)).collect::<Vec<_>>(),
        [(0, 3), (7, 10)]
    );
    assert_eq!(job.report()["ranks"][0]["idle_us"], 0.004);
}

#[test]
fn traces_as_users_save_them_give_the_same_result() {
    let made_up = data_parallel(2, 2, 5, |rank, _| (1 + rank as i64) * MS);
    let expected = made_up.traces().report();
    fn pretty(trace: &Value) -> String {
        serde_json::to_string_pretty(trace).unwrap()
    }
    let forms: [fn(&Value) -> Vec<u8>; 7] = [
        |trace| format!("\u{feff}{trace}").into_bytes(),
        |trace| pretty(trace).replace('\n', "\r\n").into_bytes(),
        |trace| trace.to_string().replace("\"device\"", "\"rate\": inf, \"device\"").into_bytes(),
        |trace| gzip(pretty(trace).as_bytes()),
        |trace| format!("\u{feff}{trace}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |trace| trace.to_string().replace("\"rank\"", "\"other\"").into_bytes(),
        |trace| trace["traceEvents"].to_string().into_bytes(),
    ];
    for form in forms {
        let job = folder(&[
            ("README.md", b"# Traces"),
            ("config.json", b"{\"lr\": 1}"),
            ("empty", b""),
            ("model.gz", &gzip(b"\x00\x01")),
        ]);
        (0..2)
            .for_each(|rank| job.put(&format!("sub/job_rank-{rank}.dat"), form(&made_up.trace(rank, &|_, time| time))));
        let report = job.report();
        ["collectives", "performance"].iter().for_each(|key| assert_eq!(report[key], expected[key]));
        assert_eq!(report.rows("warnings").len(), 1);
        report.assert_says("warnings", "4 files are skipped");
        assert_eq!(report.column("ranks", "idle_us"), expected.column("ranks", "idle_us"));
    }
}

#[test]
fn a_trace_that_is_cut_short_gives_what_it_holds() {
    let text = data_parallel(1, 1, 200, |_, _| MS).trace(0, &|_, time| time).to_string();
    for bytes in [text.clone().into_bytes(), gzip(text.as_bytes())] {
        let report = folder(&[("cut.json", &bytes[..bytes.len() / 2])]).report();
        report.assert_says("warnings", "cut.json: it is cut short");
        assert!((70..130).contains(&report.rows("collectives").len()));
    }
}

#[test]
fn what_is_unreadable_is_an_error_that_names_the_file_and_the_cause() {
    let cases: [(&[u8], &str); 7] = [
        (b"", "it is empty"),
        (b"hello", "is not a cclscope capture, nor a PyTorch trace"),
        (b"{\"traceEvents\": 5}", "not an array"),
        (b"{\"traceEvents\": [\n{\"ph\": \"X\"},\n{oops}]}", "line 3"),
        (b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xff\xff\xff\xff", "corrupt"),
        (b"{\"coll_perf\": {}}", "record 1 lacks"),
        (b"OP CODE,DEVICE KERNEL DURATION [ns]\nMatmul,soon\n", "row 2"),
    ];
    for (bytes, cause) in cases {
        let job = folder(&[("bad_0", bytes), ("out.json", b"old")]);
        for verb in ["report", "trace"] {
            let ran = run(cclscope([verb, "bad_0", "-o", "out.json"]).current_dir(job.capture()));
            assert!(
                ran.code == Some(1) && ran.stderr.contains("bad_0") && ran.stderr.contains(cause),
                "{}",
                ran.stderr
            );
        }
        assert_eq!(std::fs::read(job.capture().join("out.json")).unwrap(), b"old");
    }
}

#[test]
fn an_input_is_never_overwritten() {
    let job = data_parallel(1, 1, 2, |_, _| MS).traces();
    let before = job.report();
    for (verb, input) in [("trace", "."), ("report", "0.pt.trace.json")] {
        let ran = run(cclscope([verb, input, "-o", "0.pt.trace.json"]).current_dir(job.capture()));
        assert!(ran.code == Some(1) && ran.stderr.contains("is one of the inputs"), "{}", ran.stderr);
    }
    // Our own outputs may lie among the inputs.
    [("trace", "t.json"), ("report", "r.json")]
        .repeat(2)
        .iter()
        .for_each(|(verb, name)| _ = succeed(cclscope([verb, ".", "-o", name]).current_dir(job.capture())));
    assert_eq!(job.report(), before);
}

/// `calls` has each one's group, number and whether it is complete. The groups are pairs of neighbours, by their name.
pub fn dump(calls: &[(&str, u64, bool)]) -> Value {
    let entry = |&(group, seq, is_done): &(&str, u64, bool)| {
        json!({
            "process_group": [group, "default_pg"], "collective_seq_id": seq, "profiling_name": "nccl:all_reduce",
            "input_sizes": [[4, 8]], "input_dtypes": ["Float"], "state": if is_done { "completed" } else { "scheduled" },
            "time_created_ns": 1_700_000_000_000_000_000u64 + seq,
        })
    };
    let groups = json!({"01": {"ranks": "[0, 1]"}, "12": {"ranks": "[1, 2]"}, "02": {"ranks": "[0, 2]"}});
    json!({"version": "2.4", "pg_config": groups, "pg_status": {}, "entries": calls.iter().map(entry).collect::<Vec<_>>()})
}

#[test]
fn flight_recorder_dumps_lead_to_the_root_of_a_chain() {
    let dumps = [dump(&[("01", 1, true), ("01", 2, false)]), dump(&[("01", 1, true), ("12", 1, false)]), dump(&[])];
    let pickle = |dump: &Value| serde_pickle::to_vec(dump, serde_pickle::SerOptions::new().proto_v2()).unwrap();
    for form in [pickle, |dump: &Value| dump.to_string().into_bytes()] {
        let job = Job::new();
        dumps.iter().enumerate().for_each(|(rank, dump)| job.put(&format!("trace_{rank}"), form(dump)));
        let report = job.report();
        assert_eq!(
            (&report["stalled_ranks"], report.column("hangs", "missing_ranks")),
            (&json!([2]), json!([[2], [1]]))
        );
        assert_eq!((&report["collectives"][0]["bytes"], job.timeline().slices.len()), (&json!(128), 4));
    }
    let circle = Job::new();
    ["01", "12", "02"]
        .iter()
        .enumerate()
        .for_each(|(rank, group)| circle.put(&format!("trace_{rank}"), dump(&[(group, 1, false)]).to_string()));
    assert_eq!(circle.report()["stalled_ranks"], json!([0, 1, 2]));
}

#[test]
fn nothing_in_a_pickle_is_run() {
    let job = folder(&[("_dump_0", b"\x80\x02cos\nsystem\n(S'touch ran # pg_config entries'\ntR.")]);
    let ran = run(cclscope(["report", "_dump_0"]).current_dir(job.capture()));
    assert!(
        ran.code == Some(1) && ran.stderr.contains("_dump_0") && ran.stderr.contains("plain data"),
        "{}",
        ran.stderr
    );
    assert_eq!(job.files().len(), 1);
}

pub fn inspector_logs() -> Job {
    let job = Job::new();
    for rank in 0..4 {
        let record = |sn: u64| {
            let perf = json!({"coll": "AllGather", "coll_sn": sn, "coll_msg_size_bytes": 1_000_000, "coll_exec_time_us": if rank == 3 { 100 } else { 900 }});
            let metadata = json!({"hostname": format!("node{rank}"), "pid": 7, "dump_timestamp_us": 1_700_000_000_000_000 + sn * 5000});
            format!(
                "{}\n",
                json!({"header": {"id": "0xab", "rank": rank, "n_ranks": 4}, "metadata": metadata, "coll_perf": perf})
            )
        };
        job.put(&format!("node{rank}-pid7.log"), (0..10).map(record).collect::<String>());
    }
    job
}

#[test]
fn an_inspectors_durations_give_bandwidths_and_a_straggler() {
    let job = inspector_logs();
    let report = job.report();
    let row = &report["collectives"][9];
    assert_eq!(
        json!([row["bytes"], row["algbw_gbps"], row["busbw_gbps"], row["start_skew_us"]]),
        json!([4_000_000, 40.0, 30.0, null])
    );
    report.assert_finds(&[("straggler", &[3])]);
    assert_eq!(job.timeline().slices.len(), 40);
}

#[test]
fn an_inspectors_highest_rank_may_be_taken_twice() {
    let job = Job::new();
    for (comm, pid) in [("0xa", 1), ("0xb", 2)] {
        let perf = json!({"coll": "AllReduce", "coll_sn": 0, "coll_msg_size_bytes": 8, "coll_exec_time_us": 1});
        let header = json!({"id": comm, "rank": u32::MAX, "n_ranks": 2});
        job.put(
            comm,
            json!({"header": header, "metadata": {"hostname": "a", "pid": pid}, "coll_perf": perf}).to_string(),
        );
    }
    assert_eq!(job.report().column("ranks", "rank"), json!([0, u32::MAX]));
}

/// With bars between the cells.
pub fn tt_metal_profile() -> String {
    let header = "OP CODE|DEVICE ID|ATTRIBUTES|HOST DURATION [ns]|OP TO OP LATENCY [ns]|DEVICE KERNEL DURATION [ns]|OUTPUT_0_W|OUTPUT_0_Z|OUTPUT_0_Y|OUTPUT_0_X|OUTPUT_0_DATATYPE";
    let row = |device| {
        format!(
            "Matmul|{device}||900|0|5000|1|1|32|32|BFLOAT16\nAllGatherAsync|{device}|\"{{'num_links': '2'; 'ring_size': '2'; 'topology': 'Topology::Ring'}}\"|700|1500|20000|1|1|1000|100|BFLOAT16\n"
        )
    };
    format!("{header}\n{}{}", row(0), row(1))
}

#[test]
fn a_tt_metal_profile_reads_also_as_a_spreadsheet_saves_it() {
    let plain = tt_metal_profile();
    let saved = format!("\u{feff}My run\n\n{}|||\nTotal|||||50000\n", plain.replace("20000", "20.000"))
        .replace('|', ";")
        .replace('\n', "\r\n");
    for text in [plain.replace('|', ","), saved] {
        let report = folder(&[("ops.csv", text.as_bytes())]).report();
        let row = &report["performance"][0];
        assert_eq!(
            json!([
                row["op"],
                row["algorithm"],
                row["bytes"],
                row["host_us"],
                row["gap_us"],
                row["busbw_gbps"],
                row["link_gbps"]
            ]),
            json!(["all_gather", "Ring async", 200_000, 0.7, 1.5, 5.0, 2.5])
        );
        assert_eq!(report.column("ranks", "idle_us"), json!([1.5, 1.5]));
    }
}

#[test]
fn performance_has_its_percentiles_and_can_leave_warm_up_out() {
    let mut made_up = MadeUp::new(4, 4, 1);
    for nanos in [50 * MS].into_iter().chain((1..=100).map(|step| step * 100_000)) {
        made_up.collective("0", &[0, 1, 2, 3], "_reduce_scatter_base", 1 << 20, nanos);
    }
    let job = made_up.traces();
    assert_near(job.report()["performance"][0]["max_us"].clone(), 50_000.0, 4.0);
    let report = Report::of(&job.capture(), &["--warmup", "1"]);
    for (key, value) in [
        ("count", 100.0),
        ("min_us", 100.0),
        ("mean_us", 5050.0),
        ("p50_us", 5000.0),
        ("p99_us", 9900.0),
        ("max_us", 10_000.0),
    ] {
        assert_near(report["performance"][0][key].clone(), value, if key == "count" { 0.0 } else { 4.0 });
    }
    assert_near(report["performance"][0]["busbw_gbps"].clone(), 4194304.0 / 5050e3 * 0.75, 1e-3);
    assert_eq!(report["performance"][0]["gap_us"], 1.0);
}

/// PyTorch counts from 1 and the capture from 0, and the operations differ from call to call.
#[test]
fn a_capture_merged_with_its_pytorch_trace_has_each_collective_once() {
    for events in ["all", "call"] {
        let job = Job::new();
        let mut command = job.preloaded(None);
        succeed(command.env("CCLSCOPE_EVENTS", events).arg(crate::harness::built("samples/nccl_sweep-cuda")).args([
            "--ranks=2",
            "--ops=all_reduce,all_gather,broadcast",
            "--max=1024",
            "--iterations=2",
        ]));
        let (alone, timeline) = (job.report(), job.timeline());
        for rank in 0..2 {
            let mut events =
                vec![json!({"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": 1, "dur": 5})];
            for (seq, call) in (1..).zip(timeline.of_rank(rank, "call")) {
                let (ts, dur) = (call.start as f64 / 1e3, call.nanos() as f64 / 1e3);
                let args = json!({"correlation": seq, "Seq": seq, "Process Group Name": "0", "Group size": 2, "Collective name": call.name});
                events.push(json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": 9, "ts": ts, "dur": dur, "args": {"correlation": seq}}));
                events.push(json!({"ph": "X", "cat": "kernel", "name": "ncclDevKernel_Generic", "pid": 0, "tid": 20, "ts": ts + dur, "dur": 1, "args": args}));
            }
            let base: u64 = timeline.metadata["origin_unix_ns"].as_str().unwrap().parse().unwrap();
            job.put(
                &format!("torch/rank{rank}.json"),
                json!({"baseTimeNanoseconds": base, "traceEvents": events}).to_string(),
            );
        }
        let (merged, drawn) = (job.report(), job.timeline());
        ["comm", "seq", "op", "bytes", "ranks_seen"]
            .iter()
            .for_each(|key| assert_eq!(merged.column("collectives", key), alone.column("collectives", key)));
        assert_eq!(
            (merged.numbers("collectives", "latency_us").len(), merged.column("ranks", "compute_us")),
            (9, json!([5.0, 5.0]))
        );
        assert_eq!((drawn.of("collective").len(), drawn.of("kernel").len()), (timeline.of("collective").len(), 20));
        drawn.assert_opens();
    }
}
