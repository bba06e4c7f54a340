"""PyTorch's traces leave out strings, so they don't say what mask and layout an attention had. This adds those."""

from __future__ import annotations

import sys
from typing import Any

from .. import _compute
from .._imports import Hooks
from .._spans import NOTHING, Span
from .wrapping import Arguments, wrapped


def _annotate(arguments: Arguments) -> Span:
    if not _compute.is_open():
        return NOTHING
    name = f"cclscope: attention {arguments['attn_mask_type']} {arguments['qkv_layout']}"
    annotation: Span = sys.modules["torch"].profiler.record_function(name)
    return annotation


def _hook(module: Any) -> None:
    function = vars(module).get("FusedAttnFunc")
    if function is not None:
        function.forward = staticmethod(wrapped(function.forward, "FusedAttnFunc", _annotate))


HOOKS: Hooks = {
    "transformer_engine.pytorch.attention": _hook,
    "transformer_engine.pytorch.attention.dot_product_attention.backends": _hook,
}
