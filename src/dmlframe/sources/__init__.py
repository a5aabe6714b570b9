"""Sources move batches between a frame and the engine. They hold no statistics."""

from __future__ import annotations

from typing import Any

import pandas as pd
import polars as pl

from dmlframe.errors import DMLError
from dmlframe.sources.base import Source
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.pandas_frame import PandasSource
from dmlframe.sources.polars_frame import PolarsSource


def open_source(frame: Any) -> Source:
    return open_memory(frame)


def open_memory(frame: Any) -> MemorySource:
    if isinstance(frame, pl.DataFrame):
        return PolarsSource(frame)
    if isinstance(frame, pd.DataFrame):
        return PandasSource(frame)
    raise DMLError(f"Expected a Polars or pandas data frame, not a {type(frame).__name__}.")
