//! The spans on the host that describe communication: PyTorch's annotations, and operators that name a collective.

use super::event::{Class, TraceSpan};
use crate::input::{kernels, words};
use crate::model::LocalTime;
use rustc_hash::FxHashMap;

/// The annotation around the end of a batch. Before PyTorch 2.9 it is never closed, and lasts until the trace ends.
const BATCH_END: &str = "nccl:coalesced";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallKind {
    /// `record_param_comms`, in which PyTorch describes a collective.
    Parameters,
    /// `nccl:all_reduce` and so on, around the call of the library.
    Library,
    BatchEnd,
    /// Such as `c10d::allreduce_` or `symm_mem::one_shot_all_reduce`.
    Operator,
    /// `aten::copy_`, which tells PyTorch's own copies from a library's.
    Copy,
}

/// A call's place among the [`HostCalls`].
pub type CallIndex = usize;

pub struct HostCall<'a> {
    pub index: CallIndex,
    pub span: &'a TraceSpan<'a>,
    pub kind: CallKind,
    /// The span's end, or an earlier one: an annotation may stay open after its call has returned.
    end: LocalTime,
    outer: Option<CallIndex>,
}

impl HostCall<'_> {
    /// Whether it is a call of a process group.
    pub fn is_annotation(&self) -> bool {
        matches!(self.kind, CallKind::Parameters | CallKind::Library)
    }
}

#[derive(Default)]
struct ThreadCalls {
    /// In order of their start.
    calls: Vec<CallIndex>,
    latest_of_library: Option<CallIndex>,
}

#[derive(Default)]
pub struct HostCalls<'a> {
    all: Vec<HostCall<'a>>,
    by_thread: FxHashMap<&'a str, ThreadCalls>,
    by_external_id: FxHashMap<u64, CallIndex>,
    communicates: FxHashMap<&'a str, bool>,
}

impl<'a> HostCalls<'a> {
    /// Takes any span on the host. Spans must come in order of their start, the longest first.
    pub fn add(&mut self, span: &'a TraceSpan<'a>) {
        let Some(kind) = self.kind_of(span) else { return };
        let index = self.all.len();
        let start = span.interval.start;
        let is_of_library = matches!(kind, CallKind::Library | CallKind::BatchEnd);
        let thread = self.by_thread.entry(span.thread).or_default();
        if is_of_library && let Some(earlier) = thread.latest_of_library.replace(index) {
            self.all[earlier].end = self.all[earlier].end.min(start - 1);
        }
        let latest = thread.calls.last().copied();
        thread.calls.push(index);
        let outer = self.outwards_from(latest).find(|outer| outer.end > start || outer.end == span.interval.end);
        let mut end = span.interval.end;
        if is_of_library && let Some(outer) = outer {
            end = end.min(outer.end);
        }
        let outer = outer.map(|outer| outer.index);
        self.all.push(HostCall { index, span, kind, end, outer });
        if kind != CallKind::Copy
            && let Some(id) = span.external_id()
        {
            self.by_external_id.insert(id, index);
        }
    }

    fn kind_of(&mut self, span: &'a TraceSpan<'a>) -> Option<CallKind> {
        match &*span.name {
            "record_param_comms" => Some(CallKind::Parameters),
            "aten::copy_" => Some(CallKind::Copy),
            BATCH_END => Some(CallKind::BatchEnd),
            name if name.starts_with("nccl:") && !name.starts_with("nccl::") => Some(CallKind::Library),
            name if span.class != Class::Operator || name.starts_with("aten::") => None,
            name => self.communicates.entry(name).or_insert_with(|| communicates(name)).then_some(CallKind::Operator),
        }
    }

    fn outwards_from(&self, index: Option<CallIndex>) -> impl Iterator<Item = &HostCall<'a>> {
        std::iter::successors(index, |&index| self.all[index].outer).map(|index| &self.all[index])
    }

    /// A thread's calls that began by then, the latest first.
    pub fn begun_by(&self, thread: &str, time: LocalTime) -> impl Iterator<Item = &HostCall<'a>> + use<'_, 'a> {
        let calls = self.by_thread.get(thread).map_or(&[][..], |thread| &thread.calls);
        let begun = calls.partition_point(|&index| self.all[index].span.interval.start <= time);
        calls[..begun].iter().rev().map(|&index| &self.all[index])
    }

    /// Innermost first.
    pub fn around(&self, span: &TraceSpan) -> Vec<&HostCall<'a>> {
        let time = span.interval.start;
        let latest = self.begun_by(span.thread, time).next().map(|call| call.index);
        self.outwards_from(latest).filter(|call| time <= call.end).collect()
    }

    /// A call, and then those around it.
    pub fn with_outer(&self, call: &HostCall) -> Vec<&HostCall<'a>> {
        self.outwards_from(Some(call.index)).collect()
    }

    /// For a trace that lacks a kernel's launch.
    pub fn linked_with(&self, kernel: &TraceSpan) -> Option<&HostCall<'a>> {
        Some(&self.all[*self.by_external_id.get(&kernel.external_id()?)?])
    }
}

fn communicates(operator: &str) -> bool {
    operator.starts_with("c10d::") || kernels::collective_in(operator).is_some() || exchanges_tokens(operator)
}

/// Whether an operator is named after a dispatch or a combine, as are the functions in which frameworks call DeepEP.
pub fn exchanges_tokens(operator: &str) -> bool {
    let letters = words::letters(operator);
    letters.contains("dispatch") || letters.contains("combine")
}
