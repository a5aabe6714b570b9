"""How each column is read: as numbers, as the levels of a category, or as hashes of labels."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from dmlframe.core.arrays import Hashes
from dmlframe.core.errors import DMLError, listed, unknown
from dmlframe.design import text
from dmlframe.design.label_order import place_of_no, place_of_untreated
from dmlframe.design.roles import Name
from dmlframe.kernels.hashing import hash_text, scramble

MOST_ARMS = 50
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
        return tuple(map(label_of, self.levels.to_list()))

    @cached_property
    def _counts_up(self) -> bool:
        """Whether the levels are their own codes, as a fold column's are."""
        return self.kind == "level" and self.labels == tuple(map(str, range(len(self.labels))))

    def read(self, series: pl.Series) -> np.ndarray:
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
        return (
            codes.cast(pl.Float64).to_numpy()
            if self.kind == "number"
            else codes.cast(pl.Int32).fill_null(-1).to_numpy()
        )


def label_of(value: Any) -> str:
    """A level as text. A whole number reads the same in every type."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def unnamed(series: pl.Series) -> pl.Series:
    """Polars runs many Series methods as expressions, and there it takes a name such as `^a$` for a pattern."""
    return series.alias("")


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, (pl.String, pl.Categorical, pl.Enum))


def is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype.is_temporal() or isinstance(dtype, (pl.Boolean, pl.Null))


def blank_to_null(series: pl.Series) -> pl.Series:
    if series.dtype.is_float():
        return series.fill_nan(None)
    if series.dtype == pl.String:
        return series.set((series.str.strip_chars() == "").fill_null(False), None)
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


def _check_type(column: Column, role: str) -> None:
    if not (is_number(column.dtype) or is_text(column.dtype)):
        raise DMLError(f"Column {column.name!r} in {role}= has type {column.dtype}. Cast it to a number or a category.")


def observed_levels(column: Column) -> pl.Series:
    """The values present, sorted; labels as text, and blank ones left out as missing."""
    values = unnamed(column.distinct()).drop_nulls()
    if is_text(column.dtype):
        values = values.cast(pl.String)
        values = values.filter(values.str.strip_chars() != "")
    elif column.dtype.is_float():
        values = values.drop_nans()
    return values.sort()


def _warning(column: Column, labels: pl.Series) -> str | None:
    """Refuse labels that were typed in several ways, and describe any that may stand for a missing value."""
    if column.dtype != pl.String:
        return None
    text.check_spelling(column.name, labels, "cast the column to a category")
    marks = text.missing_marks(labels)
    if not marks:
        return None
    return (
        f"Column {column.name!r} has the label {listed(marks)}, which is used as a level. "
        "If it means missing, make it null; if not, cast the column to a category."
    )


def number_field(column: Column, role: str) -> Field:
    _check_type(column, role)
    if column.dtype.is_temporal() and role not in ("y", "running", "denominator"):
        raise DMLError(f"Column {column.name!r} in {role}= has type {column.dtype}. Cast it to a number.")
    if not is_text(column.dtype):
        return Field(column.name, "number", dtype=column.dtype if role == "running" else None)
    labels = observed_levels(column)
    text.check_not_numbers(column.name, labels, may_be_labels=False)
    if len(labels):
        raise DMLError(f"Column {column.name!r} in {role}= must hold numbers, not labels such as {listed(labels[:3])}.")
    return Field(column.name, "number", labels)  # every value is missing


def control_field(column: Column, role: str) -> Field:
    if is_number(column.dtype):
        return Field(column.name, "number", dtype=column.dtype, native=column.native)
    _check_type(column, role)
    labels = observed_levels(column)
    if column.dtype == pl.String:
        text.check_not_numbers(column.name, labels)
    ordered = _natural_order(column, labels) if role == "z" else None
    levels, warning = labels if ordered is None else ordered, _warning(column, labels)
    return Field(column.name, "level", levels, warning, ordered is not None, dtype=column.dtype, native=column.native)


def label_field(column: Column, role: str) -> Field:
    """A column whose values only say which rows belong together."""
    _check_type(column, role)
    typed = column.dtype == pl.String and role != "key"
    return Field(column.name, "hash", warning=_warning(column, observed_levels(column)) if typed else None)


def fold_field(column: Column) -> Field:
    _check_type(column, "folds")
    return Field(column.name, "level", observed_levels(column))


def outcome_field(column: Column) -> Field:
    """Numbers, or two labels as 0 and 1. Unless they are a no and a yes, a note says which is 1."""
    if is_text(column.dtype):
        labels = observed_levels(column)
        if column.dtype == pl.String:
            text.check_not_numbers(column.name, labels, may_be_labels=False)
            text.check_spelling(column.name, labels)
        if len(labels) == 2:
            return _two_label_outcome(column, labels)
    return number_field(column, "y")


def _two_label_outcome(column: Column, labels: pl.Series) -> Field:
    if column.dtype == pl.String and (marks := text.missing_marks(labels)):
        raise DMLError(
            f"Outcome {column.name!r} has the label {listed(marks)}. "
            "If it means missing, make it null; if it is an answer, make the column a Boolean."
        )
    ordered = _natural_order(column, labels)
    levels = labels if ordered is None else ordered
    if place_of_no(levels.to_list()) is not None:
        return Field(column.name, "number", levels)
    note = (
        f"Outcome {column.name!r} counts {levels[1]!r} as 1 and {levels[0]!r} as 0. "
        "To choose, make it a Boolean that is true for the label to count."
    )
    return Field(column.name, "number", levels, note=note)


def treatment_field(column: Column, reference: Any, arms: bool) -> Field:
    """Numbers, or levels with the untreated one first. With `arms`, a few whole numbers are levels too."""
    return replace(_treatment_field(column, reference, arms), dtype=column.dtype, native=column.native)


def _treatment_field(column: Column, reference: Any, arms: bool) -> Field:
    _check_type(column, "d")
    if is_number(column.dtype) and reference is None and not arms:
        return Field(column.name, "number")
    levels = observed_levels(column)
    if is_number(column.dtype) and reference is None:
        values = as_numbers(levels)
        few = 2 < len(levels) <= 10 and (values == np.rint(values)).all()
        return Field(column.name, "level", levels) if few else Field(column.name, "number")
    if column.dtype == pl.String:
        text.check_not_numbers(column.name, levels)
    if is_text(column.dtype):
        text.check_spelling(column.name, levels)
    if column.dtype == pl.String and (marks := text.missing_marks(levels)):
        raise DMLError(
            f"Treatment {column.name!r} has the label {listed(marks)}. "
            "If it means missing, make it null; if it is an arm, cast the column to a category."
        )
    if len(levels) > MOST_ARMS:
        remedy = "Merge some." if is_text(column.dtype) else "For a continuous treatment, leave out reference=."
        raise DMLError(
            f"Treatment {column.name!r} has {len(levels):,} levels, and at most {MOST_ARMS} are allowed. {remedy}"
        )
    ordered = _natural_order(column, levels) if is_text(column.dtype) and len(levels) > 1 else levels
    if ordered is None and reference is None:
        raise DMLError(
            f"Treatment {column.name!r} has the labels {listed(levels)}. Say which is untreated with reference=."
        )
    field = Field(column.name, "level", levels if ordered is None else ordered)
    if reference is None or not len(levels):
        return field
    chosen = _with_reference(field, reference)
    return replace(chosen, ordered=ordered is None or chosen.labels == field.labels)


def _with_reference(field: Field, reference: Any) -> Field:
    assert field.levels is not None
    if not isinstance(reference, Hashable):
        raise DMLError(f"reference= takes one level of {field.name!r}, or a dict of treatment to level.")
    pairs = zip(field.levels.to_list(), field.labels, strict=True)
    matches = [i for i, (value, label) in enumerate(pairs) if value == reference or label == str(reference)]
    if not matches:
        raise unknown(f"level of {field.name!r} in reference=:", reference, field.labels)
    return replace(field, levels=_with_first(field.levels, matches[0]))


def _with_first(levels: pl.Series, first: int) -> pl.Series:
    return levels.gather([first, *(place for place in range(len(levels)) if place != first)])


def _natural_order(column: Column, labels: pl.Series) -> pl.Series | None:
    """The labels from untreated up, by what they mean or else by their declared order. The alphabet says nothing."""
    ordered = None
    numbers = labels.cast(pl.Float64, strict=False)
    if isinstance(column.dtype, pl.Enum):
        declared = column.dtype.categories
        ordered = labels = declared.filter(declared.is_in(labels.implode()))
    elif not numbers.has_nulls() and not numbers.is_nan().any():
        ordered = labels = labels.gather(numbers.arg_sort())
    untreated = place_of_untreated(labels.to_list()) if len(labels) <= MOST_ARMS else None
    return ordered if untreated is None else _with_first(labels, untreated)
