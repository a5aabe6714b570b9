"""What pandas has beyond narwhals: an index, labels that repeat or have levels, object columns, and `attrs`."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.errors import DMLError
from dmlframe.design.columns import Column, Field, blank_to_null
from dmlframe.design.computed import Computed
from dmlframe.design.roles import Name
from dmlframe.sources.base import Groups, Kind, Source
from dmlframe.sources.conversion import dtype_of, from_polars, to_polars
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.narwhals_frames import FrameSource

_FLOAT = np.dtype(float)
_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


def index_levels(frame: pd.DataFrame) -> dict[Name, pd.Series]:
    return {name: pd.Series(frame.index.get_level_values(name)) for name in _level_names(frame)}


def _level_names(frame: pd.DataFrame) -> list[Any]:
    """A column hides an index level of its name."""
    names = frame.index.names
    return [name for name in names if name is not None and names.count(name) == 1 and name not in frame.columns]


def pandas_table(table: pl.DataFrame, keys: Mapping[Name, Any]) -> pd.DataFrame:
    own = {str(name) if isinstance(name, Computed) else name: values for name, values in keys.items()}
    return pd.DataFrame(own | {series.name: from_polars(series) for series in table.get_columns()}, copy=False)


class PandasSource(FrameSource):
    """A pandas frame. Keys and added columns come back in its own types, and under its index."""

    def __init__(self, frame: pd.DataFrame, kind: Kind, held: bool = False) -> None:
        MemorySource.__init__(self, kind, len(frame))
        self._native = frame.copy(deep=held and not _COPIES_ON_WRITE)
        self._names, self.index_names = frame.columns.tolist(), _level_names(frame)
        self._types = dict(zip(self.names, frame.dtypes.tolist(), strict=True))

    @cached_property
    def frame(self) -> nw.DataFrame[Any]:  # type: ignore[override]
        """narwhals refuses a repeated label, which does no harm in a column that is not used."""
        native = self._native
        return nw.from_native(native if native.columns.is_unique else native.loc[:, ~native.columns.duplicated()])

    def _own(self, name: Any) -> pd.Series:
        if name in self.index_names:
            return pd.Series(self._native.index.get_level_values(name))
        return self.frame.get_column(name).to_native()

    def _read(self, name: Name) -> pl.Series:
        return to_polars(self._own(name), name)

    def _plain(self, name: Name) -> bool:
        """Whether NumPy already holds the column as it is needed."""
        return self._types.get(name) is _FLOAT

    def dtype(self, name: Name) -> pl.DataType:
        return pl.Float64() if self._plain(name) else dtype_of(self._own(name))

    def column(self, name: Name) -> Column:
        if self._plain(name):
            return Column(name, pl.Float64(), lambda: self.series(name).unique())
        return replace(super().column(name), native=self._types.get(name))

    def read(self, field: Field) -> np.ndarray:
        if field not in self._arrays and field.kind == "number" and self._plain(field.name):
            self._arrays[field] = self._native[field.name].to_numpy()  # narwhals' wrapper would double the cost
        return super().read(field)

    def plain_columns(self) -> list[pl.Series]:
        columns = []
        for name, series in sorted(self._native.items(), key=lambda item: str(item[0])):
            with suppress(DMLError):
                columns.append(to_polars(series, name))
        return columns

    def sortable(self, name: Name) -> pl.Series:
        """pandas sorts any category in its declared order."""
        series = self.series(name)
        if series.dtype == pl.Categorical and not isinstance(name, Computed):
            with suppress(AttributeError):  # an Arrow dictionary declares none
                codes = pl.Series(self._own(name).cat.codes.to_numpy())
                return codes.set(blank_to_null(series).is_null(), None)
        return series

    def take(self, name: Name, rows: Ints) -> pd.Series:
        keys = self.series(name).gather(rows)
        if isinstance(name, Computed):
            return pd.Series(from_polars(blank_to_null(keys)))
        values = self._own(name).take(rows).reset_index(drop=True)
        values.attrs = {}
        blank = blank_to_null(keys).is_null() & keys.is_not_null()
        return values.mask(blank.to_numpy()) if blank.any() else values

    def key_columns(self, groups: Groups, rows: Sequence[int]) -> dict[Name, Any]:
        return {name: groups.keys[name].take(list(rows)).reset_index(drop=True) for name in groups.by}

    def with_columns(self, columns: Mapping[str, pl.Series]) -> Any:
        """In one step, since pandas warns about a frame that grows a column at a time."""
        self.check_complete("Adding columns")
        old = self._native
        added = pd.DataFrame({name: from_polars(series) for name, series in columns.items()}, old.index, copy=False)
        if old.columns.nlevels > 1:
            added.columns = pd.MultiIndex.from_tuples((name, *[""] * (old.columns.nlevels - 1)) for name in columns)
        added.columns.names = old.columns.names
        frame = pd.concat([old, added], axis=1)
        frame.attrs = copy.deepcopy(old.attrs)
        return self.kind.returned(frame)

    def with_index(self, result: Any, rows: Ints) -> Any:
        return self.kind.returned(nw.to_native(result, pass_through=True).set_axis(self._native.index.take(rows)))

    def _table(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> pd.DataFrame:
        return pandas_table(table, keys)

    def narrowed(self, names: Iterable[Name]) -> Source:
        """A level of the index that is kept becomes a column."""
        kept, rows = {name: self.series(name) for name in names}, np.arange(len(self))
        own = [name for name in kept if not isinstance(name, Computed)]
        frame = pd.DataFrame(
            {place: self._own(name).array.take(rows) for place, name in enumerate(own)}, range(len(self))
        )
        narrow = PandasSource(frame.set_axis(pd.Index(own, dtype=object, tupleize_cols=False), axis=1), self.kind)
        narrow._series.update({name: series for name, series in kept.items() if isinstance(name, Computed)})
        narrow.is_narrowed = True
        return narrow

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "frame"}
