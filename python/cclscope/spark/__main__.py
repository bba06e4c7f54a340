"""python -m cclscope.spark INPUT OUTPUT. spark-submit takes this file too."""

import argparse

from pyspark.sql import SparkSession

from cclscope.spark import analyse

parser = argparse.ArgumentParser(
    prog="python -m cclscope.spark", description="Align the hosts' clocks, and write the report's tables."
)
parser.add_argument("input", help="the folder that `cclscope export --parquet` wrote to")
parser.add_argument("output", help="a folder for collectives/, stragglers/ and clocks/, which must not be there yet")
parser.add_argument(
    "--no-stragglers", action="store_true", help="leave that table out, for a job too large for the driver"
)
arguments = parser.parse_args()
spark = SparkSession.builder.appName("cclscope").getOrCreate()
tables = analyse(spark, arguments.input, stragglers=not arguments.no_stragglers)
for name, table in tables._asdict().items():
    if table is not None:
        table.write.parquet(f"{arguments.output}/{name}")
