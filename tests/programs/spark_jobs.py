"""Runs `python -m cclscope.spark` on each folder that is named, in one Spark session, since starting one takes long."""

import runpy
import sys

import duckdb

FIRST_RELEASES_COLUMNS = (
    "host, clock, rank, device, comm, comm_size, role, seq, op, sender, receiver, bytes, dtype, algorithm, protocol, "
    "call_start_ns, call_end_ns, start_ns, end_ns, state, shared, end_is_unsure, gpu_error_ns, aborted, within"
)


def analyse(folder):
    sys.argv[1:] = [f"{folder}/tables", f"{folder}/out"]
    runpy.run_module("cclscope.spark", run_name="__main__")


current, real, early, twice = sys.argv[1:]
analyse(current)
analyse(real)

duckdb.sql(
    f"copy (select {FIRST_RELEASES_COLUMNS} from '{early}/exported/operations/*.parquet') to '{early}/tables/operations/all.parquet'"
)
analyse(early)

try:
    analyse(twice)
except ValueError as error:
    print(error)
