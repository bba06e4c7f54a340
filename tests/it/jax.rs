//! The profiles of JAX and XLA.

use crate::harness::{Job, cclscope, repository, run, succeed};
use crate::import::gzip;
use crate::protobuf::{Event, Plane, Proto, Stat, collective, parameter, program, proto, space};
use crate::report::Report;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;

const MS: u64 = 1_000_000;
const START: u64 = 1_790_000_000_000_000_000;
const STEPS: u64 = 8;
const STEP: u64 = 20 * MS;
const SECRET: &str = "hunter2";

/// Four devices, whose partitions are in the order 0, 2, 1, 3.
fn hlo() -> Proto {
    let ids = |ids: &[u64]| proto().numbers(1, ids.iter().copied());
    let pairs = proto().repeated(1, [ids(&[0, 1]), ids(&[2, 3])]);
    let all = proto().number(2, 4).numbers(3, [4]).numbers(4, [0]);
    let wrapped = vec![parameter(1, 3000), collective("scatter", "reduce-scatter", &[1]).number(71, 1).bytes(92, all)];
    let main = vec![
        parameter(1, 1000),
        parameter(2, 24),
        collective("psum.1", "all-reduce-start", &[1, 2]),
        collective("gather", "all-gather-start", &[1]).number(71, 1).bytes(87, pairs),
        proto().bytes(1, "async").bytes(2, "async-start").numbers(38, [1]),
        collective("shift", "collective-permute-start", &[2])
            .repeated(52, (0..4).map(|source| proto().number(1, source).number(2, (source + 1) % 4))),
    ];
    program(vec![wrapped, main], [0, 2, 1, 3])
}

/// One of two hosts with two GPUs each. Device 3 computes for 10 ms in each step, and the others for 2 ms.
fn host(index: u64, start: u64) -> Vec<u8> {
    let mut threads = Plane::default();
    let mut planes = vec![hlo()];
    for gpu in 0..2 {
        let mut plane = Plane::default();
        plane.add_stat(Stat::Text("gpu_device_name", "NVIDIA H100"));
        plane.add_stat(Stat::Text("environment", SECRET));
        let compute = if 2 * index + gpu == 3 { 10 * MS } else { 2 * MS };
        let kernels = [
            ("gemm_fusion_dot", "gemm_fusion_dot.1", 0, compute),
            ("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", "psum.1", compute, 11 * MS),
            ("ncclDevKernel_Generic", "gather", 11 * MS, 12 * MS),
            ("ncclDevKernel_Generic", "async", 12 * MS, 13 * MS),
            ("ncclDevKernel_Generic", "async", 13 * MS, 14 * MS),
            ("ncclDevKernel_SendRecv", "shift", 14 * MS, 15 * MS),
        ];
        for step in 0..STEPS {
            for (place, (name, instruction, start, end)) in (0..).zip(kernels) {
                let stats = [
                    Stat::Text("hlo_op", instruction),
                    Stat::Number("program_id", 1),
                    Stat::Number("correlation_id", 1000 * gpu + 10 * step + place),
                    Stat::Number("scope_range_id", step + 1),
                    Stat::Text("TOKEN", SECRET),
                ];
                let now = MS + step * STEP;
                plane.add(14, Event { name, start: now + start, end: now + end, stats: &stats });
                let launch = now - 90_000 + 10_000 * place;
                threads
                    .add(50 + gpu, Event { name: "cuLaunchKernel", start: launch, end: launch + 5000, stats: &stats });
            }
        }
        planes.push(plane.finish(&format!("/device:GPU:{gpu}"), "Stream #"));
    }
    for step in 0..STEPS {
        let stats = [Stat::Number("step_num", step)];
        threads.add(49, Event { name: "train", start: step * STEP, end: (step + 1) * STEP, stats: &stats });
    }
    planes.push(Plane::default().finish("/device:GPU:2", ""));
    planes.push(threads.finish("/host:CPU", "Host Threads/"));
    space(&format!("node{}", 9 + index), planes, start, start + STEPS * STEP).bytes(3, SECRET).0
}

pub fn two_hosts() -> Job {
    let job = Job::new();
    for index in 0..2 {
        job.put(&format!("profile/node{}.xplane.pb", 9 + index), host(index, START));
    }
    job
}

fn case() -> Vec<u8> {
    fs::read(repository("tests/cases/trace-jax/host.trace.json")).unwrap()
}

pub fn json() -> Job {
    let job = Job::new();
    job.put("host.trace.json.gz", gzip(&case()));
    job
}

fn distinct(report: &Report, table: &str, columns: &[&str]) -> Vec<String> {
    let cells = |row: &Value| Value::from_iter(columns.iter().map(|&column| row[column].clone())).to_string();
    BTreeSet::from_iter(report.rows(table).iter().map(cells)).into_iter().collect()
}

#[test]
fn the_hlo_gives_sizes_groups_and_peers() {
    let report = two_hosts().report();
    assert_eq!(
        distinct(&report, "collectives", &["op", "comm", "bytes", "ranks_seen", "latency_us"]),
        [
            r#"["all_gather","devices 0,2",4000,2,1000.0]"#,
            r#"["all_gather","devices 1,3",4000,2,1000.0]"#,
            r#"["all_reduce","devices 0-3",2048,4,1000.0]"#,
            r#"["reduce_scatter","devices 0-3",6000,4,2000.0]"#,
        ]
    );
    assert_eq!(report.rows("collectives").len() as u64, 4 * STEPS);
    assert_eq!(
        distinct(&report, "transfers", &["from", "to", "bytes", "ranks_seen"]),
        ["[0,2,48,2]", "[1,3,48,2]", "[2,1,48,2]", "[3,0,48,2]"]
    );
    assert_eq!(report.column("ranks", "host"), json!(["node9", "node9", "node10", "node10"]));
    assert_eq!(report["ranks"][3]["device"], "GPU 1: NVIDIA H100");
    assert_eq!(report["collectives"][0]["step"], 0);
    report.assert_finds(&[("straggler", &[3])]);
    report.assert_says("warnings", "are a guess");
}

#[test]
fn the_json_has_operations_without_sizes() {
    let report = json().report();
    assert_eq!(report.column("ranks", "comm_us"), json!([300.0, 300.0]));
    assert_eq!(report.rows("collectives").len(), 3);
    assert_eq!(distinct(&report, "collectives", &["op", "bytes", "ranks_seen"]), [r#"["all_reduce",null,2]"#]);
    report.assert_says("notes", "Only xplane.pb has the HLO");
}

/// JAX 0.10 wrote it, for two steps on a mesh of four CPU devices in reverse order, each with 32 by 64 floats.
#[test]
fn a_real_profile_of_cpu_devices_has_its_programs_collectives() {
    let report = Report::of(&repository("tests/fuzz/seeds/jax/cpu.xplane.pb"), &[]);
    assert_eq!(
        distinct(&report, "performance", &["op", "comm", "bytes", "count"])[..4],
        [
            r#"["all_gather","devices 0,2",16384,2]"#,
            r#"["all_gather","devices 1,3",16384,2]"#,
            r#"["all_reduce","devices 0,1",8192,2]"#,
            r#"["all_reduce","devices 2,3",8192,2]"#,
        ]
    );
    assert_eq!(distinct(&report, "collectives", &["ranks_seen"]), ["[2]"]);
}

#[test]
fn a_profiles_forms_count_once_and_stand_in_for_each_other() {
    let job = two_hosts();
    let alone = job.report();
    job.put("profile/node9.trace.json.gz", gzip(&case()));
    job.put("profile/perfetto_trace.json.gz", gzip(&[b" ", &case()[..]].concat()));
    assert_eq!(job.report(), alone);

    let job = json();
    job.put("host.xplane.pb", &host(0, START)[..100]);
    let report = job.report();
    report.assert_says("warnings", "host.xplane.pb: it is cut short");
    assert_eq!(report.rows("collectives").len(), 3);
}

#[test]
fn a_cut_file_gives_its_whole_devices() {
    let whole = host(0, START);
    let second_gpu = whole.windows(13).position(|name| name == b"/device:GPU:1").unwrap();
    let job = two_hosts();
    job.put("profile/node9.xplane.pb", &whole[..second_gpu + 500]);
    let report = job.report();
    report.assert_says("warnings", "node9.xplane.pb: it is cut short");
    assert_eq!(report.column("ranks", "rank"), json!([0, 2, 3]));
}

#[test]
fn two_profiles_in_one_tree_are_two_runs() {
    let job = two_hosts();
    job.put("later/node11.xplane.pb", host(2, START + 60_000 * MS));
    job.report().assert_says("warnings", "2 attempts");
    assert_eq!(job.report().column("ranks", "host"), json!(["node11", "node11"]));
    assert_eq!(Report::of(&job.capture(), &["--attempt", "1"])["collectives"], two_hosts().report()["collectives"]);
}

#[test]
fn no_unknown_stat_reaches_an_output() {
    let job = two_hosts();
    let shown = format!(r#""hlo_op":"all-reduce-start","TOKEN":"{SECRET}""#);
    job.put(
        "../json/host.trace.json",
        String::from_utf8(case()).unwrap().replace(r#""hlo_op":"all-reduce-start""#, &shown),
    );
    for input in ["capture", "json"] {
        for verb in ["report", "trace"] {
            let ran = succeed(cclscope([verb, input, "-o", "out.json"]).current_dir(job.path("")));
            let written = fs::read_to_string(job.path("out.json")).unwrap();
            assert!(!written.contains(SECRET) && !ran.stderr.contains(SECRET));
            assert_eq!(written.contains("hlo_op"), verb == "trace");
        }
    }
}

#[test]
fn a_device_that_lost_its_name_is_not_dropped_in_silence() {
    let job = Job::new();
    job.put("host.trace.json", String::from_utf8(case()).unwrap().replacen("process_name", "lost", 1));
    job.report().assert_says("warnings", "a process without a name");
}

#[test]
fn a_profile_of_tpus_is_refused() {
    let job = Job::new();
    job.put("a.xplane.pb", space("a", vec![Plane::default().finish("/device:TPU:0", "")], START, START));
    let ran = run(cclscope(["report"]).arg(job.capture()));
    assert!(ran.code == Some(1) && ran.stderr.contains("a.xplane.pb: it is a profile of TPUs"), "{}", ran.stderr);
}
