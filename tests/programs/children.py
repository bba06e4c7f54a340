"""Children that end without their exit handlers: children.py WAY... Each way leaves 200 spans of its name."""

import concurrent.futures
import multiprocessing
import os
import sys

import cclscope

TASKS, SPANS = 10, 20
forking = multiprocessing.get_context("fork")


def work(name):
    for _ in range(SPANS):
        with cclscope.span(name):
            pass
    return 0


def processes(context, name):
    for _ in range(TASKS):
        child = context.Process(target=work, args=(name,))
        child.start()
        child.join()
        assert child.exitcode == 0


def pool():
    # It ends its workers with SIGTERM.
    with forking.Pool(2) as workers:
        workers.map(work, ["pool"] * TASKS)


def executor():
    with concurrent.futures.ProcessPoolExecutor(2, mp_context=forking) as workers:
        list(workers.map(work, ["executor"] * TASKS))


def loader():
    from torch.utils.data import DataLoader

    list(DataLoader(["loader"] * TASKS, batch_size=None, collate_fn=work, num_workers=2))


def leave_at_once():
    for _ in range(TASKS):
        if os.fork() == 0:
            work("exit")
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7


WAYS = {
    "process": lambda: processes(forking, "process"),
    "forkserver": lambda: processes(multiprocessing.get_context("forkserver"), "forkserver"),
    "pool": pool,
    "executor": executor,
    "loader": loader,
    "exit": leave_at_once,
}

if __name__ == "__main__":
    for way in sys.argv[1:]:
        with cclscope.span("parent"):
            WAYS[way]()
