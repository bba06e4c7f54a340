"""A window of torch.profiler over chosen steps, whose trace goes into the capture's folder."""

from __future__ import annotations

import atexit
import os
import re
import socket
import sys
from collections.abc import Container
from typing import Any

from . import _api
from ._spans import span

# The report leaves the steps around a span of this name out of its blame.
PAUSE = "cclscope: torch.profiler"
# A key of the trace. Without it, a trace whose kernels the profiler failed to record would look like a CPU job's.
USES_GPU = "cclscope_uses_gpu"
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")


class _Ranges:
    """Such as 0,4-7."""

    def __init__(self, text: str) -> None:
        self._ranges = [range(int(item.split("-")[0]), int(item.split("-", 1)[-1]) + 1) for item in text.split(",")]

    def __contains__(self, number: object) -> bool:
        return any(number in each for each in self._ranges)


def _chosen(variable: str) -> Container[int] | None:
    text = os.environ.get(variable, "").strip()
    try:
        return _Ranges(text) if text not in ("", "all") else None
    except ValueError:
        _api.warn(f"{variable}={text!r} is not a list such as 0,4-7, so no compute kernels are traced")
        return ()


_steps: Container[int] = _chosen("CCLSCOPE_COMPUTE_STEPS") or ()
_ranks = _chosen("CCLSCOPE_COMPUTE_RANKS")
# The profiler, its first step, and the process that it is of.
_window: tuple[Any, int, int] | None = None


def trace_compute(steps: Container[int], ranks: Container[int] | None = None) -> None:
    """Trace these steps' compute kernels with torch.profiler, on these ranks or on all."""
    global _steps, _ranks
    _steps, _ranks = steps, ranks


def is_open() -> bool:
    return _window is not None


def _rank() -> int:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(next((os.environ[name] for name in RANK_VARIABLES if os.environ.get(name)), 0))


def _open(step: int) -> None:
    global _window
    import torch

    if torch.autograd._profiler_enabled():
        raise RuntimeError("another profiler is running")
    with span(PAUSE, stream=False):
        profiler = torch.profiler.profile(record_shapes=True)
        profiler.start()
    _window = profiler, step, os.getpid()
    atexit.register(before, None)


def _close(profiler: Any, step: int) -> None:
    host = (os.environ.get("CCLSCOPE_HOST") or socket.gethostname()).replace("/", "_")
    name = f"{host}.rank{_rank()}.step{step}.{os.getpid()}.torch.json"
    mode = re.fullmatch(r"\s*0*(6[0246][0246])\s*", os.environ.get("CCLSCOPE_FILE_MODE", ""))
    # Nobody reads it by this name.
    partial = os.path.join(_api.folder, f".{name}.partial")
    with span(PAUSE, stream=False):
        if sys.modules["torch"].cuda.is_initialized():
            profiler.add_metadata_json(USES_GPU, "true")
        profiler.stop()
        os.close(os.open(partial, os.O_CREAT | os.O_WRONLY, 0o600))
        profiler.export_chrome_trace(partial)
        os.chmod(partial, int(mode[1] if mode else "600", 8))
        os.replace(partial, os.path.join(_api.folder, name))


def before(step: int | None) -> None:
    """None is the job's end."""
    global _window
    try:
        if _window is None:
            if step is not None and step in _steps and (_ranks is None or _rank() in _ranks):
                _open(step)
        elif step is None or step not in _steps:
            (profiler, first, process), _window = _window, None
            if process == os.getpid():
                _close(profiler, first)
    except Exception as error:
        _api.warn(f"compute kernels are not traced: {error}")
