"""Unpenalised regressions on the few rows of one comparison: every cell, fold and split in the same few calls.

A panel of states has hundreds of cells, each averaged over as many as 16 splits of 5 folds. One fit at a time, that is
nearly all Python. The fits here are those of `Context.fit`, which still takes any problem that is large or hard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, as_correlations
from dmlframe.core.batches import Arm, Target
from dmlframe.equations.base import Context
from dmlframe.learners.linear_model import expit
from dmlframe.learners.penalised import OLS, Linear
from dmlframe.learners.steadiness import share_from, splits_for
from dmlframe.learners.task import Fitted, Known, Sum, Task

_WIDEST, _MOST_VALUES = 40, 500_000  # columns; and columns times rows times folds
_COLLINEAR, _DISTINCT = 1e-13, 1e-6  # eigenvalues of the columns' correlations; between them, rounding has a say
_LEAST_SEEN = 1e-4  # the share of the variation in any direction that a training set must hold
_STEPS, _THERE = 10, 1e-5  # Newton's; and the size of the last, in the log odds for a standard deviation


class _HardError(Exception):
    """Some fold has no clear optimum, so the learner's own rules must choose one."""


def fit_together(
    context: Context, role: str, targets: Sequence[Target], arm: Arm | None, further: Callable[[int], Codes]
) -> list[Fitted] | None:
    """`context.fit` of each target, or None if they must be fitted one at a time.

    A 0/1 target comes alone. `further(count)` gives each row's block in the splits from 1 up to `count`.
    """
    kind, width, folds = type(getattr(context.learners, role)), context.design.controls.layout.width, context.folds
    small = width <= _WIDEST and folds.count * context.design.rows * (1 + width) <= _MOST_VALUES
    if kind not in (OLS, Linear) or folds.count == 1 or not small:
        return None
    tasks = [context.task(role, target, arm) for target in targets]
    try:
        basis = context.work.once("basis", lambda: _Basis.of(context))
        return _Lines(context, basis, tasks, kind is Linear and targets[0].binary).steadied(further)
    except (_HardError, np.linalg.LinAlgError):
        return None


class _Basis(NamedTuple):
    """Orthonormal columns that span the constant and the controls."""

    columns: Floats  # (columns, rows)
    pairs: Floats  # (pairs of columns, rows): their products

    @staticmethod
    def of(context: Context) -> _Basis:
        controls, batch = context.design.controls, context.design.batch
        columns = np.concatenate([np.ones((1, batch.size)), controls.layout.dense(controls.block(batch))])
        columns[1 : 1 + len(controls.layout.centre)] -= controls.layout.centre[:, None]
        correlations, size = as_correlations((columns * (batch.weights / batch.size)) @ columns.T)
        values, vectors = np.linalg.eigh(correlations)
        if values[kept := values > _COLLINEAR][0] < _DISTINCT:
            raise _HardError
        columns = (vectors[:, kept] / np.sqrt(values[kept])).T / size @ columns
        pairs = np.empty((len(columns) * (len(columns) + 1) // 2, batch.size))
        for row, start in enumerate(_places(len(columns))[0]):
            np.multiply(columns[: row + 1], columns[row], out=pairs[start : start + row + 1])
        return _Basis(columns, pairs)

    def products(self, weights: Floats) -> Floats:
        """The columns' cross-products under each row of `weights`."""
        return (weights @ self.pairs.T).take(_places(len(self.columns)), axis=1)


@functools.cache
def _places(width: int) -> Ints:
    """Where each entry of a symmetric matrix lies among those of its lower triangle."""
    low, high = np.sort(np.indices((width, width)), axis=0)
    return high * (high + 1) // 2 + low


@dataclass(frozen=True, eq=False)
class _Lines:
    context: Context
    basis: _Basis
    tasks: Sequence[Task]
    logistic: bool

    def steadied(self, further: Callable[[int], Codes]) -> list[Fitted]:
        """Each task's held-out predictions, averaged over as many splits as its noise calls for."""
        context, tasks, batch = self.context, self.tasks, self.context.design.batch
        observed = np.array([task.target.values(batch) for task in tasks])
        first = context.folds.held_out(batch)[None]
        models = (first + np.arange(3 if tasks[0].may_be_noisy else 1)[:, None]) % context.folds.count
        predictions, noises = self._predicted(self._coefficients(observed, first), models), np.zeros(len(tasks))
        if len(models) > 1:
            predictions, noises = (
                predictions[:1],
                self._noises(predictions[1] - predictions[2], observed - predictions[0]),
            )
        counts = splits_for(noises, batch.size, context.fewest_splits) if context.refold else np.ones(len(tasks))
        if (most := int(counts.max())) > 1:
            blocks = further(most)
            predictions = np.concatenate([predictions, self._predicted(self._coefficients(observed, blocks), blocks)])
        used = np.arange(len(predictions))[:, None] < counts
        means = np.einsum("st,sti->ti", used / counts, predictions)
        return list(map(_fitted, tasks, means, noises.tolist(), counts.astype(int).tolist()))

    def _coefficients(self, observed: Floats, blocks: Codes) -> Floats:
        """(splits, folds, targets, columns)."""
        columns, task, batch = self.basis.columns, self.tasks[0], self.context.design.batch
        weights = task.folds.training.take(blocks, axis=1).swapaxes(0, 1) * (task.weights(batch) / batch.size)
        weights = weights.reshape(-1, batch.size)
        if np.count_nonzero(weights, axis=1).min() <= task.features.layout.width + 2:
            raise _HardError
        products = self.basis.products(weights)
        np.linalg.cholesky(products - _LEAST_SEEN * np.eye(len(columns)))  # which fails where one holds less
        if self.logistic:
            coefs = self._newton(observed[0], weights, products)
        else:
            crossed = weights @ (observed[:, None] * columns).reshape(-1, batch.size).T
            coefs = crossed.reshape(len(weights), len(observed), -1) @ np.linalg.inv(products)
        return coefs.reshape(len(blocks), task.folds.count, len(observed), -1)

    def _newton(self, observed: Floats, weights: Floats, products: Floats) -> Floats:
        """A logistic regression under each row of `weights`, starting from the one with no controls."""
        columns, share = self.basis.columns, (weights @ observed / weights.sum(axis=1))[:, None]
        if not 0 < share.min() <= share.max() < 1:
            raise _HardError
        # The constant, in the basis.
        constant = columns @ self.context.design.batch.weights / columns.shape[1]
        coefs, chances = np.log(share / (1 - share)) * constant, share
        hessians = products * (share * (1 - share))[..., None]
        for _ in range(_STEPS):
            steps = np.linalg.solve(hessians, (((observed - chances) * weights) @ columns.T)[..., None])[..., 0]
            coefs += steps
            if np.abs(steps).max() < _THERE:
                return coefs
            chances = expit(coefs @ columns)
            hessians = self.basis.products(chances * (1 - chances) * weights)
        raise _HardError

    def _predicted(self, coefs: Floats, models: Codes) -> Floats:
        """(splits, targets, rows): each row's predictions by the fold numbered beside it."""
        every = (coefs.reshape(-1, coefs.shape[-1]) @ self.basis.columns).reshape(*coefs.shape[:-1], -1)
        splits = np.arange(len(models))[:, None] % len(coefs)
        index = every[splits, models, :, np.arange(models.shape[1])].swapaxes(1, 2)
        return expit(index) if self.logistic else index

    def _noises(self, disagreements: Floats, residuals: Floats) -> Floats:
        """Each target's `noise_share`."""
        task, batch = self.tasks[0], self.context.design.batch
        parts = np.concatenate([disagreements, residuals]) * task.weights(batch)
        squares = np.square(parts).sum(axis=1)
        if len(batch.clusters):
            squares += np.square(batch.by_cluster(0, parts).sums).sum(axis=1)
        return share_from(squares[: len(residuals)], squares[len(residuals) :], task.folds.training)


def _fitted(task: Task, predictions: Floats, noise: float, splits: int) -> Fitted:
    """A bare `Known` would pass for something that was not learned."""
    fit = Sum(task, [(1.0, Known(task, lambda batch: predictions))])
    fit.noise, fit.splits = noise, splits
    return fit
