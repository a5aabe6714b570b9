"""Sums over rows for linear learners.

The columns are, in order: a constant, the numbers, an indicator for each level, and the targets. Numbers and targets
are shifted by `centre`. Indicators are never built: `first[c] + codes[c]` is the column in which a row has its one.
"""

from __future__ import annotations

import numpy as np
from numpy import uint64

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import kernel
from dmlframe.kernels.lanes import WIDTH, item, load, plus, put, same, store, zero
from dmlframe.kernels.panels import add_square

_CHUNK = 120_000  # values that are sorted into cells together, within the cache
_BLOCK = 512  # rows whose predictions are summed together
_STRIP = 64  # rows that are turned from columns into rows together


@kernel
def cell_products(
    numbers: Floats, codes: Codes, first: Ints, targets: Floats, columns: Ints, centre: Floats, weights: Floats,
    cell: Codes, out: Floats,
) -> None:  # fmt: skip
    """Add the weighted cross-products of each cell's rows to the upper triangle of `out[cell]`.

    `columns` and `centre` are those of the constant, each number and each target. With no `codes`, these come in order.
    """
    cells, size, dense, leading, n = len(out), out.shape[1], len(columns), 1 + len(numbers), len(cell)
    # The tile has the panels of `out`, less a gap of those that hold only levels.
    front, levels = -(-leading // WIDTH), columns[dense - 1] + 1 - dense if len(codes) else 0
    gap = max((leading + levels) // WIDTH - front, 0)
    panels, chunk = -(-(dense + levels) // WIDTH) - gap, min(max(_CHUNK // dense, 50 * cells), n) | 1
    tile, length = np.empty(panels * chunk * WIDTH), chunk * WIDTH
    ends, rows, strip = np.empty(cells + 1, np.int64), np.empty(chunk, np.int64), np.empty(2 * _STRIP, np.int64)
    for i in range((front - 1) * length, len(tile), WIDTH):
        store(tile, i, zero())
    for start in range(0, n, chunk):
        stop = min(start + chunk, n)
        for c in range(cells + 1):
            ends[c] = 0
        for i in range(start, stop):
            ends[cell[i] + 1] += weights[i] > 0
        for c in range(cells):
            ends[c + 1] += ends[c]
        for corner in range(start, stop, _STRIP):
            count = 0
            for i in range(corner, min(corner + _STRIP, stop)):
                if weights[i] > 0:
                    place = ends[cell[i]]
                    ends[cell[i]], rows[place], strip[count], strip[_STRIP + count] = place + 1, i, i, place * WIDTH
                    put(tile, place * WIDTH, np.sqrt(weights[i]))
                    count += 1
            for j in range(1, dense):
                values, at = (numbers, (j - 1) * n) if j < leading else (targets, (j - leading) * n)
                shift, column = centre[j], j if j < leading else j + levels - gap * WIDTH
                lane = column // WIDTH * length + column % WIDTH
                for i in range(count):
                    place = strip[_STRIP + i]
                    put(tile, lane + place, (item(values, at + strip[i]) - shift) * item(tile, place))
        for c in range(cells):
            low = ends[c - 1] if c else 0
            for a in range(panels if ends[c] > low else 0):
                corner = (c * size + (a + gap * (a >= front)) * WIDTH) * size
                for b in range(a, panels):
                    left, right = a * length + low * WIDTH, b * length + low * WIDTH
                    at = corner + (b + gap * (b >= front)) * WIDTH
                    add_square(tile, left, tile, right, ends[c] - low, out, at, size)
            for a in range(len(codes)):
                for place in range(low, ends[c]):
                    i, root = rows[place], item(tile, place * WIDTH)
                    if codes[a, i] >= 0:
                        corner = (c * size + first[a] + codes[a, i]) * size
                        for b in range(panels):
                            at = corner + (b + gap * (b >= front)) * WIDTH
                            store(out, at, plus(load(out, at), root, load(tile, b * length + place * WIDTH)))
                        for b in range(a, len(codes)):
                            if codes[b, i] >= 0:
                                at = corner + first[b] + codes[b, i]
                                put(out, at, item(out, at) + root * root)
    # A level's products with the numbers were summed along its row, which lies in the lower triangle.
    for c in range(cells):
        for a in range(leading, leading + levels):
            for b in range(leading):
                lower, upper = (c * size + a) * size + b, (c * size + b) * size + a
                put(out, upper, item(out, upper) + item(out, lower))
                put(out, lower, 0.0)


@kernel
def mirror(cells: Floats) -> None:
    """Copy each cell's upper triangle to its lower one."""
    size = cells.shape[1]
    for corner in range(0, cells.size, size * size):
        for start in range(0, size, WIDTH):  # a panel at a time, so that each line of the cache is fetched once
            for a in range(start, size):
                for b in range(start, min(start + WIDTH, a)):
                    put(cells, corner + a * size + b, item(cells, corner + b * size + a))


@kernel
def linear_index(numbers: Floats, codes: Codes, first: Ints, centre: Floats, coefs: Floats, model: Codes) -> Floats:
    """Each row times the coefficients `coefs[model[row]]`."""
    n, models = len(model), len(coefs)
    out, sums = np.empty(n), np.empty((models, _BLOCK))
    # Every model is applied to every row: whole vectors of rows cost less than looking up each row's coefficient.
    for start in range(0, n, _BLOCK):
        count = min(_BLOCK, n - start)
        for i in range(0, models * _BLOCK, WIDTH):
            store(sums, i, zero())
        for j in range(len(numbers)):
            at, shift = j * n + start, same(-centre[j])
            for k in range(models):
                slope = coefs[k, 1 + j]
                for i in range(0, count - WIDTH + 1 if slope != 0 else 0, WIDTH):
                    values = plus(shift, 1.0, load(numbers, at + i))
                    store(sums, k * _BLOCK + i, plus(load(sums, k * _BLOCK + i), slope, values))
                for i in range(count - count % WIDTH, count):
                    sums[k, i] += slope * (numbers[j, start + i] - centre[j])
        for i in range(count):
            out[start + i] = coefs[model[start + i], 0] + sums[model[start + i], i]
    for c in range(len(codes)):
        for i in range(n):
            if codes[c, i] >= 0:
                out[i] += coefs[model[i], first[c] + codes[c, i]]
    return out


@kernel
def weighted_squares(numbers: Floats, codes: Codes, first: Ints, means: Floats, weights: Floats) -> Floats:
    """Σ weight · (column − mean)² for the constant (mean 0), the numbers and the indicators."""
    out = np.zeros(len(means))
    for i in range(len(weights)):
        out[0] += weights[i]
    for j in range(len(numbers)):
        total, values, mean = 0.0, numbers[j], means[1 + j]
        for i in range(len(weights)):
            total += weights[i] * (values[i] - mean) * (values[i] - mean)
        out[1 + j] = total
    for c in range(len(codes)):
        for i in range(len(weights)):
            if codes[c, i] >= 0:
                out[first[c] + codes[c, i]] += weights[i]
    for j in range(1 + len(numbers), len(means)):
        out[j] = out[j] * (1 - means[j]) ** 2 + max(out[0] - out[j], 0.0) * means[j] ** 2
    return out


@kernel
def add_by_cluster(numbers: Floats, means: Floats, pulls: Floats, place: Ints, sums: Floats) -> None:
    """Add each row's pull, and its product with each number less `means[1:]`, to the row `place` of `sums`."""
    for i in range(len(pulls)):
        pull, cluster = pulls[i], uint64(place[i])
        if pull != 0:
            sums[cluster, 0] += pull
            for j in range(len(numbers)):
                sums[cluster, uint64(1 + j)] += (numbers[uint64(j), uint64(i)] - means[uint64(1 + j)]) * pull
