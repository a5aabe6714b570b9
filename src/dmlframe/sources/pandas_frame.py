"""A pandas DataFrame. Its columns are read as Polars series, so that types are understood in one place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from dmlframe.arrays import Ints
from dmlframe.design.columns import Column, Field
from dmlframe.design.roles import Name
from dmlframe.errors import DMLError
from dmlframe.sources.memory import MemorySource


class PandasSource(MemorySource):
    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__(frame.copy(deep=False))  # copy-on-write keeps later changes out
        self._series: dict[Name, pl.Series] = {}

    @cached_property
    def names(self) -> Sequence[Name]:
        return self.frame.columns.tolist()

    @cached_property
    def _types(self) -> dict[Name, Any]:
        return dict(zip(self.names, self.frame.dtypes.tolist(), strict=True))

    def dtypes(self) -> Sequence[pl.DataType]:
        return [_selector_type(series) for _, series in self.frame.items()]

    def _plain(self, name: Name) -> bool:
        """Whether NumPy already holds the column as it is needed."""
        return self._types[name] == np.float64

    def column(self, name: Name) -> Column:
        if self._plain(name):
            return Column(name, pl.Float64(), lambda: self.series(name).unique())
        return super().column(name)

    def read(self, field: Field) -> np.ndarray:
        if field not in self._arrays and field.kind == "number" and self._plain(field.name):
            self._arrays[field] = self.frame[field.name].to_numpy()
        return super().read(field)

    def series(self, name: Name) -> pl.Series:
        if name not in self._series:
            self._series[name] = to_polars(self.frame[name])
        return self._series[name]

    def plain_columns(self) -> list[pl.Series]:
        columns = []
        for _, series in sorted(self.frame.items(), key=lambda item: str(item[0])):
            with suppress(DMLError):
                columns.append(to_polars(series))
        return columns

    def sortable(self, name: Name) -> pl.Series:
        """pandas sorts any category in its declared order."""
        series = self.frame[name]
        if isinstance(series.dtype, pd.CategoricalDtype):
            return pl.Series(series.cat.codes.to_numpy()).replace(-1, None)
        return self.series(name)

    def take(self, name: Name, rows: Ints) -> pd.Series:
        return self.frame[name].take(rows).reset_index(drop=True)

    def with_columns(self, columns: Mapping[str, pl.Series]) -> pd.DataFrame:
        frame = self.frame.copy(deep=False)
        for name, series in columns.items():
            frame[name] = from_polars(series)
        return frame

    def result(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> pd.DataFrame:
        return pd.DataFrame(
            {**keys, **{series.name: from_polars(series) for series in table.get_columns()}}, copy=False
        )


_TEXT = pd.StringDtype(na_value=np.nan)


def from_polars(series: pl.Series) -> Any:
    if series.dtype == pl.String:
        return pd.arrays.ArrowStringArray(series.to_arrow(), dtype=_TEXT)  # type: ignore[call-arg]
    if series.dtype.is_integer() and series.has_nulls():
        return pd.array(series.to_numpy(), dtype="Int64")
    return series.to_numpy(writable=True)


def to_polars(series: pd.Series) -> pl.Series:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8:
        return pl.Series(series.to_numpy())
    if isinstance(dtype, pd.CategoricalDtype):
        labels = pl.Series([_label(value) for value in dtype.categories], dtype=pl.String)
        values = labels.gather(pl.Series(series.cat.codes.to_numpy()).replace(-1, None))
        return values.cast(pl.Enum(labels.unique(maintain_order=True)) if dtype.ordered else pl.Categorical)
    if isinstance(dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    elif isinstance(dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    elif dtype == np.dtype(object):
        kind = pd.api.types.infer_dtype(series)
        if kind == "mixed" and series.dropna().map(pd.api.types.is_number).all():
            kind = "mixed-integer-float"
        if kind in ("floating", "mixed-integer-float") or (kind == "decimal" and series.isna().any()):
            series = series.where(series.notna(), np.nan).astype(float)
        elif kind.startswith("mixed") and series.map(lambda value: isinstance(value, str)).any():
            series = series.astype("str")  # numbers among text: the checks on text then name the cause
    try:
        return pl.from_pandas(series.rename(None))
    except (pa.ArrowException, OverflowError):
        raise DMLError(f"Column {series.name!r} has type {dtype}. Cast it to a number or a category.") from None


def _label(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _selector_type(series: pd.Series) -> pl.DataType:
    try:
        return to_polars(series if series.dtype == np.dtype(object) else series.iloc[:0]).dtype
    except DMLError:
        return pl.Object()
