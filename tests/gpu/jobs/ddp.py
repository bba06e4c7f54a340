"""A data-parallel PyTorch job that knows nothing of cclscope.

It checks that all ranks end with the same weights, and prints the median time of a step in microseconds.
"""

import argparse
import statistics
import time

import ranks
import torch
import torch.distributed as dist

LAYERS = 8
# DDP builds its buckets anew in its second step.
WARM_UP_STEPS = 3
FEWEST_STEPS = 3
MOST_STEPS = 500

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, required=True)
parser.add_argument("--width", type=int, required=True)
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--seconds", type=float, required=True, help="about how long the timed steps take together")
options = parser.parse_args()


def from_rank_0(number: float, device: torch.device) -> float:
    tensor = torch.tensor([number], dtype=torch.float32).to(device)
    dist.broadcast(tensor, 0)
    return tensor.item()


def check_weights(model: torch.nn.Module, device: torch.device) -> None:
    own = torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])
    first = own.to(device)
    dist.broadcast(first, 0)
    assert own.isfinite().all() and torch.equal(first.cpu(), own), "the ranks' weights differ"


def main(device: torch.device) -> None:
    torch.manual_seed(dist.get_rank())
    layers = []
    for _ in range(LAYERS):
        layers += [torch.nn.Linear(options.width, options.width), torch.nn.ReLU()]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(options.batch, options.width).to(device)

    def timed_step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
        return time.perf_counter() - start

    warm_up = [timed_step() for _ in range(WARM_UP_STEPS)]
    steps = int(from_rank_0(options.seconds / warm_up[-1], device))
    seconds = [timed_step() for _ in range(min(max(steps, FEWEST_STEPS), MOST_STEPS))]
    check_weights(model, device)
    if dist.get_rank() == 0:
        print(statistics.median(seconds) * 1e6)


ranks.run(options.ranks, main)
