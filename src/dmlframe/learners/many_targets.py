"""Regressions of many targets on the same few columns, for all the folds together.

Newton's method finds each target's optimum on all the rows. A fold's optimum lies so near it that one more step, on
the fold's own rows, gets there but for an error of the order of columns / rows. For least squares that step is exact.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Mask
from dmlframe.core.interrupts import checkpoint
from dmlframe.learners.linear_model import expit

_STEPS, _THERE, _LONGEST = 15, 5e-3, 3.0  # sizes of a step, in the log odds for a unit of a column
_CHUNK = 150_000  # values that stay in the cache


class Problem(NamedTuple):
    """Some rows to learn from. Their columns are centred, and each varies by about 1."""

    columns: Floats  # (columns, rows), a constant first
    targets: Floats | Mask  # (targets, rows); Booleans get a logistic fit
    weights: Floats
    blocks: Codes
    training: Mask  # (folds, blocks)
    ridge: float  # the precision of a normal prior on each slope


def fold_coefficients(problem: Problem) -> tuple[Floats, Mask]:
    """The coefficients, as (folds, targets, columns), and for each target whether it has an optimum."""
    columns, targets, weights, blocks, training, ridge = problem
    order, logistic = blocks.astype(np.int16).argsort(kind="stable"), targets.dtype == bool
    problem = Problem(columns.take(order, 1), targets.take(order, 1), weights[order], blocks[order], training, ridge)
    count, width = len(targets), len(columns)
    start, prior = np.zeros((count, width)), np.diag([ridge / 100] + [ridge] * (width - 1))
    if logistic:
        share = (targets @ weights + 0.5) / (weights.sum() + 1)
        start[:, 0] = np.log(share / (1 - share))
    common, found, moving = start.copy(), np.tile(start, (len(training), 1, 1)), np.arange(count)
    for _ in range(_STEPS):
        hessians, gradients = _by_block(problem, moving, common[moving])
        pull = (common - start)[moving] @ prior
        whole = np.vstack([training, np.ones(training.shape[1])])
        slopes = np.tensordot(whole, gradients, 1) - pull
        steps = np.linalg.solve(np.tensordot(whole, hessians, 1) + prior, slopes[..., None])[..., 0]
        found[:, moving], sizes = common[moving] + steps[:-1], np.abs(steps[-1]).max(axis=1)
        common[moving] += steps[-1] / np.maximum(sizes / _LONGEST, 1)[:, None]
        # Each target stops by itself, so that its fit does not depend on which others were asked for.
        if not len(moving := moving[(sizes > _THERE) & logistic]):
            break
    return found, ~np.isin(np.arange(count), moving)


def held_out(coefficients: Floats, columns: Floats, folds: Codes, logistic: bool) -> Floats:
    """(targets, rows): each row's predictions by the fold numbered beside it."""
    out, step = np.empty((coefficients.shape[1], len(folds))), _CHUNK // coefficients[..., 0].size + 1
    for start in range(0, len(folds), step):
        rows = slice(start, start + step)
        every = coefficients.reshape(-1, len(columns)) @ columns[:, rows]
        index = every.reshape(*coefficients.shape[:2], -1)[folds[rows], :, np.arange(every.shape[1])].T
        out[:, rows] = expit(index) if logistic else index
    return out


def _by_block(problem: Problem, which: np.ndarray, coefficients: Floats) -> tuple[Floats, Floats]:
    """The log likelihood's curvature and gradient in each block, whose rows lie together."""
    (count, width), blocks = coefficients.shape, problem.training.shape[1]
    hessians, gradients = np.zeros((blocks, count, width, width)), np.zeros((blocks, count, width))
    edges, step = problem.blocks.searchsorted(np.arange(blocks + 1)), max(_CHUNK // coefficients.size, 256)
    for block in range(blocks):
        for start in range(edges[block], edges[block + 1], step):
            checkpoint()
            rows = slice(start, min(start + step, edges[block + 1]))
            columns, weights = problem.columns[:, rows], problem.weights[rows]
            fitted, curvature = coefficients @ columns, weights[None]
            if problem.targets.dtype == bool:
                fitted = expit(fitted)
                curvature = fitted * (1 - fitted) * weights
            gradients[block] += ((problem.targets[which, rows] - fitted) * weights) @ columns.T
            weighted = (curvature[:, None] * columns).reshape(-1, len(weights))
            hessians[block] += (weighted @ columns.T).reshape(-1, width, width)
    return hessians, gradients
