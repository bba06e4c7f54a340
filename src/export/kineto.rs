//! A rank's operations and kernels as PyTorch's profiler writes them, for HTA and TraceLens.

use crate::import::words::torch_type;
use crate::model::activity::Activity;
use crate::model::job::{Entry, Interval, Job, State};
use cclscope_capture::abi;
use serde_json::{Value, json};
use std::io::{self, Write};

const START: &str = "{\"schemaVersion\": 1, \"exporter\": \"cclscope\",\n";

pub fn is_ours(path: &std::path::Path) -> bool {
    crate::import::text::read(path, Some(START.len() as u64)).is_ok_and(|head| head.bytes == START.as_bytes())
}

/// PyTorch's name for an operation, and NCCL's for its kernel.
fn names(entry: &Entry) -> (&'static str, &'static str) {
    match entry.op.0.into() {
        abi::CCLSCOPE_OP_ALL_REDUCE => ("allreduce", "AllReduce"),
        abi::CCLSCOPE_OP_ALL_GATHER => ("_allgather_base", "AllGather"),
        abi::CCLSCOPE_OP_REDUCE_SCATTER => ("_reduce_scatter_base", "ReduceScatter"),
        abi::CCLSCOPE_OP_BROADCAST => ("broadcast", "Broadcast"),
        abi::CCLSCOPE_OP_REDUCE => ("reduce", "Reduce"),
        _ => (entry.op.name(), "SendRecv"),
    }
}

fn arguments(job: &Job, entry: &Entry, seq: u64) -> Value {
    let comm = &job.comms[entry.series.comm];
    let (datatype, width) = entry.datatype.and_then(torch_type).unwrap_or(("Byte", 1));
    let whole = entry.bytes.map(|bytes| bytes / width);
    let share = whole.map(|whole| whole / u64::from(comm.size.unwrap_or(1).max(1)));
    let (read, written) = match entry.op.0.into() {
        abi::CCLSCOPE_OP_ALL_GATHER | abi::CCLSCOPE_OP_GATHER => (share, whole),
        abi::CCLSCOPE_OP_REDUCE_SCATTER | abi::CCLSCOPE_OP_SCATTER => (whole, share),
        _ => (whole, whole),
    };
    let place = |rank: u32| comm.members.iter().position(|&member| member == rank);
    let mut arguments = json!({
        "Collective name": names(entry).0, "dtype": datatype, "In msg nelems": read, "Out msg nelems": written,
        "In split size": "[]", "Out split size": "[]", "Seq": seq, "Rank": place(entry.rank),
        "Group size": comm.size, "Process Group Name": comm.name, "Process Group Description": comm.description.as_deref().unwrap_or("undefined"),
        "Process Group Ranks": format!("{:?}", Vec::from_iter(&comm.members)),
    });
    arguments[if entry.sends() { "Dst Rank" } else { "Src Rank" }] = json!(entry.peer.and_then(place));
    arguments.as_object_mut().into_iter().for_each(|members| members.retain(|_, value| !value.is_null()));
    arguments
}

/// `operations` are the rank's, each with its `seq`. Returns how many were written.
pub fn write(job: &Job, rank: u32, operations: &[(&Entry, u64)], out: &mut impl Write) -> io::Result<usize> {
    let data = &job.ranks[&rank];
    let world = job.ranks.keys().next_back().map_or(0, |last| u64::from(*last) + 1);
    // HTA finds the rank by a pattern that needs these spaces.
    writeln!(out, "{START}\"distributedInfo\": {{\"backend\": \"nccl\", \"rank\": {rank}, \"world_size\": {world}}},")?;
    data.host.iter().try_for_each(|host| writeln!(out, "\"host_name\": {},", json!(host)))?;
    write!(
        out,
        "\"traceEvents\": [\n{}",
        json!({"ph": "M", "name": "process_name", "pid": 0, "tid": 0, "ts": 0, "args": {"name": job.describe(rank)}})
    )?;
    let mut correlation = 0;
    let mut kernel = |name: &str,
                      category: &str,
                      stream: usize,
                      interval: Interval,
                      call: Option<Interval>,
                      mut arguments: Value| {
        correlation += 1;
        // HTA rounds fractions inward, and fails on what is shorter than a microsecond then.
        let span = |(start, end): Interval| ((start + 500) / 1000, ((end + 500) / 1000 - (start + 500) / 1000).max(1));
        let ids = json!({"correlation": correlation, "External id": correlation});
        let (ts, dur) = span(call.unwrap_or((interval.0, interval.0)));
        write!(
            out,
            ",\n{}",
            json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 1, "tid": 1, "ts": ts, "dur": dur, "args": ids})
        )?;
        for (key, value) in
            [("correlation", correlation), ("External id", correlation), ("stream", stream), ("device", 0)]
        {
            arguments[key] = value.into();
        }
        let (ts, dur) = span(interval);
        write!(
            out,
            ",\n{}",
            json!({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": stream, "ts": ts, "dur": dur, "args": arguments})
        )
    };
    let mut count = 0;
    for (entry, seq, interval) in operations
        .iter()
        .filter(|(entry, _)| entry.state == State::Done)
        .filter_map(|&(entry, seq)| Some((entry, seq, entry.gpu?)))
    {
        let name = format!("ncclDevKernel_{}", names(entry).1);
        kernel(&name, "kernel", 1000 + entry.series.comm, interval, entry.call, arguments(job, entry, seq))?;
        count += 1;
    }
    for event in data.events.iter().filter(|event| !crate::import::words::is_library_kernel(&event.name)) {
        let Some(activity) = event.activity else { continue };
        let stream = event.lane.rsplit(' ').next().and_then(|number| number.parse().ok()).unwrap_or(7);
        kernel(
            &event.name,
            if activity == Activity::Memory { "gpu_memcpy" } else { "kernel" },
            stream,
            event.interval,
            None,
            json!({}),
        )?;
    }
    out.write_all(b"\n]}\n").map(|()| count)
}
