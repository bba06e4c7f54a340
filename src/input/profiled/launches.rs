//! Ties a process's kernels to the calls that launched them, and gives them to its ranks as tasks and operations.

use super::batches::{self, CallBatch};
use super::process::{
    CalledOperation, DeviceNumber, GpuWork, HostMoment, OnThread, ProfiledProcess, RuntimeCall, WorkType, annotated_op,
    index_around,
};
use crate::input::kernels::{self, CommunicationKernel};
use crate::model::{Activity, Interval, LocalTime, Op, Rank, StreamId};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Looks each kernel's name up once.
#[derive(Default)]
pub struct KernelTable(FxHashMap<Arc<str>, Option<CommunicationKernel>>);

impl KernelTable {
    pub fn communication(&mut self, work: &GpuWork) -> Option<CommunicationKernel> {
        if work.work_type != WorkType::Kernel {
            return None;
        }
        match self.0.get(&work.name) {
            Some(&known) => known,
            None => *self.0.entry(work.name.clone()).or_insert(kernels::communication(&work.name)),
        }
    }
}

/// What ran on one rank for a batch of calls, or for a kernel whose calls are unknown.
pub struct Execution {
    pub rank: Rank,
    pub calls: Vec<CalledOperation>,
    /// None for a process without GPU events.
    pub gpu: Option<Interval<LocalTime>>,
    pub stream: Option<StreamId>,
    pub blocks: Option<u32>,
    pub kernel: Option<CommunicationKernel>,
    /// The batch, or else the launch.
    pub host: Option<OnThread>,
    /// The operation in PyTorch's range around it.
    pub annotated: Option<Op>,
    pub is_replay: bool,
}

struct Annotation {
    place: OnThread,
    op: Op,
}

/// The calls of a process, in an order in which they can be looked up.
pub struct HostCalls {
    runtime: Vec<RuntimeCall>,
    batches: Vec<CallBatch>,
    annotations: Vec<Annotation>,
}

/// One run of a batch. A batch that was captured in a graph runs once for each launch of the graph.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BatchRun {
    batch: usize,
    graph_launch: Option<u64>,
}

/// What is known of one of a process's kernels or copies.
#[derive(Clone, Copy, Default)]
pub struct Attributed {
    pub launch: Option<OnThread>,
    pub activity: Option<Activity>,
}

pub struct Attribution {
    /// One for each of the process's `work`.
    pub work: Vec<Attributed>,
    pub executions: Vec<Execution>,
}

impl HostCalls {
    pub fn take_from(process: &mut ProfiledProcess) -> HostCalls {
        let mut runtime = std::mem::take(&mut process.runtime_calls);
        RuntimeCall::sort(&mut runtime);
        let mut annotations = Vec::new();
        for range in &process.ranges {
            annotations.extend(annotated_op(&range.name).map(|op| Annotation { place: range.place, op }));
        }
        annotations.sort_by_key(|annotation| annotation.place);
        HostCalls { runtime, batches: batches::find(&mut process.library_calls), annotations }
    }

    fn annotated(&self, moment: HostMoment) -> Option<Op> {
        index_around(&self.annotations, moment, |annotation| annotation.place).map(|index| self.annotations[index].op)
    }

    fn run_of(&self, work: &GpuWork, launch: Option<OnThread>) -> Option<BatchRun> {
        let batch = index_around(&self.batches, called_at(work, launch)?, |batch| batch.place)?;
        Some(BatchRun { batch, graph_launch: work.captured.and(work.correlation) })
    }

    /// For a process without GPU events.
    pub fn untimed(&self, rank: Rank) -> Vec<Execution> {
        let mut executions = Vec::new();
        for batch in &self.batches {
            executions.push(Execution {
                rank,
                calls: batch.operations.clone(),
                gpu: None,
                stream: None,
                blocks: None,
                kernel: None,
                host: Some(batch.place),
                annotated: self.annotated(batch.place.start()),
                is_replay: false,
            });
        }
        executions
    }

    pub fn attribute(&self, work: &[GpuWork], ranks: &BTreeMap<DeviceNumber, Rank>) -> Attribution {
        let mut found = Attribution { work: Vec::with_capacity(work.len()), executions: Vec::new() };
        let mut table = KernelTable::default();
        let mut runs: BTreeMap<BatchRun, Vec<usize>> = BTreeMap::new();
        for (index, item) in work.iter().enumerate() {
            let launch = RuntimeCall::find(&self.runtime, item.correlation);
            let kernel = table.communication(item);
            found.work.push(Attributed { launch, activity: activity(item, kernel) });
            let Some(&rank) = ranks.get(&item.device) else { continue };
            if kernel.is_none() && item.work_type != WorkType::DeviceCopy {
                continue;
            }
            if let Some(run) = self.run_of(item, launch).filter(|_| kernel.is_none_or(|kernel| kernel.is_operation)) {
                runs.entry(run).or_default().push(index);
            } else if kernel.is_some_and(|kernel| kernel.is_operation) {
                found.executions.push(self.execution(rank, item, launch, kernel));
            }
        }
        for (run, mut indices) in runs {
            // Beside a kernel, NCCL's copies only set the operation up.
            if indices.iter().any(|&index| work[index].work_type == WorkType::Kernel) {
                indices.retain(|&index| work[index].work_type == WorkType::Kernel);
            }
            indices.sort_by_key(|&index| (work[index].device, work[index].interval));
            let devices = BTreeSet::from_iter(indices.iter().map(|&index| work[index].device));
            let batch = &self.batches[run.batch];
            for of_device in indices.chunk_by(|&a, &b| work[a].device == work[b].device) {
                let first = &work[of_device[0]];
                let launch = found.work[of_device[0]].launch;
                found.executions.push(Execution {
                    calls: calls_of_one_device(&batch.operations, devices.len()),
                    gpu: of_device.iter().map(|&index| work[index].interval).reduce(Interval::hull),
                    host: if run.graph_launch.is_some() { launch } else { Some(batch.place) },
                    ..self.execution(ranks[&first.device], first, launch, table.communication(first))
                });
            }
            for index in indices {
                found.work[index].activity = Some(Activity::Operation);
            }
        }
        found
    }

    fn execution(
        &self,
        rank: Rank,
        work: &GpuWork,
        launch: Option<OnThread>,
        kernel: Option<CommunicationKernel>,
    ) -> Execution {
        Execution {
            rank,
            calls: Vec::new(),
            gpu: Some(work.interval),
            stream: work.stream,
            blocks: work.blocks,
            kernel,
            host: launch,
            annotated: called_at(work, launch).and_then(|moment| self.annotated(moment)),
            is_replay: work.captured.is_some(),
        }
    }
}

fn called_at(work: &GpuWork, launch: Option<OnThread>) -> Option<HostMoment> {
    work.captured.or(launch.map(OnThread::start))
}

fn activity(work: &GpuWork, kernel: Option<CommunicationKernel>) -> Option<Activity> {
    match work.work_type {
        WorkType::Kernel => Some(kernel.map_or(Activity::Compute, CommunicationKernel::activity)),
        WorkType::DeviceCopy | WorkType::Memory => Some(Activity::Memory),
        WorkType::Graph => None,
    }
}

/// A thread that drives several GPUs makes their calls in one group, GPU after GPU. No call says which GPU it is for, so
/// the calls are known only if each GPU has the same ones.
fn calls_of_one_device(calls: &[CalledOperation], devices: usize) -> Vec<CalledOperation> {
    let share = &calls[..calls.len().div_ceil(devices)];
    let are_alike = share.len() * devices == calls.len() && calls.chunks(share.len()).all(|other| other == share);
    if are_alike { share.to_vec() } else { Vec::new() }
}
