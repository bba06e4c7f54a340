//! PyTorch's traces, laid out as its profiler does, with shapes and process groups.

use crate::job::{Collective, Group, Job, Operation, RANKS_PER_HOST, ROUNDS_PER_STEP};
use crate::job::{host_name, times_between, wall_clock_at_start};
use crate::noise::below;
use anyhow::Result;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;

/// PyTorch cuts a longer list of ranks in an event's arguments. The lists in `pg_config` are whole.
const MOST_LISTED_RANKS: usize = 30;
/// An event's time counts from a base that lies so far back.
const SINCE_BASE_NANOS: i64 = 4_458_676_000_000_000;
const HOST_THREAD: u32 = 4242;
const COMPUTE_STREAM: u32 = 7;
const NCCL_STREAM: u32 = 20;

/// An operator on the host, and the kernel that it launches.
struct Operator {
    name: &'static str,
    kernel: &'static str,
}

const OPERATORS: [Operator; 3] = [
    Operator {
        name: "aten::mm",
        kernel: "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1",
    },
    Operator {
        name: "aten::add",
        kernel: "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add>",
    },
    Operator {
        name: "aten::native_layer_norm",
        kernel: "void at::native::vectorized_layer_norm_kernel<c10::BFloat16>",
    },
];

/// With one operator before each collective.
pub fn write(job: &Job, folder: &Path) -> Result<()> {
    (0..job.shape.ranks).try_for_each(|rank| write_rank(job, folder, rank, 1))
}

/// With as many operators for each collective as a training step has.
pub fn write_with_many_operators(job: &Job, folder: &Path) -> Result<()> {
    (0..job.shape.ranks).try_for_each(|rank| write_rank(job, folder, rank, 50))
}

fn write_rank(job: &Job, folder: &Path, rank: u32, operators_per_round: u64) -> Result<()> {
    let out = super::create(&folder.join(format!("rank{rank}_trace.json")))?;
    let mut trace = Trace { out, device: rank % RANKS_PER_HOST, launches: 0 };
    trace.begin(job, rank)?;
    let operations: Vec<Operation> = job.operations(rank).collect();
    for (number, step) in operations.chunks(ROUNDS_PER_STEP as usize).enumerate() {
        let time = step[0].compute_start..step[step.len() - 1].end;
        trace.event("user_annotation", &format!("ProfilerStep#{number}"), HOST_THREAD, time, r#""External id": 0"#)?;
        for operation in step {
            let mut start = operation.compute_start;
            for end in times_between(start + 20_000, operation.start - 20_000, operators_per_round) {
                trace.operator(start..end)?;
                start = end;
            }
            trace.collective(operation)?;
        }
    }
    trace.end()
}

fn listed_ranks(group: Group) -> String {
    let mut ranks: Vec<String> = group.members().take(MOST_LISTED_RANKS).map(|rank| rank.to_string()).collect();
    if group.size as usize > MOST_LISTED_RANKS {
        ranks[MOST_LISTED_RANKS - 1] = "...".to_owned();
        ranks.extend(group.members().last().map(|rank| rank.to_string()));
    }
    format!("[{}]", ranks.join(", "))
}

fn configuration(group: Group) -> Value {
    json!({
        "pg_name": group.id().to_string(), "pg_desc": group.description, "backend_config": "cuda:nccl",
        "pg_size": group.size, "ranks": Vec::from_iter(group.members()),
    })
}

fn micros(nanos: i64) -> String {
    format!("{}.{:03}", nanos / 1000, nanos % 1000)
}

struct Trace {
    out: BufWriter<File>,
    device: u32,
    /// It numbers the operators and their launches.
    launches: u64,
}

impl Trace {
    fn begin(&mut self, job: &Job, rank: u32) -> Result<()> {
        let devices = json!([{"id": self.device, "name": "NVIDIA H100 80GB HBM3"}]);
        let distributed = json!({
            "backend": "nccl", "rank": rank, "world_size": job.shape.ranks, "pg_count": job.shape.comms,
            "pg_config": Vec::from_iter(job.groups(rank).map(configuration)),
        });
        writeln!(self.out, "{{\n  \"schemaVersion\": 1,\n  \"deviceProperties\": {devices},")?;
        writeln!(self.out, "  \"distributedInfo\": {distributed},\n  \"host_name\": \"{}\",", host_name(rank))?;
        writeln!(self.out, "  \"baseTimeNanoseconds\": {},", wall_clock_at_start(rank) - SINCE_BASE_NANOS)?;
        Ok(write!(self.out, "  \"traceEvents\": [")?)
    }

    fn end(mut self) -> Result<()> {
        let last = json!({"ph": "i", "s": "g", "name": "Record Window End", "pid": "", "tid": "", "ts": 0});
        write!(self.out, "\n  {last}\n  ]\n}}")?;
        Ok(self.out.flush()?)
    }

    fn event(&mut self, category: &str, name: &str, thread: u32, time: Range<i64>, args: &str) -> Result<()> {
        let pid = if thread == HOST_THREAD { thread } else { self.device };
        let ts = micros(SINCE_BASE_NANOS + time.start);
        let dur = micros(time.end - time.start);
        Ok(write!(
            self.out,
            r#"
  {{
    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {thread},
    "ts": {ts}, "dur": {dur},
    "args": {{
      {args}
    }}
  }},"#
        )?)
    }

    /// A kernel, and its launch within `call`. `more` are further arguments, each with a comma before it.
    fn kernel(&mut self, name: &str, stream: u32, call: &Range<i64>, run: Range<i64>, more: &str) -> Result<()> {
        let id = self.launches;
        let launch = call.start.midpoint(call.end)..call.end;
        let args = format!(r#""External id": {id}, "cbid": 211, "correlation": {id}"#);
        self.event("cuda_runtime", "cudaLaunchKernel", HOST_THREAD, launch, &args)?;
        let device = self.device;
        let args = format!(
            r#""External id": {id}, "queued": 0, "device": {device}, "context": 1, "stream": {stream}, "correlation": {id},
      "registers per thread": 168, "shared memory": 0, "blocks per SM": 1.0, "warps per SM": 12.0,
      "grid": [24, 1, 1], "block": [384, 1, 1]{more}"#
        );
        self.event("kernel", name, stream, run, &args)
    }

    fn operator(&mut self, time: Range<i64>) -> Result<()> {
        self.launches += 1;
        let id = self.launches;
        let operator = &OPERATORS[below(OPERATORS.len() as u64, &[id]) as usize];
        let width = 256 * (1 + below(12, &[id, 8]));
        let args = format!(
            r#""External id": {id}, "Record function id": {id}, "Ev Idx": {id}, "Concrete Inputs": ["", ""],
      "Input type": ["c10::BFloat16", "c10::BFloat16"], "Input Strides": [[{width}, 1], [4096, 1]],
      "Input Dims": [[8192, {width}], [{width}, 4096]]"#
        );
        let call = time.start..time.start + (time.end - time.start) / 8;
        let eighth = (call.end - call.start) / 8;
        self.event("cpu_op", operator.name, HOST_THREAD, call.clone(), &args)?;
        for inner in 1..=below(4, &[id, 9]) as i64 {
            let start = call.start + inner * eighth;
            self.event("cpu_op", "aten::as_strided", HOST_THREAD, start..start + eighth / 2, &args)?;
        }
        self.kernel(operator.kernel, COMPUTE_STREAM, &call, call.end..time.end, "")
    }

    fn collective(&mut self, operation: &Operation) -> Result<()> {
        self.launches += 1;
        let (name, function) = match operation.collective {
            Collective::AllReduce => ("allreduce", "AllReduce_Sum_bf16"),
            Collective::AllGather => ("_allgather_base", "AllGather"),
            Collective::ReduceScatter => ("_reduce_scatter_base", "ReduceScatter_Sum_bf16"),
        };
        let group = operation.group;
        let described = format!(
            r#", "Collective name": "{name}", "dtype": "BFloat16", "In msg nelems": {}, "Out msg nelems": {},
      "In split size": "[]", "Out split size": "[]", "Group size": {}, "Process Group Name": "{}",
      "Process Group Description": "{}", "Process Group Ranks": "{}", "Seq": {}"#,
            operation.input_elements(),
            operation.output_elements(),
            group.size,
            group.id(),
            group.description,
            listed_ranks(group),
            operation.seq + 1,
        );
        let call = operation.start - 18_000..operation.start - 4000;
        let args = format!(r#""External id": {}{described}"#, self.launches);
        self.event("cpu_op", "record_param_comms", HOST_THREAD, call.clone(), &args)?;
        let kernel = format!("ncclDevKernel_{function}_RING_LL(ncclDevKernelArgsStorage<4096ul>)");
        self.kernel(&kernel, NCCL_STREAM, &call, operation.start..operation.end, &described)
    }
}
