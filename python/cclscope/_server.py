"""A `cclscope serve --stdio` process. src/serve.rs describes the protocol."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from typing import Any

from ._binary import command, environment

# The same number as in src/serve.rs.
PROTOCOL = 3


class Error(Exception):
    """cclscope could not do what was asked. The message is the command's."""

    __module__ = "cclscope"


class Server:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._turn = threading.Lock()
        self._is_closed = False
        try:
            self._command = command()
            self._stderr = tempfile.TemporaryFile()
            # In a session of its own, the process doesn't get the Ctrl-C that is meant for Python.
            self._process = subprocess.Popen(
                [self._command, "serve", "--stdio"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env=environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"can't run cclscope: {error}") from error
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests = self._process.stdin
        self._answers = self._process.stdout

    def check_release(self) -> None:
        """Read the greeting. A command from before `serve` gives none."""
        try:
            protocol = json.loads(self._answers.readline())["protocol"]
        except (ValueError, KeyError, TypeError):
            protocol = None
        if protocol != PROTOCOL:
            raise Error(f"{self._command} is of another release than this package, or can't run. Install both together")

    def ask(self, request: str, **arguments: Any) -> bytes:
        if os.getpid() != self._owner:
            raise Error("the profile belongs to the process that loaded it. Load it again after a fork")
        line = json.dumps({"request": request, **arguments}).encode() + b"\n"
        answer: Future[bytes] = Future()

        def exchange() -> None:
            try:
                with self._turn:
                    answer.set_result(self._exchange(line))
            except Exception as error:
                answer.set_exception(error)

        # Ctrl-C interrupts only the main thread. This one reads its answer to the end, so no later request gets it.
        threading.Thread(target=exchange, name="cclscope", daemon=True).start()
        return answer.result()

    def _exchange(self, line: bytes) -> bytes:
        try:
            self._requests.write(line)
            self._requests.flush()
            header = json.loads(self._answers.readline())
            body = self._answers.read(header["bytes"])
        except (OSError, ValueError):
            raise self._why_it_ended() from None
        if len(body) < header["bytes"]:
            raise self._why_it_ended()
        if header["failed"]:
            raise Error(body.decode())
        return body

    def _why_it_ended(self) -> Error:
        if self._is_closed:
            return Error("the profile is closed")
        self._process.kill()
        status = self._process.wait()
        self._stderr.seek(0)
        last_words = self._stderr.read().decode(errors="replace").strip()
        how = f"by signal {-status}" if status < 0 else f"with status {status}"
        return Error(f"cclscope has ended {how}. {last_words}".strip())

    def close(self) -> None:
        """End the process, whatever it is doing. A file that it was writing stays as it was before."""
        if os.getpid() != self._owner:
            return
        self._is_closed = True
        self._process.kill()
        self._process.wait()
        # What it has unpacked is removed by a child of its own, which holds the pipe open until that is done.
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            self._answers.read()
        for file in (self._requests, self._answers, self._stderr):
            with contextlib.suppress(OSError, RuntimeError):
                file.close()
