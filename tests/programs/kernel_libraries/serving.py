"""serving.py calls | late: a server's all-reduces, on our stand-ins. `calls` has each case in a span of its name."""

import sys
import types

import flashinfer.comm
import ranks
import torch
import torch.distributed as dist
from sglang.srt.distributed.device_communicators import custom_all_reduce as unknown_release
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
from vllm.v1.worker.gpu_worker import Worker

import cclscope


def floats(count):
    return torch.empty(count, device="cuda")


def compiled_calls(comm):
    """vLLM hides its all-reduce from torch.compile, in an operator."""

    @torch.library.custom_op("serving::all_reduce", mutates_args=())
    def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
        return comm.custom_all_reduce(tensor)

    all_reduce.register_fake(torch.empty_like)
    model = torch.compile(lambda tensor: all_reduce(tensor + 1), backend="eager", fullgraph=True)
    for _ in range(2):
        model(floats(40))


def calls(rank):
    group = parallel_state._TP = parallel_state.GroupCoordinator("attention_tp")
    comm = group.ca_comm
    nccl = dist.new_group(backend="nccl")
    alone = CustomAllreduce([dist.new_group([each]) for each in range(2)][rank], comm.device)
    with cclscope.span("plain", stream=False):
        comm.custom_all_reduce(floats(10))
    with cclscope.span("disabled", stream=False):
        assert alone.custom_all_reduce(floats(10)) is None
    with cclscope.span("too_large", stream=False):
        assert comm.custom_all_reduce(floats(4096)) is None and comm.custom_all_gather(floats(4096)) is None
        dist.all_reduce(floats(4096), group=nccl)
    with cclscope.span("falls_back_inside", stream=False):
        comm.fallback = lambda tensor: dist.all_reduce(tensor, group=nccl) or tensor
        comm.custom_all_reduce(floats(20))
        comm.fallback = None
    with cclscope.span("fails_on_one_rank", stream=False):
        try:
            assert rank == 0 or comm.custom_all_reduce(floats(20)[::2]) is NotImplemented
        except RuntimeError as error:
            assert "contiguous" in str(error)
    with cclscope.span("gather", stream=False):
        comm.custom_all_gather(floats(10))
    with cclscope.span("graph", stream=False):
        graph = ranks.capture(lambda: comm.custom_all_reduce(floats(30)))
    for _ in range(3):
        graph.replay()
    with cclscope.span("compiled", stream=False):
        compiled_calls(comm)
    with cclscope.span("fused", stream=False):
        flashinfer.comm.allreduce_fusion(
            input=floats(50), workspace=types.SimpleNamespace(world_size=2, team=comm.team)
        )
    with cclscope.span("unknown_release", stream=False):
        assert unknown_release.CustomAllreduce().all_reduce(1, 2) == (1, 2)
    ranks.cudart.cudaDeviceSynchronize()
    dist.destroy_process_group(nccl)


def late(rank):
    """Each step replays a graph, as decoding does. The GPU of rank 2 is slow."""
    comm = parallel_state.GroupCoordinator("tp").ca_comm

    def model():
        for _ in range(2):
            ranks.work(80 if rank == 2 else 20)
            comm.custom_all_reduce(floats(256))

    worker = Worker(ranks.capture(model).replay)
    for step in range(24):
        worker.execute_model(types.SimpleNamespace(total_num_scheduled_tokens=step % 2))
        ranks.cudart.cudaDeviceSynchronize()


if sys.argv[1] == "calls":
    import torch._dynamo

    ranks.run(2, calls)
else:
    ranks.run(4, late)
