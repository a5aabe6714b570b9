"""A pandas DataFrame. Its columns are read as Polars series, so that types are understood in one place."""

from __future__ import annotations

import copy
import datetime
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from dmlframe.core.arrays import Ints
from dmlframe.core.errors import DMLError
from dmlframe.design.columns import Column, Field, label_of
from dmlframe.design.roles import Name
from dmlframe.sources.memory import MemorySource, blank_to_null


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
        return replace(super().column(name), native=self._types[name])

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
        values = self.frame[name].take(rows).reset_index(drop=True)
        keys = self.sortable(name).gather(rows)
        blank = blank_to_null(keys).is_null() & keys.is_not_null()
        return values.mask(blank.to_numpy()) if blank.any() else values

    def with_columns(self, columns: Mapping[str, pl.Series]) -> pd.DataFrame:
        """In one step, since pandas warns about a frame that grows a column at a time."""
        old = self.frame
        added = pd.DataFrame({name: from_polars(series) for name, series in columns.items()}, old.index, copy=False)
        if old.columns.nlevels > 1:
            added.columns = pd.MultiIndex.from_tuples((name, *[""] * (old.columns.nlevels - 1)) for name in columns)
        added.columns.names = old.columns.names
        frame = pd.concat([old, added], axis=1)
        frame.attrs = copy.deepcopy(old.attrs)
        return frame

    def result(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> pd.DataFrame:
        columns: dict[Name, Any] = {series.name: from_polars(series) for series in table.get_columns()}
        return pd.DataFrame({**keys, **columns}, copy=False)


_PART_HOUR_ZONES = {  # places that keep such an offset all year
    "-09:30": "Pacific/Marquesas",
    "+04:30": "Asia/Kabul",
    "+05:30": "Asia/Kolkata",
    "+05:45": "Asia/Kathmandu",
    "+06:30": "Asia/Yangon",
    "+08:45": "Australia/Eucla",
    "+09:30": "Australia/Darwin",
}


def from_polars(series: pl.Series) -> Any:
    if series.dtype == pl.String:
        return series.to_pandas().array
    if series.dtype.is_integer() and series.has_nulls():
        return pd.array(series.to_numpy(), dtype="Int64")
    return series.to_numpy(writable=True)


def to_polars(series: pd.Series) -> pl.Series:
    try:
        return _converted(series)
    except (pa.ArrowException, pl.exceptions.PolarsError, TypeError, OverflowError):
        raise DMLError(f"Column {series.name!r} has type {series.dtype}. Cast it to a number or a category.") from None
    except UnicodeError:
        raise DMLError(f"Column {series.name!r} holds text that is not valid Unicode. Check its encoding.") from None


def _converted(series: pd.Series) -> pl.Series:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        values = series.to_numpy()
        return pl.Series(values if dtype.isnative and dtype.itemsize <= 8 else values.astype(np.float64))
    if isinstance(dtype, pd.CategoricalDtype):
        labels = pl.Series([label_of(value) for value in dtype.categories], dtype=pl.String)
        labelled = labels.gather(pl.Series(series.cat.codes.to_numpy()).replace(-1, None))
        return labelled.cast(pl.Enum(labels.unique(maintain_order=True)) if dtype.ordered else pl.Categorical)
    if isinstance(dtype, pd.SparseDtype):
        return _converted(pd.Series(np.asarray(series)))
    if isinstance(dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    elif isinstance(dtype, pd.DatetimeTZDtype):
        series = series.dt.tz_convert(_zone_name(dtype.tz))
    array = _objects(series) if dtype == np.dtype(object) else pa.array(series, from_pandas=True)
    if pa.types.is_dictionary(array.type):
        return _converted(array.to_pandas())
    if isinstance(array.type, pa.BaseExtensionType):
        raise TypeError
    # Polars panics on decimals of more than 38 digits, and Decimal(0.1) has 55.
    return pl.Series(array.cast(pa.float64()) if pa.types.is_decimal256(array.type) else array)


def _zone_name(zone: datetime.tzinfo) -> str:
    """A zone with the same clock that Polars knows, or else UTC. Polars has no zones that are bare offsets."""
    with suppress(pa.ArrowException, pl.exceptions.PolarsError, TypeError, ValueError):
        name = pa.timestamp("ms", zone).tz.rpartition("zoneinfo/")[2]  # dateutil names a zone by its file
        if name[0] in "+-":
            whole_hours = f"Etc/GMT{-int(name[:3]):+}" if name.endswith(":00") else "UTC"  # these names flip the sign
            name = _PART_HOUR_ZONES.get(name, whole_hours)
        pl.Series([0], dtype=pl.Datetime("ms", "UTC")).dt.convert_time_zone(name)
        return name
    return "UTC"


def _objects(series: pd.Series) -> Any:
    """An object column as an Arrow array, by what it holds."""
    present = series.notna()
    values = series[present]
    kind = pd.api.types.infer_dtype(values)
    if kind == "date" and not values.map(lambda value: type(value) is datetime.date).all():
        return pa.array(pd.to_datetime(series, utc=True))  # as dates, any times of day would be cut off
    if kind.startswith("mixed") and values.map(lambda value: isinstance(value, str)).any():
        return pa.array(series.astype("str"))  # numbers among text: the checks on text then name the cause
    series = series.where(present, None)
    if kind in ("integer", "decimal"):
        # Exact where it can be, since long ids differ only in their last digits.
        with suppress(pa.ArrowException, TypeError, OverflowError):
            return pa.array(series)
    if kind in ("integer", "decimal", "floating", "mixed-integer-float") or (
        kind.startswith("mixed") and values.map(pd.api.types.is_number).all()
    ):
        return pa.array(series.astype(float), from_pandas=True)
    array = pa.array(series)
    if pa.types.is_nested(array.type):
        raise TypeError
    return array


def _selector_type(series: pd.Series) -> pl.DataType:
    try:
        return to_polars(series if series.dtype == np.dtype(object) else series.iloc[:0]).dtype
    except DMLError:
        return pl.Object()
