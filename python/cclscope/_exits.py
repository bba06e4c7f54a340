"""Writes out what was recorded before a process ends without running its exit handlers."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

from ._imports import when_imported


def _flushing_first(function: Callable[..., Any], flush: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def inside(*arguments: object, **keywords: object) -> object:
        flush()
        return function(*arguments, **keywords)

    return inside


def _hook_pool(pool: Any, flush: Callable[[], None]) -> None:
    """`with Pool()` kills its workers once it has their results, so a worker flushes before it sends each."""
    real = pool.worker

    @functools.wraps(real)
    def worker(tasks: Any, results: Any, *arguments: object, **keywords: object) -> object:
        # A ThreadPool has queues of another module's.
        if type(results).__module__.startswith("multiprocessing."):
            results.put = _flushing_first(results.put, flush)
        return real(tasks, results, *arguments, **keywords)

    pool.worker = worker


def install(flush: Callable[[], None]) -> None:
    # All forked children of multiprocessing leave through this, those of concurrent.futures and data loaders too.
    os._exit = _flushing_first(os._exit, flush)
    when_imported({"multiprocessing.pool": functools.partial(_hook_pool, flush=flush)})
