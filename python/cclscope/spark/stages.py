"""Runs the stages of `cclscope`, on the executors or on the driver. src/spark/mod.rs describes them."""

from __future__ import annotations

import atexit
import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from typing import Any

from .._binary import command, environment
from .._server import PROTOCOL

# The setting that names the command on the executors. Without it they get a copy of the driver's.
COMMAND_SETTING = "spark.cclscope.command"


class Stages:
    def __init__(self, spark: Any) -> None:
        self._spark = spark
        self._command = os.path.realpath(command())
        self._executors_command = spark.conf.get(COMMAND_SETTING, None)
        if self._executors_command is None:
            spark.sparkContext.addFile(self._command)
            self._executors_command = "./" + os.path.basename(self._command)
        # Executors fetch files whenever a data frame is computed, so those must stay until the driver ends.
        self._folder = tempfile.mkdtemp(prefix="cclscope-")
        atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        self._options = [f"--protocol={PROTOCOL}"]

    def share(self, option: str, content: str) -> None:
        """Give all later stages a file."""
        name = f"cclscope-{option}-{uuid.uuid4().hex}.json"
        path = os.path.join(self._folder, name)
        with open(path, "w", encoding="utf-8") as file:
            file.write(content)
        self._spark.sparkContext.addFile(path)
        self._options.append(f"--{option}={name}")

    def on_executors(self, stage: str, lines: Any) -> Any:
        """Pipe each partition of a data frame through a stage. Both frames have one column, `line`."""
        # Spark runs the script in the folder that has the shared files.
        script = shlex.join([self._executors_command, "spark-stage", stage, *self._options])
        for special, escaped in (("\\", "\\\\"), ("'", "\\'"), ("{", "{{"), ("}", "}}")):
            script = script.replace(special, escaped)
        return self._spark.sql(f"select transform(line) using '{script}' as (line string) from {{lines}}", lines=lines)

    def on_driver(self, stage: str, lines: Any = None) -> list[str]:
        """Pipe a whole data frame through a stage, one partition at a time."""
        arguments = [self._command, "spark-stage", stage, *self._options]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            arguments, stdin=pipe, stdout=pipe, stderr=pipe, cwd=self._folder, env=environment()
        ) as process:
            assert process.stdin is not None
            try:
                # A stage that fails stops reading, and says why below.
                with contextlib.suppress(BrokenPipeError):
                    for row in [] if lines is None else _computed(lines):
                        process.stdin.write(row.line.encode() + b"\n")
                output, errors = process.communicate()
            finally:
                process.kill()
        if process.returncode:
            cause = errors.decode(errors="replace").strip() or f"it ended with status {process.returncode}"
            raise OSError(f"the stage {stage} of {self._command} failed: {cause}")
        return [line.decode() for line in output.splitlines()]


def _computed(lines: Any) -> Any:
    """An iterator alone would compute one partition at a time. The shuffle has all of them computed side by side."""
    return lines.repartition("line").toLocalIterator(prefetchPartitions=True)
