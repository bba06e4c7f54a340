//! rocprofv3's output with `--kernel-trace --rccl-trace`, in each of its formats. It has fewer fields than the real one.

use crate::job::{Job, NCCL_FUNCTIONS, RANKS_PER_HOST, host_name};
use anyhow::Result;
use rusqlite::{Connection, params};
use serde_json::{Value, json};
use std::io::Write;
use std::path::{Path, PathBuf};

const KERNELS: [&str; 2] =
    ["Cijk_Alik_Bljk_BBS_BH_MT256x256x64", "ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>)"];
const CALL_NANOS: i64 = 5000;
/// The hosts were booted so long after each other.
const BOOT_NANOS: i64 = 1_000_000_000_000;

/// A kernel or a call, by its index among the names.
struct Event {
    name: usize,
    correlation: u32,
    start: i64,
    end: i64,
}

struct Process {
    rank: u32,
    pid: u32,
    agent: u32,
    kernels: Vec<Event>,
    calls: Vec<Event>,
}

impl Process {
    fn new(job: &Job, rank: u32) -> Process {
        let uptime = BOOT_NANOS * i64::from(rank / RANKS_PER_HOST + 1);
        let mut process = Process {
            rank,
            pid: 1000 + rank,
            agent: 2 + rank % RANKS_PER_HOST,
            kernels: Vec::new(),
            calls: Vec::new(),
        };
        for operation in job.operations(rank) {
            let correlation = 2 * operation.round + 1;
            let start = uptime + operation.start;
            process.kernels.push(Event { name: 0, correlation, start: uptime + operation.compute_start, end: start });
            let correlation = correlation + 1;
            process.kernels.push(Event { name: 1, correlation, start, end: uptime + operation.end });
            process.calls.push(Event {
                name: operation.collective as usize,
                correlation,
                start: start - CALL_NANOS,
                end: start,
            });
        }
        process
    }

    fn path(&self, folder: &Path, ending: &str) -> Result<PathBuf> {
        let host = folder.join(host_name(self.rank));
        std::fs::create_dir_all(&host)?;
        Ok(host.join(format!("{}_{ending}", self.pid)))
    }

    fn record(&self, event: &Event) -> Value {
        json!({
            "kind": 0, "operation": event.name, "thread_id": self.pid, "correlation_id": {"internal": event.correlation},
            "start_timestamp": event.start, "end_timestamp": event.end,
        })
    }
}

fn processes(job: &Job) -> impl Iterator<Item = Process> {
    (0..job.shape.ranks).map(|rank| Process::new(job, rank))
}

pub fn write_csv(job: &Job, folder: &Path) -> Result<()> {
    const TIMES: &str = "Correlation_Id,Start_Timestamp,End_Timestamp";
    for process in processes(job) {
        let Process { pid, agent, .. } = process;
        let mut out = super::create(&process.path(folder, "kernel_trace.csv")?)?;
        writeln!(out, "Kind,Agent_Id,Stream_Id,Thread_Id,Kernel_Name,{TIMES}")?;
        for &Event { name, correlation, start, end } in &process.kernels {
            writeln!(out, "KERNEL_DISPATCH,Agent {agent},{name},{pid},{},{correlation},{start},{end}", KERNELS[name])?;
        }
        out.flush()?;
        let mut out = super::create(&process.path(folder, "rccl_api_trace.csv")?)?;
        writeln!(out, "Domain,Function,Process_Id,Thread_Id,{TIMES}")?;
        for &Event { name, correlation, start, end } in &process.calls {
            writeln!(out, "RCCL_API,{},{pid},{pid},{correlation},{start},{end}", NCCL_FUNCTIONS[name])?;
        }
        out.flush()?;
    }
    Ok(())
}

pub fn write_json(job: &Job, folder: &Path) -> Result<()> {
    for process in processes(job) {
        let mut kernels = Vec::new();
        for kernel in &process.kernels {
            let mut record = process.record(kernel);
            record["dispatch_info"] = json!({"agent_id": {"handle": process.agent}, "kernel_id": kernel.name});
            record["stream_id"] = json!({"handle": kernel.name});
            kernels.push(record);
        }
        let calls = Value::from_iter(process.calls.iter().map(|call| process.record(call)));
        let symbols =
            Value::from_iter((0..).zip(KERNELS).map(|(id, name)| json!({"kernel_id": id, "kernel_name": name})));
        let whole = json!({"rocprofiler-sdk-tool": [{
            "metadata": {"node": {"hostname": host_name(process.rank)}, "pid": process.pid},
            "strings": {"buffer_records": [{"kind": "RCCL_API", "operations": NCCL_FUNCTIONS}]},
            "kernel_symbols": symbols,
            "buffer_records": {"kernel_dispatch": kernels, "rccl_api": calls},
        }]});
        std::fs::write(process.path(folder, "results.json")?, whole.to_string())?;
    }
    Ok(())
}

/// Tables stand for rocpd's views.
pub fn write_database(job: &Job, folder: &Path) -> Result<()> {
    const SCHEMA: &str = "PRAGMA synchronous = OFF; BEGIN;
        CREATE TABLE kernels (guid, pid, name, start, end, stack_id, agent_abs_index, stream_id);
        CREATE TABLE regions (guid, pid, tid, category, name, start, end, stack_id);
        CREATE TABLE rocpd_info_node (guid, hostname)";
    for process in processes(job) {
        let database = Connection::open(process.path(folder, "results.db")?)?;
        database.execute_batch(SCHEMA)?;
        database.execute("INSERT INTO rocpd_info_node VALUES ('a', ?)", [host_name(process.rank)])?;
        for &Event { name, correlation, start, end } in &process.kernels {
            let row = params![process.pid, KERNELS[name], start, end, correlation, process.agent, name as u32];
            database.execute("INSERT INTO kernels VALUES ('a', ?, ?, ?, ?, ?, ?, ?)", row)?;
        }
        for &Event { name, correlation, start, end } in &process.calls {
            let row = params![process.pid, NCCL_FUNCTIONS[name], start, end, correlation];
            database.execute("INSERT INTO regions VALUES ('a', ?1, ?1, 'RCCL_API', ?2, ?3, ?4, ?5)", row)?;
        }
        database.execute_batch("COMMIT")?;
    }
    Ok(())
}
