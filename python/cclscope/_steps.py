"""Training steps."""

from __future__ import annotations

from . import _compute
from ._api import api

# Who may begin steps. A later one here, once heard, silences those before it.
OPTIMIZER, FRAMEWORK, USER = range(3)

_source = OPTIMIZER
_next = 0


def begin(source: int, number: int | None = None) -> None:
    global _source, _next
    if api is None or source < _source:
        return
    if source > _source:
        # What an earlier source began last is this step.
        _source, _next = source, max(_next - 1, 0)
    number = _next if number is None else max(int(number), 0)
    _next = number + 1
    _compute.before(number)
    api.step(number)


def has_begun() -> bool:
    return _next > 0


def step(number: int | None = None) -> None:
    """Begin a training step, which lasts until the next. By default they count from 0."""
    begin(USER, number)
