//! The Spark job gives the report's own tables, from Parquet that each host exported by itself.

use crate::harness::{Job, cclscope, repository, run, succeed};
use crate::made_up::{Kernel, MS, MadeUp, data_parallel, three_dimensions};
use crate::report::Report;
use crate::synthetic::EPOCH;
use crate::tables::read_parquet;
use cclscope_capture::polled::{Edge, EdgeKind, Edges};
use cclscope_capture::stock::{Stamped, StockEvent};
use cclscope_capture::*;
use serde_json::Value;
use std::collections::HashMap;
use std::fs;

/// What a host's clock reads at a true time. The clocks are apart, and drift.
fn clock(host: usize, time: i64) -> i64 {
    time + host as i64 * 5 * MS + time / 50_000 * host as i64
}

/// Writes one rank of a synthetic job as a capture whose times were polled.
struct PolledWriter {
    rank: usize,
    host: usize,
    meta: Vec<Meta>,
    data: DataChunk,
    handles: HashMap<String, u32>,
    counts: HashMap<(u32, u32, Option<u64>), u64>,
}

impl PolledWriter {
    fn new(rank: usize, host: usize) -> PolledWriter {
        let process = Process {
            host: format!("node{host}"),
            pid: rank as u32 + 1,
            started_wall: EPOCH,
            rank: Some(rank as u32),
            ..Process::default()
        };
        let name = "H100".to_owned();
        let device =
            Device { id: 0, backend: Backend::Cuda, ordinal: 0, name, pci: String::new(), ticks_per_second: 1 };
        let tags = Meta::RankTags { tags: format!("{{\"pp\": {}}}", rank / 8) };
        let first_step = Meta::Step { number: 0, time: HostNanos(clock(host, 0)) };
        let meta = vec![Meta::Process(process), Meta::Device(device), tags, first_step, Meta::Exit];
        PolledWriter { rank, host, meta, data: DataChunk::default(), handles: HashMap::new(), counts: HashMap::new() }
    }

    fn handle(&mut self, kernel: &Kernel) -> u32 {
        let name = kernel.args["Process Group Name"].as_str().unwrap();
        if let Some(&handle) = self.handles.get(name) {
            return handle;
        }
        let members: Vec<usize> = serde_json::from_str(kernel.args["Process Group Ranks"].as_str().unwrap()).unwrap();
        let handle = self.handles.len() as u32 + 1;
        self.meta.push(Meta::Comm(Comm {
            handle,
            id: CommId(crc32fast::hash(name.as_bytes()).into()),
            rank: CommRank(members.iter().position(|&member| member == self.rank).unwrap() as u32),
            size: members.len() as u32,
            interposed: true,
            ..Comm::default()
        }));
        self.handles.insert(name.to_owned(), handle);
        handle
    }

    /// Each rank's poller looks at an interval of its own.
    fn edge(&self, tag: u32, kind: EdgeKind, time: i64) -> Edge {
        let interval = 3000 + 1700 * self.rank as i64;
        let last_look = clock(self.host, time) / interval * interval;
        Edge { tag, kind, not_before: HostNanos(last_look), not_after: HostNanos(last_look + interval) }
    }

    fn add(&mut self, tag: u32, kernel: &Kernel) {
        let (op, peer) = match kernel.args["Collective name"].as_str().unwrap() {
            "send" => (abi::CCLSCOPE_OP_SEND, kernel.args["Dst Rank"].as_u64()),
            "recv" => (abi::CCLSCOPE_OP_RECV, kernel.args["Src Rank"].as_u64()),
            _ => (abi::CCLSCOPE_OP_ALL_REDUCE, None),
        };
        let comm = self.handle(kernel);
        let seq = *self.counts.entry((comm, op, peer)).and_modify(|count| *count += 1).or_insert(0);
        let peer = peer.map(|peer| CommRank(peer as u32));
        let call = Call { comm, op: Op(op as u8), datatype: 7, seq, bytes: 4000 << (seq % 3), peer };
        let begin = self.edge(tag, EdgeKind::Begin, kernel.start);
        let launch = HostEvent::Stock(StockEvent::Polled(Stamped { call, tag, shared: false }));
        self.data.add_host_events(1, [(begin.not_before, launch)]);
        self.data.add_edges(&Edges { device: 0, edges: vec![begin, self.edge(tag, EdgeKind::End, kernel.end)] });
        if kernel.args["Process Group Name"] == "world" {
            self.meta.push(Meta::Step { number: seq + 1, time: HostNanos(clock(self.host, kernel.end)) });
        }
    }

    fn finish(mut self, end: i64) -> Vec<u8> {
        let mut chunks = ChunkWriter::new(self.rank as u64, HostNanos(0));
        let meta = chunks.meta(&self.meta);
        [meta, chunks.data(&mut self.data, HostNanos(clock(self.host, end) + MS))].concat()
    }
}

fn polled_captures(made_up: &MadeUp) -> Job {
    let job = Job::new();
    for (rank, kernels) in made_up.kernels.iter().enumerate() {
        let host = rank / made_up.per_host;
        let mut writer = PolledWriter::new(rank, host);
        for (tag, kernel) in (0..).zip(kernels).filter(|(_, kernel)| kernel.name != "gemm") {
            writer.add(tag, kernel);
        }
        job.put(&format!("node{host}/{rank}.ccls"), writer.finish(made_up.now[rank]));
    }
    job
}

fn export_each_host(job: &Job, folder: &str) {
    for host in job.files() {
        succeed(cclscope(["export", "--parquet", "-o"]).arg(job.path(folder)).arg(host));
    }
}

/// Spark's table has the report's rows, in any order, with all of the report's values in those columns.
#[track_caller]
fn assert_equal(spark: Vec<Value>, report: &[Value], is_compared: impl Fn(&str) -> bool) {
    let texts = |rows: &[Value]| {
        let mut texts = Vec::new();
        for row in rows {
            let mut row = row.as_object().unwrap().clone();
            row.retain(|column, _| is_compared(column));
            texts.push(Value::Object(row).to_string());
        }
        texts.sort();
        texts
    };
    assert!(!report.is_empty());
    assert_eq!(spark.len(), report.len());
    for (found, expected) in texts(&spark).into_iter().zip(texts(report)) {
        assert_eq!(found, expected);
    }
}

#[track_caller]
fn assert_equals_report(job: &Job, report: &Report, unknown_columns: &[&str]) {
    let table = |name: &str| read_parquet(&job.path("out").join(name));
    assert_equal(table("collectives"), report.rows("collectives"), |column| !unknown_columns.contains(&column));
    assert_equal(table("clocks"), report.rows("ranks"), |column| ["rank", "host", "clock_error_us"].contains(&column));
    assert_eq!(table("stragglers"), report.rows("stragglers"));
}

#[test]
fn sparks_tables_equal_the_reports() {
    // Tensor, data and pipeline parallelism on four hosts. Rank 5 is slow.
    let current = polled_captures(&three_dimensions([2, 4, 2], 7, |rank, _| if rank == 5 { 9 * MS } else { 3 * MS }));
    export_each_host(&current, "tables");

    // The program cuts this one's Parquet down to what the first release wrote.
    let early = data_parallel(8, 2, 60, |rank, _| if rank == 3 { 150 * MS } else { 100 * MS }).captures_with(&clock);
    export_each_host(&early, "exported");
    fs::create_dir_all(early.path("tables/operations")).unwrap();

    // This one has calls and streams, and a host that is late.
    let real = Job::new();
    let late = repository("tests/cases/capture-late");
    succeed(cclscope(["export", "--parquet", "-o"]).arg(real.path("tables")).arg(&late));

    let twice = data_parallel(2, 2, 1, |_, _| MS).captures_with(&clock);
    export_each_host(&twice, "tables");
    let part = fs::read_dir(twice.path("tables/operations")).unwrap().next().unwrap().unwrap().path();
    fs::copy(&part, part.with_file_name("copy.parquet")).unwrap();

    let mut spark = current.python();
    spark.arg("python").arg(repository("tests/programs/spark_jobs.py"));
    spark.args([&current, &real, &early, &twice].map(|job| job.path("")));
    // Spark would otherwise join such small partitions into one.
    let options = "--master local[2] --conf spark.ui.enabled=false --conf spark.sql.shuffle.partitions=3 \
                   --conf spark.sql.adaptive.enabled=false pyspark-shell";
    // So short a job ends before the optimising compiler pays.
    spark.env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC");
    let ran = succeed(spark.env("PYSPARK_SUBMIT_ARGS", options).env("SPARK_LOCAL_IP", "127.0.0.1"));

    let report = current.report();
    report.assert_finds(&[("straggler", &[5])]);
    report.assert_says("notes", "The clocks of rank 4-15 were corrected");
    assert!(
        report.rows("collectives").iter().all(|row| row["error_us"].is_f64()) && !report.rows("transfers").is_empty()
    );
    assert_equals_report(&current, &report, &["step"]);
    assert_eq!(report["replay"]["steps_from"], "marks");
    assert_equals_report(&real, &Report::of(&late, &[]), &["step"]);
    assert_equals_report(&early, &early.report(), &["step", "start_us"]);
    assert!(ran.stdout.contains("has rank 0's operations twice"), "{}", ran.stdout);
}

#[test]
fn a_stage_refuses_the_package_of_another_release() {
    let ran = run(&mut cclscope(["spark-stage", "schemas", "--protocol=0"]));
    assert!(ran.code == Some(1) && ran.stderr.contains("different releases"), "{}", ran.stderr);
}
