"""A small pipeline in plain PyTorch, with a stage on each rank and spans of its own. It uses GPUs if there are any.

cclscope run -o capture --compute-steps 3 -- torchrun --nproc-per-node 2 samples/pipeline.py [WIDTH]
"""

import os
import sys

import torch
import torch.distributed as dist

import cclscope

MICROBATCHES, STEPS = 4, 8
local, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
device = torch.device("cuda", local % gpus) if gpus else torch.device("cpu")
width = 2048 if gpus else 128
if sys.argv[1:] and sys.argv[1].isdigit():
    width = int(sys.argv[1])
if 0 < gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
    # NCCL lets ranks share a GPU if they claim to be on different hosts.
    os.environ["NCCL_HOSTID"] = os.environ["RANK"]
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus else "gloo")
stage, last = dist.get_rank(), dist.get_world_size() - 1
cclscope.tag(pp=stage)
model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Tanh()).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def forward(microbatch: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.ones(width, width, device=device)
    if stage > 0:
        with cclscope.span("forward-recv"):
            dist.recv(inputs, stage - 1)
    with cclscope.span("forward-compute", microbatch=microbatch):
        outputs = model(inputs.requires_grad_())
    if stage < last:
        with cclscope.span("forward-send"):
            dist.send(outputs.detach(), stage + 1)
    return inputs, outputs


def backward(microbatch: int, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
    gradient = outputs.detach() / outputs.numel()
    if stage < last:
        with cclscope.span("backward-recv"):
            dist.recv(gradient, stage + 1)
    with cclscope.span("backward-compute", microbatch=microbatch):
        torch.autograd.backward(outputs, gradient)
    if stage > 0:
        with cclscope.span("backward-send"):
            dist.send(inputs.grad, stage - 1)


for _ in range(STEPS):
    cclscope.step()
    optimizer.zero_grad()
    for microbatch, tensors in enumerate([forward(microbatch) for microbatch in range(MICROBATCHES)]):
        backward(microbatch, *tensors)
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
