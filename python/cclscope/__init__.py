"""Spans from Python, for cclscope's timeline and report. Unless the job is being profiled, all of this does nothing."""

from __future__ import annotations

from . import _api, _exits
from ._compute import trace_compute
from ._spans import Span, span, tag
from ._steps import step

__all__ = ["Span", "hook", "span", "step", "tag", "trace_compute"]

if _api.api is not None:
    _exits.install(_api.api.flush)


def hook() -> None:
    """Record Megatron, DeepSpeed and torch.distributed, whether they are imported before this or after."""
    if _api.api is not None:
        from ._hooks import install

        install()
