"""Taking the lassos' shrinkage out of a partially linear estimate.

A lasso leaves a little of each control that it keeps in its residual. Where the same controls move the treatment and
the outcome, the product of the two leftovers is a bias. Regressing one residual on the other *and on those controls*
removes it: this is the second-order term of Robins, Li, Tchetgen Tchetgen and van der Vaart (2008), on the lassos'
own columns. It is written as a change to the outcome's predictions, so that the residuals alone give the estimate.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Block, Layout
from dmlframe.core.moments import slopes_from, totals
from dmlframe.learners.linear_model import LinearModel, Solution
from dmlframe.learners.steadiness import as_steady_as, inflation, least_squares_inflation
from dmlframe.learners.task import Fitted, Sum

_MOST_COLUMNS = 1000


def is_crowded(width: int, units: Any) -> Any:
    """Whether shrinkage can matter: its bias is of the order of columns/units, and a standard error 1/√units."""
    return 2 * width**2 >= units


def unshrunk(outcome: Fitted, treatments: Sequence[Fitted]) -> Fitted:
    """The outcome's fit, moved along the lines in the controls that are left in the treatments' residuals."""
    task, fits = outcome.task, [outcome, *treatments]
    # A column that only some folds keep was chosen for its noise.
    agreed = [fit.kept.all(axis=0) for fit in fits if fit.kept is not None]
    if len(agreed) < len(fits) or task.folds.count == 1 or not is_crowded(task.features.layout.width, task.units):
        return outcome
    columns = np.flatnonzero(np.append(True, np.any(agreed, axis=0)))
    if not 1 < len(columns) <= min(task.units / 2, _MOST_COLUMNS):
        return outcome
    features, whole = task.features, task.whole()

    def summarise(batch: Batch) -> tuple[Floats, Floats]:
        residuals = np.array([fit.unscaled_residual(batch) for fit in fits])
        weighted = residuals * batch.weights
        return weighted @ residuals.T, _column_sums(features.layout, features.block(batch), weighted)[columns]

    products, crossed = task.sample.reduce(summarise)
    coefs = np.zeros(1 + features.layout.width)
    controls = totals(task.moments()[0].gram(whole.folds.training[0]), columns)[:, columns]
    coefs[columns], share = correction(controls, crossed, products)
    if not share:
        return outcome
    line = LinearModel(task, [Solution(coefs)] * task.folds.count, logistic=False, selects=False)
    moved = Sum(task, [(1.0, outcome), (1.0, line)])
    # That share of the treatment's residual no longer counts, and shrinkage no longer calms the columns' noise.
    unpenalised = least_squares_inflation(outcome, len(columns)) / inflation([outcome], treatments)
    moved.widening = max(1 / (1 - float(share)), unpenalised)
    return as_steady_as(outcome, moved)


def correction(controls: Floats, crossed: Floats, products: Floats) -> tuple[Floats, Floats]:
    """The line to add to the outcome's fit, and the most of a treatment's residual that the controls explain.

    It takes the controls' products with each other and with the residuals, and the residuals' own, the outcome's first.
    Any leading axes are separate problems. Where nothing should be added, both are zero.
    """
    lines = slopes_from(controls, crossed)
    explained = crossed.swapaxes(-1, -2) @ lines
    left, own = products - explained, explained[..., 1:, 1:]
    share = (own.diagonal(0, -1, -2) / np.maximum(products.diagonal(0, -1, -2)[..., 1:], 1e-300)).max(axis=-1)
    # A treatment that the controls all but explain is refused later, and one that they do not touch needs nothing.
    due = (share > 1e-9) & (share < 0.75)
    effects = slopes_from(np.where(due[..., None, None], left, np.eye(left.shape[-1]))[..., 1:, 1:], left[..., 1:, :1])
    line = lines[..., 1:] @ slopes_from(own, explained[..., 1:, :1] - own @ effects)
    return np.where(due[..., None], line[..., 0], 0), share * due


def _column_sums(layout: Layout, block: Block, values: Floats) -> Floats:
    """The products of the constant and each centred column with each row of `values`."""
    levels = [
        np.array([np.bincount(codes, row, size) for row in values]).T
        for codes, size in zip(block.codes, layout.sizes, strict=True)
    ]
    return np.concatenate([values.sum(axis=1)[None], (block.numbers - layout.centre[:, None]) @ values.T, *levels])
