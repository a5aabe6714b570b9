"""The doses at which a curve is drawn by default. They depend on no split, so every repeat has the same ones."""

from __future__ import annotations

import math

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Target
from dmlframe.design.survey import drawn
from dmlframe.equations.base import Context
from dmlframe.equations.dose_axis import MOST_POINTS, Axis
from dmlframe.learners.penalised import OLS

_BEYOND = 0.08  # the share of the rows that could hardly have had a dose
_ROWS_FOR_A_COLUMN, _WIDEST = 10, 500
_SURVEYED = 20_000


def default_doses(context: Context, axis: Axis) -> list[float]:
    """The mass points, and evenly spaced doses in the range that nearly every row could have had."""
    points = [_brief(axis, point) for point in axis.points.tolist()]
    if axis.discrete:
        return points
    (low, high), count = _shared_range(context, axis), max(MOST_POINTS - len(points), 2)
    grid = np.linspace(low, high, count)
    # Where some of the range is empty, a finer grid puts as many doses in what is left.
    if 0 < (usable := sum(axis.objection(dose) is None for dose in grid.tolist())) < count:
        grid = np.linspace(low, high, count * count // usable)
    digits = 1 - math.floor(math.log10(grid[1] - grid[0])) if high > low else 15
    whole = bool((axis.rest == np.rint(axis.rest)).all())
    doses = np.unique(grid.round(min(digits, 0) if whole else digits)).tolist()
    supported = [dose for dose in doses if axis.objection(dose) is None][:count]
    return sorted({*points, *supported}) or doses


def _brief(axis: Axis, point: float) -> float:
    """9.99 for its value in single precision."""
    return short if axis.snapped(short := float(f"{point:.7g}")) == point else point


def _shared_range(context: Context, axis: Axis) -> Floats:
    """The usual doses, less those that least squares on the controls puts out of many rows' reach."""
    design, dose, usual = context.design, axis.target, axis.usual
    if not 0 < design.controls.layout.width <= min(design.rows / _ROWS_FOR_A_COLUMN, _WIDEST):
        return usual
    scaled = dose if axis.scale.width is None else Target(dose.name, lambda b: axis.scale(dose.observed(b))[None], 0.0)
    line = context.unsplit(OLS()).fit("d", scaled)

    def summarise(batch: Batch) -> list[Floats]:
        return [np.array([line.predicted(batch), line.residual(batch)])[:, drawn(batch, _SURVEYED / design.rows)]]

    expected, residuals = np.hstack(design.sample.reduce(summarise))
    inner = axis.rest[(axis.rest >= usual[0]) & (axis.rest <= usual[1])]
    values, expected = inner if scaled is dose else axis.scale(inner), np.sort(expected)
    reached = expected.searchsorted(values - residuals.min()) - expected.searchsorted(values - residuals.max())
    beyond = 1 - reached / len(expected)
    return inner[beyond <= beyond.min() + _BEYOND][[0, -1]]
