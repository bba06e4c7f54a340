"""The collectives that vLLM and SGLang run with kernels of their own.

The hooks are on the methods that launch, below those that choose. A call that falls back to NCCL, or that only stands in
for an all-reduce while a graph warms up, never gets there.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

from .._api import warn
from .._imports import Hooks
from . import datatypes, launches
from .distributed import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from .launches import LAUNCHED, REFUSED, Launch, Library
from .wrapping import Arguments

VLLM = "vllm.distributed.device_communicators"
SGLANG = "sglang.srt.distributed.device_communicators"


class _Method(NamedTuple):
    op: int
    # Its names in any release.
    names: str
    # The method that says whether this one will launch, if callers don't ask first.
    asks: str = ""


class _Declinable(Launch):
    """These methods return None to send their caller on to NCCL."""

    def returned(self, result: Any) -> int:
        return REFUSED if result is None else LAUNCHED


def _size(tensor: Any) -> int:
    size: int = tensor.numel() * tensor.element_size()
    return size


def _plan_method(library: Library, method: _Method, arguments: Arguments) -> Launch | None:
    owner = arguments["self"]
    tensor = arguments["inp"] if "inp" in arguments else arguments["input"]
    if getattr(owner, "disabled", False) or not launches.is_on_gpu(tensor):
        return None
    if hasattr(owner, method.asks) and not getattr(owner, method.asks)(tensor):
        return None
    comm = library.comm_of(owner)
    if comm is None:
        return None
    size = _size(tensor) * (comm.size if method.op == ALL_GATHER else 1)
    return _Declinable(comm, method.op, datatypes.number(tensor.dtype), size)


def _hook_class(kind: str, name: str, package: str, methods: tuple[_Method, ...], module: Any) -> None:
    """`name` has a place for the package's version. All releases have the first method."""
    library = Library(lambda: name.format(launches.version_of(package)), "tp")
    what = name.format("")
    for method in methods:
        paths = " ".join(f"{kind}.{each}" for each in method.names.split())
        plan = functools.update_wrapper(functools.partial(_plan_method, library, method), _plan_method)
        if not launches.hook(module, paths, what, plan) and method is methods[0]:
            launches.warn_of_missing(module, paths, what)
            return
    library.follow_constructor(getattr(module, kind))


_fused = Library(lambda: f"FlashInfer{launches.version_of('flashinfer')} fused all-reduce", "tp")


def _plan_fused(arguments: Arguments) -> Launch | None:
    """FlashInfer isn't told the group. vLLM calls it on the tensor-parallel one, also from compiled code."""
    tensor = arguments["input"] if "input" in arguments else arguments["allreduce_in"]
    ranks = arguments["workspace"].world_size if "workspace" in arguments else arguments["world_size"]
    parallel: Any = getattr(sys.modules.get("vllm.distributed.parallel_state"), "_TP", None)
    if parallel is None or parallel.world_size != ranks:
        warn("FlashInfer's fused all-reduce is recorded only in vLLM: a rank's wait in it counts as that rank's work")
        return None
    comm = _fused.comm_of(parallel, parallel.cpu_group) if launches.is_on_gpu(tensor) else None
    return Launch(comm, ALL_REDUCE, datatypes.number(tensor.dtype), _size(tensor)) if comm else None


def _hook_flashinfer(module: Any) -> None:
    launches.hook(module, "allreduce_fusion trtllm_allreduce_fusion", "FlashInfer fused all-reduce", _plan_fused)


def _class_hook(kind: str, name: str, package: str, *methods: _Method) -> Any:
    return functools.partial(_hook_class, kind, name, package, methods)


_CUSTOM = _Method(ALL_REDUCE, "all_reduce all_reduce_reg all_reduce_unreg _all_reduce_impl")
_SYMMETRIC = _Method(ALL_REDUCE, "all_reduce")
_QUICK = _class_hook("QuickAllReduce", "QuickReduce", "", _Method(ALL_REDUCE, "quick_all_reduce"))

HOOKS: Hooks = {
    f"{VLLM}.custom_all_reduce": _class_hook(
        "CustomAllreduce",
        "vLLM{} custom all-reduce",
        "vllm",
        _CUSTOM,
        _Method(ALL_GATHER, "custom_all_gather", asks="should_custom_all_gather"),
        _Method(REDUCE_SCATTER, "custom_reduce_scatter", asks="should_custom_reduce_scatter"),
    ),
    f"{VLLM}.symm_mem": _class_hook("SymmMemCommunicator", "PyTorch symmetric memory", "", _SYMMETRIC),
    f"{VLLM}.quick_all_reduce": _QUICK,
    f"{SGLANG}.custom_all_reduce": _class_hook("CustomAllreduce", "SGLang{} custom all-reduce", "sglang", _CUSTOM),
    f"{SGLANG}.custom_all_reduce_v2": _class_hook(
        "CustomAllReduceV2", "SGLang{} custom all-reduce V2", "sglang", _Method(ALL_REDUCE, "custom_all_reduce")
    ),
    f"{SGLANG}.torch_symm_mem": _class_hook("TorchSymmMemCommunicator", "PyTorch symmetric memory", "", _SYMMETRIC),
    f"{SGLANG}.quick_all_reduce": _QUICK,
    "flashinfer.comm": _hook_flashinfer,
}
