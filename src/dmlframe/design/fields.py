"""How a column is to be read in each role, decided from its type and its distinct values. Unfit columns are refused."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.errors import DMLError, listed, unknown
from dmlframe.design import text
from dmlframe.design.columns import Column, Field, as_numbers, is_number, is_text, label_of, observed_levels
from dmlframe.design.label_order import place_of_no, place_of_untreated

MOST_ARMS = 50
_MOST_NUMBERED_ARMS = 10  # a treatment with more whole numbers than this is continuous


def check_type(column: Column, role: str) -> None:
    """Refuse a column that holds neither numbers nor labels."""
    if not (is_number(column.dtype) or is_text(column.dtype)):
        raise DMLError(f"Column {column.name!r} in {role}= has type {column.dtype}. Cast it to a number or a category.")


def _check_labels(column: Column, labels: pl.Series) -> str | None:
    """Refuse labels that were typed in several ways. Gives a warning if any may stand for a missing value."""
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


def _refuse_missing_marks(column: Column, labels: pl.Series, role: str, otherwise: str) -> None:
    """A label such as "NA" would become an outcome's value or an arm."""
    if column.dtype == pl.String and (marks := text.missing_marks(labels)):
        raise DMLError(
            f"{role} {column.name!r} has the label {listed(marks)}. If it means missing, make it null; {otherwise}."
        )


def number_field(column: Column, role: str) -> Field:
    """A column that must hold numbers, such as weights."""
    check_type(column, role)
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
    """A control or an instrument: numbers as they are, and text as a category."""
    if is_number(column.dtype):
        return Field(column.name, "number", dtype=column.dtype, native=column.native)
    check_type(column, role)
    labels = observed_levels(column)
    if column.dtype == pl.String:
        text.check_not_numbers(column.name, labels)
    ordered = _natural_order(column, labels) if role == "z" else None
    levels, warning = labels if ordered is None else ordered, _check_labels(column, labels)
    return Field(column.name, "level", levels, warning, ordered is not None, dtype=column.dtype, native=column.native)


def label_field(column: Column, role: str) -> Field:
    """A column whose values only say which rows belong together."""
    check_type(column, role)
    typed = column.dtype == pl.String and role != "key"
    return Field(column.name, "hash", warning=_check_labels(column, observed_levels(column)) if typed else None)


def fold_field(column: Column) -> Field:
    check_type(column, "folds")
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
    _refuse_missing_marks(column, labels, "Outcome", "if it is an answer, make the column a Boolean")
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
    check_type(column, "d")
    if is_number(column.dtype) and reference is None and not arms:
        return Field(column.name, "number")
    levels = observed_levels(column)
    if is_number(column.dtype) and reference is None:
        values = as_numbers(levels)
        few = 2 < len(levels) <= _MOST_NUMBERED_ARMS and (values == np.rint(values)).all()
        return Field(column.name, "level", levels) if few else Field(column.name, "number")
    if column.dtype == pl.String:
        text.check_not_numbers(column.name, levels)
    if is_text(column.dtype):
        text.check_spelling(column.name, levels)
    _refuse_missing_marks(column, levels, "Treatment", "if it is an arm, cast the column to a category")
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
    spellings = str(reference), label_of(reference)
    matches = [i for i, (value, label) in enumerate(pairs) if value == reference or label in spellings]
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
