"""Coordinate descent on cross-products, for the same objective as `homotopy`."""

from __future__ import annotations

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.kernels.gram import COLLINEAR, Gram, fetch
from dmlframe.kernels.jit import step


@step
def correlate(gram: Gram, fold: int, target: int, coefs: Floats, out: Floats) -> None:
    """Each centred column times the residual, over the training rows outside inner `fold`."""
    for c in range(len(out)):
        out[c] = 0.0
    _add_column(gram, fold, target, 1.0, out)
    for c in range(1, len(out)):
        if coefs[c] != 0:
            _add_column(gram, fold, c, -coefs[c], out)


@step
def descend(
    gram: Gram,
    fold: int,
    target: int,
    loadings: Floats,
    level: float,
    ridge: float,
    tolerance: float,
    sweeps: int,
    coefs: Floats,
    correlation: Floats,
) -> bool:
    """Move `coefs` until no optimality condition is off by `tolerance`, as a correlation with the target."""
    whole = len(gram.squares) - 1
    leave = 1.0 if fold < whole else 0.0
    mass = gram.sums[whole, 0] - leave * gram.sums[fold, 0]
    allowed = tolerance**2 * gram.squares[whole, target]
    moved = True
    while moved and sweeps > 0:
        moved, sweeps = False, sweeps - 1
        for c in range(1, len(coefs)):
            total = gram.sums[whole, c] - leave * gram.sums[fold, c]
            square = gram.squares[whole, c] - leave * gram.squares[fold, c] - total * total / mass
            if loadings[c] == np.inf or not square > COLLINEAR * gram.squares[whole, c]:
                continue
            pull = correlation[c] + square * coefs[c]
            curvature = square + ridge * loadings[c] ** 2
            change = np.sign(pull) * max(abs(pull) - level * loadings[c], 0.0) / curvature - coefs[c]
            if change * change * curvature > allowed:
                coefs[c] += change
                _add_column(gram, fold, c, -change, correlation)
                moved = True
    intercept = gram.sums[whole, target] - leave * gram.sums[fold, target]
    for c in range(1, len(coefs)):
        intercept -= coefs[c] * (gram.sums[whole, c] - leave * gram.sums[fold, c])
    coefs[0] = intercept / mass
    return not moved


@step
def _add_column(gram: Gram, fold: int, column: int, scale: float, out: Floats) -> None:
    whole = len(gram.squares) - 1
    leave = 1.0 if fold < whole else 0.0
    products = gram.parts[fetch(gram, column)]
    everything, part, sums, part_sums = products[whole], products[fold], gram.sums[whole], gram.sums[fold]
    mean = (everything[0] - leave * part[0]) / (sums[0] - leave * part_sums[0])
    for c in range(len(out)):
        out[c] += scale * (everything[c] - mean * sums[c] - leave * (part[c] - mean * part_sums[c]))
