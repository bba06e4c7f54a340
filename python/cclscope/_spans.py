"""Spans, and tags."""

from __future__ import annotations

import ctypes
import functools
import json
import sys
from typing import Any, Callable, TypeVar, cast

from . import _api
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


def _stream_of(stream: Any) -> tuple[int, int] | None:
    torch: Any = sys.modules.get("torch")
    backend = _api.HIP if getattr(getattr(torch, "version", None), "hip", None) else _api.CUDA
    try:
        if stream is None:
            # It isn't in a forked child, such as a data loader.
            if not torch.cuda.is_initialized():
                return None
            stream = torch.cuda.current_stream()
            # A thread that has chosen no GPU has the first, where a stamp would make a context.
            if not torch._C._cuda_hasPrimaryContext(stream.device_index):
                return None
        return backend, int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    except Exception as error:
        _api.warn(f"spans are timed on the host alone, since their stream is unknown: {error}")
        return None


if api is not None:
    _begin, _end, _tags, _stream_end = api.host_begin, api.host_end, api.span_tags, api.stream_end
    _stream_begin = api.stream_begin
    # Without the types of their arguments these take half as long. A key is passed as a C int.
    _begin.argtypes = _end.argtypes = _tags.argtypes = None
    _NO_BYTES = ctypes.c_uint64(0)
_modules = sys.modules


class _Recorded(Span):
    __slots__ = ("_key", "_stream", "_tags")

    def __init__(self, key: int, tags: bytes | None, stream: object) -> None:
        self._key, self._tags, self._stream = key, tags, stream

    def __enter__(self) -> None:
        _begin(self._key)
        if self._tags:
            _tags(self._tags)
        stream = self._stream
        if getattr(_modules.get("torch.cuda"), "_initialized", False) if stream is None else stream is not False:
            found = _stream_of(stream)
            if found:
                _on_streams.add(True)
                _stream_begin(*found)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if _on_streams:
            _stream_end()
        _end(_NO_BYTES)

    def __call__(self, function: Function) -> Function:
        enter = self.__enter__

        @functools.wraps(function)
        def inside(*arguments: object, **keywords: object) -> object:
            enter()
            try:
                return function(*arguments, **keywords)
            finally:
                if _on_streams:
                    _stream_end()
                _end(_NO_BYTES)

        return cast(Function, inside)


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


def span(name: str, /, *, stream: object = None, **tags: object) -> Span:
    """A span on the calling thread, and on `stream`: by default PyTorch's current one, and none if it is False."""
    if api is None:
        return NOTHING
    if stream is None and not tags:
        return _plain.get(name) or _make(name, stream, tags)
    if stream is None and len(tags) == 1:
        ((label, number),) = tags.items()
        if type(number) is int:
            return _numbered.get((name, label, number)) or _number(name, label, number)
    return _make(name, stream, tags)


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


def tag(**tags: object) -> None:
    """Label this rank. The report takes `pp` as its pipeline stage."""
    if api is not None:
        api.rank_tags(_as_json(tags))
