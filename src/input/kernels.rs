//! The one table of the kernels that communicate, by the names that their libraries give them.

use super::words;
use crate::model::{Activity, Op, op};

/// What a kernel's name says about its communication.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CommunicationKernel {
    /// `op::UNKNOWN` if the name doesn't say, as for NCCL's `SendRecv` and RCCL's `Generic`.
    pub op: Op,
    pub library: &'static str,
    /// It is one rank's part in an operation. Otherwise it only prepares or finishes one, or signals a peer, and so counts
    /// as communication time and has no entry.
    pub is_operation: bool,
    /// It runs on one of NCCL's or RCCL's communicators.
    pub is_nccl: bool,
    pub algorithm: Option<&'static str>,
    /// How many ranks take part, if that is among its template arguments.
    pub ranks: Option<u32>,
}

impl CommunicationKernel {
    pub fn activity(self) -> Activity {
        if self.is_operation { Activity::Operation } else { Activity::Communication }
    }
}

#[derive(Clone, Copy)]
enum Purpose {
    Performs(Op),
    /// It performs the collective in its name. Without one there, it computes.
    AsNamed,
    /// It performs the operation in its name, or else an unknown one.
    AsNamedOrUnknown,
    Assists,
    Computes,
}

/// Words are in lower case, without separators, and are looked for where a word of the kernel's name begins.
struct KernelFamily {
    library: &'static str,
    /// One of these is in the function's name or in its namespaces.
    marks: &'static [&'static str],
    /// The first of these that is in the function's own name decides.
    functions: &'static [(&'static str, Purpose)],
    otherwise: Purpose,
}

const NCCL_LIBRARIES: [&str; 3] = ["NCCL", "RCCL", "MSCCL"];

/// The first family that has a kernel's mark decides.
#[rustfmt::skip]
const TABLE: &[KernelFamily] = {
    use {Purpose::*, op::*};
    /// DeepEP's ranks meet in a `notify` kernel before they move tokens, so that is where they wait for a straggler.
    const EXPERT_PARALLEL: &[(&str, Purpose)] = &[
        ("layout", Computes), ("todense", Computes), ("tosparse", Computes), ("routingmap", Computes),
        ("notify", Performs(BARRIER)), ("barrier", Performs(BARRIER)), ("epilogue", Assists), ("copytostaging", Assists),
        ("dispatch", Performs(DISPATCH)), ("combine", Performs(COMBINE)),
    ];
    /// FlashInfer has copies of TensorRT-LLM's kernels.
    const TENSORRT_LLM: &[(&str, Purpose)] = &[
        ("moea2adispatch", Performs(DISPATCH)), ("moea2acombine", Performs(COMBINE)), ("moea2aprepare", Assists),
        ("alltoallmetadata", Assists), ("rmsnormlamport", Assists), ("ulyssesa2a", Performs(ALL_TO_ALL)),
    ];
    /// SGLang and AITER have copies of vLLM's.
    const VLLM: &[(&str, Purpose)] = &[("crossdevicereduce", Performs(ALL_REDUCE))];
    const USERBUFFERS: &[(&str, Purpose)] = &[
        ("rrrs", Performs(REDUCE_SCATTER)), ("mcrs", Performs(REDUCE_SCATTER)),
        ("rrag", Performs(ALL_GATHER)), ("rwag", Performs(ALL_GATHER)), ("mcag", Performs(ALL_GATHER)),
        ("sum", Performs(ALL_REDUCE)),
    ];
    const NVSHMEM: &[(&str, Purpose)] = &[
        ("barrier", Performs(BARRIER)), ("synconstream", Performs(BARRIER)), ("alltoall", Performs(ALL_TO_ALL)),
        ("broadcast", Performs(BROADCAST)), ("fcollect", Performs(ALL_GATHER)), ("rdxn", Performs(ALL_REDUCE)),
        ("reducescatter", Performs(REDUCE_SCATTER)), ("allreduce", Performs(ALL_REDUCE)), ("tilereduce", Performs(REDUCE)),
    ];
    /// These only rearrange the data of the collective that they are named after.
    const OTHERS: &[(&str, Purpose)] = &[
        ("prepare", Computes), ("preprocess", Computes), ("postprocess", Computes), ("unpack", Computes),
        ("copyin", Computes), ("copyout", Computes), ("crossdevicereduce", Performs(ALL_REDUCE)),
    ];
    &[
        // TorchInductor names a kernel after all the operators around it: `triton_poi_fused_add_all_reduce_0` only adds.
        KernelFamily { library: "",             marks: &["tritonpoi", "tritonred", "tritonper", "tritontem", "tritonfor", "atnative"], functions: &[], otherwise: Computes },
        KernelFamily { library: "NCCL",         marks: &["ncclkernel", "nccldevkernel", "ncclsym"], functions: &[], otherwise: AsNamedOrUnknown },
        KernelFamily { library: "RCCL",         marks: &["rccl"],                      functions: &[], otherwise: AsNamedOrUnknown },
        KernelFamily { library: "MSCCL",        marks: &["mscclkernel"],               functions: &[], otherwise: AsNamedOrUnknown },
        KernelFamily { library: "MSCCL++",      marks: &["mscclpp"],                   functions: &[], otherwise: AsNamedOrUnknown },
        KernelFamily { library: "NCCL EP",      marks: &["ncclep"],                    functions: EXPERT_PARALLEL, otherwise: Assists },
        KernelFamily { library: "MORI",         marks: &["morimoe", "epdispatchin", "epcombinein"], functions: EXPERT_PARALLEL, otherwise: Assists },
        KernelFamily { library: "DeepEP",       marks: &["deepep", "dpskep", "hybridep"], functions: EXPERT_PARALLEL, otherwise: Assists },
        KernelFamily { library: "DeepEP",       marks: &["internode", "intranodedispatch", "intranodecombine", "intranodenotify", "intranodecached"], functions: EXPERT_PARALLEL, otherwise: AsNamed },
        KernelFamily { library: "Userbuffers",  marks: &["userbuffers", "kuserbuffers"], functions: USERBUFFERS, otherwise: Assists },
        KernelFamily { library: "FlashInfer",   marks: &["pcieipc"],                   functions: &[], otherwise: Performs(ALL_REDUCE) },
        KernelFamily { library: "FlashInfer",   marks: &["flashinfer"],                functions: TENSORRT_LLM, otherwise: AsNamed },
        KernelFamily { library: "TensorRT-LLM", marks: &["tensorrtllm", "moea2a"],     functions: TENSORRT_LLM, otherwise: AsNamed },
        KernelFamily { library: "SGLang",       marks: &["nvlinkpushkernel", "nvlinkpullkernel", "pairpush"], functions: &[], otherwise: Performs(UNKNOWN) },
        KernelFamily { library: "SGLang",       marks: &["sglang", "allreduce1shot", "allreduce2shot"], functions: VLLM, otherwise: AsNamed },
        KernelFamily { library: "QuickReduce",  marks: &["quickreduce"],               functions: &[], otherwise: Performs(ALL_REDUCE) },
        KernelFamily { library: "AITER",        marks: &["aiter"],                     functions: VLLM, otherwise: AsNamed },
        KernelFamily { library: "vLLM",         marks: &["vllm"],                      functions: VLLM, otherwise: AsNamed },
        KernelFamily { library: "NVSHMEM",      marks: &["nvshmem", "rocshmem", "onstreamkernel"], functions: NVSHMEM, otherwise: Assists },
        KernelFamily { library: "symmetric memory", marks: &["c10dsymmetricmemory"],   functions: &[("barrier", Performs(BARRIER))], otherwise: Assists },
        KernelFamily { library: "symmetric memory", marks: &["multimem", "oneshotallreducekernel", "twoshotallreducekernel"], functions: &[("oneshotreduce", Performs(ALL_REDUCE))], otherwise: AsNamed },
        KernelFamily { library: "custom",       marks: &[""],                          functions: OTHERS, otherwise: AsNamed },
    ]
};

/// A name with one of these is communication, whoever wrote the kernel. `reduce`, `gather` and `scatter` alone are not.
const COLLECTIVES: [(&str, Op); 4] = [
    ("allreduce", op::ALL_REDUCE),
    ("allgather", op::ALL_GATHER),
    ("reducescatter", op::REDUCE_SCATTER),
    ("alltoall", op::ALL_TO_ALL),
];

/// The algorithm in the name of one of NCCL's ordinary kernels says nothing, since each of them runs any algorithm.
const ALGORITHMS: [(&str, &str); 12] = [
    ("ncclsym", "Symmetric"),
    ("internodell", "Low latency"),
    ("dispatchll", "Low latency"),
    ("combinell", "Low latency"),
    ("internode", "Internode"),
    ("intranode", "Intranode"),
    ("oneshot", "One-shot"),
    ("1shot", "One-shot"),
    ("1stage", "One-shot"),
    ("twoshot", "Two-shot"),
    ("2shot", "Two-shot"),
    ("2stage", "Two-shot"),
];

/// DeepEP's internode kernels count hosts, and take each to have so many GPUs.
const DEEP_EP_GPUS_PER_HOST: u32 = 8;

/// The ends of the names whose first numeric template argument, times the factor here, is the number of ranks.
const RANKS_IN_TEMPLATE: [(&str, u32); 9] = [
    ("crossdevicereduce1stage", 1),
    ("crossdevicereduce2stage", 1),
    ("allreducefusionkerneloneshotlamport", 1),
    ("allreducefusionkerneltwoshotsync", 1),
    ("oneshotallreducefusionkernel", 1),
    ("intranodedispatch", 1),
    ("intranodecombine", 1),
    ("internodedispatch", DEEP_EP_GPUS_PER_HOST),
    ("internodecombine", DEEP_EP_GPUS_PER_HOST),
];

/// None for a kernel that only computes. The name should have its namespaces, and may be mangled. A reader asks once for
/// each distinct name, since this searches the whole table.
pub fn communication(kernel_name: &str) -> Option<CommunicationKernel> {
    let qualified_name = qualified_name(kernel_name);
    let function_name = qualified_name.rsplit("::").next().unwrap_or_default();
    let qualified = NameWords::new(&qualified_name);
    let function = NameWords::new(function_name);
    // MSCCL++'s kernels are in no namespace, but their parameters are.
    let is_mscclpp = kernel_name.contains("mscclpp::");
    let family = TABLE.iter().find(|family| {
        family.marks.iter().any(|mark| qualified.has(mark)) || (is_mscclpp && family.library == "MSCCL++")
    })?;
    let listed = family.functions.iter().find(|(word, _)| function.has(word));
    let purpose = listed.map_or(family.otherwise, |&(_, purpose)| purpose);
    let op = match purpose {
        Purpose::Performs(op) => op,
        Purpose::AsNamed => function.collective()?,
        Purpose::AsNamedOrUnknown => words::op(function_name),
        Purpose::Assists => op::UNKNOWN,
        Purpose::Computes => return None,
    };
    let sized = RANKS_IN_TEMPLATE.iter().find(|(end, _)| qualified.letters.ends_with(end));
    Some(CommunicationKernel {
        op,
        library: family.library,
        is_operation: !matches!(purpose, Purpose::Assists),
        is_nccl: NCCL_LIBRARIES.contains(&family.library),
        algorithm: ALGORITHMS.iter().find(|(word, _)| qualified.has(word)).map(|&(_, algorithm)| algorithm),
        ranks: sized.and_then(|&(_, factor)| first_template_number(kernel_name)?.checked_mul(factor)),
    })
}

/// The collective in the name of an operator, such as `symm_mem::two_shot_all_reduce_`.
pub fn collective_in(name: &str) -> Option<Op> {
    NameWords::new(name).collective()
}

/// A kernel's namespaces and name, without the types in its signature. Those say nothing: many compute kernels have an
/// `AllReduce` within a warp among them.
fn qualified_name(kernel_name: &str) -> String {
    if let Some(mangled) = kernel_name.strip_prefix("_Z") {
        return mangled_identifiers(mangled).join("::");
    }
    let name = kernel_name.replace("(anonymous namespace)::", "").replace("<unnamed>::", "");
    name.split(['<', '(']).next().unwrap_or_default().to_owned()
}

/// The identifiers that a mangled name begins with. Each follows its length.
fn mangled_identifiers(mut mangled: &str) -> Vec<&str> {
    let is_nested = mangled.starts_with('N');
    let mut identifiers = Vec::new();
    while is_nested || identifiers.is_empty() {
        mangled = mangled.trim_start_matches(['N', 'L']);
        let rest = mangled.trim_start_matches(|c: char| c.is_ascii_digit());
        let length = mangled[..mangled.len() - rest.len()].parse().ok();
        let Some((identifier, later)) = length.and_then(|length| rest.split_at_checked(length)) else { break };
        identifiers.push(identifier);
        mangled = later;
    }
    identifiers
}

/// Nsight Systems writes `(int)8` for CUPTI's `8`. The value of an enumeration has a cast in both, and doesn't count.
fn first_template_number(kernel_name: &str) -> Option<u32> {
    let (_, arguments) = kernel_name.split_once('<')?;
    arguments.split([',', '>']).find_map(|argument| {
        let mut number = argument.trim();
        for cast in ["(int)", "(unsigned int)", "(unsigned char)"] {
            number = number.trim_start_matches(cast);
        }
        number.trim_end_matches('u').parse().ok()
    })
}

/// A name in snake case or camel case, ready to be searched for words.
struct NameWords {
    /// Its letters and digits, in lower case.
    letters: String,
    /// Where its words begin among those.
    starts: Vec<usize>,
}

impl NameWords {
    fn new(name: &str) -> NameWords {
        let mut words = NameWords { letters: String::new(), starts: Vec::new() };
        let bytes = name.as_bytes();
        for (at, byte) in bytes.iter().enumerate().filter(|(_, byte)| byte.is_ascii_alphanumeric()) {
            let before = at.checked_sub(1).map_or(b' ', |before| bytes[before]);
            let begins_hump = !before.is_ascii_uppercase() || bytes.get(at + 1).is_some_and(u8::is_ascii_lowercase);
            if !before.is_ascii_alphanumeric() || (byte.is_ascii_uppercase() && begins_hump) {
                words.starts.push(words.letters.len());
            }
            words.letters.push(byte.to_ascii_lowercase().into());
        }
        words
    }

    fn has(&self, word: &str) -> bool {
        self.starts.iter().any(|&start| self.letters[start..].starts_with(word))
    }

    /// The first one that is named.
    fn collective(&self) -> Option<Op> {
        self.starts.iter().find_map(|&start| {
            COLLECTIVES.iter().find(|(word, _)| self.letters[start..].starts_with(word)).map(|&(_, op)| op)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Such as `vLLM all_reduce of 8`.
    fn described(name: &str) -> String {
        let Some(kernel) = communication(name) else { return "compute".to_owned() };
        let op = if kernel.is_operation { kernel.op.name() } else { "assists" };
        let ranks = kernel.ranks.map(|ranks| format!(" of {ranks}")).unwrap_or_default();
        format!("{} {op}{ranks}", kernel.library)
    }

    #[test]
    #[rustfmt::skip]
    fn each_library_is_known_by_its_kernels() {
        for (name, expected) in [
            ("ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*)", "NCCL all_reduce"),
            ("ncclDevKernel_SendRecv", "NCCL unknown"),
            ("ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>) [clone .kd]", "NCCL unknown"),
            ("_Z39ncclDevKernel_Reduce_Sum_f32_RING_LL128P11ncclDevComm", "NCCL reduce"),
            ("ncclSymkDevKernel_ReduceScatter_LDMC_sum_bf16(ncclSymkDevWorkArgs4K)", "NCCL reduce_scatter"),
            ("void rcclGenericKernel<2, false>(ncclDevKernelArgsStorage<4096ul>)", "RCCL unknown"),
            ("mscclKernel_Sum_hip_bfloat16_Simple_false(ncclDevComm*)", "MSCCL unknown"),
            ("void executionKernel<float>(int, mscclpp::DeviceExecutionPlan*)", "MSCCL++ unknown"),
            ("void allreduceAllToAll<half>(mscclpp::MemoryChannelDeviceHandle*)", "MSCCL++ all_reduce"),
            ("void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)", "vLLM all_reduce of 8"),
            ("void sglang::cross_device_reduce_2stage<__nv_bfloat16, (int)4>(sglang::RankData *)", "SGLang all_reduce of 4"),
            ("_ZN5aiter26cross_device_reduce_2stageIDF16bLi8ELb0EEEvPNS_8RankDataE", "AITER all_reduce"),
            ("void quickreduce::allreduce_prototype_twoshot<quickreduce::AllReduceTwoshot<half>>()", "QuickReduce all_reduce"),
            ("void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<(flashinfer::Pattern)1, half, 2, true>()", "FlashInfer all_reduce of 2"),
            ("void tensorrt_llm::kernels::twoShotAllReduceKernel<half, 4, true>()", "TensorRT-LLM all_reduce"),
            ("void tensorrt_llm::kernels::moe_comm::moeA2ACombineKernel<half>()", "TensorRT-LLM combine"),
            ("void tensorrt_llm::kernels::moe_comm::moeA2APrepareCombineKernel<half>()", "TensorRT-LLM assists"),
            ("void deep_ep::intranode::dispatch<8, 768>(int4*)", "DeepEP dispatch of 8"),
            ("void deep_ep::legacy::intranode::notify_dispatch<8>(int const*)", "DeepEP barrier"),
            ("void dpsk::ep::internode::combine<false, 4, __nv_bfloat16, 8>(int4*)", "DeepEP combine of 32"),
            ("void deep_ep::internode_ll::dispatch<true, false, 7168>(void*)", "DeepEP dispatch"),
            ("void deep_ep::elastic::hybrid_combine_impl<true, 2>(void*)", "DeepEP combine"),
            ("void deep_ep::elastic::dispatch_copy_epilogue_impl<true>(void*)", "DeepEP assists"),
            ("void (anonymous namespace)::two_shot_all_reduce_kernel<float>()", "symmetric memory all_reduce"),
            ("void <unnamed>::multimem_all_gather_kernel<(int)16>()", "symmetric memory all_gather"),
            ("c10d::symmetric_memory::barrier_kernel(unsigned int**)", "symmetric memory barrier"),
            ("c10d::nvshmem_extension::allToAllV_2d(void*)", "NVSHMEM all_to_all"),
            ("void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)", "NVSHMEM barrier"),
            ("nvshmemi_proxy_rma_entrypoint(void*)", "NVSHMEM assists"),
            ("void userbuffers_fp16_sum_inplace_gpu_rr_rs_oop<8>(int)", "Userbuffers reduce_scatter"),
            ("kuserbuffers_pushrecv(int, int)", "Userbuffers assists"),
            ("my_ring_allgather(float*)", "custom all_gather"),
        ] {
            assert_eq!(described(name), expected, "{name}");
        }
    }

    #[test]
    fn compute_kernels_with_similar_names_are_not_communication() {
        for name in [
            "void at::native::reduce_kernel<512, 1>()",
            "void at::native::_scatter_gather_elementwise_kernel<128>()",
            "void flash_fwd_kernel<Allreduce<4>>()",
            "_Z16flash_fwd_kernelI9AllreduceILi4EEEvv",
            "void flash::flash_fwd_splitkv_combine_kernel<8>()",
            "triton_red_fused__to_copy_add_all_reduce_mean_mul_1",
            "small_reduce_kernel",
            "void moe::dev::finalize::finalizeKernel<half>()",
            "void vllm::moe::moe_sum_kernel<half, 8>()",
            "void flashinfer::trtllm_allreduce::reduce_fusion::rms_norm_kernel<half>()",
            "void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*)",
            "_combined_routing_compute",
            "dispatch",
            "_Z",
            "_ZN99é",
            "",
        ] {
            assert_eq!(described(name), "compute", "{name}");
        }
    }
}
