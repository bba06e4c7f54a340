//! NCCL 2.30.7, patched and built by hand, on the virtual GPU. docs/testing.md says what the library must hold.

use crate::harness::{Backend, CCLSCOPE, Job, built, by_hand, cclscope, program, succeed};
use crate::timeline::{Slice, Timeline, bytes};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

pub const RANKS: u64 = 4;
const SIZE: u64 = 6 << 20;
const PROTOCOLS: [&str; 3] = ["Simple", "LL", "LL128"];

fn library() -> PathBuf {
    by_hand("CCLSCOPE_TEST_NCCL")
}

/// One call of each size, whose every element the sample checks.
pub fn sweep(job: &Job, nccl: &Path, sockets: bool, ops: &str, size: u64) -> Command {
    let mut command = job.command(Backend::Cuda, Some(nccl));
    command
        .arg(built("samples/nccl_sweep-cuda"))
        .args(["--ranks=4", "--iterations=0", "--ops", ops])
        .args(sockets.then_some("--as-hosts"));
    command.args([format!("--min={size}"), format!("--max={size}")]);
    command
}

pub fn case(job: &Job, nccl: &Path, name: &str, ranks: u64) -> Command {
    let mut command = job.command(Backend::Cuda, Some(nccl));
    command.arg(program("nccl_cases.cc", Backend::Cuda)).args([name, &ranks.to_string()]);
    command
}

/// The slices of a category on the lanes of a channel's groups or connections.
fn inside<'a>(timeline: &'a Timeline, channel: &Slice, category: &str) -> Vec<&'a Slice> {
    let prefix = channel.lane.split(" (").next().unwrap().to_owned() + " ";
    timeline.of_rank(channel.rank, category).into_iter().filter(|slice| slice.lane.starts_with(&prefix)).collect()
}

/// How many there are of each name, and their bytes.
fn totals<'a>(slices: &[&'a Slice]) -> BTreeMap<&'a str, (u64, u64)> {
    let mut totals = BTreeMap::new();
    for slice in slices {
        let (count, bytes) = totals.entry(slice.name.as_str()).or_insert((0, 0));
        (*count, *bytes) = (*count + 1, *bytes + slice.number("bytes"));
    }
    totals
}

/// Every primitive waits once for each of its slices, and copies all its bytes.
pub fn check_phases(timeline: &Timeline, slices_each: usize) {
    let (waits, copies) = (timeline.of("wait"), timeline.of("copy"));
    for primitive in timeline.of("primitive") {
        let own = |phases: &[&'_ Slice]| -> Vec<u64> {
            let is_own = |phase: &&&Slice| {
                phase.rank == primitive.rank && phase.lane == primitive.lane && primitive.covers(phase)
            };
            phases.iter().filter(is_own).map(|phase| phase.number("bytes")).collect()
        };
        assert_eq!(
            (own(&waits).len(), own(&waits).iter().sum()),
            (slices_each, primitive.number("bytes")),
            "{primitive:?}"
        );
        assert_eq!(
            own(&copies),
            own(&waits).into_iter().filter(|&bytes| bytes > 0).collect::<Vec<_>>(),
            "{primitive:?}"
        );
    }
}

/// Over sockets, each slice that a primitive sends is one transfer, at both ends. Over P2P there is none.
pub fn check_network(timeline: &Timeline, sockets: bool, protocol: &str) {
    let on_the_wire = |bytes: u64| match protocol {
        "LL" => bytes.div_ceil(8) * 16,
        "LL128" => bytes.div_ceil(1920) * 2048,
        _ => bytes,
    };
    let channel = |slice: &Slice| slice.lane.split(' ').nth(1).unwrap().to_owned();
    let identity = |slice: &Slice| (channel(slice), slice.number("seq"));
    let mut expected = Vec::new();
    for wait in timeline.of("wait").into_iter().filter(|_| sockets) {
        expected.extend(
            wait.peers("send_peers")
                .into_iter()
                .map(|peer| (wait.rank, peer, identity(wait), on_the_wire(wait.number("bytes")))),
        );
    }
    let transfer = |slice: &Slice, from, to| (from, to, identity(slice), slice.number("bytes"));
    let mut sent: Vec<_> =
        timeline.named("net send").iter().map(|slice| transfer(slice, slice.rank, slice.number("peer"))).collect();
    let mut received: Vec<_> =
        timeline.named("net recv").iter().map(|slice| transfer(slice, slice.number("peer"), slice.rank)).collect();
    [&mut expected, &mut sent, &mut received].into_iter().for_each(|transfers| transfers.sort());
    assert_eq!(sent, expected);
    assert_eq!(received, expected);
    assert_eq!(expected.is_empty(), !sockets);
}

/// Runs one all-reduce, and checks all that doesn't depend on the algorithm.
fn all_reduce(nccl: &Path, algorithm: &str, protocol: &str, sockets: bool) -> Timeline {
    let job = Job::new();
    let timeline = job.whole_timeline(
        sweep(&job, nccl, sockets, "all_reduce", SIZE).env("NCCL_ALGO", algorithm).env("NCCL_PROTO", protocol),
    );
    timeline.assert_opens();
    assert_eq!(timeline.arrows as u64, RANKS - 1);
    let comm = &timeline.slices[0].args["comm"];
    assert!(
        timeline
            .slices
            .iter()
            .all(|slice| slice.args["comm"] == *comm && slice.args["op"] == "all_reduce" && slice.args["seq"] == 0)
    );
    for rank in 0..RANKS {
        let ([call], [collective]) = (&timeline.of_rank(rank, "call")[..], &timeline.of_rank(rank, "collective")[..])
        else {
            panic!()
        };
        assert_eq!(
            [call.number("bytes"), collective.number("bytes"), bytes(&timeline.of_rank(rank, "channel"))],
            [SIZE; 3]
        );
        assert_eq!([&collective.args["algorithm"], &collective.args["protocol"]], [algorithm, protocol]);
        assert!(timeline.of_rank(rank, "group").iter().all(|group| group.end <= collective.end));
    }
    check_phases(&timeline, if (algorithm, protocol) == ("Ring", "Simple") { 2 } else { 1 });
    check_network(&timeline, sockets, protocol);
    timeline
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn ring_all_reduce_has_the_events_of_its_arithmetic() {
    let nccl = library();
    // A chunk is 4 of Simple's 8 steps of 512 KiB, and the data in one step of the others.
    for (protocol, chunk) in PROTOCOLS.into_iter().zip([2 << 20, 32 << 10, 576_000]) {
        for sockets in [false, true] {
            let timeline = all_reduce(&nccl, "Ring", protocol, sockets);
            for channel in timeline.of("channel") {
                let (rounds, share) =
                    (channel.number("bytes").div_ceil(RANKS * chunk), channel.number("bytes") / RANKS);
                let each_round = [
                    ("send", 1),
                    ("recvReduceSend", RANKS - 2),
                    ("recvReduceCopySend", 1),
                    ("recvCopySend", RANKS - 2),
                    ("recv", 1),
                ];
                let expected = each_round.map(|(name, times)| (name, (times * rounds, times * share)));
                assert_eq!(
                    totals(&inside(&timeline, channel, "primitive")),
                    BTreeMap::from(expected),
                    "{protocol} {sockets}"
                );
                let [group] = inside(&timeline, channel, "group")[..] else { panic!() };
                let next = timeline
                    .of_rank(group.peers("send_peers")[0], "group")
                    .into_iter()
                    .find(|next| next.lane == group.lane);
                assert_eq!(next.unwrap().peers("recv_peers"), [channel.rank]);
            }
        }
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn tree_all_reduce_has_the_events_of_its_arithmetic() {
    let nccl = library();
    for protocol in PROTOCOLS {
        for sockets in [false, true] {
            let timeline = all_reduce(&nccl, "Tree", protocol, sockets);
            let mut trees: BTreeMap<&str, (u64, u64, BTreeSet<u64>)> = BTreeMap::new();
            for channel in timeline.of("channel") {
                let (groups, primitives) =
                    (inside(&timeline, channel, "group"), inside(&timeline, channel, "primitive"));
                let upward = groups.iter().find(|group| group.lane.ends_with("group0")).unwrap();
                let names: &[&str] = match (groups.len(), upward.peers("recv_peers").len()) {
                    (1, _) => &["recvReduceCopySend"],
                    (_, 0) => &["send", "recv"],
                    _ => &["recvReduceSend", "recvCopySend"],
                };
                // All the channel's bytes go up once and down once, in chunks of one size.
                let chunks = channel.number("bytes").div_ceil(primitives[0].number("bytes"));
                assert_eq!(
                    totals(&primitives),
                    names.iter().map(|&name| (name, (chunks, channel.number("bytes")))).collect()
                );
                let (roots, children, chunk_counts) = trees.entry(&channel.lane).or_default();
                (*roots, *children) =
                    (*roots + u64::from(groups.len() == 1), *children + upward.peers("recv_peers").len() as u64);
                chunk_counts.insert(chunks);
            }
            assert!(trees.values().all(|(roots, children, chunk_counts)| (*roots, *children, chunk_counts.len()) == (1, RANKS - 1, 1)));
        }
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn every_send_meets_its_receive() {
    let nccl = library();
    for (ops, size, protocol) in
        [("send_recv", SIZE, "Simple"), ("send_recv", 1024, "LL"), ("all_to_all", 1 << 20, "Simple")]
    {
        for sockets in [false, true] {
            let job = Job::new();
            let timeline =
                job.whole_timeline(sweep(&job, &nccl, sockets, ops, size).env("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1"));
            timeline.assert_opens();
            let pairs = |name: &str| -> BTreeSet<_> {
                let ends = |slice: &Slice| {
                    if name == "send" { (slice.rank, slice.number("peer")) } else { (slice.number("peer"), slice.rank) }
                };
                let slices = timeline.of("collective").into_iter().filter(|slice| slice.name == name);
                slices.map(|slice| (ends(slice), slice.number("seq"), slice.number("bytes"))).collect()
            };
            let all = (0..RANKS).flat_map(|from| (0..RANKS).map(move |to| (from, to)));
            let expected: BTreeSet<_> = match ops {
                "send_recv" => all.filter(|(from, to)| (from + 1) % RANKS == *to).map(|ends| (ends, 0, size)).collect(),
                _ => all.map(|ends| (ends, 0, size / RANKS)).collect(),
            };
            assert_eq!([pairs("send"), pairs("recv")], [expected.clone(), expected.clone()]);
            assert_eq!(timeline.arrows, expected.len());
            for rank in 0..RANKS {
                assert_eq!(bytes(&timeline.of_rank(rank, "channel")), 2 * size);
                // What a rank sends to itself is a plain copy.
                let moved = if ops == "send_recv" { size } else { size - size / RANKS };
                let totals = totals(&timeline.of_rank(rank, "primitive"));
                assert_eq!(
                    totals.iter().map(|(name, total)| (*name, total.1)).collect::<Vec<_>>(),
                    [("recv", moved), ("send", moved)]
                );
                assert_eq!(totals["recv"].0, totals["send"].0);
            }
            check_phases(&timeline, 1);
            check_network(&timeline, sockets, protocol);
        }
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn the_other_collectives_have_their_bytes_and_one_sequence() {
    let nccl = library();
    let (job, ops, size) = (Job::new(), ["all_gather", "reduce_scatter", "broadcast", "reduce"], 1 << 20);
    let timeline = job.whole_timeline(&mut sweep(&job, &nccl, false, &ops.join(","), size));
    for rank in 0..RANKS {
        for (seq, op) in ops.into_iter().enumerate() {
            for category in ["call", "collective", "channel", "primitive"] {
                let slices: Vec<_> =
                    timeline.of_rank(rank, category).into_iter().filter(|slice| slice.args["seq"] == seq).collect();
                assert!(slices.iter().all(|slice| slice.args["op"] == op));
                assert_eq!(bytes(&slices), size, "{op} {category}");
            }
        }
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn pat_has_its_steps() {
    let (nccl, job, size) = (library(), Job::new(), 1 << 18);
    let mut command = sweep(&job, &nccl, true, "all_gather,reduce_scatter", size);
    let timeline = job.whole_timeline(command.env("NCCL_PAT_ENABLE", "1").env("NCCL_ALGO", "PAT"));
    assert!(timeline.of("collective").iter().all(|slice| slice.args["algorithm"] == "PAT"));
    for rank in 0..RANKS {
        let moved: Vec<_> =
            totals(&timeline.of_rank(rank, "primitive")).into_iter().map(|(name, total)| (name, total.1)).collect();
        assert!(
            matches!(moved[..], [("patCopy", copied), ("patReduce", reduced)] if copied.min(reduced) >= size),
            "{moved:?}"
        );
    }
    assert_eq!(bytes(&timeline.named("net send")), 2 * (RANKS - 1) * size);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn without_the_runtime_the_results_are_the_same_and_nothing_is_written() {
    let nccl = library();
    for (algorithm, protocol) in
        ["Ring", "Tree"].into_iter().flat_map(|algorithm| PROTOCOLS.map(|protocol| (algorithm, protocol)))
    {
        for sockets in [false, true] {
            let job = Job::new();
            let mut command = sweep(&job, &nccl, sockets, "all_reduce,send_recv", 1 << 20);
            let ran =
                succeed(command.env_remove("CCLSCOPE_DIR").env("NCCL_ALGO", algorithm).env("NCCL_PROTO", protocol));
            assert!(ran.stdout.ends_with("Every element right.\n"));
            assert_eq!((ran.stderr.as_str(), std::fs::read_dir(job.path("")).unwrap().count()), ("", 0));
        }
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn the_folder_alone_is_enough_to_record() {
    let (nccl, job) = (library(), Job::new());
    let timeline =
        job.whole_timeline(case(&job, &nccl, "once", 2).env_remove("CCLSCOPE_LIB").env("CCLSCOPE_EVENTS", "primitive"));
    assert_eq!(["collective", "primitive", "wait", "call"].map(|category| timeline.of(category).len()), [2, 6, 0, 0]);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn two_communicators_are_apart_and_peers_are_global_ranks() {
    let (nccl, job) = (library(), Job::new());
    let timeline = job.whole_timeline(&mut case(&job, &nccl, "two-comms", 2));
    for rank in 0..2 {
        let seen: Vec<_> = timeline
            .of_rank(rank, "collective")
            .iter()
            .map(|slice| (slice.lane.as_str(), slice.number("seq"), slice.number("bytes")))
            .collect();
        assert_eq!(seen, [("comm0", 0, 1024), ("comm1", 0, 2048), ("comm1", 1, 4096)]);
        assert!(timeline.of_rank(rank, "group").iter().all(|group| group.peers("send_peers") == [1 - rank]));
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn two_gpus_in_one_process_and_a_communicator_of_one_rank_are_recorded() {
    let (nccl, job) = (library(), Job::new());
    let timeline = job.whole_timeline(&mut case(&job, &nccl, "one-process", 1));
    assert_eq!([0, 1].map(|rank| timeline.of_rank(rank, "primitive").len()), [3, 3]);
    let job = Job::new();
    let timeline = job.whole_timeline(&mut case(&job, &nccl, "once", 1));
    assert_eq!(
        timeline.slices.iter().map(|slice| (slice.category.as_str(), slice.number("bytes"))).collect::<Vec<_>>(),
        [("call", 1024)]
    );
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn two_thousand_all_reduces_without_synchronisation_all_appear() {
    let (nccl, job) = (library(), Job::new());
    let timeline = job.whole_timeline(&mut case(&job, &nccl, "unsynchronised", 2));
    for rank in 0..2 {
        let numbers =
            |category| timeline.of_rank(rank, category).iter().map(|slice| slice.number("seq")).collect::<Vec<_>>();
        assert_eq!(numbers("collective"), (0..2000).collect::<Vec<_>>());
        assert_eq!(numbers("group"), (0..8).chain(1009..1017).collect::<Vec<_>>());
    }
    timeline.assert_opens();
}

/// The operation, `seq` and bytes of each of a rank's collectives, checked against its channels.
fn collectives(timeline: &Timeline, rank: u64) -> BTreeSet<(&str, u64, u64)> {
    let mut found = BTreeSet::new();
    for slice in timeline.of_rank(rank, "collective") {
        let channels: Vec<_> = timeline
            .of_rank(rank, "channel")
            .into_iter()
            .filter(|channel| channel.args["seq"] == slice.args["seq"])
            .collect();
        assert!(channels.iter().all(|channel| slice.covers(channel)));
        // An all-to-all's channels show its sends and its receives.
        assert_eq!(bytes(&channels), slice.number("bytes") * if slice.name == "all_to_all" { 2 } else { 1 });
        assert!(found.insert((slice.name.as_str(), slice.number("seq"), slice.number("bytes"))));
    }
    found
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn calls_in_one_group_keep_their_own_numbers_and_sizes() {
    let nccl = library();
    let cases: [(_, _, &[_]); 3] = [
        // The third call is empty, and launches nothing.
        ("grouped", 2, &[("all_gather", 0, 800), ("all_gather", 1, 24_000), ("all_reduce", 3, 200)]),
        ("broadcasts", 3, &[("broadcast", 0, 4000), ("broadcast", 1, 8000), ("broadcast", 2, 12_000)]),
        ("all-to-all", 4, &[("all_to_all", 0, 160_000)]),
    ];
    for (name, ranks, expected) in cases {
        let job = Job::new();
        let timeline = job.whole_timeline(case(&job, &nccl, name, ranks).env("AS_HOSTS", "1"));
        (0..ranks).for_each(|rank| assert_eq!(collectives(&timeline, rank), expected.iter().copied().collect()));
        assert_eq!(timeline.arrows, expected.len() * (ranks as usize - 1));
        timeline.assert_opens();
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn a_graph_that_is_replayed_100_times_is_100_instances() {
    let nccl = library();
    for sockets in [false, true] {
        let job = Job::new();
        let timeline = job.whole_timeline(case(&job, &nccl, "graph", 2).envs(sockets.then_some(("AS_HOSTS", "1"))));
        // A plain call comes before the replays, and another after 50 of them.
        let replays = |range: std::ops::Range<u64>| range.map(|replay| (800, Some(replay)));
        let expected: Vec<_> = (0..)
            .zip([(400, None)].into_iter().chain(replays(0..50)).chain([(600, None)]).chain(replays(50..100)))
            .collect();
        for (rank, name) in [0, 1].into_iter().flat_map(|rank| ["all_reduce", "send", "recv"].map(|name| (rank, name)))
        {
            let slices = timeline.of_rank(rank, "collective").into_iter().filter(|slice| slice.name == name);
            let seen =
                slices.map(|slice| (slice.number("seq"), (slice.number("bytes"), slice.args["replay"].as_u64())));
            assert_eq!(seen.collect::<Vec<_>>(), expected);
        }
        let detailed =
            |category| timeline.of(category).iter().map(|slice| slice.number("seq")).collect::<BTreeSet<_>>();
        assert_eq!(detailed("primitive"), [0, 1, 51].into());
        assert_eq!(detailed("net"), if sockets { [0, 1, 51].into() } else { [].into() });
        assert_eq!(timeline.arrows, 3 * 102);
        timeline.assert_opens();
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn the_leaves_of_a_tree_wait_for_a_late_root() {
    let (nccl, job) = (library(), Job::new());
    let timeline = job.whole_timeline(case(&job, &nccl, "late-root", 4).env("NCCL_ALGO", "Tree"));
    let root = timeline.of_rank(0, "collective")[1];
    for rank in 1..4 {
        let collective = timeline.of_rank(rank, "collective")[1];
        assert!(collective.start < root.start && root.start < collective.end);
        assert!(timeline.of_rank(rank, "wait").iter().any(|wait| wait.nanos() > 1_500_000_000));
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn a_non_blocking_communicator_has_the_times_of_its_kernels() {
    let (nccl, job) = (library(), Job::new());
    let timeline = job.whole_timeline(&mut case(&job, &nccl, "non-blocking", 2));
    let (early, late) = (timeline.of_rank(0, "collective")[1], timeline.of_rank(1, "call")[1]);
    assert!(timeline.of_rank(0, "call")[1].end < late.start && late.start < early.end);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn a_hung_collective_shows_its_primitive_and_its_peer() {
    let (nccl, job) = (library(), Job::new());
    succeed(&mut case(&job, &nccl, "hang", 2));
    let timeline = job.timeline();
    let cut: BTreeSet<_> = timeline
        .slices
        .iter()
        .filter(|slice| slice.args["cut"] == "unfinished")
        .map(|slice| (slice.rank, slice.number("seq"), slice.category.as_str()))
        .collect();
    assert_eq!(cut, ["collective", "channel", "group", "primitive", "wait"].map(|category| (0, 1, category)).into());
    assert_eq!(timeline.named("wait for peer (unfinished)")[0].peers("recv_peers"), [1]);
    timeline.assert_opens();
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn an_aborted_communicator_leaves_a_capture_that_reads() {
    let (nccl, job) = (library(), Job::new());
    succeed(&mut case(&job, &nccl, "abort", 2));
    let timeline = job.timeline();
    assert_eq!([0, 1].map(|rank| timeline.of_rank(rank, "collective").len()), [2, 1]);
    timeline.assert_opens();
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn a_call_that_the_interposers_the_plugin_and_the_probes_all_see_is_one_collective() {
    let (nccl, job) = (library(), Job::new());
    // The program asks for the packaged library.
    let mut command = job.command(Backend::Cuda, None);
    command
        .args([CCLSCOPE, "run", "-o", "capture", "--nccl"])
        .arg(&nccl)
        .arg("--")
        .arg(program("job.c", Backend::Cuda));
    let said = succeed(command.env("AS_HOSTS", "1")).stderr;
    assert!(said.contains("the job used NCCL 2.30.7") && said.contains("recorded through its probes."), "{said}");
    let timeline = job.timeline();
    timeline.assert_whole();
    crate::stock::assert_job(&timeline, &["call", "collective"]);
    assert!(timeline.slices.iter().all(|slice| slice.args["timed_by"].is_null()));
    assert!(!timeline.of("wait").is_empty() && !timeline.of("net").is_empty() && timeline.of("proxy").is_empty());
    assert!(succeed(cclscope(["doctor", "--nccl"]).arg(&nccl)).stdout.contains("Depth: instrumented"));
}
