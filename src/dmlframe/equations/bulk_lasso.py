"""The default score and variance with a tuned lasso, for many small groups of one size at once.

A small group's fit is mostly Python. Here each step of that fit runs once for all the groups, along a leading axis, and
calls the same kernels and formulas. A group whose numbers come near anything that needs a message gets NaN.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from dmlframe.core import folds
from dmlframe.core.arrays import Floats, Hashes, Mask
from dmlframe.core.batches import bare_batch
from dmlframe.core.moments import slopes_from
from dmlframe.equations import leftovers, shrinkage
from dmlframe.inference.sandwich import Influence, Sandwich
from dmlframe.kernels import products
from dmlframe.kernels.hashing import scramble
from dmlframe.kernels.lanes import padded
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.solver import tuned_lassos
from dmlframe.learners.steadiness import dependence, share_from, splits_for

_LEAST_LEFT, _MOST_ERROR, _FEWEST_EFFECTIVE = 1e-3, 1.25, 2  # on the safe side of every check and note


def takes(rows: int, width: int) -> bool:
    """Whether groups of this shape need none of the steps that are left out here."""
    return rows >= max(30, 3 * width + 9, width * np.log(width)) and not leftovers.is_wide(width, rows)


def estimates(values: Floats, ids: Hashes, lasso: Lasso, count: int, seed: int, steadies: bool) -> Floats:
    """Each group's estimate, standard error, degrees of freedom and skew, with `count` folds.

    `values` is (the outcome, the treatment and then the controls, groups, rows), and `ids` is (groups, rows).
    """
    y, d, *_ = values = values - values.mean(axis=2, keepdims=True)
    controls = np.concatenate([np.ones((1, *ids.shape)), values[2:]]).swapaxes(0, 1)
    gram = _products(controls, controls)
    pilot, identified = _pilot(controls, gram, y, d)
    targets, training = np.stack([d, y - pilot * d], axis=1), ~np.eye(count, dtype=bool)
    cross_fit = partial(_cross_fit, lasso, training, seed)

    coefs, (held_out, first, second) = cross_fit(0, controls, targets, ids, np.ones((len(ids), 2), bool), 3)
    noise = share_from(_squares(first - second), _squares(targets - held_out), training)
    splits = splits_for(np.nan_to_num(noise), ids.shape[1]) if steadies else np.ones(noise.shape)
    for split in range(1, int(splits.max())):
        some = (wanted := splits > split).any(axis=1)
        _, (more,) = cross_fit(split, controls[some], targets[some], ids[some], wanted[some], 1)
        held_out[some] += more * wanted[some, :, None]
    v, remainder = (targets - held_out / splits[..., None]).swapaxes(0, 1)
    u, inflation = remainder + pilot * v, 1 / (1 - np.sqrt(dependence(noise, splits).prod(axis=1)))

    if crowded := shrinkage.is_crowded(len(values) - 2, ids.shape[1]):
        kept = (coefs != 0).all(axis=2).any(axis=1) | (np.arange(len(values) - 1) == 0)
        u, share = _unshrunk(controls, gram, kept, u, v)
        unpenalised = 1 / (1 - dependence(kept.sum(axis=1) / (ids.shape[1] * training.mean()), splits[:, 1]))
        inflation *= np.where(share > 0, np.maximum(1 / (1 - share), unpenalised / inflation.round(3)), 1)
    learned = (_squares(u) < _MOST_ERROR * _squares(y)) & (_squares(v) < _MOST_ERROR * _squares(d))
    return np.where(identified & learned, _solved(u, v, y - u, d - v, inflation.round(3), crowded), np.nan).T


def _pilot(controls: Floats, gram: Floats, y: Floats, d: Floats) -> tuple[Floats, Mask]:
    """The effect by least squares, and whether that leaves enough of both the treatment and the outcome."""
    pair = np.stack([y, d], axis=1)
    crossed = _products(controls, pair)
    (of_y, shared), (_, of_d) = (_products(pair, pair) - crossed.swapaxes(1, 2) @ slopes_from(gram, crossed)).T
    identified = (of_d > _LEAST_LEFT * _squares(d)) & (of_y - shared**2 / of_d > _LEAST_LEFT * _squares(y))
    return np.where(identified, shared / of_d, 0)[:, None], identified


def _unshrunk(controls: Floats, gram: Floats, kept: Mask, u: Floats, v: Floats) -> tuple[Floats, Floats]:
    """The outcome's residual after `shrinkage.correction` on each group's `kept` columns, and that share."""
    residuals, gram = np.stack([u, v], axis=1), np.where(kept[:, None] & kept[..., None], gram, np.eye(kept.shape[1]))
    crossed = _products(controls, residuals) * kept[..., None] * (kept.sum(axis=1) > 1)[:, None, None]
    line, share = shrinkage.correction(gram, crossed, _products(residuals, residuals))
    return u - (line[:, None] @ controls)[:, 0], share


def _solved(u: Floats, v: Floats, y_hat: Floats, d_hat: Floats, inflation: Any, crowded: bool) -> Floats:
    """The four numbers of each group, from its residuals and predictions. To the sandwich, a group is an estimate."""
    size, rows = _squares(v)[:, None], v.shape[1]
    estimate = (u * v).sum(axis=1, keepdims=True) / size
    error, leverage, sandwich = u - estimate * v, v**2 / size, Sandwich("auto", rows, inflation=inflation)
    batch = bare_batch(np.ones(rows), np.zeros(rows, np.uint64), np.empty((0, rows), np.uint64), np.arange(rows))
    covariance, dofs, skews = sandwich.solved(sandwich.meat(batch, Influence(v / size, error, lambda _: leverage)), 1)
    variance, bias = covariance.diagonal(), np.zeros(len(v))
    if crowded:
        four = np.array([error, v, y_hat - estimate * d_hat, d_hat])
        four -= four.mean(axis=2, keepdims=True)
        shared = np.einsum("agi,bgi->abg", four, four) / rows
        correlation = (leftovers.from_shrinkage(shared) / np.sqrt(shared[0, 0] * shared[1, 1])).round(5)
        bias = correlation * np.sqrt(_squares(error) / size[:, 0])
    sound = (_squares(leverage) < 1 / _FEWEST_EFFECTIVE) & (bias**2 < leftovers.NOTED**2 * variance)
    return np.where(sound, [estimate[:, 0], np.sqrt(variance + bias**2), dofs, skews], np.nan)


def _cross_fit(
    lasso: Lasso,
    training: Mask,
    seed: int,
    split: int,
    controls: Floats,
    targets: Floats,
    ids: Hashes,
    wanted: Mask,
    models: int,
) -> tuple[Floats, list[Floats]]:
    """The coefficients on one split, and each row's predictions by its own fold's model and those that follow it."""
    (groups, columns, rows), count = controls.shape, len(training)
    order = scramble(ids.ravel(), folds.salt(seed, split, 0)).reshape(ids.shape).argsort(axis=1)
    block, rank = (each[order.argsort(axis=1)] for each in folds.deal(np.arange(rows), count))
    cell = (np.arange(groups)[:, None] * count + block) * lasso.cv + rank % lasso.cv
    size = padded(columns + 2)
    cells = np.zeros((groups * count * lasso.cv, size, size))
    numbers, values = (
        np.ascontiguousarray(each.swapaxes(0, 1)).reshape(-1, ids.size) for each in (controls[:, 1:], targets)
    )
    products.cell_products(
        numbers, np.empty((0, ids.size), np.int32), np.empty(0, np.int64), values, np.arange(columns + 2),
        np.zeros(columns + 2), np.ones(ids.size), cell.ravel().astype(np.int32), cells,
    )  # fmt: skip
    products.mirror(cells)
    coefs = tuned_lassos(
        cells.reshape(groups, count, lasso.cv, size, size), columns - 1, rows, training, wanted, lasso.penalties
    )
    every = coefs @ controls[:, None]
    return coefs, [
        np.take_along_axis(every, (block[:, None, None] + step) % count, 2)[:, :, 0] for step in range(models)
    ]


def _products(left: Floats, right: Floats) -> Floats:
    return left @ right.swapaxes(1, 2)


def _squares(values: Floats) -> Floats:
    return np.einsum("...i,...i->...", values, values)
