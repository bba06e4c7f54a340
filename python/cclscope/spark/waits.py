"""Each wait, followed back to the rank at its root, as src/analysis/waits.rs does it. It goes in order of time, so on the driver."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

MOST_CAUSES = 4
# A rank, and whether it was late among ranks that do the same work.
Cause = tuple[int, bool]


class _History:
    def __init__(self) -> None:
        # Each of its waits' causes, and the nanoseconds up to and with it: those caused among equals, and the others.
        self.waits: list[tuple[list[tuple[Cause, float]], int, int]] = [([], 0, 0)]
        self.busy = 0
        self.marks: dict[str, tuple[int, int]] = {}

    def since(self, series: str) -> tuple[int, int, int]:
        count, busy = self.marks.get(series, (0, 0))
        return self.waits[-1][1] - self.waits[count][1], self.waits[-1][2] - self.waits[count][2], self.busy - busy


def pipelines(pairs: Iterable[tuple[int, int]]) -> dict[int, int]:
    """For each rank in a chain or a ring of lone sends, that pipeline's lowest rank."""
    neighbours, found = collections.defaultdict(set), {}
    for sender, receiver in pairs:
        neighbours[sender].add(receiver)
        neighbours[receiver].add(sender)
    for first in sorted(neighbours):
        members, fresh, is_chain = [], {first}, True
        while fresh:
            rank = fresh.pop()
            if rank in neighbours:
                is_chain &= len(neighbours[rank]) <= 2
                members.append(rank)
                fresh |= neighbours.pop(rank)
        found.update({rank: first for rank in members if is_chain})
    return found


def _causes(row: Any, lateness: int, history: _History, typical: _History) -> list[tuple[Cause, float]]:
    of_last, of_typical = history.since(row.series), typical.since(row.series)
    among_equals = min(max(of_last[0] - of_typical[0], 0), lateness)
    not_own = min(max(of_last[2] - of_typical[2], among_equals), lateness)
    passed_on = among_equals, min(max(of_last[1] - of_typical[1], 0), not_own - among_equals)
    causes: dict[Cause, float] = collections.defaultdict(float)
    causes[row.culprit, row.is_among_equals] += lateness - not_own + 1e-3
    causes[row.culprit, False] += not_own - sum(passed_on)
    recent = history.waits[history.marks.get(row.series, (0, 0))[0] :] if not_own else []
    for (_, *before), (earlier, *after) in zip(recent, recent[1:]):
        for cause, share in earlier:
            kind = int(not cause[1])
            causes[cause] += (sum(after) - sum(before)) * share * passed_on[kind] / max(of_last[kind], 1)
    largest = sorted(sorted(causes.items()), key=lambda item: -item[1])[:MOST_CAUSES]
    return [(cause, nanos / sum(item[1] for item in largest)) for cause, nanos in largest]


def caused(operations: Iterable[Any]) -> dict[int, float]:
    """Each operation has its `series`, `culprit` and `is_among_equals`, and `parts`: each rank's wait and duration."""
    histories: dict[int, _History] = collections.defaultdict(_History)
    totals: dict[int, float] = collections.defaultdict(float)
    for row in operations:
        others = sorted((waited, rank) for waited, rank, _ in row.parts if rank != row.culprit)
        if row.culprit is not None and others:
            lateness, typical = others[(len(others) - 1) // 2]
            causes = _causes(row, lateness, histories[row.culprit], histories[typical])
            share = sum(share for (_, is_among_equals), share in causes if is_among_equals)
            for waited, rank in others:
                if waited > 0:
                    _, equal, unequal = histories[rank].waits[-1]
                    histories[rank].waits.append(
                        (causes, equal + int(waited * share), unequal + waited - int(waited * share))
                    )
            for (rank, _), share in causes:
                totals[rank] += share * sum(waited for waited, _ in others)
        for _, rank, nanos in row.parts:
            history = histories[rank]
            history.busy += nanos
            history.marks[row.series] = len(history.waits) - 1, history.busy
    return totals
