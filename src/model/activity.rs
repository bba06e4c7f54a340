//! What a rank did beside its operations: kernels, steps, waits between streams, operators and the user's spans.

use super::time::{Interval, Nanos, Time};
use nonmax::NonMaxU32;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Tells a rank's streams apart. It is the tool's own number where the input has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(NonMaxU32);

/// Tells a rank's threads apart, likewise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadId(NonMaxU32);

/// Every entry has an optional stream and thread, and leaving the highest number free halves their size.
fn below_highest(number: u32) -> NonMaxU32 {
    NonMaxU32::new(number).unwrap_or(NonMaxU32::MAX)
}

impl StreamId {
    pub fn new(number: u32) -> StreamId {
        StreamId(below_highest(number))
    }

    pub fn number(self) -> u32 {
        self.0.get()
    }
}

impl ThreadId {
    pub fn new(number: u32) -> ThreadId {
        ThreadId(below_highest(number))
    }

    pub fn number(self) -> u32 {
        self.0.get()
    }
}

/// An edge between two streams of a rank: what the host puts on one from now on runs after what it had put on the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StreamWait<T = Time> {
    pub waiting: StreamId,
    pub awaited: StreamId,
    /// When the host recorded the event on the awaited stream.
    pub recorded: T,
    /// When the host made the waiting stream wait for that event.
    pub requested: T,
}

/// What a kernel or a copy does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Compute,
    /// A kernel or a copy that communicates, which the input also gives as an operation.
    Operation,
    /// Any other kernel that communicates.
    Communication,
    Memory,
}

/// A kernel or a copy, from an input that has them all. In a job without GPUs, an operator counts as a kernel.
#[derive(Clone, Debug)]
pub struct Task<T = Time> {
    pub name: Arc<str>,
    pub activity: Activity,
    pub interval: Interval<T>,
    /// The tool's own number of its stream, or of its thread in a job without GPUs.
    pub lane_id: Option<u64>,
    /// When the host made the call that launched it, if the input says. All kernels of a graph have one launch.
    pub launched_at: Option<T>,
}

/// A training step on one rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step<T = Time> {
    pub number: u64,
    /// On the GPU, where the step was marked on a stream too. Otherwise it is the same as `on_host`.
    pub interval: Interval<T>,
    /// When the host made the step's calls. A host may run several steps ahead of its GPU.
    pub on_host: Interval<T>,
}

/// One of the user's spans, on the host or on a stream.
#[derive(Clone, Debug)]
pub struct UserSpan<T = Time> {
    pub name: &'static str,
    pub interval: Interval<T>,
    pub step: Option<u64>,
    pub on_stream: bool,
    /// How far its duration may be off, if it was polled.
    pub error: Nanos,
}

/// An operator with its inputs. Those are in PyTorch's words, and empty in a trace without shapes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Launcher {
    pub name: String,
    pub dims: Vec<Vec<u64>>,
    pub types: Vec<String>,
    /// The inputs that are whole numbers or truth values.
    pub values: Vec<Option<i64>>,
    pub pass: Pass,
    /// For Transformer Engine's functions: the shape of the output's gradient, and an attention's mask and layout.
    pub gradient: Vec<u64>,
    pub annotation: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pass {
    #[default]
    Forward,
    Backward,
    /// The halves of a linear layer's backward pass, where they can be told apart.
    InputGradient,
    WeightGradient,
    /// One of those halves, alone.
    OneGradient,
}

/// The calls of one operator.
#[derive(Clone, Debug, Default)]
pub struct Launches {
    /// For each call, the time of its kernels together.
    pub nanos: Vec<Nanos>,
    pub kernels: BTreeSet<Arc<str>>,
}

impl Launches {
    pub fn absorb(&mut self, other: Launches) {
        self.nanos.extend(other.nanos);
        self.kernels.extend(other.kernels);
    }
}

/// The kernels' time by the operators that launched them.
#[derive(Clone, Debug, Default)]
pub struct Operators {
    /// By the innermost operator around each launch.
    pub innermost: BTreeMap<Launcher, Launches>,
    /// By the outermost operator whose work is known.
    pub with_known_work: BTreeMap<Launcher, Launches>,
}

impl Operators {
    pub fn absorb(&mut self, other: Operators) {
        for (launcher, launches) in other.innermost {
            self.innermost.entry(launcher).or_default().absorb(launches);
        }
        for (launcher, launches) in other.with_known_work {
            self.with_known_work.entry(launcher).or_default().absorb(launches);
        }
    }
}
