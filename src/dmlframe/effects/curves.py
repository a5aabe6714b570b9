"""The effect along one column, averaged over the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.design.roles import Name
from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.projection import Projection
from dmlframe.effects.questions import in_memory
from dmlframe.inference.summary import t_columns
from dmlframe.kernels.hashing import scramble
from dmlframe.results.tidy import floats, frame
from dmlframe.results.values import Results

_NUMBERS = ("estimate", "std_error", "conf_low", "conf_high", "band_low", "band_high")
_AVERAGED = 200  # rows over which a learner's predictions are averaged


def curve(
    results: Results, models: Sequence[Projection | MetaLearner | str], column: Name, points: int, level: float
) -> Any:
    """Each point is a fitted row's own value, so that the column keeps its type. A fit with no model has none."""
    source = in_memory(results, "curve")
    rows, examples, numbers = [], [np.empty(0, np.int64)], [np.empty((len(_NUMBERS), 0))]
    ranks = source.sortable(column).rank("dense").cast(float).to_numpy()
    for model in models:
        if isinstance(model, str):
            continue
        assert model.row.evidence is not None
        batch = model.row.evidence.batch
        positions, ids, weights = batch.positions, batch.ids, batch.weights
        field = model.modifiers.schema.values[column]
        values = source.read(field)[positions].astype(float)
        if field.kind == "level":
            grid = _grid(np.where(values < 0, np.nan, ranks[positions]), None)
        else:
            grid = _grid(values, points)
        if not len(grid):
            continue
        if isinstance(model, Projection):
            numbers.append(_projected(model, column, grid, level, results.plan.seed))
        else:
            sample = scramble(ids, 0).argsort()[:_AVERAGED]
            block = _mixed(model.modifiers, column, np.repeat(grid, len(sample)), np.tile(sample, len(grid)))
            numbers.append(np.full((len(_NUMBERS), len(grid)), np.nan))
            numbers[-1][0] = np.average(model.predict(block).reshape(len(grid), -1), axis=1, weights=weights[sample])
        rows += [model.row] * len(grid)
        examples.append(positions[grid])
    keys = {column: source.take(column, np.concatenate(examples))}
    return frame(results, rows, map(floats, _NUMBERS, np.hstack(numbers)), keys)


def _grid(values: Floats, points: int | None) -> Ints:
    """A row for each distinct value in order, or for at most `points` of them that are evenly spread."""
    present = np.flatnonzero(~np.isnan(values))
    distinct, first = np.unique(values[present], return_index=True)
    if points is not None and len(distinct) > points:
        low, high = np.quantile(values[present], [0.01, 0.99], method="nearest")
        first = first[np.unique(distinct.searchsorted(np.linspace(low, high, points)))]
    return present[first]


def _mixed(modifiers: Modifiers, column: Name, own: Ints, others: Ints) -> Block:
    """The rows `others`, with one column's values taken from the rows `own`."""
    layout, block, donor = modifiers.layout, modifiers.block.take(others), modifiers.block.take(own)
    chosen = np.array([source == column for source in layout.sources])[:, None]
    numbers, codes = chosen[: len(layout.names)], chosen[len(layout.names) :]
    return Block(np.where(numbers, donor.numbers, block.numbers), np.where(codes, donor.codes, block.codes))


def _projected(model: Projection, column: Name, grid: Ints, level: float, seed: int) -> Floats:
    moved = model.basis.values(model.modifiers.block.take(grid))
    points = model.averaged(moved, [other for other in model.basis.columns if other != column])
    pair, dof = model.at(points), np.array(model.dof)
    alone, band = t_columns(*pair, dof, level), t_columns(*pair, dof, model.band_level(points, level, seed))
    return np.array([*pair, alone["conf_low"], alone["conf_high"], band["conf_low"], band["conf_high"]])
