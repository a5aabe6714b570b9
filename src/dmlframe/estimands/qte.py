"""Quantile treatment effects, and effects on the mean of the upper tail."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import DMLError, InapplicableError, check_flag
from dmlframe.core.summing import TOGETHER, Summing
from dmlframe.design.roles import Roles
from dmlframe.equations import average
from dmlframe.equations.arms import Arms, arms_of, uptakes_of
from dmlframe.equations.base import Check, Context, Equation, Own
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.potential import Potential
from dmlframe.equations.quantiles import FEWEST_BEYOND, Linearised, quantiles, tail_means
from dmlframe.equations.thresholds import Localised
from dmlframe.estimands.base import Estimand
from dmlframe.inference.scores import Score, Sums, Terms
from dmlframe.inference.weak import STRONG
from dmlframe.learners.steadiness import as_steady_as
from dmlframe.learners.task import Fitted, Known


@dataclass(frozen=True)
class QTE(Estimand):
    """Each arm's quantiles less the reference arm's, had everybody been in that arm, by localised DML.

    With a two-valued instrument in `z`, they are the compliers' quantiles.

    Args:
        quantiles: One level or several, each strictly between 0 and 1.
        tail: Whether to compare the means of the outcomes above each quantile (the conditional value at risk).
    """

    quantiles: float | Sequence[float] = (0.1, 0.25, 0.5, 0.75, 0.9)
    tail: bool = False

    name, title, treatment, instruments = "qte", "QTE", "arms", "optional"
    streams = False  # a quantile is no sum

    def __post_init__(self) -> None:
        check_flag("tail", self.tail)
        given: Any = self.quantiles
        several = isinstance(given, Iterable) and getattr(given, "shape", None) != ()
        levels = list(given) if several else [given]
        if not levels or not all(isinstance(level, numbers.Real) and 0 < float(level) < 1 for level in levels):
            raise DMLError(f"quantiles= must be numbers strictly between 0 and 1, such as [0.5, 0.9], not {given!r}.")
        # Rounded, so that the 0.30000000000000004 of a range is found by a filter on 0.3.
        vars(self).update(quantiles=tuple(dict.fromkeys(float(f"{float(level):.15g}") for level in levels)))

    @property
    def label(self) -> str:
        """Without the levels, which have a column of their own."""
        return f"{self.name}(tail=True)" if self.tail else self.name

    @property
    def added(self) -> tuple[str, ...]:
        return ("quantile",)

    def objection(self, method: str, roles: Roles) -> str | None:
        if roles.absorb:
            raise DMLError(
                f"estimand={self.label!r} takes no absorb=, since a fixed effect cannot be subtracted from a quantile. "
                "List the column in x=, as a category."
            )
        return super().objection(method, roles)

    def equations(self, context: Context) -> list[Equation]:
        arms, uptakes = self._assigned(context)
        levels, found = np.array(self.quantiles), []
        for outcome in context.plain.outcomes:
            for contrast in arms.contrasts:
                sides = partial(self._side, arms, contrast, uptakes, outcome)
                pair = context.design.sample.each(sides, (0, 1))
                weak = _weakness(arms, pair[1].potential) if uptakes else None
                for place, level in enumerate(levels):
                    equation = _equation(arms, contrast, outcome, pair, place)
                    own = Own(withheld=weak) if weak else self._verdict(outcome, pair, place, level)
                    fits = {**equation.fits, "d": uptakes, "z": contrast.propensity.fits} if uptakes else equation.fits
                    labels = [{**equation.labels[0], "quantile": float(level)}]
                    found.append(replace(equation, outcome=outcome, labels=labels, fits=fits, own=own))
        return found

    def _assigned(self, context: Context) -> tuple[Arms, Sequence[Fitted]]:
        """The arms of the treatment; or those of the instrument, with the chance of the treatment in each."""
        design, treatment = context.plain, average.treatment_with_arms(context, self.label)
        if not design.schema.roles.z:
            return Arms.of(context, "d", treatment), ()
        if len(treatment.arms) != 2 or [len(part.arms) for part in design.instruments] != [2]:
            raise DMLError(
                f"estimand={self.label!r} with z= needs a two-valued treatment and one two-valued instrument. "
                "Make each a Boolean, or use estimand='coef' for the effect on the mean."
            )
        arms = Arms.of(context, "z", design.instruments[0])
        return arms, uptakes_of(arms, treatment.targets[0])

    def _side(
        self, arms: Arms, contrast: Contrast, uptakes: Sequence[Fitted], outcome: Target, side: int
    ) -> Linearised:
        context, levels = arms.context, np.array(self.quantiles)

        def localise() -> Localised:
            potential = Potential.of(arms, contrast, side, uptakes)
            if abs(potential.mass) < 1e-9:
                raise InapplicableError(f"{arms.part.name!r} does not move the treatment, so there are no compliers.")
            return Localised.of(potential, outcome)

        # The reference arm serves every contrast, unless absorbed levels weight it anew for each.
        arm = (side, contrast.arm) if side or arms.strata is not None else None
        key = "potential", context.folds, tuple(each.identity for each in context.learners), outcome, arm
        localised = context.work.once(key, localise)
        found = context.work.once((key, self.quantiles), lambda: quantiles(localised, levels))
        return tail_means(localised, levels, found) if self.tail else found

    def _verdict(self, outcome: Target, pair: Sequence[Linearised], place: int, level: float) -> Own:
        """Why one level has no interval, or a wide one."""
        (treatment,), share = pair[0].potential.context.design.treatments, 1 - level
        fewest = min((each.potential for each in pair), key=lambda potential: potential.effective_rows)
        share = share if self.tail else min(level, share)
        if (beyond := share * fewest.effective_rows) < FEWEST_BEYOND * (1 - 1e-9):
            return Own(
                withheld=f"Too few rows with {treatment.name!r} = {fewest.treated.label} lie beyond the {level:g} "
                f"quantile: they count as {beyond:.1f}, and an interval needs {FEWEST_BEYOND}. Ask for a quantile "
                "nearer the middle."
            )
        # A quantile that is deep inside a mass has no error, and so does not widen the other arm's.
        uncertain = [each for each in pair if each.std_errors[place]]
        near = " and ".join(dict.fromkeys(filter(None, (each.uneven[place] for each in uncertain or pair))))
        if not uncertain:
            remedy = "For the share of rows beyond that value, use estimand='ate' or 'late' on a Boolean."
            return Own(
                withheld=f"In both arms the {level:g} quantile of {outcome.name!r} lies inside "
                f"{near or 'a mass of equal values at the top'}, so the estimate has no standard error. {remedy}"
            )
        remark = f"The {level:g} quantile of {outcome.name!r} is at or near {near}, so the interval is conservative."
        return Own(remarks=(remark,) if near else ())


def _weakness(arms: Arms, potential: Potential) -> str | None:
    """Why the compliers are too few to describe. A quantile of theirs is far from linear in a weak first stage."""
    (error,) = potential.std_errors((potential.presence - potential.mass)[None])
    if potential.mass**2 >= STRONG * error**2:
        return None
    return (
        f"Weak instrument: {arms.part.name!r} moves the treatment of {abs(potential.mass):.1%} of the rows "
        f"(first-stage F = {(potential.mass / error) ** 2:.1f}), too few for the compliers' quantiles to have an "
        "interval. That of estimand='late' holds however weak it is."
    )


def _equation(arms: Arms, contrast: Contrast, outcome: Target, pair: Sequence[Linearised], place: int) -> Equation:
    """One level's difference, linearised at its estimate. It is then the average effect on a made outcome."""
    potential, slopes = pair[1].potential, np.array([each.slopes[place] for each in pair])
    influence = slopes[1] * pair[1].influence[place] - slopes[0] * pair[0].influence[place]
    if any(each.uneven[place] for each in pair) and all(errors := [each.std_errors[place] for each in pair]):
        # An estimate that may jump has no normal error, so the two arms' margins add up in full.
        factor = sum(errors) / max(potential.std_errors(influence[None])[0], 1e-6 * sum(errors))
        influence, slopes = influence * factor, slopes * factor
    estimate = float(pair[1].estimates[place] - pair[0].estimates[place])
    signal = potential.mass * (estimate + influence)

    def terms(batch: Batch) -> Terms:
        ones = average.ones(batch)
        return Terms(signal[batch.span], potential.mass * ones, ones)

    equation = average.equation(arms.context, contrast, _made_fits(arms, contrast, outcome, pair, place, slopes), terms)
    checks = [*equation.checks, *(Check.known(each.bends[place], None) for each in pair if each.bends is not None)]
    return replace(equation, score=_AtItsRoot(**vars(equation.score), estimate=estimate), checks=checks)


@dataclass(frozen=True, eq=False)
class _AtItsRoot(Score):
    """A score whose root is known. Summing the rows again would turn a difference of exactly 0 into 1e-16."""

    estimate: float = 0.0

    def sums(self, batch: Batch, over: Summing = TOGETHER) -> Sums:
        sums = super().sums(batch, over)
        return sums._replace(moment=sums.jacobian[0] * self.estimate)


def _made_fits(
    arms: Arms, contrast: Contrast, outcome: Target, pair: Sequence[Linearised], place: int, slopes: Floats
) -> list[Fitted]:
    """The made outcome's model in each arm, by which overlap is judged and the learners are reported."""
    parts = list(zip(pair, slopes, strict=True))

    def observed(batch: Batch) -> Floats:
        rows = batch.span
        return sum(
            slope * each.potential.members[rows] * (each.values[place, rows] - each.means[place])
            for each, slope in parts
        )[None]  # type: ignore[index]

    token = object()
    target = Target(outcome.name, lambda batch: batch.once(token, observed), 0.0)

    def in_arm(side: int) -> Fitted:
        predicted, learned = np.zeros(arms.context.design.rows), None
        for each, slope in parts:
            for cell, predictions, fits in zip(
                each.potential.cells, each.models.predictions, each.models.fits, strict=True
            ):
                if cell.side == side:
                    predicted += slope * (predictions[place] - each.means[place] * cell.share)
                    learned = fits[place] if cell.sign > 0 or learned is None else learned
        task = arms.context.task("y", target, arms_of(arms.part)[side * contrast.arm])
        fit = Known(task, lambda batch: predicted[batch.span])
        if learned is None:
            return fit
        fit.kept, fit.members, fit.notes = learned.kept, learned.members, learned.notes
        return as_steady_as(learned, fit)

    return [in_arm(0), in_arm(1)]
