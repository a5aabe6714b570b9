"""One cheap test of whether a lasso's held-out errors hold a step, a kink or a product, before any is fitted."""

from __future__ import annotations

import math
from enum import IntEnum

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.kernels.knots import HINGE_GAIN, STEP_GAIN, scan
from dmlframe.learners.adaptive import bases_of
from dmlframe.learners.dictionary import Products
from dmlframe.learners.rows import collect
from dmlframe.learners.stepwise import coarsely
from dmlframe.learners.task import Fitted

_VALUES = 3_000_000  # the most that are looked at
_IN_TRIPLES = 14  # up to so many columns, products of three are tested too
_KNOTS = 8  # the independent tests that a column's knots are worth
_MANY_WEAK = 4  # a z statistic for all the products together
_HARMLESS = 0.6  # a term with t² = c·√n that both targets share biases the estimate by c standard errors


class Bend(IntEnum):
    NONE = 0
    SLIGHT = 1  # at the edge of chance, or large enough to matter if it is real
    CLEAR = 2


def bend(fit: Fitted, most: int) -> Bend:
    """Judge the largest t statistic of any such term, on at most `most` rows."""
    task = fit.task
    rows, versions = collect(task, most)
    bases = bases_of(task, rows)
    first = np.arange(min(len(rows.weights), _VALUES // (len(bases.origin) + 1)))
    block, weights = rows.block.take(first), rows.weights[first]
    models = rows.fold_block[first] if task.folds.count > 1 else np.zeros(len(first), np.int32)
    predicted = fit.predict(block, models)
    errors = versions[models % len(versions), first] - predicted
    pull, typical = weights * errors, float(np.mean(errors**2))
    if typical <= 1e-18 * predicted.var():
        return Bend.NONE
    variances = weights**2 * (np.maximum(predicted * (1 - predicted), 1e-4) if task.target.binary else typical)
    # A curve of many columns at once shows in the prediction itself.
    columns = np.vstack([bases.values(block), (predicted - predicted.mean()) / (predicted.std() or 1.0)])
    bins, binned = coarsely(columns)
    found = scan(binned, bins.sizes, bins.centres, np.ones(len(first)), pull, variances, bins.sizes > 2, 3)
    products, excess = _products(columns[:-1], pull, variances)
    squares = [found[:, [STEP_GAIN, HINGE_GAIN]].ravel(), products]
    if len(bases.origin) <= _IN_TRIPLES and len(
        triples := Products.triples(np.arange(len(bases.origin)), bases.origin)
    ):
        squares.append(triples.strengths(columns, pull) ** 2)
    tests = _KNOTS * len(columns) + sum(map(len, squares[1:]))
    largest, chance = np.concatenate(squares).max(), 2 * math.log(tests) + 2
    if largest > chance + 5 or excess > _MANY_WEAK:
        return Bend.CLEAR
    return Bend.SLIGHT if largest > min(chance, _HARMLESS * math.sqrt(len(first))) else Bend.NONE


def _products(columns: Floats, pull: Floats, variances: Floats) -> tuple[Floats, float]:
    """The squared t statistic of each square and product of two, and a z statistic for their mean being above 1."""
    total, squares = variances.sum(), columns**2
    sums = (columns * (pull - variances * pull.sum() / total)) @ columns.T
    means = (columns * variances) @ columns.T
    norms = (squares * variances) @ squares.T - means**2 / total
    statistics = (sums**2 / (norms + 1e-9 * total))[np.triu_indices(len(columns))]
    # Correlated columns make correlated products, whose mean varies more.
    overlap = max(np.square(means).sum() / (np.square(means.diagonal()).sum() + 1e-300), 1.0)
    return statistics, float((statistics.mean() - 1) / (overlap * math.sqrt(2 / len(statistics))))
