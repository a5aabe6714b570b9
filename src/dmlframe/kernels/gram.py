"""One training set's cross-products, split by inner fold and made a few columns at a time, when a solver first asks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.kernels.jit import kernel, step
from dmlframe.kernels.lanes import WIDTH, item, load, plus, put, store, zero
from dmlframe.kernels.panels import add_square

COLLINEAR = 1e-11  # a column with less than this share of its sum of squares left adds nothing


class Source(NamedTuple):
    """What the columns are made from: summed cells, the rows themselves, or one training set's nonzero products."""

    cells: Floats  # (blocks, inner folds, columns, columns); empty where the products come another way
    rows: Floats  # (panels, n, 8): the constant and the centred numbers, with each cell's rows together
    others: Codes  # (n, categories + targets): each row's further columns, or -1
    values: Floats  # of those
    weights: Floats
    block: Codes
    inner: Codes
    squares: Floats  # (blocks, inner folds, columns): each cell's diagonal
    starts: Ints  # of each column's nonzero products
    partners: Ints  # the other column of each
    nonzero: Floats  # (inner folds + 1, products)


class Gram(NamedTuple):
    """Fold j holds the rows of inner fold j, and the last fold all the training rows. Columns are padded with zeros."""

    source: Source
    training: Mask  # which blocks
    parts: Floats  # (slots, folds, columns)
    slot: Ints  # each column's place in `parts`, or -1; then the number of places taken
    squares: Floats  # the diagonal, by fold
    sums: Floats  # the constant's column, by fold
    spread: Floats  # each column's standard deviation; infinite for one that does not vary
    urgency: Floats  # how soon each column is likely to be asked for; empty unless the source is rows
    chosen: Floats  # (n, 8): room for the weighted values of the columns that are being made


@kernel
def summarise(gram: Gram, training: Mask, columns: Ints, out: Floats) -> None:
    """Turn `gram` to a `training` set, if one is given, and write the products of `columns` over all of it to `out`."""
    if len(training):
        refill(gram, training)
    _write(gram, columns, out)


@step
def _write(gram: Gram, columns: Ints, out: Floats) -> None:
    """Apart from the kernel, since a step that both a kernel and a step call is compiled twice."""
    size, whole = len(gram.spread), len(gram.squares) - 1
    for i in range(len(columns)):
        start = (fetch(gram, columns[i]) * (whole + 1) + whole) * size
        for c in range(0, size, WIDTH):
            store(out, i * size + c, load(gram.parts, start + c))


@step
def refill(gram: Gram, training: Mask) -> None:
    squares, sums, size = gram.squares, gram.sums, len(gram.spread)
    whole = len(squares) - 1
    for b in range(len(training)):
        gram.training[b] = training[b]
    gram.slot[0], gram.slot[size] = -1, len(gram.parts)  # looks full, so the next fetch empties it
    constant = fetch(gram, 0) * (whole + 1) * size
    for c in range(0, size, WIDTH):
        total = zero()
        for j in range(whole):
            part = zero()
            for b in range(len(gram.training)):
                part = plus(part, gram.training[b], load(gram.source.squares, (b * whole + j) * size + c))
            store(squares, j * size + c, part)
            total = plus(total, 1.0, part)
        store(squares, whole * size + c, total)
        for j in range(whole + 1):
            store(sums, j * size + c, load(gram.parts, constant + j * size + c))
    for c in range(size):
        centred = squares[whole, c] - sums[whole, c] * sums[whole, c] / sums[whole, 0]
        gram.spread[c] = np.sqrt(centred / sums[whole, 0]) if centred > COLLINEAR * squares[whole, c] else np.inf


@step
def foresee(gram: Gram, column: int, pulls: Floats, loadings: Floats) -> None:
    """Before a solver fetches `column`, note which others are nearest to entering."""
    for c in range(len(gram.urgency) if gram.slot[column] < 0 else 0):
        gram.urgency[c] = abs(pulls[c]) / (loadings[c] + 1e-300)


@step
def fetch(gram: Gram, column: int) -> int:
    """The place in `gram.parts` of this column's products. It holds until the next call."""
    source, parts, slot, size = gram.source, gram.parts, gram.slot, len(gram.spread)
    if slot[column] >= 0:
        return slot[column]
    count = WIDTH if len(source.weights) else 1  # reading the rows costs more than multiplying them by eight columns
    if slot[size] + count > len(parts):
        for c in range(size):
            slot[c] = -1
        slot[size] = 0
    place, whole = slot[size], len(gram.squares) - 1
    slot[column], slot[size] = place, place + count
    start, stride = place * (whole + 1) * size, (whole + 1) * size

    for c in range(0, count * stride, WIDTH):
        store(parts, start + c, zero())
    for b in range(len(gram.training) if source.cells.shape[2] else 0):
        for j in range(whole if gram.training[b] else 0):
            cell, part = ((b * whole + j) * size + column) * size, start + j * size
            for c in range(0, size, WIDTH):
                store(parts, part + c, plus(load(parts, part + c), 1.0, load(source.cells, cell + c)))

    if len(source.starts):
        for at in range(source.starts[column], source.starts[column + 1]):
            for j in range(whole):
                parts[place, j, source.partners[at]] = source.nonzero[j, at]

    if len(source.weights):
        _multiply_rows(gram, column, place)

    for first in range(start, start + count * stride, stride):
        for c in range(first, first + size, WIDTH):
            total = zero()
            for j in range(whole):
                total = plus(total, 1.0, load(parts, c + j * size))
            store(parts, c + whole * size, total)
    return place


@step
def _multiply_rows(gram: Gram, column: int, place: int) -> None:
    """Add each inner fold's products of `column`, and of the seven most urgent others, to the slots from `place`."""
    source, slot, size = gram.source, gram.slot, len(gram.spread)
    (panels, n, _), others, stride = source.rows.shape, source.others.shape[1], len(gram.squares) * size
    for lane in range(WIDTH):
        for c in range(size if lane else 0):
            if slot[c] < 0 and (slot[column] >= 0 or gram.urgency[c] > gram.urgency[column]):
                column = c
        slot[column], corner = place + lane, column // WIDTH * n * WIDTH + column % WIDTH
        for i in range(n):
            value = item(source.rows, corner + i * WIDTH) if column < panels * WIDTH else 0.0
            for o in range(others):
                value += source.values[i, o] if source.others[i, o] == column else 0.0
            value *= source.weights[i] * gram.training[source.block[i]]
            put(gram.chosen, i * WIDTH + lane, value)
            part = (place + lane) * stride + source.inner[i] * size
            for o in range(others):
                if source.others[i, o] >= 0:
                    at = part + source.others[i, o]
                    put(gram.parts, at, item(gram.parts, at) + value * source.values[i, o])
    first = 0  # of a run of training rows in one inner fold
    for i in range(n):
        if not gram.training[source.block[i]]:
            first = i + 1
        elif i + 1 == n or source.inner[i + 1] != source.inner[i] or not gram.training[source.block[i + 1]]:
            part = place * stride + source.inner[i] * size
            for panel in range(panels):
                right, at = (panel * n + first) * WIDTH, part + panel * WIDTH
                add_square(gram.chosen, first * WIDTH, source.rows, right, i + 1 - first, gram.parts, at, stride)
            first = i + 1
