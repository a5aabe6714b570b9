"""A cheap test for nonlinearity: whether a fit's held-out errors hold a step, a kink or a product of controls."""

from __future__ import annotations

import functools
import math
from enum import IntEnum

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.kernels.knots import HINGE_GAIN, STEP_GAIN, scan
from dmlframe.learners.binning import coarse_bins
from dmlframe.learners.chunks import cached_spans, weighted_products
from dmlframe.learners.dictionary import Products, bases_of
from dmlframe.learners.rows import collect
from dmlframe.learners.task import Fitted

_MOST_VALUES, _WORTH_HOLDING = 3_000_000, 500_000  # the most that are looked at, and that are kept for the next target
_IN_TRIPLES = 14  # up to so many columns, products of three are tested too
_TESTS_PER_COLUMN = 8  # the independent tests that a column's knots are worth
_JOINT_Z = 4  # a z statistic for all the products together
_HARMLESS = 0.6  # a term with t² = c·√n that both targets share biases the estimate by c standard errors


class Nonlinearity(IntEnum):
    NONE = 0
    SLIGHT = 1  # at the edge of chance, or large enough to matter if it is real
    CLEAR = 2


def nonlinearity_left(fit: Fitted, most: int) -> Nonlinearity:
    """What the fit leaves, judged by the largest t statistic of any such term on at most `most` rows."""
    task = fit.task
    rows, versions = collect(task, most)
    bases = bases_of(task, rows)
    first = np.arange(min(len(rows.weights), _MOST_VALUES // (len(bases.origin) + 1)))
    block = rows.block.take(first)
    models, observed = rows.held_out(task, versions)

    def make() -> Candidates:
        return Candidates(bases.values(block), bases.origin, rows.weights[first])

    candidates = task.work.once(("bends", rows), make) if len(first) * len(bases.origin) <= _WORTH_HOLDING else make()
    return candidates.bend(observed[first], fit.predict(block, models[first]), task.target.binary)


class Candidates:
    """The terms that are tested on some rows. What depends on no target is worked out once."""

    def __init__(self, columns: Floats, origin: Ints, weights: Floats) -> None:
        self.columns, self.weights, self.binned = columns, weights, coarse_bins(columns)
        self.triples = _triples(tuple(origin.tolist()) if len(origin) <= _IN_TRIPLES else ())
        self.unit_norms: tuple[Floats, float] | None = None  # `_norms`, where every row has a variance of 1

    def bend(self, observed: Floats, predicted: Floats, binary: bool = False) -> Nonlinearity:
        """How clearly any of the terms predicts the errors."""
        errors, columns, spread = observed - predicted, self.columns, float(predicted.std())
        pull = self.weights * errors
        # Weighted, since the R-learner's rows of next to no weight have huge errors, which would hide any curve.
        typical = float(pull @ pull) / float(self.weights @ self.weights)
        if typical <= 1e-18 * spread**2:
            return Nonlinearity.NONE
        if binary:
            variances = self.weights**2 * np.maximum(predicted * (1 - predicted), 1e-4)
            norms, overlap = _norms(columns, variances)
        else:
            self.unit_norms = self.unit_norms or _norms(columns, self.weights**2)
            variances, norms, overlap = self.weights**2 * typical, self.unit_norms[0] * typical, self.unit_norms[1]
        sums = weighted_products(columns, pull - variances * (pull.sum() / variances.sum()))
        products = (sums**2 / norms)[_upper(len(columns))]
        excess = (products.mean() - 1) / (overlap * math.sqrt(2 / len(products)))
        squares = [products, self.triples.strengths(columns, pull) ** 2] if len(self.triples) else [products]
        tests = _TESTS_PER_COLUMN * (len(columns) + 1) + sum(map(len, squares))
        # A curve of many columns at once shows in the prediction itself.
        for bins, binned in (self.binned, coarse_bins((predicted - predicted.mean())[None] / (spread or 1.0))):
            found = scan(binned, bins.sizes, bins.centres, np.ones(len(pull)), pull, variances, bins.sizes > 2, 3)
            squares.append(found[:, STEP_GAIN : HINGE_GAIN + 1].ravel())
        largest, chance = np.concatenate(squares).max(), 2 * math.log(tests) + 2
        if largest > chance + 5 or excess > _JOINT_Z:
            return Nonlinearity.CLEAR
        return Nonlinearity.SLIGHT if largest > min(chance, _HARMLESS * math.sqrt(len(pull))) else Nonlinearity.NONE


def _norms(columns: Floats, variances: Floats) -> tuple[Floats, float]:
    """The variance of each square's and product's sum, and how much more their mean varies for being correlated."""
    total, means = variances.sum(), weighted_products(columns, variances)
    overlap = max(np.square(means).sum() / (np.square(means.diagonal()).sum() + 1e-300), 1.0)
    fourths = sum(weighted_products(columns[:, rows] ** 2, variances[rows]) for rows in cached_spans(columns))
    return fourths - means**2 / total + 1e-9 * total, float(overlap)


@functools.lru_cache(maxsize=64)
def _triples(origin: tuple[int, ...]) -> Products:
    return Products.triples(np.arange(len(origin)), np.array(origin, np.int64))


@functools.lru_cache(maxsize=8)
def _upper(count: int) -> Mask:
    return np.triu(np.ones((count, count), bool))
