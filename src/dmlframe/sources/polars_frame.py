"""A Polars DataFrame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.design.columns import unnamed
from dmlframe.design.roles import Name
from dmlframe.sources.memory import MemorySource, blank_to_null


class PolarsSource(MemorySource):
    def __init__(self, frame: pl.DataFrame) -> None:
        super().__init__(frame.clone())  # shares the data, but not later in-place changes

    @property
    def names(self) -> Sequence[Name]:
        return self.frame.columns

    def dtypes(self) -> Sequence[pl.DataType]:
        return self.frame.dtypes

    def series(self, name: Name) -> pl.Series:
        return unnamed(self.frame.get_column(name))

    def plain_columns(self) -> list[pl.Series]:
        return [unnamed(series) for series in sorted(self.frame.get_columns(), key=lambda series: series.name)]

    def take(self, name: Name, rows: Ints) -> pl.Series:
        return blank_to_null(self.series(name).gather(rows)).alias(str(name))

    def with_columns(self, columns: Mapping[str, pl.Series]) -> pl.DataFrame:
        return self.frame.hstack([series.alias(name) for name, series in columns.items()])

    def result(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> pl.DataFrame:
        return pl.DataFrame({str(name): key for name, key in keys.items()}).hstack(table) if keys else table
