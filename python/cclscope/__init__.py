"""Spans from Python, for cclscope's timeline and report. Unless the job is being profiled, they do nothing.

`load` reads what was recorded.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _api, _exits
from ._compute import trace_compute
from ._spans import Span, span, tag
from ._steps import step

__all__ = [
    "Error",
    "Finding",
    "Profile",
    "Span",
    "Unchecked",
    "WhatIf",
    "hook",
    "load",
    "span",
    "step",
    "tag",
    "trace_compute",
]

if TYPE_CHECKING:
    from ._profile import Error, Finding, Profile, Unchecked, WhatIf, load
else:

    def __getattr__(name: str) -> object:
        """Import the reading half on its first use, so that a training job doesn't pay for it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _profile

        return getattr(_profile, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


if _api.api is not None:
    _exits.install(_api.api.flush)


def hook() -> None:
    """Record what `cclscope run --hooks` does, whether the frameworks are imported before this or after."""
    if _api.api is not None:
        from ._hooks import install

        install()
