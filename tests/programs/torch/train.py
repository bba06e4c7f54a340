"""An ordinary DDP script. After a while, the data loader of rank 2 turns slow."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn

HEALTHY_STEPS = 20
SLOW_STEPS = 20
SLOW_RANK = 2


def load_batch(step):
    is_slow = step >= HEALTHY_STEPS and dist.get_rank() == SLOW_RANK
    time.sleep(0.6 if is_slow else 0.1)
    return torch.randn(16, 32), torch.randint(10, (16,))


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)).cuda()
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(HEALTHY_STEPS + SLOW_STEPS):
        inputs, labels = load_batch(step)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.cuda()), labels.cuda())
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


main()
