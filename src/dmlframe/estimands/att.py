"""The average treatment effect on the treated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError, check_flag
from dmlframe.equations import average
from dmlframe.equations.arms import Arms
from dmlframe.equations.balancing import balanced
from dmlframe.equations.base import Context, Equation
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.experiments import adjusted
from dmlframe.estimands.base import Estimand
from dmlframe.inference.scores import Noise, Root, Terms
from dmlframe.learners.task import Fitted


@dataclass(frozen=True)
class ATT(Estimand):
    """The mean effect of each arm on its own rows. It needs counterparts only for those rows.

    Args:
        sample: Whether it is the effect on these very treated rows (the SATT), and not on a population that they were
            drawn from. The estimate is the same, and the interval is shorter the more the effect varies.
    """

    sample: bool = False

    name, title, treatment = "att", "ATT", "arms"
    answers = ("subsets", "projection", "sensitivity")
    takes_means = True

    def __post_init__(self) -> None:
        check_flag("sample", self.sample)

    def equations(self, context: Context) -> list[Equation]:
        arms = Arms.of(context, "d", average.treatment_with_arms(context, self.label), treated_only=True)
        models = [arms.fits("y", outcome, [0])[0] for outcome in context.plain.outcomes]
        pairs = [(balanced(each, {0: fit}), fit) for fit in models for each in arms.contrasts]
        found = [(each, _equation(context, arms, each, fit)) for each, fit in pairs]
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
            return {"untreated": untreated, "riesz": error}
        return {"untreated": untreated, "riesz": average.riesz(contrast, [fit, *treated], root, context.design.rows)}

    return average.equation(context, contrast, [fit], terms, leverage, offers)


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
