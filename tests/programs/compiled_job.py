"""Trains under torch.compile in many ways, and prints what the compiler made of each.

It knows nothing of cclscope, so its output must be the same with and without the hooks.
"""

import gc
import json
import warnings

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = 3
graphs = []


def backend(graph, inputs):
    graphs.append(len(graph.graph.nodes))
    return graph.forward


def compiled(what, **options):
    return torch.compile(what, backend=backend, **options)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, inputs):
        return self.linear(inputs).tanh()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(Block(), Block())

    def forward(self, inputs):
        return self.blocks(inputs).square().mean()


def training_step(model, compile_optimizer=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    update = compiled(optimizer.step) if compile_optimizer else optimizer.step

    def step(inputs):
        optimizer.zero_grad()
        loss = model(inputs)
        loss.backward()
        update()
        return loss

    return step


def sharded(model):
    mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("dp",))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def compiled_ddp():
    return training_step(compiled(DistributedDataParallel(Model())))


def ddp_of_compiled():
    return training_step(DistributedDataParallel(compiled(Model(), fullgraph=True)), compile_optimizer=True)


def compiled_step():
    return compiled(training_step(DistributedDataParallel(Model())))


def compiled_fsdp():
    return training_step(compiled(sharded(Model())))


def fsdp_of_compiled_blocks():
    model = Model()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = compiled(block, fullgraph=True)
    return training_step(sharded(model))


def ddp_in_one_graph():
    torch._dynamo.config.optimize_ddp = "python_reducer"
    return training_step(compiled(DistributedDataParallel(Model()), fullgraph=True))


def collective_in_one_graph():
    mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("dp",))

    def step(inputs):
        total = inputs.sum()
        dist.all_reduce(total, group=mesh.get_group("dp"))
        return total

    return compiled(step, fullgraph=True)


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for case in (
    compiled_ddp,
    ddp_of_compiled,
    compiled_step,
    compiled_fsdp,
    fsdp_of_compiled_blocks,
    collective_in_one_graph,
    ddp_in_one_graph,
):
    torch.manual_seed(0)
    counters.clear()
    graphs.clear()
    step = case()
    with warnings.catch_warnings(record=True) as warned:
        losses = [step(torch.ones(2, 4)).item() for _ in range(STEPS)]
    found = {"graphs": graphs, "breaks": sum(counters["graph_break"].values()), "frames": counters["frames"]["total"]}
    print(json.dumps({"case": case.__name__, "losses": losses, "warnings": len(warned), **found}))
    # The next case's optimizer then marks the steps.
    del step
    torch._dynamo.reset()
    gc.collect()
dist.destroy_process_group()
