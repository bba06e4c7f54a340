//! What the interposers and the profiler plugin say about a library that has no probes. Like all events, these are
//! stored by position.

use crate::{Call, CommRank, Op, Ticks};
use serde::{Deserialize, Serialize};

/// A function of the library that is no operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Function {
    Init,
    Split,
    Shrink,
    Destroy,
    Abort,
    GroupEnd,
}

/// A call whose launch lies between the two stamps, or the two polled events, with this tag.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamped {
    pub call: Call,
    pub tag: u32,
    /// Other calls were launched with it.
    pub shared: bool,
}

/// A call that went into a graph. Several entries may each add something about one call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Captured {
    pub call: Call,
    /// The tag of the stamps around it, and whether it shares them.
    pub stamps: Option<(u32, bool)>,
    /// The plugin tells of each replay.
    pub tasks: bool,
    pub engine: Option<Engine>,
}

/// What carries out a task. Algorithms and protocols have the numbers of abi.h.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Engine {
    Kernel { algorithm: u8, protocol: u8 },
    SymmetricKernel,
    CopyEngine,
}

/// The library has launched a call, or one send or receive of it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub call: Call,
    /// Nothing else tells of the call, or of this replay of it.
    pub stands_for_call: bool,
    pub replay: Option<u32>,
    pub engine: Engine,
    /// Of a send or a receive.
    pub peer: Option<CommRank>,
    /// Equal for the tasks of one kernel.
    pub launch: u32,
    /// What its channels' events will name, or 0 if none will come.
    pub tag: u32,
    /// How many will, or 0 if that is unknown.
    pub channels: u8,
}

/// The library's proxy thread saw a task begin or end on a channel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChannelEdge {
    pub comm: u32,
    pub tag: u32,
    pub channel: u8,
    pub is_end: bool,
    /// When the kernel's first thread was there, if the library says.
    pub ticks: Option<Ticks>,
}

/// All that a task sends or receives on one network connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProxyOp {
    pub id: u32,
    /// The process that made the call, and that knows `comm`. With PXN it is another on this host.
    pub pid: u32,
    pub comm: u32,
    pub op: Op,
    pub seq: u32,
    pub channel: u8,
    pub peer: CommRank,
    pub is_send: bool,
    pub steps: u32,
    pub sizes: StepSizes,
}

/// What the `bytes` of a proxy operation's steps are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StepSizes {
    /// The step's own: a send's when it is posted, and a receive's when it is done.
    Own,
    /// The operation's so far.
    Total,
    /// The same, but a send is counted only after it was posted.
    LateTotal,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StockEvent {
    FunctionBegin(Function),
    FunctionEnd,
    /// Instead of a call's end: the library refused it, and the next call takes its number.
    CallFailed,
    Stamped(Stamped),
    /// The stamp or the polled event with this tag will get no end.
    StampDropped(u32),
    Task(Task),
    Channel(ChannelEdge),
    ProxyBegin(ProxyOp),
    /// An operation's steps end in the order in which they were posted.
    ProxyStep {
        id: u32,
        is_end: bool,
        bytes: u64,
    },
    ProxyEnd {
        id: u32,
    },
    /// A running total, which may not start at 0.
    ProxyTotal {
        id: u32,
        bytes: u64,
    },
    /// As `Stamped`, for polled events.
    Polled(Stamped),
}
