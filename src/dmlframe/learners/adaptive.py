"""Adaptive splines: a member of the default learner that finds steps, kinks and products for itself."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.memory import hand_back
from dmlframe.learners.dictionary import Bases, bases_of
from dmlframe.learners.linear_model import expit
from dmlframe.learners.mixes import Mix, find_mixes, with_mixes
from dmlframe.learners.rows import Predictor, RowModel, Rows, fit_rows
from dmlframe.learners.stepwise import StepwiseSearch
from dmlframe.learners.task import ByValue, Task
from dmlframe.learners.terms import Surface, TermValues

_MOST_VARIABLES = 300  # variables
_USUAL_ROWS = 16_000  # in a search, or a twentieth of all the rows if that is more
_MOST_VALUES = 1_500_000  # in a search
_BYTES_PER_ROW = 8000  # for a row in a search: some copies of a hundred terms, and their factors
_PAST_COLUMNS, _PAST_FITTED = 0.25, 0.75  # how far a surface is followed past its training rows, as shares of a range
_GRAIN = 4  # steps in a standard deviation, to which a saved model's limits are rounded
MOST_DISCRETE_VALUES = 8  # a variable with more values than this is continuous


def has_few_variables(task: Task) -> bool:
    """Whether the variables are few enough to try every product of two."""
    return len(task.features.layout.sources) <= _MOST_VARIABLES


@dataclass(frozen=True, eq=False)
class Spline:
    """One fold's adaptive spline: a surface on the bases and their mixes, held within limits."""

    bases: Bases
    limits: Floats  # (2, columns, 1), past which a column counts as at its limit
    mixes: list[Mix]
    surface: Surface
    reach: tuple[float, float]  # of the surface
    logistic: bool

    def table(self, block: Block) -> TermValues:
        return TermValues(with_mixes(self.bases.values(block).clip(*self.limits), self.mixes))

    def __call__(self, block: Block) -> Floats:
        index = self.surface.values(self.table(block)).clip(*self.reach)
        return expit(index) if self.logistic else index


@dataclass(frozen=True)
class AdaptiveSplines(ByValue):
    """Products of lines, hinges and steps, chosen stepwise in each training set of a sample of `most` rows."""

    most: int

    def cross_fit(self, task: Task) -> RowModel:
        def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
            bases = bases_of(task, rows)
            if task.work.clustered and not rows.independent(target).all():
                # A cluster's equal rows, counted one by one, would let every term in.
                training = training[np.sort(np.unique(rows.clusters[training], return_index=True)[1])]
            affordable = max(task.work.memory_limit / (task.folds.count * _BYTES_PER_ROW), 500)
            wanted = min(max(_USUAL_ROWS, task.rows // 20), _MOST_VALUES / len(bases.origin))
            training = training[: int(min(wanted, affordable))]
            columns = bases.values(rows.block.take(training))
            spline = _fit(bases, columns, target[training], rows.weights[training], task.target.binary)
            hand_back(task.rows)
            if not task.may_be_saved:
                return spline
            # Exact limits would give away each column's lowest and highest value.
            low, high = spline.limits * _GRAIN
            return replace(spline, limits=np.array([np.floor(low + 1e-6), np.ceil(high - 1e-6)]) / _GRAIN)

        return fit_rows(replace(task, keep_models=True), train, self.most)


def _fit(bases: Bases, columns: Floats, target: Floats, weights: Floats, binary: bool) -> Spline:
    mean, spread = (0.0, 1.0) if binary else (target.mean(), target.std() or 1.0)
    target = (target - mean) / spread
    search = StepwiseSearch(columns, target, weights, binary)
    surface, cost = search.run(Surface(((),), np.zeros(1)))
    continuous = set(np.flatnonzero(search.bins.sizes[: len(bases.mean)] > MOST_DISCRETE_VALUES).tolist())
    del search
    mixes, start = find_mixes(surface, columns, bases.origin, continuous)
    if mixes:
        mixed, mixed_cost = StepwiseSearch(with_mixes(columns, mixes), target, weights, binary).run(start)
        surface, mixes = (mixed, mixes) if mixed_cost < cost - 1e-4 else (surface, [])
    coefs = spread * surface.coefs
    coefs[0] += mean
    surface = Surface(surface.terms, coefs)
    fitted = surface.values(TermValues(with_mixes(columns, mixes)))
    ends = np.array([columns.min(axis=1), columns.max(axis=1)])[:, :, None]
    margin = 0.0 if binary else _PAST_FITTED * np.ptp(fitted)
    limits, reach = ends + _PAST_COLUMNS * (ends - ends[::-1]), (fitted.min() - margin, fitted.max() + margin)
    return Spline(bases, limits, mixes, surface, reach, binary)
