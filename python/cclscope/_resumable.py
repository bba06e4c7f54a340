"""Wraps coroutines and generators, so that a context manager is entered each time that they run and left in between."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import AsyncGenerator, Generator
from contextlib import AbstractContextManager
from typing import Any, Callable

from . import _compiler

Context = AbstractContextManager[None]
AnyFunction = Callable[..., Any]


@_compiler.only_calls_compiled
@types.coroutine
def _drive(resumable: Any, context: Context) -> Generator[Any, Any, Any]:
    """Do what `yield from resumable` does, with `context` around each resumption."""
    resume, sent = resumable.send, None
    while True:
        try:
            with context:
                # The list lets go of the item as it is yielded. A variable would keep a large tensor alive.
                items = [resume(sent)]
        except StopIteration as stop:
            return stop.value
        finally:
            sent = None
        try:
            sent = yield items.pop()
            resume = resumable.send
        except BaseException as error:
            resume, sent = resumable.throw, error


def _start(generator: AsyncGenerator[Any, Any]) -> Any:
    """The wrapper closes the generator. The event loop must not learn of it, or the two would close it at once."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _of_generator(function: AnyFunction, new_context: Callable[[], Context]) -> AnyFunction:
    @_compiler.only_calls_compiled
    def inside(*arguments: object, **keywords: object) -> Generator[Any, Any, Any]:
        if _compiler.is_tracing():
            _compiler.warn_of_traced_spans()
            return (yield from function(*arguments, **keywords))
        return (yield from _drive(function(*arguments, **keywords), new_context()))

    return inside


def _of_coroutine(function: AnyFunction, new_context: Callable[[], Context]) -> AnyFunction:
    @_compiler.only_calls_compiled
    async def inside(*arguments: object, **keywords: object) -> Any:
        return await _drive(function(*arguments, **keywords), new_context())

    return inside


def _of_async_generator(function: AnyFunction, new_context: Callable[[], Context]) -> AnyFunction:
    @_compiler.only_calls_compiled
    async def inside(*arguments: object, **keywords: object) -> AsyncGenerator[Any, Any]:
        generator = function(*arguments, **keywords)
        context = new_context()
        advance = _start(generator)
        while True:
            try:
                items = [await _drive(advance, context)]
            except StopAsyncIteration:
                return
            try:
                advance = generator.asend((yield items.pop()))
            except BaseException as error:
                advance = generator.athrow(error)

    return inside


def wrapper(function: AnyFunction, new_context: Callable[[], Context]) -> AnyFunction | None:
    """Return a function of the same kind as `function`, or None if that is a plain one. Each call gets a new context."""
    if inspect.iscoroutinefunction(function):
        return _of_coroutine(function, new_context)
    if inspect.isasyncgenfunction(function):
        return _of_async_generator(function, new_context)
    if inspect.isgeneratorfunction(function):
        inside = _of_generator(function, new_context)
        flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
        return types.coroutine(inside) if flags & inspect.CO_ITERABLE_COROUTINE else inside
    return None
