"""A policy tree as plain conditions on the frame's own columns, from which `predict`, expressions and SQL all work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints, Mask
from dmlframe.core.batches import Layout
from dmlframe.design.columns import as_numbers, is_text
from dmlframe.design.roles import Name
from dmlframe.effects.policy_tree import Cut, Node

Unit: TypeAlias = Literal["number", "boolean", "date", "timestamp", "instant", "duration", "time"]
Value: TypeAlias = str | bool | int | float | date | datetime | time | timedelta
_EPOCH = datetime(1970, 1, 1)
_MICROSECONDS = 86_400 * 10**6  # in a day


@dataclass(frozen=True)
class Bound:
    """Holds where a value is at most `edge`, or else `above` it, and never where it is missing. Times are in days."""

    column: Name
    unit: Unit  # an instant is a timestamp with a time zone
    edge: float | None  # None holds for every value that is there
    above: bool = False

    def holds(self, series: pl.Series) -> Mask:
        values = as_numbers(series.cast(pl.Float64) if is_text(series.dtype) else series).astype(float)
        if self.edge is None:
            return ~np.isnan(values)
        return values > self.edge if self.above else values <= self.edge

    @property
    def limit(self) -> Value:
        """The greatest value that is at most `edge`, in the column's own terms."""
        assert self.edge is not None
        if self.unit in ("number", "boolean"):
            return self.edge
        if self.unit == "date":
            return _EPOCH.date() + timedelta(days=math.floor(self.edge))
        # Days are rounded, so the last microsecond is the one that division itself puts at or below the edge.
        ticks = math.floor(self.edge * _MICROSECONDS) - 64
        while (ticks + 1) / _MICROSECONDS <= self.edge:
            ticks += 1
        span = timedelta(microseconds=ticks)
        if self.unit == "duration":
            return span
        moment = _EPOCH + span
        return moment.time() if self.unit == "time" else moment.replace(tzinfo=UTC if self.unit == "instant" else None)


@dataclass(frozen=True)
class Among:
    """Holds for some labels, and with `missing` for null and blank text. It never holds for an unseen label."""

    column: Name
    labels: tuple[str, ...]
    missing: bool

    def holds(self, series: pl.Series) -> Mask:
        text = series.cast(pl.String).fill_null("")
        return (text.is_in(list(self.labels)) | ((text.str.strip_chars() == "") & self.missing)).to_numpy()


@dataclass(frozen=True)
class Equal:
    """Holds for one key of a group that is not text. None stands for null and NaN."""

    column: Name
    unit: Unit
    value: Value | None


@dataclass(frozen=True)
class Fork:
    condition: Bound | Among
    then: Fork | int
    otherwise: Fork | int


Rule: TypeAlias = Fork | int  # a leaf is the number of its arm
Condition: TypeAlias = Bound | Among | Equal


def rule_of(tree: Node, layout: Layout) -> Rule:
    """The tree without the encoding of its columns."""
    if tree.cut is None:
        return tree.arm
    condition, holds_on_left = _condition(tree.cut, layout)
    left, right = (rule_of(branch, layout) for branch in tree.branches)
    return Fork(condition, left, right) if holds_on_left else Fork(condition, right, left)


def _condition(cut: Cut, layout: Layout) -> tuple[Bound | Among, bool]:
    """A condition for the side of a cut that missing numbers and unseen labels do not take, and whether it is left."""
    name = layout.sources[cut.column]
    dtype, _, _, labels, *_ = layout.originals[name]
    assert dtype is not None
    if not is_text(dtype):
        if layout.names[cut.column] != str(name):  # the flag of its missing values
            return Bound(name, unit_of(dtype), None), True
        mean_is_left = bool(layout.centre[cut.column] <= cut.threshold)
        return Bound(name, unit_of(dtype), cut.threshold, mean_is_left), not mean_is_left
    *lefts, unseen = (True, False, layout.centre[cut.column] <= cut.threshold) if cut.levels is None else cut.levels
    others = [label for label, left in zip(labels, lefts, strict=True) if left != unseen]
    return Among(name, tuple(label for label in others if label is not None), None in others), not unseen


def unit_of(dtype: pl.DataType) -> Unit:
    if isinstance(dtype, pl.Datetime):
        return "instant" if dtype.time_zone else "timestamp"
    units: dict[type, Unit] = {pl.Boolean: "boolean", pl.Date: "date", pl.Duration: "duration", pl.Time: "time"}
    return units.get(type(dtype), "number")


def key_conditions(name: Name, keys: pl.Series) -> list[Among | Equal]:
    """For each group's key in one `by` column, the condition that a row has it."""
    if is_text(keys.dtype):
        labels = [label if label and label.strip() else None for label in keys.cast(pl.String)]
        return [Among(name, () if label is None else (label,), label is None) for label in labels]
    unit = unit_of(keys.dtype)
    if keys.dtype.is_float() or keys.dtype.is_decimal():
        keys = keys.cast(pl.Int128 if getattr(keys.dtype, "scale", None) == 0 else pl.Float64)
        keys = keys.fill_nan(None) if keys.dtype.is_float() else keys
    return [Equal(name, unit, key) for key in (keys.dt.convert_time_zone("UTC") if unit == "instant" else keys)]


def conditions_of(rule: Rule) -> Iterator[Bound | Among]:
    if isinstance(rule, Fork):
        yield rule.condition
        yield from conditions_of(rule.then)
        yield from conditions_of(rule.otherwise)


def arms_of(rule: Rule, column: Callable[[Name], pl.Series], height: int) -> Ints:
    """Each row's arm."""
    if not isinstance(rule, Fork):
        return np.full(height, rule)
    then, otherwise = (arms_of(branch, column, height) for branch in (rule.then, rule.otherwise))
    return np.where(rule.condition.holds(column(rule.condition.column)), then, otherwise)
