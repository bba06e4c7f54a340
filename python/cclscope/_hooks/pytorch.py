"""A training loop in plain PyTorch. Inside a framework's own spans these keep quiet."""

from __future__ import annotations

import sys
from typing import Any

from .. import _steps
from .._spans import NOTHING, Span, span
from . import groups
from .imports import Hooks
from .wrapping import Arguments, thread, wrap, wrapped

# That of the optimizer whose steps are the job's.
_leader: list[int] = []


def _forward(arguments: Arguments) -> Span:
    groups.told.setdefault(arguments["self"].process_group.group_name, "dp")
    if not _steps.has_begun():
        _steps.begin(_steps.OPTIMIZER)
    return NOTHING if thread.inside else span("forward-compute")


def _backward(arguments: Arguments) -> Span:
    # A checkpoint calls this again, on a thread of autograd's.
    is_nested = sys.modules["torch"]._C._current_graph_task_id() != -1
    return NOTHING if thread.inside or is_nested else span("backward-compute")


def _step(arguments: Arguments) -> Span:
    return span("optimizer-inner-step" if "optimizer" in thread.inside else "optimizer")


def _stepped(arguments: Arguments, result: object) -> None:
    _leader[:] = _leader or [id(arguments["self"])]
    if _leader == [id(arguments["self"])] and not thread.inside:
        _steps.begin(_steps.OPTIMIZER, None if _steps.has_begun() else 1)


def _optimizers(module: Any) -> None:
    # PyTorch passes each class's `step` through this, once.
    real = module.Optimizer.profile_hook_step
    module.Optimizer.profile_hook_step = staticmethod(
        lambda step: wrapped(real(step), "optimizer step", _step, _stepped)
    )


HOOKS: Hooks = {
    "torch._tensor": lambda module: wrap(module, "Tensor.backward", "backward-compute", _backward),
    "torch.optim.optimizer": _optimizers,
    "torch.nn.parallel.distributed": lambda module: wrap(
        module, "DistributedDataParallel.forward", "forward-compute", _forward
    ),
}
