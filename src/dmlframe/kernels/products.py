"""Sums over rows for linear learners.

The columns are, in order: a constant, the numbers, an indicator for each level, and the targets. Numbers and targets
are shifted by `centre`. Indicators are never built: `first[c] + codes[c]` is the column in which a row has its one.
"""

from __future__ import annotations

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import kernel, step
from dmlframe.kernels.lanes import WIDTH, item, load, plus, put, same, store, zero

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
    cells, dense, leading, n = len(out), len(columns), 1 + len(numbers), len(cell)
    width, chunk = -(-dense // WIDTH) * WIDTH, min(max(_CHUNK // dense, 50 * cells), n + 1)
    tile, spare = np.empty((chunk, width)), np.empty((width, width))
    ends, rows, strip = np.empty(cells + 1, np.int64), np.empty(chunk, np.int64), np.empty((2, _STRIP), np.int64)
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
                    ends[cell[i]], rows[place], strip[0, count], strip[1, count] = place + 1, i, i, place * width
                    store(tile, (place + 1) * width - WIDTH, zero())
                    tile[place, 0] = np.sqrt(weights[i])
                    count += 1
            for j in range(1, dense):
                values, at = (numbers, (j - 1) * n) if j < leading else (targets, (j - leading) * n)
                shift = centre[j]
                for i in range(count):
                    put(tile, strip[1, i] + j, (item(values, at + strip[0, i]) - shift) * item(tile, strip[1, i]))
        for c in range(cells):
            low = ends[c - 1] if c else 0
            if ends[c] > low and len(codes):
                for j in range(0, spare.size, WIDTH):
                    store(spare, j, zero())
            if ends[c] > low:
                _add_tile(tile[low : ends[c]], spare if len(codes) else out[c])
            if ends[c] > low and len(codes):
                _add_levels(tile[low : ends[c]], rows[low : ends[c]], spare, codes, first, columns, out[c])


@step
def _add_tile(tile: Floats, out: Floats) -> None:
    """An 8 by 8 square of sums at a time, held in registers."""
    n, width = tile.shape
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
def _add_levels(tile: Floats, rows: Ints, dense: Floats, codes: Codes, first: Ints, columns: Ints, out: Floats) -> None:
    """Put the `dense` products in their columns, and add those of the indicators."""
    for a in range(len(columns)):
        for b in range(a, len(columns)):
            out[columns[a], columns[b]] += dense[a, b]
    for a in range(len(codes)):
        for i in range(len(rows)):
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
