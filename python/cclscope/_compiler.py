"""Keeps spans and hooks out of the way of torch.compile.

Its tracer, Dynamo, meets our code in two ways. It inlines what a compiled function calls: there `is_tracing()` is
true, and our code must add nothing to the graph or to its guards. And after a graph break it is offered each Python
frame that runs: ours are marked, so that it lets them run as they are and they still record.
"""

from __future__ import annotations

import atexit
import sys
import weakref
from types import CodeType
from typing import Any, Callable, TypeVar

from ._api import warn
from ._imports import when_imported

Function = TypeVar("Function", bound=Callable[..., Any])

# Each marked function's code, and whether Dynamo is to leave what it calls alone too.
_marked: dict[CodeType, bool] = {}
_dynamo: Any = None
_wrapper_codes: weakref.WeakKeyDictionary[CodeType, CodeType] = weakref.WeakKeyDictionary()
# The spans of the hooks that Dynamo has inlined, and that have not run since.
traced_hooks: set[str] = set()


def is_tracing() -> bool:
    """PyTorch's own function replaces this once Dynamo is imported, so always call it through this module."""
    return False


def _skip(dynamo: Any, code: CodeType, with_callees: bool) -> None:
    frames = dynamo.eval_frame
    if with_callees and hasattr(frames, "set_code_exec_strategy"):
        skip = dynamo.types.FrameAction.SKIP
        frames.set_code_exec_strategy(code, dynamo.types.FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(code)


def _mark(function: Function, with_callees: bool) -> Function:
    if function.__code__ not in _marked:
        _marked[function.__code__] = with_callees
        if _dynamo is not None:
            _skip(_dynamo, function.__code__, with_callees)
    return function


def runs_eagerly(function: Function) -> Function:
    """Dynamo compiles neither a frame of this function, nor anything that such a frame calls."""
    return _mark(function, with_callees=True)


def only_calls_compiled(function: Function) -> Function:
    """Dynamo compiles no frame of this function, but it still compiles the job's code that such a frame calls."""
    return _mark(function, with_callees=False)


def with_own_cache(wrapper: Function, function: object) -> Function:
    """Dynamo limits the compilations of each code object, so different functions' wrappers must not share one."""
    code = getattr(function, "__code__", None)
    copy = wrapper.__code__.replace()
    wrapper.__code__ = _wrapper_codes.setdefault(code, copy) if isinstance(code, CodeType) else copy
    return wrapper


def warn_of_traced_spans() -> bool:
    """Dynamo runs this as it traces, and keeps only the result."""
    warn("spans, steps and tags inside code that torch.compile traces are not recorded: put them around its call")
    return True


def note_traced_hook(what: str) -> bool:
    """Dynamo runs this as it traces. After a graph break it drops that trace, so it is too early to warn."""
    traced_hooks.add(what)
    return True


@atexit.register
def warn_of_traced_hooks() -> None:
    while traced_hooks:
        warn(f"there are no {traced_hooks.pop()} spans where torch.compile has made that call part of its graph")


def _on_import(dynamo: Any) -> None:
    global _dynamo, is_tracing
    # The first is public from PyTorch 2.3 on.
    compiler = getattr(sys.modules["torch"], "compiler", None)
    is_tracing = getattr(compiler, "is_dynamo_compiling", None) or dynamo.is_compiling
    dynamo.assume_constant_result(warn_of_traced_spans)
    dynamo.assume_constant_result(note_traced_hook)
    for code, with_callees in _marked.items():
        _skip(dynamo, code, with_callees)
    _dynamo = dynamo


when_imported({"torch._dynamo": _on_import})
