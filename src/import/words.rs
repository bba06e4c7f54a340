//! Other tools' names for operations, types and kernels.

use crate::model::job::UNKNOWN_OP;
use cclscope_capture::{Op, abi::*};
use serde_json::Value;

pub fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// From a collective's or a kernel's name.
pub fn op(name: &str) -> Op {
    const WORDS: [(&str, cclscope_op); 12] = [
        ("allreduce", CCLSCOPE_OP_ALL_REDUCE),
        ("barrier", CCLSCOPE_OP_ALL_REDUCE),
        ("allgather", CCLSCOPE_OP_ALL_GATHER),
        ("reducescatter", CCLSCOPE_OP_REDUCE_SCATTER),
        ("alltoall", CCLSCOPE_OP_ALL_TO_ALL),
        ("broadcast", CCLSCOPE_OP_BROADCAST),
        ("reduce", CCLSCOPE_OP_REDUCE),
        ("scatter", CCLSCOPE_OP_SCATTER),
        ("gather", CCLSCOPE_OP_GATHER),
        // NCCL's one kernel for whatever is made of sends and receives.
        ("sendrecv", UNKNOWN_OP.0 as cclscope_op),
        ("send", CCLSCOPE_OP_SEND),
        ("recv", CCLSCOPE_OP_RECV),
    ];
    let name = letters(name);
    WORDS.into_iter().find(|(word, _)| name.contains(word)).map_or(UNKNOWN_OP, |(_, op)| Op(op as u8))
}

/// Our name for one of PyTorch's types, its bytes, and PyTorch's own spelling.
const TYPES: [(&str, u64, &[&str]); 15] = [
    ("float32", 4, &["Float"]),
    ("bfloat16", 2, &["BFloat16", "c10::BFloat16"]),
    ("float16", 2, &["Half", "c10::Half"]),
    ("float64", 8, &["Double"]),
    ("int64", 8, &["Long", "long int"]),
    ("int32", 4, &["Int"]),
    ("int16", 2, &["Short", "short int"]),
    ("int8", 1, &["Char", "signed char"]),
    ("uint8", 1, &["Byte", "unsigned char"]),
    ("bool", 1, &["Bool"]),
    ("float8e4m3", 1, &["Float8_e4m3fn", "c10::Float8_e4m3fn", "Float8_e4m3fnuz"]),
    ("float8e5m2", 1, &["Float8_e5m2", "c10::Float8_e5m2", "Float8_e5m2fnuz"]),
    ("complex64", 8, &["ComplexFloat"]),
    ("uint32", 4, &["UInt32"]),
    ("uint64", 8, &["UInt64"]),
];

/// Our name for it, and its bytes.
pub fn datatype(name: &str) -> Option<(&'static str, u64)> {
    let is_it = |(ours, _, theirs): &(&str, u64, &[&str])| {
        theirs.iter().chain([ours]).any(|word| word.eq_ignore_ascii_case(name))
    };
    TYPES.into_iter().find(is_it).map(|(ours, size, _)| (ours, size))
}

/// PyTorch's name for one of our types, and its bytes.
pub fn torch_type(ours: &str) -> Option<(&'static str, u64)> {
    TYPES.into_iter().find(|known| known.0 == ours).map(|(_, size, theirs)| (theirs[0], size))
}

pub fn is_library_kernel(name: &str) -> bool {
    let name = name.trim_start_matches("void ");
    ["ncclKernel", "ncclDevKernel", "ncclSym", "rccl", "mscclKernel"].iter().any(|start| name.starts_with(start))
}

/// Also the fused and custom kernels of vLLM, SGLang, FlashInfer, DeepEP, MSCCL++, NVSHMEM and Transformer Engine.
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
    // Types in a signature say nothing: many a compute kernel has an `AllReduce` within a warp among them.
    let own = letters(
        name.split(['<']).next().unwrap_or(name).replace("(anonymous namespace)", "").split('(').next().unwrap_or(name),
    );
    is_library_kernel(name) || name.contains("mscclpp::") || WORDS.iter().any(|word| own.contains(word))
}

/// Of cuBLAS, CUTLASS or hipBLASLt.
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

/// Also with a point, or in quotes.
pub fn whole(value: Option<&Value>) -> Option<u64> {
    let value = value?;
    value
        .as_u64()
        .or_else(|| value.as_str()?.parse().ok())
        .or_else(|| value.as_f64().filter(|value| *value >= 0.0).map(|value| value as u64))
}

/// A list of ranks as PyTorch writes it: JSON, or that in a string. Nothing if it has cut the list short.
pub fn ranks(value: &Value) -> Vec<u32> {
    value.as_str().map_or_else(|| serde_json::from_value(value.clone()), serde_json::from_str).unwrap_or_default()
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
