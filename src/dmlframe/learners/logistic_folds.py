"""Unpenalised logistic regression on many rows, for all the folds together.

The folds' optima lie close to the optimum of all the rows. So Newton's method finds that one, and from there each fold
takes a few steps on its own gradient, which cost far less than its own cross-products would.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from dmlframe.core.arrays import Codes, Floats
from dmlframe.core.batches import Batch
from dmlframe.core.moments import measure
from dmlframe.learners.linear_model import Solution, expit, index_of
from dmlframe.learners.task import Task

_ROWS_FOR_EACH, _WIDEST = 200, 100  # rows of the rarer class for each column, and columns
_STEPS, _NEAR, _THERE = 8, 0.05, 1e-6  # sizes of a step, in the log odds for a standard deviation of a column
_COLLINEAR = 1e-7
_CHUNK = 4096  # rows whose values for every fold stay in the cache


def side_by_side(task: Task) -> list[Solution] | None:
    """Each fold's optimum, or None for a problem that is small or hard, which `Regression` then solves."""
    layout, share, training = task.features.layout, task.target.centre, task.folds.training
    plain = task.arm is None and task.target.count == 1 and not layout.levels and task.folds.count > 1
    if not plain or not 0 < layout.width <= min(_WIDEST, task.rows * min(share, 1 - share) / _ROWS_FOR_EACH):
        return None
    common = np.append(np.log(share / (1 - share)), np.zeros(layout.width))
    for _ in range(_STEPS):
        hessians, gradients = _by_block(task, common)
        size = np.sqrt((total := hessians.sum(axis=0)).diagonal())
        hessians, spread = np.tensordot(training, hessians, 1), size / size[0]
        if not size.all() or np.linalg.eigvalsh(hessians / np.outer(size, size))[:, 0].min() < _COLLINEAR:
            return None
        if np.abs((step := np.linalg.solve(total, gradients.sum(axis=0))) * spread).max() < _NEAR:
            break
        common += step
    else:
        return None
    inverses, gradients = np.linalg.inv(hessians), training @ gradients
    coefs = np.tile(common, (len(training), 1))
    for _ in range(_STEPS):
        coefs += (steps := np.einsum("fij,fj->fi", inverses, gradients))
        if np.abs(steps * spread).max() < _THERE:
            return [Solution(each) for each in coefs]
        gradients = task.sample.reduce(partial(_gradients, task, coefs))
    return None


def _by_block(task: Task, coefs: Floats) -> tuple[Floats, Floats]:
    """The log likelihood's curvature and gradient in each block of the split."""
    features, split, work, used = task.features, task.folds.split, task.work, len(coefs)

    def rows(batch: Batch) -> tuple[Floats, Floats, Codes, Codes]:
        chance = expit(index_of(features.layout, features.block(batch), coefs))
        curvature = np.maximum(chance * (1 - chance), 1e-10)
        miss = task.target.versions(batch) - chance
        return miss / curvature, curvature * batch.weights, split.block(batch), split.inner(batch, 1)

    moments = measure(task.sample, features, (0.0,), rows, (split.blocks, 1), work.rows, np.inf)
    return moments.source.cells[:, 0, :used, :used], moments.source.cells[:, 0, :used, used]


def _gradients(task: Task, coefs: Floats, batch: Batch) -> Floats:
    """Of each fold's log likelihood, at its own coefficients."""
    numbers, centre, total = task.features.block(batch).numbers, task.features.layout.centre, np.zeros(coefs.shape)
    observed, block, training = task.target.values(batch), task.folds.split.block(batch), 1.0 * task.folds.training
    for start in range(0, batch.size, _CHUNK):
        rows = slice(start, start + _CHUNK)
        centred = numbers[:, rows] - centre[:, None]
        misses = observed[rows] - expit(coefs[:, 1:] @ centred + coefs[:, :1])
        misses *= training.take(block[rows], axis=1) * batch.weights[rows]
        total += np.column_stack([misses.sum(axis=1), misses @ centred.T])
    return total
