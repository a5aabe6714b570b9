"""One fold's penalised regression, linear or logistic. Every member of the lasso family is a use of it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from dmlframe.arrays import Codes, Floats, Ints, Mask
from dmlframe.batches import Batch
from dmlframe.kernels import lasso
from dmlframe.kernels.descent import descend, tune_mixed
from dmlframe.kernels.gram import Gram
from dmlframe.kernels.lanes import padded
from dmlframe.learners.linear_model import Solution, expit, index_of
from dmlframe.learners.task import Task
from dmlframe.moments import check_memory, measure
from dmlframe.sparse import least_squares

_NEWTON_STEPS = 60
_TUNING_STEPS = 4
_SAME_ROWS = np.empty((0, 0), bool)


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
        """No penalty, on the columns kept and those that always are."""
        return self.solve(np.where(kept | self.task.features.unpenalised, 0.0, np.inf), UNPENALISED)

    def solve(self, loadings: Floats, penalty: Penalty) -> Solution:
        if self.target_spread == np.inf:
            return self._constant()
        solution, top = self._step(self.gram, self.column, loadings, penalty, 0.0)
        solution.coefs[0] += self.task.target.centre
        return self._newton(loadings, penalty, top, solution) if self.logistic else solution

    def _constant(self) -> Solution:
        mean = self.task.target.centre + self.means[self.column]
        coefs = np.zeros(1 + self.width)
        coefs[0] = (30.0 if mean > 0.5 else -30.0) if self.logistic else mean
        return Solution(coefs)

    def _step(self, gram: Gram, column: int, chosen: Floats, penalty: Penalty, top: float) -> tuple[Solution, float]:
        """A linear fit, and the top of its grid of penalties; a `top` of 0 is found from the data."""
        loadings, share = _padded(chosen, len(gram.spread)), penalty.share

        sparse = len(gram.source.starts) > 0

        def solve(penalty: Penalty, top: float) -> tuple[Solution, float]:
            if sparse:
                return _descend(gram, column, loadings, penalty, self.mass[-1], self.width)
            return _solve(self.task, gram, _SAME_ROWS, np.array([column]), loadings, penalty, top, self.mass)[0]

        if penalty.value is None and (share < 1 or sparse):
            top = top or solve(Penalty(np.inf), 0.0)[1] / max(share, 1e-3)
            # Ridge never reaches zero, so it starts far higher, and must still end low.
            grid = top * _falling(_span(self.task) * min(10 * max(share, 1e-3), 1), penalty.count)
            best = tune_mixed(gram, column, loadings, grid * share, grid * (1 - share) / penalty.unit, self.mass)
            penalty = replace(penalty, value=float(grid[best]))
        solution, entry = solve(penalty, top)
        return solution, top or entry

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

        for _ in range(_NEWTON_STEPS):
            gram = self._linearised(coefs, len(self.mass) - 1 if tunings else 1)
            loss = gram.sums[-1, 2 + self.width] / self.mass[-1]
            gain = base_loss + cost(base) - loss - cost(coefs)
            if gain < -1e-12:
                coefs = (coefs + base) / 2
                continue
            base, base_loss, before = coefs, loss, value
            asked = replace(penalty, value=None if tunings else value)
            coefs, converged, value = self._step(gram, 1 + self.width, loadings, asked, top)[0]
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


def plain_lasso(task: Task, penalty: Penalty, inner: int) -> list[Solution]:
    """Every fold's linear lasso on standardised columns. A narrow one takes a single call."""
    moments, first = task.moments(inner)
    count, features = task.folds.count, task.features
    factors = _padded(
        1.0 - features.unpenalised if features.always else np.ones(moments.features), moments.source.squares.shape[2]
    )
    columns = first + np.arange(count) % task.target.count

    def solve(folds: slice) -> list[tuple[Solution, float]]:
        gram = moments.blank()
        return _solve(
            task, gram, task.folds.training[folds], columns[folds], factors, penalty, 0.0, np.empty(len(gram.sums))
        )

    parts = [slice(None)] if moments.features <= 32 else [slice(fold, fold + 1) for fold in range(count)]
    solutions = [solution for part in task.sample.each(solve, parts) for solution, _ in part]
    for solution in solutions:
        solution.coefs[0] += task.target.centre
    return solutions


def _solve(
    task: Task, gram: Gram, trainings: Mask, columns: Ints, factors: Floats, penalty: Penalty, top: float, mass: Floats
) -> list[tuple[Solution, float]]:
    """Each solution, and the penalty at which its first column enters."""
    layout, value, size = task.features.layout, penalty.value, len(factors)
    penalties, ridge = _falling(_span(task), penalty.count), 0.0
    if value is not None:
        penalties, top = np.array([float(value * penalty.share)]), 1.0
        ridge = mass[-1] * value * (1 - penalty.share) / penalty.unit if penalty.share < 1 else 0.0
    most = padded(1 + (layout.width if ridge else min(layout.width, task.rows)))
    # The paths of the inner folds seldom come near their full size, and memory that is not touched costs nothing.
    check_memory(
        8.0 * most * (size + 2 * most) * (len(mass) / 4 if value is None else 1), task.work.memory_limit, layout
    )
    out = np.zeros((len(columns), size + 3))
    lasso.solve(gram, trainings, columns, factors, penalties, top, ridge, mass, most, out)
    return [
        (Solution(row[: 1 + layout.width], bool(optimal), chosen if value is None else value), entry)
        for row, (chosen, entry, optimal) in zip(out, out[:, size:].tolist(), strict=True)
    ]


def _descend(
    gram: Gram, column: int, loadings: Floats, penalty: Penalty, mass: float, width: int
) -> tuple[Solution, float]:
    """As `_solve`, for many levels. A path's cost grows as their cube, and a sweep's only as their number."""
    assert penalty.value is not None
    source, whole, work = gram.source, len(gram.sums) - 1, np.zeros((3, len(loadings)))
    coefs, pulls, usable = work[0], work[1:], np.isfinite(loadings) & np.isfinite(gram.spread)
    free = np.append(0, np.flatnonzero(usable & ((loadings == 0) | (penalty.value == 0))))
    coefs[free] = least_squares(source.starts, source.partners, source.nonzero[whole], free, column)
    descend(gram, whole, column, loadings, 0.0, 0.0, 0.0, 0, coefs, pulls)
    priced = usable & (loadings > 0)
    entry = np.abs((pulls[0] - coefs[0] * gram.sums[whole])[priced] / loadings[priced]).max(initial=0) / mass
    converged = True
    if 0 < penalty.value < np.inf:
        level, ridge = mass * penalty.value * penalty.share, mass * penalty.value * (1 - penalty.share) / penalty.unit
        converged = descend(gram, whole, column, loadings, level, ridge, 1e-9, 5000, coefs, pulls)[0]
        # Nearly collinear columns can leave descent crawling along a ridge where predictions no longer change.
        converged = converged or descend(gram, whole, column, loadings, level, ridge, 1e-5, 1, coefs, pulls)[0]
    return Solution(coefs[: 1 + width], converged, penalty.value), float(entry)


def _padded(loadings: Floats, size: int) -> Floats:
    """With the constant unpenalised, and the targets left out."""
    out = np.zeros(size)
    out[1 : 1 + len(loadings)], out[1 + len(loadings) :] = loadings, np.inf
    return out


def _span(task: Task) -> float:
    """The last penalty over the first, as in glmnet."""
    return 1e-4 if 0.8 * task.rows > task.features.layout.width else 1e-2


@functools.cache
def _falling(span: float, count: int) -> Floats:
    return np.geomspace(1, span, count)
