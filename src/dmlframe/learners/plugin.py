"""The lasso with the data-driven penalty of Belloni, Chernozhukov and Hansen."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.batches import Batch
from dmlframe.core.errors import check_number
from dmlframe.core.moments import totals
from dmlframe.core.samples import Keyed
from dmlframe.kernels.products import weighted_squares
from dmlframe.learners.base import Learner
from dmlframe.learners.linear_model import LinearModel, Solution, expit, index_of
from dmlframe.learners.regression import Regression
from dmlframe.learners.solver import Penalty
from dmlframe.learners.task import Task

_ROUNDS = 15


class _Noise(NamedTuple):
    rows: int
    spread: float  # of the residual
    scores: Floats  # for each column, the standard deviation of Σ weight · column · residual


@dataclass(eq=False)
class PluginLasso(Learner):
    """Minimises RSS + λ·Σ ψⱼ|βⱼ|, with λ = 2c·√n·Φ⁻¹(1 − γ/2p) and loadings ψⱼ = √mean(xⱼ²e²), as R's `hdm::rlasso`.

    Attributes:
        c: The slack over the noise level.
        gamma: The chance of keeping a column that does not matter. By default 0.1/ln n.
        post: Whether to refit without penalty on the columns kept.
        homoskedastic: Whether the loadings take the noise to be the same in every row.
        logistic: Whether a 0/1 target gets a logistic fit, with half the deviance for RSS/2.
    """

    name = "plugin_lasso"
    linear = True
    selects = True

    c: float = 1.1
    gamma: float | None = None
    post: bool = True
    homoskedastic: bool = False
    logistic: bool = False

    def check(self) -> None:
        check_number("c", self.c, 1e-6)
        check_number("gamma", self.gamma, 1e-12, 0.999, optional=True)

    def cross_fit(self, task: Task) -> LinearModel:
        logistic = self.logistic and task.target.binary
        task.moments()
        return LinearModel(
            task, task.each_fold(lambda fold: self._fit(Regression(task, fold, logistic))), logistic, True
        )

    def _fit(self, regression: Regression) -> Solution:
        free = regression.task.features.unpenalised
        candidates = regression.width - int(free.sum())
        if candidates == 0 or regression.target_spread == np.inf:
            return regression.refit(free)
        kept = _most_correlated(regression, 5)
        noise, spread = _noise(regression, regression.refit(kept)), regression.target_spread
        gamma = self.gamma or 0.1 / math.log(max(noise.rows, 2))
        level = -self.c * NormalDist().inv_cdf(gamma / (2 * candidates)) / regression.mass[-1]
        for round_ in range(_ROUNDS):
            scores = noise.scores
            if self.homoskedastic:
                scores = noise.spread * regression.spread * regression.mass[-1] / math.sqrt(noise.rows)
            # A perfect fit leaves no noise; the floor keeps rounding error from being selected.
            floor = 1e-9 * regression.target_spread * regression.spread * regression.mass[-1]
            loadings = np.where(free, 0.0, np.maximum(scores, floor))
            solution = regression.solve(loadings, Penalty(level / 2 if round_ == 0 and self.post else level))
            before, kept = kept, solution.coefs[1:] != 0
            if self.post:
                solution = regression.refit(kept)
            if not kept.any() or (round_ and self.post and (kept == before).all()):
                break
            noise = _noise(regression, solution)
            if abs(noise.spread - spread) < 1e-5 * regression.target_spread:
                break
            spread = noise.spread
        return solution


def _most_correlated(regression: Regression, count: int) -> Mask:
    means, columns = regression.means, slice(1, 1 + regression.width)
    products = totals(regression.gram, np.array([regression.column]))[0] / regression.mass[-1]
    strength = np.abs(products - means * means[regression.column])[columns] / regression.spread
    chosen = np.zeros(regression.width, bool)
    chosen[np.argsort(-(strength / regression.target_spread).round(10), kind="stable")[:count]] = True
    return chosen


def _noise(regression: Regression, solution: Solution) -> _Noise:
    """One pass over the training rows."""
    task, fold, logistic, coefs = regression.task, regression.fold, regression.logistic, solution.coefs
    features, layout, clustered = task.features, task.features.layout, task.work.clustered
    means = regression.means[: 1 + layout.width].copy()
    means[0] = 0
    means[1 : 1 + len(layout.centre)] += layout.centre
    count = len(layout.names)

    def summarise(batch: Batch) -> tuple[int, float, Any]:
        block, weights = features.block(batch), task.training_weights(batch, fold)
        index = index_of(layout, block, coefs)
        residual = task.target.values(batch, fold) - (expit(index) if logistic else index)
        pull = weights * residual
        scores: Any
        if clustered:
            numbers = batch.by_cluster(
                0, np.concatenate([pull[None], (block.numbers - means[1 : 1 + count, None]) * pull])
            )
            scores = (
                numbers,
                *(
                    _by_cluster_and_column(batch, codes + first, pull)
                    for codes, first in zip(block.codes, layout.first, strict=True)
                ),
            )
        else:
            scores = weighted_squares(block.numbers, block.codes, layout.first, means, pull * pull)[1:]
        return int(np.count_nonzero(weights)), float(pull @ residual), scores

    rows, squares, scores = task.sample.reduce(summarise)
    variances = _cluster_variances(means, *scores) if clustered else scores
    return _Noise(rows, math.sqrt(squares / regression.mass[-1]), np.sqrt(variances))


def _by_cluster_and_column(batch: Batch, columns: Ints, pull: Floats) -> Keyed:
    """For each level that a cluster has: the sum, and a count and total from which to tell the level's column."""
    ids, place = np.unique(batch.clusters[0] + columns.astype(np.uint64), return_inverse=True)
    return Keyed.of(ids, place, np.array([pull, np.ones(batch.size), columns]))


def _cluster_variances(means: Floats, numbers: Keyed, *categories: Keyed) -> Floats:
    """Σ over clusters of (Σ centred column · pull)². Indicators are centred by expanding the square."""
    pulls, count = numbers.sums[0], len(numbers.sums)
    variances = means**2 * (pulls @ pulls)
    variances[:count] = np.einsum("jg,jg->j", numbers.sums, numbers.sums)
    for keyed in categories:
        own, columns = keyed.sums[0], np.rint(keyed.sums[2] / keyed.sums[1]).astype(np.int64)
        whole = pulls[numbers.ids.searchsorted(keyed.ids - columns.astype(np.uint64))]
        variances += np.bincount(columns, own * (own - 2 * means[columns] * whole), len(means))
    return variances[1:].clip(0)
