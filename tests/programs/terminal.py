"""terminal.py CCLSCOPE: types Ctrl-C, Ctrl-Z and `fg` at a job that an interactive bash runs under `cclscope run`."""

import os
import pty
import signal
import sys

JOB = """
import signal, sys
interrupts = []
signal.signal(signal.SIGINT, lambda *_: (interrupts.append(1), print("job: interrupted", flush=True)))
print("job: ready", flush=True)
print("job: read", input(), "after", len(interrupts), flush=True)
sys.exit(7)
"""

with open("job.py", "w") as file:
    file.write(JOB)
shell, terminal = pty.fork()
if shell == 0:
    for inherited in [signal.SIGINT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU]:
        signal.signal(inherited, signal.SIG_DFL)
    os.execvp("bash", ["bash", "--norc", "--noediting", "-i"])


def type_and_expect(keys, answer):
    os.write(terminal, keys.encode())
    seen = ""
    while answer not in seen:
        shown = os.read(terminal, 1000).decode()
        print(shown, end="", flush=True)
        seen += shown


type_and_expect(f"{sys.argv[1]} run -o capture -- {sys.executable} job.py\n", "job: ready")
type_and_expect("\x03", "job: interrupted")
type_and_expect("\x1a", "Stopped")
type_and_expect("fg\n", "job.py")
type_and_expect("words\n", "nothing was captured")
type_and_expect("echo status $? $((6 * 7))\n", " 42")
os.write(terminal, b"exit\n")
os.waitpid(shell, 0)
