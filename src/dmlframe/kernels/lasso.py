"""Tuning and solving a lasso from one training set's cross-products."""

from __future__ import annotations

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.kernels.descent import sweep
from dmlframe.kernels.gram import Gram, refill
from dmlframe.kernels.homotopy import ACTIVE_ROWS, COEF, COLUMN_ROWS, LEVEL, SIZE, STATES, Path, follow
from dmlframe.kernels.jit import kernel, step

STRIDE = 3  # penalties between two looks at the summed loss
ROWS_TO_SCOUT = 3  # for each column, past which the training error says where to look


@kernel
def solve(
    gram: Gram,
    trainings: Mask,
    targets: Ints,
    factors: Floats,
    penalties: Floats,
    top: float,
    ridge: float,
    mass: Floats,
    most: int,
    out: Floats,
) -> None:
    """Fit each of `targets` at the one of `top · penalties` with the least loss over the inner folds.

    A row of `out` gets the coefficients, the penalty chosen, the one at which the first column enters (which a `top`
    of 0 stands for), and whether the optimality conditions hold. Penalties are for each unit of `mass`: the weight of
    each inner fold, and then their total. `most`, which is padded, bounds the active columns.

    With `trainings`, a row of blocks for each target, `gram` and `mass` are refilled for each, and `factors` multiply
    the columns' spreads; small fits then share one call. Otherwise `factors` are the loadings themselves. They have one
    row, or one for each target.
    """
    size, whole = factors.shape[1], len(gram.squares) - 1
    paths = whole + 1 if len(penalties) > 1 else 1
    basis, square = np.empty((paths, most, size)), np.empty((2 * paths, most, most))
    by_column, by_active = np.empty((paths + 1, COLUMN_ROWS, size)), np.empty((paths, ACTIVE_ROWS, most))
    active, state, work = np.empty((paths, most), np.int64), np.empty((paths, STATES)), np.empty((5, len(penalties)))
    losses, scout, grid, loadings, pulls = work[0:2], work[2:4], work[4], by_column[paths, 2], by_column[paths]

    for job in range(len(targets)):
        target, count, coefs = targets[job], len(penalties), out[job]
        if len(trainings):
            refill(gram, trainings[job])
            for j in range(whole + 1):
                mass[j] = gram.sums[j, 0]
        for c in range(size):
            factor = factors[min(job, len(factors) - 1), c]
            loadings[c] = factor * gram.spread[c] if len(trainings) and factor > 0 else factor
            if c > 0 and gram.spread[target] == np.inf:
                loadings[c] = np.inf

        def path(p: int, target: int) -> Path:
            fold = whole if p == 0 else p - 1
            return Path(
                basis[p], square[p], square[paths + p], active[p], by_column[p], by_active[p], state[p],
                fold, target, loadings, ridge,
            )  # fmt: skip

        main, total = path(0, target), mass[len(mass) - 1]
        follow(main, gram, True, penalties, total, 0, scout)
        entry = state[0, LEVEL] / total
        for i in range(count):
            grid[i], losses[0, i], scout[0, i] = penalties[i] * (top if top > 0 else entry), 0.0, 0.0
        best, scouted = 0, count > 1 and entry > 0 and total > ROWS_TO_SCOUT * most
        if count > 1 and entry > 0:
            until, horizon = 0, 0
            if scouted:
                follow(main, gram, False, grid, total, count, scout)
                horizon, count = look_ahead(scout, total)
            while until < count:
                fresh, until = until == 0, min(max(until, horizon) + STRIDE, count)
                for j in range(whole):
                    if 0 < mass[j] < total:
                        follow(path(j + 1, target), gram, fresh, grid, total - mass[j], until, losses)
                best, turned = least(losses[0], until, scouted, total)
                if turned:
                    break
        follow(main, gram, scouted, grid[best : best + 1], total, 1, scout)
        for a in range(int(state[0, SIZE])):
            coefs[active[0, a]] = by_active[0, COEF, a]
        # Descent checks the path's answer against a fresh gradient, and mends what rounding left.
        level = total * grid[best]
        optimal = level == 0 or sweep(gram, whole, target, loadings, level, ridge, 1e-9, 2000, coefs, pulls)[0]
        coefs[size], coefs[size + 1], coefs[size + 2] = grid[best], entry, optimal


@step
def look_ahead(scout: Floats, total: float) -> tuple[int, int]:
    """From the whole training set's path: how far cross-validation must go at least, and at most.

    Signal can hide far down the path, behind correlated columns, and generalised cross-validation finds it. As in
    glmnet, the path ends once shrinkage costs next to nothing: here, half of one row's squared error.
    """
    count, horizon = scout.shape[1], 0
    enough = scout[0, count - 1] * (1 + 0.5 / total)
    while count > 1 and scout[0, count - 2] < enough:
        count -= 1
    for i in range(count):
        share = 1 - scout[1, i] / total
        scout[0, i] /= share * share
        if scout[0, i] < scout[0, horizon] * (1 - 4 / total):
            horizon = i
    return horizon, count


@step
def least(losses: Floats, count: int, scouted: bool, total: float) -> tuple[int, bool]:
    """The first of the least, where rounding makes no difference; and whether the loss has clearly turned up since."""
    best = 0
    for i in range(count):
        if losses[i] < losses[best] - 1e-11 * abs(losses[best]):
            best = i
    patience, rise = (4, 2 / total) if scouted else (8, 0.02)
    return best, count - best > patience and losses[count - 1] > losses[best] * (1 + rise)
