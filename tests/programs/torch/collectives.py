"""Jobs that only communicate, and check every element. The argument names one."""

import datetime
import os
import sys
import time

import torch
import torch.distributed as dist
from common import DEVICE, RANK, WORLD, check, finish, numbers, say, start, total


def checked_all_reduce(count, ranks=range(WORLD), group=None):
    tensor = numbers(count).to(DEVICE)
    dist.all_reduce(tensor, group=group)
    check(tensor, total(count, ranks))


def all_reduce():
    start()
    for count in (1, 256, 4096, 4096, 65536):
        checked_all_reduce(count)


def sub_groups():
    """With a device, PyTorch makes the communicator at once and splits it for each group."""
    start(device_id=DEVICE)
    halves = [list(range(first, WORLD, 2)) for first in (0, 1)]
    groups = [dist.new_group(ranks) for ranks in halves]
    checked_all_reduce(100, halves[RANK % 2], groups[RANK % 2])
    pairs = [[first, first + 1] for first in range(0, WORLD, 2)]
    checked_all_reduce(110, pairs[RANK // 2], dist.split_group(split_ranks=pairs))
    send_and_receive()
    other_collectives()
    dist.barrier()


def send_and_receive():
    previous = (RANK - 1) % WORLD
    received = torch.empty(200, device=DEVICE)
    send = dist.P2POp(dist.isend, numbers(200).to(DEVICE), (RANK + 1) % WORLD)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, previous)]):
        work.wait()
    check(received, numbers(200, previous))

    tensor = numbers(300).to(DEVICE)
    if RANK % 2 == 0:
        dist.send(tensor, RANK + 1)
    else:
        dist.recv(tensor, RANK - 1)
    check(tensor, numbers(300, RANK - RANK % 2))


def other_collectives():
    gathered = torch.empty(400 * WORLD, device=DEVICE)
    dist.all_gather_into_tensor(gathered, numbers(400).to(DEVICE), async_op=True).wait()
    check(gathered, torch.cat([numbers(400, rank) for rank in range(WORLD)]))

    share = torch.empty(500, device=DEVICE)
    dist.reduce_scatter_tensor(share, numbers(500 * WORLD).to(DEVICE))
    check(share, total(500 * WORLD).chunk(WORLD)[RANK])

    tensor = numbers(600).to(DEVICE)
    dist.broadcast(tensor, WORLD - 1)
    check(tensor, numbers(600, WORLD - 1))

    tensors = [numbers(count).to(DEVICE) for count in (700, 710)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    for tensor in tensors:
        check(tensor, total(len(tensor)))


def graph():
    """An all-reduce before a graph, two in it, which are replayed three times, and one after it."""
    start()
    checked_all_reduce(16)
    data = numbers(256).to(DEVICE)
    zeros = torch.zeros(64, device=DEVICE)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        doubled = data * 2
        dist.all_reduce(doubled)
        dist.all_reduce(zeros, async_op=True).wait()
    for replay in range(3):
        data.copy_(numbers(256) + replay)
        captured.replay()
        check(doubled, 2 * (total(256) + WORLD * replay))
    checked_all_reduce(32)


def experts():
    """The steps of a mixture of experts: ranks tell each other their counts, dispatch tokens, and get them back."""
    start(device_id=DEVICE)
    for step in range(4):
        # The counts are uneven, and in each step one expert gets no token.
        counts = [[8 * ((expert + step) % WORLD) * (rank + 1) for expert in range(WORLD)] for rank in range(WORLD)]
        sent = counts[RANK]
        told = torch.empty(WORLD, dtype=torch.long, device=DEVICE)
        dist.all_to_all_single(told, torch.tensor(sent).to(DEVICE))
        received = told.tolist()

        tokens = numbers(sum(sent)).to(DEVICE)
        dispatched = torch.empty(sum(received), device=DEVICE)
        dist.all_to_all_single(dispatched, tokens, received, sent)
        check(dispatched, torch.cat([numbers(sum(row), rank).split(row)[RANK] for rank, row in enumerate(counts)]))
        dist.all_to_all_single(tokens, dispatched * 2, sent, received)
        check(tokens, 2 * numbers(sum(sent)))
        checked_all_reduce(1024)


def restart():
    """Rank 1 fails after two all-reduces of the first attempt. The second attempt has four of another size."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, _, _ = next(dist.rendezvous("env://"))
    start(store=dist.PrefixStore(f"attempt {attempt}", store), rank=RANK, world_size=WORLD)
    for _ in range(4 if attempt else 2):
        checked_all_reduce(256 * (attempt + 1))
    if attempt == 0 and RANK == 1:
        time.sleep(2)  # Meanwhile, rank 0 enters a third all-reduce.
        raise RuntimeError("This rank fails on purpose.")
    if attempt == 0:
        checked_all_reduce(256)


def timeout():
    """Rank 1 never joins the fourth all-reduce, so rank 0's watchdog ends the job."""
    start()
    for _ in range(3):
        checked_all_reduce(256)
    say("three all-reduces are right")
    if RANK == 1:
        time.sleep(600)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    checked_all_reduce(512)


JOBS = [all_reduce, sub_groups, graph, experts, restart, timeout]
{job.__name__: job for job in JOBS}[sys.argv[1]]()
finish()
