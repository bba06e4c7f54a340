"""Plain PyTorch on one GPU, for the hooks' steps. It knows nothing of cclscope: gpu_steps.py CASE."""

import sys

import torch

STEPS = 5
BUSY_NANOSECONDS = 200_000_000

model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.ones(4, 8).cuda()


def train():
    optimizer.zero_grad(set_to_none=False)
    model(inputs).square().mean().backward()
    optimizer.step()


def eager():
    for _ in range(STEPS):
        train()


def graph():
    """The first step runs as usual, and the others are replays."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train()
    whole = torch.cuda.CUDAGraph()
    with torch.cuda.graph(whole, stream=side):
        train()
    for _ in range(STEPS - 1):
        whole.replay()


def ahead():
    """The host never waits for the GPU, which is busy for a known time in each step."""
    for _ in range(STEPS):
        torch.cuda._sleep(BUSY_NANOSECONDS)
        train()


globals()[sys.argv[1]]()
torch.cuda.synchronize()
