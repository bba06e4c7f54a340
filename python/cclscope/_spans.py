"""Spans, and tags."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import sys
import threading
from typing import Any, Callable, TypeVar, cast

from . import _api, _compiler, _resumable, _streams
from ._api import api

Function = TypeVar("Function", bound=Callable[..., Any])
# Each name stays in memory, so names that are made up as the job runs become tags.
MOST_NAMES = 4096


class Span:
    """What `span` returns: a context manager and a decorator. It may be used again, and by several threads."""

    __slots__ = ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: Function) -> Function:
        return function


def _as_json(tags: dict[str, object]) -> bytes:
    # Only a plain value is looked into: a tensor's text would wait for the GPU.
    def plain(value: object) -> object:
        if isinstance(value, float):
            return value if value - value == 0 else str(value)
        return value if value is None or isinstance(value, (str, int)) else f"<{type(value).__name__}>"

    return json.dumps({name: plain(value) for name, value in tags.items()}, separators=(",", ":")).encode()


if api is not None:
    _begin, _end, _tags, _stream_end = api.host_begin, api.host_end, api.span_tags, api.stream_end
    _stream_begin = api.stream_begin
    # Without the types of their arguments these take half as long. A key is passed as a C int.
    _begin.argtypes = _end.argtypes = _tags.argtypes = None
    _NO_BYTES = ctypes.c_uint64(0)
_modules = sys.modules


class _Thread(threading.local):
    def __init__(self) -> None:
        # Innermost last, as the runtime has them.
        self.open_spans: list[Span] = []


_thread = _Thread()


class _Recorded(Span):
    __slots__ = ("_key", "_stream", "_tags")

    def __init__(self, key: int, tags: bytes | None, stream: object) -> None:
        self._key, self._tags, self._stream = key, tags, stream

    @_compiler.runs_eagerly
    def __enter__(self) -> None:
        _thread.open_spans.append(self)
        _begin(self._key)
        if self._tags:
            _tags(self._tags)
        stream = self._stream
        if getattr(_modules.get("torch.cuda"), "_initialized", False) if stream is None else stream is not False:
            found = _streams.find(stream)
            if found:
                _on_streams.add(True)
                _stream_begin(*found)

    @_compiler.runs_eagerly
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        open_spans = _thread.open_spans
        if open_spans and open_spans[-1] is self:
            open_spans.pop()
            if _on_streams:
                _stream_end()
            _end(_NO_BYTES)
        elif self in open_spans:
            self._end_out_of_order()

    def _end_out_of_order(self) -> None:
        """Interleaved tasks and generators end spans in any order, but the runtime can end only the innermost."""
        later = _suspend(max(depth for depth, each in enumerate(_thread.open_spans) if each is self))[1:]
        _resume(later)

    def __call__(self, function: Function) -> Function:
        if _compiler.is_tracing():
            _compiler.warn_of_traced_spans()
            return function
        inside = _resumable.wrapper(function, lambda: _Task(self)) or self._wrapper(function)
        return cast(Function, functools.wraps(function)(inside))

    def _wrapper(self, function: Callable[..., Any]) -> Callable[..., Any]:
        enter, leave = self.__enter__, self.__exit__

        def inside(*arguments: object, **keywords: object) -> object:
            if _compiler.is_tracing():
                _compiler.warn_of_traced_spans()
                return function(*arguments, **keywords)
            enter()
            try:
                return function(*arguments, **keywords)
            finally:
                leave(None, None, None)

        return _compiler.with_own_cache(inside, function)


def _suspend(depth: int) -> list[Span]:
    """End all but the thread's `depth` outermost spans, and return those that were ended."""
    ended = _thread.open_spans[depth:]
    for each in reversed(ended):
        each.__exit__(None, None, None)
    return ended


def _resume(spans: list[Span]) -> None:
    for each in spans:
        each.__enter__()


class _Task:
    """The spans of a coroutine or a generator. They are open only while it runs, since others run in between."""

    def __init__(self, outermost: Span) -> None:
        self._spans = [outermost]
        self._depth = 0

    @_compiler.runs_eagerly
    def __enter__(self) -> None:
        self._depth = len(_thread.open_spans)
        _resume(self._spans)

    @_compiler.runs_eagerly
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._spans = _suspend(self._depth)


class _Nothing(Span):
    __slots__ = ()


# Functions of C's that do nothing and return nothing true, since those of Python's take three times as long.
for _method in ("__enter__", "__exit__"):
    setattr(_Nothing, _method, staticmethod("".format))

NOTHING: Span = _Nothing()
_plain: dict[str, _Recorded] = {}
# By name, tag and number: those such as a microbatch's, which come again in each step.
_numbered: dict[tuple[str, str, int], _Recorded] = {}
# Empty until a span has been put on a stream.
_on_streams: set[bool] = set()


class _Spans:
    """Some versions of torch.compile specialise on the first argument of each call. A method's is its object, so a
    name that differs from layer to layer causes no recompilation."""

    @_compiler.runs_eagerly
    def span(self, name: str, /, *, stream: object = None, **tags: object) -> Span:
        """A span on this thread, and on `stream`: by default PyTorch's current one, and none if it is False."""
        if _compiler.is_tracing():
            _compiler.warn_of_traced_spans()
            # A graph break inside any other context manager would leave the whole function uncompiled.
            return contextlib.nullcontext()  # type: ignore[return-value]
        if api is None:
            return NOTHING
        if stream is None and not tags:
            return _plain.get(name) or _make(name, stream, tags)
        if stream is None and len(tags) == 1:
            ((label, number),) = tags.items()
            if type(number) is int:
                return _numbered.get((name, label, number)) or _number(name, label, number)
        return _make(name, stream, tags)


span = _Spans().span


def _number(name: str, label: str, number: int) -> Span:
    made = _make(name, None, {label: number})
    return _numbered.setdefault((name, label, number), made) if len(_numbered) < MOST_NAMES else made


def _make(name: str, stream: object, tags: dict[str, object]) -> _Recorded:
    known = _plain.get(name)
    if known is None:
        if len(_plain) >= MOST_NAMES:
            name, tags = "other", {"name": name, **tags}
        known = _plain.get(name) or _plain.setdefault(name, _Recorded(_api.key(str(name)), None, None))
    return _Recorded(known._key, _as_json(tags) if tags else None, stream) if tags or stream is not None else known


@_compiler.runs_eagerly
def tag(**tags: object) -> None:
    """Label this rank. The report takes `pp` as its pipeline stage."""
    if _compiler.is_tracing():
        _compiler.warn_of_traced_spans()
    elif api is not None:
        api.rank_tags(_as_json(tags))
