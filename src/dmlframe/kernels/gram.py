"""One training set's cross-products, split by inner fold and made a column at a time, when a solver first asks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Codes, Floats, Ints, Mask
from dmlframe.kernels.jit import kernel, step

COLLINEAR = 1e-11  # a column with less than this share of its sum of squares left adds nothing


class Source(NamedTuple):
    """What the columns are made from: summed cells or, where those would be larger, the rows themselves."""

    cells: Floats  # (blocks, inner folds, columns, columns); the last two are 0 where rows are given
    rows: Floats  # (n, dense columns), centred
    column: Ints  # the column of each dense value
    ones: Codes  # (n, categories): the indicator columns that are 1, or -1
    weights: Floats
    block: Codes
    inner: Codes


class Gram(NamedTuple):
    """Fold `j` of `parts` holds the rows of inner fold j, and the last holds all the training rows."""

    source: Source
    training: Mask  # which blocks
    parts: Floats  # (slots, inner folds + 1, columns)
    slot: Ints  # each column's place in `parts`, or -1; then the number of places taken
    squares: Floats  # the diagonal, by fold
    sums: Floats  # the constant's column, by fold
    spread: Floats  # each column's standard deviation; infinite for one that does not vary


@kernel
def summarise(gram: Gram) -> None:
    """Fill in `squares`, `sums` and `spread`."""
    source, squares, size = gram.source, gram.squares, len(gram.spread)
    whole = len(squares) - 1
    for b in range(len(gram.training)):
        if gram.training[b]:
            for j in range(whole):
                for c in range(source.cells.shape[2]):
                    squares[j, c] += source.cells[b, j, c, c]
    for i in range(len(source.rows)):
        if gram.training[source.block[i]]:
            for c in range(len(source.column)):
                squares[source.inner[i], source.column[c]] += source.weights[i] * source.rows[i, c] ** 2
            for c in source.ones[i]:
                if c >= 0:
                    squares[source.inner[i], c] += source.weights[i]
    constant = gram.parts[fetch(gram, np.int64(0))]
    for c in range(size):
        for j in range(whole):
            squares[whole, c] += squares[j, c]
        for j in range(whole + 1):
            gram.sums[j, c] = constant[j, c]
        centred = squares[whole, c] - constant[whole, c] ** 2 / constant[whole, 0]
        varies = centred > COLLINEAR * squares[whole, c]
        gram.spread[c] = np.sqrt(centred / constant[whole, 0]) if varies else np.inf


@kernel
def totals(gram: Gram, columns: Ints) -> Floats:
    """The products of some columns with every column, over all the training rows."""
    out = np.zeros((len(columns), len(gram.spread)))
    for i in range(len(columns)):
        add_scaled(out[i], gram.parts[fetch(gram, columns[i]), len(gram.squares) - 1], 1.0, out.shape[1])
    return out


@step
def fetch(gram: Gram, column: int) -> int:
    """The place in `gram.parts` of this column's products. It holds until the next call."""
    if gram.slot[column] < 0:
        _make(gram, column)
    return gram.slot[column]


@step
def _make(gram: Gram, column: int) -> None:
    source, slot, size = gram.source, gram.slot, len(gram.spread)
    if slot[size] == len(gram.parts):
        for c in range(size):
            slot[c] = -1
        slot[size] = 0
    slot[column] = slot[size]
    slot[size] += 1
    out = gram.parts[slot[column]]
    whole = len(out) - 1
    for j in range(whole + 1):
        for c in range(size):
            out[j, c] = 0.0
    if source.cells.shape[2]:
        for b in range(len(gram.training)):
            if gram.training[b]:
                for j in range(whole):
                    add_scaled(out[j], source.cells[b, j, column], 1.0, size)
    else:
        _from_rows(source, gram.training, column, out)
    for j in range(whole):
        add_scaled(out[whole], out[j], 1.0, size)


@step
def _from_rows(source: Source, training: Mask, column: int, out: Floats) -> None:
    dense, leading, place = len(source.column), 0, -1
    for c in range(dense):
        leading += source.column[c] == c
        if source.column[c] == column:
            place = c
    for i in range(len(source.rows)):
        if not training[source.block[i]]:
            continue
        value = source.rows[i, place] if place >= 0 else 0.0
        for c in source.ones[i]:
            value += c == column
        if value == 0:
            continue
        value *= source.weights[i]
        part = out[source.inner[i]]
        add_scaled(part, source.rows[i], value, leading)
        for c in range(leading, dense):
            part[source.column[c]] += value * source.rows[i, c]
        for c in source.ones[i]:
            if c >= 0:
                part[c] += value


@step
def add_scaled(out: Floats, values: Floats, scale: float, count: int) -> None:
    for i in range(count):
        out[i] += scale * values[i]
