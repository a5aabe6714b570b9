"""The lasso's exact path, followed from one kink to the next.

The objective is RSS/2 + level·Σ loading·|β| + ridge/2·Σ (loading·β)². Between kinks, where a column enters or leaves,
β is linear in the level and a held-out loss is quadratic in it, so a hundred penalties cost no more than one. The
active columns are kept orthonormal, which makes the work the same however correlated they are.

A loading of 0 leaves a column unpenalised (the constant is one), and an infinite one leaves it out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.kernels.gram import COLLINEAR, Gram, fetch, foresee
from dmlframe.kernels.jit import step
from dmlframe.kernels.lanes import WIDTH, item, load, plus, store, zero

TIE = 1e-10  # kinks closer than this go by column order, so that rounding decides nothing

# Rows of `Path.by_column`
_CORRELATION, _SLOPE, _OPEN = 0, 1, 2
# Rows of `Path.by_active`. `_TURN` is the direction in the orthonormal basis.
_TURN, COEF, _DIRECTION, _HELD_GRADIENT, _SIGN, _SPARE = 0, 1, 2, 3, 4, 5
# Entries of `Path.state`
LEVEL, SIZE, _LOSS, _DONE, _KINKS = 0, 1, 2, 3, 4
COLUMN_ROWS, ACTIVE_ROWS, STATES = 3, 6, 5


class Path(NamedTuple):
    """A path under way. G is the cross-products of the rows outside `fold`, and A the active columns."""

    basis: Floats  # inverse · G[A, :]
    inverse: Floats  # lower triangular, with inverse · G[A, A] · inverse' = I
    held: Floats  # the cross-products among A of the rows in `fold`
    active: Ints
    by_column: Floats
    by_active: Floats
    state: Floats
    fold: int  # the last fold holds out nothing, and its loss is that of the training rows
    target: int
    loadings: Floats
    ridge: float


@step
def follow(path: Path, gram: Gram, fresh: bool, penalties: Floats, mass: float, until: int, record: Floats) -> None:
    """Pass the first `until` falling penalties (level = mass · penalty), adding each one's loss and size to `record`.

    It pauses at a kink, so it may pass more; it stops exactly on the last penalty. A `fresh` path first fits the
    unpenalised columns or, where the penalty is 0, all of them.
    """
    state, columns, actives, loadings = path.state, path.by_column, path.by_active, path.loadings
    size, most, whole = len(loadings), len(path.active), len(gram.squares) - 1
    waiting = 0 if fresh else size  # the next column that may need no penalty
    if fresh:
        products = fetch(gram, path.target) * (whole + 1) * size
        for c in range(0, size, WIDTH):
            part = load(gram.parts, products + path.fold * size + c)
            store(columns, c, plus(load(gram.parts, products + whole * size + c), -1.0 * (path.fold < whole), part))
            store(columns, _SLOPE * size + c, zero())
        for c in range(size):
            columns[_OPEN, c] = loadings[c]
        state[LEVEL] = state[SIZE] = state[_DONE] = state[_KINKS] = 0
        state[_LOSS] = gram.squares[path.fold, path.target]

    done = int(state[_DONE])
    while waiting < size or done < until:
        k, level = int(state[SIZE]), state[LEVEL]
        move, entering, leaving, sign = max(level - mass * penalties[len(penalties) - 1], 0.0), -1, -1, 0.0
        unpenalised = waiting < size
        if unpenalised:
            while waiting < size and (
                columns[_OPEN, waiting] == np.inf or (loadings[waiting] > 0 and penalties[0] > 0)
            ):
                waiting += 1
            if waiting == size:
                for c in range(size):
                    state[LEVEL] = max(state[LEVEL], abs(columns[_CORRELATION, c]) / columns[_OPEN, c])
                continue
            entering = waiting
        elif state[_KINKS] < 50 * (most + 10):  # exact ties can cycle; the caller's descent then finishes
            state[_KINKS] += 1
            short = move - TIE * level
            for c in range(size):
                reached = columns[_CORRELATION, c] - short * columns[_SLOPE, c]
                if abs(reached) > (level - short) * columns[_OPEN, c]:
                    side = 1.0 if reached > 0 else -1.0
                    closing = loadings[c] - side * columns[_SLOPE, c]
                    if closing > 1e-9 * loadings[c]:
                        move = max((level * loadings[c] - side * columns[_CORRELATION, c]) / closing, 0.0)
                        short, entering, sign = move - TIE * level, c, side * loadings[c]
            for a in range(k):
                speed = -actives[_SIGN, a] * actives[_DIRECTION, a]
                if (speed > 0) & (actives[_SIGN, a] * actives[COEF, a] < short * speed):
                    move = max(actives[_SIGN, a] * actives[COEF, a] / speed, 0.0)
                    short, entering, leaving = move - TIE * level, -1, a

        if not unpenalised:
            loss = state[_LOSS]
            linear, quadratic = _travel(path, move)
            last = entering < 0 and leaving < 0
            # A penalty on a kink, as the first always is, comes before it. Rounding would otherwise decide its size.
            while done < len(penalties) and (last or mass * penalties[done] >= level - move - TIE * level):
                t = max(level - mass * penalties[done], 0.0)
                record[0, done] += loss + t * (linear + t * quadratic)
                record[1, done] = k
                done += 1
            state[LEVEL] = level - move
        if leaving >= 0:
            _leave(path, leaving)
        elif entering >= 0:
            # An unpenalised column's fit is one whole step along its own direction.
            sign = columns[_CORRELATION, entering] if unpenalised else sign
            if _enter(path, gram, entering, sign) and unpenalised:
                _travel(path, 1.0)
                actives[_TURN, k] = actives[_SIGN, k] = 0.0
                for a in range(0, k + 1, WIDTH):
                    store(actives, _DIRECTION * most + a, zero())
                for c in range(0, size, WIDTH):
                    store(columns, _SLOPE * size + c, zero())
    state[_DONE] = done


@step
def _travel(path: Path, move: float) -> tuple[float, float]:
    """Move along the direction. Returns the linear and quadratic terms of the held-out loss on the way."""
    actives, columns, k = path.by_active, path.by_column, int(path.state[SIZE])
    size, most = len(path.loadings), len(path.active)
    for a in range(0, k, WIDTH):
        store(actives, _SPARE * most + a, zero())
    _combine(actives, _SPARE * most, path.held, actives, _DIRECTION * most, k, k)
    linear = quadratic = 0.0
    for a in range(k):
        linear += 2 * actives[_DIRECTION, a] * actives[_HELD_GRADIENT, a]
        quadratic += actives[_DIRECTION, a] * actives[_SPARE, a]
    _add(actives, COEF * most, move, actives, _DIRECTION * most, k)
    _add(actives, _HELD_GRADIENT * most, move, actives, _SPARE * most, k)
    _add(columns, _CORRELATION * size, -move, columns, _SLOPE * size, size)
    path.state[_LOSS] += move * (linear + move * quadratic)
    return linear, quadratic


@step
def _enter(path: Path, gram: Gram, c: int, sign: float) -> bool:
    """Make column `c` active, unless the others already span it."""
    basis, inverse, held, columns, actives = path.basis, path.inverse, path.held, path.by_column, path.by_active
    k, size, most, whole = int(path.state[SIZE]), len(path.loadings), len(path.active), len(gram.squares) - 1
    leave, diagonal = 1.0 * (path.fold < whole), path.ridge * path.loadings[c] * path.loadings[c]
    columns[_OPEN, c] = np.inf
    left, turn = gram.squares[whole, c] - leave * gram.squares[path.fold, c] + diagonal, sign
    for a in range(k):
        overlap = item(basis, a * size + c)
        actives[_SPARE, a] = -overlap
        left -= overlap * overlap
        turn -= overlap * actives[_TURN, a]
    if k == most or not left > COLLINEAR * gram.squares[whole, c]:
        return False
    scale = 1 / np.sqrt(left)
    foresee(gram, c, columns[_CORRELATION], columns[_OPEN])
    products = fetch(gram, c) * (whole + 1) * size
    part = products + path.fold * size
    for j in range(0, size, WIDTH):
        training = plus(load(gram.parts, products + whole * size + j), -leave, load(gram.parts, part + j))
        store(basis, k * size + j, plus(zero(), scale, training))
    basis[k, c] += diagonal * scale
    for a in range(0, k + 1, WIDTH):
        store(inverse, k * most + a, zero())
    path.active[k] = c
    gradient = -item(gram.parts, part + path.target)
    for a in range(k):
        actives[_SPARE, a] *= scale
        held[k, a] = held[a, k] = item(gram.parts, part + path.active[a])
        inverse[a, k] = 0.0
        gradient += held[k, a] * actives[COEF, a]
    _combine(basis, k * size, basis, actives, _SPARE * most, k, size)
    _combine(inverse, k * most, inverse, actives, _SPARE * most, k, k)
    inverse[k, k], held[k, k] = scale, item(gram.parts, part + c)

    actives[COEF, k] = actives[_DIRECTION, k] = 0.0
    actives[_SIGN, k], actives[_TURN, k], actives[_HELD_GRADIENT, k] = sign, turn * scale, gradient
    _add(actives, _DIRECTION * most, turn * scale, inverse, k * most, k + 1)
    _add(columns, _SLOPE * size, turn * scale, basis, k * size, size)
    path.state[SIZE] = k + 1
    return True


@step
def _leave(path: Path, place: int) -> None:
    """Rotate the basis until its last row is all that the leaving column added, then take that row away."""
    basis, inverse, held, columns, actives = path.basis, path.inverse, path.held, path.by_column, path.by_active
    last, size, most = int(path.state[SIZE]) - 1, len(path.loadings), len(path.active)
    for a in range(place, last):
        x, y = basis[a, path.active[a + 1]], basis[a + 1, path.active[a + 1]]
        cos, sin = x / np.sqrt(x * x + y * y), y / np.sqrt(x * x + y * y)
        _rotate(basis, a, cos, sin, size)
        _rotate(inverse, a, cos, sin, a + 2)
        x, y = actives[_TURN, a], actives[_TURN, a + 1]
        actives[_TURN, a], actives[_TURN, a + 1] = cos * x + sin * y, cos * y - sin * x
    _add(columns, _SLOPE * size, -actives[_TURN, last], basis, last * size, size)
    _add(actives, _DIRECTION * most, -actives[_TURN, last], inverse, last * most, last + 1)
    for a in range(place, last):
        path.active[a] = path.active[a + 1]
        for row in range(_TURN + 1, ACTIVE_ROWS):
            actives[row, a] = actives[row, a + 1]
        for b in range(0, last + 1, WIDTH):
            store(held, a * most + b, load(held, (a + 1) * most + b))
    for a in range(last):
        for b in range(place, last):
            held[a, b], inverse[a, b] = held[a, b + 1], inverse[a, b + 1]
    for c in range(size):  # columns that were spanned may be needed again
        columns[_OPEN, c] = path.loadings[c] if path.loadings[c] > 0 else np.inf
    for a in range(last):
        columns[_OPEN, path.active[a]] = np.inf
    path.state[SIZE] = last


@step
def _combine(out: Floats, at: int, rows: Floats, scales: Floats, first: int, count: int, width: int) -> None:
    """Add the first `count` rows, each times its scale, to `width` numbers of `out`."""
    stride, j = rows.shape[1], 0
    while j + 2 * WIDTH < width and j + 4 * WIDTH <= stride:
        s0, s1, s2, s3 = load(out, at + j), load(out, at + j + 8), load(out, at + j + 16), load(out, at + j + 24)
        for a in range(count):
            scale, row = item(scales, first + a), a * stride + j
            s0, s1 = plus(s0, scale, load(rows, row)), plus(s1, scale, load(rows, row + 8))
            s2, s3 = plus(s2, scale, load(rows, row + 16)), plus(s3, scale, load(rows, row + 24))
        store(out, at + j, s0)
        store(out, at + j + 8, s1)
        store(out, at + j + 16, s2)
        store(out, at + j + 24, s3)
        j += 4 * WIDTH
    while j < width:
        total = load(out, at + j)
        for a in range(count):
            total = plus(total, item(scales, first + a), load(rows, a * stride + j))
        store(out, at + j, total)
        j += WIDTH


@step
def _add(out: Floats, at: int, scale: float, values: Floats, start: int, count: int) -> None:
    for j in range(0, count, WIDTH):
        store(out, at + j, plus(load(out, at + j), scale, load(values, start + j)))


@step
def _rotate(matrix: Floats, row: int, cos: float, sin: float, count: int) -> None:
    stride = matrix.shape[1]
    for j in range(row * stride, row * stride + count, WIDTH):
        upper, lower = load(matrix, j), load(matrix, j + stride)
        store(matrix, j, plus(plus(zero(), cos, upper), sin, lower))
        store(matrix, j + stride, plus(plus(zero(), cos, lower), -sin, upper))
