"""Adaptive splines: a member of the default learner that finds steps, kinks and products for itself."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.learners.dictionary import Bases
from dmlframe.learners.linear_model import expit
from dmlframe.learners.mixes import Mix, find_mixes, with_mixes
from dmlframe.learners.rows import Predictor, RowModel, Rows, fit_rows
from dmlframe.learners.stepwise import Search
from dmlframe.learners.task import ByValue, Task
from dmlframe.learners.terms import Surface, Table

_WIDEST = 300  # variables
_ROWS, _VALUES = 16_000, 1_500_000  # a search takes so many rows, or a twentieth of all, within so many values
_BYTES = 8000  # for a row in a search: some copies of a hundred terms, and their factors
_PAST_COLUMNS, _PAST_FITTED = 0.25, 0.75  # how far a surface is followed past its training rows, as shares of a range
_GRAIN = 4  # steps in a standard deviation, to which a saved model's limits are rounded
FINE = 8  # a variable with more values than this is continuous


def takes(task: Task) -> bool:
    """Whether the variables are few enough to try every product of two."""
    return len(task.features.layout.sources) <= _WIDEST


def bases_of(task: Task, rows: Rows) -> Bases:
    return task.work.once(("bases", rows), lambda: Bases.of(rows.block, task.features.layout))


@dataclass(frozen=True, eq=False)
class Spline:
    """One fold's model."""

    bases: Bases
    limits: Floats  # (2, columns, 1), past which a column counts as at its limit
    mixes: list[Mix]
    surface: Surface
    reach: tuple[float, float]  # of the surface
    logistic: bool

    def table(self, block: Block) -> Table:
        return Table(with_mixes(self.bases.values(block).clip(*self.limits), self.mixes))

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
            room = min(_VALUES / len(bases.origin), max(task.work.memory_limit / (task.folds.count * _BYTES), 500))
            training = training[: int(min(max(_ROWS, task.rows // 20), room))]
            columns = bases.values(rows.block.take(training))
            spline = _fit(bases, columns, target[training], rows.weights[training], task.target.binary)
            if not task.may_be_saved:
                return spline
            # Exact limits would give away each column's lowest and highest value.
            low, high = spline.limits * _GRAIN
            return replace(spline, limits=np.array([np.floor(low + 1e-6), np.ceil(high - 1e-6)]) / _GRAIN)

        return fit_rows(replace(task, keep_models=True), train, self.most)


def _fit(bases: Bases, columns: Floats, target: Floats, weights: Floats, binary: bool) -> Spline:
    mean, spread = (0.0, 1.0) if binary else (target.mean(), target.std() or 1.0)
    target = (target - mean) / spread
    search = Search(columns, target, weights, binary)
    surface, cost = search.run(Surface(((),), np.zeros(1)))
    fine = set(np.flatnonzero(search.bins.sizes[: len(bases.mean)] > FINE).tolist())
    del search
    mixes, start = find_mixes(surface, columns, bases.origin, fine)
    if mixes:
        mixed, mixed_cost = Search(with_mixes(columns, mixes), target, weights, binary).run(start)
        surface, mixes = (mixed, mixes) if mixed_cost < cost - 1e-4 else (surface, [])
    coefs = spread * surface.coefs
    coefs[0] += mean
    surface = Surface(surface.terms, coefs)
    fitted = surface.values(Table(with_mixes(columns, mixes)))
    ends = np.array([columns.min(axis=1), columns.max(axis=1)])[:, :, None]
    margin = 0.0 if binary else _PAST_FITTED * np.ptp(fitted)
    limits, reach = ends + _PAST_COLUMNS * (ends - ends[::-1]), (fitted.min() - margin, fitted.max() + margin)
    return Spline(bases, limits, mixes, surface, reach, binary)
