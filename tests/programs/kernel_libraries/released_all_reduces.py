"""released_all_reduces.py TREE: runs the all-reduce classes of the vLLM or SGLang in TREE, from that release's own files.

The rest of the package is mocked, with its compiled extension. Rank 0 prints a line for each kernel that runs.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import pathlib
import sys
from unittest import mock

import ranks
import torch
import torch.distributed as dist

TREE = pathlib.Path(sys.argv[1])
PACKAGE = "vllm" if (TREE / "vllm").is_dir() else "sglang"
FOLDER = {"vllm": "vllm", "sglang": "sglang.srt"}[PACKAGE] + ".distributed.device_communicators"
REAL = [f"{FOLDER}.{name}" for name in ("custom_all_reduce", "custom_all_reduce_v2", "quick_all_reduce")]
REAL += [f"{FOLDER}.{name}" for name in ("symm_mem", "torch_symm_mem")]
MOST_BYTES = 4096

team = None
# The kernels of the graph that is being captured.
captured = []


def kernel(op, size):
    team.meet()
    if torch.cuda.is_current_stream_capturing():
        captured.append((op, size))
    elif team.rank == 0:
        ranks.say_ran(f"{op} {size}")


def all_reduce(pointer, tensor, *others):
    kernel("all_reduce", tensor.nbytes)
    return tensor


def nothing(*arguments, **keywords):
    return 0


def library():
    return mock.MagicMock(
        **dict.fromkeys(("all_reduce", "all_reduce_reg", "all_reduce_unreg", "qr_all_reduce"), all_reduce),
        custom_all_gather=lambda pointer, tensor, out, *others: kernel("all_gather", out.nbytes),
        custom_reduce_scatter=lambda pointer, tensor, *others: kernel("reduce_scatter", tensor.nbytes),
        **dict.fromkeys(("meta_size", "init_custom_ar"), nothing),
        get_graph_buffer_ipc_meta=lambda pointer: ([], []),
    )


platform = mock.MagicMock(is_rocm=nothing, is_device_capability_family=nothing)
platform.visible_device_id_to_physical_device_id = platform.device_id_to_physical_device_id = lambda index: index
settings = mock.MagicMock(CUDA_VISIBLE_DEVICES="0,1", VLLM_SKIP_P2P_CHECK=False, VLLM_BATCH_INVARIANT=False)
topology = mock.MagicMock()
# What the mocked modules answer, by the name that is taken from them.
ANSWERS = {
    **dict.fromkeys(("_custom_ops", "custom_all_reduce_ops"), library()),
    **dict.fromkeys(("is_hip", "is_musa", "get_bool_env_var"), nothing),
    **dict.fromkeys(("is_in_piecewise_cuda_graph", "is_in_tc_piecewise_cuda_graph"), nothing),
    "current_platform": platform,
    "envs": settings,
    "in_the_same_node_as": lambda group, source_rank: [True],
    "can_use_custom_all_reduce_with_nvlink": lambda group, **others: group.size() > 1 or None,
    "is_weak_contiguous": torch.Tensor.is_contiguous,
    "cuda_device_count_stateless": torch.cuda.device_count,
    "SymmetricMemoryTopology": topology,
    "get_symmetric_memory_topology": lambda group: topology.INTRA_NODE,
    "__version__": "0",
}


class Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name in REAL:
            return importlib.util.spec_from_file_location(name, file_of(name))
        if name.split(".")[0] in (PACKAGE, "sgl_kernel", "pynvml", "msgspec"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return ANSWERS.get(spec.name.rpartition(".")[2])

    def exec_module(self, module):
        def answer(name):
            if name.startswith("__") and name not in ANSWERS:
                raise AttributeError(name)
            return ANSWERS[name] if name in ANSWERS else mock.MagicMock()

        if not isinstance(module, mock.MagicMock):
            module.__getattr__ = answer
            # The hooks would warn of its absence.
            module.GroupCoordinator = type("GroupCoordinator", (), {"__init__": lambda self: None})


def file_of(name):
    return TREE / f"{name.replace('.', '/')}.py"


def real(name):
    return importlib.import_module(f"{FOLDER}.{name}") if file_of(f"{FOLDER}.{name}").exists() else None


def floats(count):
    return torch.empty(count, device="cuda")


def custom(module, rank):
    """From its constructor on, with the sizes that it declines and a graph's warm-up."""
    kind = module.CustomAllreduce
    kind.create_shared_buffer = staticmethod(lambda *arguments, **keywords: [0, 0])
    kind.free_shared_buffer = kind._init_mnnvl_buffer = staticmethod(nothing)
    alone = kind([dist.new_group([each]) for each in range(2)][rank], rank)
    assert alone.disabled and alone.custom_all_reduce(floats(4)) is None
    comm = kind(dist.new_group(backend="gloo"), rank, max_size=MOST_BYTES)
    assert not comm.disabled
    assert comm.custom_all_reduce(floats(8)) is not None
    assert comm.custom_all_reduce(floats(MOST_BYTES)) is None
    with comm.capture():
        comm.custom_all_reduce(floats(12))
        graph = ranks.capture(lambda: comm.custom_all_reduce(floats(16)))
    for _ in range(2):
        graph.replay()
        for op, size in captured if rank == 0 else ():
            ranks.say_ran(f"{op} {size}")
    if hasattr(comm, "custom_all_gather"):
        assert comm.custom_all_gather(floats(20)) is not None and comm.custom_all_gather(floats(21)) is None
        assert comm.custom_reduce_scatter(floats(24)) is not None and comm.custom_reduce_scatter(floats(25)) is None


def unconstructed(kind, **attributes):
    """These classes' constructors need a kind of GPU that the virtual one is not."""
    comm = kind.__new__(kind)
    kind.close = nothing
    vars(comm).update(group=dist.new_group(backend="gloo"), disabled=False, **attributes)
    return comm


def quick(module):
    comm = unconstructed(
        module.QuickAllReduce, _ptr=0, use_fp16_kernels=0, _use_flydsl_pcie=0, _use_flydsl_int4=nothing
    )
    comm.qr_quant_level, comm._get_qr_quant_level = mock.MagicMock(), nothing
    comm.quick_all_reduce(floats(28))


def symmetric(kind):
    comm = unconstructed(kind, buffer=floats(64), dtype=torch.float32, max_size=256, world_size=2, force_multimem=None)
    comm.device_capability, comm.two_shot_min_numel = next(iter(kind._WORLD_SIZES_MULTIMEM)), 0
    comm.should_torch_symm_mem_allreduce = lambda tensor: True
    for name in ("two_shot_all_reduce_", "multimem_all_reduce_"):
        setattr(torch.ops.symm_mem, name, lambda tensor, *others: all_reduce(0, tensor))
    assert comm.all_reduce(floats(32)) is not None


def second_version(module):
    comm = unconstructed(module.CustomAllReduceV2, _inbox=None, forced_algo=None)
    comm.obj = mock.MagicMock(all_reduce=lambda tensor, algorithm: all_reduce(0, tensor))
    module._KERNEL_API_LOG_LEVEL = None
    comm._determine_algo = comm._zero_copy_inputs = nothing
    comm._eager_plan = lambda size, dtype: (library(), "", False)
    with mock.patch("torch.from_dlpack", lambda tensor: tensor):
        comm.custom_all_reduce(floats(36))


def main(rank):
    global team
    team = ranks.Team(rank, 2)
    custom(real("custom_all_reduce"), rank)
    if module := real("quick_all_reduce"):
        quick(module)
    if module := real("symm_mem"):
        symmetric(module.SymmMemCommunicator)
    if module := real("torch_symm_mem"):
        symmetric(module.TorchSymmMemCommunicator)
    if module := real("custom_all_reduce_v2"):
        second_version(module)


# After cclscope's finder, which hooks what this one finds.
sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), Mocks())
ranks.run(2, main)
