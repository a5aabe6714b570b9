"""Refuses a column that was made from the treatment or the outcome, since no effect can vary with that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints, constant_within, dense
from dmlframe.core.errors import DMLError
from dmlframe.design.columns import blank_to_null, is_number, is_text
from dmlframe.design.roles import Name, Roles
from dmlframe.sources.base import Source
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.stream import StreamSource

_MOST_ROWS = 20_000
_FEWEST_ROWS = 10  # outside the commonest value, and on average in a level: fewer can line up by chance
_FEWEST_TO_ORDER = 9  # distinct values, among which a smooth curve can be told from chance
_LEAST_UNEXPLAINED = 0.02


class _Ranked(NamedTuple):
    codes: Ints  # in the order of the values, and -1 for a missing one
    is_text: bool


def check_not_derived(source: Source, roles: Roles, names: Sequence[Name], option: str) -> None:
    """Raise if one of `names` is a function of a treatment or an outcome, or all but one.

    The fit has adjusted for a control, and for whatever is constant in an absorbed unit, however well it
    predicts. Such a column is refused only if it is the treatment or the outcome on another scale.
    """
    if isinstance(source, StreamSource):
        source = _excerpt(source.reading(roles.used, names), roles, names)
    assert isinstance(source, MemorySource)
    rows = _sample(source, roles.by)
    targets = {name: _ranked(source, name, rows) for name in (*roles.d, *roles.y)}
    units = [_ranked(source, name, rows).codes for name in roles.absorb]
    for name in names:
        column = _ranked(source, name, rows)
        adjusted = name in roles.x or any(constant_within(unit + 1, column.codes) for unit in units)
        for target, values in targets.items():
            if _is_rescaled(column, values) or (not adjusted and _is_function(column, values)):
                raise DMLError(_refusal(name, option, target, target in roles.d, values, name in roles.x))


def _refusal(name: Name, option: str, target: Name, treatment: bool, values: _Ranked, control: bool) -> str:
    role = "treatment" if treatment else "outcome"
    parts = [
        f"Column {name!r} in {option}= is a function of the {role} {target!r}, or all but one, and an effect can vary "
        f"only with what was fixed before treatment. Leave it out of {option}={' and x=' if control else ''}."
    ]
    if treatment and not values.is_text and values.codes.max() > 1:
        parts.append(f"For a curved response, list {target!r} beside its square in d=.")
    if not control and values.codes.max() > 1:
        parts.append("If it was fixed before, and only predicts well, add it to x=.")
    return " ".join(parts)


def _excerpt(source: StreamSource, roles: Roles, names: Sequence[Name]) -> MemorySource:
    """Some rows of a stream's largest group."""
    for name in names:
        if not (is_text(source.dtype(name)) or is_number(source.dtype(name))):  # an engine may not hand it over
            raise DMLError(f"Column {name!r} has type {source.dtype(name)}. Cast it to a number or a category.")
    groups = source.groups(roles.by)
    wanted = dict.fromkeys([*names, *roles.d, *roles.y, *roles.absorb, *roles.by, *roles.key])
    return source.excerpt(list(wanted), _MOST_ROWS, roles.key, groups.index, int(np.argmax(groups.sizes)))


def _sample(source: MemorySource, by: tuple[Name, ...]) -> Ints:
    """Some rows of the largest group. Differences between groups say nothing about any one fit."""
    rows = np.arange(source.height)
    if by:
        order, bounds, _ = source.partition(by)
        largest = int(np.diff(bounds).argmax())
        rows = order[bounds[largest] : bounds[largest + 1]]
    return rows if len(rows) <= _MOST_ROWS else np.random.default_rng(0).choice(rows, _MOST_ROWS, replace=False)


def _ranked(source: MemorySource, name: Name, rows: Ints) -> _Ranked:
    series = source.series(name)
    if isinstance(series.dtype, (pl.Float64, pl.Int64)) and not series.has_nulls():  # several times faster in NumPy
        values = series.to_numpy()[rows]
        return _Ranked(np.where(np.isnan(values), -1, dense(values)), False)
    series = series.gather(rows)
    text = is_text(series.dtype)
    if not (text or is_number(series.dtype)) or series.dtype == pl.Null:
        return _Ranked(np.full(len(rows), -1), False)
    ranks = blank_to_null(series.cast(pl.String) if text else series).rank("dense")
    return _Ranked(ranks.cast(pl.Int64).fill_null(0).to_numpy() - 1, text)


def _shared(column: Ints, target: Ints) -> tuple[Ints, Ints] | None:
    """Both columns' codes, numbered afresh on the rows that have both. None if either hardly varies there."""
    present = (column >= 0) & (target >= 0)
    pair = []
    for codes in (column[present], target[present]):
        counts = np.bincount(codes, minlength=1)
        if len(codes) - counts.max() < _FEWEST_ROWS:
            return None
        pair.append((counts > 0).cumsum()[codes] - 1)
    return pair[0], pair[1]


def _is_rescaled(column: _Ranked, target: _Ranked) -> bool:
    """Whether both put the rows in the same order, or in opposite ones."""
    pair = _shared(column.codes, target.codes)
    return pair is not None and bool((pair[0] == pair[1]).all() or not np.ptp(pair[0] + pair[1]))


def _is_function(column: _Ranked, target: _Ranked) -> bool:
    """Whether the target all but decides the column's value, or where it is missing."""
    for codes, labelled in ((column.codes, column.is_text), ((column.codes < 0).astype(np.int64), False)):
        if (pair := _shared(codes, target.codes)) is None:
            continue
        own, by = pair
        if labelled:  # levels have no order, so they take that of the target's mean in each
            sizes = np.bincount(own)
            if len(own) < _FEWEST_ROWS * len(sizes):
                continue
            order = (np.bincount(own, _ranks(by)) / sizes).argsort()
            own = order.argsort()[own]
        if _unexplained(_ranks(own), by, not target.is_text) < _LEAST_UNEXPLAINED:
            return True
    return False


def _ranks(codes: Ints) -> Floats:
    counts = np.bincount(codes)
    return (counts.cumsum() - counts / 2)[codes]


def _unexplained(values: Floats, codes: Ints, ordered: bool) -> float:
    """The share of the variance of `values` that no smooth or monotone function of `codes` explains.

    It is the spread among rows of one code, and the roughness from each code's mean to the next. Roughness runs from 0
    for means in order to 1 for shuffled ones, so two columns that are both set for whole units do not pass for a curve.
    """
    means = np.bincount(codes, values) / np.bincount(codes)
    within = float(np.mean((values - means[codes]) ** 2) / values.var())
    if not ordered or len(means) < _FEWEST_TO_ORDER or not np.ptp(means):
        return within
    steps, least = np.sort(np.diff(means) ** 2), float(np.square(np.diff(np.sort(means))).sum())
    # A few wild values, such as codes for missing, must not hide a curve.
    rough = float(steps[: len(steps) - len(np.unique(means)) // 50].sum())
    shuffled = 2 * len(means) * float(means.var())
    return within + (1 - within) * (rough - least) / (shuffled - least)
