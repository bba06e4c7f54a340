"""A training loop in plain PyTorch. Inside a framework's own spans these keep quiet."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from .. import _graphs, _steps
from .._imports import Hooks
from .._spans import NOTHING, Span, span
from . import groups
from .wrapping import Arguments, no_span, thread, wrap, wrap_module_call, wrapped

# The optimizer whose steps are the job's. When the job drops it, the next one to make a step takes over.
_leader: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_in_backward() -> bool:
    """A checkpoint runs both passes again inside the backward one, on a thread of autograd's."""
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def _forward(arguments: Arguments) -> Span:
    if not _steps.has_begun():
        _steps.begin(_steps.OPTIMIZER)
    return NOTHING if thread.inside or _is_in_backward() else span("forward-compute")


def _replicated_forward(arguments: Arguments) -> Span:
    group = arguments["self"].process_group
    if not groups.is_told(group):
        groups.tell(group, "dp")
    return _forward(arguments)


def _backward(arguments: Arguments) -> Span:
    return NOTHING if thread.inside or _is_in_backward() else span("backward-compute")


def _step(arguments: Arguments) -> Span:
    return span("optimizer-inner-step" if "optimizer" in thread.inside else "optimizer")


def _stepped(arguments: Arguments, result: object) -> None:
    if not _leader:
        _leader.add(arguments["self"])
    if arguments["self"] in _leader and not thread.inside:
        _steps.end_with_optimizer()


def _optimizers(module: Any) -> None:
    # PyTorch passes each class's `step` through this, once.
    real = module.Optimizer.profile_hook_step
    module.Optimizer.profile_hook_step = staticmethod(
        lambda step: wrapped(real(step), "optimizer step", _step, _stepped)
    )


def _ddp(module: Any) -> None:
    wrap_module_call(module.DistributedDataParallel, "forward-compute", _replicated_forward)
    # For a job that calls `forward` itself.
    wrap(module, "DistributedDataParallel._run_ddp_forward", "forward-compute", _replicated_forward)


def _fsdp1_forward(arguments: Arguments) -> Span:
    groups.add_sharded(arguments["self"].process_group)
    return _forward(arguments)


def _fsdp2_mesh(arguments: Arguments, result: object) -> None:
    for name in ("shard_process_group", "replicate_process_group"):
        group = getattr(arguments["self"], name, None)
        if group is not None:
            groups.add_sharded(group)


def _mesh_group(arguments: Arguments, group: Any) -> None:
    names, dimension = arguments["self"].mesh_dim_names, arguments.get("mesh_dim") or 0
    if names:
        groups.add_dimension(group, dimension if isinstance(dimension, str) else names[dimension])


def _graphs_hook(module: Any) -> None:
    wrap(module, "CUDAGraph.capture_begin", "graph capture", no_span, _capture_began)
    wrap(module, "CUDAGraph.capture_end", "graph capture", _capture_ends)
    wrap(module, "CUDAGraph.replay", "graph replay", _replay, _replayed)


def _capture_began(arguments: Arguments, result: object) -> None:
    _graphs.begin_capture(arguments["self"])


def _capture_ends(arguments: Arguments) -> Span:
    _graphs.end_capture()
    return NOTHING


def _replay(arguments: Arguments) -> Span:
    _graphs.warn_of_lost_spans(arguments["self"])
    source = _graphs.step_source(arguments["self"])
    if source is not None and source != _steps.OPTIMIZER:
        _steps.begin(source)
    return NOTHING


def _replayed(arguments: Arguments, result: object) -> None:
    # An optimizer ends a step, where the others begin one.
    if _graphs.step_source(arguments["self"]) == _steps.OPTIMIZER:
        _steps.end_with_optimizer()


def _fsdp2(module: Any) -> None:
    wrap_module_call(module.FSDPModule, "forward-compute", _forward)


def _fsdp2_meshes(module: Any) -> None:
    wrap(module, "FSDPMeshInfo.__post_init__ DDPMeshInfo.__post_init__", "FSDP's groups", no_span, _fsdp2_mesh)


HOOKS: Hooks = {
    "torch._tensor": lambda module: wrap(module, "Tensor.backward", "backward-compute", _backward),
    "torch.optim.optimizer": _optimizers,
    "torch.nn.parallel.distributed": _ddp,
    "torch.cuda.graphs": _graphs_hook,
    "torch.distributed.device_mesh": lambda module: wrap(
        module, "DeviceMesh.get_group", "a mesh's groups", no_span, _mesh_group
    ),
    "torch.distributed.fsdp.fully_sharded_data_parallel": lambda module: wrap_module_call(
        module.FullyShardedDataParallel, "forward-compute", _fsdp1_forward
    ),
    "torch.distributed.fsdp._fully_shard._fully_shard": _fsdp2,
    "torch.distributed.fsdp._fully_shard._fsdp_common": _fsdp2_meshes,
}
