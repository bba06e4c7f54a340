"""The report's tables. Spark deals the operations out, and `cclscope` does all the analysis."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from pyspark.sql import functions as sql

from .exported import Exported
from .stages import Stages


class Tables(NamedTuple):
    """Spark's data frames, with the columns of the report's tables."""

    collectives: Any
    stragglers: Any
    clocks: Any


def _parsed(lines: Any, schema: str) -> Any:
    return lines.select(sql.from_json("line", schema, {"mode": "FAILFAST"}).alias("row")).select("row.*")


def _frame(spark: Any, lines: list[str], schema: str) -> Any:
    return spark.createDataFrame([json.loads(line) for line in lines], schema)


def analyse(spark: Any, folder: str, *, stragglers: bool = True) -> Tables:
    """`folder` has one attempt of one job. Without `stragglers`, that table is None and the driver needs far less memory."""
    stages = Stages(spark)
    (schemas,) = map(json.loads, stages.on_driver("schemas"))
    exported = Exported(spark, folder)
    operations = exported.operations()
    stages.share("outline", exported.outline())
    (alignment,) = stages.on_driver("place", stages.on_executors("observe", operations))
    stages.share("alignment", alignment)

    blamed = None
    if stragglers:
        rows = stages.on_driver("stragglers", exported.with_activity(stages.on_executors("pack", operations)))
        blamed = _frame(spark, rows, schemas["stragglers"])
    return Tables(
        # An operation's step follows from its ranks' steps, which are too many to send to every executor.
        collectives=_parsed(stages.on_executors("collectives", operations), schemas["collectives"]).drop("step"),
        stragglers=blamed,
        clocks=_frame(spark, stages.on_driver("clocks"), schemas["clocks"]),
    )
