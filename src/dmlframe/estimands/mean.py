"""The mean outcome under each arm."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dmlframe.core.batches import Batch, Target
from dmlframe.design.build import Treatment
from dmlframe.design.roles import Roles
from dmlframe.equations import average
from dmlframe.equations.arms import Arms
from dmlframe.equations.balancing import balanced
from dmlframe.equations.base import Context, Equation
from dmlframe.estimands.base import Estimand
from dmlframe.inference.scores import Score, Terms
from dmlframe.learners.task import Fitted


@dataclass(frozen=True)
class Mean(Estimand):
    """The mean outcome had every row been in an arm, for each arm. `contrast` names the arm."""

    name, title, treatment = "mean", "Mean", "arms"
    answers, is_effect = ("subsets", "projection"), False
    takes_means = True

    def equations(self, context: Context) -> list[Equation]:
        part = average.treatment_with_arms(context, self.label)
        if context.method == "unadjusted":
            return [
                _plain(context, part, arm, each) for each in context.plain.outcomes for arm in range(len(part.arms))
            ]
        arms = Arms.of(context, "d", part)
        models = [arms.fits("y", outcome) for outcome in context.plain.outcomes]
        return [_equation(context, arms, arm, fit) for fits in models for arm, fit in enumerate(fits)]

    def objection(self, method: str, roles: Roles) -> str | None:
        return None if method == "unadjusted" else super().objection(method, roles)


def _plain(context: Context, part: Treatment, arm: int, outcome: Target) -> Equation:
    def terms(batch: Batch) -> Terms:
        members = part.members((arm,), batch).astype(float)
        return Terms(outcome.observed(batch) * members[0], members, members)

    labels = {"term": part.name, "contrast": part.arms[arm]}
    return Equation(outcome, [labels], Score(terms), context.folds.whole, arms=(arm,))


def _equation(context: Context, arms: Arms, arm: int, fit: Fitted) -> Equation:
    side = min(arm, 1)
    contrast = balanced(arms.contrasts[max(arm - 1, 0)], {side: fit})

    def terms(batch: Batch) -> Terms:
        # Every row's prediction counts, also in an absorbed level that lacks the arm: only differences can skip it.
        signal = fit.predicted(batch) + contrast.weights(batch).arms[side] * fit.residual(batch)
        return Terms(signal, average.ones(batch), average.ones(batch))

    labels = {"term": arms.part.name, "contrast": arms.part.arms[arm]}
    return replace(average.equation(context, contrast, [fit], terms, sides=(side,)), labels=[labels])
