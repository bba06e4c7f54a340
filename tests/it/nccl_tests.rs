//! The tables and the JSON of nccl-tests.

use crate::harness::{Job, cclscope, run};
use crate::logs::{Member, Process, assert_no_all_clear, columns, job_with};
use crate::report::Report;
use serde_json::{Value, json};

const HEADER: &str = "\
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)
";
const ALL_GATHER_ROWS: &str = "\
     4000000        250000     float    none      -1   100.00   40.00   30.00       0    80.00   50.00   37.50       0
   800000000      50000000     float    none      -1  10000.0   80.00   60.00       0  10000.0   80.00   60.00       0
";
const FOOTER: &str = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 46.875\n#\n";

fn process(hosts: [&'static str; 2], rank: u32) -> Process {
    Process { host: hosts[rank as usize / 2], pid: 500 + rank, gpu: rank % 2 }
}

/// All that comes before the table, for two GPUs on each host.
fn preamble(hosts: [&'static str; 2]) -> String {
    let mut text = "# nccl-tests version 2.17.8 nccl-headers=22707 nccl-library=22902\n\
                    # Collective test starting: all_gather_perf\n\
                    # nThread 1 nGpus 1 minBytes 8 maxBytes 800000000\n# Using devices\n"
        .to_owned();
    for rank in 0..4 {
        let Process { host, pid, gpu } = process(hosts, rank);
        text +=
            &format!("#  Rank {rank:2} Group  0 Pid {pid:6} on {host} device {gpu:2} [0000:{gpu}b:00] NVIDIA H100\n");
    }
    text
}

fn table(hosts: [&'static str; 2]) -> String {
    [&preamble(hosts), HEADER, ALL_GATHER_ROWS, FOOTER].concat()
}

const HOSTS: [&str; 2] = ["node-a", "node-b"];

pub fn results() -> Job {
    job_with(table(HOSTS))
}

fn figures(report: &Report) -> Value {
    columns(report, "performance", &["op", "bytes", "ranks", "mean_us", "algbw_gbps", "busbw_gbps"])
}

fn expected_figures() -> Value {
    json!([["all_gather", 800_000_000, 4, 10000.0, 80.0, 60.0], ["all_gather", 4_000_000, 4, 100.0, 40.0, 30.0]])
}

fn json_text() -> String {
    let row = |size: u64, time: f64, algbw: f64| {
        let half = json!({"time": time, "alg_bw": algbw, "bus_bw": algbw * 0.75, "nwrong": 0.0});
        format!(
            r#"{{"size":{size},"count":{},"type":"float","redop":"none","root":"    -1","out_of_place":{half},"in_place":{half},"experiment_name":""}}"#,
            size / 16
        )
    };
    let devices = Value::from_iter((0..4).map(|rank| {
        let Process { host, pid, gpu } = process(HOSTS, rank);
        json!({"rank": rank, "group": 0, "pid": pid, "hostname": host, "device": gpu, "device_info": "NVIDIA H100"})
    }));
    format!(
        r#"{{"version":1,"start_time":"2026-01-02 03:04:05","args":["./build/all_gather_perf","--token=hunter2"],"env":["HF_TOKEN=hunter2"],"nccl_version":22902,"config":{{"nthreads":1,"ngpus":1,"minimum_bytes":8,"devices":{devices}}},"results":[{},{}],"out_of_bounds":{{"count":0,"okay":"true"}}}}"#,
        row(4_000_000, 100.0, 40.0),
        row(800_000_000, 10000.0, 80.0)
    )
}

#[test]
fn a_table_gives_each_sizes_bandwidth_out_of_place_and_the_hosts() {
    let report = results().report();
    assert_eq!(figures(&report), expected_figures());
    assert_eq!(report.column("ranks", "host"), json!(["node-a", "node-a", "node-b", "node-b"]));
    assert_eq!(report["ranks"][3]["device"], "GPU 1: NVIDIA H100");
    assert_eq!(
        columns(&report, "communicators", &["comm", "name", "library", "channels", "transports"]),
        json!([["job.out", "all_gather_perf on node-a, node-b", "NCCL 2.29.2", null, null]])
    );
    assert_eq!(report["warnings"], json!([]));
    report.assert_finds(&[]);
    assert_no_all_clear(&report);
}

#[test]
fn json_gives_the_same_figures_without_its_environment_and_counts_once_beside_its_table() {
    let job = job_with(json_text());
    let report = job.report();
    assert_eq!(figures(&report), expected_figures());
    assert!(!report.0.to_string().contains("hunter2"));
    job.put("table.log", table(HOSTS));
    assert_eq!(figures(&job.report()), expected_figures());
}

#[test]
fn a_launchers_prefixes_change_no_figure() {
    for prefix in
        [" 0: ", "[1,0]<stdout>:", "[pod/test/main] 2026-01-02T03:04:05.678Z ", "\x1b[36m(Test pid=7)\x1b[0m "]
    {
        let text: String = table(HOSTS).lines().map(|line| format!("{prefix}{line}\r\n")).collect();
        assert_eq!(job_with(text).report(), results().report(), "{prefix}");
    }
}

#[test]
fn runs_stay_apart_and_a_gpu_keeps_its_rank() {
    let job = Job::new();
    job.put("ab.log", table(HOSTS));
    job.put("bc.log", table(["node-b", "node-c"]).repeat(2));
    let report = job.report();
    assert_eq!(
        columns(&report, "communicators", &["comm", "ranks"]),
        json!([["ab.log", [0, 1, 2, 3]], ["bc.log #1", [2, 3, 4, 5]], ["bc.log #2", [2, 3, 4, 5]]])
    );
    assert_eq!(report.column("performance", "count"), json!([1, 1, 1, 1, 1, 1]));
    report.assert_says("notes", "3 runs of nccl-tests");
}

#[test]
fn a_gpu_is_known_by_its_bus_whatever_its_number_in_a_run() {
    let shifted = table(HOSTS).replace("[0000:1b", "[0000:2b").replace("[0000:0b", "[0000:1b");
    let report = job_with(table(HOSTS) + &shifted).report();
    assert_eq!(report.column("communicators", "ranks"), json!([[0, 1, 2, 3], [1, 3, 4, 5]]));
    assert_eq!(report["ranks"][4]["device"], "GPU 1 [0000:2b:00]: NVIDIA H100");
}

#[test]
fn a_time_with_two_digits_is_taken_from_the_bandwidth() {
    let row = "17000000000 1062500000 float none -1 1.8e+07 0.97 0.73 0 1.7e+07 0.99 0.74 0\n";
    let report = job_with([&preamble(HOSTS), HEADER, row, FOOTER].concat()).report();
    assert_eq!(report.column("performance", "algbw_gbps"), json!([0.97]));
    assert_eq!(report["warnings"], json!([]));
}

#[test]
fn a_pasted_table_and_numbers_in_quotes_give_the_same_figures() {
    for text in [table(HOSTS).replace("  ", "\u{a0} "), json_text().replace(":80.0", ":\"80.0\"")] {
        assert_eq!(figures(&job_with(text).report()), expected_figures());
    }
}

#[test]
fn groups_of_a_split_run_give_the_size() {
    let split = preamble(HOSTS).replace("2 Group  0", "2 Group  1").replace("3 Group  0", "3 Group  1");
    let row = "4000000 500000 float none -1 100.00 40.00 20.00 0 100.00 40.00 20.00 0\n";
    let report = job_with([&split, HEADER, row, FOOTER].concat()).report();
    assert_eq!(figures(&report), json!([["all_gather", 4_000_000, 2, 100.0, 40.0, 20.0]]));
    report.assert_says("warnings", "its ranks ran in several groups");
}

#[test]
fn nccls_lines_inside_a_row_add_the_setup_and_the_algorithm() {
    let mut setup = String::new();
    let mut calls = String::new();
    for rank in (0..4).rev() {
        let process = process(HOSTS, rank);
        let member = Member { pointer: 0xa00, rank, size: 4 };
        setup += &(process.start() + &process.init(member, "commId 0xc1", 8));
        calls += &process.call(member, "AllGather", 250_000);
        calls += &process.connect(member, (rank + 1) % 4, (rank + 1) % 2, "[send] via NET/IB/0/GDRDMA");
    }
    calls += &process(HOSTS, 0).info("AllGather: 1000000 Bytes -> Algo PAT proto SIMPLE channel{Lo..Hi}={0..7}");
    let rows = ALL_GATHER_ROWS.replacen("-1", &format!("-1{calls}"), 1);
    let report = job_with([&preamble(HOSTS), &setup, HEADER, &rows, FOOTER].concat()).report();
    assert_eq!(figures(&report), expected_figures());
    assert_eq!(report.column("performance", "algorithm"), json!([null, "PAT"]));
    assert_eq!(columns(&report, "communicators", &["channels", "transports"]), json!([[8, ["NET/IB"]]]));
    assert_eq!(report["warnings"], json!([]));
}

#[test]
fn the_columns_follow_the_header() {
    let half = "time algbw busbw #wrong i_min i_max i_p99 i_cv%";
    let per_iteration = format!(
        "# size count type redop root {half} {half} timestamp\n\
         4000000 250000 float none -1 100.00 40.00 30.00 0 90.0 110.0 109.0 2.1 80.00 50.00 37.50 0 70.0 90.0 89.0 2.1 2026-01-02 03:04:05\n"
    );
    let old = "# size count type time algbw busbw error time algbw busbw error\n\
               4000000 250000 float 100.0 40.00 30.00 1e-07 80.0 50.00 37.50 1e-07\n";
    for rows in [&per_iteration, old] {
        let report = job_with([&preamble(HOSTS), rows, FOOTER].concat()).report();
        assert_eq!(figures(&report), json!([expected_figures()[1]]));
        assert_eq!(report["warnings"], json!([]));
    }
}

#[test]
fn a_bare_table_gets_its_operation_and_ranks_from_its_figures() {
    let report = job_with([HEADER, ALL_GATHER_ROWS, FOOTER].concat()).report();
    assert_eq!(figures(&report), expected_figures());
    assert_eq!(report.column("ranks", "host"), json!([null, null, null, null]));
}

#[test]
fn a_run_that_is_cut_short_keeps_its_whole_rows() {
    for text in [table(HOSTS), json_text()] {
        let report = job_with(&text[..text.find("10000.0").unwrap() + 3]).report();
        assert_eq!(figures(&report), json!([expected_figures()[1]]));
        report.assert_says("warnings", "job.out: the test's end is missing");
    }
}

#[test]
fn wrong_values_are_reported() {
    let text = table(HOSTS).replace("37.50       0", "37.50      12").replace(": 0 OK", ": 1 FAILED");
    job_with(text).report().assert_says("warnings", "the test FAILED, with wrong values at 4000000 bytes");
}

#[test]
fn two_runs_can_be_compared() {
    let slow = job_with(table(HOSTS).replace("10000.0   80.00   60.00", "80000.0   10.00    7.50"));
    let fast = results();
    let ran = run(cclscope(["diff", "--json"]).arg(fast.capture()).arg(slow.capture()));
    let diff: Value = serde_json::from_str(&ran.stdout).unwrap();
    let largest = diff["operations"].as_array().unwrap().iter().find(|row| row["bytes"] == 800_000_000).unwrap();
    assert_eq!((&largest["verdict"], &largest["change_pct"]), (&json!("slower"), &json!(700.0)));
}
