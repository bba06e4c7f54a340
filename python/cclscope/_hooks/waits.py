"""The waits between GPU streams that a job asks for in Python. The hooks only read handles, and call no driver."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from typing import Any, Callable, NamedTuple

from .. import _compiler
from .._api import api, warn
from .._imports import Hooks

# The attribute of a torch.cuda.Event that holds the runtime's number for its latest record, or 0.
NUMBER = "_cclscope_record"
# A job that never waits for its operations must not pile their ends up.
MOST_ENDS = 4096


class _Stream(NamedTuple):
    device: int
    handle: int


class End(NamedTuple):
    """The event after an operation that ran on its process group's own stream."""

    device: int
    event: int


class _Thread(threading.local):
    # That of the thread's latest operation, if the operation returned no work. A batch of them returns one for all.
    unclaimed: End | None = None


_thread = _Thread()
# By the id of its work. The weak reference in each removes it when the job drops the work.
_ends: dict[int, tuple[End, object]] = {}


def _current_stream(device: int | None = None) -> _Stream | None:
    torch: Any = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    index = torch._C._cuda_getDevice() if device is None else device
    return _Stream(index, torch._C._cuda_getCurrentRawStream(index))


def _stream_of(stream: Any) -> _Stream | None:
    if stream is None:
        return _current_stream()
    # A plain torch.Stream doesn't tell its handle.
    return _Stream(stream.device_index, stream.cuda_stream) if hasattr(stream, "cuda_stream") else None


def _warn_of(error: Exception) -> None:
    warn(f"the waits between streams are not recorded: {type(error).__name__} in the hooks for this version")


def begin_operation(tensors: list[Any]) -> int | None:
    """Before an operation over NCCL. Return its GPU if `end_operation` must follow."""
    _thread.unclaimed = None
    try:
        stream = _current_stream(tensors[0].get_device() if tensors else None)
        return stream.device if api is not None and stream and api.handover_begin(*stream) else None
    except Exception as error:
        _warn_of(error)
        return None


def end_operation(device: int, work: Any) -> None:
    event = api.handover_end() if api is not None else 0
    _thread.unclaimed = End(device, event) if event else None
    _claim(work)


def _forget(key: int, reference: object) -> None:
    _ends.pop(key, None)


def _claim(work: Any) -> None:
    end = _thread.unclaimed
    if end is None or work is None or len(_ends) >= MOST_ENDS:
        return
    _thread.unclaimed = None
    try:
        _ends[id(work)] = end, weakref.ref(work, functools.partial(_forget, id(work)))
    except TypeError as error:
        _warn_of(error)


def wait_for_work(work: Any) -> None:
    """`Work.wait` has the current stream wait for the operation."""
    known = _ends.get(id(work))
    if known is None or api is None:
        return
    end = known[0]
    try:
        stream = _current_stream(end.device)
        if stream:
            api.event_wait(*stream, end.event)
    except Exception as error:
        _warn_of(error)


def end_of_batch(real: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `ProcessGroup._end_coalescing`, whose work stands for all operations of the batch."""

    @functools.wraps(real)
    @_compiler.runs_eagerly
    def inside(*arguments: Any, **keywords: Any) -> Any:
        work = real(*arguments, **keywords)
        if not _compiler.is_tracing():
            _claim(work)
        return work

    return inside


def _recorded(event: Any, stream: Any) -> None:
    setattr(event, NUMBER, 0)
    found = _stream_of(stream)
    if found and api is not None:
        setattr(event, NUMBER, api.event_record(*found))


def _awaited(event: Any, stream: Any) -> None:
    number = getattr(event, NUMBER, 0)
    found = _stream_of(stream) if number else None
    if found and api is not None:
        api.event_wait(*found, number)


def _event_method(real: Callable[..., Any], tell: Callable[[Any, Any], None]) -> Callable[..., Any]:
    @functools.wraps(real)
    @_compiler.runs_eagerly
    def inside(event: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = real(event, *arguments, **keywords)
        if not _compiler.is_tracing():
            try:
                tell(event, arguments[0] if arguments else keywords.get("stream"))
            except Exception as error:
                _warn_of(error)
        return result

    return inside


def _hook(streams: Any) -> None:
    # `Stream.wait_stream`, `Stream.wait_event` and `Stream.record_event` all end in these two.
    streams.Event.record = _event_method(streams.Event.record, _recorded)
    streams.Event.wait = _event_method(streams.Event.wait, _awaited)


HOOKS: Hooks = {"torch.cuda.streams": _hook}
