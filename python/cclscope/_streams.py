"""The GPU stream on which a span or a step is timed."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from . import _api


class Stream(NamedTuple):
    backend: int
    handle: int


def backend() -> int:
    return _api.HIP if getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None) else _api.CUDA


def find(stream: Any = None) -> Stream | None:
    """`stream` is a stream object or its handle. None stands for PyTorch's current stream, if it has one."""
    torch: Any = sys.modules.get("torch")
    try:
        if stream is None:
            # CUDA is not initialised in a forked child, such as a data loader.
            if "torch.cuda" not in sys.modules or not torch.cuda.is_initialized():
                return None
            stream = torch.cuda.current_stream()
            # A thread that has chosen no GPU has the first, where timing would make a context.
            if not torch._C._cuda_hasPrimaryContext(stream.device_index):
                return None
        return Stream(backend(), int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))))
    except Exception as error:
        _api.warn(f"spans and steps are timed on the host alone, since their stream is unknown: {error}")
        return None
