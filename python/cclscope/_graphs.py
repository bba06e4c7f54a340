"""What ran while PyTorch captured a CUDA graph. The graph's replays run no Python, and so no hook."""

from __future__ import annotations

import dataclasses
import sys
import threading
import weakref
from typing import Any

from ._api import warn


@dataclasses.dataclass
class _Capture:
    spans: set[str] = dataclasses.field(default_factory=set)
    # Who began a step during the capture, as `_steps` numbers them.
    step_source: int | None = None
    # The streams that end in a kernel of ours. CUDA refuses a graph unless its own stream has waited for those.
    loose_streams: set[Any] = dataclasses.field(default_factory=set)


class _Thread(threading.local):
    capture: _Capture | None = None


_thread = _Thread()
_captures: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()
# By the thread that began it.
_open_captures: dict[int, _Capture] = {}


def begin_capture(graph: object) -> None:
    _thread.capture = _captures[graph] = _open_captures[threading.get_ident()] = _Capture()


def end_capture() -> None:
    """Just before the capture ends, while its stream is the current one."""
    _thread.capture = None
    capture = _open_captures.pop(threading.get_ident(), None)
    while capture and capture.loose_streams:
        _join(capture.loose_streams.pop())


def _join(stream: Any) -> None:
    cuda: Any = sys.modules["torch"].cuda
    with cuda.stream(stream):
        if not cuda.is_current_stream_capturing():
            return
    cuda.current_stream().wait_event(stream.record_event())


def join_at_end(stream: Any) -> bool:
    """Have the graph that is being captured end only after this stream's work. Return whether that is possible.

    Other threads may add to a capture, so it is known only if it is the process's only one.
    """
    captures = list(_open_captures.values())
    if len(captures) == 1:
        captures[0].loose_streams.add(stream)
    return len(captures) == 1


def note_span(name: str) -> None:
    if _thread.capture is not None:
        _thread.capture.spans.add(name)


def defer_step(source: int) -> bool:
    """Return whether a graph is being captured. The step's work is then done by each replay, and not now."""
    if _thread.capture is not None:
        _thread.capture.step_source = max(source, _thread.capture.step_source or 0)
    return _thread.capture is not None


def step_source(graph: object) -> int | None:
    return _captures[graph].step_source if graph in _captures else None


def warn_of_lost_spans(graph: object) -> None:
    if graph in _captures and _captures[graph].spans:
        names = ", ".join(sorted(_captures[graph].spans))
        _captures[graph].spans.clear()
        warn(f"a CUDA graph's replays run no Python, so they lack the spans that its capture had: {names}")
