"""What each process group is for."""

from __future__ import annotations

import hashlib
import os
import sys
import weakref
from typing import Any

# By the words in Megatron's names. The first that fits counts.
ROLES = (
    ("EXPERT_DATA_PARALLEL", "dp"),
    ("EXPERT_TENSOR_PARALLEL", "tp"),
    ("EXPERT_MODEL_PARALLEL", "ep"),
    ("EXPERT_TENSOR_AND_MODEL", "ep"),
    ("EXPERT_TENSOR_MODEL", "mp"),
    ("TENSOR_AND_DATA", "tp-dp"),
    ("TENSOR_AND_CONTEXT", "tp-cp"),
    ("TENSOR_MODEL_PARALLEL", "tp"),
    ("PIPELINE_MODEL_PARALLEL", "pp"),
    ("DATA_PARALLEL", "dp"),
    # It sums the gradients' norms, over the ranks of all dimensions.
    ("DISTRIBUTED_OPTIMIZER", "optimizer"),
    ("CONTEXT_PARALLEL", "cp"),
    ("EMBEDDING", "embedding"),
    ("MODEL_PARALLEL", "mp"),
)

# A device mesh gives a dimension that spans all ranks a group with one of these descriptions, and not its own name.
WORLD_DESCRIPTIONS = ("default_pg", "mesh_default")

_told: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_dimensions: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
_sharded: weakref.WeakSet[Any] = weakref.WeakSet()
# The groups whose role may have changed since it was last looked up.
changed: weakref.WeakSet[Any] = weakref.WeakSet()


def comm_id(*parts: object) -> int:
    """An id for a communicator, from what is the same on all its ranks and tells it from the job's others."""
    job = [os.environ.get(name) for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    return int.from_bytes(hashlib.blake2b(repr((*parts, job)).encode(), digest_size=8).digest(), "little")


def tell(group: Any, role: str) -> None:
    """A framework says what the group is for."""
    _told[group] = role
    changed.add(group)


def is_told(group: Any) -> bool:
    return group in _told


def add_dimension(group: Any, name: str) -> None:
    """A device mesh has the group as its dimension of this name."""
    if name not in _dimensions.setdefault(group, set()):
        _dimensions[group].add(name)
        changed.add(group)


def add_sharded(group: Any) -> None:
    """FSDP shards or replicates a model over the group."""
    if group not in _sharded:
        _sharded.add(group)
        changed.add(group)


def _megatrons_role(group: Any, description: str) -> str | None:
    state = getattr(sys.modules.get("megatron.core.parallel_state"), "__dict__", {})
    for name in [description, *(name for name, value in list(state.items()) if value is group)]:
        for words, role in ROLES:
            if words in name:
                return role
    return None


def role_of(group: Any) -> str | None:
    description = str(getattr(group, "group_desc", ""))
    role = _told.get(group) or _megatrons_role(group, description)
    if role:
        return role
    is_world = description in WORLD_DESCRIPTIONS
    if not is_world and description not in ("", "undefined") and not description.startswith("mesh_dim_"):
        # A dimension of a device mesh, or the user's own description.
        return description.removeprefix("mesh_")
    # Several meshes may share the group under different names, and then none of those is its role.
    if len(_dimensions.get(group, ())) == 1:
        return next(iter(_dimensions[group]))
    if group in _sharded:
        return "dp"
    if is_world:
        return "world"
    return description.removeprefix("mesh_") if description.startswith("mesh_") else None
