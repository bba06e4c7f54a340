"""Finds out whether compute overlaps an all-reduce, by the order of events: overlap.py PATIENCE_SECONDS.

Rank 0 launches an all-reduce and then a compute kernel on another stream. Rank 1 joins the all-reduce only when that
kernel has finished, or when rank 0 has run out of patience. Without cclscope, the spans and steps here do nothing.
"""

import sys
import time

import torch
import torch.distributed as dist
from common import DEVICE, RANK, check, finish, numbers, start, total

import cclscope

PATIENCE_SECONDS = float(sys.argv[1])
COUNT = 256


def on_the_groups_stream(tensor):
    """As DDP and Megatron do."""
    return dist.all_reduce(tensor, async_op=True).wait


def on_a_side_stream(tensor):
    """As FSDP2 does. The span ends on the stream that the all-reduce is running on."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), cclscope.span("communicate"):
        dist.all_reduce(tensor)
    return side.synchronize


def compute_and_wait():
    with cclscope.span("compute"):
        torch.cuda._sleep(1000)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not torch.cuda.current_stream().query() and time.monotonic() < deadline:
        time.sleep(0.01)


def main():
    start()
    store = dist.distributed_c10d._get_default_store()
    # The first call connects the ranks, and so needs both.
    dist.all_reduce(numbers(COUNT).to(DEVICE))
    torch.cuda.synchronize()
    for launch in (on_the_groups_stream, on_a_side_stream):
        cclscope.step()
        tensor = numbers(COUNT).to(DEVICE)
        if RANK == 1:
            store.wait([launch.__name__])
        wait = launch(tensor)
        if RANK == 0:
            compute_and_wait()
            store.set(launch.__name__, "join now")
        wait()
        check(tensor, total(COUNT))
        torch.cuda.synchronize()
    finish()


main()
