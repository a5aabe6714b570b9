"""The average treatment effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.batches import Batch, Target
from dmlframe.equations import average
from dmlframe.equations.arms import Arms
from dmlframe.equations.balancing import balanced
from dmlframe.equations.base import Context, Equation
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.experiments import adjusted
from dmlframe.estimands.average import AverageEffect
from dmlframe.inference.scores import Root, Terms
from dmlframe.learners.task import Fitted


@dataclass(frozen=True)
class ATE(AverageEffect):
    """The mean effect over all rows of each arm against the reference arm, by the doubly robust (AIPW) score.

    It takes `scale`, `denominator`, `trim`, `sample` and `response_instrument`, which `AverageEffect` describes.
    """

    name, title, treated_only = "ate", "ATE", False
    answers = ("subsets", "projection", "signal", "policy", "sensitivity")

    def differences(self, arms: Arms, target: Target) -> list[Equation]:
        fits = arms.fits("y", target)
        found = [_equation(arms.whole, each, [fits[0], fits[each.arm]]) for each in arms.contrasts]
        return list(map(average.conditional, found)) if self.sample else found


def _equation(context: Context, contrast: Contrast, learned: Sequence[Fitted]) -> Equation:
    fits, leverage = adjusted(context, contrast, learned)
    contrast = balanced(contrast, dict(enumerate(fits)))

    def terms(batch: Batch) -> Terms:
        ones, scale = average.ones(batch), contrast.weights(batch).scale
        return Terms(average.effect(fits, contrast, batch), ones * scale if np.ndim(scale) else ones, ones)

    def offers(root: Root) -> dict[str, Any]:
        return {"riesz": average.riesz(contrast, fits, root, context.design.rows), "precision": contrast.precision}

    untreated = partial(average.potential_outcome, fits[0], contrast, 0)
    return average.equation(context, contrast, fits, terms, leverage, offers, untreated=untreated)
