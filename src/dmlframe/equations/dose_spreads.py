"""How far the dose varies inside each level of an absorbed effect or a large category.

A regression counts each level by that variance, and no learner can predict it for levels with few rows. The dose
over its level's own variance is the weight that counts them alike, so the series gets that product as a term.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.design.absorb import Effects
from dmlframe.equations.base import Context
from dmlframe.equations.dose_indices import Assignment

_FEWEST_LEVELS, _MOST_CATEGORIES = 8, 3
# Added to a variance, as shares of the typical one. That of two or three rows comes near zero by chance.
_FLOOR, _FLOOR_OF_TWO_ROWS = 0.002, 1.0
_FEWEST_FREEDOM = 2.5  # in the average row's level. With less the precision is mostly noise, and its logarithm must do

Codes = Callable[[Batch], np.ndarray]


def level_spreads(context: Context, assignment: Assignment, effects: Effects | None) -> list[Callable[[Batch], Floats]]:
    """For each such column, (2, rows): the precision of the dose in each row's level, and its logarithm."""
    controls, axis = context.design.controls, assignment.axis

    def coded(way: int, batch: Batch) -> np.ndarray:
        return controls.block(batch).codes[way] + 1  # an unseen level has -1

    def absorbed(place: np.ndarray, batch: Batch) -> np.ndarray:
        return place

    sizes = controls.layout.sizes.tolist()
    largest = sorted(range(len(sizes)), key=lambda way: -sizes[way])[:_MOST_CATEGORIES]
    columns: list[tuple[Codes, int]] = [
        (partial(coded, way), sizes[way] + 1) for way in largest if sizes[way] >= _FEWEST_LEVELS
    ]
    columns += [(partial(absorbed, place), int(place.max()) + 1) for place in (effects.places if effects else ())]
    if not columns:
        return []

    def summarise(batch: Batch) -> tuple[Floats, ...]:
        doses = axis.target.observed(batch)
        pair, inner = np.array([axis.plain(doses), assignment.location(batch)]), axis.inner(doses)
        dose, centre = pair if effects is None else effects.sweep_all(pair)
        moments = np.array([np.ones(batch.size), dose, centre, dose * dose, dose * centre, centre * centre])
        values = np.vstack([batch.stands_for, moments * batch.weights]) * inner
        return tuple(np.array([np.bincount(codes(batch), row, count) for row in values]) for codes, count in columns)

    def of_rows(codes: Codes, table: Floats, batch: Batch) -> Floats:
        return table[:, codes(batch)]

    tables = map(_precisions, context.work.sample.reduce(summarise))
    return [partial(of_rows, codes, table) for (codes, _), table in zip(columns, tables, strict=True)]


def _precisions(sums: Floats) -> Floats:
    """(2, levels). A level whose dose never moves shows no slope of its own, and so counts as average."""
    rows, mass = sums[:2]
    dose, centre, *squares = sums[2:] / np.maximum(mass, 1e-300)
    own, shared, of_centre = np.array(squares) - [dose * dose, dose * centre, centre * centre]
    moves, out = own > 1e-12, np.zeros((2, len(mass)))
    if not moves.any():
        return out
    pull = mass @ shared / max(mass @ of_centre, 1e-12 * mass.sum())
    variances = (own - 2 * pull * shared + pull**2 * of_centre)[moves].clip(1e-12)
    freedom = (rows[moves] - 1).clip(1)
    precisions = 1 / (variances / np.median(variances) + _FLOOR + _FLOOR_OF_TWO_ROWS / freedom**2)
    found = np.array([precisions, np.log(precisions)])
    out[:, moves] = found - (found @ mass[moves] / mass[moves].sum())[:, None]
    if np.average(freedom, weights=mass[moves]) < _FEWEST_FREEDOM:
        out[0] = 0
    return out
