"""torch.distributed, at the methods that all its functions end in.

NCCL's operations are recorded by the runtime, and only get their group's role and their streams' waits here. Those of
other back ends, such as gloo, are recorded here: from the call until the job has waited for it.
"""

from __future__ import annotations

import functools
import os
import time
import weakref
from typing import Any, Callable

from .. import _api, _compiler
from .._api import api
from .._imports import Hooks
from .._spans import NOTHING, span, tag
from . import datatypes, groups, waits
from .wrapping import thread

BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, SEND, RECV, ALL_TO_ALL, SCATTER, GATHER = range(10)
# Each operation's methods, in any release, and which argument has one rank's tensors.
METHODS = (
    (BROADCAST, "broadcast", 0),
    (REDUCE, "reduce", 0),
    (ALL_GATHER, "allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced", 1),
    (ALL_GATHER, "all_gather_single all_gather_single_coalesced", 1),
    (REDUCE_SCATTER, "reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced", 0),
    (REDUCE_SCATTER, "reduce_scatter_single reduce_scatter_single_coalesced", 0),
    (ALL_REDUCE, "allreduce allreduce_coalesced barrier", 0),
    (SEND, "send", 0),
    (RECV, "recv", 0),
    (ALL_TO_ALL, "alltoall alltoall_base all_to_all_single", 1),
    (SCATTER, "scatter", 0),
    (GATHER, "gather", 1),
)
METRICS = {ALL_REDUCE: "allreduce", ALL_GATHER: "allgather", REDUCE_SCATTER: "reducescatter", ALL_TO_ALL: "alltoall"}

ENDED_BY_NOW, ENDED_NOW, END_UNKNOWN = range(3)

# By the id of its work: the call, its start, and a reference that tells when the job drops the work.
_pending: dict[int, tuple[Any, int, object]] = {}


def _dropped(key: int, reference: object) -> None:
    pending = _pending.pop(key, None)
    if pending and api is not None:
        api.call_done(pending[0], pending[1], END_UNKNOWN)


class _Group:
    def __init__(self, c10d: Any, group: Any) -> None:
        self.find_role(group)
        self.size = group.size()
        self.backend = str(c10d.get_backend(group))
        self.ranks = c10d.get_process_group_ranks(group)
        self.handle = 0

    def find_role(self, group: Any) -> None:
        self.role = groups.role_of(group)
        self.key = _api.key(self.role) if self.role else 0

    def open(self, group: Any) -> int:
        if not self.handle and api is not None:
            name = _api.text(f"torch.distributed {self.backend}")
            number = groups.comm_id(group.group_name, self.ranks)
            self.handle = api.comm_open(_api.CommInfo(number, group.rank(), self.size, _api.HOST, 0, name), None)
        return self.handle


_groups: weakref.WeakKeyDictionary[Any, _Group] = weakref.WeakKeyDictionary()


def _known(c10d: Any, group: Any) -> _Group:
    if group not in _groups:
        if not _groups:
            tag(rank=c10d.get_rank())
        _groups[group] = _Group(c10d, group)
    if group in groups.changed:
        groups.changed.discard(group)
        _groups[group].find_role(group)
    return _groups[group]


def _describe(known: _Group, op: int, arguments: tuple[Any, ...], tensors: list[Any]) -> _api.CallInfo:
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    peer = arguments[1] if op in (SEND, RECV) else getattr(arguments[-1] if arguments else None, "rootRank", -1)
    return _api.CallInfo(
        size // known.size if op == ALL_TO_ALL else size,
        1,
        datatypes.number(tensors[0].dtype if tensors else None),
        op,
        peer,
    )


def _method(c10d: Any, real: Callable[..., Any], op: int, index: int) -> Callable[..., Any]:
    @functools.wraps(real)
    @_compiler.runs_eagerly
    def inside(group: Any, *arguments: Any, **keywords: Any) -> Any:
        if _compiler.is_tracing():
            return real(group, *arguments, **keywords)
        try:
            known, given = _known(c10d, group), arguments[index] if len(arguments) > index else []
            tensors = [
                each for each in (given if isinstance(given, (list, tuple)) else [given]) if hasattr(each, "numel")
            ]
            is_nccl = "nccl" in known.backend and (tensors[0].is_cuda if tensors else "gloo" not in known.backend)
            # With tags, receives need not come in the order of their sends.
            is_numbered = op not in (SEND, RECV) or not any(arguments[2:3])
            info = _describe(known, op, arguments, tensors) if known.size > 1 and is_numbered and not is_nccl else None
            handle = known.open(group) if info else 0
            is_named = (
                known.size > 1
                and known.role in ("tp", "cp", "ep")
                and op in METRICS
                and "layernorm-grads-all-reduce" not in thread.inside
            )
            metric = span(f"{known.role}-{METRICS[op]}", stream=False) if is_named else NOTHING
        except Exception as error:
            _api.warn(f"an operation of torch.distributed is not recorded: {type(error).__name__} in {real.__name__}")
            return real(group, *arguments, **keywords)
        assert api is not None
        with metric:
            call, start = _api.Call(), time.monotonic_ns()
            api.role(known.key)
            if info:
                api.call_begin(handle, info, call)
            device = waits.begin_operation(tensors) if is_nccl else None
            work = None
            try:
                work = real(group, *arguments, **keywords)
            finally:
                if device is not None:
                    waits.end_operation(device, work)
                api.call_end(call)
                api.role(thread.role)
            if info and work is not None:
                _pending[id(work)] = call, start, weakref.ref(work, functools.partial(_dropped, id(work)))
                # Its caller is about to.
                if is_named and getattr(arguments[-1] if arguments else None, "asyncOp", True) is False:
                    work.wait()
            return work

    return inside


def _wait(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    @_compiler.runs_eagerly
    def wait(work: Any, *arguments: Any, **keywords: Any) -> Any:
        if _compiler.is_tracing():
            return real(work, *arguments, **keywords)
        waits.wait_for_work(work)
        pending = _pending.pop(id(work), None)
        if pending is None or api is None:
            return real(work, *arguments, **keywords)
        (call, start, _), waited_from = pending, time.monotonic_ns()
        result = real(work, *arguments, **keywords)
        end = time.monotonic_ns()
        # If the job was away for most of the time, it may have ended long before.
        api.call_done(call, start, ENDED_NOW if end - waited_from >= waited_from - start else ENDED_BY_NOW)
        return result

    return wait


def _hook(c10d: Any) -> None:
    for op, names, index in METHODS:
        for name in names.split():
            if hasattr(c10d.ProcessGroup, name):
                setattr(c10d.ProcessGroup, name, _method(c10d, getattr(c10d.ProcessGroup, name), op, index))
    c10d.Work.wait = _wait(c10d.Work.wait)
    if hasattr(c10d.ProcessGroup, "_end_coalescing"):
        c10d.ProcessGroup._end_coalescing = waits.end_of_batch(c10d.ProcessGroup._end_coalescing)


HOOKS: Hooks = {"torch.distributed.distributed_c10d": _hook}


# A child's copies are not its own to report.
os.register_at_fork(after_in_child=_pending.clear)
