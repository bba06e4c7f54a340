//! Finds a GPU's operations among its kernels and copies, with the host's calls that describe them.

use super::calls::{CallIndex, CallKind, HostCall};
use super::event::{Class, TraceSpan};
use super::groups::{GroupIndex, TracedGroups};
use super::host::{HostSide, is_graph_launch, stream_of, thread_of};
use super::parameters::{NamedPeer, OperationSize, Parameters};
use crate::input::json::Raw;
use crate::input::kernels::{self, CommunicationKernel};
use crate::model::{Activity, Ending, Entry, Interval, Kind, LocalTime, Op, Rank, StreamId, op};
use rustc_hash::{FxHashMap, FxHashSet};

/// What the table of kernels would say about a collective that consists of copies.
const COPY_ENGINE: CommunicationKernel = CommunicationKernel {
    op: op::UNKNOWN,
    library: "symmetric memory",
    is_operation: true,
    is_nccl: false,
    algorithm: Some("Copy engine"),
    ranks: None,
};
/// Ranks tell each other that they are ready by copying flags of at most so many bytes.
const FLAG_BYTES: u64 = 8;

/// An operation in a file whose rank may not be known yet.
pub struct TracedOperation {
    /// It lacks its rank, its series and its peer.
    pub entry: Entry<LocalTime>,
    pub group: GroupIndex,
    pub peer: NamedPeer,
    /// One rank's share, where the whole size isn't known.
    pub share: Option<u64>,
}

/// Kernels and copies, told apart by their addresses.
pub type SpanSet<'a> = FxHashSet<*const TraceSpan<'a>>;

pub struct GpuOperations<'a> {
    pub operations: Vec<TracedOperation>,
    /// The copies that operations consist of.
    pub copies: SpanSet<'a>,
}

/// Asks the table of kernels once for each name.
#[derive(Default)]
pub struct KernelNames<'a>(FxHashMap<&'a str, Option<CommunicationKernel>>);

impl<'a> KernelNames<'a> {
    pub fn communication(&mut self, name: &'a str) -> Option<CommunicationKernel> {
        *self.0.entry(name).or_insert_with(|| kernels::communication(name))
    }

    /// For a kernel or a copy.
    pub fn activity(&mut self, span: &'a TraceSpan<'a>) -> Option<Activity> {
        match span.class {
            Class::Kernel if span.is_own_kernel() => None,
            Class::Kernel => {
                Some(self.communication(&span.name).map_or(Activity::Compute, CommunicationKernel::activity))
            }
            Class::Memory if span.name.contains("PtoP") => Some(Activity::Communication),
            Class::Memory => Some(Activity::Memory),
            _ => None,
        }
    }
}

/// The kernels or the copies of one call.
struct GpuWork<'a> {
    /// In order of their start. There is at least one.
    spans: Vec<&'a TraceSpan<'a>>,
    kernel: CommunicationKernel,
    /// Of the first of those.
    launch: Option<&'a TraceSpan<'a>>,
    /// The calls around that launch, innermost first.
    calls: Vec<&'a HostCall<'a>>,
}

/// `spans` are one GPU's, in order of their start.
pub fn find<'a>(
    spans: &[&'a TraceSpan<'a>],
    host: &'a HostSide<'a>,
    names: &mut KernelNames<'a>,
    groups: &mut TracedGroups,
) -> GpuOperations<'a> {
    let mut works = kernel_works(spans, host, names);
    let mut with_work = FxHashSet::from_iter(works.iter().flat_map(GpuWork::own_calls));
    let of_copies = copy_works(spans, host, &with_work);
    with_work.extend(of_copies.iter().flat_map(GpuWork::own_calls));
    works.extend(of_copies);

    let mut found = GpuOperations { operations: Vec::new(), copies: SpanSet::default() };
    for work in &works {
        let mut calls = work.described_calls(host, &with_work);
        if work.kernel == COPY_ENGINE {
            // The library also copies for a group of one rank, which is no communication.
            calls.retain(|call| call.group_size() != Some(1) && work.op(call) != op::UNKNOWN);
            if !calls.is_empty() {
                found.copies.extend(work.spans.iter().map(|&span| span as *const TraceSpan));
            }
        }
        for call in &calls {
            let mut operation = work.operation(call, groups);
            operation.entry.shared = calls.len() > 1;
            found.operations.push(operation);
        }
    }
    found
}

/// A library may split a large call into several kernels, which then are one operation.
fn kernel_works<'a>(
    spans: &[&'a TraceSpan<'a>],
    host: &'a HostSide<'a>,
    names: &mut KernelNames<'a>,
) -> Vec<GpuWork<'a>> {
    let mut works: Vec<GpuWork> = Vec::new();
    let mut by_call: FxHashMap<(CallIndex, Option<StreamId>), usize> = FxHashMap::default();
    for &span in spans.iter().filter(|span| span.class == Class::Kernel) {
        let Some(kernel) = names.communication(&span.name).filter(|kernel| kernel.is_operation) else { continue };
        let calls = host.calls_around_launch(span);
        if let Some(call) = calls.first().filter(|call| call.kind == CallKind::Library) {
            let index = *by_call.entry((call.index, stream_of(span))).or_insert(works.len());
            if let Some(work) = works.get_mut(index) {
                work.spans.push(span);
                continue;
            }
        }
        works.push(GpuWork { spans: vec![span], kernel, launch: host.launch_of(span), calls });
    }
    works
}

/// The copies of the calls that launched no kernel for their operation.
fn copy_works<'a>(
    spans: &[&'a TraceSpan<'a>],
    host: &'a HostSide<'a>,
    with_kernel: &FxHashSet<CallIndex>,
) -> Vec<GpuWork<'a>> {
    let mut works: Vec<GpuWork> = Vec::new();
    let mut by_call: FxHashMap<CallIndex, usize> = FxHashMap::default();
    for &span in spans.iter().filter(|span| span.is_copy_between_gpu_buffers()) {
        let calls = host.calls_around_launch(span);
        let Some(call) = copying_call(&calls).filter(|call| !with_kernel.contains(call)) else { continue };
        let index = *by_call.entry(call).or_insert(works.len());
        match works.get_mut(index) {
            Some(work) => work.spans.push(span),
            None => works.push(GpuWork { spans: vec![span], kernel: COPY_ENGINE, launch: host.launch_of(span), calls }),
        }
    }
    works
}

/// The call that a copy communicates for. NCCL makes its copies itself, and symmetric memory's operators use `aten::copy_`.
fn copying_call(calls: &[&HostCall]) -> Option<CallIndex> {
    let of_library = calls.first().filter(|call| call.is_annotation() || call.kind == CallKind::BatchEnd);
    of_library.or_else(|| calls.iter().find(|call| call.span.name.starts_with("symm_mem::"))).map(|call| call.index)
}

impl<'a> GpuWork<'a> {
    /// The calls whose operation this is. A barrier is only the prelude to its caller's operation.
    fn own_calls(&self) -> impl Iterator<Item = CallIndex> {
        self.calls.iter().filter(|_| self.kernel.op != op::BARRIER).map(|call| call.index)
    }

    /// One for each operation. The calls of a batch have returned before its kernel is launched, and have no work of their own.
    fn described_calls(&self, host: &'a HostSide<'a>, with_work: &FxHashSet<CallIndex>) -> Vec<Parameters<'a>> {
        let own = Parameters::new(Some(self.spans[0]), self.calls.clone());
        let ends_batch = self.calls.iter().any(|call| call.kind == CallKind::BatchEnd);
        // Before PyTorch 2.4 nothing marks the end of a batch of sends and receives.
        let may_be_unmarked_batch = self.kernel.is_nccl && self.kernel.op == op::UNKNOWN;
        let may_be_batch = own.op().is_none() && (ends_batch || may_be_unmarked_batch);
        let Some(launch) = self.launch.filter(|launch| may_be_batch && !is_graph_launch(launch)) else {
            return vec![own];
        };
        let mut batch = Vec::new();
        for call in host.records_since_previous_kernel(launch).filter(|call| !with_work.contains(&call.index)) {
            let parameters = Parameters::new(None, host.calls.with_outer(call));
            let is_batched = parameters.op().is_some_and(|op| ends_batch || op.is_p2p());
            if is_batched && parameters.group_size() != Some(1) {
                batch.push(parameters);
            }
        }
        batch.reverse();
        if batch.is_empty() { vec![own] } else { batch }
    }

    fn op(&self, call: &Parameters) -> Op {
        if self.kernel.op == op::BARRIER {
            return op::BARRIER;
        }
        // One kernel of symmetric memory's does both the all-reduce and the reduce-scatter.
        let of_symmetric_memory =
            call.symmetric_memory_operator().and_then(|operator| kernels::collective_in(&operator.name));
        let of_kernel = Some(self.kernel.op).filter(|&op| op != op::UNKNOWN);
        call.op().or(of_symmetric_memory).or(of_kernel).or_else(|| call.operators_op()).unwrap_or(op::UNKNOWN)
    }

    fn size(&self, op: Op, call: &Parameters) -> OperationSize {
        let size = call.size(op);
        let has_shares = matches!(op, op::ALL_GATHER | op::REDUCE_SCATTER | op::ALL_TO_ALL);
        if has_shares && size.whole.is_none() && size.share.is_none() && self.kernel == COPY_ENGINE {
            return OperationSize { share: self.copied_share(call.group_size()), ..size };
        }
        size
    }

    /// The size of the copies, if there is one of that size for each peer, and perhaps one for the rank itself.
    fn copied_share(&self, group_size: Option<u32>) -> Option<u64> {
        let sizes = self.spans.iter().filter_map(|copy| copy.arguments.member("bytes")?.whole());
        let sizes = Vec::from_iter(sizes.filter(|&bytes| bytes > FLAG_BYTES));
        let is_one_for_each = group_size.is_none_or(|size| [sizes.len(), sizes.len() + 1].contains(&(size as usize)));
        sizes.first().copied().filter(|first| is_one_for_each && sizes.iter().all(|size| size == first))
    }

    fn blocks(&self) -> Option<u32> {
        let grid = self.spans[0].arguments.member("grid").filter(|_| self.kernel.is_nccl)?;
        grid.items().next().and_then(Raw::whole)?.try_into().ok()
    }

    fn operation(&self, call: &Parameters, groups: &mut TracedGroups) -> TracedOperation {
        let op = self.op(call);
        let size = self.size(op, call);
        let kind = Kind {
            op,
            bytes: size.whole,
            datatype: size.datatype.map(|datatype| datatype.name),
            algorithm: self.kernel.algorithm,
            links: self.blocks(),
            ..Kind::default()
        };
        let is_shortened = self.spans.iter().any(|span| span.is_shortened);
        let entry = Entry {
            call: call.annotated_call().or(self.launch.map(|launch| launch.interval)),
            gpu: self.spans.iter().map(|span| span.interval).reduce(Interval::hull),
            ending: if is_shortened { Ending::UpperBound } else { Ending::Known },
            stream: stream_of(self.spans[0]),
            thread: self.launch.and_then(thread_of),
            ..Entry::new(Rank::default(), call.seq(op), kind)
        };
        let is_of_process_group = self.kernel.is_nccl || call.is_annotated();
        let group = if is_of_process_group { groups.of_call(call) } else { groups.of_library(self.kernel) };
        TracedOperation { entry, group, peer: call.peer(op), share: size.share }
    }
}
