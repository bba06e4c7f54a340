"""Python's spans around real NCCL, through ctypes: two ranks on the virtual GPU."""

import ctypes
import os
import threading

import cclscope

reading, writing = os.pipe()
rank = int(os.fork() == 0)
cuda, nccl = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL("libnccl.so.2")


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def check(status):
    assert status == 0


def all_reduce(count):
    check(nccl.ncclAllReduce(buffer, buffer, ctypes.c_size_t(count), 7, 0, comm, stream))


def as_autograd():
    ctypes.CDLL(None).prctl(15, b"pt_autograd_0")
    check(cuda.cudaSetDevice(rank))
    all_reduce(300)


unique, (comm, stream, buffer) = Id(), (ctypes.c_void_p() for _ in range(3))
if rank:
    unique = Id.from_buffer_copy(os.read(reading, 128))
else:
    check(nccl.ncclGetUniqueId(ctypes.byref(unique)))
    os.write(writing, bytes(unique))
# A thread with no GPU yet must not get one for a span.
check(ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(None))
cclscope.span("early", stream=0)(print)()
check(cuda.cudaSetDevice(rank) or cuda.cudaStreamCreate(ctypes.byref(stream)))
check(
    cuda.cudaMalloc(ctypes.byref(buffer), ctypes.c_size_t(4096))
    or nccl.ncclCommInitRank(ctypes.byref(comm), 2, unique, rank)
)
cclscope.tag(pp=rank)
all_reduce(50)
for step in range(3):
    cclscope.step()
    with cclscope.span("forward-compute", stream=stream.value, microbatch=step, note='"<\0'):
        # It holds the stream up for 50 ms, and not the host.
        check(cuda.cudaLaunchHostFunc(stream, ctypes.CDLL(None).usleep, ctypes.c_void_p(50_000)))
        all_reduce(100)
        cclscope.span("inner")(all_reduce)(200)
    with cclscope.span("backward-compute", stream=stream.value):
        helper = threading.Thread(target=as_autograd)
        helper.start()
        helper.join()
    check(cuda.cudaStreamSynchronize(stream))
check(nccl.ncclCommDestroy(comm))
if not rank:
    check(os.wait()[1])
