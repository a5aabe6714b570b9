"""The local average treatment effect."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import DMLError
from dmlframe.equations import average
from dmlframe.equations.arms import Arms, uptakes_of
from dmlframe.equations.base import Context, Equation
from dmlframe.estimands.base import Estimand
from dmlframe.inference.scores import Terms
from dmlframe.inference.weak import Instrument


@dataclass(frozen=True)
class LATE(Estimand):
    """The mean effect on compliers: those who take the treatment if, and only if, a 0/1 instrument offers it."""

    name, title, treatment, instruments = "late", "LATE", "arms", "required"
    answers = ("subsets", "projection")
    takes_means = True

    def equations(self, context: Context) -> list[Equation]:
        design, treatment = context.plain, average.treatment_with_arms(context, self.label)
        if len(treatment.arms) != 2 or [len(part.arms) for part in design.instruments] != [2]:
            raise DMLError(
                "estimand='late' needs a two-valued treatment and one two-valued instrument. Use estimand='coef'."
            )
        arms = Arms.of(context, "z", design.instruments[0])
        (taken,), (contrast,) = treatment.targets, arms.contrasts
        uptakes = uptakes_of(arms, taken)

        def equation(outcome: Target) -> Equation:
            fits = arms.fits("y", outcome)

            def terms(batch: Batch) -> Terms:
                compliance = average.effect(uptakes, contrast, batch)[None] / taken.scale
                return Terms(average.effect(fits, contrast, batch), compliance, average.ones(batch))

            used = {"y": fits, "d": uptakes, "z": contrast.propensity.fits}
            return replace(average.equation(context, contrast, fits, terms), fits=used, instrument=Instrument())

        return [equation(outcome) for outcome in design.outcomes]
