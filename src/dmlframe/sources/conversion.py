"""pandas and Arrow columns as Polars series, and back.

narwhals' own conversion loses a category's order, and fails on object columns, bare offsets and long decimals.
"""

from __future__ import annotations

import datetime
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from dmlframe.core.errors import DMLError
from dmlframe.design.columns import label_of
from dmlframe.design.roles import Name

_PLAIN = pl.CompatLevel.oldest()
_TEXT: Any = pd.Series([""]).dtype  # str, or object before pandas 3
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
    """The values in the type that pandas would give them."""
    dtype = series.dtype
    if isinstance(dtype, pl.String) and isinstance(_TEXT, pd.StringDtype):
        return pd.arrays.ArrowStringArray(series.to_arrow(), dtype=_TEXT)  # type: ignore[call-arg]
    if isinstance(dtype, (pl.Categorical, pl.Enum, pl.Datetime)):
        return series.to_pandas().array
    if dtype.is_integer() and series.has_nulls():
        values = series.fill_null(0).cast(pl.Int64).to_numpy(writable=True)
        return pd.arrays.IntegerArray(values, series.is_null().to_numpy())
    return series.to_numpy(writable=True)


def to_arrow(series: pl.Series) -> pa.Array:
    """In the plain types that every engine reads."""
    labelled = isinstance(series.dtype, (pl.Categorical, pl.Enum))
    return (series.cast(pl.String) if labelled else series).rechunk().to_arrow(compat_level=_PLAIN)


def to_polars(values: pd.Series | pa.Array | pa.ChunkedArray, name: Name) -> pl.Series:
    """A pandas or Arrow column as an unnamed series."""
    try:
        return _converted(values) if isinstance(values, pd.Series) else _from_arrow(values)
    except (pa.ArrowException, pl.exceptions.PolarsError, TypeError, OverflowError):
        dtype = values.dtype if isinstance(values, pd.Series) else values.type
        raise DMLError(f"Column {name!r} has type {dtype}. Cast it to a number or a category.") from None
    except UnicodeError:
        raise DMLError(f"Column {name!r} holds text that is not valid Unicode. Check its encoding.") from None


def dtype_of(values: pd.Series | pa.DataType) -> pl.DataType:
    """The type that a column is read as, or `Object`, which no role accepts. Only objects must be looked at."""
    try:
        if isinstance(values, pd.Series):
            return to_polars(values if values.dtype == np.dtype(object) else values.iloc[:0], "").dtype
        return pl.Object() if pa.types.is_nested(values) else to_polars(pa.nulls(0, values), "").dtype
    except DMLError:
        return pl.Object()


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
    return _from_arrow(array)


def _from_arrow(array: pa.Array | pa.ChunkedArray) -> pl.Series:
    if pa.types.is_dictionary(array.type):
        labels = pa.large_string() if array.type.value_type == pa.string_view() else array.type.value_type
        return _converted(array.cast(pa.dictionary(pa.int32(), labels, array.type.ordered)).to_pandas())
    if isinstance(array.type, pa.BaseExtensionType):
        raise TypeError
    if pa.types.is_timestamp(array.type) and array.type.tz:
        array = array.cast(pa.timestamp(array.type.unit, _zone_name(array.type.tz)))
    # Polars panics on decimals of more than 38 digits, and Decimal(0.1) has 55.
    return pl.Series(array.cast(pa.float64()) if pa.types.is_decimal256(array.type) else array)


def _zone_name(zone: datetime.tzinfo | str) -> str:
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
        # Numbers among text become text, whose checks then name the cause.
        return pa.array(series.astype(str).where(present, None))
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
