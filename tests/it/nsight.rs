//! Nsight Systems' exports. The tables here have the real names, and only the columns that matter.

use crate::harness::{Job, cclscope, run, succeed};
use crate::report::Report;
use rusqlite::{Connection, params};
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::PermissionsExt;

const SCHEMA: &str = "
    PRAGMA synchronous = OFF;
    CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT UNIQUE);
    CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs);
    CREATE TABLE TARGET_INFO_SYSTEM_ENV (name, value);
    CREATE TABLE META_DATA_CAPTURE (name, value);
    CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
        (start, end, deviceId, streamId, correlationId, globalPid, shortName, graphNodeId);
    CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
    CREATE TABLE CUDA_GRAPH_NODE_EVENTS (start, globalTid, graphNodeId, originalGraphNodeId);
    CREATE TABLE NVTX_EVENTS (start, end, eventType, text, domainId, globalTid, jsonText, binaryData);";
const START: i64 = 1_790_000_000_000_000_000;
const US: i64 = 1000;
const HASH: u64 = 0xf123_4567_89ab_cdef;
const NCCL_KERNEL: &str = "ncclDevKernel_SendRecv";
const REPORT_START: &str = "NVIDIA Tegra Profiler Report 37166530.";
const SESSION: &str = "60455e2d-9d7e-4b55-8fd6-1fc2fb20b55d";

/// An export that is being written. Times are in microseconds.
struct Export {
    database: Connection,
    pid: i64,
    device: i64,
    correlation: i64,
}

impl Export {
    fn new(job: &Job, name: &str, environment: &str) -> Export {
        job.put(name, "");
        let database = Connection::open(job.capture().join(name)).unwrap();
        database.execute_batch(SCHEMA).unwrap();
        database.execute("INSERT INTO TARGET_INFO_SESSION_START_TIME VALUES (?)", [START]).unwrap();
        let facts = "INSERT INTO TARGET_INFO_SYSTEM_ENV VALUES ('Hostname', 'node0'), ('DeviceEnvironment', ?)";
        database.execute(facts, [environment]).unwrap();
        Export { database, pid: 100, device: 0, correlation: 0 }
    }

    /// Each process counts its correlations from 1.
    fn process(&mut self, pid: i64, device: i64) {
        self.pid = pid;
        self.device = device;
        self.correlation = 0;
    }

    fn global_pid(&self) -> i64 {
        1 << 48 | self.pid << 24
    }

    fn thread(&self) -> i64 {
        self.global_pid() | self.pid
    }

    fn string(&self, text: &str) -> i64 {
        self.database.execute("INSERT OR IGNORE INTO StringIds (value) VALUES (?)", [text]).unwrap();
        self.database.query_row("SELECT id FROM StringIds WHERE value = ?", [text], |row| row.get(0)).unwrap()
    }

    fn event(&self, event_type: i64, name: &str, start: i64, end: i64, payload: Value) {
        let json = (!payload.is_null()).then(|| payload.to_string());
        let row = params![start * US, end * US, event_type, name, self.thread(), json];
        self.database.execute("INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, ?, 1, ?, ?, NULL)", row).unwrap();
    }

    fn range(&self, name: &str, start: i64, end: i64, payload: Value) {
        self.event(59, name, start, end, payload);
    }

    fn init(&self, rank: i64, size: i64) {
        let payload =
            json!({"NCCL communicator ID": HASH, "No. of ranks": size, "Rank": rank, "CUDA device": self.device});
        self.range("ncclCommInitRank", 1, 2, payload);
    }

    /// It runs for 100 us, from 50 us after its launch.
    fn kernel(&mut self, name: &str, launch: i64, node: Option<i64>) {
        self.correlation += 1;
        let call =
            params![launch * US, (launch + 1) * US, self.thread(), self.correlation, self.string("cuLaunchKernel")];
        self.database.execute("INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (?, ?, ?, ?, ?)", call).unwrap();
        let start = (launch + 50) * US;
        let kernel =
            params![start, start + 100 * US, self.device, self.correlation, self.global_pid(), self.string(name), node];
        self.database
            .execute("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?, ?, ?, 7, ?, ?, ?, ?)", kernel)
            .unwrap();
    }

    fn collective(&mut self, function: &str, at: i64, bytes: u64) {
        self.range(function, at, at + 10, sized(bytes));
        self.kernel(NCCL_KERNEL, at + 5, None);
    }

    fn group(&mut self, at: i64, calls: &[(&str, i64)]) {
        self.range("ncclGroupStart", at, at + 1, Value::Null);
        for (start, &(function, peer)) in (at + 1..).zip(calls) {
            let payload = json!({"NCCL communicator ID": HASH, "Message size [bytes]": 64, "Peer rank": peer});
            self.range(function, start, start + 1, payload);
        }
        self.range("ncclGroupEnd", at + 10, at + 20, Value::Null);
        self.kernel(NCCL_KERNEL, at + 15, None);
    }

    /// Two steps of a job with two ranks.
    fn train(&mut self) {
        for step in 1..=2 {
            let at = step * 1000;
            self.range(&format!("step {step}"), at, at + 900, Value::Null);
            self.kernel("gemm", at + 10, None);
            self.collective("ncclAllReduce", at + 200, 4096);
            self.collective("ncclAllGather", at + 400, 1024);
        }
    }
}

fn sized(bytes: u64) -> Value {
    json!({"NCCL communicator ID": HASH, "Message size [bytes]": bytes})
}

/// One file with two processes, whose ranks are not in the order of their GPUs.
fn two_ranks(more: impl Fn(&mut Export, i64)) -> Job {
    let job = Job::new();
    let mut export = Export::new(&job, "all.sqlite", "API_TOKEN=hunter2;RANK=0");
    for (pid, rank) in [(100, 1), (101, 0)] {
        export.process(pid, pid - 100);
        export.init(rank, 2);
        more(&mut export, rank);
    }
    job
}

pub fn export() -> Job {
    two_ranks(|export, _| export.train())
}

#[test]
fn payloads_give_ranks_communicators_and_sizes() {
    let job = export();
    let report = job.report();
    assert_eq!(report["warnings"], json!([]));
    assert_eq!(report.column("ranks", "device"), json!(["GPU 1", "GPU 0"]));
    assert_eq!(report.column("ranks", "compute_us"), json!([200.0, 200.0]));
    assert_eq!(report.column("collectives", "op"), json!(["all_reduce", "all_gather", "all_reduce", "all_gather"]));
    assert_eq!(report.column("collectives", "bytes"), json!([4096, 2048, 4096, 2048]));
    assert_eq!(report.column("collectives", "step"), json!([1, 1, 2, 2]));
    assert_eq!(report.column("collectives", "ranks_seen"), json!([2, 2, 2, 2]));
    assert_eq!(report["collectives"][0]["comm"], "f123456789abcdef");

    let timeline = job.timeline();
    assert_eq!(["gemm", "step 1", "cuLaunchKernel"].map(|name| timeline.named(name).len()), [4, 2, 12]);
    assert!(!(fs::read_to_string(job.path("trace.json")).unwrap() + &report.0.to_string()).contains("hunter2"));
    assert_eq!(job.files().len(), 1);
}

#[test]
fn sends_find_their_receives_and_an_exchange_with_all_is_one_operation() {
    let job = two_ranks(|export, rank| {
        export.group(1000, &[if rank == 0 { ("ncclSend", 1) } else { ("ncclRecv", 0) }]);
        export.group(2000, &[("ncclSend", 0), ("ncclRecv", 0), ("ncclSend", 1), ("ncclRecv", 1)]);
    });
    let report = job.report();
    let transfer = &report["transfers"][0];
    assert_eq!(
        json!([transfer["from"], transfer["to"], transfer["ranks_seen"], transfer["bytes"]]),
        json!([0, 1, 2, 64])
    );
    assert_eq!(report.column("collectives", "op"), json!(["all_to_all"]));
    assert_eq!(report.column("collectives", "bytes"), json!([128]));
}

/// The profile began after the communicator was made.
fn late_window(environment: fn(i64) -> String) -> Report {
    let job = Job::new();
    for rank in 0..2 {
        let mut export = Export::new(&job, &format!("report{}.sqlite", 2 - rank), &environment(rank));
        export.process(100 + rank, 0);
        export.train();
    }
    job.report()
}

#[test]
fn a_communicators_size_is_known_only_if_the_job_is_whole() {
    let whole = late_window(|rank| format!("RANK={rank};WORLD_SIZE=2"));
    assert_eq!(whole.column("collectives", "bytes"), json!([4096, 2048, 4096, 2048]));
    assert_eq!(whole["warnings"], json!([]));

    let part = late_window(|_| String::new());
    assert_eq!(part.column("collectives", "bytes"), json!([4096, null, 4096, null]));
    part.assert_says("warnings", "are a guess");
    part.assert_says("warnings", "their sizes and peers are unknown");
}

#[test]
fn blobs_give_what_json_gives() {
    let job = export();
    let expected = job.report();
    let database = Connection::open(&job.files()[0]).unwrap();
    let schema = "CREATE TABLE NVTX_PAYLOAD_SCHEMA_ENTRIES (domainId, schemaId, idx, type, name, offset);
        INSERT INTO NVTX_PAYLOAD_SCHEMA_ENTRIES VALUES
            (1, 9, 0, 18, 'NCCL communicator ID', NULL), (1, 9, 1, 22, 'Message size [bytes]', 8)";
    database.execute_batch(schema).unwrap();
    for (function, bytes) in [("ncclAllReduce", 4096), ("ncclAllGather", 1024)] {
        let blob = [1, 9, 16, 32, HASH, bytes].map(u64::to_le_bytes).concat();
        let update = "UPDATE NVTX_EVENTS SET jsonText = NULL, binaryData = ? WHERE text = ?";
        assert_eq!(database.execute(update, params![blob, function]).unwrap(), 4);
    }
    assert_eq!(job.report(), expected);
}

#[test]
fn without_payloads_it_gives_the_command_that_exports_them() {
    let job = export();
    Connection::open(&job.files()[0]).unwrap().execute_batch("ALTER TABLE NVTX_EVENTS DROP jsonText").unwrap();
    let report = job.report();
    assert_eq!(report.column("collectives", "op"), json!(["all_reduce", "all_gather", "all_reduce", "all_gather"]));
    assert_eq!(report.column("collectives", "bytes"), json!([null, null, null, null]));
    report.assert_says("notes", "nsys export --type=sqlite --include-json=true");
}

#[test]
fn the_plugins_ranges_give_types_numbers_and_algorithms() {
    let job = Job::new();
    let mut export = Export::new(&job, "all.sqlite", "");
    for rank in 0..2 {
        export.process(100 + rank, rank);
        let comm = json!({"Hash": HASH, "NumRanks": 2, "Rank": rank});
        let call = json!({"ApiId": HASH, "Count": 1000, "Datatype": export.string("ncclBfloat16")});
        let scheduled = json!({"ApiId": HASH, "SeqNumber": 7, "Algorithm": export.string("RING")});
        export.event(60, "API Group", 100, 200, json!([{}, comm]));
        export.event(60, "AllGather", 110, 120, json!([call, comm]));
        export.kernel(NCCL_KERNEL, 130, None);
        export.event(60, "GroupRuntime", 140, 190, json!([{}, comm]));
        export.event(60, "AllGather", 150, 160, json!([scheduled, comm]));
    }
    let report = job.report();
    let [row] = report.rows("collectives") else { panic!("{report:?}") };
    let found = json!([row["seq"], row["bytes"], row["dtype"], row["algorithm"], row["ranks_seen"]]);
    assert_eq!(found, json!([7, 4000, "bfloat16", "Ring", 2]));
}

#[test]
fn each_replay_of_a_graph_has_the_arguments_of_the_captured_call() {
    let job = two_ranks(|export, _| {
        export.range("ncclAllReduce", 100, 110, sized(512));
        let nodes = "INSERT INTO CUDA_GRAPH_NODE_EVENTS VALUES (105000, ?1, 5, NULL), (300000, ?1, 6, 5)";
        export.database.execute(nodes, [export.thread()]).unwrap();
        export.kernel(NCCL_KERNEL, 1000, Some(6));
        export.kernel(NCCL_KERNEL, 2000, Some(6));
    });
    assert_eq!(job.report().column("collectives", "bytes"), json!([512, 512]));
}

#[test]
fn graphs_that_were_traced_as_wholes_get_a_warning() {
    let job = two_ranks(|export, _| {
        let table = "CREATE TABLE IF NOT EXISTS CUPTI_ACTIVITY_KIND_GRAPH_TRACE (start, end, deviceId, globalPid)";
        export.database.execute_batch(table).unwrap();
        let graph = "INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE VALUES (1000, 9000, ?, ?)";
        export.database.execute(graph, [export.device, export.global_pid()]).unwrap();
    });
    job.report().assert_says("warnings", "--cuda-graph-trace=node");
}

#[test]
fn one_thread_may_drive_several_gpus() {
    let job = Job::new();
    let mut export = Export::new(&job, "all.sqlite", "");
    export.range("ncclCommInitAll", 1, 2, json!({"NCCL communicator ID": HASH, "No. of devices": 2}));
    export.range("ncclGroupStart", 100, 101, Value::Null);
    export.range("ncclGroupEnd", 110, 120, Value::Null);
    for device in 0..2 {
        export.device = device;
        export.range("ncclAllGather", 102 + device, 103 + device, sized(1024));
        export.kernel(NCCL_KERNEL, 112 + device, None);
    }
    let report = job.report();
    assert_eq!(report.column("collectives", "bytes"), json!([2048]));
    assert_eq!(report.column("collectives", "ranks_seen"), json!([2]));
}

#[test]
fn without_kernels_the_calls_are_matched_in_order() {
    let job = two_ranks(|export, rank| {
        for (index, function) in (0..).zip(["ncclAllReduce", "ncclAllGather", "ncclAllReduce"]) {
            let at = 1000 + index * (500 + 700 * rank);
            export.range(function, at, at + 10, sized(64));
        }
    });
    assert_eq!(job.report().column("collectives", "ranks_seen"), json!([2, 2, 2]));
}

#[test]
fn a_custom_all_reduce_gets_a_row() {
    let job =
        two_ranks(|export, _| export.kernel("void vllm::cross_device_reduce_1stage<__half, (int)2>()", 100, None));
    let report = job.report();
    assert_eq!(report.column("collectives", "op"), json!(["all_reduce"]));
    assert_eq!(report.column("collectives", "ranks_seen"), json!([2]));
}

#[test]
fn two_runs_are_not_merged() {
    let job = Job::new();
    for (name, hours) in [("report1.sqlite", 0), ("report2.sqlite", 1)] {
        let mut export = Export::new(&job, name, "");
        let later = "UPDATE TARGET_INFO_SESSION_START_TIME SET utcEpochNs = utcEpochNs + ? * 3600000000000";
        export.database.execute(later, [hours]).unwrap();
        export.process(100 + hours, 0);
        export.kernel(NCCL_KERNEL, 100, None);
    }
    let report = job.report();
    assert_eq!(report.rows("ranks").len(), 1);
    report.assert_says("warnings", "2 attempts");
}

#[test]
fn a_file_that_is_cut_short_gives_its_whole_tables() {
    let job = export();
    let bytes = fs::read(&job.files()[0]).unwrap();
    job.put("all.sqlite", &bytes[..bytes.len() - 4096]);
    let report = job.report();
    report.assert_says("warnings", "all.sqlite: table NVTX_EVENTS can't be read");
    assert_eq!(report.column("ranks", "comm_us"), json!([400.0, 400.0]));
}

#[test]
fn a_report_is_exported_by_nsys_or_the_command_is_given() {
    let exported = export();
    let job = Job::new();
    job.put("my run.nsys-rep", REPORT_START);
    let mut command = cclscope(["report", "--json", "my run.nsys-rep"]);
    command.current_dir(job.capture()).env("PATH", job.path(""));
    let refused = run(&mut command);
    let advice = "--include-json=true --force-overwrite=true --output='my run.sqlite' 'my run.nsys-rep'";
    assert!(refused.code == Some(1) && refused.stderr.contains(advice), "{}", refused.stderr);

    let script = "#!/bin/sh\nwhile [ \"$1\" != --output ]; do shift; done\nexec /bin/cp \"$EXPORT\" \"$2\"\n";
    fs::write(job.path("nsys"), script).unwrap();
    fs::set_permissions(job.path("nsys"), fs::Permissions::from_mode(0o755)).unwrap();
    let ran = succeed(command.env("EXPORT", &exported.files()[0]));
    assert_eq!(Report(serde_json::from_str(&ran.stdout).unwrap()), exported.report());
    assert_eq!(job.files().len(), 1);
}

#[test]
fn a_report_beside_its_own_export_counts_once() {
    let job = export();
    let session = "INSERT INTO META_DATA_CAPTURE VALUES ('PROFILING_SESSION_UUID', ?)";
    Connection::open(&job.files()[0]).unwrap().execute(session, [SESSION]).unwrap();
    let expected = job.report();
    job.put("all.nsys-rep", format!("{REPORT_START} {SESSION}"));
    assert_eq!(job.report()["collectives"], expected["collectives"]);
    assert_eq!(Report::of(&job.capture().join("all.nsys-rep"), &[]), expected);
}

#[cfg(feature = "reference-data")]
#[test]
fn a_real_export_has_its_kernels_times() {
    let report = Report::of(&crate::reference::data("nsys/mfu_2gpu_before.sqlite"), &[]);
    assert_eq!(report.column("collectives", "ranks_seen"), json!([2; 33].to_vec()));
    for (found, expected) in report.numbers("ranks", "comm_us").into_iter().zip([17_172.7, 8_229.1]) {
        crate::report::assert_near(found, expected, 0.05);
    }
}
