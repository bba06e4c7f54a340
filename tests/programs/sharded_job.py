"""FSDP2 with activation checkpoints on two CPUs over gloo. It knows nothing of cclscope."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 8)
        self.second = torch.nn.Linear(8, 8)

    def forward(self, inputs):
        return checkpoint(self.second, self.first(inputs), use_reentrant=False)


store = f"file://{os.path.abspath('store')}"
dist.init_process_group("gloo", init_method=store, rank=int(os.environ["RANK"]), world_size=2)
# The mesh's one dimension is the default group, which has been used before it gets that name.
dist.barrier()
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard",))
model = Model()
for part in (model.first, model.second, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    optimizer.zero_grad()
    model(torch.ones(2, 8)).square().mean().backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
