"""Training steps."""

from __future__ import annotations

from . import _compiler, _compute, _graphs, _streams
from ._api import api

# Who may begin steps. A later one here, once heard, silences those before it.
OPTIMIZER, FRAMEWORK, USER = range(3)

_source = OPTIMIZER
_next = 0


def begin(source: int, number: int | None = None) -> None:
    global _source, _next
    if api is None or source < _source:
        return
    if _graphs.defer_step(source):
        return
    _compiler.warn_of_traced_hooks()
    if source > _source:
        # What an earlier source began last is this step.
        _source, _next = source, max(_next - 1, 0)
    number = _next if number is None else max(int(number), 0)
    _next = number + 1
    _compute.before(number)
    stream = _streams.find()
    if stream is None:
        api.step(number)
    else:
        api.step_on_stream(number, *stream)


def has_begun() -> bool:
    return _next > 0


def end_with_optimizer() -> None:
    """The step that ends is step 0, even if nothing marked its beginning."""
    begin(OPTIMIZER, None if has_begun() else 1)


class _Steps:
    """`step` is a method for the reason that `span` is one: its number must cause no recompilation."""

    @_compiler.runs_eagerly
    def step(self, number: int | None = None) -> None:
        """Begin a training step, which lasts until the next. By default they count from 0."""
        if _compiler.is_tracing():
            _compiler.warn_of_traced_spans()
        else:
            begin(USER, number)


step = _Steps().step
