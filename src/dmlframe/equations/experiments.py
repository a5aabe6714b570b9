"""A last regression adjustment, on all the rows, for an experiment.

A held-out row with an extreme control is predicted badly, and with a long-tailed outcome a few such rows decide the
estimate. Least squares fits them in sample, which is safe where the arms were drawn by a known chance. So the outcome
is regressed once more on its cross-fitted prediction and the controls, and the default keeps what least squares gains.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmlframe.core.arrays import Floats, pseudo_inverse
from dmlframe.core.batches import Batch
from dmlframe.equations.base import Context, RowValues
from dmlframe.equations.contrasts import Contrast
from dmlframe.learners.auto import Auto
from dmlframe.learners.steadiness import as_steady_as
from dmlframe.learners.task import Fitted, Known, Sum

_ROWS_FOR_EACH, _MOST_CONTROLS = 50, 20


def adjusted(context: Context, contrast: Contrast, fits: Sequence[Fitted]) -> tuple[Sequence[Fitted], RowValues | None]:
    """The outcome's fits in one or both arms with the adjustment added, and each row's leverage in it.

    Only the default learner and score get it, and only where the propensity is known.
    """
    defaults = context.score == "auto" and isinstance(context.learners.y, Auto) and context.within is None
    if not (defaults and contrast.propensity.known):
        return fits, None
    controls, target = context.plain.controls, fits[0].task.target
    numbers = len(controls.layout.names)
    count = numbers if numbers <= min(context.design.rows / _ROWS_FOR_EACH, _MOST_CONTROLS) else 0

    def columns(batch: Batch) -> tuple[Floats, Floats, Floats]:
        """The regressors, of which the first two are the arms; what the prediction leaves; and the weights."""
        members, chances = contrast.weights(batch).arms > 0, contrast.pair(batch)
        # The score depends on the two arms' models only through this mixture.
        mixture = (chances[1] * fits[0].held_out(batch) + chances[0] * fits[-1].held_out(batch)) / chances.sum(axis=0)
        centred = controls.block(batch).numbers[:count] - controls.layout.centre[:count, None]
        regressors: Floats = np.concatenate([members, mixture[None] - target.centre, centred])
        return regressors, target.values(batch) - mixture, batch.weights * members.any(axis=0)

    def summarise(batch: Batch) -> tuple[Floats, Floats]:
        regressors, left, weights = columns(batch)
        return (regressors * weights) @ regressors.T, (regressors * weights) @ left

    products, crossed = context.work.sample.reduce(summarise)
    inverse = pseudo_inverse(products)
    slopes = (inverse @ crossed)[2:]
    centre = products[:2, 2:].sum(axis=0) / products[:2, :2].sum()

    def adjustment(batch: Batch) -> Floats:
        return slopes @ (columns(batch)[0][2:] - centre[:, None])

    def leverage(batch: Batch) -> Floats:
        regressors, _, weights = columns(batch)
        of_arms = (regressors[:2] / products.diagonal()[:2, None]).sum(axis=0)  # which the score counts itself
        return weights * (np.einsum("ki,ki->i", inverse @ regressors, regressors) - of_arms)

    finished = [as_steady_as(fit, Sum(fit.task, [(1.0, fit), (1.0, Known(fit.task, adjustment))])) for fit in fits]
    for fit in finished:
        fit.judged = False  # the adjustment serves the two arms' mixture, and may predict one arm badly
    return finished, leverage
