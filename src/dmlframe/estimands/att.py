"""The average treatment effect on the treated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import DMLError
from dmlframe.equations import average
from dmlframe.equations.arms import Arms
from dmlframe.equations.balancing import balanced
from dmlframe.equations.base import Context, Equation
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.experiments import adjusted
from dmlframe.estimands.average import AverageEffect
from dmlframe.inference.scores import Noise, Root, Terms
from dmlframe.learners.task import Fitted


@dataclass(frozen=True)
class ATT(AverageEffect):
    """The mean effect of each arm on its own rows. It needs counterparts only for those rows.

    It takes `scale`, `denominator`, `trim`, `sample` and `response_instrument`, which `AverageEffect` describes.
    """

    name, title, treated_only = "att", "ATT", True
    answers = ("subsets", "projection", "sensitivity")

    def differences(self, arms: Arms, target: Target) -> list[Equation]:
        (fit,) = arms.fits("y", target, [0])
        contrasts = [balanced(each, {0: fit}) for each in arms.contrasts]
        found = [(each, _equation(arms.whole, arms, each, fit)) for each in contrasts]
        return [_on_sample(arms, *pair) if self.sample else pair[1] for pair in found]


def _equation(context: Context, arms: Arms, contrast: Contrast, learned: Fitted) -> Equation:
    (fit,), leverage = adjusted(context, contrast, [learned])
    outcome = fit.task.target

    def terms(batch: Batch) -> Terms:
        controls, treated = contrast.weights(batch).arms
        return Terms((treated - controls) * fit.residual(batch), treated[None], average.ones(batch))

    def untreated(batch: Batch) -> Floats:
        return contrast.weights(batch).arms[1] * outcome.observed(batch) - terms(batch).outcome

    def offers(root: Root) -> dict[str, Any]:
        try:  # the estimate has no need of the treated arm's outcome model, but the sensitivity bounds do
            treated = [] if contrast.strata else arms.fits("y", outcome, [contrast.arm])
        except DMLError as error:
            return {"riesz": error}
        return {"riesz": average.riesz(contrast, [fit, *treated], root, context.design.rows)}

    return average.equation(context, contrast, [fit], terms, leverage, offers, untreated=untreated)


def _on_sample(arms: Arms, contrast: Contrast, equation: Equation) -> Equation:
    """The error is then the noise in what the treated would have had untreated, less that in their counterparts.

    The first is never seen. It is taken to be as large as the treated rows' own noise or as their counterparts',
    whichever is larger, which also covers the mean effect given the controls.
    """
    (reference,), own = equation.fits["y"], arms.rough_fit("y", equation.outcome, contrast.arm)

    def residuals(batch: Batch) -> Floats:
        return (contrast.weights(batch).arms > 0) * np.array([reference.residual(batch), own.residual(batch)])

    def sums(batch: Batch) -> Floats:
        weights = contrast.weights(batch).arms * batch.weights
        return np.array([weights.sum(axis=1), (weights * residuals(batch) ** 2).sum(axis=1)])

    mass, squares = arms.context.work.sample.reduce(sums)
    untreated, treated = squares / mass
    factor = max(untreated / treated, 1) ** 0.5 if treated > 1e-6 * untreated else 0.0

    def noise(batch: Batch) -> Noise:
        weights, (first, second) = contrast.weights(batch).arms, residuals(batch)
        # Where the treated all have one outcome there is no noise to scale, so their counterparts' stands in.
        second = factor * second if factor else (weights[1] > 0) * untreated**0.5
        return Noise(np.diff(weights, axis=0), first + second)

    return average.conditional(replace(equation, score=replace(equation.score, noise=noise)))
