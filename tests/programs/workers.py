"""workers.py METHOD RANKS: a job whose ranks each run 5 workers in turn, with 10 spans `load` in each worker.

With 0 ranks the main process has the workers and records nothing itself. With 1 it records a span. With more it starts
that many processes that share a communicator, as `torch.multiprocessing.spawn` does.
"""

import multiprocessing
import sys
import time

import cclscope
from cclscope import _api


def load():
    for _ in range(10):
        with cclscope.span("load"):
            pass
    # Until its events are in its file, however it ends.
    time.sleep(0.15)


def run_workers(context):
    for _ in range(5):
        worker = context.Process(target=load)
        worker.start()
        worker.join()
        assert worker.exitcode == 0


def run_rank(method, rank, ranks):
    _api.api.comm_open(_api.CommInfo(7, rank, ranks, _api.HOST, 0, b"test"), None)
    with cclscope.span("main"):
        run_workers(multiprocessing.get_context(method))


if __name__ == "__main__":
    method, ranks = sys.argv[1], int(sys.argv[2])
    if ranks == 0:
        run_workers(multiprocessing.get_context(method))
    elif ranks == 1:
        with cclscope.span("main"):
            run_workers(multiprocessing.get_context(method))
    else:
        spawn = multiprocessing.get_context("spawn")
        processes = [spawn.Process(target=run_rank, args=(method, rank, ranks)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0
