"""The columns that a stored model reads from a frame: its inputs, and the keys of its groups."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.errors import DMLError
from dmlframe.design.columns import as_numbers, blank_to_null, is_number, is_text, label_of, unnamed
from dmlframe.saving.kinds import Attached, Stored, require

_HOLDS = ("numbers", "labels", "dates", "times")
_CODE = re.compile(r"True|False|-?(0|[1-9]\d*)(\.\d*[1-9])?")  # as `label_of` spells a value
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6}


def holds(dtype: pl.DataType) -> str | None:
    """What a column of this type holds. A column of another kind would match no group, or be read in other units."""
    if dtype.is_temporal():
        return "dates" if isinstance(dtype, (pl.Date, pl.Datetime)) else "times"
    return "labels" if is_text(dtype) else "numbers" if is_number(dtype) else None


@dataclass(frozen=True, eq=False)
class Wanted(Stored):
    """A column that a stored model needs from a frame, and the kind of values that it must hold."""

    name: Attached
    holds: str

    def check(self) -> None:
        require(self.holds in _HOLDS, "a column holds an unknown type")

    @property
    def levels(self) -> Sequence[object]:
        raise NotImplementedError

    @cached_property
    def is_coded(self) -> bool:
        """Whether its labels are numbers or Booleans, as a pandas category's may be. A file keeps only the values."""
        return self.holds == "labels" and all(_CODE.fullmatch(str(each)) for each in self.levels if each is not None)

    def _are_codes(self, dtype: pl.DataType) -> bool:
        return holds(dtype) == "numbers" and self.is_coded

    def check_type(self, dtype: pl.DataType) -> None:
        if holds(dtype) != self.holds and dtype != pl.Null and not self._are_codes(dtype):
            raise DMLError(f"Column {self.name!r} held {self.holds} in the fit, but has type {dtype} here. Cast it.")

    def present(self, series: pl.Series) -> pl.Series:
        """The values. A column that has none may be of any type."""
        if holds(series.dtype) == self.holds:
            return series
        if self._are_codes(series.dtype):
            values = (series := unnamed(blank_to_null(series))).drop_nulls().unique()
            return series.replace_strict(values, list(map(label_of, values)), default=None, return_dtype=pl.String)
        if blank_to_null(series).count():
            self.check_type(series.dtype)
        return pl.Series(dtype=pl.String if self.holds == "labels" else pl.Float64).extend_constant(None, len(series))


@dataclass(frozen=True, eq=False)
class Input(Wanted):
    """A number as it is, a date or a time in days, or a label's place among `labels`.

    A missing number is NaN. A missing label has the first place after the labels, and an unseen one the second.
    """

    kind = "input"

    labels: tuple[str, ...]

    def check(self) -> None:
        super().check()
        require(len(set(self.labels)) == len(self.labels), "a label is listed twice")

    @property
    def levels(self) -> Sequence[object]:
        return self.labels

    @cached_property
    def _type(self) -> pl.Enum:
        return pl.Enum(pl.Series(self.labels, dtype=pl.String))

    def read(self, series: pl.Series) -> Floats:
        """The column as numbers, from a series that has been through `present`."""
        if self.holds != "labels":
            if np.isinf(values := as_numbers(series).astype(float, copy=False)).any():
                raise DMLError(f"Column {self.name!r} holds infinite values. Drop those rows or make them null.")
            return values
        text = series.cast(pl.String)
        codes = text.cast(self._type, strict=False).to_physical().cast(pl.Float64).to_numpy(writable=True)
        if len(others := np.flatnonzero(np.isnan(codes))):
            codes[others] = len(self.labels) + blank_to_null(text.gather(others)).is_not_null().to_numpy()
        return codes


@dataclass(frozen=True, eq=False)
class Key(Wanted):
    """A column of `by`, with its value in each group. A date or a time is in nanoseconds."""

    kind = "key"

    values: tuple[str | int | float | None, ...]

    @property
    def levels(self) -> Sequence[object]:
        return self.values

    @staticmethod
    def of(name: Attached, series: pl.Series) -> Key:
        dtype, series = series.dtype, blank_to_null(unnamed(series))
        if dtype.is_temporal():
            tick = 86_400 * 10**9 if dtype == pl.Date else _NANOSECONDS[getattr(dtype, "time_unit", "ns")]
            values = [each and each * tick for each in series.to_physical().to_list()]
        elif dtype.is_integer() or dtype == pl.Boolean or (isinstance(dtype, pl.Decimal) and not dtype.scale):
            values = series.cast(pl.Int128).to_list()
        else:
            values = series.cast(pl.String if is_text(dtype) else pl.Float64).to_list()
        return Key(name, holds(dtype) or "numbers", tuple(values))

    def check(self) -> None:
        super().check()
        types = {type(each) for each in self.values if each is not None}
        require(len(types) <= 1 and all((each is str) == (self.holds == "labels") for each in types), "keys are mixed")

    def series(self) -> pl.Series:
        """In a type that `hash_labels` takes for the same values."""
        if any(isinstance(each, int) for each in self.values):
            return pl.Series([each and int(each) % 2**64 for each in self.values], dtype=pl.UInt64)
        return pl.Series(self.values, dtype=pl.String if self.holds == "labels" else pl.Float64)
