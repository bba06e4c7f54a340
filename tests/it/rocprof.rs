//! rocprofv3's three formats, written from one list of events.

use crate::harness::{Job, cclscope, run};
use rusqlite::{Connection, params};
use serde_json::{Value, json};
use std::fmt::Write;

const BOOT: i64 = 63_855_948_165_371;
const MINUTE: i64 = 60_000_000_000;
const RCCL_KERNEL: &str = "ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>)";
const KERNELS: [&str; 3] = ["Cijk_gemm<1, 2>", RCCL_KERNEL, "__amd_rocclr_copyBuffer"];
const FUNCTIONS: [&str; 4] = ["ncclAllReduce", "ncclGroupStart", "ncclAllGather", "ncclGroupEnd"];

/// A kernel or a call of RCCL, by its index among the names.
struct Event {
    name: usize,
    correlation: i64,
    start: i64,
    end: i64,
}

/// One process, which has agent `2 + rank`. HIP's calls were not traced.
struct Process {
    rank: i64,
    pid: i64,
    kernels: Vec<Event>,
    calls: Vec<Event>,
}

impl Process {
    fn new(rank: i64) -> Process {
        let event = |name, correlation, start: i64, end: i64| Event {
            name,
            correlation,
            start: BOOT + 1000 * start + rank,
            end: BOOT + 1000 * end + rank,
        };
        let kernels = vec![event(0, 1, 10, 90), event(1, 2, 120, 220), event(1, 5, 320, 370), event(2, 6, 400, 410)];
        let calls = vec![event(0, 2, 100, 110), event(1, 3, 300, 301), event(2, 4, 302, 303), event(3, 5, 304, 310)];
        Process { rank, pid: 900 - rank, kernels, calls }
    }

    fn write_csv(&self, job: &Job) {
        let Process { rank, pid, .. } = self;
        let mut kernels = r#""Kind","Agent_Id","Queue_Id","Stream_Id","Thread_Id","Kernel_Name","Correlation_Id","Start_Timestamp","End_Timestamp""#.to_owned();
        for &Event { name, correlation, start, end } in &self.kernels {
            let place = format!("\"Agent {}\",1,5,{pid}", 2 + rank);
            write!(kernels, "\n\"KERNEL_DISPATCH\",{place},\"{}\",{correlation},{start},{end}", KERNELS[name]).unwrap();
        }
        job.put(&format!("node0/{pid}_kernel_trace.csv"), kernels + "\n");
        let mut calls =
            "Domain,Function,Process_Id,Thread_Id,Correlation_Id,Start_Timestamp,End_Timestamp\n".to_owned();
        for &Event { name, correlation, start, end } in &self.calls {
            writeln!(calls, "RCCL_API,{},{pid},{pid},{correlation},{start},{end}", FUNCTIONS[name]).unwrap();
        }
        job.put(&format!("node0/{pid}_rccl_api_trace.csv"), calls);
    }

    fn record(&self, event: &Event, mut record: Value) -> Value {
        record["thread_id"] = json!(self.pid);
        record["correlation_id"] = json!({"internal": event.correlation, "external": 0});
        record["start_timestamp"] = json!(event.start);
        record["end_timestamp"] = json!(event.end);
        record
    }

    fn json(&self) -> String {
        let mut kernels = Vec::new();
        for kernel in &self.kernels {
            let dispatch = json!({"agent_id": {"handle": 37946}, "kernel_id": kernel.name});
            kernels.push(self.record(kernel, json!({"dispatch_info": dispatch, "stream_id": {"handle": 5}})));
        }
        let calls = Value::from_iter(
            self.calls.iter().map(|call| self.record(call, json!({"kind": 0, "operation": call.name}))),
        );
        let symbols = Value::from_iter(
            (0..).zip(KERNELS).map(|(id, name)| json!({"kernel_id": id, "formatted_kernel_name": name})),
        );
        let metadata = json!({"node": {"hostname": "node0"}, "pid": self.pid});
        let agents = json!([{"id": {"handle": 37946}, "node_id": 2 + self.rank}]);
        let strings = json!({"buffer_records": [{"kind": "RCCL_API", "operations": FUNCTIONS}]});
        let records = json!({"kernel_dispatch": kernels, "rccl_api": calls});
        format!(
            r#"{{"rocprofiler-sdk-tool":[{{"metadata":{metadata},"agents":{agents},"strings":{strings},"kernel_symbols":{symbols},"buffer_records":{records}}}]}}"#
        )
    }

    fn write_json(&self, job: &Job) {
        job.put(&format!("node0/{}_results.json", self.pid), self.json());
    }

    /// The tables here stand for rocpd's views.
    fn write_database(&self, job: &Job) {
        let name = format!("node0/{}_results.db", self.pid);
        job.put(&name, "");
        let database = Connection::open(job.capture().join(name)).unwrap();
        let schema = "PRAGMA synchronous = OFF;
            CREATE TABLE kernels (guid, pid, name, start, end, stack_id, agent_abs_index, stream_id);
            CREATE TABLE regions (guid, pid, tid, category, name, start, end, stack_id);
            CREATE TABLE rocpd_info_process (guid, pid, environment);
            CREATE TABLE rocpd_info_node AS SELECT 'a' AS guid, 'node0' AS hostname";
        database.execute_batch(schema).unwrap();
        let environment = json!({"API_TOKEN": "hunter2", "RANK": self.rank.to_string()}).to_string();
        database.execute("INSERT INTO rocpd_info_process VALUES ('a', ?, ?)", params![self.pid, environment]).unwrap();
        for &Event { name, correlation, start, end } in &self.kernels {
            let row = params![self.pid, KERNELS[name], start, end, correlation, 2 + self.rank];
            database.execute("INSERT INTO kernels VALUES ('a', ?, ?, ?, ?, ?, ?, 5)", row).unwrap();
        }
        for &Event { name, correlation, start, end } in &self.calls {
            let row = params![self.pid, FUNCTIONS[name], start, end, correlation];
            database.execute("INSERT INTO regions VALUES ('a', ?1, ?1, 'RCCL_API', ?2, ?3, ?4, ?5)", row).unwrap();
        }
    }
}

type Writer = fn(&Process, &Job);

fn two_ranks(writers: &[Writer]) -> Job {
    let job = Job::new();
    for write in writers {
        write(&Process::new(0), &job);
        write(&Process::new(1), &job);
    }
    job
}

pub fn databases() -> Job {
    two_ranks(&[Process::write_database])
}

pub fn text_files() -> Job {
    two_ranks(&[Process::write_csv, Process::write_json])
}

#[test]
fn every_format_gives_the_same_operations_and_all_together_count_once() {
    let all: [Writer; 3] = [Process::write_csv, Process::write_json, Process::write_database];
    for writers in [&all[..1], &all[1..2], &all[2..], &all] {
        let report = two_ranks(writers).report();
        assert_eq!(report.column("collectives", "op"), json!(["all_reduce", "all_gather"]));
        assert_eq!(report.column("collectives", "ranks_seen"), json!([2, 2]));
        assert_eq!(report.column("collectives", "bytes"), json!([null, null]));
        assert_eq!(report.column("ranks", "compute_us"), json!([80.0, 80.0]));
        assert_eq!(report.column("ranks", "device"), json!(["agent 2", "agent 3"]));
        assert!(!report.0.to_string().contains("hunter2") && !report["warnings"].to_string().contains("attempts"));
    }
}

#[test]
fn only_a_database_tells_the_rank() {
    assert_eq!(databases().report()["warnings"], json!([]));
    two_ranks(&[Process::write_json]).report().assert_says("warnings", "are a guess");
}

#[test]
fn processes_that_use_one_host_at_different_times_are_two_runs() {
    for write in [Process::write_csv as Writer, Process::write_json] {
        let job = two_ranks(&[write]);
        for rank in 2..5 {
            let mut again = Process { pid: 950 + rank, ..Process::new(rank) };
            for event in again.kernels.iter_mut().chain(&mut again.calls) {
                event.start += MINUTE;
                event.end += MINUTE;
            }
            write(&again, &job);
        }
        let report = job.report();
        report.assert_says("warnings", "2 attempts");
        assert_eq!(report.column("collectives", "op"), json!(["all_reduce", "all_gather"]));
        assert_eq!(report.column("collectives", "ranks_seen"), json!([3, 3]));
    }
}

#[test]
fn ranks_that_give_their_gpus_one_number_are_one_run() {
    let job = Job::new();
    for rank in 0..2 {
        Process { rank: 0, ..Process::new(rank) }.write_csv(&job);
    }
    assert_eq!(job.report().column("collectives", "ranks_seen"), json!([2, 2]));
}

#[test]
fn a_bad_number_costs_only_its_own_record() {
    let job = Job::new();
    let json = Process::new(0).json().replace(r#""strings":"#, r#""summary":[{"stddev":NaN}],"strings":"#);
    job.put("results.json", json);
    let report = job.report();
    assert_eq!(report.column("collectives", "op"), json!(["all_reduce", "all_gather"]));
    assert_eq!(report["warnings"], json!([]));

    let job = Job::new();
    job.put(
        "kernels.csv",
        "Agent_Id,Kernel_Name,Start_Timestamp,End_Timestamp\n2,gemm,NaN,5\n2,gemm,1000,81000\n2,gemm,9e4,91000\n",
    );
    let report = job.report();
    assert_eq!(report.column("ranks", "compute_us"), json!([80.0]));
    report.assert_says("warnings", "1 of its kernels and copies have impossible times");
    report.assert_says("warnings", "1 of its rows are cut short or damaged");
}

#[test]
fn json_that_is_cut_short_gives_its_whole_records() {
    let job = Job::new();
    let json = Process::new(0).json();
    job.put("results.json", &json[..json.find("rccl_api").unwrap()]);
    let report = job.report();
    report.assert_says("warnings", "results.json: its JSON is cut short");
    assert_eq!(report.column("collectives", "op"), json!(["unknown", "unknown"]));
}

#[test]
fn a_spreadsheets_csv_is_read_unless_its_timestamps_are_rounded() {
    let job = Job::new();
    let header = "My trace\r\n\r\nagent id;kernel name;start timestamp;end timestamp\r\n";
    job.put("kernels.csv", format!("{header}2;gemm;63.855.000.000;63.855.080.000\r\n;;;\r\n"));
    assert_eq!(job.report().column("ranks", "compute_us"), json!([80.0]));

    job.put("kernels.csv", format!("{header}2;gemm;6,3855E+10;6,3855E+10\r\n"));
    let ran = run(cclscope(["report"]).arg(job.capture()));
    assert!(ran.code == Some(1) && ran.stderr.contains("A spreadsheet rounds them"), "{}", ran.stderr);
}

#[test]
fn a_view_that_never_ends_is_refused() {
    let job = Job::new();
    job.put("results.db", "");
    let views = "CREATE TABLE regions (name);
        CREATE VIEW kernels AS WITH RECURSIVE n(start) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT * FROM n WHERE start < 0";
    Connection::open(&job.files()[0]).unwrap().execute_batch(views).unwrap();
    let ran = run(cclscope(["report"]).arg(job.capture()));
    assert!(ran.code == Some(1) && ran.stderr.contains("table kernels can't be read"), "{}", ran.stderr);
}

#[cfg(feature = "reference-data")]
#[test]
fn real_json_has_rccls_kernels() {
    let report = crate::report::Report::of(&crate::reference::data("rocprof/908_results.json.gz"), &[]);
    assert_eq!(report.rows("collectives").len(), 1310);
}
