"""Sources move batches between a frame and the engine. They hold no statistics.

narwhals says what a frame is. Code for one library remains where narwhals has no way, and each file says where.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import narwhals
import narwhals.stable.v2 as nw
import pandas as pd

from dmlframe.core.errors import DMLError
from dmlframe.sources.base import Kind
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.narwhals_frames import FrameSource, NarwhalsBackend
from dmlframe.sources.pandas_frame import PandasSource
from dmlframe.sources.stream import StreamSource

# narwhals cannot read a lazy frame in batches, so each engine that can has a backend. Ibis is collected.
_BACKENDS = {
    nw.Implementation.POLARS: ("polars_lazy", "PolarsBackend"),
    nw.Implementation.DUCKDB: ("duckdb_relation", "DuckDBBackend"),
    nw.Implementation.DASK: ("dask_frame", "DaskBackend"),
    nw.Implementation.PYSPARK: ("spark_frame", "SparkBackend"),
    nw.Implementation.PYSPARK_CONNECT: ("spark_frame", "SparkBackend"),
}


def open_source(frame: Any, held: bool = False) -> MemorySource | StreamSource:
    """The source for any frame that narwhals knows. One that is `held` outlives the call, and the caller's writes."""
    wrapper = None
    if is_narwhals(frame):
        frame, wrapper = frame.to_native(), type(frame).__module__.removesuffix(".dataframe")
    if isinstance(frame, pd.DataFrame):
        return PandasSource(frame, Kind(nw.Implementation.PANDAS, wrapper), held)
    if is_dask(frame):
        return _stream(frame, Kind(nw.Implementation.DASK, wrapper))
    try:
        opened = nw.from_native(frame, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise DMLError(f"The frame has several columns of one name. Rename or drop all but one. {error}") from None
    if isinstance(opened, nw.DataFrame):
        return FrameSource(opened, Kind(opened.implementation, wrapper))
    if not isinstance(opened, nw.LazyFrame):
        raise DMLError(
            "Expected a data frame of Polars, pandas, pyarrow, DuckDB, Dask, Spark, Ibis or another library that "
            f"narwhals knows, not a {type(frame).__name__}."
        )
    kind = Kind(opened.implementation, wrapper)
    return _stream(frame, kind) if kind.library in _BACKENDS else StreamSource(NarwhalsBackend(opened, kind))


def is_narwhals(frame: Any) -> bool:
    """Whether it is a narwhals frame, of any version of that library's interface."""
    return isinstance(frame, (narwhals.DataFrame, narwhals.LazyFrame))


def is_dask(frame: Any) -> bool:
    """narwhals is giving Dask up, and warns if it is handed such a frame."""
    return isinstance(frame, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


def _stream(frame: Any, kind: Kind) -> StreamSource:
    module, backend = _BACKENDS[kind.library]
    return StreamSource(getattr(import_module(f"{__name__}.{module}"), backend)(frame, kind))


def open_memory(frame: Any) -> MemorySource:
    source = open_source(frame)
    if not isinstance(source, MemorySource):
        raise DMLError(f"Expected a data frame in memory, not a {type(frame).__name__}. Collect it first.")
    return source
