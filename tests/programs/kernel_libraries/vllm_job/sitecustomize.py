"""In each process of the job, takes the place of vLLM's compiled extensions. Its all-reduce only waits for the peers."""

import importlib.machinery
import sys
import types

# The virtual GPU's NVML has only what NCCL asks for.
_NVML = types.SimpleNamespace(
    nvmlInit=lambda: None,
    nvmlShutdown=lambda: None,
    nvmlDeviceGetCount=lambda: 4,
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetName=lambda handle: "virtual GPU",
    nvmlDeviceGetUUID=str,
    nvmlDeviceGetCudaComputeCapability=lambda handle: (8, 0),
    nvmlDeviceGetMemoryInfo=lambda handle: types.SimpleNamespace(total=1 << 34),
    nvmlDeviceGetP2PStatus=lambda *arguments: 0,
    NVML_P2P_CAPS_INDEX_NVLINK=0,
    NVML_P2P_STATUS_OK=0,
)


def _define_all_reduce():
    import torch
    from ranks import Team

    teams = []

    def init_custom_ar(pointers, data, rank, is_connected):
        teams.append(Team(rank, len(pointers)))
        return len(teams)

    for name in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{name}", lambda capability: False)
    operators = torch.ops._C_custom_ar
    operators.init_custom_ar = init_custom_ar
    operators.all_reduce = lambda pointer, *others: teams[pointer - 1].meet()
    operators.allocate_shared_buffer_and_handle = lambda size: (0, None)
    operators.get_graph_buffer_ipc_meta = lambda pointer: ([], [])
    for name in ("meta_size", "open_mem_handle", "register_buffer", "register_graph_buffers"):
        setattr(operators, name, lambda *arguments: 0)
    operators.dispose = operators.free_shared_buffer = lambda pointer: None


class _Extensions:
    def find_spec(self, name, path, target=None):
        is_compiled = name.startswith(
            ("vllm._C", "vllm._moe_C", "vllm.vllm_flash_attn._vllm", "vllm.third_party.pynvml")
        )
        return importlib.machinery.ModuleSpec(name, self) if is_compiled else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if module.__name__.startswith("vllm._C"):
            _define_all_reduce()
        if module.__name__.endswith("pynvml"):
            vars(module).update(vars(_NVML))


sys.meta_path.insert(0, _Extensions())
