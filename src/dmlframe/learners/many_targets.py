"""Regressions of many targets on the same few columns, for all the folds together.

Newton's method finds each target's optimum on all the rows. A fold's optimum lies so near it that one more step, on
the fold's own rows, gets there but for an error of the order of columns / rows. For least squares that step is exact.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.core.interrupts import checkpoint
from dmlframe.core.samples import Sample
from dmlframe.learners.linear_model import expit

B = TypeVar("B")

_MOST_STEPS = 15
_CONVERGED, _LONGEST = 5e-3, 3.0  # sizes of a step, in the log odds for a unit of a column
_CHUNK = 150_000  # values that stay in the cache


class Piece(NamedTuple):
    """Some of the rows to learn from, sorted by block. Their columns are centred, and each varies by about 1."""

    columns: Floats  # (columns, rows), a constant first
    targets: Floats | Mask  # (targets, rows); Booleans get a logistic fit
    weights: Floats
    blocks: Codes


def fold_coefficients(
    sample: Sample[B], piece_of: Callable[[B], Piece], training: Mask, ridge: float
) -> tuple[Floats, Mask]:
    """The coefficients, as (folds, targets, columns), and for each target whether it has an optimum.

    `training` is (folds, blocks), and `ridge` the precision of a normal prior on each slope.
    """

    def totals(batch: B) -> tuple[Floats, float, list[tuple[int, bool]]]:
        columns, targets, weights, _ = piece_of(batch)
        return targets @ weights, float(weights.sum()), [(len(columns), targets.dtype == bool)]

    def derivatives(batch: B) -> tuple[Floats, Floats]:
        return _by_block(piece_of(batch), training.shape[1], moving, common[moving])

    events, mass, ((width, logistic), *_) = sample.reduce(totals)
    count = len(events)
    start, prior = np.zeros((count, width)), np.diag([ridge / 100] + [ridge] * (width - 1))
    if logistic:
        share = (events + 0.5) / (mass + 1)
        start[:, 0] = np.log(share / (1 - share))
    common, found, moving = start.copy(), np.tile(start, (len(training), 1, 1)), np.arange(count)
    for _ in range(_MOST_STEPS):
        hessians, gradients = sample.reduce(derivatives)
        pull = (common - start)[moving] @ prior
        whole = np.vstack([training, np.ones(training.shape[1])])
        slopes = np.tensordot(whole, gradients, 1) - pull
        steps = np.linalg.solve(np.tensordot(whole, hessians, 1) + prior, slopes[..., None])[..., 0]
        found[:, moving], sizes = common[moving] + steps[:-1], np.abs(steps[-1]).max(axis=1)
        common[moving] += steps[-1] / np.maximum(sizes / _LONGEST, 1)[:, None]
        # Each target stops by itself, so that its fit does not depend on which others were asked for.
        if not len(moving := moving[(sizes > _CONVERGED) & logistic]):
            break
    return found, ~np.isin(np.arange(count), moving)


def _by_block(piece: Piece, blocks: int, which: Ints, coefficients: Floats) -> tuple[Floats, Floats]:
    """The log likelihood's curvature and gradient in each block, for the targets that `which` lists."""
    count, width = coefficients.shape
    hessians, gradients = np.zeros((blocks, count, width, width)), np.zeros((blocks, count, width))
    edges, step = piece.blocks.searchsorted(np.arange(blocks + 1)), max(_CHUNK // coefficients.size, 256)
    for block in range(blocks):
        for start in range(edges[block], edges[block + 1], step):
            checkpoint()
            rows = slice(start, min(start + step, edges[block + 1]))
            columns, weights = piece.columns[:, rows], piece.weights[rows]
            fitted, curvature = coefficients @ columns, weights[None]
            if piece.targets.dtype == bool:
                fitted = expit(fitted)
                curvature = fitted * (1 - fitted) * weights
            gradients[block] += ((piece.targets[which, rows] - fitted) * weights) @ columns.T
            weighted = (curvature[:, None] * columns).reshape(-1, len(weights))
            hessians[block] += (weighted @ columns.T).reshape(-1, width, width)
    return hessians, gradients
