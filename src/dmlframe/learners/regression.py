"""One fold's penalised regression, linear or logistic. Every member of the lasso family is a use of it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from dmlframe.arrays import Codes, Floats
from dmlframe.batches import Batch
from dmlframe.kernels import lasso
from dmlframe.kernels.gram import Gram
from dmlframe.learners.linear_model import Solution, expit, index_of
from dmlframe.learners.task import Task
from dmlframe.moments import check_memory, measure

_NEWTON_STEPS = 60
_TUNING_STEPS = 4


@dataclass(frozen=True)
class Penalty:
    """λ·Σ (share·|loading·β| + (1 − share)/2·(loading·β)²), added to half the mean deviance."""

    value: float | None = 0.0  # None: choose by cross-validation
    share: float = 1.0
    count: int = 100
    unit: float = 1.0  # divides the squared term, so that a tuned mix does not depend on the target's units


UNPENALISED = Penalty()


class Regression:
    """The training rows of one fold. Arrays over columns leave out the constant and the targets."""

    def __init__(self, task: Task, fold: int, logistic: bool = False, inner: int = 1) -> None:
        self.task, self.fold, self.logistic = task, fold, logistic
        moments, first = task.moments(inner)
        self.width = moments.features
        self.gram = moments.gram(task.folds.training[fold])
        self.column = first + fold % task.target.count
        self.mass = self.gram.sums[:, 0].copy()
        self.most = min(self.width, task.rows) + 1  # active columns
        self.spread = self.gram.spread[1 : 1 + self.width]
        self.target_spread = float(self.gram.spread[self.column])

    @property
    def means(self) -> Floats:
        """Of the constant, the columns and the targets, less their centres."""
        return self.gram.sums[-1] / self.mass[-1]

    def standard_loadings(self) -> Floats:
        """Penalise each column as if it were standardised."""
        features = self.task.features
        return np.where(features.unpenalised, 0.0, self.spread) if features.always else self.spread

    def squared_error(self, solution: Solution) -> float:
        """The mean squared residual of a linear solution."""
        coefs = np.zeros(len(self.gram.spread))
        coefs[: 1 + self.width] = solution.coefs
        coefs[0] -= self.task.target.centre
        return max(lasso.squared_error(self.gram, len(self.mass) - 1, self.column, coefs), 0.0) / self.mass[-1]

    def refit(self, kept: np.ndarray) -> Solution:
        """No penalty, on the columns kept and those that always are."""
        return self.solve(np.where(kept | self.task.features.unpenalised, 0.0, np.inf), UNPENALISED)

    def solve(self, loadings: Floats, penalty: Penalty) -> Solution:
        if self.target_spread == np.inf:
            return self._constant()
        padded = self._padded(self.gram, loadings)
        grid = None if penalty.value is not None else self._grid(padded, penalty)
        value = self._tune(self.gram, self.column, padded, penalty, grid)
        coefs, converged = self._step(self.gram, self.column, padded, penalty, value)
        coefs[0] += self.task.target.centre
        return (
            self._newton(loadings, penalty, grid, Solution(coefs, converged, value))
            if self.logistic
            else Solution(coefs, converged, value)
        )

    def _constant(self) -> Solution:
        mean = self.task.target.centre + self.means[self.column]
        coefs = np.zeros(1 + self.width)
        coefs[0] = (30.0 if mean > 0.5 else -30.0) if self.logistic else mean
        return Solution(coefs)

    def _padded(self, gram: Gram, loadings: Floats) -> Floats:
        padded = np.full(len(gram.spread), np.inf)
        padded[0], padded[1 : 1 + self.width] = 0.0, loadings
        return padded

    def _grid(self, loadings: Floats, penalty: Penalty) -> Floats:
        top = lasso.entry_level(self.gram, self.column, loadings, self.most) / self.mass[-1]
        span = 1e-4 if self.mass[-1] > self.width else 1e-2
        if penalty.share < 0.1:  # ridge never reaches zero, so it starts far higher and must still end low
            top, span = top / max(penalty.share, 1e-3), span * max(penalty.share, 1e-3) * 10
        else:
            top /= penalty.share
        return top * _falling(span, penalty.count)

    def _tune(self, gram: Gram, column: int, loadings: Floats, penalty: Penalty, grid: Floats | None) -> float:
        if grid is None:
            assert penalty.value is not None
            return float(penalty.value)
        if grid[0] == 0:  # nothing to penalise
            return 1.0
        if penalty.share == 1:
            paths = 8.0 * len(self.mass) * self.most * (self.width + 2 * self.most)
            check_memory(paths, 4 * self.task.work.memory_limit, self.task.features.layout)
            losses = lasso.tune_lasso(gram, column, loadings, grid, self.mass, self.most)
        else:
            ridges = grid * (1 - penalty.share) / penalty.unit
            losses = lasso.tune_net(gram, column, loadings, grid * penalty.share, ridges, self.mass)
        least = losses.min()
        return float(grid[(losses <= least + 1e-10 * abs(least)).argmax()])

    def _step(self, gram: Gram, column: int, loadings: Floats, penalty: Penalty, value: float) -> tuple[Floats, bool]:
        level = self.mass[-1] * value
        ridge = level * (1 - penalty.share) / penalty.unit
        most = self.most if ridge == 0 else self.width + 1
        check_memory(8.0 * most * (self.width + 2 * most), self.task.work.memory_limit, self.task.features.layout)
        coefs, converged = lasso.solve(gram, column, loadings, level * penalty.share, ridge, most)
        return coefs[: 1 + self.width], converged

    def _newton(self, loadings: Floats, penalty: Penalty, grid: Floats | None, linear: Solution) -> Solution:
        """Logistic regression by Newton steps, each a weighted linear fit. The first is the linear fit itself.

        The penalty is tuned on the current step's problem, where each inner fit is one Newton step from the training
        fit. Once it has settled, steps go on to the exact optimum.
        """
        mean = self.task.target.centre + self.means[self.column]
        base = np.zeros(1 + self.width)
        base[0] = np.log(mean / (1 - mean))
        coefs = base + linear.coefs / (mean * (1 - mean))
        coefs[0] -= 1 / (1 - mean)
        base_loss = -(mean * np.log(mean) + (1 - mean) * np.log1p(-mean))
        value, tunings = linear.penalty, _TUNING_STEPS if grid is not None else 0
        sizes = np.where(np.isfinite(loadings), loadings, 0.0)
        spread = np.append(1.0, np.where(np.isfinite(self.spread), self.spread, 0.0))

        def cost(coefs: Floats) -> float:
            scaled = np.abs(coefs[1:]) * sizes
            return value * (penalty.share * scaled.sum() + (1 - penalty.share) / penalty.unit / 2 * scaled @ scaled)

        for _ in range(_NEWTON_STEPS):
            gram = self._linearised(coefs, len(self.mass) - 1 if tunings else 1)
            loss = gram.sums[-1, -1] / self.mass[-1]
            gain = base_loss + cost(base) - loss - cost(coefs)
            if gain < -1e-12:
                coefs = (coefs + base) / 2
                continue
            padded, before = self._padded(gram, loadings), value
            if tunings:
                value = self._tune(gram, 1 + self.width, padded, penalty, grid)
                tunings = 0 if 0.8 < value / before < 1.25 else tunings - 1
            base, base_loss = coefs, loss
            coefs, converged = self._step(gram, 1 + self.width, padded, penalty, value)
            if (np.abs(coefs - base) * spread).max() < 1e-5 or (gain < 1e-11 and value == before):
                return Solution(coefs, converged, value)
        return Solution(base, False, value)

    def _linearised(self, coefs: Floats, inner: int) -> Gram:
        """One pass. The targets are the working response, and a column whose weighted sum is the log loss."""
        task, fold = self.task, self.fold
        features, split = task.features, task.folds.split

        def rows(batch: Batch) -> tuple[Floats, Floats, Codes, Codes]:
            index, observed = index_of(features.layout, features.block(batch), coefs), task.target.values(batch, fold)
            probability = expit(index)
            curvature = np.maximum(probability * (1 - probability), 1e-10)
            miss = observed - probability
            targets = np.empty((2, batch.size))
            targets[0] = index + miss / curvature
            targets[1] = np.log1p(-np.abs(miss)) / -curvature
            weights = curvature * task.training_weights(batch, fold)
            return targets, weights, np.zeros(batch.size, np.int32), split.inner(batch, inner)

        work = task.work
        moments = measure(task.sample, features, (0.0, 0.0), rows, (1, inner), work.rows, work.memory_limit)
        return moments.gram(np.ones(1, bool))


@functools.cache
def _falling(span: float, count: int) -> Floats:
    return np.geomspace(1, span, count)
