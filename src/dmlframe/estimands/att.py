"""The average treatment effect on the treated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.estimands.base import Estimand
from dmlframe.inference.scores import Root, Terms
from dmlframe.learners.task import Fitted
from dmlframe.models import average
from dmlframe.models.arms import Arms
from dmlframe.models.base import Context, Equation
from dmlframe.models.contrasts import Contrast
from dmlframe.models.experiments import adjusted


@dataclass(frozen=True)
class ATT(Estimand):
    """The mean effect of each arm on its own rows. It needs counterparts only for those rows."""

    name, title, treatment = "att", "ATT", "arms"
    answers = ("subsets", "sensitivity")

    def equations(self, context: Context) -> list[Equation]:
        arms = Arms.of(context, "d", average.treatment_with_arms(context, self.label), treated_only=True)
        models = [arms.fits("y", outcome, [0])[0] for outcome in context.plain.outcomes]
        return [_equation(context, arms, contrast, fit) for fit in models for contrast in arms.contrasts]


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
