//! Nsight Systems' SQLite exports with NCCL's payloads, one for each host. The tables have the columns of schema 3.25
//! that are seldom null.

use crate::job::{
    Collective, Job, NCCL_FUNCTIONS, Operation, RANKS_PER_HOST, host_name, times_between, wall_clock_at_start,
};
use anyhow::Result;
use rusqlite::{Connection, params};
use serde_json::{Value, json};
use std::path::Path;

/// The tables that have events.
pub const TABLES: [&str; 4] = ["StringIds", "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME", "NVTX_EVENTS"];
const SCHEMA: &str = "
    PRAGMA synchronous = OFF;
    BEGIN;
    CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
    INSERT INTO StringIds VALUES (1, 'cuLaunchKernelEx'), (2, 'ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096>)'),
        (3, 'void at::native::vectorized_elementwise_kernel<(int)4, at::native::CUDAFunctor_add<c10::BFloat16>>(int, T2)');
    CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs INTEGER);
    CREATE TABLE TARGET_INFO_SYSTEM_ENV (name TEXT, value TEXT);
    CREATE TABLE ANALYSIS_DETAILS (duration INTEGER);
    CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, contextId DEFAULT 1, streamId, correlationId, globalPid,
        demangledName, shortName, mangledName, launchType DEFAULT 1, cacheConfig DEFAULT 1, registersPerThread DEFAULT 96,
        gridX DEFAULT 32, gridY DEFAULT 1, gridZ DEFAULT 1, blockX DEFAULT 512, blockY DEFAULT 1, blockZ DEFAULT 1,
        staticSharedMemory DEFAULT 0, dynamicSharedMemory DEFAULT 0, localMemoryPerThread DEFAULT 0,
        localMemoryTotal DEFAULT 250871808, gridId, sharedMemoryExecuted DEFAULT 32768, graphNodeId);
    CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME
        (start, end, eventClass DEFAULT 0, globalTid, correlationId, nameId DEFAULT 1, returnValue DEFAULT 0, callchainId);
    CREATE TABLE NVTX_EVENTS (start, end, eventType DEFAULT 59, text, globalTid, textId, domainId, jsonText, binaryData);";
const NCCL_KERNEL: i64 = 2;
const COMPUTE_KERNEL: i64 = 3;
const KERNELS_PER_ROUND: u64 = 8;
const LAUNCH_NANOS: i64 = 2000;

pub fn write(job: &Job, folder: &Path) -> Result<()> {
    for first in (0..job.shape.ranks).step_by(RANKS_PER_HOST as usize) {
        let database = Connection::open(folder.join(format!("{}.sqlite", host_name(first))))?;
        database.execute_batch(SCHEMA)?;
        database.execute("INSERT INTO TARGET_INFO_SESSION_START_TIME VALUES (?)", [wall_clock_at_start(first)])?;
        database.execute("INSERT INTO TARGET_INFO_SYSTEM_ENV VALUES ('Hostname', ?)", [host_name(first)])?;
        database
            .execute("INSERT INTO ANALYSIS_DETAILS VALUES (?)", [job.operations(first).last().map(|last| last.end)])?;
        for rank in first..first + RANKS_PER_HOST {
            Process { database: &database, rank, correlation: 0 }.write(job)?;
        }
        database.execute_batch("COMMIT")?;
    }
    Ok(())
}

struct Process<'a> {
    database: &'a Connection,
    rank: u32,
    correlation: i64,
}

impl Process<'_> {
    fn global_pid(&self) -> i64 {
        1 << 48 | (1000 + i64::from(self.rank)) << 24
    }

    fn write(&mut self, job: &Job) -> Result<()> {
        for group in job.groups(self.rank) {
            let rank = group.place_of(self.rank);
            let payload = json!({"NCCL communicator ID": group.id() + 1, "No. of ranks": group.size, "Rank": rank});
            self.range("ncclCommInitRank", 1, 2, Some(payload))?;
        }
        for operation in job.operations(self.rank) {
            self.compute(&operation)?;
            self.communicate(&operation)?;
        }
        Ok(())
    }

    fn compute(&mut self, operation: &Operation) -> Result<()> {
        let nanos = (operation.start - operation.compute_start) / (KERNELS_PER_ROUND as i64 + 2);
        for start in times_between(operation.compute_start, operation.start - nanos, KERNELS_PER_ROUND) {
            let name = format!("aten::add, op_id = {}", self.correlation);
            self.range(&name, start - 2 * LAUNCH_NANOS, start, None)?;
            self.kernel(COMPUTE_KERNEL, start, start + nanos / 2)?;
        }
        Ok(())
    }

    fn communicate(&mut self, operation: &Operation) -> Result<()> {
        let function = NCCL_FUNCTIONS[operation.collective as usize];
        let shares = if operation.collective == Collective::AllReduce { 1 } else { operation.group.size.into() };
        let payload =
            json!({"NCCL communicator ID": operation.group.id() + 1, "Message size [bytes]": operation.bytes / shares});
        self.range(function, operation.start - 2 * LAUNCH_NANOS, operation.start, Some(payload))?;
        self.kernel(NCCL_KERNEL, operation.start, operation.end)
    }

    fn range(&self, name: &str, start: i64, end: i64, payload: Option<Value>) -> Result<()> {
        let insert =
            "INSERT INTO NVTX_EVENTS (start, end, text, globalTid, domainId, jsonText) VALUES (?, ?, ?, ?, ?, ?)";
        let json = payload.map(|payload| format!("{payload:#}"));
        self.database.execute(insert, params![start, end, name, self.global_pid() | 1, json.is_some(), json])?;
        Ok(())
    }

    fn kernel(&mut self, name: i64, start: i64, end: i64) -> Result<()> {
        self.correlation += 1;
        let launch =
            "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId) VALUES (?, ?, ?, ?)";
        self.database.execute(launch, [start - LAUNCH_NANOS, start - 1, self.global_pid() | 1, self.correlation])?;
        let kernel = "INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, correlationId, gridId, globalPid,
            streamId, demangledName, shortName, mangledName) VALUES (?1, ?2, ?3, ?4, ?4, ?5, ?6, ?6, ?6, ?6)";
        let device = (self.rank % RANKS_PER_HOST).into();
        self.database.execute(kernel, [start, end, device, self.correlation, self.global_pid(), name])?;
        Ok(())
    }
}
