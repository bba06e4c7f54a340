"""DeepSpeed's pipeline engine, under the names that Megatron's spans have."""

from __future__ import annotations

import collections
import functools
from typing import Any

from .. import _steps
from .._api import warn
from .._imports import Hooks
from .._spans import Span, span, tag
from . import groups
from .wrapping import Arguments, wrap, wrapped

# These come once for each microbatch.
PASSES = {
    "ForwardPass": "forward-compute",
    "BackwardPass": "backward-compute",
    "SendActivation": "forward-send",
    "RecvActivation": "forward-recv",
    "SendGrad": "backward-send",
    "RecvGrad": "backward-recv",
}
OTHERS = {
    "ReduceTiedGrads": "embedding-grads-all-reduce",
    "ReduceGrads": "grad-all-reduce",
    "OptimizerStep": "optimizer",
}

_microbatches: collections.Counter[str] = collections.Counter()


@functools.lru_cache(maxsize=1)
def _label(grid: Any) -> None:
    tag(tp=grid.get_slice_parallel_rank(), pp=grid.get_pipe_parallel_rank(), dp=grid.get_data_parallel_rank())


def _made(arguments: Arguments, result: object) -> None:
    grid = arguments["self"]
    for role, words in (("mp", "model"), ("tp", "slice"), ("pp", "pipe"), ("dp", "data")):
        groups.tell(getattr(grid, f"get_{words}_parallel_group")(), role)


def _batch(name: str, arguments: Arguments) -> Span:
    _microbatches.clear()
    if name != "evaluation":
        _steps.begin(_steps.FRAMEWORK)
    _label(arguments["self"].grid)
    return span(name)


def _pass(name: str, arguments: Arguments) -> Span:
    _microbatches[name] += 1
    return span(name, microbatch=_microbatches[name] - 1)


def _engine(module: Any) -> None:
    wrap(module, "PipelineEngine.train_batch", "train-batch", functools.partial(_batch, "train-batch"))
    wrap(module, "PipelineEngine.eval_batch", "evaluation", functools.partial(_batch, "evaluation"))
    table = module.PipelineEngine._INSTRUCTION_MAP
    kinds = {kind.__name__: kind for kind in table}
    for instruction, name in {**PASSES, **OTHERS}.items():
        if instruction in kinds:
            kind = kinds[instruction]
            table[kind] = wrapped(table[kind], name, functools.partial(_pass, name) if instruction in PASSES else None)
        else:
            warn(f"there are no {name} spans: this version of DeepSpeed has no {instruction}")


HOOKS: Hooks = {
    "deepspeed.runtime.pipe.engine": _engine,
    "deepspeed.runtime.pipe.topology": lambda module: wrap(
        module, "PipelineParallelGrid.__init__", "process groups", after=_made
    ),
}
