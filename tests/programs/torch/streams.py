"""Waits between streams: the job's own, and those around an operation on the process group's stream."""

import torch
import torch.distributed as dist
from common import DEVICE, RANK, check, finish, numbers, start, total

start()
tensor = numbers(100).to(DEVICE)
main, side = torch.cuda.current_stream(), torch.cuda.Stream()
dist.all_reduce(torch.ones(1, device=DEVICE))

side.wait_stream(main)
with torch.cuda.stream(side):
    work = dist.all_reduce(tensor, async_op=True)
work.wait()

received = torch.zeros(100, device=DEVICE)
for work in dist.batch_isend_irecv(
    [dist.P2POp(dist.isend, tensor, 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)]
):
    work.wait()

check(received, total(100))
finish()
