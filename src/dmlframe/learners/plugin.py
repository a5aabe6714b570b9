"""The lasso with the data-driven penalty of Belloni, Chernozhukov and Hansen."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.errors import check_number
from dmlframe.learners.base import Learner
from dmlframe.learners.linear_model import LinearModel, Solution
from dmlframe.learners.plugin_problems import FEW_FOLDS, OneProblem, Problems, SmallProblems
from dmlframe.learners.regression import Regression
from dmlframe.learners.task import Task

_ROUNDS, _FIRST_COLUMNS = 15, 5
_FEW_PRODUCTS, _NARROW = 5e6, 64  # up to which summing them anew costs less than calls for each fold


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
        if not logistic and (solutions := self._all_folds_at_once(task)):
            return LinearModel(task, solutions, False, True)

        def one(fold: int) -> Solution:
            self.settle(problem := OneProblem(Regression(task, fold, logistic)))
            return problem.solution

        task.moments()
        return LinearModel(task, task.each_fold(one), logistic, True)

    def _all_folds_at_once(self, task: Task) -> list[Solution]:
        """Every fold's solution in one go, for a few rows of numbers without clusters. Otherwise an empty list."""
        layout, batches = task.features.layout, task.sample.resident or ()
        small = task.work.rows * (layout.width + 10) ** 2 <= _FEW_PRODUCTS and task.folds.split.blocks <= FEW_FOLDS
        small = small and layout.width <= _NARROW
        if not small or len(batches) != 1 or layout.levels or task.work.clustered or task.target.count > 1:
            return []
        (batch,), centre = batches, task.target.centre
        numbers = task.features.block(batch).numbers - layout.centre[:, None]
        values = np.ascontiguousarray(np.vstack([numbers, task.target.values(batch) - centre])[:, None])
        weights, block = task.weights(batch)[None], task.folds.split.block(batch)[None]
        self.settle(problems := SmallProblems(values, weights, block, task.folds.training, task.features.unpenalised))
        problems.coefs[:, 0] += centre
        return list(map(Solution, problems.coefs, problems.converged.tolist(), problems.penalties.tolist()))

    def settle(self, problems: Problems) -> None:
        """Fit each problem, and again with the loadings from its last fit's residual, until they no longer move."""
        free, mass, target_spread = problems.free, problems.mass, problems.target_spread
        candidates = len(free) - int(free.sum())
        varies = np.isfinite(target_spread) & (candidates > 0)
        kept = _most_correlated(problems.covariances() / problems.spread / target_spread[:, None]) & varies[:, None]
        problems.refit(np.arange(len(mass)), kept)
        if not len(which := np.flatnonzero(varies)):
            return
        noise, spread, levels = problems.noise(which), target_spread.copy(), np.zeros(len(mass))
        gammas = [self.gamma or 0.1 / math.log(max(rows, 2)) for rows in noise.rows.tolist()]
        levels[which] = [-self.c * NormalDist().inv_cdf(gamma / (2 * candidates)) for gamma in gammas] / mass[which]
        sizes, scores = problems.spread * mass[:, None], noise.scores
        # A perfect fit leaves no noise; the floor keeps rounding error from being selected.
        floor, moved = 1e-9 * target_spread[:, None] * sizes, np.ones(len(which), bool)
        for round_ in range(_ROUNDS):
            if self.homoskedastic:
                scores = sizes[which] * (noise.spread / np.sqrt(noise.rows))[moved, None]
            loadings = np.where(free, 0.0, np.maximum(scores, floor[which]))
            found = problems.solve(which, loadings, levels[which] / (2 if round_ == 0 and self.post else 1))
            moved = np.count_nonzero(found, axis=1) > 0
            if self.post:
                problems.refit(which, found)
                moved &= (found != kept[which]).any(axis=1) | (round_ == 0)
            kept[which] = found
            if not len(which := which[moved]):
                break
            noise = problems.noise(which)
            moved = np.abs(noise.spread - spread[which]) >= 1e-5 * target_spread[which]
            spread[which], scores = noise.spread, noise.scores[moved]
            if not len(which := which[moved]):
                break


def _most_correlated(correlations: Floats) -> Mask:
    order = np.argsort(-np.abs(correlations).round(10), axis=1, kind="stable")
    return order.argsort(axis=1) < _FIRST_COLUMNS
