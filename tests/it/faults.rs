//! Kills, damage and interruptions, at any moment and at any byte.

use crate::harness::{Backend, CCLSCOPE, Job, built, cclscope, limit_files, program, run, succeed, wait_until};
use crate::made_up::MadeUp;
use crate::synthetic::Writer;
use cclscope_capture::{Batch, Header, HostEvent};
use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

/// The spans that end in a file's whole chunks, counted without the reader under test.
fn drained(mut bytes: &[u8]) -> usize {
    let mut count = 0;
    while let Some((header, payload)) = Header::decode(bytes)
        .and_then(|header| Some((header, bytes[Header::SIZE..].get(..header.payload_size as usize)?)))
    {
        for batch in Batch::all(payload).take_while(|_| header.kind == 2) {
            count += match batch.unwrap() {
                Batch::Host { events, .. } => {
                    events.iter().filter(|event| matches!(event.1, HostEvent::SpanEnd { .. })).count()
                }
                Batch::Ring { records, .. } => {
                    records.iter().filter(|record| record.code >= cclscope_capture::abi::CCLSCOPE_CODE_SPAN_END).count()
                }
                Batch::Extra { .. } => 0,
            };
        }
        bytes = &bytes[Header::SIZE + payload.len()..];
    }
    count
}

#[test]
fn a_job_that_is_killed_at_200_moments_leaves_all_that_was_drained() {
    let (mut random, mut with_spans) = (MadeUp::new(1, 1, 8), 0);
    for _ in 0..200 {
        let (job, mut command) = (Job::new(), Command::new(program("probes.cu", Backend::Host)));
        command
            .args(["drift", "100000"])
            .env("CCLSCOPE_DIR", job.capture())
            .env("CCLSCOPE_LIB", built("libcclscope.so"));
        let mut child = command.spawn().unwrap();
        while !fs::read_dir(job.capture()).is_ok_and(|mut files| files.next().is_some()) {
            assert!(child.try_wait().unwrap().is_none());
        }
        let range = if random.below(4) == 0 { 200 } else { 90_000 };
        std::thread::sleep(Duration::from_micros(random.below(range) as u64));
        child.kill().and_then(|()| child.wait()).unwrap();
        let bytes = fs::read(&job.files()[0]).unwrap();
        if bytes.is_empty() {
            assert!(run(&mut job.trace_command()).stderr.contains("has no whole chunk"));
            continue;
        }
        let timeline = job.timeline();
        assert_eq!(
            (timeline.slices.iter().filter(|slice| slice.args["cut"].is_null()).count(), timeline.lost()),
            (drained(&bytes), 0)
        );
        timeline.assert_warns("no normal exit");
        with_spans += usize::from(drained(&bytes) > 0);
    }
    assert!(with_spans > 20, "{with_spans}");
}

#[test]
fn damage_or_a_cut_at_any_byte_costs_only_its_chunk_and_is_named() {
    let (job, mut writer) = (Job::new(), Writer::new("a", 0, Some(0), "", None));
    let mut ends = vec![writer.bytes.len() / 2, writer.bytes.len()];
    ends.extend((0..3).map(|chunk| writer.span(chunk * 100, chunk * 100 + 10).flush(chunk * 100 + 50).bytes.len()));
    let starts = |timeline: &crate::timeline::Timeline| {
        Vec::from_iter(timeline.named("span").iter().map(|slice| slice.start as usize / 100))
    };
    for at in 0..writer.bytes.len() {
        let (chunk, mut damaged) = (ends.partition_point(|&end| end <= at), writer.bytes.clone());
        damaged[at] ^= 1 << (at % 8);
        job.put("a.ccls", damaged);
        let timeline = job.timeline();
        assert_eq!(starts(&timeline), Vec::from_iter((0..3).filter(|span| span + 2 != chunk)), "{at}");
        timeline.assert_warns("a.ccls: ");

        job.put("a.ccls", &writer.bytes[..at]);
        if chunk == 0 {
            let ran = run(&mut job.trace_command());
            assert!(ran.code == Some(1) && ran.stderr.contains("a.ccls: left out"), "{}", ran.stderr);
            continue;
        }
        let timeline = job.timeline();
        assert_eq!(starts(&timeline), Vec::from_iter(0..chunk.saturating_sub(2)), "{at}");
        if !ends.contains(&at) {
            timeline.assert_warns(&format!("a.ccls: cut or damaged from byte {}", ends[chunk - 1]));
        }
    }
}

#[test]
fn an_interrupted_output_leaves_the_old_file_and_nothing_else() {
    let job = Job::new();
    succeed(&mut job.probes(Backend::Host, "steady 4000000"));
    fs::create_dir(job.path("out")).unwrap();
    let is_untouched = |name: &str| {
        fs::read_dir(job.path("out")).unwrap().count() == 1 && fs::read(job.path("out").join(name)).unwrap() == b"old"
    };
    for (verb, name) in [("trace", "t.json.gz"), ("trace", "t.pftrace"), ("report", "r.html"), ("report", "r.xlsx")] {
        let path = job.path("out").join(name);
        fs::write(&path, "old").unwrap();
        let command = || {
            let mut command = cclscope([verb, "-o"]);
            command.arg(&path).arg(job.capture()).stdout(Stdio::null()).stderr(Stdio::null());
            command
        };
        assert!(run(limit_files(&mut command(), 1000)).code != Some(0) && is_untouched(name));
        for signal in [libc::SIGINT, libc::SIGKILL].into_iter().filter(|_| verb == "trace") {
            let mut child = command().spawn().unwrap();
            let io = format!("/proc/{}/io", child.id());
            wait_until(|| !fs::read_to_string(&io).unwrap().contains("\nwchar: 0\n"));
            // SAFETY: it is our child.
            unsafe { libc::kill(child.id() as i32, signal) };
            assert!(child.wait().unwrap().success() || is_untouched(name));
            fs::write(&path, "old").unwrap();
        }
        fs::remove_file(path).unwrap();
    }
}

#[test]
fn valgrind_finds_no_leak_and_no_bad_access_in_the_runtime() {
    for case in ["nested 4", "many-comms 10", "many-threads 100", "graph 10"] {
        let job = Job::new();
        let mut valgrind = job.command(Backend::Host, None);
        valgrind.args([
            "valgrind",
            "--error-exitcode=9",
            "--leak-check=full",
            "--errors-for-leak-kinds=definite",
            "--fair-sched=yes",
        ]);
        let ran = succeed(valgrind.arg(program("probes.cu", Backend::Host)).args(case.split(' ')));
        assert!(ran.stderr.contains("ERROR SUMMARY: 0 errors") && !job.timeline().slices.is_empty());
    }
}

fn refused(name: &str, bytes: &[u8], cause: &str) {
    let job = Job::new();
    job.put(name, bytes);
    let mut capped = job.command(Backend::Host, None);
    let ran = run(capped.args(["prlimit", "--data=600000000", CCLSCOPE, "report"]).arg(job.capture().join(name)));
    assert!(ran.code == Some(1) && ran.stderr.contains(name) && ran.stderr.contains(cause), "{cause}: {}", ran.stderr);
}

#[test]
fn what_is_past_a_limit_is_refused_under_a_memory_cap() {
    let gzip = crate::import::gzip;
    let mut spaces = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    std::io::Write::write_all(&mut spaces, &vec![b' '; 1 << 24]).unwrap();
    refused(
        "bomb.json.gz",
        &[gzip(b"{\"traceEvents\": ["), spaces.finish().unwrap().repeat(256)].concat(),
        "grows by over 200 times",
    );
    let deep = "[".repeat(1_000_000);
    refused("deep.json", format!("{{\"traceEvents\": [], \"a\": {deep}").as_bytes(), "recursion limit");
    let groups = format!("{{\"entries\": [], \"pg_config\": {{\"0\": {{\"ranks\": {deep}");
    refused("dump_0", groups.as_bytes(), "recursion limit");
    refused("a.log", format!("{{\"coll_perf\": {deep}").as_bytes(), "line 1 is no whole record");
    let with_ranks = |ranks: &[u8]| {
        [&b"\x80\x02}\x8c\x07entries]s\x8c\x09pg_config}\x8c\x010}\x8c\x05ranks"[..], ranks, b"sss."].concat()
    };
    refused("dump_0", &with_ranks(&[b"]".repeat(1_000_000), b"a".repeat(999_999)].concat()), "nested over 128 deep");
    // Each list holds the one before it twice.
    let doubling = [&b"(]q\0"[..], &b"](h\0h\0eq\0".repeat(60), b"l"].concat();
    refused("dump_0", &with_ranks(&doubling), "grows by over 200 times");
    refused("dump_0", &with_ranks(b"]q\0h\0a"), "nested over 128 deep");
    refused("dump_0", &with_ranks(b"X\xff\xff\xff\xff"), "cut short");
}
