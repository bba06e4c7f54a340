"""Puts spans around other projects' functions."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from typing import Any, Callable

from .. import _compiler, _graphs
from .._api import warn
from .._spans import NOTHING, Span, span

# A call's arguments, by name.
Arguments = dict[str, Any]


class _Thread(threading.local):
    def __init__(self) -> None:
        # What the hooks' open spans are for.
        self.inside: list[str] = []
        # The key of what the communicators that the thread is making are for, or 0.
        self.role = 0


thread = _Thread()


def no_span(arguments: Arguments) -> Span:
    """The `before` of a hook that only looks at a call."""
    return NOTHING


def wrapped(
    function: Callable[..., Any],
    what: str,
    before: Callable[[Arguments], Span] | None = None,
    after: Callable[[Arguments, Any], None] | None = None,
) -> Callable[..., Any]:
    """By default the span is named `what`. There is none inside another for the same."""
    names = list(inspect.signature(function).parameters)
    has_span = before is not no_span

    @_compiler.runs_eagerly
    def guarded(part: Callable[..., Any], *arguments: object) -> Any:
        try:
            return part(*arguments)
        except Exception as error:
            warn(f"the hook for {what} doesn't fit this version: {type(error).__name__} in {function.__name__}")
            return NOTHING

    def begin(named: Arguments) -> Span:
        _compiler.traced_hooks.discard(what)
        own = before(named) if before else span(what)
        if own is not NOTHING:
            _graphs.note_span(what)
        return own

    @functools.wraps(function)
    @_compiler.only_calls_compiled
    def inside(*arguments: object, **keywords: object) -> object:
        if _compiler.is_tracing():
            if has_span:
                _compiler.note_traced_hook(what)
            return function(*arguments, **keywords)
        if what in thread.inside:
            return function(*arguments, **keywords)
        named = dict(zip(names, arguments), **keywords)
        with guarded(begin, named):
            thread.inside.append(what)
            try:
                result = function(*arguments, **keywords)
            finally:
                thread.inside.pop()
                # Calls inside this one would have had no span anyway.
                _compiler.traced_hooks.discard(what)
        if after:
            guarded(after, named, result)
        return result

    return inside


def _replace(owner: Any, name: str, new: object) -> None:
    old = getattr(owner, name)
    setattr(owner, name, new)
    if inspect.ismodule(owner):
        # Its project's other modules, and the script, may have taken the name already.
        project = owner.__name__.split(".")[0]
        for other, module in list(sys.modules.items()):
            if other.split(".")[0] in (project, "__main__") and getattr(module, "__dict__", {}).get(name) is old:
                setattr(module, name, new)


def replace_each(module: Any, paths: str, make: Callable[[Callable[..., Any]], object]) -> bool:
    """Replace each of `paths` that the module has: `function`, `Class.method`, or `*.method` in each class of its own.

    Return whether it has any.
    """
    classes = [each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__]
    found = []
    for path in paths.split():
        where, _, name = path.rpartition(".")
        owners = classes if where == "*" else [vars(module).get(where)] if where else [module]
        found += [(owner, name) for owner in owners if owner and inspect.isfunction(vars(owner).get(name))]
    for owner, name in found:
        _replace(owner, name, make(getattr(owner, name)))
    return bool(found)


def wrap(
    module: Any,
    paths: str,
    what: str,
    before: Callable[[Arguments], Span] | None = None,
    after: Callable[[Arguments, Any], None] | None = None,
) -> None:
    if not replace_each(module, paths, lambda function: wrapped(function, what, before, after)):
        warn(f"there are no {what} spans: this version's {module.__name__} has no {' or '.join(paths.split())}")


def wrap_module_call(kind: Any, what: str, before: Callable[[Arguments], Span]) -> None:
    """Wrap the calls of a class of PyTorch modules, with their own forward hooks.

    torch.compile decides how to compile a module by the file that its `forward` is in, so that must stay as it is.
    """

    def __call__(self: Any, /, *arguments: object, **keywords: object) -> object:
        return super(kind, self).__call__(*arguments, **keywords)

    kind.__call__ = wrapped(_compiler.only_calls_compiled(__call__), what, before)
