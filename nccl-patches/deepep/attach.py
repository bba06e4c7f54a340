"""cclscope: gives the kernels of a DeepEP V2 buffer their team. A patched buffer runs this when it is made."""

import ctypes
import hashlib
import sys
from ctypes import CFUNCTYPE, c_char_p, c_uint32, c_uint64, c_void_p
from typing import Any

# Where these functions are in `cclscope_api`, in bytes. `cclscope patch` fills them in.
OFFSETS: dict[str, int] = {}
ABI_VERSION = 1
BACKEND_CUDA = 1
MOST_BLOCKS = 256


class CommInfo(ctypes.Structure):
    _fields_ = (
        ("id", c_uint64),
        ("rank", c_uint32),
        ("size", c_uint32),
        ("backend", c_uint32),
        ("channels", c_uint32),
        ("library", c_char_p),
    )


def preloaded_table() -> int:
    """The address of the runtime's `cclscope_api`."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "cclscope_get_api"):
        raise RuntimeError("start the job with `cclscope run`")
    process.cclscope_get_api.restype = c_void_p
    table: int = process.cclscope_get_api(ABI_VERSION) or 0
    if not table or c_uint64.from_address(table).value <= max(OFFSETS.values()):
        raise RuntimeError("the runtime is older than the patch")
    return table


def function(name: str, result: Any, *arguments: Any) -> Any:
    address = c_uint64.from_address(preloaded_table() + OFFSETS[name]).value
    return CFUNCTYPE(result, *arguments)(address)


def open_team(group: Any, ids: dict[int, int]) -> None:
    """`ids` has the id of the team that each key was first given to."""
    import torch.distributed

    if not function("team_anchor_modules", c_uint32)():
        raise RuntimeError("start the job with `cclscope run`")
    members = f"DeepEP V2 {torch.distributed.get_process_group_ranks(group)}"
    team_id = int.from_bytes(hashlib.sha256(members.encode()).digest()[:8], "little")
    key = 1 << 63 | group.size() << 32 | group.rank()
    publish = function("team_publish", None, c_uint64, c_uint64)
    # Buffers of the same ranks share a team.
    if key not in ids:
        ids[key] = team_id
        info = CommInfo(team_id, group.rank(), group.size(), BACKEND_CUDA, MOST_BLOCKS, b"DeepEP V2")
        publish(key, function("team_open", c_uint64, c_void_p)(ctypes.byref(info)))
    elif ids[key] != team_id:
        publish(key, 0)
        raise RuntimeError("two buffers of different ranks have the same size and rank here, and can't be told apart")


def attach(buffer: Any, group: Any) -> None:
    try:
        if not hasattr(type(buffer), "_cclscope_ids"):
            type(buffer)._cclscope_ids = {}
        open_team(group, buffer._cclscope_ids)
    except Exception as error:  # noqa: BLE001 - nothing of ours may stop the job
        print(f"cclscope: DeepEP's kernels are not recorded: {error}", file=sys.stderr)
