"""Reads the folder that `cclscope export --parquet` wrote to, in this release or in the first."""

from __future__ import annotations

import json
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.sql import Window
from pyspark.sql import functions as sql

from .._compute import PAUSE

# The first release wrote neither these columns of `operations`, nor the tables `ranks` and `communicators`.
_LATER_COLUMNS = {
    "ending": "long",
    "start_error_us": "long",
    "end_error_us": "long",
    "seq_is_inferred": "long",
    "seq_counts": "string",
}


def _as_dicts(frame: Any) -> list[dict[str, Any]]:
    return [row.asDict() for row in frame.collect()]


def _optional_table(spark: Any, path: str) -> Any:
    try:
        return spark.read.option("mergeSchema", "true").parquet(path)
    except AnalysisException:
        return None


def _union(*frames: Any) -> Any:
    first, *others = [frame for frame in frames if frame is not None]
    for other in others:
        first = first.unionByName(other, allowMissingColumns=True)
    return first


def _tagged_lines(frame: Any, tag: str) -> Any:
    return None if frame is None else frame.selectExpr(f"to_json(named_struct('{tag}', struct(*))) as line")


def _early_ranks(early: Any) -> Any:
    return early.groupBy("rank", "host", "device", "clock", "aborted").agg(
        sql.expr("min(gpu_error_ns) as gpu_error_ns"),
        sql.expr("bigint(coalesce(device rlike 'CPU threads|virtual GPU', false)) as emulated"),
    )


def _early_communicators(early: Any) -> Any:
    members = early.groupBy("comm", "comm_size", "role").agg(sql.expr("collect_set(rank) as members"))
    return members.selectExpr("*", "0L as mixed", "1L as from_start")


def _upgraded(early: Any) -> Any:
    """These rows have polling's error only as a part of `gpu_error_ns`, so it counts for both the start and the end."""
    polling_us = ((sql.col("gpu_error_ns") - sql.min("gpu_error_ns").over(Window.partitionBy("rank"))) / 1000).cast(
        "long"
    )
    return early.withColumns(
        {
            "ending": sql.col("end_is_unsure"),
            "start_error_us": polling_us,
            "end_error_us": polling_us,
            "seq_is_inferred": sql.lit(0),
        }
    )


class Exported:
    def __init__(self, spark: Any, folder: str) -> None:
        operations = spark.read.option("mergeSchema", "true").parquet(f"{folder}/operations")
        missing = {name: kind for name, kind in _LATER_COLUMNS.items() if name not in operations.columns}
        self._operations = operations.withColumns({name: sql.lit(None).cast(kind) for name, kind in missing.items()})
        self._spark = spark
        self._folder = folder

        by_rank = self._operations.withColumn("file", sql.input_file_name()).groupBy("rank")
        survey = by_rank.agg(
            sql.expr("min(file) != max(file) as is_twice"),
            sql.expr("any(ending is null) as is_early"),
            sql.expr("collect_set(if(seq_is_inferred = 1, comm, null)) as unnumbered"),
        ).collect()
        twice = [row.rank for row in survey if row.is_twice]
        if twice:
            raise ValueError(
                f"{folder} has rank {min(twice)}'s operations twice: export each host once, under a launcher that gives ranks"
            )
        self._unnumbered = sorted({comm for row in survey for comm in row.unnumbered})
        # Spark logs a stack trace for each table that it doesn't find.
        is_all_early = bool(survey) and all(row.is_early for row in survey)
        self._ranks: Any = None if is_all_early else _optional_table(spark, f"{folder}/ranks")
        self._communicators: Any = None if is_all_early else _optional_table(spark, f"{folder}/communicators")
        if any(row.is_early for row in survey):
            self._upgrade()
        if self._ranks is None or self._communicators is None:
            raise ValueError(f"{folder} lacks the table ranks or communicators: export the hosts again")

    def _upgrade(self) -> None:
        early = self._operations.where("ending is null")
        self._ranks = _union(self._ranks, _early_ranks(early))
        self._communicators = _union(self._communicators, _early_communicators(early))
        self._operations = _union(self._operations.where("ending is not null"), _upgraded(early))

    def operations(self) -> Any:
        """Each row as JSON, with all the ranks of an operation in one partition."""
        # Operations without numbers are matched by their order, which takes their whole series.
        number = sql.when(~sql.col("comm").isin(self._unnumbered), sql.col("seq"))
        partitioned = self._operations.repartition("comm", "sender", "receiver", "seq_counts", number)
        return partitioned.selectExpr("to_json(struct(*)) as line")

    def outline(self) -> str:
        """All that is known beside the operations, as JSON."""
        merged = set(self._communicators.columns) - {"comm", "members"}
        communicators = self._communicators.groupBy("comm").agg(
            sql.expr("array_distinct(flatten(collect_set(members))) as members"),
            *(sql.max(name).alias(name) for name in sorted(merged)),
        )
        return json.dumps({"ranks": _as_dicts(self._ranks), "communicators": _as_dicts(communicators.orderBy("comm"))})

    def with_activity(self, packed: Any) -> Any:
        """Add the lines that the job's graph needs beside its operations: the marks, and the waits between streams."""
        has_marks = "exited" in self._ranks.columns
        marks = _optional_table(self._spark, f"{self._folder}/marks") if has_marks else self._early_marks()
        has_waits = "stream" in self._operations.columns
        waits = _optional_table(self._spark, f"{self._folder}/stream_waits") if has_waits else None
        return _union(packed, _tagged_lines(marks, "mark"), _tagged_lines(waits, "stream_wait"))

    def _early_marks(self) -> Any:
        """The steps, and the spans in which cclscope's own use of torch.profiler held a rank up."""
        spans = _optional_table(self._spark, f"{self._folder}/spans")
        if spans is None:
            return None
        is_pause = (spans.name == PAUSE) & (spans.category == "user")
        marks = spans.where((is_pause | (spans.category == "step")) & spans.cut.isNull())
        kind = "if(category = 'step', 'step', 'host_span') as kind"
        return marks.selectExpr("rank", kind, "name", "step", "start_ns", "end_ns")
