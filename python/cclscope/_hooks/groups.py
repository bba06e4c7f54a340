"""What each process group is for."""

from __future__ import annotations

import sys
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
    ("DISTRIBUTED_OPTIMIZER", "dp"),
    ("CONTEXT_PARALLEL", "cp"),
    ("EMBEDDING", "embedding"),
    ("MODEL_PARALLEL", "mp"),
)

# By the groups' names, where a framework has said.
told: dict[str, str] = {}


def role_of(group: Any) -> str | None:
    if group.group_name in told:
        return told[group.group_name]
    description = str(getattr(group, "group_desc", ""))
    state = getattr(sys.modules.get("megatron.core.parallel_state"), "__dict__", {})
    for name in [description, *(name for name, value in list(state.items()) if value is group)]:
        for words, role in ROLES:
            if words in name:
                return role
    # A dimension of a device mesh, or the user's own description.
    return {"default_pg": "world", "undefined": None, "": None}.get(description, description.removeprefix("mesh_"))
