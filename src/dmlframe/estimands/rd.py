"""The effect at the cutoff of a regression discontinuity."""

from __future__ import annotations

import datetime as dt
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Target
from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.design.roles import Roles
from dmlframe.equations import bandwidths
from dmlframe.equations.base import Check, Context, Equation, Nuisance, Own
from dmlframe.equations.cutoff import Cutoff, as_python
from dmlframe.equations.cutoff_controls import Adjustment
from dmlframe.equations.jump import Jump, Ratio
from dmlframe.equations.local_polynomial import Limit
from dmlframe.estimands.base import Estimand, Question
from dmlframe.inference.scores import Root
from dmlframe.inference.weak import Instrument

_FEWEST_FOR_A_PARABOLA = 3


@dataclass(frozen=True)
class RD(Estimand):
    """Treated minus untreated at the cutoff of a running variable, by a local line with robust bias correction.

    If the side of the cutoff does not fix the treatment, the design is fuzzy, and the effect is that on the compliers.

    Args:
        running: The column or expression that decides treatment: numbers, dates or times.
        cutoff: Its value at which treatment changes. Either side may be the treated one.
        bandwidth: How far from the cutoff rows are used; for dates, in days or as a `timedelta`. By default it
            minimises the mean squared error.
    """

    running: Any
    cutoff: float | dt.date | dt.time | dt.timedelta = 0
    bandwidth: float | dt.timedelta | None = None

    name, title, treatment = "rd", "RD", "regressors"
    roles, streams, randomised = ("running",), False, True

    def __post_init__(self) -> None:
        cutoff, bandwidth = as_python(self.cutoff), as_python(self.bandwidth)
        if not (_is_finite(cutoff) or (isinstance(cutoff, (dt.date, dt.time, dt.timedelta)) and cutoff == cutoff)):
            raise DMLError(f"cutoff= must be one number, date or time, not {self.cutoff!r}.")
        length = bandwidth.total_seconds() if isinstance(bandwidth, dt.timedelta) else bandwidth
        if length is not None and not (_is_finite(length) and length > 0):
            raise DMLError(f"bandwidth= must be a number or a timedelta above 0, or None, not {self.bandwidth!r}.")
        vars(self).update(cutoff=cutoff, bandwidth=bandwidth)

    def objection(self, method: str, roles: Roles) -> str | None:
        if roles.absorb:
            raise DMLError("RD takes no absorb=, since the cutoff alone identifies the effect. List the column in x=.")
        if method in ("dml2", "unadjusted"):
            return None
        return f"RD takes method='dml2' or 'unadjusted', not {method!r}. For a linear adjustment, pass learner='ols'."

    def refusal(self, question: Question) -> str | None:
        if question == "sensitivity":
            return "RD assumes no list of confounders, so sensitivity does not apply. Try other values of bandwidth=."
        return "RD gives one effect, at the cutoff, and none for each row. To see how it varies, fit groups with by=."

    def equations(self, context: Context) -> list[Equation]:
        design = context.design
        if context.propensity is not None:
            raise DMLError("RD takes no propensity=, since the cutoff decides who is treated. Leave it out.")
        part, *others = design.treatments
        if others or len(part.targets) > 1:
            raise InapplicableError(
                f"RD needs one treatment that is a number or has two arms, and {part.name!r} is not. "
                "One cutoff cannot tell several effects apart: merge the arms, or fit each treatment alone."
            )
        doses = design.joined(part.targets[0].observed)
        cutoff = Cutoff.of(context, self.cutoff, part.name, doses)
        given = self._checked_bandwidth(cutoff)
        adjusts = context.method != "unadjusted" and design.controls.layout.width > 0
        adjustment = Adjustment.of(context, cutoff, given) if adjusts else None
        treatment = _Variable.of(cutoff, adjustment, "d", part.targets[0], doses)

        def equation(target: Target) -> Equation:
            outcome = _Variable.of(cutoff, adjustment, "y", target, design.joined(target.observed))
            limits = _limits(context, cutoff, given, outcome)
            return _equation(context, cutoff, limits, outcome, treatment, adjustment.alerts if adjustment else ())

        return design.sample.each(equation, design.outcomes)

    def _checked_bandwidth(self, cutoff: Cutoff) -> float | None:
        """The caller's bandwidth, if there is one. Either way the running variable must have enough values."""
        coarse = "A trend needs 3 on each side. To compare neighbouring values, keep their rows and use estimand='ate'."
        cutoff.check_values(_FEWEST_FOR_A_PARABOLA, math.inf, coarse)
        if self.bandwidth is None:
            remedy = (
                f"Choosing a bandwidth needs {bandwidths.FEWEST_VALUES} on each side. "
                "Pass a bandwidth= within which the outcome is close to a parabola."
            )
            cutoff.check_values(bandwidths.FEWEST_VALUES, math.inf, remedy)
            return None
        given = cutoff.axis.length(self.bandwidth)
        cutoff.check_values(_FEWEST_FOR_A_PARABOLA, given, "A trend needs 3 on each side: widen bandwidth=.")
        return given


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True, eq=False)
class _Variable:
    """An outcome or the treatment, on each side of the cutoff."""

    target: Target
    observed: list[Floats]
    adjusted: list[Floats]
    nuisances: list[Nuisance]

    @staticmethod
    def of(cutoff: Cutoff, adjustment: Adjustment | None, role: str, target: Target, values: Floats) -> _Variable:
        observed = cutoff.divided(values)
        adjusted, nuisances = adjustment.adjusted(role, target, observed) if adjustment else (observed, [])
        return _Variable(target, observed, adjusted, nuisances)

    def fixed_by_side(self, limits: Sequence[Limit]) -> bool:
        return not any(np.ptp(own[: limit.rows]) for limit, own in zip(limits, self.observed, strict=True))


def _limits(context: Context, cutoff: Cutoff, given: float | None, outcome: _Variable) -> list[Limit]:
    """In a fuzzy design too, the outcome alone sets the bandwidths: a ratio with a weak first stage would not."""
    widths = (given, given) if given else bandwidths.optimal(cutoff.sides, outcome.adjusted)
    if not given and context.score == "auto" and (wider := bandwidths.for_coarse(cutoff.sides, max(widths))):
        return [Limit.of_polynomial(side, wider, 4) for side in cutoff.sides]
    return [Limit.of_line(side, *widths) for side in cutoff.sides]


def _equation(
    context: Context,
    cutoff: Cutoff,
    limits: list[Limit],
    outcome: _Variable,
    treatment: _Variable,
    alerts: tuple[str, ...],
) -> Equation:
    (part,), sharp = context.design.treatments, treatment.fixed_by_side(limits)
    bandwidth, bias_bandwidth = limits[0].local.bandwidth, limits[0].noisy.bandwidth
    below, above = (limit.local.rows for limit in limits)
    near = f"within {max(bandwidth, bias_bandwidth):.4g} of the cutoff"
    uptake = Jump.of(limits, treatment.observed if sharp else treatment.adjusted)
    if not uptake.corrected:
        raise InapplicableError(
            f"{part.name!r} does not jump: it is the same on both sides {near} {cutoff.axis.text(cutoff.place)}. "
            f"Check cutoff=, and that {cutoff.axis.name!r} decides treatment."
        )
    ratio, withheld = Ratio.of(limits, Jump.of(limits, outcome.adjusted), uptake), cutoff.shortfall(bandwidth)
    if outcome.fixed_by_side(limits):
        withheld = f"{outcome.target.name!r} varies on neither side {near}, so its noise is unknown."
    name, remarks, verdicts = cutoff.axis.name, cutoff.remarks, [(0.0, alert) for alert in alerts]
    if limits[0].local is limits[0].noisy:
        remarks += (
            f"{name!r} has few values near the cutoff, so the fit is a local quartic. bandwidth= gives a line.",
        )
    elif context.score == context.vcov == "auto" and (shift := ratio.leftover()):
        remarks += (f"A local cubic would move the estimate by {shift:.2g}, and the error allows for that.",)
        verdicts.append((shift, ""))
    if context.score == context.vcov == "auto" and not context.design.clusters and (shift := ratio.shared_shocks()):
        remarks += (
            f"Rows with the same {name!r} are alike, and the error allows for that. If they are units, pass cluster=.",
        )
        verdicts.append((shift, ""))
    sides = cutoff.sides
    if not all(side.distance[0] for side in sides) and max(
        side.count_values(bandwidth) for side in sides
    ) < bandwidths.FEW_VALUES < min(below, above):
        remarks += (f"If {name!r} is rounded down, as an age is, pass a cutoff half a step lower.",)
    shown = [outcome] if sharp else [outcome, treatment]
    nuisances = {role: each.nuisances for role, each in zip("yd", shown, strict=False) if each.nuisances}

    def offers(root: Root, coefficient: int) -> dict[str, Any]:
        facts = {"bandwidth": bandwidth, "bias_bandwidth": bias_bandwidth, "n_below": below, "n_above": above}
        settings = {"treatment_jump": uptake.corrected, "vcov": context.vcov}
        if context.vcov == "auto":
            settings["vcov"] = f"{'HC2' if context.design.clusters else 'nearest neighbours'}, effective dof"
        pictures = [(each.target.name, bool(each.nuisances), _picture(limits, each.adjusted)) for each in shown]
        return {"facts": facts | settings, "discontinuity": (cutoff.axis, cutoff.place, bandwidth, pictures)}

    return Equation(
        outcome.target,
        [context.labels(part, part.contrasts[0])],
        ratio.score(cutoff),
        context.folds if nuisances else context.folds.whole,
        instrument=None if sharp else Instrument(),
        checks=[Check.known(*verdict) for verdict in verdicts],
        offers=offers,
        own=Own(below + above, withheld, remarks, nuisances=nuisances, corrected=True),
    )


def _picture(limits: Sequence[Limit], values: Sequence[Floats]) -> list[tuple[Floats, Floats]]:
    """For each side: the distance, weight and value of the rows within two bandwidths, and the fitted curve."""
    found = []
    for limit, own in zip(limits, values, strict=True):
        side, rows = limit.side, limit.side.count(2 * limit.local.bandwidth)
        found.append((np.array([side.distance[:rows], side.weights[:rows], own[:rows]]), limit.coefficients(own)))
    return found
