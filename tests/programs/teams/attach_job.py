"""Stands for a job with DeepEP V2: attach_job.py ATTACH_PY OFFSETS MODULE."""

import ctypes
import json
import runpy
import sys
import types
from typing import Any


class Group:
    def __init__(self, members: list[int]) -> None:
        self.members = members

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return len(self.members)


class Buffer:
    pass


torch: Any = types.ModuleType("torch")
torch.distributed = types.SimpleNamespace(get_process_group_ranks=lambda group: group.members)
sys.modules.update({"torch": torch, "torch.distributed": torch.distributed})


def make_buffer(members: list[int]) -> None:
    script = runpy.run_path(sys.argv[1])
    script["OFFSETS"].update(json.loads(sys.argv[2]))
    script["attach"](Buffer(), Group(members))


driver = ctypes.CDLL("libcuda.so.1")
module, kernel = ctypes.c_void_p(), ctypes.c_void_p()


def dispatch(ranks: int) -> None:
    values = [ctypes.c_int(0), ctypes.c_int(ranks)]
    arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    assert driver.cuLaunchKernel(kernel, 2, 1, 1, 32, 1, 1, 0, None, arguments, None) == 0
    assert driver.cuStreamSynchronize(None) == 0


make_buffer([0])
assert driver.cuModuleLoad(ctypes.byref(module), sys.argv[3].encode()) == 0
assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"dispatch") == 0
dispatch(1)
# No buffer has this size.
dispatch(2)
# A second buffer of the same ranks, and then one of others.
make_buffer([0])
dispatch(1)
make_buffer([5])
dispatch(1)
