"""Solving and tuning a penalised regression from one training set's cross-products.

Penalties are for each unit of `mass`, which holds the weight of each inner fold and then their total.
"""

from __future__ import annotations

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.kernels.descent import correlate, descend
from dmlframe.kernels.gram import Gram, fetch
from dmlframe.kernels.homotopy import COEF, LEVEL, SIZE, advance, begin, new_paths
from dmlframe.kernels.jit import kernel, step

_STRIDE = 3  # penalties between two looks at the summed loss


@kernel
def solve(gram: Gram, target: int, loadings: Floats, level: float, ridge: float, most: int) -> tuple[Floats, bool]:
    """The coefficients, and whether they meet the optimality conditions.

    The path gives the solution. Descent then checks it against a fresh gradient, and mends what rounding left.
    """
    size, whole = len(loadings), len(gram.squares) - 1
    paths = new_paths(1, most, size)
    work = np.zeros((3, size))
    coefs, correlation, spare = work[0], work[1], work[2]
    first, single = np.int64(0), np.int64(1)
    begin(paths, first, gram, whole, target, loadings, ridge, level == 0)
    spare[0] = level
    advance(paths, first, gram, whole, target, loadings, ridge, spare[:1], 1.0, single, correlation, correlation)
    for a in range(int(paths.state[0, SIZE])):
        coefs[paths.active[0, a]] = paths.by_active[0, COEF, a]
    if level == 0:
        return coefs, True
    correlate(gram, whole, target, coefs, correlation)
    return coefs, descend(gram, whole, target, loadings, level, ridge, 1e-9, np.int64(2000), coefs, correlation)


@kernel
def entry_level(gram: Gram, target: int, loadings: Floats, most: int) -> float:
    """The level at which the first penalised column enters."""
    paths = new_paths(1, most, len(loadings))
    begin(paths, np.int64(0), gram, len(gram.squares) - 1, target, loadings, 0.0, np.bool_(False))
    return paths.state[0, LEVEL]


@kernel
def tune_lasso(gram: Gram, target: int, loadings: Floats, penalties: Floats, mass: Floats, most: int) -> Floats:
    """The loss summed over inner folds at each penalty; infinite past the point where it has clearly turned up."""
    whole, count = len(mass) - 1, len(penalties)
    paths = new_paths(whole + 1, most, len(loadings))
    work = np.zeros((3, count))
    losses, fit, sizes = work[0], work[1], work[2]

    # Signal can hide far down the path, behind correlated columns. Where rows are plenty, generalised
    # cross-validation on the one whole path shows how far to look.
    horizon, scouted = 0, mass[whole] > 3 * len(loadings)
    if scouted:
        begin(paths, whole, gram, whole, target, loadings, 0.0, np.bool_(False))
        advance(paths, whole, gram, whole, target, loadings, 0.0, penalties, mass[whole], count, fit, sizes)
        # As in glmnet, the path ends once shrinkage costs next to nothing: here, half of one row's squared error.
        enough = fit[-1] * (1 + 0.5 / mass[whole])
        while count > 1 and fit[count - 2] < enough:
            count -= 1
        for i in range(count):
            fit[i] /= (1 - sizes[i] / mass[whole]) ** 2
            if fit[i] < fit[horizon] * (1 - 4 / mass[whole]):
                horizon = i

    until = 0
    while until < count:
        started, until = until > 0, min(max(until, horizon) + _STRIDE, count)
        for j in range(whole):
            if 0 < mass[j] < mass[whole]:
                if not started:
                    begin(paths, j, gram, j, target, loadings, 0.0, np.bool_(False))
                advance(
                    paths, j, gram, j, target, loadings, 0.0, penalties, mass[whole] - mass[j], until, losses, sizes
                )
        if _turned_up(losses, until, 4 if scouted else 8, 2 / mass[whole] if scouted else 0.02):
            break
    for i in range(until, len(losses)):
        losses[i] = np.inf
    return losses


@kernel
def tune_net(gram: Gram, target: int, loadings: Floats, levels: Floats, ridges: Floats, mass: Floats) -> Floats:
    """As `tune_lasso`, where a ridge term falls too. That bends the path, so it is walked by warm-started descent."""
    whole, size = len(mass) - 1, len(loadings)
    coefs, correlation = np.zeros((whole, size)), np.zeros((whole, size))
    losses = np.full(len(levels), np.inf)
    for i in range(len(levels)):
        losses[i] = 0.0
        for j in range(whole):
            rest = mass[whole] - mass[j]
            if mass[j] > 0 and rest > 0:
                if i == 0:
                    correlate(gram, j, target, coefs[j], correlation[j])
                tolerance, sweeps = min(1e-3, 0.02 / np.sqrt(rest)), np.int64(100)
                level, ridge = rest * levels[i], rest * ridges[i]
                descend(gram, j, target, loadings, level, ridge, tolerance, sweeps, coefs[j], correlation[j])
                losses[i] += squared_error(gram, j, target, coefs[j])
        if _turned_up(losses, i + 1, 8, 0.02):
            break
    return losses


@kernel
def squared_error(gram: Gram, fold: int, target: int, coefs: Floats) -> float:
    """The sum of squared residuals in one inner fold, or in the last: all the training rows."""
    loss = gram.squares[fold, target]
    for a in range(len(coefs)):
        if coefs[a] != 0:
            products = gram.parts[fetch(gram, a), fold]
            fitted = 0.0
            for b in range(len(coefs)):
                fitted += products[b] * coefs[b]
            loss += coefs[a] * (fitted - 2 * products[target])
    return loss


@step
def _turned_up(losses: Floats, count: int, patience: int, rise: float) -> bool:
    best = 0
    for i in range(count):
        if losses[i] < losses[best]:
            best = i
    return count - best > patience and losses[count - 1] > losses[best] * (1 + rise)
