"""Some columns of a lazy frame, brought into memory. Results still go back as the lazy frame's kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from dmlframe.design.columns import is_text
from dmlframe.design.roles import Name
from dmlframe.sources.backend import Backend, named
from dmlframe.sources.polars_frame import PolarsSource


class Collected(PolarsSource):
    def __init__(self, backend: Backend, names: Sequence[Name], rows: pl.DataFrame) -> None:
        super().__init__(
            named((as_declared(rows.get_column(str(name)), backend.schema[name]) for name in names), names)
        )
        self.backend, self._names = backend, names

    @property
    def names(self) -> Sequence[Name]:
        return self._names

    def series(self, name: Name) -> pl.Series:
        return self.frame.get_column(str(name))

    def sortable(self, name: Name) -> pl.Series:
        labels = self.backend.declared_order(name)
        return self.series(name) if labels is None else self.series(name).cast(pl.String).cast(pl.Enum(labels))

    def result(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any:
        return self.backend.table(table, keys)


def as_declared(series: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Labels travel as plain text, since each batch can have categories of its own."""
    return series.cast(pl.String).cast(dtype) if is_text(dtype) and series.dtype != dtype else series
