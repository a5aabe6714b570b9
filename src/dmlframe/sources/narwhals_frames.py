"""Frames that are read through narwhals alone: every eager one, and any lazy one without a backend of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import polars as pl
import pyarrow as pa

from dmlframe.core.errors import DMLError
from dmlframe.design.columns import is_text
from dmlframe.design.roles import Name
from dmlframe.sources.backend import CollectingBackend, Make, Table, from_arrow, polars_table
from dmlframe.sources.base import Kind, Source
from dmlframe.sources.collected import Held
from dmlframe.sources.conversion import dtype_of, to_arrow, to_polars
from dmlframe.sources.memory import MemorySource


class FrameSource(MemorySource):
    """An eager frame."""

    def __init__(self, frame: nw.DataFrame[Any], kind: Kind) -> None:
        super().__init__(kind, len(frame))
        self.frame, self._names = frame, frame.columns
        # Polars columns need no converting. A clone shares their data, but not later changes in place.
        self._polars = frame.to_polars().clone() if kind.library.is_polars() else None

    @property
    def names(self) -> Sequence[Name]:
        return self._names

    def _read(self, name: Any) -> pl.Series:
        if self._polars is not None:
            return self._polars.get_column(name)
        return to_polars(self.frame.get_column(name).to_arrow(), name)

    def dtype(self, name: Any) -> pl.DataType:
        if self._polars is not None:
            return self._read(name).dtype
        try:
            return dtype_of(self._arrow_type(name))
        except pa.ArrowException:
            return pl.Object()

    def with_columns(self, columns: Mapping[str, pl.Series]) -> Any:
        added = nw.from_native(_eager(self.kind.library, {}, pl.DataFrame(dict(columns)), {}), eager_only=True)
        return self.kind.returned(self.frame.with_columns(*added.iter_columns()).to_native())

    def _arrow_type(self, name: Any) -> pa.DataType:
        return self.frame.get_column(name).head(1000).to_arrow().type

    def _maker(self, names: Iterable[Any]) -> Table:
        """A function that makes results whose keys have these columns' types. It holds no rows."""
        types = {name: self._arrow_type(name) for name in names if name in self.names and self._polars is None}
        return partial(_eager, self.kind.library, types)

    def _table(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any:
        return self._maker(keys)(table, keys)

    def narrowed(self, names: Iterable[Name]) -> Source:
        columns = {name: self.series(name) for name in names}
        return Held(columns, self.kind, self._maker(columns)).narrowed(columns)


def _arrow(types: Mapping[Name, pa.DataType], table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> pa.Table:
    """The keys, in the types of the frame's own columns, and then `table`."""

    def own(series: pl.Series, dtype: pa.DataType | None) -> pa.Array:
        if dtype is None or not pa.types.is_dictionary(dtype):
            return to_arrow(series).cast(dtype or (pa.string() if is_text(series.dtype) else to_arrow(series).type))
        return to_arrow(series).cast(dtype.value_type).dictionary_encode().cast(dtype)

    arrays = [own(series, types.get(name)) for name, series in keys.items()]
    return pa.table([*arrays, *(own(each, None) for each in table.get_columns())], [*map(str, keys), *table.columns])


def _eager(library: Any, types: Mapping[Name, pa.DataType], table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any:
    if library.is_polars():
        return polars_table(table, keys)
    return nw.from_arrow(_arrow(types, table, keys), backend=library).to_native()


def _lazy(library: Any, types: Mapping[Name, pa.DataType], table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any:
    return nw.from_native(_arrow(types, table, keys)).lazy(library).to_native()


class NarwhalsBackend(CollectingBackend):
    """An Ibis table. The engine selects the columns that a call uses, and they are collected."""

    reason = "It cannot be read in batches. Pass its DuckDB relation or Spark frame instead, or raise memory_limit=."

    def __init__(self, frame: nw.LazyFrame[Any], kind: Kind) -> None:
        if not kind.library.is_ibis():  # narwhals could not make a result without a session
            raise DMLError(f"A lazy {kind.library} frame is not supported. Collect it first.")
        schema = frame.head(0).collect("pyarrow").to_native().schema
        self._types = dict(zip(schema.names, schema.types, strict=True))
        super().__init__(frame, kind, zip(schema.names, map(dtype_of, schema.types), strict=True))

    def count(self, most: int) -> int:
        return self.frame.head(most + 1).select(nw.len()).collect("pyarrow").item()

    def fetch(self, names: Sequence[Name]) -> pl.DataFrame:
        return from_arrow(self.frame.select(*names).collect("pyarrow").to_native().columns, names)

    def extend_whole(self, names: Sequence[Name], make: Make) -> Any:
        whole = self.frame.collect("pyarrow")
        made = make(from_arrow((whole.get_column(name).to_native() for name in names), names))
        added = nw.from_native(_arrow({}, made, {}))
        return whole.with_columns(*added.iter_columns()).lazy(self.kind.library).to_native()

    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> Any:
        return self.detached(list(keys))(table, keys)

    def detached(self, names: Sequence[Name]) -> Table:
        return partial(_lazy, self.kind.library, {name: self._types[name] for name in names if name in self._types})
