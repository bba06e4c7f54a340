//! For jobs that outgrow a viewer or a machine.

use crate::harness::{Backend, CCLSCOPE, Job, built, cclscope, repository, run, succeed, wait_until};
use crate::made_up::{MS, MadeUp, data_parallel};
use crate::timeline::{Slice, Timeline};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Stdio};

/// Eight ranks on four hosts whose clocks are apart and drift. Rank 5 is slow.
fn cluster() -> Job {
    let mut made_up: MadeUp = data_parallel(8, 2, 60, |rank, _| if rank == 5 { 150 * MS } else { 100 * MS });
    (0..4).for_each(|from| made_up.transfer("0", &Vec::from_iter(0..8), from, from + 4, MS));
    made_up.captures_with(&|host, time| time + host as i64 * 5 * MS + time / 50_000 * host as i64)
}

#[test]
fn perfettos_own_format_has_the_same_slices_in_a_quarter_of_the_size() {
    let stored = ["nccl", "own-probes", "loss", "stock", "stock-graph", "python", "gloo"];
    let (made_up, traces) = (cluster(), data_parallel(4, 2, 100, |_, _| MS).traces());
    // This one is large enough to be made in parts.
    let mut busy = data_parallel(4, 2, 1, |_, _| MS);
    for step in 0..5000 {
        busy.transfer("0", &[0, 1, 2, 3], step % 4, (step + 1) % 4, MS);
        busy.all_reduce("0", &[0, 1, 2, 3], MS);
    }
    let busy = busy.captures_with(&|_, time| time);
    assert_eq!(busy.timeline().arrows, 3 + 5000 * 4);
    let inputs = stored.map(|name| repository("tests/captures/v1").join(name));
    for input in inputs.into_iter().chain([made_up.capture(), traces.capture(), busy.capture()]) {
        let job = Job::new();
        let [json, native] = ["trace.json", "trace.pftrace"].map(|name| job.path(name));
        [&json, &native].iter().for_each(|path| _ = succeed(cclscope(["trace", "-o"]).args([path, &input])));
        Timeline::read(&json).assert_same_in(&native);
        let sizes = [json, native].map(|path| path.metadata().unwrap().len());
        assert!(sizes[0] < 20_000 || sizes[1] * 4 <= sizes[0], "{input:?} {sizes:?}");
    }
}

#[test]
fn a_selection_has_the_slices_of_the_whole_that_it_asks_for() {
    let job = Job::new();
    std::os::unix::fs::symlink(repository("tests/captures/v1/nccl"), job.capture()).unwrap();
    let (whole, text) = (job.timeline(), |slice: &Slice| format!("{slice:?}"));
    let middle = whole.of("primitive")[4].start + 1;
    let seconds = format!("{}", (middle as f64 + 0.5) / 1e9);
    type Choice<'a> = &'a dyn Fn(&Slice) -> bool;
    let cases: [(&[&str], Choice); 5] = [
        (&["--ranks=1"], &|slice| slice.rank == 1),
        (&["--from", &seconds], &|slice| slice.end > middle),
        (&["--to", &seconds], &|slice| slice.start < middle),
        (&["--depth=primitives", "--comms=comm0"], &|slice| !["wait", "copy"].contains(&&slice.category[..])),
        (&["--depth=operations"], &|slice| ["call", "collective"].contains(&&slice.category[..])),
    ];
    for (options, is_chosen) in cases {
        let own = |timeline: &Timeline, is_chosen: &dyn Fn(&Slice) -> bool| {
            BTreeSet::from_iter(
                timeline.slices.iter().filter(|slice| slice.category != "arrival" && is_chosen(slice)).map(text),
            )
        };
        let part = job.timeline_with(options);
        assert_eq!(own(&part, &|_| true), own(&whole, is_chosen), "{options:?}");
        assert!((1..whole.slices.len()).contains(&part.slices.len()));
        part.assert_opens();
    }
    for (option, cause) in [
        ("--ranks=9", "none of these ranks"),
        ("--steps=1", "none of these steps"),
        ("--comms=tp", "no communicator tp"),
    ] {
        let ran = run(job.trace_command().arg(option));
        assert!(ran.code == Some(1) && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

/// Reading the damaged chunk would bring a warning.
#[test]
fn a_selection_reads_only_its_own_chunks() {
    let (job, mut writer) = (Job::new(), crate::synthetic::Writer::new("a", 0, Some(0), "", None));
    for second in 0..20 {
        writer.span(second * 1000 * MS, (second * 1000 + 1) * MS).flush((second * 1000 + 2) * MS);
        *writer.bytes.last_mut().unwrap() ^= u8::from(second == 3);
    }
    writer.save(&job);
    job.timeline().assert_warns("is damaged");
    let part = job.timeline_with(&["--from=9.5", "--to=12.5"]);
    part.assert_whole();
    assert_eq!(Vec::from_iter(part.slices.iter().map(|slice| slice.start / (1000 * MS))), [10, 11, 12]);
}

fn exported(job: &Job) {
    for host in 0..4 {
        succeed(
            cclscope(["export", "--parquet", "-o", "tables"])
                .arg(format!("capture/node{host}"))
                .current_dir(job.path("")),
        );
    }
}

fn duckdb(job: &Job, query: &str) -> Value {
    let script = "import duckdb, json, sys; print(json.dumps(duckdb.sql(sys.argv[1]).fetchall()))";
    serde_json::from_str(&succeed(job.python().args(["python", "-c", script, query])).stdout).unwrap()
}

#[test]
fn duckdb_answers_the_manuals_queries_from_each_hosts_own_parquet() {
    let (job, manual) = (cluster(), include_str!("../../docs/large-jobs.md"));
    exported(&job);
    let queries = manual.split("```sql\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let [latencies, shortest, spans] = &Vec::from_iter(queries.map(|query| duckdb(&job, query)))[..] else { panic!() };
    assert_eq!(json!([latencies[0][0], latencies[0][1], latencies[0][2]]), json!(["all_reduce", 4000, 60]));
    crate::report::assert_near(latencies[0][3].clone(), job.report().mean("collectives", "latency_us"), 0.1);
    assert_eq!(*shortest, json!([[5, "node2", 60]]));
    assert_eq!(json!([spans[0][0], spans[0][1], spans[0][2]]), json!(["channel", "all_reduce", 480]));
    for table in ["operations", "spans", "stream_waits", "marks", "ranks", "communicators"] {
        for column in duckdb(&job, &format!("describe from 'tables/{table}/*.parquet'")).as_array().unwrap() {
            assert!(manual.contains(&format!("`{}`", column[0].as_str().unwrap())), "{column}");
        }
    }
}

#[test]
fn watch_waits_for_a_job_and_names_its_hang_while_it_runs() {
    let job = Job::new();
    let mut watch = Command::new("timeout");
    watch.args(["240", CCLSCOPE, "watch", "capture", "--interval=0.1", "--hang-timeout=1", "--prometheus=job.prom"]);
    let mut watch =
        watch.current_dir(job.path("")).stdout(fs::File::create(job.path("seen")).unwrap()).spawn().unwrap();
    let has = |file: &str, words: &str| fs::read_to_string(job.path(file)).is_ok_and(|text| text.contains(words));
    wait_until(|| has("seen", "Waiting for the job"));
    let mut hung = job.command(Backend::Host, None);
    // The sample would end its own hang.
    hung.args(["env", "--block-signal=ALRM"]).arg(built("samples/ring_allreduce-host")).arg("--skip=1");
    let mut hung = hung.stdout(Stdio::null()).spawn().unwrap();
    wait_until(|| has("job.prom", "cclscope_stalled{rank=\"1\"} 1") && has("seen", "missing_ranks"));
    assert!(hung.try_wait().unwrap().is_none() && has("seen", "busbw_gbps"));
    for child in [&mut hung, &mut watch] {
        // SAFETY: it is our child. `timeout` passes the signal on to its whole group.
        unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
        child.wait().unwrap();
    }
}

#[test]
fn prometheuss_own_parser_reads_the_metrics() {
    let job = cluster();
    succeed(cclscope(["watch", "capture", "--once", "--prometheus=job.prom"]).current_dir(job.path("")));
    let script = "import json; from prometheus_client.parser import text_string_to_metric_families as parse\n\
                  print(json.dumps({s.name: [s.labels, s.value] for m in parse(open('job.prom').read()) for s in m.samples[:1]}))";
    let metrics: Value = serde_json::from_str(&succeed(job.python().args(["python", "-c", script])).stdout).unwrap();
    assert_eq!(metrics["cclscope_straggler"], json!([{"rank": "5", "host": "node2"}, 1]));
    assert_eq!(
        [&metrics["cclscope_ranks"][1], &metrics["cclscope_hangs"][1], &metrics["cclscope_operations"][1]],
        [8.0, 0.0, 60.0]
    );
}

/// It checks its own answers against what it planted.
#[test]
fn the_benchmark_runs_at_a_small_size() {
    let mut scale = Command::new(built("scale"));
    scale.args(["npkit", "capture", "pytorch", "drain", "growth", "ranks", "watch", "scaling"]);
    let printed = succeed(scale.args(["--shrink=100", "--once", "--peer=true", "--only=events/report"])).stdout;
    assert_eq!(printed.matches("times our time").count(), 2, "{printed}");
    assert!(printed.contains("104 ranks finds the hang") && printed.contains(" of 16 take more"), "{printed}");
}

/// Ten thousand ranks at their size cap leave that many.
#[test]
fn a_capture_may_have_more_files_than_a_process_has_mappings() {
    let (job, mut writer) = (Job::new(), crate::synthetic::Writer::new("a", 0, Some(0), "", None));
    for file in 0..70_000 {
        job.put(
            &format!("{file}.ccls"),
            std::mem::take(&mut writer.span(file * 10, file * 10 + 5).flush(file * 10 + 9).bytes),
        );
    }
    let timeline = job.timeline();
    timeline.assert_whole();
    assert_eq!(timeline.slices.len(), 70_000);
}

#[test]
fn a_timeline_that_is_too_big_for_a_viewer_says_how_to_narrow_it() {
    let (job, mut writer) = (Job::new(), crate::synthetic::Writer::new("a", 0, Some(0), "", None));
    let marks = Vec::from_iter((0..4_000_000).map(|time| (time, cclscope_capture::abi::CCLSCOPE_CODE_MARK, 1)));
    marks
        .chunks(10_000)
        .for_each(|marks| _ = writer.records(crate::synthetic::BLOCK, 0, marks).flush(marks[0].0 + 10_000));
    writer.save(&job);
    std::os::unix::fs::symlink("/dev/null", job.path("trace.json")).unwrap();
    let said = succeed(&mut job.trace_command()).stderr;
    assert!(said.contains("4 million spans are too many for a browser. Narrow them with --steps"), "{said}");
    assert_eq!(succeed(job.trace_command().arg("--to=0.001")).stderr, "");
}
