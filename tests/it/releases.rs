//! Other releases of NCCL, MSCCL and MSCCL++, patched with samples/own_rules.toml and built by hand. nccl.rs has the checks.

use crate::harness::{Backend, Job, build, by_hand, run, succeed};
use crate::nccl::{RANKS, case, check_network, check_phases, sweep};
use crate::timeline::bytes;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

fn each(check: impl Fn(&Path)) {
    for library in std::env::split_paths(&by_hand("CCLSCOPE_TEST_NCCL_RELEASES")) {
        println!("{}", library.display());
        check(&library);
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_RELEASES"]
fn all_reduce_has_the_events_of_its_arithmetic() {
    const SIZE: u64 = 1 << 20;
    each(|nccl| {
        for (algorithm, protocol) in ["Ring", "Tree"]
            .into_iter()
            .flat_map(|algorithm| ["Simple", "LL", "LL128"].map(|protocol| (algorithm, protocol)))
        {
            println!("{algorithm} {protocol}");
            let job = Job::new();
            let timeline = job.whole_timeline(
                sweep(&job, nccl, true, "all_reduce", SIZE).env("NCCL_ALGO", algorithm).env("NCCL_PROTO", protocol),
            );
            let moved = |peers| {
                timeline
                    .of("primitive")
                    .iter()
                    .map(|slice| slice.number("bytes") * slice.peers(peers).len() as u64)
                    .sum::<u64>()
            };
            // In a ring and in a tree, all the data crosses each of so many links twice.
            assert_eq!([moved("send_peers"), moved("recv_peers")], [2 * (RANKS - 1) * SIZE; 2]);
            assert_eq!((timeline.arrows as u64, bytes(&timeline.of("collective"))), (RANKS - 1, RANKS * SIZE));
            assert!(
                timeline
                    .of("collective")
                    .iter()
                    .all(|slice| slice.args["algorithm"] == algorithm && slice.args["protocol"] == protocol)
            );
            check_phases(&timeline, if (algorithm, protocol) == ("Ring", "Simple") { 2 } else { 1 });
            check_network(&timeline, true, protocol);
            let rings = if algorithm == "Ring" { timeline.of("channel").len() } else { 0 };
            assert_eq!(
                [timeline.named("my ring").len(), timeline.named("my ncclLaunchKernel").len()],
                [rings, RANKS as usize]
            );
        }
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_RELEASES"]
fn the_other_operations_have_their_bytes() {
    each(|nccl| check_other_operations(nccl, &[]));
}

fn check_other_operations(nccl: &Path, settings: &[(&str, &str)]) {
    const SIZE: u64 = 1 << 20;
    let job = Job::new();
    let mut command = sweep(&job, nccl, false, "all_gather,reduce_scatter,broadcast,reduce,send_recv", SIZE);
    let timeline = job.whole_timeline(command.envs(settings.iter().copied()));
    for rank in 0..RANKS {
        for op in ["all_gather", "reduce_scatter", "broadcast", "reduce", "send", "recv"] {
            for category in ["call", "collective", "primitive"] {
                let slices = timeline.of_rank(rank, category);
                assert_eq!(bytes(slices.iter().filter(|slice| slice.args["op"] == op)), SIZE, "{op} {category}");
            }
        }
    }
    timeline.assert_opens();
}

/// From 2.31 a variable makes calls take another way to their tasks. One of the libraries must be that new.
#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_RELEASES"]
fn calls_keep_their_identity_through_raw_tasks() {
    const RAW_TASKS: (&str, &str) = ("NCCL_ENQUEUE_REARCH_ENABLE", "1");
    let knows_variable = |nccl: &PathBuf| run(Command::new("grep").args(["-q", RAW_TASKS.0]).arg(nccl)).code == Some(0);
    let nccl = std::env::split_paths(&by_hand("CCLSCOPE_TEST_NCCL_RELEASES")).find(knows_variable);
    let nccl = nccl.expect("CCLSCOPE_TEST_NCCL_RELEASES names no NCCL from 2.31.2 on");
    check_other_operations(&nccl, &[RAW_TASKS]);

    let job = Job::new();
    let timeline = job.whole_timeline(case(&job, &nccl, "all-to-all", RANKS).envs([RAW_TASKS]));
    for rank in 0..RANKS {
        let [collective] = timeline.of_rank(rank, "collective")[..] else {
            panic!("rank {rank} has not one collective")
        };
        assert_eq!((collective.name.as_str(), collective.number("bytes")), ("all_to_all", 160_000));
        // Its channels show its sends and its receives.
        assert_eq!(bytes(&timeline.of_rank(rank, "channel")), 2 * 160_000);
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_RELEASES"]
fn many_calls_in_a_group_and_replays_of_a_graph_keep_their_numbers() {
    each(|nccl| {
        let job = Job::new();
        let timeline = job.whole_timeline(&mut case(&job, nccl, "crowded", 2));
        let seen: BTreeSet<_> = timeline
            .of("collective")
            .iter()
            .map(|slice| (slice.rank, slice.number("seq"), slice.number("bytes")))
            .collect();
        assert_eq!(seen, (0..2).flat_map(|rank| (0..30).map(move |seq| (rank, seq, 400 + 4 * seq))).collect());
        let job = Job::new();
        let timeline = job.whole_timeline(case(&job, nccl, "graph", 2).env("AS_HOSTS", "1"));
        assert_eq!((timeline.of("collective").len(), timeline.arrows), (2 * 3 * 102, 3 * 102));
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_RELEASES"]
fn a_hang_shows_its_peer_and_npkits_variable_is_enough() {
    each(|nccl| {
        let job = Job::new();
        succeed(case(&job, nccl, "hang", 2).env_remove("CCLSCOPE_DIR").env("NPKIT_DUMP_DIR", job.capture()));
        assert_eq!(job.timeline().named("wait for peer (unfinished)")[0].peers("recv_peers"), [1]);
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_RELEASES"]
fn without_the_runtime_the_results_are_right() {
    each(|nccl| {
        let job = Job::new();
        succeed(case(&job, nccl, "crowded", 2).env_remove("CCLSCOPE_DIR"));
        assert!(!job.capture().exists());
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_MSCCL"]
fn msccls_interpreter_has_each_operation() {
    let msccl = by_hand("CCLSCOPE_TEST_MSCCL");
    for protocol in ["Simple", "LL", "LL128"] {
        let job = Job::new();
        std::fs::create_dir(job.path("algorithms")).unwrap();
        std::fs::write(
            job.path("algorithms/pair.xml"),
            include_str!("../programs/msccl_all_reduce.xml").replace("Simple", protocol),
        )
        .unwrap();
        let timeline = job.whole_timeline(case(&job, &msccl, "once", 2).env("MSCCL_ALGO_DIR", job.path("algorithms")));
        let expected: [&[_]; 2] =
            [&["localCopy", "recv", "reduce", "send", "wait for block"], &["recvReduceCopy", "send"]];
        for (rank, expected) in (0..).zip(expected) {
            let mut names: Vec<_> =
                timeline.of_rank(rank, "primitive").iter().map(|slice| slice.name.as_str()).collect();
            names.sort();
            assert_eq!(names, expected, "{protocol}");
            let [collective] = timeline.of_rank(rank, "collective")[..] else { panic!() };
            assert!(collective.args["algorithm"] == "MSCCL" && collective.number("bytes") == 1024);
        }
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_MSCCLPP"]
fn mscclpps_channels_and_proxy_have_each_operation() {
    let prefix = by_hand("CCLSCOPE_TEST_MSCCLPP");
    let flags = format!(
        "-std=c++20 -arch=compute_80 -cudart=shared -I{0}/include -L{0}/lib -lmscclpp -Xlinker --allow-shlib-undefined,-rpath={0}/lib",
        prefix.display()
    );
    let program = build("mscclpp_channels.cu", Backend::Cuda, &Vec::from_iter(flags.split(' ')));
    let (job, port) = (Job::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
    let mut command = job.command(Backend::Cuda, None);
    let timeline = job.whole_timeline(
        command.args(["env", "LD_PRELOAD=libvgpu.so"]).arg(program).arg(format!("lo:127.0.0.1:{port}")),
    );
    for rank in 0..2 {
        let (in_kernel, on_host): (Vec<_>, Vec<_>) =
            timeline.of_rank(rank, "user").into_iter().partition(|slice| slice.lane.contains("block"));
        let words = |slices: Vec<&crate::timeline::Slice>| {
            let word = |slice: &&crate::timeline::Slice| {
                format!("{} {}", slice.name, slice.args["bytes"]).replace(" null", "")
            };
            slices.iter().map(word).collect::<Vec<_>>().join(", ")
        };
        assert_eq!(words(in_kernel), "put 4096, get 4096, signal, wait, put, flush, wait");
        let on_host = words(on_host);
        let expected = "proxy trigger, connection write 4096, proxy trigger, connection updateAndSync, proxy trigger, connection flush";
        assert!(on_host.starts_with(expected), "{on_host}");
    }
}
