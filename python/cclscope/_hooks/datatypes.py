"""PyTorch's data types, by NCCL's numbers."""

from __future__ import annotations

import functools

NAMES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2"),
)
UNKNOWN = 255


@functools.cache
def number(dtype: object) -> int:
    name = str(dtype).removeprefix("torch.")
    return NAMES.index(name) if name in NAMES else UNKNOWN
