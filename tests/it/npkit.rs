//! NPKit's dumps, made up here. reference.rs has a real one.

use crate::harness::{Backend, Job, cclscope, run, succeed};
use crate::timeline::Timeline;

const EPOCH: u64 = 1_790_000_000_000_000_123;

/// Each has an id, a size, the reserved field and a time.
pub fn records(all: &[(u8, u32, u32, u64)]) -> Vec<u8> {
    let word = |&(id, size, reserved, time): &(u8, u32, u32, u64)| {
        u128::from(id) | u128::from(size) << 8 | u128::from(reserved) << 40 | u128::from(time) << 64
    };
    all.iter().flat_map(|record| word(record).to_le_bytes()).collect()
}

/// One rank, whose first buffer has these ids and times in ticks, and whose last is empty.
pub fn dump(buffers: u32, kilohertz: &str, sync: &[u8], events: &[(u8, u64)]) -> Job {
    let job = Job::new();
    let sync = sync.iter().zip([EPOCH, 5000]).map(|(&id, time)| (id, 0, 0, time));
    let all: Vec<_> = sync.chain(events.iter().map(|&(id, ticks)| (id, 4000, 0, 5000 + ticks))).collect();
    job.put(&format!("gpu_events_rank_0_buf_{}", buffers - 1), "");
    job.put("gpu_events_rank_0_buf_0", records(&all));
    job.put("gpu_clock_rate_rank_0", kilohertz);
    job.put("cpu_clock_period_num_rank_0", "1");
    job.put("cpu_clock_period_den_rank_0", "1000000000");
    job
}

const SYNC: &[u8] = &[0x34, 0x33];

/// Those of the dump's own events, with their durations.
fn spans(timeline: &Timeline) -> Vec<(&str, i64)> {
    timeline
        .slices
        .iter()
        .filter(|slice| slice.category != "collective")
        .map(|slice| (slice.name.as_str(), slice.nanos()))
        .collect()
}

#[test]
fn a_span_has_its_own_bandwidth_whatever_is_nested_in_it() {
    let job = dump(512, "2000000", SYNC, &[(1, 0), (0x25, 2000), (0x26, 7998), (2, 8000)]);
    job.put(
        "cpu_events_rank_0_channel_0",
        records(&[
            (0x2f, 9, 1, EPOCH + 10),
            (0x2f, 8, 2, EPOCH + 20),
            (0x30, 8, 2, EPOCH + 50),
            (0x30, 9, 1, EPOCH + 90),
        ]),
    );
    let timeline = job.timeline();
    timeline.assert_whole();
    timeline.assert_opens();
    assert_eq!(
        spans(&timeline),
        [("ALL_REDUCE_RING", 4000), ("NET_SEND", 80), ("NET_SEND", 30), ("PRIM_SIMPLE_REDUCE_OR_COPY_MULTI", 2999)]
    );
    assert_eq!(timeline.named("ALL_REDUCE_RING")[0].args["gbps"], 1.0);
    let report = job.report();
    assert_eq!(
        (report.numbers("collectives", "latency_us"), report.numbers("collectives", "bytes")),
        (vec![4.0], vec![4000.0])
    );
}

#[test]
fn a_dialect_is_told_by_its_files_or_said_to_be_ambiguous() {
    let cases = [
        (512, "1000000", "MSCCL_GENERIC_OP", 100),
        (1024, "100000.000000", "ALL_GATHER_RING", 1000),
        (2, "1000000", "MSCCL_GENERIC_OP|ALL_GATHER_RING", 100),
    ];
    for (buffers, kilohertz, name, nanos) in cases {
        let timeline = dump(buffers, kilohertz, SYNC, &[(0x50, 0), (0x51, 100)]).timeline();
        assert_eq!(spans(&timeline), [(name, nanos)]);
        assert_eq!(timeline.warnings.iter().any(|warning| warning.contains("ambiguous")), buffers == 2);
    }
}

#[test]
fn dumps_of_two_mscclpp_releases_each_go_by_their_header() {
    for (entry, exit, name) in [(0x5, 0x15, "EXECUTOR_PUT"), (0x1d, 0x39, "EXECUTOR_BARRIER")] {
        let job = dump(1024, "1000000", &[2, 1], &[(entry + 1, 0), (exit + 1, 70)]);
        let refused = run(&mut job.trace_command());
        assert!(
            refused.code == Some(1) && refused.stderr.contains("gpu_events_rank_0_buf_0 is from MSCCL++ or a fork"),
            "{}",
            refused.stderr
        );
        let ids = [
            ("TIME_SYNC_GPU", 1),
            ("TIME_SYNC_CPU", 2),
            ("EXECUTOR_OP_BASE_ENTRY", entry),
            ("EXECUTOR_OP_BASE_EXIT", exit),
        ];
        job.put(
            "ids.hpp",
            ids.map(|(name, id)| format!("#define NPKIT_EVENT_{name} {id:#X} // a comment\r\n")).concat(),
        );
        let timeline = job.timeline_with(&["--npkit-header", job.capture().join("ids.hpp").to_str().unwrap()]);
        assert_eq!((spans(&timeline), timeline.warnings.len()), (vec![(name, 70)], 0));
    }
}

#[test]
fn what_can_be_read_is_shown_and_the_cause_is_named() {
    let whole = [(1, 0), (2, 50)];
    let cut = dump(512, "1000000", SYNC, &whole);
    cut.put("gpu_events_rank_0_buf_1", [0x34; 9]);
    let cases = [
        (dump(512, "1000000", &[], &whole), "buf_0: it has events before any time-sync record"),
        (dump(512, "1000000", SYNC, &[(1, 0), (0xee, 9), (2, 50)]), "buf_0: the unknown id 0xee"),
        (dump(512, "1000000", SYNC, &[(4, 0), (1, 0), (2, 50)]), "buf_0: exits with no entry"),
        (dump(512, "1000000", SYNC, &[(1, 0), (0x25, 9), (2, 50)]), "buf_0: entries with no exit"),
        (cut, "buf_1: its last record is cut short"),
    ];
    for (job, words) in cases {
        let timeline = job.timeline();
        timeline.assert_warns(words);
        assert_eq!(timeline.named("ALL_REDUCE_RING")[0].nanos(), 50);
        job.report().assert_says("warnings", words);
    }
    let refused = run(&mut dump(512, "fast", SYNC, &whole).trace_command());
    assert!(refused.code == Some(1) && refused.stderr.contains("gpu_clock_rate_rank_0: it holds no positive number"));
}

#[test]
fn a_time_sync_that_goes_back_scrambles_no_span() {
    let job = dump(512, "1000000", SYNC, &[]);
    let launch = |host, ticks| [(0x34, 0, 0, host), (0x33, 0, 0, ticks), (1, 8, 0, ticks), (2, 8, 0, ticks + 1000)];
    job.put("gpu_events_rank_0_buf_0", records(&[launch(EPOCH, 0), launch(EPOCH + 600, 1100)].concat()));
    let timeline = job.timeline();
    assert_eq!(spans(&timeline), [("ALL_REDUCE_RING", 1000); 2]);
    timeline.assert_opens();
}

#[test]
fn the_converters_command_line_works_with_one_word_changed() {
    for first in [&["npkit_trace_generator.py"][..], &["trace"], &[]] {
        let job = dump(512, "1000000", SYNC, &[(1, 0), (2, 50)]);
        job.put("ids.h", "#define NPKIT_EVENT_MINE_ENTRY 0x1\n#define NPKIT_EVENT_MINE_EXIT 0x2\n#define NPKIT_EVENT_TIME_SYNC_GPU 0x33\n#define NPKIT_EVENT_TIME_SYNC_CPU 0x34\n");
        let flags =
            ["--npkit_dump_dir=capture", "--npkit_event_header_path", "capture/ids.h", "--output_dir", "new/folder"];
        succeed(cclscope(first).args(flags).current_dir(job.path("")));
        assert_eq!(spans(&Timeline::read(&job.path("new/folder/npkit_event_trace.json"))), [("MINE", 50)]);
    }
}

#[test]
fn npkits_variable_is_enough_to_record() {
    let job = Job::new();
    let mut command = job.command(Backend::Host, None);
    command
        .arg(crate::harness::built("samples/own_probes-host"))
        .env_remove("CCLSCOPE_DIR")
        .env("NPKIT_DUMP_DIR", job.capture());
    assert!(!job.whole_timeline(&mut command).slices.is_empty());
}
