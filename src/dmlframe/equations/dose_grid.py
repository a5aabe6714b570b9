"""The doses at which a curve is drawn by default."""

from __future__ import annotations

import math

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.equations.base import Context
from dmlframe.equations.dose_axis import MOST_POINTS, Axis
from dmlframe.equations.dose_indices import Assignment

_BEYOND = 0.08  # the share of the rows that could hardly have had a dose, past that at the most usual one
_TRIED = 41  # quantiles


def default_doses(context: Context, axis: Axis) -> list[float]:
    """A short list's own values; or any mass points, and even steps over what nearly every row could have had.

    The first repeat decides, so that all of them estimate the same doses.
    """
    key, decided = ("doses", axis.target, context.learners.d.identity), context.work.decided
    if key not in decided:
        decided[key] = [_brief(axis, each) for each in axis.points.tolist()] if axis.discrete else _grid(context, axis)
    return decided[key]


def _grid(context: Context, axis: Axis) -> list[float]:
    usual, assignment = axis.usual, Assignment.of(context, axis)
    inner = axis.rest[(axis.rest >= usual[0]) & (axis.rest <= usual[1])]
    tried: Floats = np.append(axis.points, np.quantile(inner, np.linspace(0, 1, _TRIED), method="nearest"))
    beyond = context.work.sample.reduce(lambda batch: assignment.beyond(batch, tried)) / context.design.rows
    reached, first = beyond <= beyond[-_TRIED:].min() + _BEYOND, len(axis.points)
    points = [_brief(axis, each) for each in axis.points[reached[:first] | axis.ends].tolist()]
    (low, high), count = tried[first:][reached[first:]][[0, -1]], max(MOST_POINTS - len(points), 2)
    grid = np.linspace(low, high, count)
    # Where some of the range is empty, a finer grid puts about as many doses in what is left.
    if 0 < (usable := sum(axis.objection(dose) is None for dose in grid.tolist())) < count:
        grid = np.linspace(low, high, count * count // usable)
    digits = 1 - math.floor(math.log10(grid[1] - grid[0])) if high > low else 15
    whole = bool((axis.rest == np.rint(axis.rest)).all())
    doses = np.unique(grid.round(min(digits, 0) if whole else digits) + 0.0).tolist()
    supported = [dose for dose in doses if axis.objection(dose) is None][:count]
    return sorted({*points, *supported}) or doses


def _brief(axis: Axis, point: float) -> float:
    """9.99 for its value in single precision."""
    return short if axis.snapped(short := float(f"{point:.7g}")) == point else point
