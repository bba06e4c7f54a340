"""Hooks in other projects' code. One that doesn't fit is left out and named, and none may fail the job."""

from __future__ import annotations

import functools

from .._imports import when_imported
from . import all_reduces, deep_ep, deepspeed, distributed, megatron, pytorch, servers, transformer_engine, waits


@functools.cache
def install() -> None:
    hooked = (distributed, waits, pytorch, megatron, deepspeed, transformer_engine, deep_ep, all_reduces, servers)
    when_imported({name: hook for module in hooked for name, hook in module.HOOKS.items()})
