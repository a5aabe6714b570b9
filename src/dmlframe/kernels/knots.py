"""The line, step and hinge in each binned column that best multiply a given term."""

from __future__ import annotations

import numpy as np
from numpy import uint64

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.kernels.boosting import lay_out, sum_up
from dmlframe.kernels.jit import kernel, step
from dmlframe.kernels.tree_splits import Binned, Indices, Pairs
from dmlframe.kernels.tree_vectors import LANES, SLOT, signed

LINE_GAIN, STEP_GAIN, HINGE_GAIN, STEP_BIN, HINGE_BIN = range(5)
_TIE, _LEAST = 1 + 1e-8, 1e-7  # gains this close are equal; with this share of its norm left, a shape is nothing new


def scan(
    binned: Binned, sizes: Ints, centres: Floats, parent: Floats, pull: Floats, weights: Floats, wanted: Mask, few: int
) -> Floats:
    """For each `wanted` column, the falls in error from parent · shape, and the last bin below each knot.

    `pull` is the weighted residual. A step's or hinge's gain is beyond the line's, and it has `few` rows on each side.
    """
    found, rows = np.zeros((len(sizes), 5)), len(parent)
    space = np.empty(rows, np.uint32), np.empty(rows, np.complex128), np.zeros((2, len(sizes) + LANES + 1), np.int64)
    histogram = np.empty(SLOT * (len(sizes) + LANES) * centres.shape[1])
    _scan(binned, sizes, centres, parent, pull, weights, wanted, few, *space, histogram, found)
    return found


@kernel
def _scan(
    binned: Binned, sizes: Ints, centres: Floats, parent: Floats, pull: Floats, weights: Floats, wanted: Mask, few: int,
    members: Indices, pairs: Pairs, tried: Ints, histogram: Floats, found: Floats,
) -> None:  # fmt: skip
    size, count = 0, signed(0)
    for row in range(len(parent)):
        members[uint64(size)] = row
        pairs[uint64(size)] = complex(parent[row] * pull[row], parent[row] * parent[row] * weights[row])
        size += parent[row] != 0
    for column in range(len(sizes)):
        tried[0, count] = column
        count += wanted[column]
    lay_out(tried, count, sizes)
    sum_up(binned, members[:size], pairs, tried, count, histogram)
    for place in range(count):
        column = tried[0, place]
        _best_shapes(histogram[SLOT * tried[1, place] :], centres[column], sizes[column], size, few, found[column])


@step
def _best_shapes(histogram: Floats, centres: Floats, bins: int, rows: int, few: int, found: Floats) -> None:
    """Each shape is freed of the constant and of the line, from running sums of the weight times 1, x and x²."""
    pull, pull_x, weight, first, second = 0.0, 0.0, 1e-300, 0.0, 0.0
    for b in range(bins):
        x, pulled, weighed = centres[b], histogram[SLOT * b], histogram[SLOT * b + 1]
        pull, pull_x = pull + pulled, pull_x + pulled * x
        weight, first, second = weight + weighed, first + weighed * x, second + weighed * x * x
    mean, level = first / weight, pull / weight
    spread = second - mean * first
    if not spread > _LEAST * second:
        return
    slope = (pull_x - mean * pull) / spread
    found[LINE_GAIN] = slope * slope * spread
    pull, pull_x, mass, first, second, below = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    for b in range(bins - 1):
        x, weighed = centres[b] - mean, histogram[SLOT * b + 1]
        pulled = histogram[SLOT * b] - (level + slope * x) * weighed
        pull, pull_x = pull + pulled, pull_x + pulled * x
        mass, first, second = mass + weighed, first + weighed * x, second + weighed * x * x
        below += histogram[SLOT * b + 2]
        if few <= below <= rows - few:
            norm = mass - mass * mass / weight - first * first / spread
            if norm > _LEAST * mass and pull * pull > found[STEP_GAIN] * _TIE * norm:
                found[STEP_GAIN], found[STEP_BIN] = pull * pull / norm, b
            knot = centres[b + 1] - mean
            total, along, excess = first - knot * mass, second - knot * first, pull_x - knot * pull
            squares = along - knot * total
            norm = squares - total * total / weight - along * along / spread
            if norm > _LEAST * squares and excess * excess > found[HINGE_GAIN] * _TIE * norm:
                found[HINGE_GAIN], found[HINGE_BIN] = excess * excess / norm, b
