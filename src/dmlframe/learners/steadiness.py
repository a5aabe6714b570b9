"""How much of a fit's error is its own noise, and the average over several splits that calms it.

A learner that fits noise makes the folds' scores depend on each other, and makes the estimate move with the seed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dmlframe.core.arrays import Mask
from dmlframe.core.batches import Batch
from dmlframe.learners.task import Fitted, Sum

_MOST_NOISE = 0.35
_CALM = 0.09  # the seed then moves an estimate by at most about √0.09 of its standard error
_MOST_SPLITS = 16
MOST_ROWS = 30_000  # that are cheap enough to fit twice; fewer may be fitted more often


def noise_share(fit: Fitted) -> float:
    """The variance of a fold's model, as a share of its out-of-fold squared error; about p/n for least squares."""
    if fit.noise is None:
        fit.noise = _measured(fit) if fit.task.may_be_noisy else 0.0
    return fit.noise


def _measured(fit: Fitted) -> float:
    task = fit.task

    def summarise(batch: Batch) -> tuple[Any, ...]:
        parts = np.array([fit.disagreement(batch), fit.unscaled_residual(batch)]) * task.weights(batch)
        return np.square(parts).sum(axis=1), batch.by_cluster(0, parts) if len(batch.clusters) else None

    squares, by_cluster = task.sample.reduce(summarise)
    if by_cluster is not None:
        squares = squares + np.square(by_cluster.sums).sum(axis=1)
    return float(share_from(squares[0], squares[1], task.folds.training))


def share_from(disagreement: Any, errors: Any, training: Mask) -> Any:
    """`noise_share` from the sums of squares of two folds' disagreement and of the held-out errors."""
    first, second = training[:2]
    unshared = np.count_nonzero(first & ~second) / np.count_nonzero(first)
    # Two models differ by twice the variance of the rows that they do not share.
    return np.minimum(disagreement / (2 * unshared) / np.where(errors > 0, errors, np.inf), _MOST_NOISE)


def splits_for(noise: Any, rows: Any, fewest: int = 1) -> Any:
    """How many splits a fit with this `noise_share` is averaged over."""
    return np.minimum(np.maximum(np.ceil(noise / _CALM), fewest), np.clip(2 * MOST_ROWS // rows, 1, _MOST_SPLITS))


def steadied(first: Fitted, refit: Callable[[int], Fitted], fewest: int) -> Fitted:
    """`first`, or its average with `refit(1)`, `refit(2)` and so on, as far as that is needed and cheap."""
    task = first.task
    if (count := int(splits_for(noise_share(first), task.work.rows, fewest))) < 2:
        return first

    def average() -> Fitted:
        fits = [first, *task.sample.each(refit, range(1, count))]
        mean = Sum(task, [(1 / count, fit) for fit in fits])
        mean.noise, mean.splits = noise_share(first), count
        return mean

    return task.work.once(("steadied", first, count), average)


def as_steady_as(part: Fitted, whole: Fitted) -> Fitted:
    """`whole`, in which only the noise of one part counts."""
    whole.noise, whole.splits = noise_share(part), part.splits
    return whole


def dependence(noise: Any, splits: Any) -> Any:
    """The share of a score's variance that is lost if both of its sides are this noisy."""
    return np.minimum(noise, _MOST_NOISE) * (0.8 + 1 / splits)


def least_squares_inflation(fit: Fitted, columns: int) -> float:
    """What `inflation` would be if both sides were least squares on so many columns, split as `fit` is."""
    return 1 / float(1 - dependence(columns / (fit.task.rows * fit.task.folds.training.mean()), fit.splits))


def inflation(*roles: Sequence[Fitted]) -> float:
    """What the dependence between folds multiplies the variance by, given the fits on the two sides of a score.

    Row i's noise is in the models that predict row j, and j's in those that predict i. The sandwich leaves out that
    covariance, which needs noise on both sides, and which averaging over splits lessens. A fit's own
    `widening` comes on top.
    """
    sides = [np.mean([dependence(noise_share(fit), fit.splits) for fit in fits]) for fits in roles]
    widening = max(fit.widening for fits in roles for fit in fits)
    return round(widening / (1 - math.prod(sides) ** (1 / len(sides))), 3)
