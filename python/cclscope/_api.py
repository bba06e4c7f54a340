"""The runtime's C API, as kernels/cclscope/abi.h has it."""

from __future__ import annotations

import ctypes
import os
import sys
import zlib
from ctypes import c_char_p, c_int32, c_uint32, c_uint64, c_void_p

ABI_VERSION = 1
HOST, CUDA, HIP = range(3)


class CommInfo(ctypes.Structure):
    _fields_ = (
        ("id", c_uint64),
        ("rank", c_uint32),
        ("size", c_uint32),
        ("backend", c_uint32),
        ("channels", c_uint32),
        ("library", c_char_p),
    )


class CallInfo(ctypes.Structure):
    _fields_ = (
        ("count", c_uint64),
        ("element_size", c_uint32),
        ("datatype", c_uint32),
        ("op", c_uint32),
        ("peer", c_int32),
    )


class Tokens(ctypes.Structure):
    _fields_ = (
        ("token_bytes", c_uint32),
        ("own", c_uint32),
        ("received", c_uint32),
        ("for_experts", c_uint32),
        ("busiest_expert", c_uint32),
        ("for_busiest_expert", c_uint32),
    )


Call = c_uint64 * 5


class Api(ctypes.Structure):
    # The short ones keep the interpreter's lock. Those that may call a driver give it up.
    _fields_ = (
        ("size", c_uint64),
        ("name", ctypes.PYFUNCTYPE(None, c_uint32, c_char_p)),
        ("recorder", c_void_p),
        ("host_begin", ctypes.PYFUNCTYPE(None, c_uint32)),
        ("host_end", ctypes.PYFUNCTYPE(None, c_uint64)),
        ("host_mark", c_void_p),
        ("comm_open", ctypes.CFUNCTYPE(c_uint32, ctypes.POINTER(CommInfo), c_void_p)),
        ("comm_close", c_void_p),
        ("call_begin", ctypes.PYFUNCTYPE(None, c_uint32, ctypes.POINTER(CallInfo), c_void_p)),
        ("call_end", ctypes.PYFUNCTYPE(None, c_void_p)),
        ("work", c_void_p),
        ("transfer", c_void_p),
        ("call_done", ctypes.PYFUNCTYPE(None, c_void_p, c_uint64, c_uint32)),
        ("span_tags", ctypes.PYFUNCTYPE(None, c_char_p)),
        ("stream_begin", ctypes.CFUNCTYPE(None, c_uint32, c_void_p)),
        ("stream_end", ctypes.CFUNCTYPE(None)),
        ("step", ctypes.PYFUNCTYPE(None, c_uint64)),
        ("rank_tags", ctypes.PYFUNCTYPE(None, c_char_p)),
        ("role", ctypes.PYFUNCTYPE(None, c_uint32)),
        ("warn", ctypes.CFUNCTYPE(None, c_char_p)),
        ("step_on_stream", ctypes.CFUNCTYPE(None, c_uint64, c_uint32, c_void_p)),
        ("flush", ctypes.CFUNCTYPE(None)),
        ("event_record", ctypes.PYFUNCTYPE(c_uint64, c_uint32, c_void_p)),
        ("event_wait", ctypes.PYFUNCTYPE(None, c_uint32, c_void_p, c_uint64)),
        ("handover_begin", ctypes.PYFUNCTYPE(c_uint32, c_uint32, c_void_p)),
        ("handover_end", ctypes.PYFUNCTYPE(c_uint64)),
        ("hooked_open", ctypes.CFUNCTYPE(c_uint32, ctypes.POINTER(CommInfo), c_uint32)),
        ("hooked_begin", ctypes.CFUNCTYPE(None, c_uint32, c_uint32, c_uint32, c_uint64, c_void_p, c_uint32)),
        ("hooked_end", ctypes.CFUNCTYPE(None, c_uint32, c_uint64, ctypes.POINTER(Tokens))),
    )


def _library() -> ctypes.CDLL:
    if hasattr(ctypes.CDLL(None), "cclscope_get_api"):
        return ctypes.CDLL(None)
    if os.environ.get("CCLSCOPE_LIB"):
        return ctypes.CDLL(os.environ["CCLSCOPE_LIB"])
    from ._binary import run

    return ctypes.CDLL(run("paths", "--lib").strip())


def _load() -> Api | None:
    try:
        get_api = _library().cclscope_get_api
        get_api.restype = ctypes.POINTER(Api)
        table: Api = get_api(ABI_VERSION).contents
        if table.size >= ctypes.sizeof(Api):
            return table
        why = "the runtime is older than this package"
    except (OSError, AttributeError, ValueError) as error:
        why = str(error)
    print(f"cclscope: not recording: {why}. Set CCLSCOPE_LIB to the path of libcclscope.so.", file=sys.stderr)
    return None


# The job may change its working folder.
folder = os.path.abspath(os.environ["CCLSCOPE_DIR"]) if os.environ.get("CCLSCOPE_DIR") else ""
api = _load() if folder else None
_warned: set[str] = set()


def text(words: str) -> bytes:
    return words.encode(errors="backslashreplace").replace(b"\0", b"\\0")


def key(name: str) -> int:
    """Announce a name."""
    number = zlib.crc32(text(name)) | 1 << 31
    if api is not None:
        api.name(number, text(name))
    return number


def warn(words: str) -> None:
    """Tell the user, and the capture, once."""
    if api is not None and words not in _warned and len(_warned) < 100:
        _warned.add(words)
        api.warn(text(words))
