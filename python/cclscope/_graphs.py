"""What ran while PyTorch captured a CUDA graph. The graph's replays run no Python, and so no hook."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from typing import Any

from ._api import warn


@dataclasses.dataclass
class _Capture:
    spans: set[str] = dataclasses.field(default_factory=set)
    # Who began a step during the capture, as `_steps` numbers them.
    step_source: int | None = None


class _Thread(threading.local):
    capture: _Capture | None = None


_thread = _Thread()
_captures: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()


def begin_capture(graph: object) -> None:
    _thread.capture = _captures[graph] = _Capture()


def end_capture() -> None:
    _thread.capture = None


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
