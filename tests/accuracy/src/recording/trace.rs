//! The trace that PyTorch's profiler would write of a rank, with the CPU's and the GPU's activity.

use super::Marks;
use super::calls::{Direction, Message, messages};
use super::clocks::{Clock, Clocks, JOB_STARTED};
use crate::job::Job;
use crate::layout::{RANKS_PER_HOST, Role, host_name, host_of};
use crate::program::{Action, COMPUTE_STREAM, Group, Kernel, Operation, Pattern};
use crate::simulation::{Outcome, Timing};
use anyhow::Result;
use serde_json::json;
use std::fmt::Write;
use std::ops::Range;
use std::path::Path;

/// A trace's times count from a base that lies some days back.
const BASE_TIME: i64 = JOB_STARTED - 400_000_000_000_000;
const ELEMENT_BYTES: u64 = 2;
/// How long a call of CUDA's runtime takes.
const RUNTIME_CALL_NANOS: f64 = 1000.0;
const DATA_LOADER: &str = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__";
const SHORT_KERNEL: &str = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add>";

pub fn write_rank(job: &Job, outcome: &Outcome, rank: usize, folder: &Path) -> Result<()> {
    let timings = &outcome.timings[rank];
    let mut trace = Trace {
        job,
        outcome,
        rank,
        clock: Clocks::of_rank(job, rank).wall,
        text: header(job, rank),
        correlation: 0,
        step: 0,
        step_began: None,
        end_records: vec![0; timings.len()],
    };
    for (index, &timing) in timings.iter().enumerate() {
        trace.record(index, timing);
    }
    trace.end_step(timings[timings.len() - 1].returned);
    let text = format!("{}\n]}}\n", trace.text.trim_end_matches(','));
    Ok(std::fs::write(folder.join(format!("rank{rank}_trace.json")), text)?)
}

fn description(job: &Job, group: &Group) -> &'static str {
    match group.role {
        Role::World => "default_pg",
        _ if job.depth.marks != Marks::Everything => "undefined",
        Role::Tensor => "TENSOR_MODEL_PARALLEL_GROUP",
        Role::Data => "DATA_PARALLEL_GROUP",
        Role::Pipeline => "PIPELINE_MODEL_PARALLEL_GROUP",
        Role::Expert => "EXPERT_MODEL_PARALLEL_GROUP",
    }
}

/// The default group, which is the last of ours, is "0".
fn group_name(job: &Job, index: usize) -> String {
    ((index + 1) % job.program.groups.len()).to_string()
}

/// All that comes before the first event.
fn header(job: &Job, rank: usize) -> String {
    let mut groups = Vec::new();
    for (index, group) in job.program.groups_of(rank) {
        groups.push(json!({
            "pg_name": group_name(job, index), "pg_desc": description(job, group), "backend_config": "cuda:nccl",
            "pg_size": group.members.len(), "ranks": group.members,
        }));
    }
    let about = json!({
        "schemaVersion": 1,
        "deviceProperties": [{"id": rank % RANKS_PER_HOST, "name": "simulated GPU"}],
        "distributedInfo": {
            "backend": "nccl", "rank": rank, "world_size": job.program.layout.ranks(), "pg_config": groups,
        },
        "host_name": host_name(host_of(rank)),
        "baseTimeNanoseconds": BASE_TIME,
    });
    let about = about.to_string();
    format!(r#"{},"traceEvents":["#, &about[..about.len() - 1])
}

/// An operator on the host, and the long kernel that it launches.
struct Operator {
    name: &'static str,
    kernel: &'static str,
}

fn operator(kernel: Kernel) -> Operator {
    match kernel {
        Kernel::Attention => Operator { name: "aten::_flash_attention", kernel: "pytorch_flash::flash_kernel" },
        Kernel::Feedforward => Operator { name: "aten::linear", kernel: "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n" },
        Kernel::Expert => Operator { name: "aten::_grouped_mm", kernel: "cutlass::device_kernel<GemmUniversal>" },
        Kernel::Optimizer => Operator { name: "aten::_fused_adamw_", kernel: "at::native::multi_tensor_apply_kernel" },
    }
}

/// What PyTorch and NCCL call an operation.
struct Names {
    collective: &'static str,
    annotation: &'static str,
    function: &'static str,
}

fn names(pattern: Pattern) -> Names {
    let [collective, annotation, function] = match pattern {
        Pattern::AllReduce => ["allreduce", "nccl:all_reduce", "AllReduce_Sum_bf16_RING_LL"],
        Pattern::AllGather => ["_allgather_base", "nccl:_all_gather_base", "AllGather_RING_LL"],
        Pattern::ReduceScatter => {
            ["_reduce_scatter_base", "nccl:_reduce_scatter_base", "ReduceScatter_Sum_bf16_RING_LL"]
        }
        Pattern::Dispatch | Pattern::Combine => ["all_to_allv", "nccl:all_to_all", "SendRecv"],
        Pattern::Forward | Pattern::Backward | Pattern::BothWays => ["coalesced", "nccl:coalesced", "SendRecv"],
    };
    Names { collective, annotation, function }
}

fn stream_id(stream: usize) -> usize {
    if stream == COMPUTE_STREAM { 7 } else { 16 + 4 * stream }
}

/// Where an event happened.
#[derive(Clone, Copy)]
enum Lane {
    Host,
    Stream(usize),
}

struct Trace<'a> {
    job: &'a Job,
    outcome: &'a Outcome,
    rank: usize,
    clock: Clock,
    text: String,
    /// The number of the latest call of CUDA's runtime.
    correlation: u64,
    step: usize,
    step_began: Option<f64>,
    /// For each instruction that launched communication, the call that recorded the event after it.
    end_records: Vec<u64>,
}

impl Trace<'_> {
    fn record(&mut self, index: usize, timing: Timing) {
        let program = &self.job.program;
        let on_host = timing.called..timing.returned;
        match program.instructions[self.rank][index].action {
            Action::BeginStep(step) => {
                self.end_step(timing.called);
                self.step = step;
                self.step_began = Some(timing.called);
            }
            Action::LoadData => self.event("user_annotation", DATA_LOADER, Lane::Host, on_host, ""),
            Action::Compute(kernel) => self.compute(kernel, timing),
            Action::Communicate { operation, stream } => {
                self.communicate(&program.operations[operation], stream, timing);
                self.end_records[index] = self.correlation;
            }
            Action::Await(launch) => {
                let awaited = program.stream_of(self.rank, launch);
                self.wait(COMPUTE_STREAM, awaited, self.end_records[launch], timing.called);
            }
            Action::Synchronize => self.runtime_call("cudaStreamSynchronize", on_host),
            Action::BeginPhase(_) | Action::EndPhase | Action::HostWork => {}
        }
    }

    fn end_step(&mut self, time: f64) {
        if let Some(began) = self.step_began
            && self.job.depth.marks != Marks::Nothing
        {
            self.event("user_annotation", &format!("ProfilerStep#{}", self.step), Lane::Host, began..time, "");
        }
    }

    fn compute(&mut self, kernel: Kernel, timing: Timing) {
        let operator = operator(kernel);
        let first_launch = timing.first_launch();
        self.event("cpu_op", operator.name, Lane::Host, timing.called..first_launch, "");
        self.launch(operator.kernel, COMPUTE_STREAM, first_launch, timing.start..timing.stalled_at, "");
        self.event("cpu_op", "aten::add", Lane::Host, first_launch..timing.returned, "");
        self.launch(
            SHORT_KERNEL,
            COMPUTE_STREAM,
            timing.returned,
            timing.stalled_at + timing.stalled_for..timing.end,
            "",
        );
    }

    fn communicate(&mut self, operation: &Operation, stream: usize, timing: Timing) {
        let names = names(operation.pattern);
        let messages = messages(self.job, self.outcome, operation, self.rank, self.step);
        let mut time = timing.called;
        let mut arguments = String::new();
        if operation.link.first_of_pair.is_some() {
            for message in &messages {
                let described = self.describe_message(operation, message);
                self.event("cpu_op", "record_param_comms", Lane::Host, time..time + RUNTIME_CALL_NANOS, &described);
                time += 2.0 * RUNTIME_CALL_NANOS;
            }
        } else {
            arguments = self.describe_collective(operation, &messages);
            self.event("cpu_op", "record_param_comms", Lane::Host, time..timing.returned, &arguments);
            arguments.insert(0, ',');
        }
        if stream != COMPUTE_STREAM {
            self.runtime_call("cudaEventRecord", time..time + RUNTIME_CALL_NANOS);
            self.wait(stream, COMPUTE_STREAM, self.correlation, time + 2.0 * RUNTIME_CALL_NANOS);
        }
        self.event(
            "user_annotation",
            names.annotation,
            Lane::Host,
            time + 4.0 * RUNTIME_CALL_NANOS..timing.returned,
            "",
        );
        let kernel = format!("ncclDevKernel_{}(ncclDevKernelArgsStorage<4096ul>)", names.function);
        // The kernel of a call that makes connections is launched when they are made.
        let on_gpu = timing.start.max(timing.returned)..timing.end;
        self.launch(&kernel, stream, timing.returned - 2.0 * RUNTIME_CALL_NANOS, on_gpu, &arguments);
        self.runtime_call("cudaEventRecord", timing.returned - RUNTIME_CALL_NANOS..timing.returned);
    }

    fn describe_group(&self, operation: &Operation) -> String {
        let group = &self.job.program.groups[operation.link.group];
        format!(
            r#""dtype":"BFloat16","Group size":{},"Process Group Name":"{}","Process Group Description":"{}","Process Group Ranks":"{:?}""#,
            group.members.len(),
            group_name(self.job, operation.link.group),
            description(self.job, group),
            group.members,
        )
    }

    fn describe_message(&self, operation: &Operation, message: &Message) -> String {
        let call = match message.direction {
            Direction::Send => r#""Collective name":"send","Dst Rank""#,
            Direction::Receive => r#""Collective name":"recv","Src Rank""#,
        };
        let elements = message.bytes / ELEMENT_BYTES;
        let group = self.describe_group(operation);
        format!(r#"{call}:{},"In msg nelems":{elements},"Out msg nelems":{elements},{group}"#, message.peer)
    }

    fn describe_collective(&self, operation: &Operation, messages: &[Message]) -> String {
        let whole = operation.bytes / ELEMENT_BYTES;
        let shard = whole / self.job.program.ranks_of(operation.link).len() as u64;
        let sent = split_sizes(messages, Direction::Send);
        let received = split_sizes(messages, Direction::Receive);
        let [read, written] = match operation.pattern {
            Pattern::AllGather => [shard, whole],
            Pattern::ReduceScatter => [whole, shard],
            Pattern::Dispatch | Pattern::Combine => [sent.iter().sum(), received.iter().sum()],
            _ => [whole, whole],
        };
        format!(
            r#""Collective name":"{}","In msg nelems":{read},"Out msg nelems":{written},"In split size":"{sent:?}","Out split size":"{received:?}","Seq":{},{}"#,
            names(operation.pattern).collective,
            operation.seq + 1,
            self.describe_group(operation),
        )
    }

    /// The trace says what a stream waits for only if the profiler had `enable_cuda_sync_events`.
    fn wait(&mut self, stream: usize, awaited: usize, record: u64, time: f64) {
        let call = time..time + RUNTIME_CALL_NANOS;
        self.runtime_call("cudaStreamWaitEvent", call.clone());
        if self.job.depth.marks == Marks::Everything {
            let arguments = format!(
                r#""stream":{},"wait_on_stream":{},"wait_on_cuda_event_record_corr_id":{record},"correlation":{}"#,
                stream_id(stream),
                stream_id(awaited),
                self.correlation,
            );
            self.event("cuda_sync", "Stream Wait Event", Lane::Stream(stream), call, &arguments);
        }
    }

    /// A launch that returns at this time, and its kernel. `more` are further arguments, each with a comma before it.
    fn launch(&mut self, kernel: &str, stream: usize, returned: f64, on_gpu: Range<f64>, more: &str) {
        self.runtime_call("cudaLaunchKernel", returned - RUNTIME_CALL_NANOS..returned);
        let device = self.rank % RANKS_PER_HOST;
        let id = stream_id(stream);
        let arguments = format!(r#""device":{device},"stream":{id},"correlation":{}{more}"#, self.correlation);
        self.event("kernel", kernel, Lane::Stream(stream), on_gpu, &arguments);
    }

    fn runtime_call(&mut self, name: &str, time: Range<f64>) {
        self.correlation += 1;
        self.event("cuda_runtime", name, Lane::Host, time, &format!(r#""correlation":{}"#, self.correlation));
    }

    fn event(&mut self, category: &str, name: &str, lane: Lane, time: Range<f64>, arguments: &str) {
        let [pid, tid] = match lane {
            Lane::Host => [1000 + self.rank; 2],
            Lane::Stream(stream) => [self.rank % RANKS_PER_HOST, stream_id(stream)],
        };
        let start = self.clock.read(time.start) - BASE_TIME;
        let nanos = self.clock.read(time.end) - BASE_TIME - start;
        write!(
            self.text,
            "\n{{\"ph\":\"X\",\"cat\":\"{category}\",\"name\":\"{name}\",\"pid\":{pid},\"tid\":{tid},\
             \"ts\":{}.{:03},\"dur\":{}.{:03},\"args\":{{{arguments}}}}},",
            start / 1000,
            start % 1000,
            nanos / 1000,
            nanos % 1000,
        )
        .expect("a String has room");
    }
}

/// In elements, for each peer.
fn split_sizes(messages: &[Message], direction: Direction) -> Vec<u64> {
    let chosen = messages.iter().filter(|message| message.direction == direction);
    chosen.map(|message| message.bytes / ELEMENT_BYTES).collect()
}
