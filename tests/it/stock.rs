//! What every library without probes must show, whichever release it is. preload.rs asks it of the packaged one, and
//! plugin.rs of those built by hand.

use crate::harness::{Backend, Job, built, succeed};
use crate::timeline::{Slice, Timeline};
use std::collections::BTreeSet;
use std::path::Path;

pub type Row<'a> = (&'a str, u64, u64);

/// The name, `seq` and bytes of a rank's spans, sorted.
pub fn rows<'a>(timeline: &'a Timeline, rank: u64, category: &str) -> Vec<Row<'a>> {
    let row = |slice: &'a Slice| (slice.name.as_str(), slice.number("seq"), slice.number("bytes"));
    let mut rows: Vec<_> = timeline.of_rank(rank, category).into_iter().map(row).collect();
    rows.sort();
    rows
}

/// Those of tests/programs/job.c.
pub fn job_rows(rank: u64) -> Vec<Row<'static>> {
    let mut rows = vec![
        ("all_reduce", 0, 400),
        ("all_gather", 1, 1600),
        ("reduce_scatter", 2, 2400),
        ("broadcast", 3, 1600),
        ("reduce", 4, 2000),
        ("broadcast", 5, 200),
        ("send", 0, 2400),
        ("recv", 0, 2400),
        (["send", "recv"][rank as usize], 1, 2800),
        ("all_reduce", 6, 3200),
    ];
    rows.sort();
    rows
}

#[track_caller]
pub fn assert_job(timeline: &Timeline, categories: &[&str]) {
    for (rank, category) in [0, 1].into_iter().flat_map(|rank| categories.iter().map(move |category| (rank, category)))
    {
        assert_eq!(rows(timeline, rank, category), job_rows(rank), "rank {rank}, {category}");
    }
    let comms: BTreeSet<_> = timeline.of("call").iter().map(|slice| slice.args["comm"].to_string()).collect();
    assert_eq!(comms.len(), 1);
}

fn case(nccl: Option<&Path>, name: &str, ranks: u64, variables: &[(&str, &str)]) -> (Job, Timeline) {
    let job = Job::new();
    let timeline = job.whole_timeline(job.preloaded_case(nccl, name, ranks).envs(variables.iter().copied()));
    (job, timeline)
}

pub fn communicators_are_apart(nccl: Option<&Path>) {
    let (_job, timeline) = case(nccl, "two-comms", 2, &[]);
    for rank in 0..2 {
        let seen = timeline.of_rank(rank, "collective");
        let seen: Vec<_> =
            seen.iter().map(|slice| (slice.lane.as_str(), slice.number("seq"), slice.number("bytes"))).collect();
        assert_eq!(seen, [("comm0", 0, 1024), ("comm1", 0, 2048), ("comm1", 1, 4096)]);
    }
    assert_eq!(timeline.arrows, 3);
}

pub fn two_gpus_in_one_process_and_one_rank_are_timed(nccl: Option<&Path>) {
    let (_job, timeline) = case(nccl, "one-process", 1, &[]);
    assert_eq!([0, 1].map(|rank| rows(&timeline, rank, "collective")), [[("all_reduce", 0, 1024)]; 2]);
    assert_eq!(timeline.arrows, 1);
    let (_job, timeline) = case(nccl, "once", 1, &[]);
    assert_eq!(rows(&timeline, 0, "collective"), [("all_reduce", 0, 1024)]);
}

pub fn two_thousand_all_reduces_all_appear(nccl: Option<&Path>) {
    let job = Job::new();
    succeed(&mut job.preloaded_case(nccl, "unsynchronised", 2));
    // The library's proxy thread may fall behind, which costs channels and is reported.
    let timeline = job.timeline();
    let expected: Vec<_> = (0..2000).map(|seq| ("all_reduce", seq, 32)).collect();
    assert_eq!([0, 1].map(|rank| rows(&timeline, rank, "collective")), [expected.clone(), expected]);
    assert_eq!((timeline.lost(), timeline.arrows), (0, 2000));
}

pub fn calls_in_a_group_keep_their_sizes_and_share_their_time(nccl: Option<&Path>) {
    let (_job, timeline) = case(nccl, "grouped", 2, if nccl.is_none() { &[("GATHERS_ONLY", "1")] } else { &[] });
    // The third call is empty, and launches nothing.
    let mut expected = vec![("all_gather", 0, 800), ("all_gather", 1, 24_000)];
    expected.extend(nccl.map(|_| ("all_reduce", 3, 200)));
    for rank in 0..2 {
        assert_eq!(rows(&timeline, rank, "call").len(), if nccl.is_none() { 2 } else { 4 });
        assert_eq!(rows(&timeline, rank, "collective"), expected);
        let last_call = timeline.of_rank(rank, "call").last().unwrap().end;
        for slice in timeline.of_rank(rank, "collective") {
            assert!(
                slice.args["shared"] == true && slice.args["algbw_gbps"].is_null() && slice.end > last_call,
                "{slice:?}"
            );
        }
    }
}

pub fn the_leaves_of_a_tree_wait_for_a_late_root(nccl: Option<&Path>) {
    let (_job, timeline) = case(nccl, "late-root", 4, &[("NCCL_ALGO", "Tree")]);
    let root = timeline.of_rank(0, "collective")[1];
    for rank in 1..4 {
        let collective = timeline.of_rank(rank, "collective")[1];
        assert!(
            collective.start + 1_500_000_000 < root.start && root.start < collective.end,
            "{collective:?} {root:?}"
        );
    }
    assert!(timeline.of("channel").iter().all(|channel| channel.args["end_is_lower_bound"] == true));
}

pub fn a_non_blocking_communicator_has_the_times_of_its_kernels(nccl: Option<&Path>) {
    let (_job, timeline) = case(nccl, "non-blocking", 2, &[]);
    let (early, late) = (timeline.of_rank(0, "collective")[1], timeline.of_rank(1, "call")[1]);
    assert!(timeline.of_rank(0, "call")[1].end < late.start && late.start < early.end);
    assert_eq!(timeline.arrows, 2);
}

pub fn every_send_of_an_all_to_all_meets_its_receive(nccl: Option<&Path>) -> (Job, Timeline) {
    let job = Job::new();
    let mut command = job.preloaded(nccl);
    command.arg(built("samples/nccl_sweep-cuda")).args([
        "--ranks=4",
        "--as-hosts",
        "--iterations=0",
        "--ops=all_to_all",
        "--min=1048576",
        "--max=1048576",
    ]);
    succeed(command.env("CCLSCOPE_BURST_EVERY", "1"));
    let timeline = job.timeline();
    for rank in 0..4 {
        assert_eq!(
            rows(&timeline, rank, "collective"),
            [[("recv", 0, 1 << 18); 4], [("send", 0, 1 << 18); 4]].concat()
        );
    }
    assert_eq!(timeline.arrows, 16);
    timeline.assert_opens();
    (job, timeline)
}

pub fn a_graph_that_is_replayed_100_times_is_100_instances(nccl: Option<&Path>) {
    let (_job, timeline) = case(nccl, "replays", 2, &[]);
    let expected: Vec<_> =
        [(0, 400, None)].into_iter().chain((0..100).map(|replay| (replay + 1, 800, Some(replay)))).collect();
    for rank in 0..2 {
        let seen = timeline.of_rank(rank, "collective");
        let seen: Vec<_> = seen
            .iter()
            .map(|slice| (slice.number("seq"), slice.number("bytes"), slice.args["replay"].as_u64()))
            .collect();
        assert_eq!(seen, expected);
    }
    assert!(timeline.has_note("A graph keeps what it was captured with"));
    assert_eq!(timeline.arrows, 101);
}

pub fn a_refused_call_takes_no_number(nccl: Option<&Path>) {
    let (_job, timeline) = case(nccl, "refused", 2, &[]);
    for (rank, category) in [(0, "call"), (0, "collective"), (1, "collective")] {
        assert_eq!(rows(&timeline, rank, category), [("all_reduce", 0, 4), ("all_reduce", 1, 8)]);
    }
    assert_eq!(timeline.named("broadcast (refused)").len(), 1);
}

pub fn a_hang_and_an_abort_leave_a_capture_that_shows_them(nccl: Option<&Path>) {
    let job = Job::new();
    succeed(&mut job.preloaded_case(nccl, "hang", 2));
    let timeline = job.timeline();
    assert_eq!(rows(&timeline, 0, "collective"), [("all_reduce", 0, 1024), ("all_reduce (unfinished)", 1, 1024)]);
    assert_eq!(rows(&timeline, 1, "call"), [("all_reduce", 0, 1024)]);
    let job = Job::new();
    succeed(&mut job.preloaded_case(nccl, "abort", 2));
    let timeline = job.timeline();
    assert_eq!([0, 1].map(|rank| timeline.of_rank(rank, "collective").len()), [2, 1]);
    assert_eq!(timeline.named("comm abort").len(), 2);
    timeline.assert_opens();
}

pub fn c_job(job: &Job, nccl: Option<&Path>) -> std::process::Command {
    let mut command = job.preloaded(nccl);
    command.arg(crate::harness::program("job.c", Backend::Cuda));
    command
}
