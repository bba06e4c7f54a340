//! What a rank did beside its operations: other tools' spans, PyTorch's operators, and the user's own spans.

use super::job::Interval;
use std::collections::BTreeSet;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Compute,
    Communication,
    Memory,
}

/// A span of a foreign trace.
pub struct Event {
    pub lane: Arc<str>,
    pub on_gpu: bool,
    /// For a kernel or a copy, in an input that has them all. In a job without GPUs an operator counts as a kernel.
    pub activity: Option<Activity>,
    pub name: Arc<str>,
    pub interval: Interval,
    /// A JSON object.
    pub arguments: Option<Box<str>>,
}

pub struct OwnSpan {
    pub name: &'static str,
    pub interval: Interval,
    pub step: Option<u64>,
    pub on_stream: bool,
    /// How far its duration may be off, if it was polled.
    pub error: i64,
}

/// An operator with its inputs. Those are in PyTorch's words, and empty in a trace without shapes.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Launcher {
    pub name: String,
    pub dims: Vec<Vec<u64>>,
    pub types: Vec<String>,
    /// The inputs that are whole numbers or truth values.
    pub values: Vec<Option<i64>>,
    pub pass: Pass,
    /// Of Transformer Engine's functions: the shape of the output's gradient, and an attention's mask and layout.
    pub gradient: Vec<u64>,
    pub annotation: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pass {
    #[default]
    Forward,
    Backward,
    /// The halves of a linear layer's backward pass, where they can be told apart.
    InputGradient,
    WeightGradient,
    /// One of those, alone.
    OneGradient,
}

#[derive(Default)]
pub struct Launches {
    /// For each call, those of its kernels together.
    pub nanos: Vec<i64>,
    pub kernels: BTreeSet<Arc<str>>,
}

impl Launches {
    pub fn absorb(&mut self, other: Launches) {
        self.nanos.extend(other.nanos);
        self.kernels.extend(other.kernels);
    }
}
