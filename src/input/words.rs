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
    const WORDS: [(&str, Op); 12] = [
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
    ];
    let name = letters(name);
    WORDS.into_iter().find(|(word, _)| name.contains(word)).map_or(op::UNKNOWN, |(_, op)| op)
}

/// Whether a kernel is NCCL's, RCCL's or MSCCL's.
pub fn is_library_kernel(name: &str) -> bool {
    let name = name.trim_start_matches("void ");
    ["ncclKernel", "ncclDevKernel", "ncclSym", "rccl", "mscclKernel"].iter().any(|start| name.starts_with(start))
}

/// Whether a kernel is a library's, or a fused or custom one of vLLM, SGLang, FlashInfer, DeepEP, MSCCL++, NVSHMEM or
/// Transformer Engine.
pub fn is_communication(name: &str) -> bool {
    const WORDS: [&str; 13] = [
        "allreduce",
        "allgather",
        "reducescatter",
        "alltoall",
        "crossdevicereduce",
        "deepep",
        "mscclpp",
        "nvshmem",
        "userbuffers",
        "quickreduce",
        "intranodedispatch",
        "intranodecombine",
        "internode",
    ];
    let function = letters(&function_name(name));
    is_library_kernel(name) || name.contains("mscclpp::") || WORDS.iter().any(|word| function.contains(word))
}

/// A kernel's name without the types in its signature. Those say nothing: many compute kernels have an `AllReduce`
/// within a warp among them.
fn function_name(kernel: &str) -> String {
    let mut name = kernel.split('<').next().unwrap_or(kernel).replace("(anonymous namespace)", "");
    name.truncate(name.find('(').unwrap_or(name.len()));
    name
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn communication_kernels_are_told_from_compute() {
        for name in [
            "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*)",
            "ncclDevKernel_SendRecv",
            "void rcclGenericKernel<2, false>(ncclDevKernelArgsStorage<4096ul>)",
            "void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)",
            "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<1>()",
            "void deep_ep::intranode::dispatch<8, 768>(int4*)",
            "void (anonymous namespace)::two_shot_all_reduce_kernel<float>()",
            "void executionKernel<float>(int, mscclpp::DeviceExecutionPlan*)",
        ] {
            assert!(is_communication(name), "{name}");
        }
        for name in [
            "void at::native::reduce_kernel<512, 1>()",
            "void flash_fwd_kernel<Allreduce<4>>()",
            "void at::native::_scatter_gather_elementwise_kernel<128>()",
        ] {
            assert!(!is_communication(name), "{name}");
        }
    }
}
