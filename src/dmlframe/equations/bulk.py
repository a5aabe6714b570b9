"""The default score and variance, for many small groups at once.

A small group's fit is mostly Python. Here each step of that fit runs once for all the groups, along a leading axis, and
calls the same formulas. A group whose numbers come near anything that needs a message gets NaN.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import bare_batch
from dmlframe.core.moments import slopes_from
from dmlframe.equations import baseline, leftovers, shrinkage
from dmlframe.inference.sandwich import Influence, Sandwich
from dmlframe.learners.bulk import Bulk, Fits, squares
from dmlframe.learners.steadiness import dependence

_LEAST_LEFT, _MOST_ERROR, _FEWEST_EFFECTIVE = 1e-3, 1.25, 2  # on the safe side of every check and note


def takes(rows: int, width: int) -> bool:
    """Whether groups of this shape need none of the steps that are left out here."""
    return rows >= max(30, 3 * width + 9, width * np.log(width)) and not leftovers.is_wide(width, rows)


def estimates(bulk: Bulk, y: Floats, d: Floats, steadies: bool) -> Floats:
    """Each group's estimate, standard error, degrees of freedom and skew, from its centred outcome and treatment."""
    controls, every = bulk.controls, np.arange(len(y))
    gram = _products(controls, controls)
    left_of_y, left_of_d = _less_lines(bulk, gram, y, d)

    def residuals(target: Floats, fits: Fits) -> tuple[Floats, Floats]:
        held_out, splits = bulk.steadied(target, fits) if steadies else (fits.held_out, np.ones(len(y)))
        return target - held_out, splits

    v, d_splits = residuals(d, of_d := bulk.fit(every, d))
    pilot = np.where(bulk.ordinary, _slope(left_of_y, left_of_d, d if bulk.learner.linear else v), 0)[:, None]
    of_y = bulk.fit(every, y - pilot * d)
    if not bulk.learner.linear:
        _refine(bulk, y, d, v, of_d.noise, pilot, of_y)
    remainder, y_splits = residuals(y - pilot * d, of_y)
    u, crowded = remainder + pilot * v, shrinkage.is_crowded(controls.shape[1] - 1, bulk.rows)
    inflation = 1 / (1 - np.sqrt(dependence(of_d.noise, d_splits) * dependence(of_y.noise, y_splits)))

    if crowded.any():
        kept = ((of_d.kept | of_y.kept) & crowded[:, None]) | (np.arange(controls.shape[1]) == 0)
        u, share = _unshrunk(controls, gram, kept, u, v)
        unpenalised = 1 / (1 - dependence(kept.sum(axis=1) / (bulk.rows * bulk.training.mean()), y_splits))
        inflation *= np.where(share > 0, np.maximum(1 / (1 - share), unpenalised / inflation.round(3)), 1)
    learned = (squares(u) < _MOST_ERROR * squares(y)) & (squares(v) < _MOST_ERROR * squares(d))
    learned &= squares(v) > _LEAST_LEFT / 10 * squares(d)
    return np.where(bulk.ordinary & learned, _solved(bulk, u, v, y - u, d - v, inflation.round(3), crowded), np.nan).T


def _less_lines(bulk: Bulk, gram: Floats, y: Floats, d: Floats) -> tuple[Floats, Floats]:
    """What least squares on the controls leaves. An ordinary group has enough left of both treatment and outcome."""
    pair = np.stack([y, d], axis=1)
    pair -= slopes_from(gram, _products(bulk.controls, pair)).swapaxes(1, 2) @ bulk.controls
    (of_y, shared), (_, of_d) = _products(pair, pair).T
    bulk.ordinary &= (of_d > _LEAST_LEFT * squares(d)) & (of_y - shared**2 / of_d > _LEAST_LEFT * squares(y))
    return pair[:, 0], pair[:, 1]


def _refine(bulk: Bulk, y: Floats, d: Floats, v: Floats, noise: Floats, pilot: Floats, fits: Fits) -> None:
    """The further rounds of `baseline.outcome_fit`, which change the `pilot` and the remainder's `fits` in place."""
    for _ in range(baseline.ROUNDS):
        errors = y - pilot * d - fits.held_out
        step, std_errors = _slope(errors, v, v), np.sqrt(squares(errors) / squares(v) / bulk.rows)
        groups = np.flatnonzero(bulk.ordinary & (noise > 0) & ~baseline.is_settled(step, std_errors, noise))
        if not len(groups):
            return
        pilot[groups, 0] += step[groups]
        for old, new in zip(fits, bulk.fit(groups, (y - pilot * d)[groups]), strict=True):
            old[groups] = new


def _unshrunk(controls: Floats, gram: Floats, kept: Mask, u: Floats, v: Floats) -> tuple[Floats, Floats]:
    """The outcome's residual after `shrinkage.correction` on each group's `kept` columns, and that share."""
    residuals, gram = np.stack([u, v], axis=1), np.where(kept[:, None] & kept[..., None], gram, np.eye(kept.shape[1]))
    crossed = _products(controls, residuals) * kept[..., None] * (kept.sum(axis=1) > 1)[:, None, None]
    line, share = shrinkage.correction(gram, crossed, _products(residuals, residuals))
    return u - (line[:, None] @ controls)[:, 0], share


def _solved(bulk: Bulk, u: Floats, v: Floats, y_hat: Floats, d_hat: Floats, inflation: Any, crowded: Mask) -> Floats:
    """The four numbers of each group, from its residuals and predictions. To the sandwich, a group is an estimate."""
    size, rows, estimate = squares(v)[:, None], v.shape[1], _slope(u, v, v)[:, None]
    error, leverage, sandwich = u - estimate * v, v**2 / size, Sandwich("auto", rows, inflation=inflation)
    batch = bare_batch(np.ones(rows), np.zeros(rows, np.uint64), np.empty((0, rows), np.uint64), np.arange(rows))
    meat = sandwich.meat(batch, Influence(v / size, error, lambda _: leverage))
    covariance, dofs, skews = sandwich.solved(meat, 1)
    correlation = _correlations(bulk, np.stack([error, v, y_hat - estimate * d_hat, d_hat], axis=1))
    variance = covariance.diagonal()
    bias = np.where(crowded | (not bulk.learner.linear), correlation, 0) * np.sqrt(squares(error) / size[:, 0])
    sound = (squares(leverage) < 1 / _FEWEST_EFFECTIVE) & (bias**2 < leftovers.NOTED**2 * variance)
    return np.where(sound, [estimate[:, 0], np.sqrt(variance + bias**2), dofs, skews], np.nan)


def _correlations(bulk: Bulk, four: Floats) -> Floats:
    """`leftovers.error_correlations`, from the two residuals and the two predictions."""
    four -= (four.sum(axis=2) / bulk.rows[:, None])[..., None] * bulk.controls[:, :1]
    covariances = _products(four, four).T / bulk.rows
    shared = leftovers.from_shrinkage(covariances)
    if not bulk.learner.linear:
        inner = bulk.inner(leftovers.PARTS)
        for group in np.flatnonzero(bulk.ordinary & (bulk.rows >= leftovers.FEWEST_ROWS)):
            own = bulk.controls[group, :, : (rows := bulk.rows[group])]
            shared[group] += leftovers.from_cells(own[1:], own[0], inner[group, :rows], four[group, :, :rows])
    return (shared / np.sqrt(covariances[0, 0] * covariances[1, 1])).round(5)


def _slope(outcome: Floats, regressor: Floats, instrument: Floats) -> Floats:
    return np.einsum("gi,gi->g", instrument, outcome) / np.einsum("gi,gi->g", instrument, regressor)


def _products(left: Floats, right: Floats) -> Floats:
    return left @ right.swapaxes(1, 2)
