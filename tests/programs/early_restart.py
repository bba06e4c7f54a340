"""A gloo job under torchrun, whose rank 1 dies before its first collective. After the restart that rank is first."""

import os
import sys
import time

import torch
import torch.distributed as dist

rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store{restarts}", rank=rank, world_size=2)
first_rank = restarts
if rank != first_rank:
    while not os.path.exists(f"called{restarts}"):
        time.sleep(0.01)
    time.sleep(0.5)
    if restarts == 0:
        sys.exit(1)
work = dist.all_reduce(torch.ones(100 + restarts), async_op=True)
open(f"called{restarts}", "w").close()
work.wait()
dist.destroy_process_group()
