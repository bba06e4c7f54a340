//! Other tools' names for operations, kernels and process groups.

use crate::model::{Op, op};
use serde_json::Value;

/// A name's letters and digits, in lower case.
pub fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// The operation in a collective's or a kernel's name.
pub fn op(name: &str) -> Op {
    // A word comes before the shorter words that it contains.
    const WORDS: [(&str, Op); 15] = [
        ("devicebarrier", op::BARRIER),
        ("allreduce", op::ALL_REDUCE),
        ("barrier", op::ALL_REDUCE),
        ("allgather", op::ALL_GATHER),
        ("reducescatter", op::REDUCE_SCATTER),
        ("alltoall", op::ALL_TO_ALL),
        ("broadcast", op::BROADCAST),
        ("reduce", op::REDUCE),
        ("scatter", op::SCATTER),
        ("gather", op::GATHER),
        // NCCL has one kernel for whatever is made of sends and receives.
        ("sendrecv", op::UNKNOWN),
        ("send", op::SEND),
        ("recv", op::RECV),
        ("dispatch", op::DISPATCH),
        ("combine", op::COMBINE),
    ];
    let name = letters(name);
    WORDS.into_iter().find(|(word, _)| name.contains(word)).map_or(op::UNKNOWN, |(_, op)| op)
}

/// Whether a kernel is a matrix product of cuBLAS, CUTLASS or hipBLASLt.
pub fn is_gemm(kernel: &str) -> bool {
    ["gemm", "Gemm", "nvjet", "Cijk", "xmma", "cutlass"].iter().any(|word| kernel.contains(word))
}

/// What a process group is for, by Megatron's or a device mesh's description of it.
pub fn role(description: &str) -> Option<String> {
    const WORDS: [(&str, &str); 9] = [
        ("TENSOR_AND", "mixed"),
        ("DATA_PARALLEL", "dp"),
        ("EXPERT_MODEL", "ep"),
        ("PIPELINE_MODEL", "pp"),
        ("CONTEXT", "cp"),
        ("TENSOR_MODEL_PARALLEL", "tp"),
        ("EMBEDDING", "embedding"),
        ("MODEL_PARALLEL", "mp"),
        ("default_pg", "world"),
    ];
    let known = WORDS.into_iter().find(|(word, _)| description.contains(word)).map(|(_, role)| role);
    description.strip_prefix("mesh_").or(known).map(str::to_owned)
}

/// A number that isn't negative, also if it has a fraction or is in quotes.
pub fn whole(value: &Value) -> Option<u64> {
    match value {
        Value::String(text) => text.parse().ok(),
        _ => value.as_u64().or_else(|| value.as_f64().filter(|number| *number >= 0.0).map(|number| number as u64)),
    }
}
