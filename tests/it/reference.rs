//! Real files of other tools, against what those tools report. They are not part of the project:
//! `tests/run` adds these tests if `CCLSCOPE_TEST_DATA` names their folder.

use crate::harness::Job;
use crate::made_up::MadeUp;
use crate::report::{Report, assert_near};
use crate::timeline::Timeline;
use serde_json::{Value, json};
use std::io::Read;
use std::path::PathBuf;

pub fn data(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("CCLSCOPE_TEST_DATA").expect("CCLSCOPE_TEST_DATA names the folder")).join(path)
}

pub fn expected(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(data(&format!("expected/{name}.json"))).unwrap()).unwrap()
}

/// What a peer's call that has these words returned.
fn answer<'a>(peer: &'a Value, words: &str) -> &'a [Value] {
    peer["calls"].as_object().unwrap().iter().find(|(call, _)| call.contains(words)).unwrap().1.as_array().unwrap()
}

#[test]
fn whole_microseconds_give_htas_figures_with_the_last_step() {
    for (name, peer) in [("param-dlrm-8xV100", "hta"), ("hta-2of128", "hta_last_step")] {
        let (report, hta) = (Report::of(&data(&format!("kineto/{name}")), &[]), &expected(name)[peer]);
        for ((ours, times), overlap) in
            report.rows("ranks").iter().zip(answer(hta, "temporal")).zip(answer(hta, "overlap"))
        {
            [("span_us", "kernel"), ("compute_us", "compute"), ("idle_us", "idle")]
                .iter()
                .for_each(|(key, theirs)| assert_eq!(ours[key], times[format!("{theirs}_time(us)")]));
            assert_near(ours["overlap_pct"].clone(), overlap["comp_comm_overlap_pctg"].as_f64().unwrap(), 0.0051);
        }
    }
}

#[test]
fn nanoseconds_give_tracelenss_figures() {
    for name in ["hta-ddp-rank0of2", "hta-mi250-nocomm"] {
        let (report, tracelens) = (Report::of(&data(&format!("kineto/{name}")), &[]), expected(name));
        let rows = answer(&tracelens["tracelens_gpu_timeline"], "get_df_gpu_timeline");
        for (key, theirs) in [
            ("compute_us", "computation"),
            ("exposed_comm_us", "exposed_comm"),
            ("comm_us", "total_comm"),
            ("idle_us", "idle"),
            ("span_us", "total"),
        ] {
            let millis =
                rows.iter().find(|row| row["type"] == format!("{theirs}_time")).unwrap()["time ms"].as_f64().unwrap();
            // It counts memsets as compute, and HTA doesn't. These are their time, and what they hide.
            let memsets = match (name, key) {
                ("hta-ddp-rank0of2", "compute_us") => 390.717,
                ("hta-ddp-rank0of2", "exposed_comm_us") => -30.2,
                _ => 0.0,
            };
            assert_near(report["ranks"][0][key].clone(), millis * 1e3 - memsets, 0.2);
        }
    }
    let (report, tracelens) = (Report::of(&data("kineto/hta-ddp-rank0of2"), &[]), expected("hta-ddp-rank0of2"));
    assert_eq!(report.rows("collectives").len(), 21);
    for theirs in answer(&tracelens["tracelens_nccl"], "detailed=True") {
        let ours = report.rows("collectives").iter().find(|row| row["latency_us"] == theirs["comm_latency"]).unwrap();
        // Its GB are GiB.
        assert_near(ours["busbw_gbps"].clone(), theirs["bus bw (GB/s)"].as_f64().unwrap() * 1.073741824, 1e-4);
    }
    Report::of(&data("kineto/hta-cpu-only"), &[]).assert_says("summary", "no GPU events");
}

#[test]
fn dlrm_has_its_skew_whatever_its_clocks_are_shifted_by() {
    let report = Report::of(&data("kineto/param-dlrm-8xV100"), &[]);
    assert_eq!((report.rows("collectives").len(), report.mean("collectives", "start_skew_us")), (8, 1405.5));
    assert_eq!(json!([report["stragglers"][0]["rank"], report["stragglers"][0]["times_last"]]), json!([7, 5]));
    for (shifted, micros) in [
        (0b1111_0000, 5000),
        (0b1000_0000, -300),
        (0b0000_0101, 86_400_000_000),
        (0b0110_0010, 40),
        (0b1010_1010, -1100),
        (0b1000_0001, 15i64),
    ] {
        let job = Job::new();
        for path in std::fs::read_dir(data("kineto/param-dlrm-8xV100"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension().is_some())
        {
            let mut text = String::new();
            flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap()).read_to_string(&mut text).unwrap();
            let mut trace: Value = serde_json::from_str(&text).unwrap();
            let rank = trace["distributedInfo"]["rank"].as_i64().unwrap();
            trace["traceEvents"]
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .for_each(|event| event["ts"] = json!(event["ts"].as_i64().unwrap() + micros * (shifted >> rank & 1)));
            job.put(&format!("{rank}.json"), trace.to_string());
        }
        assert_eq!(job.report().column("collectives", "ranks_seen"), json!(vec![8; 8]));
        assert_near(job.report().mean("collectives", "start_skew_us"), 1405.5, 0.02 * 1405.5);
    }
}

#[test]
fn megatron_has_its_all_reduces_and_its_late_ranks() {
    let report = Report::of(&data("kineto/astra-megatron-tp8"), &[]);
    assert_eq!(report.column("collectives", "ranks_seen"), json!(vec![8; 84]));
    assert_near(report["performance"][0]["busbw_gbps"].clone(), 190.23, 0.01);
    let last_ranks = report.numbers("collectives", "last_rank");
    assert_eq!([0.0, 6.0].map(|rank| last_ranks.iter().filter(|&&last| last == rank).count()), [32, 28]);
}

/// The all-gathers run on 64 of the job's 128 ranks.
#[test]
fn a_subgroups_all_gather_is_not_doubled() {
    let report = Report::of(&data("kineto/hta-2of128"), &[]);
    let row = report.rows("performance").iter().find(|row| row["op"] == "all_gather").unwrap();
    assert_eq!(json!([row["bytes"], row["ranks"]]), json!([1 << 30, 64]));
}

#[test]
fn the_flight_recorder_dumps_name_the_two_stalled_ranks() {
    assert_eq!(Report::of(&data("flight-recorder"), &[])["stalled_ranks"], json!([9, 14]));
}

#[test]
fn the_inspectors_and_tt_metals_files_give_their_own_figures() {
    let report = Report::of(&data("nccl-inspector"), &[]);
    assert_eq!(
        (report.numbers("collectives", "algbw_gbps"), report.numbers("collectives", "busbw_gbps")),
        (vec![277.2109, 418.4395], vec![485.1191, 366.1345])
    );
    let report = Report::of(&data("tt-metal"), &[]);
    let rows = |op: &str| {
        report
            .rows("collectives")
            .iter()
            .filter(|row| row["op"] == op)
            .map(|row| row["ranks_seen"].as_u64().unwrap())
            .sum::<u64>()
    };
    assert_eq!((rows("all_gather"), rows("reduce_scatter"), report.rows("ranks").len()), (16, 16, 8));
}

#[test]
fn the_bandwidths_reproduce_the_nccl_tests_logs() {
    let mut checked = 0;
    for entry in std::fs::read_dir(data("nccl-tests")).unwrap() {
        for test in std::fs::read_to_string(entry.unwrap().path()).unwrap().split("test starting: ").skip(1) {
            let (op, ranks) =
                (test.split("_perf").next().unwrap().replace("sendrecv", "send"), test.matches("#  Rank").count());
            let rows: Vec<Vec<f64>> = test
                .lines()
                .filter(|line| line.contains(" double "))
                .map(|line| line.split_whitespace().map(|word| word.parse().unwrap_or(0.0)).collect())
                .collect();
            let mut made_up = MadeUp::new(1, 1, 1);
            for (seq, row) in rows.iter().enumerate() {
                let count = row[0] as u64 / 8 / if op == "all_gather" { ranks as u64 } else { 1 };
                let args = json!({"Collective name": op, "In msg nelems": count, "dtype": "Double", "Group size": ranks, "Process Group Name": "0", "Seq": seq});
                made_up.kernel(0, "ncclDevKernel_Generic", made_up.now[0] + (row[5] * 1e3) as i64, args);
            }
            let report = made_up.traces().report();
            for row in rows {
                let ours = report.rows("performance").iter().find(|ours| ours["bytes"] == row[0] as u64).unwrap();
                [("algbw_gbps", 6), ("busbw_gbps", 7)]
                    .iter()
                    .for_each(|&(key, at)| assert_near(ours[key].clone(), row[at], 0.006 + row[at] * 1e-4));
                checked += 1;
            }
        }
    }
    assert!(checked > 250, "{checked}");
}

#[test]
fn perfetto_has_every_slice_of_every_input() {
    for name in [
        "kineto/param-dlrm-8xV100",
        "kineto/hta-ddp-rank0of2",
        "kineto/hta-2of128",
        "kineto/hta-mi250-nocomm",
        "kineto/hta-cpu-only",
        "flight-recorder",
        "nccl-inspector",
        "tt-metal",
    ] {
        let job = Job::new();
        crate::harness::succeed(
            crate::harness::cclscope(["trace"]).arg(data(name)).arg("-o").arg(job.path("trace.json")),
        );
        Timeline::read(&job.path("trace.json")).assert_opens();
    }
}

#[test]
fn npkits_dump_has_its_counts_sizes_and_durations() {
    let job = Job::new();
    job.put("dump.tar.gz", std::fs::read(data("npkit/dump.tar.gz")).unwrap());
    let timeline = job.timeline();
    timeline.assert_whole();
    for (name, span) in expected("npkit")["spans"].as_object().unwrap() {
        for (rank, theirs) in span["by_rank"].as_object().unwrap() {
            let ours: Vec<_> =
                timeline.named(name).into_iter().filter(|slice| slice.rank.to_string() == *rank).collect();
            let found =
                json!([ours.len(), crate::timeline::bytes(&ours), ours.iter().map(|slice| slice.nanos()).sum::<i64>()]);
            assert_eq!(
                found,
                json!([theirs["pairs"], theirs["exit_size_sum"], theirs["duration_ns_sum"]]),
                "{name} {rank}"
            );
        }
    }
    assert_eq!(job.report().numbers("collectives", "bytes"), [4_194_304.0; 5]);
}

/// The figures are those of TraceLens's `build_df_perf_metrics`. The trace of DDP has no shapes.
#[test]
fn matrix_products_have_tracelenss_flops_bytes_and_times() {
    for (name, expected) in [
        ("hta-mi250-nocomm", [328_320.0, 141_824.0, 37.12]),
        ("param-dlrm-8xV100/worker0_step_12.1694128201545.pt.trace.json.gz", [60_514_064.0, 8_431_492.0, 204.0]),
    ] {
        let report = Report::of(&data(&format!("kineto/{name}")), &[]);
        for (column, expected) in ["flops", "bytes", "mean_us"].into_iter().zip(expected) {
            let each = report.numbers("gemm", column).into_iter().zip(report.numbers("gemm", "calls"));
            assert_near(each.map(|(value, calls)| value * calls).sum::<f64>(), expected, 0.02);
        }
    }
    Report::of(&data("kineto/hta-ddp-rank0of2"), &[]).assert_says("notes", "no shapes");
}

#[test]
fn nccls_logs_give_their_channels_and_the_bandwidth_of_their_tables() {
    let report = Report::of(&data("nccl-debug"), &[]);
    assert_eq!(
        crate::logs::columns(&report, "communicators", &["ranks", "library", "channels", "transports"]),
        json!([[[0, 1], "NCCL 2.27.7", 2, ["P2P"]], [[0, 1], "NCCL 2.27.7", 24, ["P2P"]]])
    );
    assert_eq!(report.column("ranks", "host"), json!(["mew0", "mew0"]));
    for (comm, busbw) in report.rows("communicators").iter().zip([28.6, 216.6]) {
        let rows = Vec::from_iter(report.rows("performance").iter().filter(|row| row["comm"] == comm["comm"]));
        assert_eq!(rows.len(), 11);
        assert!(rows.iter().all(|row| row["count"] == 45 && row["algorithm"] == "Ring" && row["protocol"] == "Simple"));
        assert_near(rows[0]["busbw_gbps"].clone(), busbw, 0.05);
    }
}

#[test]
fn every_row_of_nccl_tests_has_the_bus_bandwidth_that_it_printed() {
    let report = Report::of(&data("nccl-tests"), &[]);
    let mut checked = 0;
    for path in std::fs::read_dir(data("nccl-tests")).unwrap().map(|entry| entry.unwrap().path()) {
        let text = std::fs::read_to_string(&path).unwrap();
        for (number, run) in text.split("# Collective test starting").enumerate().skip(1) {
            let comm = format!("{} #{number}", path.file_name().unwrap().display());
            for line in run.lines().filter(|line| line.contains(" double ")) {
                let cells = Vec::from_iter(line.split_whitespace());
                let bytes: u64 = cells[0].parse().unwrap();
                let row = report.rows("performance").iter().find(|row| row["comm"] == comm && row["bytes"] == bytes);
                assert_near(row.unwrap()["busbw_gbps"].clone(), cells[7].parse().unwrap(), 0.04);
                checked += 1;
            }
        }
    }
    assert!(checked > 0 && checked == report.rows("performance").len());
    report.assert_finds(&[]);
}
