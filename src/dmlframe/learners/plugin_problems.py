"""The training sets that the plug-in lasso works on: one of any kind, or many small ones side by side."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.core.batches import Batch
from dmlframe.core.moments import totals
from dmlframe.core.pieces import pieces
from dmlframe.core.samples import Keyed
from dmlframe.kernels.gram import COLLINEAR
from dmlframe.kernels.lanes import padded
from dmlframe.kernels.products import add_by_cluster, cell_products, mirror, weighted_squares
from dmlframe.kernels.residuals import score_squares
from dmlframe.learners.linear_model import Solution, expit, index_of
from dmlframe.learners.regression import Regression
from dmlframe.learners.solver import Penalty, each_lasso

FEW_FOLDS = 20  # up to which an array with every row for every fold is small


class Residuals(NamedTuple):
    """What the penalty's loadings need to know of each problem's residuals."""

    rows: Ints
    spread: Floats  # of the residual
    scores: Floats  # for each column, the standard deviation of Σ weight · column · residual


class Problems(Protocol):
    """Each array's first axis is the problems, or those that `which` lists. A problem remembers its last fit."""

    free: Mask  # the columns without a penalty, which are the same for all
    mass: Floats
    spread: Floats  # of each column
    target_spread: Floats

    def covariances(self) -> Floats:
        """Of each column with the target."""

    def solve(self, which: Ints, loadings: Floats, levels: Floats) -> Mask:
        """Fit a lasso, and return the columns that it keeps."""

    def refit(self, which: Ints, kept: Mask) -> None: ...

    def noise(self, which: Ints) -> Residuals: ...


class OneProblem:
    """One fold, with whatever it has: categories, clusters, a logistic link, or rows that only pass by."""

    solution: Solution

    def __init__(self, regression: Regression) -> None:
        self.regression, self.free, self.mass = regression, regression.task.features.unpenalised, regression.mass[-1:]
        self.spread, self.target_spread = regression.spread[None], np.array([regression.target_spread])

    def covariances(self) -> Floats:
        own = self.regression
        products = totals(own.gram, np.array([own.column])) / self.mass
        return (products - own.means * own.means[own.column])[:, 1 : 1 + own.width]

    def solve(self, which: Ints, loadings: Floats, levels: Floats) -> Mask:
        self.solution = self.regression.solve(loadings[0], Penalty(float(levels[0])))
        return self.solution.coefs[None, 1:] != 0

    def refit(self, which: Ints, kept: Mask) -> None:
        self.solution = self.regression.refit(kept[0])

    def noise(self, which: Ints) -> Residuals:
        return Residuals(*(np.array([each]) for each in _noise(self.regression, self.solution)))


class SmallProblems:
    """Linear fits on numbers in memory, where a step for all the problems costs little more than a step for one.

    `values` is (the columns and then the target, targets, rows), roughly centred. `weights` and `block` are (targets,
    rows), and `training` gives each fold's blocks. A problem is one fold of one target.
    """

    def __init__(self, values: Floats, weights: Floats, block: Codes, training: Mask, free: Mask) -> None:
        self.values, self.free, (folds, blocks) = values, free, training.shape
        self.weights = np.ascontiguousarray(weights[:, None] * training.take(block, axis=1).swapaxes(0, 1))
        used, count, flat = 1 + len(values), len(weights) * folds, values.reshape(len(values), -1)
        cells = np.zeros((len(weights) * blocks, size := padded(used), size))
        cell = (block + blocks * np.arange(len(block), dtype=np.int32)[:, None]).ravel()
        no_levels = np.empty((0, len(cell)), np.int32), np.empty(0, np.int64)
        cell_products(flat[:-1], *no_levels, flat[-1:], np.arange(used), np.zeros(used), weights.ravel(), cell, cells)
        mirror(cells)
        self.cells = (training.astype(float) @ cells.reshape(len(weights), blocks, -1)).reshape(count, size, size)
        self.products = self.cells[:, :used, :used]
        self.mass, self.rows = self.products[:, 0, 0], np.count_nonzero(self.weights, axis=2).ravel()
        self.means, squares = (
            each / self.mass[:, None] for each in (self.products[:, 0], self.products.diagonal(0, 1, 2))
        )
        variances = squares - self.means**2
        spread = np.sqrt(np.where(variances > COLLINEAR * squares, variances, np.inf))
        self.spread, self.target_spread = spread[:, 1:-1], spread[:, -1]
        self.coefs, self.converged, self.penalties = np.zeros((count, used - 1)), np.ones(count, bool), np.zeros(count)

    def covariances(self) -> Floats:
        return (self.products[:, -1] / self.mass[:, None] - self.means * self.means[:, -1:])[:, 1:-1]

    def solve(self, which: Ints, loadings: Floats, levels: Floats) -> Mask:
        varies = np.isfinite(spread := self.spread[which])
        factors = np.divide(loadings * levels[:, None], spread, out=np.full(spread.shape, np.inf), where=varies)
        self.coefs[which], self.converged[which] = each_lasso(self.cells, which, factors, 1.0)
        self.penalties[which] = levels
        return self.coefs[which, 1:] != 0

    def refit(self, which: Ints, kept: Mask) -> None:
        self.coefs[which], self.converged[which] = each_lasso(
            self.cells, which, np.where(kept | self.free, 0, np.inf), 0.0
        )
        self.penalties[which] = 0

    def noise(self, which: Ints) -> Residuals:
        out = np.empty((len(which), len(self.values)))
        score_squares(self.values, self.weights, which, self.coefs, self.means, np.empty(self.values.shape[2]), out)
        return Residuals(self.rows[which], np.sqrt(out[:, 0] / self.mass[which]), np.sqrt(out[:, 1:]))


def _noise(regression: Regression, solution: Solution) -> tuple[int, float, Floats]:
    """The fields of `Residuals` for one fold, from one pass over its training rows."""
    task, fold, logistic, coefs = regression.task, regression.fold, regression.logistic, solution.coefs
    features, layout, clustered = task.features, task.features.layout, task.work.clustered
    means = regression.means[: 1 + layout.width].copy()
    means[0] = 0
    means[1 : 1 + len(layout.centre)] += layout.centre

    def summarise(batch: Batch) -> tuple[int, float, Any]:
        block, weights = features.block(batch), task.training_weights(batch, fold)
        observed, squares = task.target.values(batch, fold), 0.0
        ids, place = batch.cluster_places(0) if clustered else (batch.ids[:0], np.empty(0, np.int64))
        by_cluster, by_row, pulls = np.zeros((len(ids), 1 + len(layout.names))), np.zeros(len(means)), []
        for span, piece in pieces(block):
            index = index_of(layout, piece, coefs)
            residual = observed[span] - (expit(index) if logistic else index)
            pull = weights[span] * residual
            squares += float(pull @ residual)
            if clustered:
                add_by_cluster(piece.numbers, means, pull, place[span], by_cluster)
                pulls += [pull] if layout.levels else []
            else:
                by_row += weighted_squares(piece.numbers, piece.codes, layout.first, means, pull * pull)
        if not clustered:
            return int(np.count_nonzero(weights)), squares, by_row[1:]
        categories = zip(block.codes, layout.first, strict=True)
        levels = (_by_cluster_and_column(batch, codes + first, np.concatenate(pulls)) for codes, first in categories)
        return int(np.count_nonzero(weights)), squares, (Keyed(ids, by_cluster.T), *levels)

    rows, squares, scores = task.sample.reduce(summarise)
    variances = _cluster_variances(means, *scores) if clustered else scores
    return rows, math.sqrt(squares / regression.mass[-1]), np.sqrt(variances)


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
