"""Starts ranks on the virtual GPU, and gives them kernels that wait for each other without NCCL. They move no data."""

import ctypes
import faulthandler
import functools
import mmap
import multiprocessing.connection
import warnings
import os
import sys

import torch
import torch.distributed as dist

LIMIT_SECONDS = 220
# The virtual GPU's clock runs at 1 GHz.
CYCLES_PER_MS = 1_000_000
KERNEL_MS = 2
SEMAPHORE_BYTES = 64
MOST_RANKS = 4
SEMAPHORES_FILE = "semaphores"

libc = ctypes.CDLL(None)
cudart = ctypes.CDLL("libcudart.so.12")


def work(milliseconds):
    torch.cuda._sleep(int(milliseconds * CYCLES_PER_MS))


@functools.cache
def _shared_memory():
    with open(SEMAPHORES_FILE, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


class Team:
    """A semaphore for each sender and receiver, in a file that all ranks map. Streams post and wait."""

    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    @staticmethod
    def prepare():
        with open(SEMAPHORES_FILE, "wb") as file:
            file.truncate(SEMAPHORE_BYTES * MOST_RANKS**2)
        team = Team(0, MOST_RANKS)
        for sender in range(MOST_RANKS):
            for receiver in range(MOST_RANKS):
                assert libc.sem_init(team._semaphore(sender, receiver), 1, 0) == 0

    def _semaphore(self, sender, receiver):
        return ctypes.byref(
            ctypes.c_char.from_buffer(_shared_memory(), SEMAPHORE_BYTES * (sender * MOST_RANKS + receiver))
        )

    def send(self, stream):
        for peer in range(self.size):
            cudart.cudaLaunchHostFunc(
                ctypes.c_void_p(stream.cuda_stream), libc.sem_post, self._semaphore(self.rank, peer)
            )

    def receive(self, stream):
        for peer in range(self.size):
            cudart.cudaLaunchHostFunc(
                ctypes.c_void_p(stream.cuda_stream), libc.sem_wait, self._semaphore(peer, self.rank)
            )
        with torch.cuda.stream(stream):
            work(KERNEL_MS)

    def meet(self, stream=None):
        self.send(stream or torch.cuda.current_stream())
        self.receive(stream or torch.cuda.current_stream())


def say_ran(what):
    """On a line of its own, whatever the other ranks and gloo are printing."""
    os.write(1, f"\nran {what}\n".encode())


def wait_for(stream):
    """PyTorch doesn't see this, and so doesn't forbid it."""
    cudart.cudaStreamSynchronize(ctypes.c_void_p(stream.cuda_stream))


def capture(body):
    """torch.cuda.graph would synchronise, which the ranks forbid."""
    graph = torch.cuda.CUDAGraph()
    cudart.cudaDeviceSynchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        body()
        graph.capture_end()
    return graph


def _rank(rank, size, main):
    faulthandler.dump_traceback_later(LIMIT_SECONDS, exit=True)
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=size)
    # A hook that read a tensor's values would raise an error.
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    torch.cuda.set_sync_debug_mode("error")
    main(rank)
    cudart.cudaDeviceSynchronize()
    dist.barrier()
    libc.exit(0)


def run(size, main):
    """Forking saves each rank the import of PyTorch."""
    Team.prepare()
    ranks = [
        multiprocessing.get_context("fork").Process(target=_rank, args=(rank, size, main), daemon=True)
        for rank in range(size)
    ]
    for each in ranks:
        each.start()
    while (codes := [each.exitcode for each in ranks]) != [0] * size:
        if any(codes):
            sys.exit(f"the ranks exited with {codes}")
        multiprocessing.connection.wait([each.sentinel for each in ranks if each.exitcode is None], 0.1)
