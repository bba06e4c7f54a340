//! Libraries whose kernels number their own operations, on the virtual GPU. A small library of our own comes first. The
//! real ones need trees that this checkout's `cclscope` has patched.

use crate::harness::{Backend, Job, build, by_hand, cclscope, repository, succeed, tool};
use crate::timeline::{Slice, Timeline};
use cclscope_capture::abi::cclscope_api;
use serde_json::{Value, json};
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;

const FOR_VIRTUAL_GPU: [&str; 3] = ["-std=c++17", "-arch=compute_80", "-cudart=shared"];

fn own(job: &Job, case: &str) -> Command {
    let flags = [&FOR_VIRTUAL_GPU[..], &["-Werror=all-warnings"]].concat();
    let mut command = job.command(Backend::Cuda, None);
    command.arg(build("teams/own.cu", Backend::Cuda, &flags)).args(case.split(' '));
    command
}

fn seqs(slices: Vec<&Slice>) -> Vec<u64> {
    slices.iter().map(|slice| slice.number("seq")).collect()
}

fn waits_of(timeline: &Timeline, rank: u64, seq: u64) -> Vec<&Slice> {
    timeline.of_rank(rank, "wait").into_iter().filter(|wait| wait.args["seq"] == seq).collect()
}

fn report(job: &Job) -> Value {
    serde_json::from_str(&succeed(cclscope([Path::new("report"), &job.capture()]).arg("--json")).stdout).unwrap()
}

/// A rank's row of the matrix of waits.
fn rows_of(report: &Value, rank: u64) -> impl Iterator<Item = &Value> {
    report["waits"].as_array().unwrap().iter().filter(move |row| row["rank"] == rank)
}

#[test]
fn each_wait_ends_with_its_own_peer_also_in_a_graph() {
    let job = Job::new();
    let timeline = job.whole_timeline(&mut own(&job, "late 2"));
    for rank in 0..3 {
        let operations = timeline.of_rank(rank, "collective");
        assert!(operations.iter().all(|slice| slice.name == "all_reduce" && slice.number("bytes") == 4));
        assert_eq!(seqs(operations), [0, 1, 2, 3]);
        assert_eq!(seqs(timeline.of_rank(rank, "copy")), [0, 0, 1, 1, 2, 2, 3, 3]);
    }
    // The late rank finds its peers there.
    assert_eq!(timeline.of_rank(1, "wait").len(), 0);
    for (rank, seq) in [0, 2].into_iter().flat_map(|rank| (0..4).map(move |seq| (rank, seq))) {
        let (for_late, for_others): (Vec<_>, Vec<_>) =
            waits_of(&timeline, rank, seq).into_iter().partition(|wait| wait.args["peer"] == 1);
        assert_eq!(for_late.len(), 2, "one in each block");
        assert!(for_late.iter().all(|late| late.nanos() > 15_000_000));
        assert!(for_others.iter().all(|other| for_late.iter().all(|late| other.end < late.end - 15_000_000)));
    }
    timeline.assert_opens();
    let report = report(&job);
    assert_eq!(report["communicators"][0]["library"], "own 1.0");
    for rank in [0, 2] {
        // Four waits of 20 ms or more. The two blocks wait at the same time, which counts once.
        let row = rows_of(&report, rank).find(|row| row["peer"] == 1).unwrap();
        let operations: i64 = timeline.of_rank(rank, "collective").iter().map(|slice| slice.nanos()).sum();
        assert!((60_000.0..operations as f64 / 990.0).contains(&row["wait_us"].as_f64().unwrap()), "{row}");
    }
}

#[test]
fn an_operation_that_both_hooks_and_probes_see_counts_once_and_keeps_its_waits() {
    let job = Job::new();
    succeed(&mut own(&job, "hooked"));
    let report = report(&job);
    assert_eq!(report["collectives"].as_array().unwrap().len(), 2, "{}", report["collectives"]);
    let most = rows_of(&report, 0).max_by_key(|row| row["wait_us"].as_f64().map(|us| us as u64));
    assert_eq!(most.unwrap()["peer"], 1, "{}", report["waits"]);
}

#[test]
fn all_ranks_choose_the_same_bursts() {
    let job = Job::new();
    let timeline =
        job.whole_timeline(own(&job, "late 2").envs([("CCLSCOPE_BURST", "1"), ("CCLSCOPE_BURST_EVERY", "3")]));
    for rank in 0..3 {
        assert_eq!(seqs(timeline.of_rank(rank, "collective")), [0, 1, 2, 3]);
        assert_eq!(seqs(timeline.of_rank(rank, "copy")), [0, 0, 3, 3]);
    }
}

#[test]
fn spans_outside_operations_come_in_bursts_from_one_thread_of_a_warp() {
    let job = Job::new();
    let timeline =
        job.whole_timeline(own(&job, "alone").envs([("CCLSCOPE_BURST", "1"), ("CCLSCOPE_BURST_EVERY", "2")]));
    let puts = timeline.of_rank(2, "copy");
    assert!(puts.iter().all(|put| put.name == "put" && put.args["peer"] == 1 && put.args["seq"].is_null()));
    let mut sizes = Vec::from_iter(puts.iter().map(|put| put.number("bytes")));
    sizes.sort();
    assert_eq!(sizes, Vec::from_iter((0..64).chain(128..192)));
}

#[test]
fn a_wait_that_never_ends_names_its_peer() {
    let job = Job::new();
    succeed(&mut own(&job, "hang"));
    let timeline = job.timeline();
    for rank in [0, 2] {
        assert_eq!(timeline.of_rank(rank, "collective")[1].args["cut"], "unfinished");
        // On a busy machine the last reminder may be too old to say that the wait still goes on.
        let waits = waits_of(&timeline, rank, 1);
        let open = waits.iter().filter(|wait| wait.args["peer"] == 1 && !wait.args["cut"].is_null());
        assert_eq!(open.count(), 2);
    }
    assert_eq!(seqs(timeline.of_rank(1, "collective")), [0]);
}

#[test]
fn nothing_is_recorded_without_a_folder_or_while_paused() {
    let job = Job::new();
    assert_eq!(succeed(own(&job, "late 1").env_remove("CCLSCOPE_DIR")).stderr, "");
    assert!(!job.capture().exists());
    succeed(own(&job, "late 1").env("CCLSCOPE_DELAY", "3600"));
    assert_eq!(report(&job)["collectives"].as_array().map_or(0, Vec::len), 0);
}

#[test]
fn a_module_that_is_loaded_later_finds_the_team_that_python_opened() {
    let module = build("teams/module.cu", Backend::Cuda, &["-std=c++17", "-arch=compute_80", "-ptx"]);
    let offsets = json!({
        "team_open": offset_of!(cclscope_api, team_open),
        "team_publish": offset_of!(cclscope_api, team_publish),
        "team_anchor_modules": offset_of!(cclscope_api, team_anchor_modules),
    });
    let run = |mut command: Command| {
        command.arg(tool("python/bin/python")).arg(repository("tests/programs/teams/attach_job.py"));
        succeed(command.arg(repository("nccl-patches/deepep/attach.py")).arg(offsets.to_string()).arg(&module)).stderr
    };
    let job = Job::new();
    assert!(run(job.command(Backend::Cuda, None)).contains("not recorded: start the job with `cclscope run`"));
    assert!(run(job.preloaded(None)).contains("can't be told apart"));
    let timeline = job.timeline();
    assert_eq!(seqs(timeline.named("dispatch")), [0, 1]);
    assert_eq!(seqs(timeline.named("send")), [0, 0, 1, 1]);
}

// The real libraries. Their programs have four ranks, of which this one is 150 ms late, and check every result.

const LATE: u64 = 2;

fn flag(name: &str, path: PathBuf) -> String {
    format!("{name}{}", path.display())
}

fn build_with(source: &str, more: &[&str]) -> PathBuf {
    build(source, Backend::Cuda, &[&FOR_VIRTUAL_GPU[..], &["--expt-relaxed-constexpr", "-w"], more].concat())
}

/// It also runs without a folder, as a job that isn't being profiled.
fn record(job: &Job, program: &[&Path]) -> Timeline {
    let plain = succeed(job.command(Backend::Cuda, None).args(program).env_remove("CCLSCOPE_DIR"));
    assert_eq!((plain.stdout.matches("every element right").count(), plain.stderr.as_str()), (4, ""));
    assert!(!job.capture().exists());
    job.whole_timeline(job.preloaded(None).args(program).env("CCLSCOPE_BURST", "100"))
}

fn names(slices: Vec<&Slice>) -> Vec<&str> {
    slices.iter().map(|slice| slice.name.as_str()).collect()
}

/// In the operations whose `seq` is a multiple of `every`, each of the other ranks waits longest for the late one.
fn assert_all_wait_for_the_late_rank(timeline: &Timeline, every: u64) {
    for rank in (0..4).filter(|&rank| rank != LATE) {
        let mut waits = timeline.of_rank(rank, "wait");
        waits.retain(|wait| wait.number("seq").is_multiple_of(every));
        let time_for = |peer: &u64| -> i64 {
            waits.iter().filter(|wait| wait.args["peer"] == *peer).map(|wait| wait.nanos()).sum()
        };
        assert_eq!((0..4).max_by_key(time_for), Some(LATE), "rank {rank}");
    }
}

fn assert_the_matrix_charges_the_late_rank(job: &Job) {
    let report = report(job);
    for rank in (0..4).filter(|&rank| rank != LATE) {
        let most = rows_of(&report, rank).max_by_key(|row| row["charged_us"].as_f64().map(|us| us as u64));
        assert_eq!(most.unwrap()["peer"], LATE, "{}", report["waits"]);
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_ALL_REDUCE"]
fn the_custom_all_reduce_shows_its_barriers_and_its_late_rank() {
    for tree in std::env::split_paths(&by_hand("CCLSCOPE_TEST_ALL_REDUCE")) {
        let copy = "include/flashinfer/comm/vllm_custom_all_reduce.cuh";
        let places = ["csrc/custom_all_reduce.cuh".into(), tree.join(copy), tree.join("data").join(copy)];
        let header = places.iter().map(|place| tree.join(place)).find(|header| header.exists()).unwrap();
        let library = if header.ends_with(copy) { "-DFLASHINFER" } else { "-DVLLM" };
        let program = build_with("teams/all_reduce.cu", &[library, &format!("-DHEADER={header:?}")]);
        let job = Job::new();
        let timeline = record(&job, &[&program]);
        for rank in 0..4 {
            let operations = timeline.of_rank(rank, "collective");
            let sizes = Vec::from_iter(operations.iter().map(|slice| slice.number("bytes") >> 10));
            assert_eq!(sizes, [4, 512, 4, 4, 512, 512]);
            assert_eq!(names(timeline.of_rank(rank, "primitive")), ["barrier"; 6 * 2 * 2]);
        }
        assert_eq!(["reduce", "gather"].map(|name| timeline.named(name).len()), [4 * 6 * 2, 4 * 3 * 2]);
        assert_all_wait_for_the_late_rank(&timeline, 1);
        assert_the_matrix_charges_the_late_rank(&job);
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_DEEPEP"]
fn deepep_v1_shows_dispatch_and_combine_within_a_host() {
    let tree = by_hand("CCLSCOPE_TEST_DEEPEP");
    let folders = [flag("-I", tree.join("deep_ep/include")), flag("-I", tree.join("csrc/kernels/legacy"))];
    let flags = [&folders[0], &folders[1], "-DDISABLE_SM90_FEATURES", "-DDISABLE_AGGRESSIVE_PTX_INSTRS"];
    let job = Job::new();
    let timeline = record(&job, &[&build_with("teams/deepep_v1.cu", &flags)]);
    for rank in 0..4 {
        assert_eq!(
            names(timeline.of_rank(rank, "collective")),
            ["barrier", "dispatch", "barrier", "combine"].repeat(3)
        );
    }
    // Each of 24 warps, in the sending block and in the receiving one.
    assert_eq!(["send", "receive"].map(|name| timeline.named(name).len()), [4 * 6 * 24; 2]);
    // The delay comes before the first of each four kernels.
    assert_all_wait_for_the_late_rank(&timeline, 4);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_DEEPEP"]
fn deepep_v2_shows_dispatch_and_combine_over_nvlink() {
    let deepep = flag("-I", by_hand("CCLSCOPE_TEST_DEEPEP").join("deep_ep/include"));
    let nccl = flag("-I", by_hand("CCLSCOPE_TEST_NCCL_HEADERS").join("include"));
    let common = ["-std=c++20", "--expt-relaxed-constexpr", "--expt-extended-lambda", "-w", &deepep, &nccl];
    let built = |more: &[&str]| build("teams/deepep_v2.cu", Backend::Cuda, &[&common[..], more].concat());
    let dispatch = built(&["-arch=sm_90", "-ptx", "-DDISPATCH_MODULE"]);
    let combine = built(&["-arch=sm_90", "-ptx", "-DCOMBINE_MODULE"]);
    let host = built(&["-arch=compute_90", "-cudart=shared"]);
    let job = Job::new();
    let timeline = record(&job, &[&host, &dispatch, &combine]);
    for rank in 0..4 {
        assert_eq!(names(timeline.of_rank(rank, "collective")), ["dispatch", "combine"].repeat(3));
    }
    assert_eq!(["barrier", "send", "notify"].map(|name| timeline.named(name).len()), [4 * 6 * 4, 4 * 6 * 2, 4 * 3 * 2]);
    // The first barrier takes up the delay, and its one counter doesn't say whose it is.
    let waited = |rank: &u64| -> i64 { timeline.of_rank(*rank, "wait").iter().map(|wait| wait.nanos()).sum() };
    assert_eq!((0..4).min_by_key(waited), Some(LATE));
    assert!(timeline.of("wait").iter().any(|wait| wait.args["peer"].is_u64()));
    assert_the_matrix_charges_the_late_rank(&job);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_HEADERS"]
fn a_barrier_of_nccls_device_api_shows_its_late_rank() {
    let nccl = flag("-I", by_hand("CCLSCOPE_TEST_NCCL_HEADERS").join("include"));
    let job = Job::new();
    let timeline = record(&job, &[&build_with("teams/device_api.cu", &[&nccl])]);
    for rank in 0..4 {
        let mut barriers = seqs(timeline.of_rank(rank, "primitive"));
        barriers.sort();
        assert_eq!(barriers, Vec::from_iter((0..6).chain(1 << 24..(1 << 24) + 6)));
    }
    assert_all_wait_for_the_late_rank(&timeline, 1);
}
