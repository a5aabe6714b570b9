"""The options that the average effect on everybody and that on the treated share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from dmlframe.core.batches import Target
from dmlframe.core.errors import DMLError, check_flag, check_number, one_of
from dmlframe.design.build import Treatment
from dmlframe.design.roles import Columns, Roles
from dmlframe.equations import scales
from dmlframe.equations.arms import Arms
from dmlframe.equations.average import treatment_with_arms
from dmlframe.equations.base import Context, Equation
from dmlframe.estimands.base import Estimand, Question

ScaleName = Literal["difference", "lift", "ratio", "odds_ratio"]


@dataclass(frozen=True)
class AverageEffect(Estimand):
    """The options of `ATE` and `ATT`.

    Args:
        scale: How the arms' means are compared: their `difference`, their `ratio` (for a 0/1 outcome, the risk ratio),
            the `lift`, which is that ratio less 1, or their `odds_ratio`.
        denominator: A column that makes the metric a ratio of sums, such as revenue per session.
        trim: Leaves out the rows whose propensity for an arm is below this bound. `"optimal"` chooses the bound
            that gives the shortest interval. The note says which rows the result then describes.
        sample: Whether it is the effect on these very rows, and not on a population that they were drawn from. The
            estimate is the same, and the interval is shorter the more the effect varies.
        response_instrument: A column that moves whether the outcome is observed, but not the outcome. Rows with a
            missing outcome then stay, and need not be missing at random.
    """

    scale: ScaleName = "difference"
    denominator: Columns = None
    trim: float | Literal["optimal"] | None = None
    sample: bool = False
    response_instrument: Columns = None

    treatment, takes_means, optional_roles = "arms", True, ("denominator", "response_instrument")
    treated_only: ClassVar[bool]

    def __post_init__(self) -> None:
        one_of("scale", self.scale, get_args(ScaleName))
        check_flag("sample", self.sample)
        if isinstance(self.trim, str):
            one_of("trim=", self.trim, ("optimal",))
        else:
            check_number("trim", self.trim, 0, 0.49, optional=True)
        if self.response_instrument is not None and self._compares_levels:
            raise DMLError(
                "response_instrument= tells the difference between the arms, but not their levels, "
                "so it takes no scale= or denominator=."
            )

    @abstractmethod
    def differences(self, arms: Arms, target: Target) -> list[Equation]:
        """The equation for the difference in a target, for each contrast."""

    def equations(self, context: Context) -> list[Equation]:
        design, part = context.plain, treatment_with_arms(context, self.label)
        outcomes = [each for each in design.outcomes if each.name != self.denominator]  # over itself it is always 1
        contrasts = range(1, len(part.arms))
        if context.method == "unadjusted":
            pairs = [(outcome, arm) for outcome in outcomes for arm in contrasts]
            return [scales.unadjusted(context, self._scale(part, *pair), part, *pair) for pair in pairs]
        arms = Arms.of(context, "d", part, self.treated_only, self.trim)
        found = [self.differences(arms, outcome) for outcome in outcomes]
        if not self._compares_levels:
            return [each for own in found for each in own]
        below = self.differences(arms, design.denominator) if design.denominator and outcomes else None
        return [
            scales.rescaled(context, self._scale(part, each.outcome, arm), each, below[arm - 1] if below else None)
            for own in found
            for arm, each in enumerate(own, 1)
        ]

    def _scale(self, part: Treatment, outcome: Target, arm: int) -> scales.Scale:
        denominator: Any = self.denominator
        unseen_noise = self.sample and self.treated_only
        return scales.Scale(self.scale, outcome.name, denominator, part.titles((0, arm)), unseen_noise)

    @property
    def _compares_levels(self) -> bool:
        return self.in_logs or self.denominator is not None

    @property
    def in_logs(self) -> bool:
        return self.scale != "difference"

    def reported(self, values: Any) -> Any:
        if not self.in_logs:
            return values
        with np.errstate(over="ignore"):
            return np.expm1(values) if self.scale == "lift" else np.exp(values)

    def under(self, method: str) -> Estimand:
        return replace(self, trim=None, sample=False, response_instrument=None) if method == "unadjusted" else self

    def objection(self, method: str, roles: Roles) -> str | None:
        if roles.y == (self.denominator,):
            return f"{self.denominator!r} is both the outcome and its denominator."
        return None if method == "unadjusted" else super().objection(method, roles)

    def can_answer(self, question: Question) -> bool:
        """Learned effects and policies are for any rows to come, and all but subsets need a plain difference."""
        if self._compares_levels:
            return question == "subsets"
        if self.response_instrument is not None:
            return question in ("subsets", "projection")
        return question in self.answers and not ((self.sample or self.trim) and question in ("signal", "policy"))
