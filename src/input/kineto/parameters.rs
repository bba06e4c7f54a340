//! What a trace says about one operation, in its kernel's arguments and in the calls around its launch.

use super::calls::{CallKind, HostCall, exchanges_tokens};
use super::event::TraceSpan;
use crate::input::json::Raw;
use crate::input::{kernels, words};
use crate::model::datatype::{self, Datatype};
use crate::model::{Interval, LocalTime, Op, op};
use std::borrow::Cow;

/// Before `record_param_comms` had named arguments, its inputs had this rank at this place, and the group's size last.
const RANK_INPUT: usize = 3;
/// With fewer inputs, the last is not the group's size.
const LEAST_INPUTS_WITH_SIZE: usize = 8;
/// An operator with one of these in its name also computes, and its first input is not what it sends.
const FUSED_WITH_COMPUTE: [&str; 4] = ["matmul", "gemm", "moe", "vdev"];

pub struct Parameters<'a> {
    /// Innermost first.
    calls: Vec<&'a HostCall<'a>>,
    /// The kernel's arguments, and then those of the annotations.
    arguments: Vec<(&'a str, Raw<'a>)>,
}

/// An input of an operator, in a trace with shapes.
#[derive(Clone, Copy)]
pub struct Tensor {
    pub bytes: u64,
    pub datatype: &'static Datatype,
}

/// An operation's size, as nccl-tests counts it.
#[derive(Clone, Copy, Default)]
pub struct OperationSize {
    pub whole: Option<u64>,
    /// One rank's share, if only that is known.
    pub share: Option<u64>,
    pub datatype: Option<&'static Datatype>,
}

/// The other end of a send or a receive.
#[derive(Clone, Copy, Default)]
pub struct NamedPeer {
    /// `Dst Rank` or `Src Rank`. PyTorch writes a rank of the job there, and other writers a place in the group.
    pub listed: Option<u32>,
    /// Its place in the process group.
    pub place: Option<u32>,
}

impl<'a> Parameters<'a> {
    pub fn new(kernel: Option<&'a TraceSpan<'a>>, calls: Vec<&'a HostCall<'a>>) -> Parameters<'a> {
        let annotations = calls.iter().filter(|call| call.is_annotation()).map(|call| call.span);
        let arguments = kernel.into_iter().chain(annotations).flat_map(|span| span.arguments.members()).collect();
        Parameters { calls, arguments }
    }

    pub fn argument(&self, key: &str) -> Option<Raw<'a>> {
        self.arguments.iter().find(|argument| argument.0 == key).map(|&(_, value)| value)
    }

    pub fn text(&self, key: &str) -> Option<Cow<'a, str>> {
        self.argument(key)?.text().filter(|text| !text.is_empty())
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.argument(key)?.whole()
    }

    fn calls_of(&self, kind: CallKind) -> impl Iterator<Item = &'a TraceSpan<'a>> {
        self.calls.iter().filter(move |call| call.kind == kind).map(|call| call.span)
    }

    fn c10d_operator(&self) -> Option<&'a TraceSpan<'a>> {
        self.calls_of(CallKind::Operator).find(|operator| operator.name.starts_with("c10d::"))
    }

    pub fn symmetric_memory_operator(&self) -> Option<&'a TraceSpan<'a>> {
        self.calls_of(CallKind::Operator).find(|operator| operator.name.starts_with("symm_mem::"))
    }

    /// Whether it is a call of a process group.
    pub fn is_annotated(&self) -> bool {
        self.calls.iter().any(|call| call.is_annotation()) || self.argument("Collective name").is_some()
    }

    /// The call of the process group.
    pub fn annotated_call(&self) -> Option<Interval<LocalTime>> {
        self.calls.iter().rfind(|call| call.is_annotation()).map(|call| call.span.interval)
    }

    /// The operation that the process group was asked for.
    pub fn op(&self) -> Option<Op> {
        let collective = self.text("Collective name");
        let spans = self.calls_of(CallKind::Library).chain(self.c10d_operator());
        let mut ops = collective.as_deref().into_iter().chain(spans.map(|span| &*span.name)).map(words::op);
        ops.find(|&op| op != op::UNKNOWN)
    }

    /// The operation in the name of the nearest operator that has one.
    pub fn operators_op(&self) -> Option<Op> {
        self.calls_of(CallKind::Operator).find_map(|operator| kernels::collective_in(&operator.name))
    }

    fn recorded_inputs(&self) -> Vec<Raw<'a>> {
        let inputs = self.calls_of(CallKind::Parameters).find_map(|span| span.arguments.member("Concrete Inputs"));
        inputs.unwrap_or_default().items().collect()
    }

    pub fn group_size(&self) -> Option<u32> {
        let size = self.number("Group size").or_else(|| {
            let inputs = self.recorded_inputs();
            inputs.last().filter(|_| inputs.len() >= LEAST_INPUTS_WITH_SIZE)?.whole()
        });
        size.or_else(|| self.ratio_of_shapes())?.try_into().ok().filter(|&size| size > 0)
    }

    /// The operators of an all-gather and a reduce-scatter have both the whole and one rank's share.
    fn ratio_of_shapes(&self) -> Option<u64> {
        let operator = self.c10d_operator()?;
        if !matches!(words::op(&operator.name), op::ALL_GATHER | op::REDUCE_SCATTER) {
            return None;
        }
        let mut shapes = input_shapes(operator).items();
        let output = elements(shapes.next()?)?;
        let input = elements(shapes.next()?)?;
        let whole = output.max(input);
        let share = output.min(input);
        (whole.checked_rem(share)? == 0).then(|| whole / share)
    }

    /// `Seq` counts a group's collectives. Its sends and receives have one count, and not one for each pair.
    pub fn seq(&self, op: Op) -> Option<u64> {
        self.number("Seq").filter(|_| !op.is_p2p() && self.text("Process Group Name").is_some())
    }

    pub fn peer(&self, op: Op) -> NamedPeer {
        let key = match op {
            op::SEND => "Dst Rank",
            op::RECV => "Src Rank",
            _ => return NamedPeer::default(),
        };
        // For a send or a receive, PyTorch records the peer where it otherwise records its own rank.
        let recorded = self.calls_of(CallKind::Parameters).find_map(|span| span.arguments.member("Rank"));
        let place = recorded.or_else(|| self.recorded_inputs().get(RANK_INPUT).copied()).and_then(Raw::whole);
        NamedPeer {
            listed: self.number(key).and_then(|rank| rank.try_into().ok()),
            place: place.and_then(|place| place.try_into().ok()).or_else(|| self.peer_in_annotation()),
        }
    }

    /// From `nccl:send 0->1` or `nccl:recv 1<-0`.
    fn peer_in_annotation(&self) -> Option<u32> {
        let name = &self.calls_of(CallKind::Library).next()?.name;
        name.split_once("->").or(name.split_once("<-"))?.1.parse().ok()
    }

    pub fn size(&self, op: Op) -> OperationSize {
        let counted = self.counted_size(op);
        if counted.whole.is_some() || counted.share.is_some() {
            return counted;
        }
        self.size_from_annotation(op).or_else(|| self.size_from_operator(op)).unwrap_or(counted)
    }

    /// From the numbers of elements that PyTorch records.
    fn counted_size(&self, op: Op) -> OperationSize {
        let named = self.text("dtype").and_then(|name| datatype::named(&name));
        let datatype = named.or_else(|| Some(self.annotated_input()?.datatype));
        let bytes = |key| self.number(key)?.checked_mul(datatype?.bytes);
        let read = bytes("In msg nelems");
        let written = bytes("Out msg nelems");
        match op {
            op::ALL_GATHER if written > read => OperationSize { whole: written, share: None, datatype },
            op::ALL_GATHER | op::GATHER => OperationSize { whole: None, share: read, datatype },
            op::SCATTER => OperationSize { whole: None, share: written, datatype },
            op::RECV => OperationSize { whole: read.max(written), share: None, datatype },
            _ => OperationSize { whole: read, share: None, datatype },
        }
    }

    /// All the inputs of the `nccl:` annotation together.
    fn annotated_input(&self) -> Option<Tensor> {
        let inputs = tensors(self.calls_of(CallKind::Library).next()?);
        let bytes = inputs.iter().try_fold(0, |sum: u64, tensor| sum.checked_add(tensor.bytes))?;
        Some(Tensor { bytes, datatype: inputs.first()?.datatype })
    }

    fn size_from_annotation(&self, op: Op) -> Option<OperationSize> {
        // A scatter's input is the whole on the root, and a placeholder elsewhere.
        self.annotated_input().filter(|_| op != op::SCATTER).map(|input| OperationSize::of_input(op, input))
    }

    fn size_from_operator(&self, op: Op) -> Option<OperationSize> {
        let operators = self.calls_of(CallKind::Operator).filter(|operator| has_size_of(op, &operator.name));
        let inputs = operators.map(tensors).find(|inputs| !inputs.is_empty())?;
        // An operator that is given its output has both the whole and one rank's share, in either order.
        if let (op::ALL_GATHER | op::REDUCE_SCATTER, [first, second, ..]) = (op, &inputs[..])
            && first.datatype.name == second.datatype.name
            && first.bytes != second.bytes
        {
            let whole = Some(first.bytes.max(second.bytes));
            return Some(OperationSize { whole, share: None, datatype: Some(first.datatype) });
        }
        Some(OperationSize::of_input(op, inputs[0]))
    }
}

impl OperationSize {
    fn of_input(op: Op, Tensor { bytes, datatype }: Tensor) -> OperationSize {
        let is_share = matches!(op, op::ALL_GATHER | op::GATHER);
        OperationSize {
            whole: (!is_share).then_some(bytes),
            share: is_share.then_some(bytes),
            datatype: Some(datatype),
        }
    }
}

/// Whether an operator's first tensor is the data of an operation that it launches.
fn has_size_of(op: Op, operator: &str) -> bool {
    match op {
        op::DISPATCH | op::COMBINE => exchanges_tokens(operator),
        _ => {
            let only_communicates = !FUSED_WITH_COMPUTE.iter().any(|word| operator.contains(word));
            only_communicates && kernels::collective_in(operator) == Some(op)
        }
    }
}

fn input_shapes<'a>(operator: &TraceSpan<'a>) -> Raw<'a> {
    operator.arguments.member("Input Dims").or_else(|| operator.arguments.member("Input dims")).unwrap_or_default()
}

/// Of a tensor, or of all tensors in a list. None for any other input, whose shape is empty.
fn elements(shape: Raw) -> Option<u64> {
    if shape.items().next()?.0.starts_with('[') {
        shape.items().try_fold(0, |sum: u64, tensor| sum.checked_add(elements(tensor)?))
    } else {
        shape.items().try_fold(1, |product: u64, length| product.checked_mul(length.whole()?))
    }
}

/// An operator's inputs that are tensors. A scalar has a type too, but that is `Scalar`.
fn tensors(operator: &TraceSpan) -> Vec<Tensor> {
    let types = operator.arguments.member("Input type").unwrap_or_default();
    input_shapes(operator).items().zip(types.items()).filter_map(|(shape, name)| tensor(shape, name)).collect()
}

fn tensor(shape: Raw, type_name: Raw) -> Option<Tensor> {
    let datatype = datatype::named(type_name.unquoted())?;
    let has_dimensions = shape.items().next().is_some();
    let elements = if has_dimensions { elements(shape)? } else { 1 };
    Some(Tensor { bytes: elements.checked_mul(datatype.bytes)?, datatype })
}
