"""Sums over rows for linear learners.

The columns are, in order: a constant, the numbers, an indicator for each level, and the targets. Numbers and targets
are shifted by `centre`. Indicators are never built: `first[c] + codes[c]` is the column in which a row has its one.
"""

from __future__ import annotations

import numpy as np

from dmlframe.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import kernel, step

_TILE = 512  # rows whose columns stay in cache together


@kernel
def cell_products(
    numbers: Floats,
    codes: Codes,
    first: Ints,
    targets: Floats,
    centre: Floats,
    weights: Floats,
    cell: Codes,
    out: Floats,
) -> None:
    """Add the weighted cross-products of each cell's rows to the upper triangle of `out[cell]`."""
    cells, size = out.shape[0], out.shape[1]
    bounds = np.zeros(cells + 2, np.int64)
    for i in range(len(cell)):
        if weights[i] > 0:
            bounds[cell[i] + 2] += 1
    for c in range(cells):
        bounds[c + 2] += bounds[c + 1]
    n = bounds[cells + 1]
    order = np.empty(n, np.uint32)
    for i in range(len(cell)):
        if weights[i] > 0:
            order[bounds[cell[i] + 1]] = i
            bounds[cell[i] + 1] += 1

    leading = 1 + len(numbers)
    dense = leading + len(targets)
    column = np.empty(dense, np.int64)
    rows = np.empty((dense, n))
    root = rows[0]
    column[0] = 0
    for i in range(n):
        root[i] = np.sqrt(weights[order[i]])
    for j in range(1, dense):
        column[j] = j if j < leading else size - dense + j
        source = numbers[j - 1] if j < leading else targets[j - leading]
        shift, row = centre[column[j]], rows[j]
        for i in range(n):
            row[i] = (source[order[i]] - shift) * root[i]

    for c in range(cells):
        for start in range(bounds[c], bounds[c + 1], _TILE):
            _add_tile(rows, start, min(start + _TILE, bounds[c + 1]), column, out[c])
        for a in range(len(codes)):
            for i in range(bounds[c], bounds[c + 1]):
                if codes[a, order[i]] < 0:
                    continue
                level = first[a] + codes[a, order[i]]
                for j in range(dense):
                    out[c, min(level, column[j]), max(level, column[j])] += root[i] * rows[j, i]
                for b in range(a, len(codes)):
                    if codes[b, order[i]] >= 0:
                        out[c, level, first[b] + codes[b, order[i]]] += weights[order[i]]


@step
def _add_tile(rows: Floats, start: int, stop: int, column: Ints, out: Floats) -> None:
    """Sixteen dot products at a time, so that each value loaded is used four times."""
    last = len(rows) - 1
    for a in range(0, len(rows), 4):
        a0, a1 = rows[a, start:stop], rows[min(a + 1, last), start:stop]
        a2, a3 = rows[min(a + 2, last), start:stop], rows[min(a + 3, last), start:stop]
        for b in range(a, len(rows), 4):
            b0, b1 = rows[b, start:stop], rows[min(b + 1, last), start:stop]
            b2, b3 = rows[min(b + 2, last), start:stop], rows[min(b + 3, last), start:stop]
            s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = s20 = s21 = s22 = s23 = s30 = s31 = s32 = s33 = 0.0
            for i in range(stop - start):
                w, x, y, z = b0[i], b1[i], b2[i], b3[i]
                s00, s01, s02, s03 = s00 + a0[i] * w, s01 + a0[i] * x, s02 + a0[i] * y, s03 + a0[i] * z
                s10, s11, s12, s13 = s10 + a1[i] * w, s11 + a1[i] * x, s12 + a1[i] * y, s13 + a1[i] * z
                s20, s21, s22, s23 = s20 + a2[i] * w, s21 + a2[i] * x, s22 + a2[i] * y, s23 + a2[i] * z
                s30, s31, s32, s33 = s30 + a3[i] * w, s31 + a3[i] * x, s32 + a3[i] * y, s33 + a3[i] * z
            sums = (s00, s01, s02, s03, s10, s11, s12, s13, s20, s21, s22, s23, s30, s31, s32, s33)
            for u in range(min(4, len(rows) - a)):
                for v in range(min(4, len(rows) - b)):
                    out[column[a + u], column[b + v]] += sums[4 * u + v]


@kernel
def mirror(cells: Floats) -> None:
    """Copy each cell's upper triangle to its lower one."""
    for c in range(cells.shape[0]):
        for a in range(cells.shape[1]):
            for b in range(a):
                cells[c, a, b] = cells[c, b, a]


@kernel
def linear_index(numbers: Floats, codes: Codes, first: Ints, centre: Floats, coefs: Floats, model: Codes) -> Floats:
    """Each row times the coefficients `coefs[model[row]]`."""
    n, models = len(model), len(coefs)
    out = np.empty(n)
    slope = np.empty(models)
    for i in range(n):
        out[i] = coefs[model[i], 0]
    for j in range(len(numbers)):
        used = False
        for k in range(models):
            slope[k] = coefs[k, 1 + j]
            used |= slope[k] != 0
        values, shift, only = numbers[j], centre[j], slope[0]
        if used and models == 1:
            for i in range(n):
                out[i] += only * (values[i] - shift)
        elif used:
            for i in range(n):
                out[i] += slope[np.uint32(model[i])] * (values[i] - shift)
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
