"""The tables, by the rules of src/analysis/operations.rs and waits.rs."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import clocks, waits

ENTRIES = """
select *, if(state = 'done' and end_is_unsure = 0, stop - start, null) as nanos,
  op in ('all_reduce', 'all_gather', 'reduce_scatter', 'all_to_all') as waits_for_all
from aligned
"""
INSTANCES = """
select series, seq, first(comm) as comm, first(sender) is not null as is_transfer, min_by(op, rank) as op, max(bytes) as bytes,
  max(comm_size) as size, count(*) as ranks_seen, max(shared) = 0 as is_alone, every(state = 'done') as is_done,
  first(dtype, true) as dtype, first(algorithm, true) as algorithm, first(protocol, true) as protocol, min(nanos) as latency,
  min_by(waits_for_all, rank) as waits_for_all, count(start) > 1 as has_arrivals,
  if(count(nanos) = count(*), min(struct(nanos, rank)), null) as shortest,
  min(if(start is null, null, struct(start, rank, clock, gpu_error_ns, clock_error_ns))) as earliest,
  max(if(start is null, null, struct(start, -rank as tie, rank, clock, gpu_error_ns, clock_error_ns))) as latest,
  min(if(op = 'send', rank, null)) as from_rank, min(if(op = 'recv', rank, null)) as to_rank
from entries group by series, seq
"""
COLLECTIVES = """
select comm, seq, op, bytes, dtype, algorithm, protocol, ranks_seen, latency_us, start_skew_us, last_rank, algbw_gbps,
  algbw_gbps * case
    when op = 'all_reduce' then 2d * (size - 1) / size
    when op in ('all_gather', 'reduce_scatter', 'all_to_all', 'gather', 'scatter') then 1d * (size - 1) / size else 1 end as busbw_gbps
from (
  select comm, seq, op, bytes, dtype, algorithm, protocol, ranks_seen, size, latency / 1e3 as latency_us,
    if(has_arrivals, latest.start - earliest.start, null) / 1e3 as start_skew_us, if(has_arrivals, latest.rank, null) as last_rank,
    if(is_alone and bytes > 0 and latency > 0, double(bytes) / latency, null) as algbw_gbps
  from instances where not is_transfer)
"""
WAITS = """
with judged as (
  select i.*, if(waits_for_all, shortest, null) as least,
    is_done and bytes != 0 and ranks_seen >= if(is_transfer, 2, greatest(members, 2)) as is_whole,
    coalesce(has_arrivals and latest.start - earliest.start > if(earliest.clock = latest.clock,
      earliest.gpu_error_ns + latest.gpu_error_ns, earliest.clock_error_ns + latest.clock_error_ns), false) as by_start,
    waits_for_all and not (spans_stages and coalesce(not has_arrivals
      or latest.start >= :since and latest.start - :until <= :until - :since, true)) as is_among_equals
  from instances i join comms using (comm))
select series, seq, first(is_among_equals) as is_among_equals, first(if(has_arrivals, latest.start, null)) as arrived,
  first(case when not is_whole then null when by_start then latest.rank else least.rank end) as culprit,
  collect_list(array(
    coalesce(if(by_start,
      least(coalesce(if(stop >= latest.start or j.waits_for_all, latest.start - start, 0), 0), nanos - least.nanos),
      nanos - least.nanos), 0),
    rank, coalesce(stop - start, 0))) as parts
from entries join judged j using (series, seq) group by series, seq order by arrived, series, seq
"""


class Tables(NamedTuple):
    """Spark's data frames, with the columns of the report's tables."""

    collectives: Any
    stragglers: Any
    clocks: Any


def _caused_waits(spark: Any) -> dict[int, float]:
    lone = "from entries e join instances i using (series, seq) where is_transfer and shared = 0"
    pairs = spark.sql(f"select distinct from_rank, to_rank {lone} and from_rank != to_rank").collect()
    since, until = spark.sql(f"select min(start), max(start) {lone}").first()
    pipeline_of, comms = waits.pipelines(pairs), []
    for comm, ranks in spark.sql("select comm, collect_set(rank) from entries group by comm").collect():
        stages = [pipeline_of[rank] for rank in ranks if rank in pipeline_of]
        comms.append((comm, len(ranks), len(set(stages)) < len(stages)))
    spark.createDataFrame(comms, "comm string, members long, spans_stages boolean").createOrReplaceTempView("comms")
    query = WAITS.replace(":since", f"bigint({since or 'null'})").replace(":until", f"bigint({until or 'null'})")
    return waits.caused(spark.sql(query).toLocalIterator())


def analyse(spark: Any, folder: str) -> Tables:
    """`folder` has one attempt of one job. The session gets some temporary views."""
    operations = spark.read.parquet(f"{folder}/operations").selectExpr(
        "*", "concat_ws(' ', comm, sender, receiver) as series"
    )
    twice = operations.groupBy("series", "seq", "rank", "op").count().where("count > 1").first()
    if twice:
        raise ValueError(
            f"{folder} has rank {twice.rank}'s operations twice: export each host once, under a launcher that gives ranks"
        )
    clocks.align(spark, operations).createOrReplaceTempView("aligned")
    spark.sql(ENTRIES).cache().createOrReplaceTempView("entries")
    spark.sql(INSTANCES).cache().createOrReplaceTempView("instances")
    spark.createDataFrame(list(_caused_waits(spark).items()), "rank long, nanos double").createOrReplaceTempView(
        "caused"
    )
    spark.sql(
        "select rank, first(host) as host, first(clock_error_ns) / 1e3 as clock_error_us from entries group by rank"
    ).createOrReplaceTempView("ranks")
    stragglers = """
        select rank, host, coalesce(times_last, 0) as times_last, round(coalesce(nanos, 0)) / 1e3 as caused_wait_us
        from ranks left join caused using (rank) left join (
          select latest.rank, count(*) as times_last from instances where has_arrivals and not is_transfer group by all) using (rank)
        where times_last > 0 or nanos >= 1 order by caused_wait_us desc, times_last desc"""
    return Tables(spark.sql(COLLECTIVES), spark.sql(stragglers), spark.table("ranks"))
