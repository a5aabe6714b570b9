"""The effect along one column, averaged over the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.errors import DMLError, listed, unknown
from dmlframe.core.folds import shuffle
from dmlframe.core.samples import Resident
from dmlframe.core.workers import SERIAL
from dmlframe.design.columns import Field
from dmlframe.design.computed import inputs_of, is_rowwise
from dmlframe.design.fields import control_field
from dmlframe.design.roles import Name, among
from dmlframe.effects.causal_forest import ForestLearner
from dmlframe.effects.curve_rows import ENDS, curve_rows
from dmlframe.effects.fitted_rows import FurtherColumns
from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.modifiers import beside_modifiers
from dmlframe.effects.projection import Projection
from dmlframe.effects.scored import Scored
from dmlframe.inference.scores import Score, Terms, solve
from dmlframe.inference.summary import t_columns
from dmlframe.results.tidy import floats, frame
from dmlframe.results.values import Estimate, Results
from dmlframe.sources.backend import joined, named
from dmlframe.sources.collected import Collected
from dmlframe.sources.memory import MemorySource

_NUMBERS = ("estimate", "std_error", "conf_low", "conf_high", "band_low", "band_high")
_LIMITED = [place for place, name in enumerate(_NUMBERS) if name != "std_error"]
_SAMPLED = 200  # rows that a learner predicts at every point
_PREDICTIONS = 30_000  # for the points that are averaged over all the rows, of which there are at least three


def axis(on: Sequence[Name], column: Name) -> Name:
    """The column along which a curve runs. For one of several terms of a column, as in a spline, it is that column."""
    column = on[0] if column is None else among(column, on)
    if column not in on and not _terms_of(column, on):
        raise unknown("column of on=:", column, on)
    shared = (name for name in inputs_of([column]) if len(terms := _terms_of(name, on)) > 1 and column in terms)
    return next(shared, column) if len(inputs_of([column])) == 1 else column


def _terms_of(column: Name, on: Sequence[Name]) -> list[Name]:
    """The members of `on` that change when a row's value of the column does."""
    return [name for name in on if name == column or (is_rowwise([name]) and column in inputs_of([name]))]


def curve(
    results: Results,
    models: Sequence[Projection | MetaLearner | str],
    limits: Mapping[Estimate, float],
    on: Sequence[Name],
    column: Name,
    points: int,
    level: float,
) -> Any:
    """The table of `Cate.curve`. Each point is a fitted row's own value, so that the column keeps its type."""
    moved = _terms_of(column, on)
    if mixed := [name for name in moved if name != column and len(inputs_of([name])) > 1]:
        raise DMLError(
            f"The effect along {column!r} depends on the other columns of {listed(mixed)}, so it is no single curve. "
            "Call predict on a frame with the combinations that you want to see."
        )
    further, fitted = beside_modifiers(results, [column, *on]), [each for each in models if not isinstance(each, str)]
    field = control_field(further.source.column(column), "on")
    source, candidates = _candidates(further, [model.row for model in fitted], field, points)
    rows, examples, numbers = [], [np.empty(0, np.int64)], [np.empty((len(_NUMBERS), 0))]
    ranks = source.sortable(column).rank("dense").cast(float).to_numpy()
    for model, positions in zip(fitted, candidates, strict=True):
        values = source.read(field)[positions].astype(float)
        if field.kind == "level":
            grid = _grid(np.where(values < 0, np.nan, ranks[positions]), None)
        else:
            grid = _grid(values, points)
        if not len(grid):
            continue
        if isinstance(model, Projection):
            numbers.append(
                _projected(model, moved, model.modifiers.of(source, positions[grid]), level, results.plan.seed)
            )
        else:
            numbers.append(_learned(model, moved, grid, level))
        limit = limits[model.row]
        numbers[-1][_LIMITED] = numbers[-1][_LIMITED].clip(-limit, limit)
        rows += [model.row] * len(grid)
        examples.append(positions[grid])
    keys = {column: source.take(column, np.concatenate(examples))}
    return frame(replace(results, source=source), rows, map(floats, _NUMBERS, np.hstack(numbers)), keys)


def _candidates(
    further: FurtherColumns, rows: Sequence[Estimate], field: Field, points: int
) -> tuple[MemorySource, list[Ints]]:
    """A frame, and for each fit the rows of it among which the points lie: all its own, or a few of a stream's."""
    pairs = [(row, row.evidence) for row in rows if row.evidence is not None]
    if isinstance(source := further.source, MemorySource):
        return source, [evidence.batch.positions for _, evidence in pairs]
    found = further.each(lambda pair: curve_rows(further.rows(*pair), field, further.names, points), pairs)
    ends = np.cumsum([0, *map(len, found)])
    columns = joined(found).get_columns() if found else [pl.Series(dtype=source.dtype(name)) for name in further.names]
    return Collected(source.backend, further.names, named(columns, further.names)), list(map(np.arange, ends, ends[1:]))


def _grid(values: Floats, points: int | None) -> Ints:
    """A row for each distinct value in order, or for at most `points` of them that are evenly spread."""
    present = np.flatnonzero(~np.isnan(values))
    distinct, first = np.unique(values[present], return_index=True)
    if points is not None and len(distinct) > points:
        low, high = np.quantile(values[present], ENDS, method="nearest")
        first = first[np.unique(distinct.searchsorted(np.linspace(low, high, points)))]
    return present[first]


def _learned(model: MetaLearner, moved: Sequence[Name], grid: Ints, level: float) -> Floats:
    """Means over the fitted rows, with the `moved` columns taken from each row of `grid` in turn.

    A few of the points are averaged over all the rows. Between those, a sample gives the curve's shape.
    """
    scored, points = model.repeats[0], np.arange(len(grid))
    everyone, order = np.arange(scored.batch.size), shuffle(scored.batch.ids, None, 0)
    sample = by_weight(order, scored.batch.weights[order], _SAMPLED)
    block = model.modifiers.mixed(moved, np.repeat(grid, _SAMPLED), np.tile(sample, len(grid)))
    found = model.at(block) if isinstance(model, ForestLearner) else [model.predict(block)]
    effects, *errors = (each.reshape(len(grid), _SAMPLED) for each in found)
    exact = np.unique(np.linspace(0, points[-1], max(_PREDICTIONS // len(everyone), 3)).round().astype(int))
    blocks = (model.modifiers.mixed(moved, np.full(len(everyone), row), everyone) for row in grid[exact])
    means, variances = np.array([mean_and_variance(scored, model.predict(each)) for each in blocks]).T
    between = np.array([np.interp(points, exact, own) for own in np.eye(len(exact))]).T
    bends = effects - between @ effects[exact]
    numbers = [between @ means + bends.mean(axis=1)]
    if isinstance(model, ForestLearner):
        # The mean of a forest's standard errors is at least their mean's own.
        numbers.append(np.sqrt(errors[0].mean(axis=1) ** 2 + between @ variances + bends.var(axis=1) / _SAMPLED))
        bounds = t_columns(numbers[0], numbers[1], np.array(model.dof), level)
        numbers += [bounds["conf_low"], bounds["conf_high"]]
    return np.vstack([numbers, np.full((len(_NUMBERS) - len(numbers), len(grid)), np.nan)])


def by_weight(rows: Ints, weights: Floats, count: int) -> Ints:
    """So many of the rows, evenly spaced along their weights, so that a plain mean over them is a weighted one."""
    return rows[weights.cumsum().searchsorted((np.arange(count) + 0.5) / count * weights.sum())]


def mean_and_variance(scored: Scored, values: Floats) -> tuple[float, float]:
    """The mean of a value for each row, and that mean's variance, with the fit's weights and clusters."""
    if not np.ptp(values):
        return float(values[0]), 0.0
    ones = np.ones((1, len(values)))
    found = solve(Resident([scored.batch], SERIAL), Score(lambda batch: Terms(values, ones, ones)), scored.sandwich)
    return float(found.estimate[0]), float(found.covariance[0, 0])


def _projected(model: Projection, moved: Sequence[Name], block: Block, level: float, seed: int) -> Floats:
    values = model.basis.values(block)
    points = model.averaged(values, [other for other in model.basis.columns if other not in moved])
    pair, dof = model.at(points), np.array(model.dof)
    alone, band = t_columns(*pair, dof, level), t_columns(*pair, dof, model.band_level(points, level, seed))
    return np.array([*pair, alone["conf_low"], alone["conf_high"], band["conf_low"], band["conf_high"]])
