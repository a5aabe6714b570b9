"""A time column as periods in their order."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from dmlframe.core.arrays import Hashes
from dmlframe.core.errors import DMLError, listed
from dmlframe.design import text
from dmlframe.design.columns import Column, Field, is_text, observed_levels
from dmlframe.design.fields import label_field

_COUNTED = re.compile(r"[^\d-]*(?:(?<=\w)-)?\d{1,4}\D*")  # such as "wave 3", but not a negative number
_YEAR_FIRST = re.compile(r"\D*(?:1[89]|20)\d\d(?!\.\d+$)")  # but not a decimal year
_QUARTER_FIRST = re.compile(r"^[Qq]([1-4])\W?(\d{4})$")  # as one number, Q42010 would come after Q12011


def period_field(column: Column) -> Field:
    """Numbers, dates and an ordered category have an order. So has text such as "2010-03" or "2010Q2"."""
    label_field(column, "time")
    levels = observed_levels(column)
    if isinstance(column.dtype, pl.Enum):
        declared = column.dtype.categories
        levels = declared.filter(declared.is_in(levels.implode()))
    elif is_text(column.dtype):
        levels = _in_order(column, levels)
    return Field(column.name, "level", levels)


@dataclass(frozen=True, eq=False)
class _Sortable(Field):
    """A time, read as an id that sorts as it does and can also serve as its label."""

    def read(self, series: pl.Series) -> Hashes:
        times = Field(self.name, "number", self.levels).read(series).astype(np.float64) + 0.0  # −0 is 0
        bits = times.view(np.uint64)
        return np.where(np.isnan(times), np.uint64(0), np.where(times < 0, ~bits, bits | np.uint64(2**63)))


def serial_field(column: Column) -> Field:
    """The column of `serial=`, whose periods are a design's first clusters."""
    label_field(column, "serial")
    return _Sortable(column.name, "hash", period_field(column).levels if is_text(column.dtype) else None)


def _in_order(column: Column, labels: pl.Series) -> pl.Series:
    """Labels of one pattern, sorted by the numbers in them: one short number, or any that start with a year."""
    texts = [_QUARTER_FIRST.sub(r"\2Q\1", label) for label in labels]
    alike = len({re.sub(r"\d+", "0", label) for label in texts}) == 1
    if not alike or not all(_COUNTED.fullmatch(label) or _YEAR_FIRST.match(label) for label in texts):
        text.check_not_numbers(column.name, labels, may_be_labels=False)
        raise DMLError(
            f"The order of the labels in {column.name!r}, such as {listed(labels[:3])}, is not clear. "
            "Make it a date, a number or an ordered category."
        )
    numbers = [[int(each) for each in re.findall(r"\d+", label)] for label in texts]
    return labels.gather(sorted(range(len(labels)), key=numbers.__getitem__))
