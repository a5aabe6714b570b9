"""The lasso's exact path, followed from one kink to the next.

The objective is RSS/2 + level·Σ loading·|β| + ridge/2·Σ (loading·β)². Between kinks, where a column enters or leaves,
β is linear in the level and a held-out loss is quadratic in it, so a hundred penalties cost no more than one. The
active columns are kept orthonormal, which makes the work the same however correlated they are.

A loading of 0 leaves a column unpenalised (the constant is one), and an infinite one leaves it out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Floats, Ints
from dmlframe.kernels.gram import COLLINEAR, Gram, add_scaled, fetch
from dmlframe.kernels.jit import kernel, step

_TIE = 1e-10  # kinks closer than this go by column order, so that rounding decides nothing

# Rows of `Paths.by_column`
_CORRELATION, _SLOPE, _OPEN = 0, 1, 2
# Rows of `Paths.by_active`
COEF, _DIRECTION, _TURN, _HELD_GRADIENT, _HELD_TARGET, _SIGN, _SPARE = 0, 1, 2, 3, 4, 5, 6
# Entries of `Paths.state`
LEVEL, _LOSS, SIZE, DONE, _KINKS = 0, 1, 2, 3, 4


class Paths(NamedTuple):
    """Several paths under way. With G the training cross-products and A the active columns:"""

    basis: Floats  # inverse · G[A, :]
    inverse: Floats  # lower triangular, with inverse · G[A, A] · inverse' = I
    held: Floats  # the held-out rows' cross-products among A
    active: Ints
    by_column: Floats
    by_active: Floats
    state: Floats


@kernel
def new_paths(count: int, most: int, size: int) -> Paths:
    """Room for `count` paths of at most `most` active columns among `size`."""
    return Paths(
        np.empty((count, most, size)),
        np.empty((count, most, most)),
        np.empty((count, most, most)),
        np.empty((count, most), np.int64),
        np.empty((count, 3, size)),
        np.empty((count, 7, most)),
        np.empty((count, 5)),
    )


@step
def begin(paths: Paths, p: int, gram: Gram, fold: int, target: int, loadings: Floats, ridge: float, free: bool) -> None:
    """Start path `p` on the training rows outside inner `fold`: fit the unpenalised columns, or all if `free`."""
    size, whole = len(loadings), len(gram.squares) - 1
    state, columns, actives = paths.state[p], paths.by_column[p], paths.by_active[p]
    products = gram.parts[fetch(gram, target)]
    leave = 1.0 if fold < whole else 0.0
    for c in range(size):
        columns[_CORRELATION, c] = products[whole, c] - leave * products[fold, c]
        columns[_SLOPE, c] = 0.0
        columns[_OPEN, c] = loadings[c] if loadings[c] < np.inf else 0.0
    state[SIZE] = state[DONE] = state[_KINKS] = 0
    for c in range(size):
        if loadings[c] == 0 or (free and loadings[c] < np.inf):
            pivot = _enter(paths, p, gram, fold, target, c, 0.0, ridge * loadings[c] ** 2)
            if pivot > 0:
                k = int(state[SIZE])
                amount = columns[_CORRELATION, c] / pivot
                add_scaled(actives[COEF], paths.inverse[p, k - 1], amount, k)
                add_scaled(columns[_CORRELATION], paths.basis[p, k - 1], -amount, size)
    state[_LOSS] = gram.squares[fold, target]
    k = int(state[SIZE])
    for a in range(k):
        fitted = _dot(paths.held[p, a], actives[COEF], k)
        actives[_HELD_GRADIENT, a] = fitted - actives[_HELD_TARGET, a]
        state[_LOSS] += actives[COEF, a] * (fitted - 2 * actives[_HELD_TARGET, a])
    state[LEVEL] = 0.0
    for c in range(size):
        if columns[_OPEN, c] > 0:
            state[LEVEL] = max(state[LEVEL], abs(columns[_CORRELATION, c]) / columns[_OPEN, c])


@step
def advance(
    paths: Paths,
    p: int,
    gram: Gram,
    fold: int,
    target: int,
    loadings: Floats,
    ridge: float,
    penalties: Floats,
    mass: float,
    until: int,
    losses: Floats,
    sizes: Floats,
) -> None:
    """Pass the first `until` falling penalties (level = mass · penalty), adding up the loss and size at each.

    It pauses at a kink, so it may pass more; it stops exactly on the last penalty.
    """
    state, columns, actives = paths.state[p], paths.by_column[p], paths.by_active[p]
    correlation, slope, open_ = columns[_CORRELATION], columns[_SLOPE], columns[_OPEN]
    coef, direction, curve = actives[COEF], actives[_DIRECTION], actives[_SPARE]
    size, done = len(loadings), int(state[DONE])
    while done < until:
        k, level = int(state[SIZE]), state[LEVEL]
        to_end = max(level - mass * penalties[-1], 0.0)
        move, entering, leaving, sign, margin = to_end, -1, -1, 0.0, _TIE * level
        state[_KINKS] += 1
        if state[_KINKS] < 50 * (len(coef) + 10):  # exact ties can cycle; the caller's descent then finishes
            for c in range(size):
                loading = open_[c]
                up, down = loading - slope[c], loading + slope[c]
                if (level * loading - correlation[c] < (move - margin) * up) & (up > 1e-9 * loading) & (loading > 0):
                    move, entering, sign = max((level * loading - correlation[c]) / up, 0.0), c, 1.0
                if (
                    (level * loading + correlation[c] < (move - margin) * down)
                    & (down > 1e-9 * loading)
                    & (loading > 0)
                ):
                    move, entering, sign = max((level * loading + correlation[c]) / down, 0.0), c, -1.0
            for a in range(k):
                speed = -actives[_SIGN, a] * direction[a]
                if (speed > 0) & (actives[_SIGN, a] * coef[a] < (move - margin) * speed):
                    move, entering, leaving = max(actives[_SIGN, a] * coef[a] / speed, 0.0), -1, a

        linear = quadratic = 0.0
        for a in range(k):
            curve[a] = _dot(paths.held[p, a], direction, k)
            linear += 2 * direction[a] * actives[_HELD_GRADIENT, a]
            quadratic += direction[a] * curve[a]
        last = entering < 0 and leaving < 0
        while done < len(penalties) and (last or mass * penalties[done] >= level - move):
            t = max(level - mass * penalties[done], 0.0)
            losses[done] += state[_LOSS] + t * (linear + t * quadratic)
            sizes[done] = k
            done += 1
        state[_LOSS] += move * (linear + move * quadratic)
        state[LEVEL] = level - move
        for a in range(k):
            coef[a] += move * direction[a]
            actives[_HELD_GRADIENT, a] += move * curve[a]
        add_scaled(correlation, slope, -move, size)

        if entering >= 0:
            diagonal = ridge * loadings[entering] ** 2
            _enter(paths, p, gram, fold, target, entering, sign * loadings[entering], diagonal)
        elif leaving >= 0:
            _leave(paths, p, leaving, loadings)
    state[DONE] = done


@step
def _enter(paths: Paths, p: int, gram: Gram, fold: int, target: int, c: int, sign: float, diagonal: float) -> float:
    """Make column `c` active and return its length beside the others, or 0 if they already span it."""
    basis, inverse, held, active = paths.basis[p], paths.inverse[p], paths.held[p], paths.active[p]
    columns, actives = paths.by_column[p], paths.by_active[p]
    k, size, whole = int(paths.state[p, SIZE]), basis.shape[1], len(gram.squares) - 1
    leave = 1.0 if fold < whole else 0.0
    columns[_OPEN, c] = 0.0
    overlap = actives[_SPARE]
    left, turn = gram.squares[whole, c] - leave * gram.squares[fold, c] + diagonal, sign
    for a in range(k):
        overlap[a] = basis[a, c]
        left -= overlap[a] * overlap[a]
        turn -= overlap[a] * actives[_TURN, a]
    if k == len(active) or not left > COLLINEAR * gram.squares[whole, c]:
        return 0.0
    scale = 1 / np.sqrt(left)
    products = gram.parts[fetch(gram, c)]
    row, everything, part = basis[k], products[whole], products[fold]
    for j in range(size):
        row[j] = (everything[j] - leave * part[j]) * scale
    row[c] += diagonal * scale
    for a in range(k):
        overlap[a] *= -scale
        inverse[k, a] = inverse[a, k] = 0.0
    inverse[k, k] = scale
    _add_rows(row, basis, overlap, k, size, False)
    _add_rows(inverse[k], inverse, overlap, k, k, True)

    active[k] = c
    for a in range(k + 1):
        held[k, a] = held[a, k] = part[active[a]]
    actives[COEF, k] = actives[_DIRECTION, k] = 0.0
    actives[_SIGN, k], actives[_TURN, k], actives[_HELD_TARGET, k] = sign, turn * scale, part[target]
    actives[_HELD_GRADIENT, k] = _dot(held[k], actives[COEF], k) - part[target]
    add_scaled(actives[_DIRECTION], inverse[k], turn * scale, k + 1)
    add_scaled(columns[_SLOPE], row, turn * scale, size)
    paths.state[p, SIZE] = k + 1
    return 1 / scale


@step
def _leave(paths: Paths, p: int, place: int, loadings: Floats) -> None:
    """Rotate the basis until its last row is all that the leaving column added, then take that row away."""
    basis, inverse, held, active = paths.basis[p], paths.inverse[p], paths.held[p], paths.active[p]
    columns, actives = paths.by_column[p], paths.by_active[p]
    last, size, turn = int(paths.state[p, SIZE]) - 1, basis.shape[1], actives[_TURN]
    for a in range(place, last):
        x, y = basis[a, active[a + 1]], basis[a + 1, active[a + 1]]
        cos, sin = x / np.sqrt(x * x + y * y), y / np.sqrt(x * x + y * y)
        _rotate(basis[a], basis[a + 1], cos, sin, size)
        _rotate(inverse[a], inverse[a + 1], cos, sin, a + 2)
        turn[a], turn[a + 1] = cos * turn[a] + sin * turn[a + 1], cos * turn[a + 1] - sin * turn[a]
    add_scaled(columns[_SLOPE], basis[last], -turn[last], size)
    add_scaled(actives[_DIRECTION], inverse[last], -turn[last], last + 1)
    for a in range(place, last):
        active[a] = active[a + 1]
        for r in range(len(actives)):
            if r != _TURN:
                actives[r, a] = actives[r, a + 1]
        for b in range(last + 1):
            held[a, b] = held[a + 1, b]
    for a in range(last):
        for b in range(place, last):
            held[a, b], inverse[a, b] = held[a, b + 1], inverse[a, b + 1]
    for c in range(size):  # columns that were spanned may be needed again
        columns[_OPEN, c] = loadings[c] if loadings[c] < np.inf else 0.0
    for a in range(last):
        columns[_OPEN, active[a]] = 0.0
    paths.state[p, SIZE] = last


@step
def _add_rows(out: Floats, rows: Floats, scales: Floats, count: int, width: int, triangular: bool) -> None:
    """out += scales' · rows, four rows at a time so that `out` is read and written a quarter as often."""
    for a in range(0, count - 3, 4):
        r0, r1, r2, r3 = rows[a], rows[a + 1], rows[a + 2], rows[a + 3]
        s0, s1, s2, s3 = scales[a], scales[a + 1], scales[a + 2], scales[a + 3]
        for j in range(a + 4 if triangular else width):
            out[j] += s0 * r0[j] + s1 * r1[j] + s2 * r2[j] + s3 * r3[j]
    for a in range(count - count % 4, count):
        add_scaled(out, rows[a], scales[a], width)


@step
def _rotate(upper: Floats, lower: Floats, cos: float, sin: float, count: int) -> None:
    for j in range(count):
        upper[j], lower[j] = cos * upper[j] + sin * lower[j], cos * lower[j] - sin * upper[j]


@step
def _dot(left: Floats, right: Floats, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += left[i] * right[i]
    return total
