//! `cclscope trace`, on made-up captures.

use crate::harness::{Job, cclscope, run, succeed};
use crate::synthetic::{BLOCK, EPOCH, WORKS, Writer};
use cclscope_capture::{Header, abi};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use std::fs;
use std::io::Read;

const SECOND: i64 = 1_000_000_000;

fn lone() -> Writer {
    Writer::new("a", 0, Some(0), "", Some((1, 0, 1)))
}

#[test]
fn spans_that_overlap_on_one_lane_are_both_visible() {
    let job = Job::new();
    lone().all_reduce(0, 0, 10_000).all_reduce(1, 5000, 15_000).flush(SECOND).save(&job);
    let rows = job.timeline().perfetto("select ts, dur, thread.name from slice join thread_track on track_id = thread_track.id join thread using (utid) where category = 'channel' order by ts");
    assert_eq!(rows, json!([[0, 10_000, "comm0 ch0"], [5000, 10_000, "comm0 ch0 (2)"]]));
}

#[test]
fn nanoseconds_survive_a_week_after_1_7e15_microseconds() {
    let (job, week) = (Job::new(), 7 * 86_400 * SECOND);
    lone().span(week + 1, week + 1002).flush(week + SECOND).save(&job);
    let timeline = job.timeline();
    assert_eq!(timeline.perfetto("select ts, dur from slice"), json!([[week + 1, 1001]]));
    assert_eq!(timeline.metadata["origin_unix_ns"], EPOCH.to_string());
}

#[test]
fn hosts_whose_wall_clocks_agree_keep_them_and_arrows_follow_arrival() {
    let job = Job::new();
    for (rank, host, start) in [(0, "a", 0), (1, "b\"\n", 500), (2, "b\"\n", 200)] {
        Writer::new(host, start, Some(10 + rank), "", Some((1, rank, 3)))
            .all_reduce(0, 1000, 3000)
            .flush(SECOND)
            .save(&job);
    }
    let timeline = job.timeline();
    assert!(timeline.has_note("clocks are left alone"));
    assert_eq!(
        timeline.perfetto(
            "select a.ts, b.ts from flow join slice a on slice_out = a.id join slice b on slice_in = b.id order by 1"
        ),
        json!([[1000, 1200], [1200, 1500]])
    );
    let first = &timeline.of("collective")[0];
    assert_eq!((first.rank, &first.args["algbw_gbps"], &first.args["busbw_gbps"]), (10, &json!(2.0), &json!(2.667)));
}

#[test]
fn an_arrow_goes_from_the_sender_even_if_the_receiver_came_first() {
    let job = Job::new();
    Writer::new("a", 0, None, "", Some((1, 0, 3)))
        .plan(abi::CCLSCOPE_OP_RECV, 0, Some(1))
        .work(0, 100, 900)
        .plan(abi::CCLSCOPE_OP_SEND, 1, Some(2))
        .work(1, 1000, 1100)
        .flush(SECOND)
        .save(&job);
    Writer::new("a", 0, None, "", Some((1, 1, 3)))
        .plan(abi::CCLSCOPE_OP_SEND, 0, Some(0))
        .work(0, 500, 600)
        .flush(SECOND)
        .save(&job);
    let timeline = job.timeline();
    assert_eq!(
        timeline.perfetto(
            "select a.name, b.name from flow join slice a on slice_out = a.id join slice b on slice_in = b.id"
        ),
        json!([["send", "received"]])
    );
    // Rank 2 is not in the capture.
    assert_eq!(timeline.of_rank(0, "collective")[1].args["peer"], "comm rank 2");
}

#[test]
fn ranks_come_from_the_communicator_when_the_launcher_gave_all_the_same() {
    let job = Job::new();
    for rank in [2, 0, 1] {
        Writer::new("a", 0, Some(0), "", Some((1, rank, 3))).all_reduce(0, rank.into(), 100).flush(SECOND).save(&job);
    }
    assert_eq!(
        job.timeline().of("collective").iter().map(|slice| (slice.rank, slice.start)).collect::<Vec<_>>(),
        [(0, 0), (1, 1), (2, 2)]
    );
}

#[test]
fn attempts_stay_apart() {
    // Whether the launcher gives ranks, how it names the attempts, their communicators, and when the second starts.
    let cases = [
        (true, ["RESTART=0", "RESTART=1"], [Some(1), Some(1)], 1),
        (true, ["", ""], [Some(1), Some(2)], 10 * SECOND),
        (true, ["", ""], [Some(1), Some(2)], 1),
        (true, ["", ""], [None, None], 10 * SECOND),
        (false, ["", ""], [Some(1), Some(2)], 10 * SECOND),
        (false, ["", ""], [Some(1), Some(1)], 10 * SECOND),
    ];
    for (launched, labels, comms, delay) in cases {
        let job = Job::new();
        for (attempt, rank) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let comm = comms[attempt].map(|id| (id, rank, 2));
            Writer::new("a", attempt as i64 * delay, launched.then_some(rank), labels[attempt], comm)
                .span(0, 100 + attempt as i64)
                .flush(SECOND)
                .save(&job);
        }
        let seen = |options: &[&str]| {
            let timeline = job.timeline_with(options);
            (
                timeline.slices.iter().map(|slice| slice.nanos()).collect::<Vec<_>>(),
                timeline.ranks.len(),
                timeline.warnings.len(),
            )
        };
        assert_eq!(
            [seen(&[]), seen(&["--attempt", "1"])],
            [(vec![101; 2], 2, 1), (vec![100; 2], 2, 0)],
            "{launched} {labels:?} {comms:?}"
        );
        assert!(
            run(job.trace_command().args(["--attempt", "3"])).stderr.contains("there is no attempt 3: the input has 2")
        );
    }
}

#[test]
fn a_loss_cuts_what_it_hit_and_is_marked_where_it_happened() {
    let job = Job::new();
    let mut writer = lone();
    writer.all_reduce(0, 0, 10).plan(abi::CCLSCOPE_OP_ALL_REDUCE, 1, None).plan(abi::CCLSCOPE_OP_ALL_REDUCE, 2, None);
    writer.records(WORKS, 0, &[(20, abi::CCLSCOPE_CODE_WORK_BEGIN, 1)]).records(
        WORKS,
        2,
        &[(50, abi::CCLSCOPE_CODE_WORK_END, 2)],
    );
    writer.all_reduce(3, 60, 70).flush(SECOND).save(&job);
    let timeline = job.timeline();
    let seen = |category| {
        timeline.of(category).iter().map(|slice| (slice.name.as_str(), slice.start, slice.end)).collect::<Vec<_>>()
    };
    assert_eq!(seen("loss"), [("2 events lost", 20, 50)]);
    assert_eq!(
        seen("collective"),
        [
            ("all_reduce", 0, 10),
            ("all_reduce (incomplete)", 20, 20),
            ("all_reduce (incomplete)", 50, 50),
            ("all_reduce", 60, 70)
        ]
    );
    assert!(timeline.slices.iter().all(|slice| slice.args["cut"].is_null() || slice.args["algbw_gbps"].is_null()));
    timeline.assert_opens();
}

#[test]
fn damage_costs_only_the_chunk_that_it_is_in() {
    let mut writer = lone();
    let mut ends = vec![writer.bytes.len()];
    for chunk in 0..3 {
        ends.push(writer.span(chunk * 100, chunk * 100 + 10).flush(chunk * 100 + 50).bytes.len());
    }
    let whole = writer.bytes.clone();
    // In the first copy of the definitions, and in the header and the payload of the middle chunk.
    for (at, spans, lost) in [(0, 3, 0), (Header::SIZE + 5, 3, 0), (ends[1] + 9, 2, 2), (ends[2] - 1, 2, 2)] {
        let job = Job::new();
        writer.bytes = whole.clone();
        writer.bytes[at] ^= 0x40;
        writer.save(&job);
        let timeline = job.timeline();
        assert_eq!((timeline.named("span").len(), timeline.lost()), (spans, lost), "{at}");
        timeline.assert_warns(&format!("{}: ", job.files()[0].display()));
    }
    for cut in [ends[2] + 1, ends[3] - 1] {
        let job = Job::new();
        writer.bytes = whole[..cut].to_vec();
        writer.save(&job);
        let timeline = job.timeline();
        assert_eq!(timeline.named("span").len(), 2);
        timeline.assert_warns(&format!("cut or damaged from byte {}", ends[2]));
    }
}

#[test]
fn folders_from_several_hosts_are_one_capture_whatever_else_is_in_them() {
    let job = Job::new();
    for rank in 0..2 {
        Writer::new("a", 0, Some(rank), "", Some((1, rank, 2))).all_reduce(0, 0, 10).flush(SECOND).save(&job);
    }
    let (files, other) = (job.files(), job.capture().join("other host"));
    fs::create_dir(&other).unwrap();
    fs::rename(&files[0], other.join("renamed")).unwrap();
    fs::copy(&files[1], other.join("copied.ccls")).unwrap();
    fs::write(other.join("job.log"), "text").unwrap();
    std::os::unix::fs::symlink(job.capture(), other.join("loop")).unwrap();
    let timeline = job.timeline();
    assert_eq!(timeline.warnings.len(), 2);
    timeline.assert_warns("other host/job.log");
    timeline.assert_warns("left out, since it is a copy of");
    assert_eq!(timeline.of("collective").len(), 2);
}

#[test]
fn gzip_holds_the_same_trace() {
    let job = Job::new();
    lone().span(0, 10).flush(SECOND).save(&job);
    succeed(&mut job.trace_command());
    succeed(cclscope(["trace", "capture", "-o", "trace.json.gz"]).current_dir(job.path("")));
    let mut unpacked = Vec::new();
    flate2::read::GzDecoder::new(fs::File::open(job.path("trace.json.gz")).unwrap())
        .read_to_end(&mut unpacked)
        .unwrap();
    assert_eq!(unpacked, fs::read(job.path("trace.json")).unwrap());
}

#[test]
fn bad_input_is_named_and_the_old_output_stays() {
    let job = Job::new();
    let mut writer = lone();
    writer.flush(SECOND).save(&job);
    fs::create_dir(job.path("empty")).unwrap();
    fs::write(job.path("notes.txt"), "CCLS is not enough").unwrap();
    fs::write(job.path("nothing.ccls"), "").unwrap();
    fs::write(job.path("old.json"), "old").unwrap();
    writer.bytes[4] = 3;
    let checksum = crc32fast::hash(&writer.bytes[..Header::SIZE - 4]);
    writer.bytes[Header::SIZE - 4..Header::SIZE].copy_from_slice(&checksum.to_le_bytes());
    fs::write(job.path("newer.ccls"), &writer.bytes).unwrap();
    for (input, output, code, message) in [
        ("missing", "old.json", 1, "can't read missing: No such file"),
        ("empty", "old.json", 1, "empty holds no capture, nor a PyTorch trace"),
        ("notes.txt", "old.json", 1, "notes.txt is not a cclscope capture"),
        ("nothing.ccls", "old.json", 1, "nothing.ccls is not a cclscope capture"),
        ("newer.ccls", "old.json", 1, "newer.ccls: it has format version 3"),
        ("capture", "missing/new.json", 1, "can't write missing/new.json: No such file"),
        ("capture", "notes.txt", 2, "it must end in .json, .json.gz or .pftrace"),
    ] {
        let ran = run(cclscope(["trace", input, "-o", output]).current_dir(job.path("")));
        assert!(ran.code == Some(code) && ran.stderr.contains(message), "{}", ran.stderr);
    }
    assert_eq!(
        (fs::read(job.path("old.json")).unwrap(), fs::read_dir(job.path("")).unwrap().count()),
        (b"old".to_vec(), 6)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    /// Records in no sensible order, on a clock that is coarse and now and then runs backwards.
    #[test]
    fn perfetto_keeps_every_slice_whatever_the_records(records in prop::collection::vec((
        prop::sample::select(vec![0, 0, 0, 32, 1024, -32]),
        prop::sample::select(vec![1, 2, 3, 4, 5, 6, 7, 8, 8, 9, 0x106, 0x20b, 0x310, 0x311, 0x2000, 0x2000, 0x3fff, 0x777]),
        0..6u32,
        prop::bool::weighted(0.02),
    ), 3000)) {
        let job = Job::new();
        for rank in 0..2 {
            let (mut writer, mut time) = (Writer::new("a", 0, Some(rank), "", Some((1, rank, 2))), 100 * SECOND);
            (0..5).for_each(|seq| _ = writer.plan(abi::CCLSCOPE_OP_ALL_REDUCE, seq, None));
            for &(step, code, payload, loses) in &records {
                time += step;
                [WORKS, BLOCK].into_iter().for_each(|ring| _ = writer.records(ring, loses.into(), &[(time, code, payload)]));
            }
            writer.flush(time).save(&job);
        }
        let timeline = job.timeline();
        prop_assert_eq!(timeline.lost(), 4 * records.iter().filter(|record| record.3).count() as u64);
        timeline.assert_opens();
    }
}
