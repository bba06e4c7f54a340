//! The pickled dumps of PyTorch's Flight Recorder, with timing on and without stack frames.

use crate::job::{Collective, Job, Operation, wall_clock_at_start};
use anyhow::Result;
use serde_json::{Map, Value, json};
use serde_pickle::SerOptions;
use std::fs;
use std::path::Path;

pub fn write(job: &Job, folder: &Path) -> Result<()> {
    for rank in 0..job.shape.ranks {
        let mut groups = Map::new();
        for group in job.groups(rank) {
            // A dump lists all members of each of its groups, however many they are.
            let ranks = format!("{:?}", Vec::from_iter(group.members()));
            let name = group.id().to_string();
            groups.insert(name.clone(), json!({"name": name, "desc": group.description, "ranks": ranks}));
        }
        let wall = wall_clock_at_start(rank);
        let mut dump = json!({"version": "2.9", "nccl_version": "2.27.3", "pg_config": groups, "pg_status": {}});
        dump["entries"] = job.operations(rank).map(|operation| entry(&operation, wall)).collect();
        let pickled = serde_pickle::to_vec(&dump, SerOptions::new().proto_v2())?;
        fs::write(folder.join(format!("nccl_trace_rank_{rank}")), pickled)?;
    }
    Ok(())
}

fn entry(operation: &Operation, wall: i64) -> Value {
    let name = match operation.collective {
        Collective::AllReduce => "nccl:all_reduce",
        Collective::AllGather => "nccl:_all_gather_base",
        Collective::ReduceScatter => "nccl:_reduce_scatter_base",
    };
    let group = operation.group;
    json!({
        "record_id": operation.round, "pg_id": group.slot, "process_group": [group.id().to_string(), group.description],
        "collective_seq_id": operation.seq + 1, "p2p_seq_id": 0, "op_id": operation.seq + 1, "profiling_name": name,
        "time_created_ns": wall + operation.start - 9000, "duration_ms": (operation.end - operation.start) as f64 / 1e6,
        "input_sizes": [[operation.input_elements()]], "input_dtypes": ["BFloat16"],
        "output_sizes": [[operation.output_elements()]], "output_dtypes": ["BFloat16"],
        "state": "completed", "time_discovered_started_ns": wall + operation.start,
        "time_discovered_completed_ns": wall + operation.end, "retired": true, "timeout_ms": 600_000, "is_p2p": false,
    })
}
