"""Sums over rows for linear learners.

The columns are, in order: a constant, the numbers, an indicator for each level, and the targets. Numbers and targets
are shifted by `centre`. Indicators are never built: `first[c] + codes[c]` is the column in which a row has its one.
"""

from __future__ import annotations

import numpy as np

from dmlframe.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import kernel, step
from dmlframe.kernels.lanes import WIDTH, item, load, plus, store, zero

_TILE = 128  # rows that are multiplied together
_CACHED = 400_000  # values that are sorted into cells together


@kernel
def cell_products(
    numbers: Floats, codes: Codes, first: Ints, targets: Floats, columns: Ints, centre: Floats, weights: Floats,
    cell: Codes, out: Floats,
) -> None:  # fmt: skip
    """Add the weighted cross-products of each cell's rows to the upper triangle of `out[cell]`.

    `columns` gives the column of the constant, of each number and of each target.
    """
    cells, dense, leading = len(out), len(columns), 1 + len(numbers)
    width, chunk = -(-dense // WIDTH) * WIDTH, max(_CACHED // dense, 32 * cells)
    tile, spare = np.empty((_TILE, width)), np.empty((width, width))
    heads, following, rows = np.empty(cells, np.int64), np.empty(chunk, np.int64), np.empty(_TILE, np.int64)
    for j in range(0, tile.size, WIDTH):
        store(tile, j, zero())
    for start in range(0, len(cell), chunk):
        for c in range(cells):
            heads[c] = -1
        for i in range(min(start + chunk, len(cell)) - 1, start - 1, -1):
            if weights[i] > 0:
                following[i - start], heads[cell[i]] = heads[cell[i]], i
        for c in range(cells):
            while heads[c] >= 0:
                n = 0
                while heads[c] >= 0 and n < _TILE:
                    rows[n], tile[n, 0] = heads[c], np.sqrt(weights[heads[c]])
                    heads[c], n = following[heads[c] - start], n + 1
                for j in range(1, dense):
                    values, at = (numbers, j - 1) if j < leading else (targets, j - leading)
                    shift = centre[columns[j]]
                    for i in range(n):
                        tile[i, j] = (item(values, at * len(cell) + rows[i]) - shift) * tile[i, 0]
                for j in range(0, spare.size if len(codes) else 0, WIDTH):
                    store(spare, j, zero())
                _add_tile(tile, n, spare if len(codes) else out[c])
                if len(codes):
                    _add_levels(tile, rows, n, spare, codes, first, columns, out[c])


@step
def _add_tile(tile: Floats, n: int, out: Floats) -> None:
    """An 8 by 8 square of sums at a time, held in registers."""
    width = tile.shape[1]
    for a in range(0, width, WIDTH):
        for b in range(a, width, WIDTH):
            at = a * width + b
            s0, s1, s2, s3 = load(out, at), load(out, at + width), load(out, at + 2 * width), load(out, at + 3 * width)
            s4, s5 = load(out, at + 4 * width), load(out, at + 5 * width)
            s6, s7 = load(out, at + 6 * width), load(out, at + 7 * width)
            for i in range(0, n * width, width):
                x = load(tile, i + b)
                s0, s1 = plus(s0, item(tile, i + a), x), plus(s1, item(tile, i + a + 1), x)
                s2, s3 = plus(s2, item(tile, i + a + 2), x), plus(s3, item(tile, i + a + 3), x)
                s4, s5 = plus(s4, item(tile, i + a + 4), x), plus(s5, item(tile, i + a + 5), x)
                s6, s7 = plus(s6, item(tile, i + a + 6), x), plus(s7, item(tile, i + a + 7), x)
            sums = s0, s1, s2, s3, s4, s5, s6, s7
            for u in range(WIDTH):
                store(out, at + u * width, sums[u])


@step
def _add_levels(
    tile: Floats, rows: Ints, n: int, dense: Floats, codes: Codes, first: Ints, columns: Ints, out: Floats
) -> None:
    """Put the `dense` products in their columns, and add those of the indicators."""
    for a in range(len(columns)):
        for b in range(a, len(columns)):
            out[columns[a], columns[b]] += dense[a, b]
    for a in range(len(codes)):
        for i in range(n):
            if codes[a, rows[i]] >= 0:
                level = first[a] + codes[a, rows[i]]
                for j in range(len(columns)):
                    out[min(level, columns[j]), max(level, columns[j])] += tile[i, 0] * tile[i, j]
                for b in range(a, len(codes)):
                    if codes[b, rows[i]] >= 0:
                        out[level, first[b] + codes[b, rows[i]]] += tile[i, 0] * tile[i, 0]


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
