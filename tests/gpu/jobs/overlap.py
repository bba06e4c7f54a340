"""Counts how often a compute kernel runs while an all-reduce on another stream is still waiting for its peer.

Rank 1 joins each all-reduce only after rank 0's compute has ended, or after rank 0 has given up on that. So the answer
rests on the order of things and not on their times, and it holds for two ranks that take turns on one GPU.
"""

import argparse
import os
import time

import ranks
import torch
import torch.distributed as dist

import cclscope

ELEMENTS = 1024
# These load the kernels and connect the ranks, which can make a launch wait for the whole GPU.
WARM_UP_TRIES = 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tries", type=int, required=True)
parser.add_argument("--patience", type=float, required=True, help="the seconds that rank 0 waits for its compute")
options = parser.parse_args()
may_join, let_join = os.pipe()


def overlaps(gradients: torch.Tensor, activations: torch.Tensor, patience: float) -> bool:
    with cclscope.span("backward-compute"):
        work = dist.all_reduce(gradients, async_op=True)
        activations.add_(activations)
    # It has no timing flag, so it holds nothing up itself.
    computed = torch.cuda.Event()
    computed.record()
    deadline = time.monotonic() + patience
    while not computed.query() and time.monotonic() < deadline:
        time.sleep(0.001)
    has_overlapped = computed.query() and not work.is_completed()
    os.write(let_join, b".")
    work.wait()
    torch.cuda.synchronize()
    return has_overlapped


def main(device: torch.device) -> None:
    gradients = torch.zeros(ELEMENTS).to(device)
    activations = torch.zeros(ELEMENTS).to(device)
    for _ in range(WARM_UP_TRIES):
        with cclscope.span("backward-compute"):
            activations.add_(activations)
            dist.all_reduce(gradients, async_op=True).wait()
        torch.cuda.synchronize()
    if dist.get_rank() == 0:
        print(sum(overlaps(gradients, activations, options.patience) for _ in range(options.tries)))
        return
    for _ in range(options.tries):
        os.read(may_join, 1)
        dist.all_reduce(gradients, async_op=True).wait()
        torch.cuda.synchronize()


ranks.run(2, main)
