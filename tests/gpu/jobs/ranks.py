"""Runs a function as the ranks of a PyTorch job on this host. They are forked, so PyTorch is imported only once."""

import os
import signal
import sys
import tempfile
from typing import Callable

import torch
import torch.distributed as dist


def _be_rank(rank: int, count: int, store: str, main: Callable[[torch.device], None]) -> None:
    os.environ["RANK"] = str(rank)
    gpus = torch.cuda.device_count()
    if gpus < count:
        # NCCL lets ranks share a GPU if they claim to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    device = torch.device("cuda", rank % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=count)
    main(device)
    dist.destroy_process_group()


def run(count: int, main: Callable[[torch.device], None]) -> None:
    """This process must not have used a GPU. The first rank to fail ends the others, which would wait for ever."""
    store = os.path.join(tempfile.mkdtemp(), "store")
    running = set()
    for rank in range(count):
        child = os.fork()
        if child == 0:
            _be_rank(rank, count, store, main)
            sys.exit()
        running.add(child)
    while running:
        child, status = os.wait()
        running.discard(child)
        if status != 0:
            for other in running:
                os.kill(other, signal.SIGKILL)
            sys.exit(f"a rank ended with status {os.waitstatus_to_exitcode(status)}")
