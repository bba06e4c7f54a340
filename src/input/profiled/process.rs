//! What a vendor's profiler has recorded of one process.

use crate::input::words;
use crate::model::{Interval, LocalTime, Op, Rank, StreamId, StreamWait, ThreadId, op};
use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::Arc;

/// The names under which a launcher gives a process its rank and the job's size.
struct LauncherVariables {
    rank: &'static str,
    size: &'static str,
    /// Slurm also sets them for a batch script, and all the processes that the script starts inherit them.
    may_be_inherited: bool,
}

/// An inner launcher comes first.
const LAUNCHERS: [LauncherVariables; 4] = [
    LauncherVariables { rank: "RANK", size: "WORLD_SIZE", may_be_inherited: false },
    LauncherVariables { rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE", may_be_inherited: false },
    LauncherVariables { rank: "PMI_RANK", size: "PMI_SIZE", may_be_inherited: false },
    LauncherVariables { rank: "SLURM_PROCID", size: "SLURM_NTASKS", may_be_inherited: true },
];
/// A range with one of these words and a number is a step.
const STEP_WORDS: [&str; 6] = ["ProfilerStep", "step", "iteration", "iter", "train_step", "training_step"];

/// A GPU, by the profiler's number for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceNumber(pub u32);

/// The lists are in no order.
#[derive(Default)]
pub struct ProfiledProcess {
    pub path: PathBuf,
    pub host: Option<String>,
    pub pid: Option<u32>,
    /// Processes with the same name here share a clock.
    pub clock: String,
    pub launch: LaunchedAs,
    pub device_names: FxHashMap<DeviceNumber, String>,
    pub work: Vec<GpuWork>,
    /// Calls of CUDA's or HIP's runtime.
    pub runtime_calls: Vec<RuntimeCall>,
    /// Only a timeline needs them all. Otherwise those for which `is_measured_range` holds are enough.
    pub ranges: Vec<HostRange>,
    pub library_calls: Vec<LibraryCall>,
    pub memberships: Vec<Membership>,
    pub stream_waits: Vec<StreamWait<LocalTime>>,
    /// From its first event to its last, whether those are kept or not.
    pub extent: Option<Interval<LocalTime>>,
}

/// No two processes agree on these to the nanosecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint {
    kernels: usize,
    extent: Option<Interval<LocalTime>>,
}

impl ProfiledProcess {
    pub fn add_work(&mut self, work: GpuWork) {
        self.extend_to(work.interval);
        self.work.push(work);
    }

    /// Equal for two records of one process, in any formats.
    pub fn fingerprint(&self) -> Fingerprint {
        let kernels = self.work.iter().filter(|work| work.work_type == WorkType::Kernel);
        Fingerprint {
            kernels: kernels.clone().count(),
            extent: kernels.map(|kernel| kernel.interval).reduce(Interval::hull).or(self.extent),
        }
    }

    pub fn calls_with_sizes(&self) -> usize {
        let functions = self.library_calls.iter().map(|call| call.function);
        functions
            .filter(|call| matches!(call, LibraryFunction::Operation(call) if call.message_bytes.is_some()))
            .count()
    }

    pub fn extend_to(&mut self, event: Interval<LocalTime>) {
        self.extent = Some(self.extent.map_or(event, |extent| extent.hull(event)));
    }
}

/// What the launcher told the profiled command, which may be a launcher itself.
#[derive(Clone, Copy, Default)]
pub struct LaunchedAs {
    pub rank: Option<Rank>,
    pub job_size: Option<u32>,
    /// Other processes of the job may have the same rank here.
    pub may_be_inherited: bool,
    /// The profiled command started all of the job's processes.
    pub is_whole_job: bool,
}

impl LaunchedAs {
    /// Nothing else of an environment is kept, since it may hold secrets.
    pub fn from_environment(number_in: impl Fn(&str) -> Option<u32>) -> LaunchedAs {
        for LauncherVariables { rank, size, may_be_inherited } in LAUNCHERS {
            if let Some(rank) = number_in(rank).map(Rank) {
                return LaunchedAs {
                    rank: Some(rank),
                    job_size: number_in(size),
                    may_be_inherited,
                    is_whole_job: false,
                };
            }
        }
        LaunchedAs::default()
    }

    /// What no other process of the run has, for `Origin::places`.
    pub fn place(self) -> Option<String> {
        if self.is_whole_job {
            return Some("the whole job".to_owned());
        }
        self.rank.filter(|_| !self.may_be_inherited).map(|rank| format!("rank {rank}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkType {
    Kernel,
    /// A copy within or between GPUs, which is how a copy engine runs a collective.
    DeviceCopy,
    /// Any other copy, or a fill.
    Memory,
    /// A whole graph, whose nodes were not traced.
    Graph,
}

/// A kernel, a copy or a graph, as it ran on a GPU.
pub struct GpuWork {
    pub name: Arc<str>,
    pub work_type: WorkType,
    pub interval: Interval<LocalTime>,
    pub device: DeviceNumber,
    pub stream: Option<StreamId>,
    /// Equal to that of the call which launched it.
    pub correlation: Option<u64>,
    pub blocks: Option<u32>,
    pub bytes: Option<u64>,
    /// For a node of a graph: the call that was captured as that node.
    pub captured: Option<HostMoment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostMoment {
    pub thread: ThreadId,
    pub time: LocalTime,
}

/// A stretch of time on a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OnThread {
    pub thread: ThreadId,
    pub interval: Interval<LocalTime>,
}

impl OnThread {
    pub fn start(self) -> HostMoment {
        HostMoment { thread: self.thread, time: self.interval.start }
    }

    pub fn holds(self, moment: HostMoment) -> bool {
        self.thread == moment.thread && (self.interval.start..=self.interval.end).contains(&moment.time)
    }
}

/// The item that holds a moment. The items are in order, and don't overlap on a thread.
pub fn index_around<T>(items: &[T], moment: HostMoment, place_of: fn(&T) -> OnThread) -> Option<usize> {
    let latest = items.partition_point(|item| place_of(item).start() <= moment).checked_sub(1)?;
    place_of(&items[latest]).holds(moment).then_some(latest)
}

#[derive(Clone, Copy)]
pub struct RuntimeCall {
    pub correlation: u64,
    pub place: OnThread,
}

impl RuntimeCall {
    pub fn sort(calls: &mut [RuntimeCall]) {
        calls.sort_unstable_by_key(|call| (call.correlation, call.place));
    }

    /// `calls` are sorted. Where a call of the runtime and one of the driver share a number, this gives the outer.
    pub fn find(calls: &[RuntimeCall], correlation: Option<u64>) -> Option<OnThread> {
        let correlation = correlation?;
        let call = calls.get(calls.partition_point(|call| call.correlation < correlation))?;
        (call.correlation == correlation).then_some(call.place)
    }
}

/// A range of NVTX or ROCTx, or a call that is to be drawn.
pub struct HostRange {
    pub name: Arc<str>,
    pub place: OnThread,
}

/// Whether a range is a step, or PyTorch's name for the operation inside it.
pub fn is_measured_range(name: &str) -> bool {
    annotated_op(name).is_some() || step_number(name).is_some()
}

/// The operation in a name such as `nccl:all_to_all, op_id = 7`.
pub fn annotated_op(range: &str) -> Option<Op> {
    let name = range.strip_prefix("nccl:")?.split([',', ' ']).next()?;
    Some(words::op(name)).filter(|&op| op != op::UNKNOWN)
}

pub fn step_number(range: &str) -> Option<u64> {
    STEP_WORDS.iter().find_map(|word| {
        let (_, rest) = range.split_at_checked(word.len()).filter(|(start, _)| start.eq_ignore_ascii_case(word))?;
        rest.trim_start_matches([' ', '_', '-', '#', ':', '=']).split(',').next()?.parse().ok()
    })
}

/// A call of NCCL or RCCL.
pub struct LibraryCall {
    pub place: OnThread,
    pub function: LibraryFunction,
}

#[derive(Clone, Copy)]
pub enum LibraryFunction {
    GroupStart,
    GroupEnd,
    Operation(CalledOperation),
}

impl LibraryFunction {
    /// By its name without `nccl`. None for a function that starts no communication.
    pub fn named(name: &str) -> Option<LibraryFunction> {
        let op = match name {
            "GroupStart" => return Some(LibraryFunction::GroupStart),
            "GroupEnd" => return Some(LibraryFunction::GroupEnd),
            "AllReduce" | "AllReduceWithBias" => op::ALL_REDUCE,
            "AllGather" => op::ALL_GATHER,
            "ReduceScatter" => op::REDUCE_SCATTER,
            "Broadcast" | "Bcast" => op::BROADCAST,
            "Reduce" => op::REDUCE,
            "AlltoAll" | "AlltoAllv" | "AllToAll" | "AllToAllv" => op::ALL_TO_ALL,
            "Gather" => op::GATHER,
            "Scatter" => op::SCATTER,
            "Send" => op::SEND,
            "Recv" => op::RECV,
            _ => return None,
        };
        Some(LibraryFunction::Operation(CalledOperation { op, ..CalledOperation::default() }))
    }
}

/// The arguments of a call, as far as they were recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CalledOperation {
    pub op: Op,
    /// The communicator's hash, which is equal on all of its ranks.
    pub comm: Option<u64>,
    /// The count times the type's size. That is one rank's share of a gather, a scatter or an all-to-all.
    pub message_bytes: Option<u64>,
    pub datatype: Option<&'static str>,
    /// Counted within the communicator.
    pub peer: Option<u32>,
    /// NCCL counts each kind of collective apart.
    pub seq: Option<u64>,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<&'static str>,
}

impl CalledOperation {
    /// Takes what only another record of the same call knows.
    pub fn complete_from(&mut self, other: CalledOperation) {
        self.comm = self.comm.or(other.comm);
        self.message_bytes = self.message_bytes.or(other.message_bytes);
        self.datatype = self.datatype.or(other.datatype);
        self.peer = self.peer.or(other.peer);
        self.seq = self.seq.or(other.seq);
        self.algorithm = self.algorithm.or(other.algorithm);
        self.protocol = self.protocol.or(other.protocol);
    }
}

/// The process's place in a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Membership {
    pub comm: u64,
    pub size: u32,
    pub position: Option<u32>,
    pub device: Option<DeviceNumber>,
}

/// The times of an event, if they are possible.
pub fn interval(start: i64, end: i64) -> Option<Interval<LocalTime>> {
    (0 < start && start <= end && end <= LocalTime::LATEST.0).then(|| Interval::new(LocalTime(start), LocalTime(end)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_word_for_a_step_and_a_number_make_a_step() {
        let names = ["ProfilerStep#7", "Step 7", "iteration7", "iter_7, op_id = 3", "step", "step 7 of 9", "stepper 7"];
        assert_eq!(names.map(step_number), [Some(7), Some(7), Some(7), Some(7), None, None, None]);
    }
}
