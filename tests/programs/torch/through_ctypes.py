"""Calls NCCL through ctypes beside PyTorch's process group, as vLLM does: once directly, and once in a graph."""

import ctypes

import torch
import torch.distributed as dist
from common import DEVICE, RANK, WORLD, check, finish, numbers, start, total

FLOAT32 = 7
SUM = 0

nccl = ctypes.CDLL("libnccl.so.2")


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def make_communicator():
    unique = UniqueId()
    if RANK == 0:
        assert nccl.ncclGetUniqueId(ctypes.byref(unique)) == 0
    shared = torch.tensor(list(unique.internal), dtype=torch.int8)
    dist.broadcast(shared, 0, group=dist.new_group(backend="gloo"))
    unique.internal[:] = shared.tolist()
    communicator = ctypes.c_void_p()
    assert nccl.ncclCommInitRank(ctypes.byref(communicator), WORLD, unique, RANK) == 0
    return communicator


def all_reduce(communicator, tensor):
    result = torch.empty_like(tensor)
    buffers = [ctypes.c_void_p(each.data_ptr()) for each in (tensor, result)]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert nccl.ncclAllReduce(*buffers, ctypes.c_size_t(tensor.numel()), FLOAT32, SUM, communicator, stream) == 0
    return result


def replay_three_times(communicator):
    tensor = numbers(256).to(DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = all_reduce(communicator, tensor)
    for _ in range(3):
        result.zero_()
        graph.replay()
        check(result, total(256))


def main():
    start()
    communicator = make_communicator()
    check(all_reduce(communicator, numbers(512).to(DEVICE)), total(512))
    tensor = numbers(128).to(DEVICE)
    dist.all_reduce(tensor)
    check(tensor, total(128))
    replay_three_times(communicator)
    assert nccl.ncclCommDestroy(communicator) == 0
    finish()


main()
