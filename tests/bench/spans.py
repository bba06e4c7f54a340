"""The nanoseconds of a Python span on the host at best, without the loop around it.

Run it with CCLSCOPE_DIR set, and without.
"""

import time

from cclscope import span


def bare():
    for _ in range(5000):
        pass


def plain():
    for _ in range(5000):
        with span("a"):
            pass


def tagged():
    for _ in range(5000):
        with span("a", microbatch=3):
            pass


@span("a")
def decorated():
    pass


def calls():
    for _ in range(5000):
        decorated()


def nanos(loop):
    times = []
    for _ in range(51):
        # The drain empties the thread's queue meanwhile.
        time.sleep(0.01)
        start = time.perf_counter_ns()
        loop()
        times.append((time.perf_counter_ns() - start) / 5000)
    return min(times)


for loop in (plain, calls, tagged):
    print(f"{loop.__name__}: {nanos(loop) - nanos(bare):.0f} ns")
