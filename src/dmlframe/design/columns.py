"""Reading a column: as numbers, as the levels of a category, or as hashes of labels. `fields.py` decides which."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from dmlframe.core.arrays import Hashes
from dmlframe.design.roles import Name
from dmlframe.kernels.hashing import hash_text, scramble

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "day": 86_400 * 10**9}


@dataclass(frozen=True)
class Column:
    """What can be asked of a column without holding it. `distinct` costs a stream a pass."""

    name: Name
    dtype: pl.DataType
    distinct: Callable[[], pl.Series]
    native: Any = None  # its type in pandas, if it came from there


@dataclass(frozen=True, eq=False)
class Field:
    """A column and the way to read it. A missing value becomes NaN, code -1 or hash 0."""

    name: Name
    kind: Literal["number", "level", "hash"]
    levels: pl.Series | None = None  # in the order of their codes
    warning: str | None = None  # something to warn about
    ordered: bool = True  # False where the levels are merely alphabetical, or reference= reversed their own order
    note: str | None = None  # a choice in the reading that the result must state
    dtype: pl.DataType | None = None  # of a running variable, or a column that may serve as a control
    native: Any = None  # as in `Column`

    @cached_property
    def labels(self) -> tuple[str, ...]:
        assert self.levels is not None
        # Widened as it is, a single-precision 4.99 would read 4.989999771118164.
        levels = self.levels.cast(pl.String).cast(pl.Float64) if self.levels.dtype == pl.Float32 else self.levels
        return tuple(map(label_of, levels.to_list()))

    @cached_property
    def _counts_up(self) -> bool:
        """Whether the levels are their own codes, as a fold column's are."""
        return self.kind == "level" and self.labels == tuple(map(str, range(len(self.labels))))

    def read(self, series: pl.Series) -> np.ndarray:
        """The column's hashes, numbers or codes. A number with two labels is their code, as a float."""
        if self.kind == "hash":
            return hash_labels(series)
        if self.levels is None:
            return as_numbers(series)
        if series.dtype == self.levels.dtype == pl.Int64 and self._counts_up and not series.has_nulls():
            values = series.to_numpy()
            return np.where(values.view(np.uint64) < len(self.levels), values.astype(np.int32), np.int32(-1))
        series = unnamed(series)
        if self.levels.dtype == pl.String:
            codes = series.cast(pl.String).cast(pl.Enum(self.levels), strict=False).to_physical()
        else:
            codes = series.replace_strict(self.levels, range(len(self.levels)), default=None, return_dtype=pl.Int32)
        return (codes.cast(pl.Float64) if self.kind == "number" else codes.cast(pl.Int32).fill_null(-1)).to_numpy()


def label_of(value: Any) -> str:
    """A level as text. A whole number reads the same in every type."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def labels_of_pair(low: float, high: float) -> tuple[str, str]:
    """A number's two values as text: whole ones in full, and others in as few digits as tell them apart."""
    for digits in range(6, 18):
        first, second = (f"{value:.{15 if value.is_integer() else digits}g}" for value in (float(low), float(high)))
        if first != second:
            break
    return first, second


def unnamed(series: pl.Series) -> pl.Series:
    """Polars runs many Series methods as expressions, and there it takes a name such as `^a$` for a pattern."""
    return series.alias("")


def by_place(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """A frame whose columns are named "0", "1" and so on, which no engine takes for a pattern or for SQL."""
    return pl.DataFrame({str(place): series for place, series in enumerate(columns)})


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, (pl.String, pl.Categorical, pl.Enum))


def is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype.is_temporal() or isinstance(dtype, (pl.Boolean, pl.Null))


def blank_to_null(series: pl.Series) -> pl.Series:
    """NaN and blank labels as null."""
    if series.dtype.is_float():
        return series.fill_nan(None)
    if series.dtype == pl.String:
        return series.set((series.str.strip_chars() == "").fill_null(False), None)
    if is_text(series.dtype):  # a category, whose few labels are quicker to search than its rows
        labels = series.unique()
        if len(blank := labels.filter(labels.cast(pl.String).str.strip_chars() == "")):
            return pl.select(pl.when(~series.is_in(blank.implode())).then(series)).to_series()
    return series


def as_declared(series: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Labels in their column's type. They travel as plain text, since each batch can have categories of its own."""
    return series.cast(pl.String).cast(dtype) if is_text(dtype) and series.dtype != dtype else series


def as_numbers(series: pl.Series) -> np.ndarray:
    """Dates and durations become days, whatever unit they are stored in."""
    dtype = series.dtype
    if isinstance(dtype, (pl.Float64, pl.Float32, pl.Int64)):
        return series.to_numpy()
    if dtype.is_temporal():
        return series.to_physical().cast(pl.Int64).to_numpy() / (_NANOSECONDS["day"] / _tick(dtype))
    small = isinstance(dtype, (pl.Boolean, pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16, pl.UInt32))
    return (series if small and not series.has_nulls() else series.cast(pl.Float64)).to_numpy()


def _tick(dtype: pl.DataType) -> int:
    """The nanoseconds in one stored unit of a temporal type."""
    return _NANOSECONDS["day" if isinstance(dtype, pl.Date) else getattr(dtype, "time_unit", "ns")]


def hash_labels(series: pl.Series) -> Hashes:
    """A whole number has one hash in every numeric type, a moment one in every unit, and a label one in any text."""
    series = unnamed(series)
    if series.dtype.is_temporal():
        # Days as floats cannot tell close timestamps apart.
        missing = series.is_null().to_numpy()
        ticks = series.to_physical().cast(pl.Int64).fill_null(0).to_numpy()
        hashes = scramble(ticks.view(np.uint64) * np.uint64(_tick(series.dtype)), 0)
    elif is_text(series.dtype):
        labels = series.cast(pl.String)
        missing = (labels.str.strip_chars() == "").fill_null(True).to_numpy()
        labels = labels.fill_null("")
        offsets = np.concatenate([[0], labels.str.len_bytes().to_numpy().cumsum(dtype=np.int64)])
        hashes = hash_text(np.frombuffer(bytearray(labels.str.join("").cast(pl.Binary)[0]), np.uint8), offsets)
    elif series.dtype == pl.Int64 and not series.has_nulls():  # in a stream, each Polars call waits behind the scan
        return np.maximum(scramble(series.to_numpy(writable=True).view(np.uint64), 0), np.uint64(1))
    elif series.dtype.is_integer():
        missing = series.is_null().to_numpy()
        hashes = scramble(series.fill_null(0).cast(pl.UInt64, wrap_numerical=True).to_numpy(writable=True), 0)
    elif series.dtype.is_decimal() and not series.dtype.scale:  # type: ignore[attr-defined]
        return hash_labels(series.cast(pl.Int128))
    else:
        values = as_numbers(series).astype(np.float64)
        missing = np.isnan(values)
        whole = (values == np.rint(values)) & (np.abs(values) < 2.0**63)
        bits = np.where(whole, np.where(whole, values, 0).astype(np.int64), values.view(np.int64))
        hashes = scramble(bits.view(np.uint64), 0)
    return np.where(missing, np.uint64(0), np.maximum(hashes, np.uint64(1)))


def observed_levels(column: Column) -> pl.Series:
    """The values present, sorted; labels as text, and blank ones left out as missing."""
    values = unnamed(column.distinct()).drop_nulls()
    if is_text(column.dtype):
        values = values.cast(pl.String)
        values = values.filter(values.str.strip_chars() != "")
    elif column.dtype.is_float():
        values = values.drop_nans()
    return values.sort()
