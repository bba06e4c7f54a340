"""The steps of vLLM's and SGLang's workers, and what their groups are for."""

from __future__ import annotations

from typing import Any

from .. import _api, _steps
from .._api import api
from .._imports import Hooks
from .._spans import NOTHING, Span
from . import groups
from .wrapping import Arguments, replace_each, thread, wrap, wrapped


class _Role(Span):
    """A group's constructor makes its communicators, and calls NCCL's once."""

    def __init__(self, name: str) -> None:
        self._key = _api.key(name)

    def __enter__(self) -> None:
        self._set(self._key)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._set(0)

    @staticmethod
    def _set(key: int) -> None:
        thread.role = key
        if api is not None:
            api.role(key)


def _group(arguments: Arguments) -> Span:
    name = arguments.get("group_name")
    return _Role(name) if isinstance(name, str) else NOTHING


def _made_group(arguments: Arguments, result: object) -> None:
    """For the operations that go through torch.distributed, which makes its communicator at the first of them."""
    group, name = getattr(arguments["self"], "device_group", None), arguments.get("group_name")
    if group is not None and isinstance(name, str):
        groups.tell(group, name)


def _step(arguments: Arguments) -> Span:
    _steps.begin(_steps.FRAMEWORK)
    return NOTHING


def _scheduled_step(arguments: Arguments) -> Span:
    """With nothing scheduled the model doesn't run. A data-parallel rank then runs a dummy batch, as its step."""
    batch = arguments.get("scheduler_output", arguments.get("execute_model_input"))
    batch = batch[0] if isinstance(batch, tuple) else batch
    return NOTHING if getattr(batch, "total_num_scheduled_tokens", None) == 0 else _step(arguments)


def _ray_worker(module: Any) -> None:
    """Ray's compiled graphs call the model past the worker. Later releases don't use them."""
    replace_each(module, "RayWorkerWrapper.execute_model_ray", lambda method: wrapped(method, "step", _scheduled_step))


def _groups(module: Any) -> None:
    wrap(module, "GroupCoordinator.__init__", "process groups", _group, _made_group)


HOOKS: Hooks = {
    "vllm.distributed.parallel_state": _groups,
    "vllm.v1.worker.gpu_worker": lambda module: wrap(
        module, "Worker.execute_model Worker.execute_dummy_batch", "step", _scheduled_step
    ),
    "vllm.executor.ray_utils": _ray_worker,
    "vllm.v1.executor.ray_utils": _ray_worker,
    "sglang.srt.distributed.parallel_state": _groups,
    "sglang.srt.managers.scheduler": lambda module: wrap(module, "Scheduler.run_batch", "step", _step),
}
