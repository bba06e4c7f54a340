"""job.c in Python, which opens the library itself as vLLM does. Arguments: the library, and `kill`."""

import ctypes
import os
import signal
import sys
import time
from ctypes import byref, c_size_t, c_void_p

FLOAT, SUM = 7, 0
SET_PARENT_DEATH_SIGNAL = 1


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]


def check(status):
    if status != 0:
        sys.exit(f"job: error {status}")


reader, writer = os.pipe()
rank = int(os.fork() == 0)
if rank == 1:
    ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
cuda, nccl = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL(sys.argv[1])
if rank == 0:
    unique = UniqueId()
    check(nccl.ncclGetUniqueId(byref(unique)))
    os.write(writer, bytes(unique))
else:
    unique = UniqueId.from_buffer_copy(os.read(reader, 128))

comm, stream, source, target = c_void_p(), c_void_p(), c_void_p(), c_void_p()
check(cuda.cudaSetDevice(rank) or cuda.cudaStreamCreate(byref(stream)))
check(cuda.cudaMalloc(byref(source), c_size_t(1 << 16)) or cuda.cudaMalloc(byref(target), c_size_t(1 << 16)))
# The virtual GPU's memory is the host's.
given, out = ((ctypes.c_float * (1 << 14)).from_address(buffer.value) for buffer in (source, target))
given[:] = [rank + 1] * len(given)
check(nccl.ncclCommInitRank(byref(comm), 2, unique, rank))


def at(index):
    return c_void_p(target.value + 4 * index)


check(nccl.ncclAllReduce(source, at(0), c_size_t(100), FLOAT, SUM, comm, stream))
check(nccl.ncclAllGather(source, at(1000), c_size_t(200), FLOAT, comm, stream))
check(nccl.ncclReduceScatter(source, at(2000), c_size_t(300), FLOAT, SUM, comm, stream))
check(nccl.ncclBroadcast(source, at(3000), c_size_t(400), FLOAT, 1, comm, stream))
check(nccl.ncclReduce(source, at(4000), c_size_t(500), FLOAT, SUM, 0, comm, stream))
check(nccl.ncclBcast(at(0), c_size_t(50), FLOAT, 0, comm, stream))
check(nccl.ncclGroupStart())
check(nccl.ncclSend(source, c_size_t(600), FLOAT, 1 - rank, comm, stream))
check(nccl.ncclRecv(at(5000), c_size_t(600), FLOAT, 1 - rank, comm, stream))
check(nccl.ncclGroupEnd())
check(
    (nccl.ncclRecv if rank else nccl.ncclSend)(
        at(6000) if rank else source, c_size_t(700), FLOAT, 1 - rank, comm, stream
    )
)
check(nccl.ncclAllReduce(source, at(7000), c_size_t(800), FLOAT, SUM, comm, stream))
check(cuda.cudaStreamSynchronize(stream))
assert [out[index] for index in (99, 1399, 2299, 3399, 5599, 7799)] == [3, 2, 3, 2, 2 - rank, 3]
assert out[6699] == 1 if rank else out[4499] == 3

is_killed = "kill" in sys.argv[2:]
if is_killed:
    time.sleep(0.1)
else:
    check(nccl.ncclCommDestroy(comm))
status = os.wait()[1] if rank == 0 else 0
if is_killed:
    os.kill(os.getpid(), signal.SIGKILL)
sys.exit(status != 0)
