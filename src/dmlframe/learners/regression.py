"""One fold's penalised regression, linear or logistic. Every member of the lasso family is a use of it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Codes, Floats
from dmlframe.core.batches import Batch
from dmlframe.core.moments import measure
from dmlframe.kernels.descent import descend
from dmlframe.kernels.gram import Gram
from dmlframe.learners.linear_model import Solution, expit, index_of
from dmlframe.learners.solver import UNPENALISED, Penalty, linear_fit
from dmlframe.learners.task import Task

_NEWTON_STEPS = 60
_UNPENALISED_STEPS = 12  # where an optimum exists, Newton's method is there by then
_TUNING_STEPS = 4
_SLIGHT_RIDGE = 1e-3  # as a prior, a standard deviation of about 30 on each standardised coefficient


class Regression:
    """The training rows of one fold. Arrays over columns leave out the constant and the targets."""

    def __init__(self, task: Task, fold: int, logistic: bool = False, inner: int = 1) -> None:
        self.task, self.fold, self.logistic = task, fold, logistic
        moments, first = task.moments(inner)
        self.width = moments.features
        self.gram = moments.gram(task.folds.training[fold])
        self.column = first + fold % task.target.count
        self.mass = self.gram.sums[:, 0].copy()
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
        work = np.zeros((3, len(self.gram.spread)))
        coefs = work[0]
        coefs[: 1 + self.width] = solution.coefs
        _, loss = descend(
            self.gram, len(self.mass) - 1, self.column, self.gram.spread, 0.0, 0.0, 0.0, 0, coefs, work[1:]
        )
        return max(loss, 0.0) / self.mass[-1]

    def refit(self, kept: np.ndarray) -> Solution:
        """No penalty, on the columns kept and those that always are.

        Where those separate a 0/1 target there is no optimum, and rounding would decide where the steps end. A very
        slight ridge then gives it one.
        """
        used = kept | self.task.features.unpenalised
        solution = self.solve(np.where(used, 0.0, np.inf), UNPENALISED)
        if solution.converged or not self.logistic:
            return solution
        return self.solve(np.where(used, self.spread, np.inf), Penalty(_SLIGHT_RIDGE / self.mass[-1], share=0.0))

    def solve(self, loadings: Floats, penalty: Penalty) -> Solution:
        if self.target_spread == np.inf:
            return self._constant()
        solution, top = linear_fit(self.task, self.mass, self.gram, self.column, loadings, penalty, 0.0)
        solution.coefs[0] += self.task.target.centre
        return self._newton(loadings, penalty, top, solution) if self.logistic else solution

    def _constant(self) -> Solution:
        mean = self.task.target.centre + self.means[self.column]
        coefs = np.zeros(1 + self.width)
        coefs[0] = (30.0 if mean > 0.5 else -30.0) if self.logistic else mean
        return Solution(coefs)

    def _newton(self, loadings: Floats, penalty: Penalty, top: float, linear: Solution) -> Solution:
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
        value, tunings = linear.penalty, _TUNING_STEPS if penalty.value is None else 0
        sizes = np.where(np.isfinite(loadings), loadings, 0.0)
        spread = np.append(1.0, np.where(np.isfinite(self.spread), self.spread, 0.0))

        def cost(coefs: Floats) -> float:
            scaled = np.abs(coefs[1:]) * sizes
            return value * (penalty.share * scaled.sum() + (1 - penalty.share) / penalty.unit / 2 * scaled @ scaled)

        for _ in range(_UNPENALISED_STEPS if penalty is UNPENALISED else _NEWTON_STEPS):
            gram = self._linearised(coefs, len(self.mass) - 1 if tunings else 1)
            loss = gram.sums[-1, 2 + self.width] / self.mass[-1]
            gain = base_loss + cost(base) - loss - cost(coefs)
            if gain < -1e-12:
                coefs = (coefs + base) / 2
                continue
            base, base_loss, before = coefs, loss, value
            asked = replace(penalty, value=None if tunings else value)
            coefs, converged, value = linear_fit(self.task, self.mass, gram, 1 + self.width, loadings, asked, top)[0]
            tunings = 0 if not tunings or 0.8 * before <= value <= 1.25 * before else tunings - 1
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
