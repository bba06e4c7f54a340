//! One rank's part in one operation.

use super::activity::{StreamId, ThreadId};
use super::comm::CommIndex;
use super::evidence::PollErrors;
use super::op;
use super::operation::Pair;
use super::rank::{Peer, Rank};
use super::time::{Interval, Nanos, Time};
use cclscope_capture::Op;
use serde::{Deserialize, Serialize};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// The operations of a job that are numbered together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Series {
    pub comm: CommIndex,
    pub pair: Option<Pair>,
    /// For an input that counts each kind of operation apart.
    pub op: Option<Op>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum State {
    #[default]
    Done,
    /// It was called, and the input doesn't say what came of it.
    Called,
    /// It had not ended when the input did, or when an abort or a timeout cut it off.
    Pending,
}

/// How far an operation's end on the GPU can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Ending {
    #[default]
    Known,
    /// It had ended by then. That gives no duration, but still bounds the clocks.
    UpperBound,
    Unsure,
}

/// One rank's part in one operation. A job may have ten million entries, so what many have in common is in a shared
/// [`Kind`], whose fields read as the entry's own.
#[derive(Clone, Debug)]
pub struct Entry<T = Time> {
    pub rank: Rank,
    /// The input's number for it. Without one it is matched by order, time and size.
    pub seq: Option<u64>,
    pub state: State,
    /// The call on the host.
    pub call: Option<Interval<T>>,
    /// Polled times are those at which a poll saw the start and the end, so that durations are right on average.
    pub gpu: Option<Interval<T>>,
    /// By how much each of those two times may be late.
    pub errors: PollErrors,
    pub ending: Ending,
    /// Its GPU times are those of a launch that had other operations too.
    pub shared: bool,
    /// The stream that it ran on.
    pub stream: Option<StreamId>,
    /// The thread that launched it.
    pub thread: Option<ThreadId>,
    pub kind: Arc<Kind>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Kind {
    pub series: Series,
    pub op: Op,
    pub bytes: Option<u64>,
    pub datatype: Option<&'static str>,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<&'static str>,
    /// The other end of a send or a receive.
    pub peer: Option<Rank>,
    /// The root of a broadcast, a reduce, a gather or a scatter.
    pub root: Option<Peer>,
    /// For an all-to-all whose `bytes` are those that this rank sends: how many it expects.
    pub received_bytes: Option<u64>,
    /// For a dispatch or a combine whose tokens were counted: the size of those that the work before it was done on.
    pub work_bytes: Option<u64>,
    /// Only the GPU knew how many tokens the rank was sent, so `bytes` gives neither its load nor a bandwidth.
    pub hides_routing: bool,
    /// How many links or channels it used.
    pub links: Option<u32>,
    /// The user's spans that it was called in.
    pub within: Option<&'static str>,
    /// The file and the line of the job's code that made the call.
    pub called_from: Option<&'static str>,
    /// For an input that has no start to compare with other ranks'.
    pub duration: Option<Nanos>,
    /// The time since the rank's previous kernel ended, if the input says.
    pub gap: Option<Nanos>,
    pub stuck_in: Option<Box<StuckIn>>,
    /// It is pending and its kernel has started, in an input that has no time for that.
    pub has_started: bool,
    /// The input lacks earlier operations that its number depends on, so it may be matched with a neighbour.
    pub number_is_guessed: bool,
}

/// Every entry's kind is hashed, so this leaves out the fields that have few values or follow from the series.
impl Hash for Kind {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.series, self.op, self.bytes, self.links, self.duration, self.gap).hash(hasher);
        (self.within, self.work_bytes, &self.stuck_in).hash(hasher);
    }
}

/// Where the kernel of an unfinished operation stands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StuckIn {
    pub primitive: String,
    /// The ranks that it waits for.
    pub peers: Vec<Rank>,
}

impl<T> std::ops::Deref for Entry<T> {
    type Target = Kind;

    fn deref(&self) -> &Kind {
        &self.kind
    }
}

impl<T> Entry<T> {
    /// One that is done, and has no times yet.
    pub fn new(rank: Rank, seq: Option<u64>, kind: impl Into<Arc<Kind>>) -> Entry<T> {
        Entry {
            rank,
            seq,
            state: State::Done,
            call: None,
            gpu: None,
            errors: PollErrors::default(),
            ending: Ending::Known,
            shared: false,
            stream: None,
            thread: None,
            kind: kind.into(),
        }
    }

    pub fn sends(&self) -> bool {
        self.op == op::SEND
    }
}

impl<T: Copy + Ord + std::ops::Sub<T, Output = Nanos>> Entry<T> {
    /// How long it took on the GPU, if it ended and its end is known.
    pub fn nanos(&self) -> Option<Nanos> {
        let nanos = self.gpu.map(Interval::nanos).or(self.duration);
        nanos.filter(|_| self.state == State::Done && self.ending == Ending::Known)
    }

    /// The most that `nanos` may really be.
    pub fn longest(&self) -> Option<Nanos> {
        self.nanos().map(|nanos| nanos.saturating_add(self.errors.start()))
    }

    /// On the GPU.
    pub fn start(&self) -> Option<T> {
        self.gpu.map(|gpu| gpu.start)
    }
}

impl Entry {
    pub fn earliest_start(&self) -> Option<Time> {
        self.start().map(|start| start - self.errors.start())
    }
}
