//! The logs of NCCL's Inspector, with a line for each operation.

use crate::job::{Collective, Job, Operation, RANKS_PER_HOST, host_name, wall_clock_at_start};
use anyhow::Result;
use serde_json::{Value, json};
use std::io::Write;
use std::path::Path;

pub fn write(job: &Job, folder: &Path) -> Result<()> {
    for rank in 0..job.shape.ranks {
        let mut out = super::create(&folder.join(format!("{}-pid{}.log", host_name(rank), pid(rank))))?;
        for operation in job.operations(rank) {
            writeln!(out, "{}", record(&operation, rank))?;
        }
        out.flush()?;
    }
    Ok(())
}

fn pid(rank: u32) -> u32 {
    4000 + rank
}

fn record(operation: &Operation, rank: u32) -> Value {
    let name = match operation.collective {
        Collective::AllReduce => "AllReduce",
        Collective::AllGather => "AllGather",
        Collective::ReduceScatter => "ReduceScatter",
    };
    let group = operation.group;
    let nanos = operation.end - operation.start;
    let gbps = operation.bytes as f64 / nanos as f64;
    json!({
        "header": {
            "id": format!("{:#x}", 0x7f_8c49_0000_0000 + group.id()), "rank": group.place_of(rank), "n_ranks": group.size,
            "nnodes": group.size.div_ceil(RANKS_PER_HOST),
        },
        "metadata": {
            "inspector_output_format_version": "v4.0", "git_rev": "", "rec_mechanism": "nccl_profiler_interface",
            "dump_timestamp_us": (wall_clock_at_start(rank) + operation.end) / 1000, "hostname": host_name(rank),
            "pid": pid(rank),
        },
        "coll_perf": {
            "coll": name, "coll_sn": operation.seq,
            "coll_msg_size_bytes": 2 * operation.input_elements().min(operation.output_elements()),
            "coll_exec_time_us": nanos / 1000, "coll_timing_source": "kernel_gpu", "coll_algobw_gbs": gbps,
            "coll_busbw_gbs": gbps,
        },
    })
}
