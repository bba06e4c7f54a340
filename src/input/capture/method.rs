//! The words for the numbers that abi.h gives to data types, algorithms and protocols.

use crate::model::{Method, datatype};
use cclscope_capture::stock::Engine;
use cclscope_capture::{Work, abi};

/// In the order of NCCL's numbers.
pub const ALGORITHMS: [&str; 7] = ["Tree", "Ring", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT"];
pub const PROTOCOLS: [&str; 3] = ["LL", "LL128", "Simple"];

/// How a call ran on a communicator of so many ranks.
pub fn describe(ranks: u32, datatype: u8, engine: Option<Engine>) -> Method {
    Method {
        ranks,
        datatype: datatype::of_nccl(datatype).map(|datatype| datatype.name),
        algorithm: engine.and_then(algorithm_name),
        protocol: engine.and_then(protocol_name),
    }
}

fn algorithm_name(engine: Engine) -> Option<&'static str> {
    match engine {
        Engine::Kernel { algorithm, .. } => match algorithm.into() {
            abi::CCLSCOPE_ALGORITHM_SYMMETRIC => Some("Symmetric"),
            abi::CCLSCOPE_ALGORITHM_MSCCL => Some("MSCCL"),
            _ => ALGORITHMS.get(usize::from(algorithm)).copied(),
        },
        Engine::SymmetricKernel => Some("Symmetric"),
        Engine::CopyEngine => Some("CopyEngine"),
    }
}

fn protocol_name(engine: Engine) -> Option<&'static str> {
    let Engine::Kernel { protocol, .. } = engine else { return None };
    PROTOCOLS.get(usize::from(protocol)).copied()
}

/// `send` or `recv`, if the engine carries out one half of a transfer between two ranks.
pub fn half_name(engine: Engine) -> Option<&'static str> {
    let Engine::Kernel { algorithm, .. } = engine else { return None };
    match algorithm.into() {
        abi::CCLSCOPE_ALGORITHM_SEND => Some("send"),
        abi::CCLSCOPE_ALGORITHM_RECV => Some("recv"),
        _ => None,
    }
}

pub fn is_ring(engine: Engine) -> bool {
    matches!(engine, Engine::Kernel { algorithm, .. } if u32::from(algorithm) == abi::CCLSCOPE_ALGORITHM_RING)
}

pub fn engine_of(work: &Work) -> Engine {
    Engine::Kernel { algorithm: work.algorithm, protocol: work.protocol }
}

/// An algorithm or a protocol as captures spell it.
pub fn method_named(word: &str) -> Option<&'static str> {
    ALGORITHMS.into_iter().chain(PROTOCOLS).find(|name| is_spelt(name, word))
}

/// Whether a word is NCCL's spelling of one of these names, as `NVLS_TREE` is of `NVLSTree`.
pub fn is_spelt(name: &str, word: &str) -> bool {
    let letters = word.bytes().filter(|&byte| byte != b'_').map(|byte| byte.to_ascii_uppercase());
    name.bytes().map(|byte| byte.to_ascii_uppercase()).eq(letters)
}
