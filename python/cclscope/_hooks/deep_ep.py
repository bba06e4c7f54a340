"""DeepEP's dispatch and combine: `Buffer` of V1, with its low-latency forms, and `ElasticBuffer` of V2."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any, Callable, NamedTuple

from .. import _api, _compiler, _graphs
from .._api import warn
from .._imports import Hooks
from .._spans import span
from . import datatypes, launches
from .launches import LAUNCHED, REFUSED, TIMED_OUT, Caller, Communicator, Launch, Library
from .wrapping import Arguments

DISPATCH, COMBINE = 240, 241
NAMES = {DISPATCH: "dispatch", COMBINE: "combine"}
WHAT = "DeepEP"
# In the errors of V1 and V2, when the host has given up waiting for the peers' counts.
TIMEOUT_WORDS = ("timeout", "CPU wait")

_library = Library(lambda: f"DeepEP{launches.version_of('deep_ep')}", "ep")


class _Routed(NamedTuple):
    """What the host learnt in the dispatch that made a handle."""

    own: int
    received: int
    # For each of the rank's experts. It is empty if the host didn't wait for the counts.
    for_experts: tuple[int, ...]


# By the id of a handle's anchor. The weak reference in each removes it when the job drops the handle.
_routes: dict[int, tuple[_Routed, object]] = {}


def _anchor(handle: Any) -> Any:
    """V1's handle is a tuple of tensors, and a tuple can have no weak reference."""
    return handle[0] if isinstance(handle, (tuple, list)) else handle


def _forget(key: int, reference: object) -> None:
    _routes.pop(key, None)


def _remember(handle: Any, routed: _Routed) -> None:
    anchor = _anchor(handle)
    _routes[id(anchor)] = routed, weakref.ref(anchor, functools.partial(_forget, id(anchor)))


def _recall(handle: Any) -> _Routed | None:
    known = _routes.get(id(_anchor(handle)))
    return known[0] if known else None


def _values(tokens: Any) -> Any:
    """Tokens in FP8 come with their scales."""
    return tokens[0] if isinstance(tokens, tuple) else tokens


class _Exchange(Launch):
    """Its size is that of the rank's own tokens, unless the host knows how many the rank was sent."""

    def __init__(self, comm: Communicator, op: int, dtype: Any, hidden: int, own: int) -> None:
        self.token_bytes = hidden * dtype.itemsize
        super().__init__(comm, op, datatypes.number(dtype), own * self.token_bytes)

    def count(self, routed: _Routed | None) -> None:
        # The replays of a graph may be routed differently.
        if routed and routed.for_experts and not launches.is_capturing():
            most = max(routed.for_experts)
            self.size = routed.received * self.token_bytes
            self.tokens = _api.Tokens(
                token_bytes=self.token_bytes,
                own=routed.own,
                received=routed.received,
                for_experts=sum(routed.for_experts),
                busiest_expert=routed.for_experts.index(most),
                for_busiest_expert=most,
            )

    def raised(self, error: BaseException) -> int:
        has_timed_out = isinstance(error, RuntimeError) and any(words in str(error) for words in TIMEOUT_WORDS)
        return TIMED_OUT if has_timed_out else REFUSED


class _FirstDispatch(_Exchange):
    """One that routes, and returns a handle."""

    def returned(self, result: Any) -> int:
        own = self.size // self.token_bytes
        if hasattr(result[3], "recv_src_metadata"):
            handle = result[3]
            received, for_experts = handle.recv_src_metadata.shape[0], handle.num_recv_tokens_per_expert_list
        else:
            handle = result[4]
            received, for_experts = _values(result[0]).shape[0], result[3]
        # Anything else may be on the GPU.
        is_on_host = isinstance(for_experts, list) and all(type(count) is int for count in for_experts)
        routed = _Routed(own, received, tuple(for_experts) if is_on_host else ())
        _remember(handle, routed)
        self.count(routed)
        return LAUNCHED


class _Combine(_Exchange):
    def returned(self, result: Any) -> int:
        if self.tokens is None:
            self.size = result[0].shape[0] * self.token_bytes
        return LAUNCHED


def _move_to_own_stream(launch: Launch, buffer: Any, previous: Any) -> None:
    """Time a launch on DeepEP's stream. That stream first gets the very wait that DeepEP is about to give it."""
    launch.is_timed = False
    if not hasattr(buffer, "get_comm_stream"):
        warn("DeepEP's asynchronous calls have no GPU times: this version doesn't tell its stream")
        return
    cuda: Any = sys.modules["torch"].cuda
    stream = buffer.get_comm_stream()
    if launches.is_capturing() and not _graphs.join_at_end(stream):
        warn("DeepEP's asynchronous calls are recorded in a graph only if torch.cuda.CUDAGraph captures it, by itself")
        return
    if previous is None:
        stream.wait_event(cuda.current_stream().record_event())
    else:
        with cuda.stream(stream):
            previous.current_stream_wait()
    launch.stream, launch.is_timed = stream.cuda_stream, True


def _placed(launch: Launch, arguments: Arguments) -> Launch:
    """A plain call has the caller's stream wait for it, and is timed there."""
    previous = arguments.get("previous_event")
    # V1 takes the event in a wrapper, which may be empty.
    previous = getattr(previous, "event", previous)
    if previous is not None or arguments.get("async_finish") or arguments.get("async_with_compute_stream"):
        launches.guarded(WHAT, _move_to_own_stream, launch, arguments["self"], previous)
    return launch


def _comm_of(arguments: Arguments) -> Communicator | None:
    return _library.comm_of(arguments["self"]) if launches.is_on_gpu(_values(arguments["x"])) else None


def _plan_dispatch(arguments: Arguments) -> Launch | None:
    comm = _comm_of(arguments)
    if comm is None:
        return None
    x, handle = _values(arguments["x"]), arguments.get("handle")
    launch = (_FirstDispatch if handle is None else _Exchange)(comm, DISPATCH, x.dtype, x.shape[-1], x.shape[0])
    if handle is not None:
        launch.count(_recall(handle))
    return _placed(launch, arguments)


def _plan_combine(arguments: Arguments) -> Launch | None:
    comm = _comm_of(arguments)
    if comm is None:
        return None
    x, routed = arguments["x"], _recall(arguments["handle"])
    launch = _Combine(comm, COMBINE, x.dtype, x.shape[-1], routed.own if routed else x.shape[0])
    launch.count(routed)
    return _placed(launch, arguments)


def _receiving(launch: Launch, receive: Callable[..., Any]) -> Callable[..., Any]:
    @_compiler.only_calls_compiled
    def receive_hook(*arguments: object, **keywords: object) -> object:
        if _compiler.is_tracing():
            return receive(*arguments, **keywords)
        return launches.run(WHAT, launch, receive, arguments, keywords)

    return receive_hook


def _with_receive_hook(launch: Launch, result: Any) -> Any:
    return (*result[:-1], _receiving(launch, result[-1])) if callable(result[-1]) else None


def _in_two_halves(launch: Launch) -> Caller:
    """The call only sends, and waits for nobody. The operation is the kernel that its hook launches, on the same stream.

    The work in between is the rank's own, and must not count as the operation's time.
    """

    @_compiler.only_calls_compiled
    def send(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        with span(f"{NAMES[launch.op]}-send"):
            result = function(*arguments, **keywords)
        return launches.guarded(WHAT, _with_receive_hook, launch, result) or result

    return send


def _plan_low_latency(op: int, dtype: Any, arguments: Arguments) -> Launch | Caller | None:
    comm = _comm_of(arguments)
    if comm is None:
        return None
    launch = _Exchange(comm, op, dtype, arguments["x"].shape[-1], arguments["topk_idx"].shape[0])
    return _in_two_halves(launch) if arguments.get("return_recv_hook") else _placed(launch, arguments)


def _plan_low_latency_dispatch(arguments: Arguments) -> Launch | Caller | None:
    # The first releases always cast to FP8.
    dtype = sys.modules["torch"].float8_e4m3fn if arguments.get("use_fp8", True) else arguments["x"].dtype
    return _plan_low_latency(DISPATCH, dtype, arguments)


def _plan_low_latency_combine(arguments: Arguments) -> Launch | Caller | None:
    return _plan_low_latency(COMBINE, arguments["x"].dtype, arguments)


PLANS = {
    "Buffer.dispatch Buffer.internode_dispatch ElasticBuffer.dispatch": _plan_dispatch,
    "Buffer.combine Buffer.internode_combine ElasticBuffer.combine": _plan_combine,
    "Buffer.low_latency_dispatch": _plan_low_latency_dispatch,
    "Buffer.low_latency_combine": _plan_low_latency_combine,
}


def _hook(module: Any) -> None:
    found = [launches.hook(module, paths, WHAT, plan) for paths, plan in PLANS.items()]
    if not any(found):
        launches.warn_of_missing(module, "Buffer.dispatch ElasticBuffer.dispatch", WHAT)
        return
    for name in ("Buffer", "ElasticBuffer"):
        if name in vars(module):
            _library.follow_constructor(vars(module)[name])


HOOKS: Hooks = {"deep_ep": _hook}
