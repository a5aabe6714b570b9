"""Coordinate descent on cross-products, for the same objective as `homotopy`."""

from __future__ import annotations

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.kernels.gram import COLLINEAR, Gram, fetch, foresee
from dmlframe.kernels.jit import kernel, step
from dmlframe.kernels.lanes import WIDTH, item, load, plus, store


@step
def sweep(
    gram: Gram,
    fold: int,
    target: int,
    loadings: Floats,
    level: float,
    ridge: float,
    tolerance: float,
    sweeps: int,
    coefs: Floats,
    pulls: Floats,
) -> tuple[bool, float]:
    """Move `coefs` until no optimality condition is off by `tolerance`, as a correlation with the target.

    It trains on the rows outside inner `fold`, or on all for the last fold. Returns whether it converged, and the sum
    of squared residuals in `fold`.
    """
    sums, squares, size, whole = gram.sums, gram.squares, len(loadings), len(gram.squares) - 1
    source, leave = gram.source, 1.0 * (fold < whole)
    mass, allowed = sums[whole, 0] - leave * sums[fold, 0], tolerance * tolerance * squares[whole, target]
    # `pulls`: each column times the residual, in all the training rows and in the fold. The intercept is implied.
    start = fetch(gram, target) * (whole + 1) * size
    for j in range(0, size, WIDTH):
        store(pulls, j, load(gram.parts, start + whole * size + j))
        store(pulls, size + j, load(gram.parts, start + fold * size + j))

    done, moved = 0, True
    while moved and done <= sweeps:
        moved = done == 0  # the first sweep only takes in the starting values
        for c in range(1, size):
            change = coefs[c]
            if done > 0:
                total = sums[whole, c] - leave * sums[fold, c]
                square = squares[whole, c] - leave * squares[fold, c] - total * total / mass
                if loadings[c] == np.inf or not square > COLLINEAR * squares[whole, c]:
                    continue
                pull = pulls[0, c] - leave * pulls[1, c] - total * (pulls[0, 0] - leave * pulls[1, 0]) / mass
                pull += square * coefs[c]
                curvature, bound = square + ridge * loadings[c] * loadings[c], level * loadings[c]
                change = (pull - min(max(pull, -bound), bound)) / curvature - coefs[c]
                if not change * change * curvature > allowed:
                    continue
                coefs[c] += change
                moved = True
            if change != 0 and len(source.starts):
                for at in range(source.starts[c], source.starts[c + 1]):
                    pulls[0, source.partners[at]] -= change * source.nonzero[whole, at]
                    pulls[1, source.partners[at]] -= change * source.nonzero[fold, at]
            elif change != 0:
                foresee(gram, c, pulls[0], loadings)
                start = fetch(gram, c) * (whole + 1) * size
                for j in range(0, size, WIDTH):
                    store(pulls, j, plus(load(pulls, j), -change, load(gram.parts, start + whole * size + j)))
                    part = load(gram.parts, start + fold * size + j)
                    store(pulls, size + j, plus(load(pulls, size + j), -change, part))
        done += 1

    coefs[0] = (pulls[0, 0] - leave * pulls[1, 0]) / mass
    loss = pulls[1, target] - coefs[0] * (2 * pulls[1, 0] - coefs[0] * sums[fold, 0])
    for c in range(1, size):
        loss -= coefs[c] * item(pulls, size + c)
    return not moved, loss


descend = kernel(sweep)


@kernel
def tune_mixed(gram: Gram, target: int, loadings: Floats, levels: Floats, ridges: Floats, mass: Floats) -> int:
    """The place of least loss over the inner folds, along penalties whose ridge term falls too.

    Such a path is curved, so it is walked by warm starts, until the loss has clearly turned up. Each start carries on
    the line through the last two solutions, which saves descent over half of its sweeps.
    """
    whole, size = len(mass) - 1, len(loadings)
    coefs, before, pulls = np.zeros((whole, size)), np.zeros((whole, size)), np.empty((2, size))
    best, least = 0, np.inf
    for i in range(len(levels)):
        loss, onward = 0.0, (levels[i] + ridges[i]) / (levels[i - 1] + ridges[i - 1]) if i > 1 else 0.0
        for j in range(whole):
            rest = mass[whole] - mass[j]
            if mass[j] > 0 and rest > 0:
                for c in range(size):
                    last, ahead = coefs[j, c], coefs[j, c] + onward * (coefs[j, c] - before[j, c])
                    before[j, c], coefs[j, c] = last, ahead if ahead * last > 0 else 0.0
                level, ridge, tolerance = rest * levels[i], rest * ridges[i], 0.003 / np.sqrt(rest)
                loss += sweep(gram, j, target, loadings, level, ridge, tolerance, 100, coefs[j], pulls)[1]
        if loss < least * (1 - 1e-11):
            best, least = i, loss
        if i - best > 8 and loss > 1.02 * least:
            break
    return best
