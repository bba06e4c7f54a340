"""What the jobs here share. They know nothing of cclscope, and each runs under torchrun."""

import faulthandler
import hashlib
import os

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
WORLD = int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
# torchrun gives each rank a session of its own, where the tests' time limit wouldn't reach a rank that hangs.
LIMIT_SECONDS = 220

results = hashlib.sha256()


def start(**options):
    faulthandler.dump_traceback_later(LIMIT_SECONDS, exit=True)
    torch.cuda.set_device(DEVICE)
    torch.manual_seed(0)
    dist.init_process_group("nccl", **options)


def numbers(count, rank=RANK):
    """Whole numbers that differ from rank to rank, on the CPU. Their sums are exact."""
    return torch.arange(count, dtype=torch.float32) + 1000 * rank


def total(count, ranks=range(WORLD)):
    return sum(numbers(count, rank) for rank in ranks)


def keep(tensor):
    """Adds a tensor to what the job prints at its end."""
    results.update(tensor.detach().cpu().numpy().tobytes())


def check(tensor, expected):
    torch.testing.assert_close(tensor.detach().cpu(), expected.detach())
    keep(tensor)


def say(line):
    """One write keeps the lines of different ranks apart."""
    os.write(1, f"rank {RANK}: {line}\n".encode())


def finish():
    contexts = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    say(f"results {results.hexdigest()}, contexts on GPUs {contexts}")
    dist.destroy_process_group()
