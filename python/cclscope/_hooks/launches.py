"""Records the operations of libraries that launch kernels of their own, and so never reach NCCL.

A hook says what a call is about to do, as a `Launch`. The runtime numbers it, and times it on its stream as it does
NCCL's calls, also in CUDA graphs. Hooks read shapes and host values only: a tensor's values would wait for the GPU.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import threading
import weakref
from typing import Any, Callable

from .. import _api, _compiler, _streams
from .._api import api, warn
from . import groups
from .wrapping import Arguments, no_span, replace_each, thread, wrapped

LAUNCHED, REFUSED, TIMED_OUT = range(3)
# PyTorch traces code by running it on these, which launches nothing.
TRACED_TENSORS = ("FakeTensor", "FunctionalTensor")


@dataclasses.dataclass(frozen=True)
class Communicator:
    handle: int
    device: int
    size: int
    role: int

    def current_stream(self) -> int:
        handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(self.device)
        return handle


class Launch:
    """One call's operation. A subclass learns more from the call's result."""

    def __init__(self, comm: Communicator, op: int, datatype: int, size: int) -> None:
        self.comm, self.op, self.datatype, self.size = comm, op, datatype, size
        self.stream = comm.current_stream()
        self.is_timed = True
        self.tokens: _api.Tokens | None = None

    def returned(self, result: Any) -> int:
        """Return the outcome. The operation's end is yet to be put on the stream."""
        return LAUNCHED

    def raised(self, error: BaseException) -> int:
        return REFUSED


class _Thread(threading.local):
    # A hooked method may call another, and that is still one operation.
    is_in_launch = False


_thread = _Thread()


def is_capturing() -> bool:
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda) and type(tensor).__name__ not in TRACED_TENSORS


def version_of(package: str) -> str:
    """With a space before it, or nothing."""
    version = getattr(sys.modules.get(package), "__version__", None)
    return f" {version}" if isinstance(version, str) else ""


class Library:
    """The communicators of one class: each of its objects is one."""

    def __init__(self, name: Callable[[], str], role: str) -> None:
        self._name, self._role = name, role
        # None for an object that is not recorded.
        self._comms: weakref.WeakKeyDictionary[Any, Communicator | None] = weakref.WeakKeyDictionary()

    def comm_of(self, owner: Any, group: Any = None) -> Communicator | None:
        """An object that was disabled at first, or was made before the hooks were in, is opened at its first call."""
        if owner not in self._comms:
            if is_capturing():
                warn(f"a CUDA graph's calls of {self._name()} are not recorded, since none came before its capture")
                return None
            self._open(owner, getattr(owner, "group", None) if group is None else group)
        return self._comms[owner]

    def follow_constructor(self, kind: Any) -> None:
        """Some releases keep no reference to the group, and a first call may come in a graph's capture."""
        kind.__init__ = wrapped(kind.__init__, f"{kind.__name__}'s group", no_span, self._made)

    def _made(self, arguments: Arguments, result: object) -> None:
        owner = arguments["self"]
        if not getattr(owner, "disabled", False):
            self.comm_of(owner, arguments.get("group"))

    def _open(self, owner: Any, group: Any) -> None:
        self._comms[owner] = None
        torch: Any = sys.modules["torch"]
        try:
            ranks = torch.distributed.get_process_group_ranks(group) if hasattr(group, "group_name") else []
        except (KeyError, ValueError, RuntimeError):
            ranks = []
        if not ranks:
            warn(f"{self._name()} is not recorded on a group that torch.distributed doesn't know")
            return
        device = getattr(getattr(owner, "device", None), "index", None)
        device = device if isinstance(device, int) else torch.cuda.current_device()
        number = groups.comm_id(self._name(), type(owner).__name__, group.group_name, ranks)
        info = _api.CommInfo(number, group.rank(), len(ranks), _streams.backend(), 0, _api.text(self._name()))
        handle = api.hooked_open(info, device) if api is not None else 0
        if handle:
            self._comms[owner] = Communicator(handle, device, len(ranks), thread.role or _api.key(self._role))


@_compiler.runs_eagerly
def guarded(what: str, part: Callable[..., Any], *arguments: object) -> Any:
    """None if this part of a hook fails."""
    try:
        return part(*arguments)
    except Exception as error:
        warn(f"the hook for {what} doesn't fit this version: {type(error).__name__} in {part.__name__}")
        return None


@_compiler.runs_eagerly
def _begin(launch: Launch) -> None:
    assert api is not None
    api.role(launch.comm.role)
    api.hooked_begin(launch.comm.handle, launch.op, launch.datatype, launch.size, launch.stream, launch.is_timed)
    api.role(thread.role)
    _thread.is_in_launch = True


@_compiler.runs_eagerly
def _end(launch: Launch, outcome: int | None) -> None:
    assert api is not None
    _thread.is_in_launch = False
    api.hooked_end(LAUNCHED if outcome is None else outcome, launch.size, launch.tokens)


@_compiler.only_calls_compiled
def run(what: str, launch: Launch, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """Make the call that is this launch."""
    outcome = None
    try:
        _begin(launch)
        result = function(*arguments, **keywords)
    except BaseException as error:
        outcome = guarded(what, launch.raised, error)
        raise
    else:
        outcome = guarded(what, launch.returned, result)
        return result
    finally:
        _end(launch, outcome)


# Makes the call, given the library's function, its arguments and its keywords.
Caller = Callable[[Callable[..., Any], Any, Any], Any]
# Looks at a call's arguments. None leaves the call alone.
Planner = Callable[[Arguments], "Launch | Caller | None"]


def _hooked(function: Callable[..., Any], what: str, plan: Planner) -> Callable[..., Any]:
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    @_compiler.only_calls_compiled
    def inside(*arguments: object, **keywords: object) -> object:
        if _compiler.is_tracing():
            _compiler.note_traced_hook(what)
            return function(*arguments, **keywords)
        _compiler.traced_hooks.discard(what)
        planned = None if _thread.is_in_launch else guarded(what, plan, dict(zip(names, arguments), **keywords))
        if planned is None:
            return function(*arguments, **keywords)
        if isinstance(planned, Launch):
            return run(what, planned, function, arguments, keywords)
        return planned(function, arguments, keywords)

    return inside


def hook(module: Any, paths: str, what: str, plan: Planner) -> bool:
    """Hook each of `paths` that the module has, and return whether it has any."""
    return replace_each(module, paths, lambda function: _hooked(function, what, plan))


def warn_of_missing(module: Any, paths: str, what: str) -> None:
    warn(f"{what} is not recorded: this version's {module.__name__} has no {' or '.join(paths.split())}")
