//! The identity of a collective, a send or a receive, and the words for how it ran.

use cclscope_capture::stock::Engine;
use cclscope_capture::{CommId, CommRank, Op, abi};

/// The operations that are numbered together: a communicator's collectives, or what one rank sends to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Series {
    pub comm: CommId,
    /// The sender and the receiver.
    pub pair: Option<(CommRank, CommRank)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operation {
    pub series: Series,
    /// The rank whose part in it this is.
    pub member: CommRank,
    pub op: Op,
    pub seq: u64,
    /// For a call that was captured in a graph: which execution of it this is, from 0.
    pub replay: Option<u32>,
}

/// Equal on all the ranks that take part in an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub(super) series: Series,
    pub(super) seq: u64,
    pub(super) replay: Option<u32>,
}

impl Operation {
    /// As one `rank` of a communicator has it.
    pub fn new(comm: CommId, rank: CommRank, op: Op, peer: Option<CommRank>, seq: u64) -> Operation {
        let sends = op.is(abi::CCLSCOPE_OP_SEND);
        let pair = peer.filter(|_| op.is_p2p()).map(|peer| if sends { (rank, peer) } else { (peer, rank) });
        Operation { series: Series { comm, pair }, member: rank, op, seq, replay: None }
    }

    pub fn key(&self) -> Key {
        Key { series: self.series, seq: self.seq, replay: self.replay }
    }
}

/// What nccl-tests multiplies the algorithm's bandwidth by to get the bus bandwidth.
pub fn bus_factor(op: Op, ranks: u32) -> f64 {
    let others = f64::from(ranks.saturating_sub(1)) / f64::from(ranks.max(1));
    if op.is(abi::CCLSCOPE_OP_ALL_REDUCE) {
        2.0 * others
    } else if op.counts_per_rank() {
        others
    } else {
        1.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Method {
    pub ranks: u32,
    pub datatype: Option<&'static str>,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<&'static str>,
}

impl Method {
    /// Only the algorithm and the protocol.
    pub fn of(engine: Option<Engine>) -> Method {
        let unknown = Method::new(0, u8::MAX, None);
        match engine {
            Some(Engine::Kernel { algorithm, protocol }) => Method::new(0, u8::MAX, Some((algorithm, protocol))),
            Some(Engine::SymmetricKernel) => Method { algorithm: Some("Symmetric"), ..unknown },
            Some(Engine::CopyEngine) => Method { algorithm: Some("CopyEngine"), ..unknown },
            None => unknown,
        }
    }

    /// From the numbers of abi.h.
    pub fn new(ranks: u32, datatype: u8, algorithm_and_protocol: Option<(u8, u8)>) -> Method {
        const DATATYPES: [&str; 12] = [
            "int8",
            "uint8",
            "int32",
            "uint32",
            "int64",
            "uint64",
            "float16",
            "float32",
            "float64",
            "bfloat16",
            "float8e4m3",
            "float8e5m2",
        ];
        const ALGORITHMS: [&str; 7] = ["Tree", "Ring", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT"];
        const PROTOCOLS: [&str; 3] = ["LL", "LL128", "Simple"];
        let word = |words: &[&'static str], number: u8| words.get(usize::from(number)).copied();
        Method {
            ranks,
            datatype: word(&DATATYPES, datatype),
            algorithm: algorithm_and_protocol.and_then(|(algorithm, _)| match algorithm.into() {
                abi::CCLSCOPE_ALGORITHM_SYMMETRIC => Some("Symmetric"),
                abi::CCLSCOPE_ALGORITHM_MSCCL => Some("MSCCL"),
                _ => word(&ALGORITHMS, algorithm),
            }),
            protocol: algorithm_and_protocol.and_then(|(_, protocol)| word(&PROTOCOLS, protocol)),
        }
    }
}
