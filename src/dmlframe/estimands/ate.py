"""The average treatment effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dmlframe.core.batches import Batch
from dmlframe.core.errors import check_flag
from dmlframe.equations import average
from dmlframe.equations.arms import Arms
from dmlframe.equations.balancing import balanced
from dmlframe.equations.base import Context, Equation
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.experiments import adjusted
from dmlframe.estimands.base import Estimand, Question
from dmlframe.inference.scores import Root, Terms
from dmlframe.learners.task import Fitted


@dataclass(frozen=True)
class ATE(Estimand):
    """The mean effect over all rows of each arm against the reference arm, by the doubly robust (AIPW) score.

    Args:
        sample: Whether it is the effect on these very rows (the SATE), and not on a population that they were drawn
            from. The estimate is the same, and the interval is shorter the more the effect varies.
    """

    sample: bool = False

    name, title, treatment = "ate", "ATE", "arms"
    answers = ("subsets", "projection", "signal", "policy", "sensitivity")
    takes_means = True

    def __post_init__(self) -> None:
        check_flag("sample", self.sample)

    def can_answer(self, question: Question) -> bool:
        """Learned effects and policies are for rows to come."""
        return question in (("subsets", "projection", "sensitivity") if self.sample else self.answers)

    def equations(self, context: Context) -> list[Equation]:
        arms = Arms.of(context, "d", average.treatment_with_arms(context, self.label))
        models = [arms.fits("y", outcome) for outcome in context.plain.outcomes]
        found = [_equation(context, each, [fits[0], fits[each.arm]]) for fits in models for each in arms.contrasts]
        return list(map(average.conditional, found)) if self.sample else found


def _equation(context: Context, contrast: Contrast, learned: Sequence[Fitted]) -> Equation:
    fits, leverage = adjusted(context, contrast, learned)
    contrast = balanced(contrast, dict(enumerate(fits)))

    def terms(batch: Batch) -> Terms:
        ones = average.ones(batch)
        return Terms(average.effect(fits, contrast, batch), ones * contrast.weights(batch).scale, ones)

    def offers(root: Root) -> dict[str, Any]:
        return {
            "untreated": partial(average.potential_outcome, fits[0], contrast, 0),
            "riesz": average.riesz(contrast, fits, root, context.design.rows),
            "precision": contrast.precision,
        }

    return average.equation(context, contrast, fits, terms, leverage, offers)
