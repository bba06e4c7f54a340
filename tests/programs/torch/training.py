"""Trains with DDP or FSDP2, as the argument says. The weights must end as those of the same steps on a CPU."""

import copy
import sys

import torch
from common import DEVICE, RANK, WORLD, check, finish, start
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS = 4
WIDTH = 32
RATE = 0.1


def with_ddp(model):
    # The buckets are so small that each layer has its own.
    return nn.parallel.DistributedDataParallel(model.to(DEVICE), bucket_cap_mb=0.004)


def with_fsdp(model):
    mesh = init_device_mesh("cuda", (WORLD,), mesh_dim_names=("dp",))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def train_on_cpu(model, data):
    """It uses no optimizer, so that hooks see only the job's own steps."""
    weights = list(model.parameters())
    for batches in data:
        gradients = torch.autograd.grad(model(batches).square().mean(), weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.data -= RATE * gradient


def main():
    start()
    reference = nn.Sequential(*[nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(3)])
    model = {"ddp": with_ddp, "fsdp": with_fsdp}[sys.argv[1]](copy.deepcopy(reference))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    data = torch.randn(STEPS, WORLD, 8, WIDTH)
    for batches in data:
        optimizer.zero_grad()
        model(batches[RANK].to(DEVICE)).square().mean().backward()
        optimizer.step()

    train_on_cpu(reference, data)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        check(ours.full_tensor() if sys.argv[1] == "fsdp" else ours, theirs)
    finish()


main()
