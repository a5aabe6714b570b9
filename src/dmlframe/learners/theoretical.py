"""The square-root lasso and the Dantzig selector, whose penalties come from theory and need no tuning."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from dmlframe.core.errors import check_number
from dmlframe.core.moments import check_memory, totals
from dmlframe.learners.base import Learner
from dmlframe.learners.linear_model import LinearModel, Solution
from dmlframe.learners.regression import Regression
from dmlframe.learners.solver import Penalty
from dmlframe.learners.task import Task


@dataclass(eq=False)
class SqrtLasso(Learner):
    """Minimises √(RSS/n) + penalty·‖β‖₁ on standardised columns (Belloni, Chernozhukov and Wang 2011).

    Attributes:
        penalty: By default 1.1·Φ⁻¹(1 − 0.05/2p)/√n.
        post: Whether to refit without penalty on the columns kept.
    """

    name = "sqrt_lasso"
    linear = True
    selects = True

    penalty: float | None = None
    post: bool = False

    def check(self) -> None:
        check_number("penalty", self.penalty, 0, optional=True)

    def cross_fit(self, task: Task) -> LinearModel:
        def fit(fold: int) -> Solution:
            regression = Regression(task, fold)
            if regression.width == 0 or regression.target_spread == np.inf:
                return regression.refit(task.features.unpenalised)
            solution = self._solve(regression)
            return regression.refit(solution.coefs[1:] != 0) if self.post else solution

        task.moments()
        return LinearModel(task, task.each_fold(fit), logistic=False, selects=True)

    def _solve(self, regression: Regression) -> Solution:
        return _square_root(regression, self.penalty)


def _square_root(regression: Regression, penalty: float | None) -> Solution:
    """The solution is the lasso's at a penalty in proportion to its own residual's size: find that fixed point."""
    if penalty is None:
        penalty = -1.1 * NormalDist().inv_cdf(0.05 / (2 * regression.width)) / math.sqrt(regression.mass[-1])
    loadings, noise = regression.standard_loadings(), regression.target_spread
    for _ in range(500):
        solution = regression.solve(loadings, Penalty(penalty * noise))
        noise, before = math.sqrt(regression.squared_error(solution)), noise
        if before - noise < 1e-11 * regression.target_spread:
            return solution
    return solution._replace(converged=False)


@dataclass(eq=False)
class Dantzig(SqrtLasso):
    """Minimises ‖β‖₁ subject to |xⱼ'(y − Xβ)|/n ≤ penalty for each standardised column (Candès and Tao 2007).

    Attributes:
        penalty: By default σ·√(2·ln p/n), with σ from the square-root lasso.
        post: Whether to refit without penalty on the columns kept.
    """

    name = "dantzig"

    def _solve(self, regression: Regression) -> Solution:
        mass, features = regression.mass[-1], regression.task.features
        check_memory(8.0 * regression.width**2, regression.task.work.memory_limit, features.layout)
        penalty = self.penalty
        if penalty is None:
            noise = math.sqrt(regression.squared_error(_square_root(regression, None)))
            penalty = noise * math.sqrt(2 * math.log(max(regression.width, 2)) / mass)
        varying = np.flatnonzero(np.isfinite(regression.spread))
        columns = np.append(1 + varying, regression.column)
        means, spread = regression.means[columns], regression.gram.spread[columns]
        correlations = (totals(regression.gram, columns)[:, columns] / mass - np.outer(means, means)) / np.outer(
            spread, spread
        )
        penalised = ~features.unpenalised[varying]
        slopes, converged = _linear_program(
            correlations[:-1, :-1], correlations[-1, :-1], penalised, penalty / spread[-1]
        )
        coefs = np.zeros(1 + regression.width)
        coefs[1 + varying] = slopes * spread[-1] / spread[:-1]
        coefs[0] = regression.task.target.centre + means[-1] - coefs[1 + varying] @ means[:-1]
        return Solution(coefs, converged, penalty)


def _linear_program(
    gram: np.ndarray, target: np.ndarray, penalised: np.ndarray, bound: float
) -> tuple[np.ndarray, bool]:
    """Solve on a growing set of columns, until no other breaks its constraint or could lower the cost."""
    from scipy.optimize import linprog

    limits, slopes = bound * penalised, np.zeros(len(target))
    working = ~penalised
    excess = np.abs(target) - limits
    while True:
        worst = np.argsort(-np.where(working, -np.inf, excess), kind="stable")[:20]
        entering = worst[(excess[worst] > 1e-9) & ~working[worst]]
        working[entering] = True
        if not working.any():
            return slopes, True
        part, size = gram[np.ix_(working, working)], int(working.sum())
        sides = np.concatenate([limits[working] + target[working], limits[working] - target[working]])
        answer = linprog(
            np.tile(penalised[working], 2), np.block([[part, -part], [-part, part]]), sides, method="highs-ds"
        )
        if answer.x is None:
            return slopes, False
        slopes = np.zeros(len(target))
        slopes[working] = answer.x[:size] - answer.x[size:]
        duals = answer.ineqlin.marginals[:size] - answer.ineqlin.marginals[size:]
        excess = np.maximum(np.abs(target - gram @ slopes) - limits, np.abs(gram[:, working] @ duals) - 1)
        if not (excess[~working] > 1e-9).any():
            return slopes, True
