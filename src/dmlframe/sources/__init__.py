"""Sources move batches between a frame and the engine. They hold no statistics."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import pandas as pd
import polars as pl

from dmlframe.core.errors import DMLError
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.pandas_frame import PandasSource
from dmlframe.sources.polars_frame import PolarsSource
from dmlframe.sources.stream import StreamSource

# The module and class of each lazy frame, and of its backend. A frame can exist only once its module is imported.
_BACKENDS = (
    ("polars", "LazyFrame", "polars_lazy", "PolarsBackend"),
    ("duckdb", "DuckDBPyRelation", "duckdb_relation", "DuckDBBackend"),
    ("dask.dataframe", "DataFrame", "dask_frame", "DaskBackend"),
    ("pyspark.sql", "DataFrame", "spark_frame", "SparkBackend"),
)


def open_source(frame: Any) -> MemorySource | StreamSource:
    if isinstance(frame, (pl.DataFrame, pd.DataFrame)):
        return open_memory(frame)
    for library, kind, module, backend in _BACKENDS:
        if isinstance(frame, getattr(sys.modules.get(library), kind, ())):
            return StreamSource(getattr(import_module(f"{__name__}.{module}"), backend)(frame))
    raise DMLError(f"Expected a Polars, pandas, DuckDB, Dask or Spark data frame, not a {type(frame).__name__}.")


def open_memory(frame: Any) -> MemorySource:
    if isinstance(frame, pl.DataFrame):
        return PolarsSource(frame)
    if isinstance(frame, pd.DataFrame):
        return PandasSource(frame)
    raise DMLError(f"Expected a Polars or pandas data frame in memory, not a {type(frame).__name__}. Collect it first.")
