"""Hooks in other projects' code. One that doesn't fit is left out and named, and none may fail the job."""

from __future__ import annotations

import functools

from .._imports import when_imported
from . import deepspeed, distributed, megatron, pytorch, transformer_engine


@functools.cache
def install() -> None:
    when_imported(
        {**distributed.HOOKS, **pytorch.HOOKS, **megatron.HOOKS, **deepspeed.HOOKS, **transformer_engine.HOOKS}
    )
