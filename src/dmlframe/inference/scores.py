"""A linear score, Σ weight · instruments · (outcome − θ'regressors) = 0, and its solution."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds
from dmlframe.core.samples import Sample
from dmlframe.core.summing import TOGETHER, Summing
from dmlframe.inference.sandwich import Influence, Sandwich


class Terms(NamedTuple):
    outcome: Floats  # (rows,)
    regressors: Floats  # (coefficients, rows)
    instruments: Floats  # (coefficients, rows)


class Noise(NamedTuple):
    """The part of a score that is the outcome's own noise: representer · residual."""

    representer: Floats  # (coefficients, rows)
    residual: Floats  # (rows,)


class Partialled(NamedTuple):
    """What was fitted to these same rows by least squares, and so is fitted again to each draw of a bootstrap."""

    columns: Callable[[Batch], Floats]  # (columns, rows), with a constant among them
    whiten: Floats  # (columns, rank): makes them orthonormal
    sweep: Callable[[Floats], Floats] | None = None  # what absorbed effects leave of a column


class Sums(NamedTuple):
    moment: Floats  # instruments · outcome
    jacobian: Floats  # instruments · regressors
    squares: Floats  # instruments · instruments
    fourths: Floats  # the squares of the terms in that diagonal
    noise: Floats | None  # representer · representer

    @property
    def effective_rows(self) -> Floats:
        """For each coefficient, how many equal rows would be as concentrated."""
        return self.squares.diagonal() ** 2 / self.fourths


@dataclass(frozen=True, eq=False)
class Score:
    terms: Callable[[Batch], Terms]
    others: int = 0  # further coefficients of the final regression, which were partialled out
    leverage: Callable[[Batch], Floats] | None = None  # what those add to each row's leverage
    noise: Callable[[Batch], Noise] | None = None  # by default, the instruments and the score's own residual
    conditional: bool = False  # whether the rows count as fixed, so that only that noise is uncertain
    partialled: Partialled | None = None

    def sums(self, batch: Batch, over: Summing = TOGETHER) -> Sums:
        outcome, regressors, instruments = self.terms(batch)
        weighted = instruments * batch.weights
        moment, jacobian = over.products(weighted, outcome), over.products(weighted, regressors)
        squares = jacobian if instruments is regressors else over.products(weighted, instruments)
        weighted *= instruments
        noise = None
        if self.noise is not None:
            representer = self.noise(batch).representer
            noise = over.products(representer * batch.weights, representer)
        return Sums(moment, jacobian, squares, over.dots(weighted, weighted), noise)

    def fold_sums(self, batch: Batch, folds: Folds) -> Floats:
        """(folds, coefficients, 1 + coefficients): the moment beside the jacobian."""
        outcome, regressors, instruments = self.terms(batch)
        fold = folds.held_out(batch)
        sums = [
            [np.bincount(fold, row * column, folds.count) for column in (outcome, *regressors)]
            for row in instruments * batch.weights
        ]
        return np.moveaxis(np.array(sums), 2, 0)


class Root(NamedTuple):
    """A solved score, before its variance."""

    score: Score
    sums: Sums
    estimate: Floats
    bread: Floats  # the jacobian's inverse

    def loadings(self, batch: Batch) -> Floats:
        """How each row's residual moves each coefficient, before its weight."""
        return product(self.bread, self.score.terms(batch).instruments)

    def pull(self, batch: Batch) -> Floats:
        """How each row moves each coefficient, before its weight: the influence function."""
        influence = self.influence(batch)
        return influence.loadings * influence.residual

    def leverage(self, batch: Batch) -> Floats:
        return self._leverage(self.score.terms(batch).instruments, self.sums.squares, batch)

    def _leverage(self, values: Floats, squares: Floats, batch: Batch) -> Floats:
        own = product(inverse(squares), values) * values
        own = (own[0] if len(own) == 1 else own.sum(axis=0)) * batch.weights
        return own if self.score.leverage is None else own + self.score.leverage(batch)

    def influence(self, batch: Batch) -> Influence:
        outcome, regressors, _ = self.score.terms(batch)
        noise = None
        if self.score.noise is not None and self.sums.noise is not None and not is_singular(self.sums.noise):
            representer, residual = self.score.noise(batch)
            leverage = partial(self._leverage, representer, self.sums.noise)
            noise = Influence(product(self.bread, representer), residual[None], leverage)
            if self.score.conditional:
                return noise._replace(noise=noise)
        residual = outcome - product(self.estimate[None], regressors)
        return Influence(self.loadings(batch), residual, self.leverage, noise)

    @property
    def parameters(self) -> int:
        return len(self.estimate) + self.score.others


class Solution(NamedTuple):
    root: Root
    covariance: Floats
    dofs: Floats  # for each coefficient
    skews: Floats
    bias: Floats | None = None  # that the learners may have left; the covariance holds its square

    @property
    def estimate(self) -> Floats:
        return self.root.estimate

    @property
    def std_error(self) -> Floats:
        return np.sqrt(self.covariance.diagonal())


def product(matrix: Floats, rows: Floats) -> Floats:
    """matrix @ rows; one coefficient is the common case, and a plain product is several times faster."""
    return matrix * rows if matrix.size == 1 else matrix @ rows


def inverse(matrix: Floats) -> Floats:
    return 1 / matrix if matrix.size == 1 else np.asarray(np.linalg.inv(matrix), float)


def is_singular(jacobian: Floats) -> bool:
    if jacobian.size == 1 or not jacobian.diagonal().all():
        return not jacobian.diagonal().all()
    size = np.sqrt(np.abs(jacobian.diagonal()))
    return bool(np.linalg.svd(jacobian / np.outer(size, size), compute_uv=False)[-1] < 1e-10)


def root_of(score: Score, sums: Sums) -> Root:
    if is_singular(sums.jacobian):
        raise DMLError("The treatments, less what the controls explain, are zero or collinear: not identified.")
    bread = inverse(sums.jacobian)
    return Root(score, sums, bread @ sums.moment, bread)


def fold_estimates(sums: Floats) -> Floats:
    """(folds, coefficients) from merged `Score.fold_sums`; NaN for a fold that does not identify them."""
    out = np.full(sums.shape[:2], np.nan)
    for estimate, part in zip(out, sums, strict=True):
        if not is_singular(part[:, 1:]):
            estimate[:] = inverse(part[:, 1:]) @ part[:, 0]
    return out


def solve(sample: Sample[Batch], score: Score, sandwich: Sandwich) -> Solution:
    """Two passes: one for the estimate and one for its variance."""
    root = root_of(score, sample.reduce(score.sums))
    meat = sample.reduce(lambda batch: sandwich.meat(batch, root.influence(batch)))
    return Solution(root, *sandwich.solved(meat, root.parameters))
