"""One clock for all hosts. The cluster finds what each operation says about two clocks, and `cclscope` fits that."""

from __future__ import annotations

import json
import subprocess
from typing import Any

from .._binary import command

OBSERVATIONS = """
with usable as (
  select * from (
    select *, first(struct(op, bytes)) over (partition by series, seq order by rank) as firsts from numbered)
  where state = 'done' and bytes != 0 and aborted = 0 and start_ns is not null and (sender is not null
    or op in ('all_reduce', 'all_gather', 'reduce_scatter') and op = firsts.op and bytes = firsts.bytes)),
sides as (
  select series, seq, clock_index, max(end_ns) as last_end, max(gpu_error_ns) as slack,
    max(if(op != 'recv', start_ns, null)) as start, min(if(op != 'send' and end_is_unsure != 1, end_ns, null)) as stop
  from usable group by all),
pairs as (
  select series, seq, struct(clock_index, last_end, slack, start, stop) as b,
    first(struct(clock_index, last_end, slack, start, stop)) over (partition by series, seq order by clock_index) as a
  from sides)
select a.clock_index as a, b.clock_index as b, b.last_end as time, a.start - b.stop as at_least, a.stop - b.start as at_most,
  a.last_end - b.last_end as guess,
  a.slack + b.slack + 2000 + greatest(coalesce(a.last_end - a.start, 0), coalesce(b.last_end - b.start, 0)) div 2000 as slack
from pairs where a.clock_index != b.clock_index and coalesce(a.start - b.stop, a.stop - b.start) is not null
order by series, seq
"""
FAR = 1 << 62


def _fit(spark: Any) -> list[tuple[list[list[int]], int | None]]:
    with subprocess.Popen([command(), "fit-clocks"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as fit:
        assert fit.stdin is not None
        for row in spark.sql(OBSERVATIONS).toLocalIterator():
            fit.stdin.write(json.dumps([row.a, row.b, row.asDict()]) + "\n")
        answer = fit.communicate()[0]
    if fit.returncode:
        raise OSError("cclscope could not fit the clocks")
    return [(knots, error) for knots, error in json.loads(answer)]


def align(spark: Any, operations: Any) -> Any:
    """The operations with `start` and `stop` on the first rank's clock, and each rank's `clock_error_ns`."""
    clocks = [row.clock for row in operations.groupBy("clock").min("rank").orderBy("min(rank)").collect()]
    numbers = spark.createDataFrame(
        [(clock, index) for index, clock in enumerate(clocks)], "clock string, clock_index long"
    )
    operations.join(numbers, "clock").createOrReplaceTempView("numbered")
    fitted, pieces = _fit(spark), []
    for index in range(len(clocks)):
        knots, error = fitted[index] if index < len(fitted) else ([[0, 0]], None)
        # It runs straight between its knots, and stays level beyond them.
        knots = [[-FAR // 2, knots[0][1]], *knots, [FAR, knots[-1][1]]]
        pieces += [(index, error, *before, *after) for before, after in zip(knots, knots[1:])]
    spark.createDataFrame(
        pieces, "clock_index long, error long, t0 long, c0 long, t1 long, c1 long"
    ).createOrReplaceTempView("pieces")

    def corrected(time: str, piece: str) -> str:
        return f"{time} + {piece}.c0 + bigint(round(double({piece}.c1 - {piece}.c0) * double({time} - {piece}.t0) / double({piece}.t1 - {piece}.t0)))"

    def meets(time: str, piece: str) -> str:
        return f"join pieces {piece} on {piece}.clock_index = n.clock_index and coalesce({time}, 0) between {piece}.t0 and {piece}.t1 - 1"

    return spark.sql(f"""
        select /*+ broadcast(p, q) */ n.*, p.error + gpu_error_ns as clock_error_ns, {corrected("start_ns", "p")} as start,
          greatest({corrected("start_ns", "p")}, {corrected("end_ns", "q")}) as stop
        from numbered n {meets("start_ns", "p")} {meets("end_ns", "q")}""")
