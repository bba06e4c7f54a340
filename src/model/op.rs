//! The one table that describes the kinds of operation.

use cclscope_capture::{Op, abi};

pub const BROADCAST: Op = Op(abi::CCLSCOPE_OP_BROADCAST as u8);
pub const REDUCE: Op = Op(abi::CCLSCOPE_OP_REDUCE as u8);
pub const ALL_GATHER: Op = Op(abi::CCLSCOPE_OP_ALL_GATHER as u8);
pub const REDUCE_SCATTER: Op = Op(abi::CCLSCOPE_OP_REDUCE_SCATTER as u8);
pub const ALL_REDUCE: Op = Op(abi::CCLSCOPE_OP_ALL_REDUCE as u8);
pub const SEND: Op = Op(abi::CCLSCOPE_OP_SEND as u8);
pub const RECV: Op = Op(abi::CCLSCOPE_OP_RECV as u8);
pub const ALL_TO_ALL: Op = Op(abi::CCLSCOPE_OP_ALL_TO_ALL as u8);
pub const SCATTER: Op = Op(abi::CCLSCOPE_OP_SCATTER as u8);
pub const GATHER: Op = Op(abi::CCLSCOPE_OP_GATHER as u8);
/// Expert parallelism's two exchanges: tokens go to their experts, and the results come back.
pub const DISPATCH: Op = Op::DISPATCH;
pub const COMBINE: Op = Op::COMBINE;
/// A kernel in which ranks only meet. PyTorch's barrier is an all-reduce, and counts as one.
pub const BARRIER: Op = Op::BARRIER;
/// An operation that the input doesn't name.
pub const UNKNOWN: Op = Op(u8::MAX);

/// How an operation ties its ranks together.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Coupling {
    /// A rank may be through with it long before another begins.
    Loose,
    /// A rank waits for all the others, unless it has nothing to exchange with them.
    WaitsForAll,
    /// No rank ends it before every rank has started it.
    Synchronises,
}

/// How much crosses a link, as a multiple of the operation's size. These are nccl-tests' factors.
#[derive(Clone, Copy)]
enum BusLoad {
    Whole,
    OthersShares,
    OthersSharesTwice,
}

struct Facts {
    op: Op,
    coupling: Coupling,
    bus_load: BusLoad,
    /// All ranks call it with the same size.
    has_one_size: bool,
    /// PyTorch's name for it in a trace, and NCCL's name for its kernel.
    torch_name: &'static str,
    kernel_name: &'static str,
}

#[rustfmt::skip]
const TABLE: [Facts; 14] = {
    use {BusLoad::*, Coupling::*};
    [
        Facts { op: ALL_REDUCE,     coupling: Synchronises, bus_load: OthersSharesTwice, has_one_size: true,  torch_name: "allreduce",            kernel_name: "AllReduce" },
        Facts { op: ALL_GATHER,     coupling: Synchronises, bus_load: OthersShares,      has_one_size: true,  torch_name: "_allgather_base",      kernel_name: "AllGather" },
        Facts { op: REDUCE_SCATTER, coupling: Synchronises, bus_load: OthersShares,      has_one_size: true,  torch_name: "_reduce_scatter_base", kernel_name: "ReduceScatter" },
        Facts { op: ALL_TO_ALL,     coupling: WaitsForAll,  bus_load: OthersShares,      has_one_size: false, torch_name: "all_to_all",           kernel_name: "SendRecv" },
        Facts { op: BROADCAST,      coupling: Loose,        bus_load: Whole,             has_one_size: true,  torch_name: "broadcast",            kernel_name: "Broadcast" },
        Facts { op: REDUCE,         coupling: Loose,        bus_load: Whole,             has_one_size: true,  torch_name: "reduce",               kernel_name: "Reduce" },
        Facts { op: SCATTER,        coupling: Loose,        bus_load: OthersShares,      has_one_size: false, torch_name: "scatter",              kernel_name: "SendRecv" },
        Facts { op: GATHER,         coupling: Loose,        bus_load: OthersShares,      has_one_size: false, torch_name: "gather",               kernel_name: "SendRecv" },
        Facts { op: SEND,           coupling: Loose,        bus_load: Whole,             has_one_size: true,  torch_name: "send",                 kernel_name: "SendRecv" },
        Facts { op: RECV,           coupling: Loose,        bus_load: Whole,             has_one_size: true,  torch_name: "recv",                 kernel_name: "SendRecv" },
        Facts { op: DISPATCH,       coupling: WaitsForAll,  bus_load: OthersShares,      has_one_size: false, torch_name: "dispatch",             kernel_name: "SendRecv" },
        Facts { op: COMBINE,        coupling: WaitsForAll,  bus_load: OthersShares,      has_one_size: false, torch_name: "combine",              kernel_name: "SendRecv" },
        Facts { op: BARRIER,        coupling: Synchronises, bus_load: Whole,             has_one_size: true,  torch_name: "device_barrier",       kernel_name: "SendRecv" },
        Facts { op: UNKNOWN,        coupling: Loose,        bus_load: OthersShares,      has_one_size: false, torch_name: "unknown",              kernel_name: "SendRecv" },
    ]
};

/// An operation that the table lacks counts as unknown.
#[inline]
fn facts(op: Op) -> &'static Facts {
    TABLE.iter().find(|facts| facts.op == op).unwrap_or(&TABLE[TABLE.len() - 1])
}

/// The operation that `Op::name` calls so.
pub fn named(name: &str) -> Op {
    TABLE.iter().map(|facts| facts.op).find(|op| op.name() == name).unwrap_or(UNKNOWN)
}

/// Whether no rank ends it before every rank has started it.
pub fn synchronises(op: Op) -> bool {
    facts(op).coupling == Coupling::Synchronises
}

/// Whether no rank can be through with it long before another begins.
pub fn waits_for_all(op: Op) -> bool {
    facts(op).coupling >= Coupling::WaitsForAll
}

/// Whether all ranks call it with the same size.
pub fn has_one_size(op: Op) -> bool {
    facts(op).has_one_size
}

pub fn torch_name(op: Op) -> &'static str {
    facts(op).torch_name
}

pub fn kernel_name(op: Op) -> &'static str {
    facts(op).kernel_name
}

/// What nccl-tests multiplies the algorithm's bandwidth by to get the bus bandwidth.
pub fn bus_factor(op: Op, ranks: u32) -> f64 {
    let others_shares = f64::from(ranks.saturating_sub(1)) / f64::from(ranks.max(1));
    match facts(op).bus_load {
        BusLoad::Whole => 1.0,
        BusLoad::OthersShares => others_shares,
        BusLoad::OthersSharesTwice => 2.0 * others_shares,
    }
}
