"""takes_descriptors.py ROUNDS PAUSE: a job that closes descriptors that it never opened, and reuses their numbers.

It fails if anyone else writes to its files, closes them, or holds its pipe open.
"""

import os
import resource
import select
import sys
import time

import cclscope

DESCRIPTORS = 1100
rounds, pause = int(sys.argv[1]), float(sys.argv[2])
hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, hard_limit))

reading_end, writing_end = os.pipe()
with cclscope.span("start"):
    time.sleep(0.2)
os.close(writing_end)
assert select.select([reading_end], [], [], 60)[0], "the pipe is held open"

for number in range(rounds):
    os.closerange(3, DESCRIPTORS)
    checkpoint = os.open("checkpoint", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(checkpoint, b"weights")
    # In every other round the file takes nearly all numbers, whichever one the capture had.
    copies = [os.dup(checkpoint) for _ in range(1040 if number % 2 else 4)]
    with cclscope.span("round"):
        time.sleep(pause)
    for descriptor in [checkpoint, *copies]:
        assert os.fstat(descriptor).st_size == len(b"weights"), "the checkpoint was written to"
os.closerange(3, DESCRIPTORS)
