//! The profiler plugin: given the callbacks that real releases of NCCL made, given ones that are made up, and under
//! those releases themselves if they were built by hand.

mod releases;

use crate::control::{assert_phases, order, phases};
use crate::harness::{Backend, Job, Ran, assert_warnings, built, by_hand, program, repository, succeed};
use crate::polled::{ONE_QUEUE, assert_polled_and_causal};
use crate::stock::{self, assert_job, c_job, job_rows, rows};
use crate::synthetic::Writer;
use crate::timeline::{Timeline, bytes};
use cclscope_capture::stock::{ProxyOp, StepSizes, StockEvent};
use cclscope_capture::{CommRank, Op, abi};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The release that each version of the ABI was recorded from. The last two get version 6's callbacks in their layout.
const RELEASES: [&str; 8] = ["2.23.4", "2.24.3", "2.26.6", "2.27.7", "2.28.9", "2.30.7", "2.30.7", "2.30.7"];

fn replay_command(job: &Job, backend: Backend, callbacks: &str) -> Command {
    let file = job.path(&format!("callbacks-{:x}", crc32fast::hash(callbacks.as_bytes())));
    fs::write(&file, callbacks).unwrap();
    let mut command = job.command(backend, None);
    command
        .arg(program("replay.cc", Backend::Host))
        .arg(built("libcclscope.so"))
        .arg(file)
        .env("CCLSCOPE_TIMING", "stream,force-plugin")
        .env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// With no driver, whose clock would have nothing to do with the times in the callbacks.
fn replay(job: &Job, callbacks: &str) -> Ran {
    succeed(&mut replay_command(job, Backend::Host, callbacks))
}

fn recorded(version: usize, rank: u64) -> String {
    let text = fs::read_to_string(repository(&format!("tests/plugin/recorded/nccl-{}.{rank}", RELEASES[version - 1])))
        .unwrap();
    format!("version {version}\n{}", text.split_once('\n').unwrap().1)
}

/// Each send of tests/programs/job.c over sockets has a receive of its size, and the steps add up to the operations.
fn assert_network(timeline: &Timeline) {
    let transfers = |name: &str, rank| {
        let steps = timeline.of_rank(rank, "net").into_iter().filter(|slice| slice.name == name);
        let mut steps: Vec<_> = steps
            .map(|slice| {
                (slice.args["op"].to_string().replace("recv", "send"), slice.number("seq"), slice.number("bytes"))
            })
            .collect();
        steps.sort();
        steps
    };
    for rank in 0..2 {
        let sent = transfers("net send", rank);
        assert_eq!(sent, transfers("net recv", 1 - rank));
        // In a ring of two, an all-reduce sends its size once, and LL doubles that with its flags.
        let of_last = sent.iter().filter(|(op, seq, _)| op.contains("all_reduce") && *seq == 6);
        assert_eq!(of_last.map(|(.., bytes)| bytes).sum::<u64>(), 6400);
        assert!(sent.contains(&("\"send\"".to_owned(), 0, 2400)));
        assert_eq!(bytes(&timeline.of_rank(rank, "net")), bytes(&timeline.of_rank(rank, "proxy")));
    }
}

#[test]
fn the_recorded_callbacks_of_every_version_give_the_jobs_calls() {
    for version in 1..=8 {
        let job = Job::new();
        (0..2).for_each(|rank| assert_warnings(&replay(&job, &recorded(version, rank)), 1, "there is no CUDA driver"));
        let timeline = job.timeline();
        assert_job(&timeline, &["call"]);
        assert_network(&timeline);
        assert_eq!(timeline.has_note("didn't tell its communicators' sizes"), version < 4);
        for rank in 0..2 {
            // From 2.29 a broadcast has no task.
            let is_timed = |row: &(&str, u64, u64)| version >= 3 && (version < 6 || row.0 != "broadcast");
            assert_eq!(
                rows(&timeline, rank, "collective"),
                job_rows(rank).into_iter().filter(is_timed).collect::<Vec<_>>(),
                "{version}"
            );
            for call in timeline.of_rank(rank, "call").into_iter().filter(|call| call.args["peer"].is_null()) {
                let bypassed = version >= 6 && call.name == "broadcast";
                assert_eq!(
                    (
                        call.args["bypassed_plugin"] == true,
                        call.args["algorithm"] == "Ring",
                        call.args["protocol"] == "LL"
                    ),
                    (bypassed, !bypassed, !bypassed)
                );
            }
        }
        for slice in timeline.of("collective") {
            assert_eq!(slice.args["timed_by"], if version == 3 { "proxy" } else { "plugin" });
            let is_transfer = !slice.args["peer"].is_null();
            assert_eq!(slice.args["end_is_lower_bound"] == true, is_transfer);
            assert_eq!(slice.args["shared"] == true, is_transfer && slice.number("seq") == 0);
            assert_eq!(slice.args["algbw_gbps"].is_null(), is_transfer || version == 3);
        }
        if version == 6 {
            timeline.assert_opens();
        }
    }
}

#[test]
fn channel_events_are_off_by_default_and_refused_where_they_do_harm() {
    let harms = [
        (3, "fail an uneven all-to-all"),
        (4, "fail an uneven all-to-all"),
        (6, "unless cclscope is preloaded"),
        (7, "crash"),
        (8, "crash"),
    ];
    for version in 1..=8 {
        for timing in ["", "plugin"] {
            let job = Job::new();
            let ran =
                succeed(replay_command(&job, Backend::Host, &recorded(version, 0)).env("CCLSCOPE_TIMING", timing));
            let refusals: Vec<_> = ran.stderr.lines().filter(|line| line.contains("are left off")).collect();
            let harm = harms.iter().find(|harm| harm.0 == version && timing == "plugin");
            assert_eq!(refusals.len(), usize::from(harm.is_some()), "{}", ran.stderr);
            assert!(harm.is_none_or(|harm| refusals[0].contains(harm.1)));
            let is_allowed = timing == "plugin" && version == 5;
            assert_eq!(job.timeline().of("channel").is_empty(), !is_allowed, "{version} {timing}");
        }
    }
}

#[test]
fn a_channel_lasts_from_the_librarys_first_time_to_its_second() {
    let (job, callbacks) = (Job::new(), recorded(4, 0));
    replay(&job, &callbacks);
    let last_word = |line: &str| i64::from_str_radix(line.rsplit(' ').next().unwrap(), 16).unwrap();
    let word = |line: &str, index| line.split(' ').nth(index).unwrap_or("").to_owned();
    let total = |verb: &str, code: &str| -> i128 {
        callbacks
            .lines()
            .filter(|line| word(line, 0) == verb && word(line, 2) == code)
            .map(|line| i128::from(last_word(line)))
            .sum()
    };
    let nanos: i64 = job.timeline().of("channel").iter().map(|slice| slice.nanos()).sum();
    assert_eq!(i128::from(nanos), total("state", "22") - total("start", "40"));
}

#[test]
fn the_plugin_alone_knows_the_streams_of_calls_from_version_5() {
    for version in [4, 5, 8] {
        let job = Job::new();
        replay(&job, &recorded(version, 0));
        let story = crate::streams::stories(&job).concat();
        let stream = if version < 5 { "on ?" } else { "on a0" };
        assert!(story.len() == job_rows(0).len() && story.iter().all(|line| line.ends_with(stream)), "{story:?}");
    }
}

#[test]
fn no_callback_allocates() {
    for version in [1, 4, 6] {
        let job = Job::new();
        let said = succeed(
            replay_command(&job, Backend::Host, &recorded(version, 0)).arg("20").env("CCLSCOPE_BURST_EVERY", "1"),
        )
        .stdout;
        assert!(said.contains(" 0.00 allocations per operation, 0 of "), "{said}");
    }
}

/// Callbacks of version 7 for one rank of two. Words are hexadecimal.
struct Script {
    text: String,
    next_id: u32,
}

const EPOCH: u64 = 0x1790_0000_0000_0000;

impl Script {
    fn new() -> Script {
        Script { text: "version 7\ninit abc 0 2\n".to_owned(), next_id: 0 }
    }

    fn start(&mut self, words: &str) -> u32 {
        self.next_id += 1;
        self.text += &format!("start {} {words}\n", self.next_id);
        self.next_id
    }

    fn line(&mut self, line: String) {
        self.text += &(line + "\n");
    }

    /// Of 256 floats.
    fn call(&mut self, captured: bool) -> u32 {
        let call = self.start(&format!("200 0 0 \"AllReduce 100 \"ncclFloat32 0 0 {}", u8::from(captured)));
        self.line(format!("stop {call}"));
        call
    }

    fn task(&mut self, call: u32, channels: u8, symmetric: bool) -> u32 {
        let group = self.start("1");
        let words = format!(
            "2 @{call} 0 0 \"AllReduce 0 0 100 0 \"ncclFloat32 {channels:x} \"RING \"SIMPLE @{group} 0 {}",
            u8::from(symmetric)
        );
        let task = self.start(&words);
        self.line(format!("stop {task}\nstop {group}"));
        task
    }

    fn channel(&mut self, task: u32, channel: u8, start: u64, end: u64) -> u32 {
        let id = self.start(&format!("40 @{task} 0 {channel:x} {start:x}"));
        self.line(format!("state {id} 22 {end:x}\nstop {id}"));
        id
    }

    fn timeline(&self) -> (Job, Timeline) {
        let job = Job::new();
        replay(&job, &self.text);
        let timeline = job.timeline();
        (job, timeline)
    }
}

#[test]
fn channels_with_a_time_of_zero_are_left_out_and_reported() {
    let mut script = Script::new();
    for launch in 0..3 {
        let call = script.call(false);
        let task = script.task(call, 8, false);
        for channel in 0..8 {
            let start = EPOCH + launch * 10_000;
            script.channel(
                task,
                channel,
                if channel == 2 && launch < 2 { 0 } else { start },
                if channel == 5 && launch < 2 { 0 } else { start + 3000 },
            );
        }
    }
    let (_job, timeline) = script.timeline();
    timeline.assert_warns("channels left out, since the library gave them a time of zero or another launch's: 4");
    assert_eq!(timeline.of("channel").iter().map(|slice| slice.nanos()).collect::<Vec<_>>(), [3000; 20]);
    let names: Vec<_> = timeline.of("collective").iter().map(|slice| slice.name.as_str()).collect();
    assert_eq!(names, ["all_reduce (incomplete)", "all_reduce (incomplete)", "all_reduce"]);
}

#[test]
fn once_two_launches_get_the_same_time_no_later_one_is_believed() {
    let mut script = Script::new();
    for start in [0, 10_000, 10_000, 20_000] {
        let call = script.call(false);
        let task = script.task(call, 1, false);
        script.channel(task, 0, EPOCH + start, EPOCH + start + 3000);
    }
    let (_job, timeline) = script.timeline();
    assert_eq!(rows(&timeline, 0, "collective"), [("all_reduce", 0, 1024), ("all_reduce", 1, 1024)]);
    assert_eq!(timeline.of("call").len(), 4);
}

#[test]
fn a_graph_that_only_the_plugin_sees_has_an_instance_for_each_replay() {
    let mut script = Script::new();
    let call = script.call(true);
    for replay in 0..100 {
        let task = script.task(call, 1, false);
        script.channel(task, 0, EPOCH + replay * 10_000, EPOCH + replay * 10_000 + 3000);
    }
    let (_job, timeline) = script.timeline();
    let seen: Vec<_> =
        timeline.of("collective").iter().map(|slice| (slice.number("seq"), slice.number("replay"))).collect();
    assert_eq!(seen, (0..100).map(|replay| (replay, replay)).collect::<Vec<_>>());
}

#[test]
fn stopped_events_strange_pointers_and_unknown_types_do_no_harm() {
    let mut script = Script::new();
    let call = script.call(false);
    let task = script.task(call, 1, true);
    let channel = script.channel(task, 0, EPOCH, EPOCH + 3000);
    script.line(format!(
        "state {channel} 22 {EPOCH:x}\nstop {channel}\nstop {task}\nstate {task} 9 1\nstate {call} 999\nstop {call}"
    ));
    // Another process's proxy operations: with a pointer of another plugin's, and with a handle of ours.
    for parent in ["7fffdeadbee0".to_owned(), format!("@{task}")] {
        let operation = script.start(&format!("8 {parent} 1 7ffffff0 100000001 100000000"));
        let step = script.start(&format!("10 @{operation} 1 0"));
        script.line(format!("state {step} 9 40\nstop {step}\nstop {operation}\nstate {step} 9 40"));
    }
    for words in ["40 7fffdeadbee0 0 0 1", "10 ffffffffffffffff", "8000 0 0", "80 0 0", "20", "0", "ffffffffffffffff"] {
        script.start(words);
    }
    let (_job, timeline) = script.timeline();
    let [collective] = timeline.of("collective")[..] else { panic!("{:?}", timeline.slices) };
    assert_eq!((collective.nanos(), &collective.args["algorithm"]), (3000, &"Symmetric".into()));
    timeline.assert_warns("proxy operations left out, since the process that they ran for is not in the capture: 1");
}

#[test]
fn a_copy_engine_collective_is_timed_on_its_stream() {
    let (job, mut script) = (Job::new(), Script::new());
    let call = script.start("200 0 0 \"AllGather 100 \"ncclFloat32");
    script.line(format!("stop {call}"));
    let copies = script.start(&format!("1000 @{call} 0 0 \"AllGather 0 0 400 0 \"ncclInt8 \"UC"));
    script.line(format!("stop {copies}"));
    let timeline = job.whole_timeline(&mut replay_command(&job, Backend::Cuda, &script.text));
    assert_eq!(rows(&timeline, 0, "collective"), [("all_gather", 0, 2048)]);
    let arguments = &timeline.of("collective")[0].args;
    assert_eq!(
        [&arguments["algorithm"], &arguments["timed_by"], &arguments["dtype"]],
        ["CopyEngine", "stream", "float32"]
    );
}

#[test]
fn a_proxy_operation_that_runs_in_another_process_belongs_to_the_rank_that_called() {
    let job = Job::new();
    let [mut caller, mut relay] = [0, 1].map(|rank| Writer::new("node", 0, Some(rank), "", Some((7, rank, 3))));
    let (op, peer) = (Op(abi::CCLSCOPE_OP_ALL_REDUCE as u8), CommRank(2));
    let proxy = ProxyOp {
        id: 5,
        pid: caller.pid(),
        comm: 1,
        op,
        seq: 9,
        channel: 0,
        peer,
        is_send: true,
        steps: 1,
        sizes: StepSizes::Own,
    };
    relay.stock(10, StockEvent::ProxyBegin(proxy)).stock(20, StockEvent::ProxyStep { id: 5, is_end: false, bytes: 64 });
    relay.stock(30, StockEvent::ProxyStep { id: 5, is_end: true, bytes: 0 }).stock(40, StockEvent::ProxyEnd { id: 5 });
    relay.flush(50).save(&job);
    caller.flush(50).save(&job);
    let timeline = job.timeline();
    assert_eq!([0, 1].map(|rank| rows(&timeline, rank, "net")), [vec![("net send", 9, 64)], vec![]]);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_SOURCE"]
fn the_pinned_layout_is_that_of_the_real_headers() {
    let source = by_hand("CCLSCOPE_TEST_NCCL_SOURCE");
    let (job, headers) = (Job::new(), source.join("src/include/plugin/profiler"));
    let versions: Vec<_> = (1..=8).filter(|version| headers.join(format!("profiler_v{version}.h")).exists()).collect();
    assert!(versions.len() >= 6);
    let mut text =
        "#include <cstddef>\n#include <cstdint>\ntypedef int ncclResult_t, ncclDebugLogger_t, ncclPid_t;\n".to_owned();
    for version in &versions {
        text += &format!("typedef int ncclProfilerEventState_v{version}_t;\n#include \"profiler_v{version}.h\"\n");
    }
    for line in
        fs::read_to_string(repository("tests/plugin/layout.txt")).unwrap().lines().filter(|line| !line.starts_with('#'))
    {
        let [version, field, offset, size] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let (kind, field) = field.strip_prefix("state.").map_or(("Descr", field), |field| ("StateArgs", field));
        let name = format!("ncclProfilerEvent{kind}_v{version}_t");
        if versions.contains(&version.parse().unwrap()) {
            text += &format!(
                "static_assert(offsetof({name}, {field}) == {offset} && sizeof((({name}*)0)->{field}) == {size}, \"{line}\");\n"
            );
        }
    }
    fs::write(job.path("layout.cc"), text).unwrap();
    succeed(Command::new("c++").arg("-fsyntax-only").arg("-I").arg(headers).arg(job.path("layout.cc")));
}
