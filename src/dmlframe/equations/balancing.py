"""Weights that balance the outcome's own prediction, where flexible learners made both.

A held-out row far out in the controls can get both a wild propensity and a wild residual, and their product then
decides the estimate. Its prediction is extreme too, so weights under which an arm matches the mean and the mean square
of the predictions cannot lean on it. They also give more weight to a tail that the arm reaches too seldom.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dmlframe.core.arrays import Floats, pseudo_inverse
from dmlframe.core.batches import Batch
from dmlframe.equations.contrasts import Contrast, Weights
from dmlframe.learners.task import Fitted

_LEAST, _MOST = 0.02, 4.0  # that a weight is multiplied by; a row must stay in its arm, and a tail may be out of reach


@dataclass(frozen=True, eq=False)
class _Balanced(Contrast):
    tilts: Mapping[int, Callable[[Batch], Floats]] = field(default_factory=dict)  # for some sides

    def _weights(self, batch: Batch) -> Weights:
        weights = self.unbalanced.weights(batch)
        arms = [arm * self.tilts[side](batch) if side in self.tilts else arm for side, arm in enumerate(weights.arms)]
        return weights._replace(arms=np.array(arms))


def balanced(contrast: Contrast, fits: Mapping[int, Fitted]) -> Contrast:
    """The contrast for one outcome, given its model on one or both sides."""
    curved = {side: fit for side, fit in fits.items() if fit.rivals is not None}
    if not curved or contrast.propensity.known or contrast.strata is not None:
        return contrast
    sample = next(iter(curved.values())).task.sample
    tilts = sample.sharing_passes(*(partial(_tilt, contrast, side, fit) for side, fit in curved.items()))
    same = replace(contrast, token=object(), origin=contrast)
    return _Balanced(**vars(same), tilts=dict(zip(curved, tilts, strict=True)))


def _tilt(contrast: Contrast, side: int, fit: Fitted) -> Callable[[Batch], Floats]:
    def powers(batch: Batch) -> Floats:
        return (fit.held_out(batch) - fit.task.target.centre) ** np.arange(3)[:, None]

    def summarise(batch: Batch) -> tuple[Floats, Floats]:
        weights = contrast.weights(batch)
        return imbalance(powers(batch), batch.weights * weights.arms[side], batch.weights * weights.focus)

    sums = fit.task.sample.reduce(summarise)
    return lambda batch: factors(powers(batch), *sums)


def imbalance(values: Floats, weights: Floats, wanted: Floats) -> tuple[Floats, Floats]:
    """The sums from which `factors` makes `weights` give the same totals of `values` as the `wanted` weights do."""
    return (values * weights) @ values.T, values @ (wanted - weights)


def factors(values: Floats, products: Floats, missing: Floats) -> Floats:
    """The least change in the weights, by chi-squared distance, that balances them (Deville and Särndal 1992)."""
    slopes = pseudo_inverse(products) @ missing
    return (1 + slopes @ values).clip(_LEAST, _MOST)
