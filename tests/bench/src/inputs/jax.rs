//! JAX's profiles, with one process and one file for each host.

use super::protobuf::{Event, Plane, Proto, Stat, collective, parameter, program, proto, space};
use crate::job::{Collective, Job, Operation, RANKS_PER_HOST, host_name, times_between, wall_clock_at_start};
use anyhow::Result;
use serde_json::json;
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

const KERNELS_PER_ROUND: u64 = 6;
const COMPUTE_STREAM: u64 = 13;
const COLLECTIVE_STREAM: u64 = 14;

struct Kernel {
    name: String,
    instruction: String,
    stream: u64,
    start: i64,
    end: i64,
}

fn opcode(operation: &Operation) -> &'static str {
    match operation.collective {
        Collective::AllReduce => "all-reduce",
        Collective::AllGather => "all-gather",
        Collective::ReduceScatter => "reduce-scatter",
    }
}

fn instruction_name(operation: &Operation) -> String {
    format!("{}.{}", opcode(operation), operation.bytes)
}

fn kernels(job: &Job, rank: u32) -> Vec<Kernel> {
    let mut kernels = Vec::new();
    for operation in job.operations(rank) {
        let Operation { compute_start, start, end, .. } = operation;
        let times = Vec::from_iter(times_between(compute_start, start, 2 * KERNELS_PER_ROUND));
        for (index, times) in times.chunks(2).enumerate() {
            let name = format!("loop_fusion_{index}");
            kernels.push(Kernel {
                instruction: name.clone(),
                name,
                stream: COMPUTE_STREAM,
                start: times[0],
                end: times[1],
            });
        }
        let name = "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)".to_owned();
        kernels.push(Kernel { name, instruction: instruction_name(&operation), stream: COLLECTIVE_STREAM, start, end });
    }
    kernels
}

/// The groups are in the form `[groups,size]<=[hosts,8]T(..)`.
fn hlo(job: &Job) -> Proto {
    let distinct = BTreeMap::from_iter(job.operations(0).map(|operation| (instruction_name(&operation), operation)));
    let mut instructions = Vec::new();
    for (id, (name, operation)) in (1..).zip(distinct) {
        let mesh = [job.shape.ranks / RANKS_PER_HOST, RANKS_PER_HOST].map(u64::from);
        let order = if operation.collective == Collective::ReduceScatter { [1, 0] } else { [0, 1] };
        let groups = proto().number(2, operation.group.size.into()).numbers(3, mesh).numbers(4, order);
        instructions.push(parameter(id, operation.input_elements()));
        instructions.push(collective(&name, opcode(&operation), &[id]).number(71, 1).bytes(92, groups));
    }
    program(vec![instructions], 0..job.shape.ranks.into())
}

fn first_ranks(job: &Job) -> impl Iterator<Item = u32> {
    (0..job.shape.ranks).step_by(RANKS_PER_HOST as usize)
}

pub fn write_xplane(job: &Job, folder: &Path) -> Result<()> {
    let hlo = hlo(job);
    for first in first_ranks(job) {
        let mut planes = vec![hlo.clone()];
        let mut last_end = 0;
        for gpu in 0..RANKS_PER_HOST {
            let mut plane = Plane::default();
            for Kernel { name, instruction, stream, start, end } in kernels(job, first + gpu) {
                let stats = [Stat::Text("hlo_op", &instruction), Stat::Number("program_id", 1)];
                plane.add(stream, Event { name: &name, start: start as u64, end: end as u64, stats: &stats });
                last_end = last_end.max(end as u64);
            }
            planes.push(plane.finish(&format!("/device:GPU:{gpu}"), "Stream #"));
        }
        let host = host_name(first);
        let start = wall_clock_at_start(first) as u64;
        fs::write(folder.join(format!("{host}.xplane.pb")), space(&host, planes, start, start + last_end))?;
    }
    Ok(())
}

pub fn write_json(job: &Job, folder: &Path) -> Result<()> {
    for first in first_ranks(job) {
        let mut out = super::create(&folder.join(format!("{}.trace.json", host_name(first))))?;
        write!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
        for gpu in 0..RANKS_PER_HOST {
            let args = json!({"name": format!("/device:GPU:{gpu}")});
            write!(out, "{},", json!({"ph": "M", "pid": gpu + 1, "name": "process_name", "args": args}))?;
        }
        for gpu in 0..RANKS_PER_HOST {
            for Kernel { name, instruction, stream, start, end } in kernels(job, first + gpu) {
                let event = json!({
                    "ph": "X", "pid": gpu + 1, "tid": stream, "ts": start as f64 / 1e3, "dur": (end - start) as f64 / 1e3,
                    "name": name, "args": {"hlo_op": instruction, "program_id": "1"},
                });
                write!(out, "{event},")?;
            }
        }
        write!(out, "{{}}]}}")?;
        out.flush()?;
    }
    Ok(())
}
