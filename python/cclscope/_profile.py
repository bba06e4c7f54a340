"""A job's report and exports, from any input that `cclscope report` takes."""

from __future__ import annotations

import json
import math
import operator
import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Union

from ._server import Error, Server

if TYPE_CHECKING:
    import pyarrow

__all__ = ["Error", "Finding", "Profile", "Unchecked", "WhatIf", "load"]

Path = Union[str, "os.PathLike[str]"]


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with the job."""

    kind: str
    ranks: tuple[int, ...]
    text: str
    hosts: tuple[str, ...] = ()
    cause: str = ""
    """A short phrase from a fixed list, such as "skipped a call"."""
    evidence: str = ""
    gain_pct: float | None = None
    """The percentage of the step's time that a fix would save, if that is known."""
    advice: str = ""
    first_step: int | None = None
    """The step in which the fault begins, if that is in the middle of the input. The gain is that of its steps."""
    last_step: int | None = None
    """The last step with the fault, if it ends in the middle of the input."""


@dataclass(frozen=True)
class Unchecked:
    """A check that could not run on the input, or not wholly."""

    check: str
    reason: str
    """Why not, and what would collect the missing data."""


@dataclass(frozen=True)
class WhatIf:
    """What a replay of the job says of a change."""

    change: str
    ranks: tuple[int, ...]
    """The ranks that it changes. It is empty if it changes all."""
    measured_step_us: float
    step_us: float
    """The mean step with the change."""
    gain_pct: float | None
    """The percentage of the step's time that the change saves. It is negative if the step gets longer."""


def _finding(fields: dict[str, Any]) -> Finding:
    return Finding(**{**fields, "ranks": tuple(fields["ranks"]), "hosts": tuple(fields["hosts"])})


def _changes(changes: str | Iterable[str] | None, example: str) -> list[str]:
    """A mapping would pass for the list of its keys."""
    if changes is None:
        return []
    is_list = isinstance(changes, Iterable) and not isinstance(changes, (str, Mapping))
    listed = list(changes) if is_list else [changes]
    texts = [each for each in listed if isinstance(each, str)]
    if len(texts) < len(listed):
        raise TypeError(f"give text such as {example!r}, or a list of such texts, and not {changes!r}")
    return texts


def _encoded(path: Path) -> list[int]:
    """A path's bytes, which need not be UTF-8."""
    return list(os.fsencode(path))


def _encoded_output(path: Path) -> list[int]:
    """The server stays in the folder where the inputs were named, and Python may have left that."""
    return _encoded(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))


class Profile:
    """A job that `load` has read. A subprocess holds it until `close`, or until this object is collected."""

    verdict: Literal["findings", "healthy", "unknown"]
    """A job without findings is healthy only if every check could run."""
    findings: tuple[Finding, ...]
    unjudged: tuple[Unchecked, ...]
    summary: tuple[str, ...]
    """Where the time goes, in sentences."""
    warnings: tuple[str, ...]
    """What is missing from the input, or damaged."""
    notes: tuple[str, ...]
    """How to read the results."""
    table_names: tuple[str, ...]

    def __init__(self, server: Server, overview: bytes) -> None:
        self._server = server
        self._close = weakref.finalize(self, server.close)
        fields = json.loads(overview)
        self.findings = tuple(_finding(each) for each in fields["findings"])
        self.verdict = fields["verdict"]
        self.unjudged = tuple(Unchecked(**each) for each in fields["unjudged"])
        self.summary = tuple(fields["summary"])
        self.warnings = tuple(fields["warnings"])
        self.notes = tuple(fields["notes"])
        self.table_names = tuple(fields["table_names"])

    def table(self, name: str) -> pyarrow.Table:
        """One of `table_names`, with the columns that it has in `cclscope report --json`."""
        return self._ask_for_table("table", name=name)

    def path_of(self, seq: int, comm: str | None = None) -> pyarrow.Table:
        """The parts of the critical path through one collective, as `cclscope waits --path-of` gives them.

        `comm` is an id, a name such as "comm2" or a role. It is needed if several communicators have that number.
        """
        if seq < 0:
            raise ValueError("seq may not be negative")
        return self._ask_for_table("path_of", seq=operator.index(seq), comm=comm)

    def _ask_for_table(self, request: str, **arguments: object) -> pyarrow.Table:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise ImportError("cclscope's tables need pyarrow: pip install 'cclscope[arrow]'") from error
        content = self._server.ask(request, **arguments)
        return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read()

    def what_if(self, fix: str | Iterable[str] | None = None, *, scale: str | Iterable[str] | None = None) -> WhatIf:
        """Replay the job with all these changes at once, such as `fix="rank=2"` and `scale="all_reduce=0.5"`.

        They are those of `cclscope what-if`. A name that doesn't exist raises `Error`, which lists the choices.
        """
        fixes = _changes(fix, "rank=2")
        scales = _changes(scale, "all_reduce=0.5")
        fields = json.loads(self._server.ask("what_if", fixes=fixes, scales=scales))
        return WhatIf(**{**fields, "ranks": tuple(fields["ranks"])})

    def write_report(self, path: Path) -> None:
        """As `cclscope report -o`. The path's ending gives the format."""
        self._server.ask("write_report", path=_encoded_output(path))

    def write_timeline(self, path: Path) -> None:
        """As `cclscope trace -o`. The path's ending gives the format."""
        self._server.ask("write_timeline", path=_encoded_output(path))

    def write_traces(self, folder: Path) -> None:
        """As `cclscope export -o`: a PyTorch trace for each rank."""
        self._server.ask("write_traces", path=_encoded_output(folder))

    def write_parquet(self, folder: Path) -> None:
        """As `cclscope export --parquet -o`."""
        self._server.ask("write_parquet", path=_encoded_output(folder))

    def close(self) -> None:
        """End the subprocess. The attributes, and the tables that were fetched, stay."""
        self._close()

    def __enter__(self) -> Profile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    *inputs: Path | Iterable[Path],
    attempt: int | None = None,
    npkit_header: Path | None = None,
    warmup: int = 0,
    hang_timeout: float | None = None,
    baseline: Path | None = None,
) -> Profile:
    """Read and analyse a job. The inputs and options are those of `cclscope report`, and a bad one raises `Error`."""
    paths: list[Path] = []
    for each in inputs:
        paths.extend([each] if isinstance(each, (str, bytes, os.PathLike)) else each)
    if hang_timeout is not None and not 0 <= hang_timeout < math.inf:
        raise ValueError("hang_timeout must be a number of seconds, 0 or more")
    if warmup < 0 or (attempt is not None and attempt < 0):
        raise ValueError("neither warmup nor attempt may be negative")
    arguments = {
        "inputs": [_encoded(path) for path in paths],
        "attempt": None if attempt is None else operator.index(attempt),
        "npkit_header": None if npkit_header is None else _encoded(npkit_header),
        "warmup": operator.index(warmup),
        "hang_timeout": None if hang_timeout is None else float(hang_timeout),
        "baseline": None if baseline is None else _encoded(baseline),
    }
    server = Server()
    try:
        server.check_release()
        return Profile(server, server.ask("open", **arguments))
    except BaseException:
        server.close()
        raise
