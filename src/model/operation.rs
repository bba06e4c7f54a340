//! Which operation a span belongs to, and the words for how that operation ran.

use super::op;
use cclscope_capture::{CommId, CommRank, Op};
use serde::{Deserialize, Serialize};

/// The two ends of a send, in whichever ranks the input counts them in: the communicator's or the job's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pair {
    pub sender: u32,
    pub receiver: u32,
}

impl Pair {
    /// Stands for an end that the input doesn't name. Such a send or receive is matched with nothing.
    pub const UNKNOWN_END: u32 = u32::MAX;

    /// As rank `own` has it, whose `op` is a send to `peer` or a receive from it.
    pub fn of(op: Op, own: u32, peer: u32) -> Pair {
        if op == op::SEND { Pair { sender: own, receiver: peer } } else { Pair { sender: peer, receiver: own } }
    }
}

/// What numbers an operation: a communicator counts its collectives, and each pair of its ranks counts its sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Counter {
    pub comm: CommId,
    pub pair: Option<Pair>,
}

/// A collective, a send or a receive, as one of its ranks has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operation {
    pub counter: Counter,
    /// The rank whose part in it this is.
    pub member: CommRank,
    pub op: Op,
    pub seq: u64,
    /// For a call that was captured in a graph: which execution of it this is, from 0.
    pub replay: Option<u32>,
}

/// Equal on all the ranks that take part in an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JoinKey {
    pub counter: Counter,
    pub seq: u64,
    pub replay: Option<u32>,
}

impl Operation {
    pub fn new(comm: CommId, member: CommRank, op: Op, peer: Option<CommRank>, seq: u64) -> Operation {
        let pair = peer.filter(|_| op.is_p2p()).map(|peer| Pair::of(op, member.0, peer.0));
        Operation { counter: Counter { comm, pair }, member, op, seq, replay: None }
    }

    pub fn key(&self) -> JoinKey {
        JoinKey { counter: self.counter, seq: self.seq, replay: self.replay }
    }
}

/// How an operation ran.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Method {
    /// The size of its communicator.
    pub ranks: u32,
    pub datatype: Option<&'static str>,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<&'static str>,
}
