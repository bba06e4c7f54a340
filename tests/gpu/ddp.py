"""A data-parallel PyTorch job that knows nothing of cclscope. Start it with torchrun; its argument is the number of steps.

It checks that all ranks end with the same weights, and prints the median time of a step in microseconds.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
if 0 < gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
    # NCCL lets ranks share a GPU if they claim to be on different hosts.
    os.environ["NCCL_HOSTID"] = str(rank)
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus else "gloo")

torch.manual_seed(rank)
width = 4096 if gpus else 64
layers = [layer for _ in range(8) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(512, width, device=device)

seconds = []
for _ in range(int(sys.argv[1])):
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    seconds.append(time.perf_counter() - start)

sums = [torch.zeros((), device=device) for _ in range(dist.get_world_size())]
dist.all_gather(sums, sum(parameter.detach().sum() for parameter in model.parameters()))
assert all(torch.equal(each, sums[0]) for each in sums), "the ranks' weights differ"
if rank == 0:
    print(statistics.median(seconds) * 1e6)
dist.destroy_process_group()
