"""The report's collectives and stragglers on a Spark cluster, from the Parquet of `cclscope export --parquet`."""

from .tables import Tables, analyse

__all__ = ["Tables", "analyse"]
