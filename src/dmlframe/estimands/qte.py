"""Quantile treatment effects, and effects on the mean of the upper tail."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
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
from dmlframe.equations.remembered import remembered
from dmlframe.equations.thresholds import Localised
from dmlframe.estimands.base import Estimand
from dmlframe.inference.scores import Score, Sums, Terms
from dmlframe.inference.weak import STRONG
from dmlframe.learners.steadiness import as_steady_as
from dmlframe.learners.task import Fitted, Known, Task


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
                differences = _differences(arms, contrast, outcome, pair)
                for place, (level, equation) in enumerate(zip(levels, differences, strict=True)):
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
    (error,) = potential.std_errors(lambda batch: (potential.weighted(batch).presence - potential.mass)[None])
    if potential.mass**2 >= STRONG * error**2:
        return None
    return (
        f"Weak instrument: {arms.part.name!r} moves the treatment of {abs(potential.mass):.1%} of the rows "
        f"(first-stage F = {(potential.mass / error) ** 2:.1f}), too few for the compliers' quantiles to have an "
        "interval. That of estimand='late' holds however weak it is."
    )


def _differences(arms: Arms, contrast: Contrast, outcome: Target, pair: Sequence[Linearised]) -> list[Equation]:
    """Each level's difference, linearised at its estimate. It is then the average effect on a made outcome."""
    context, mass = arms.context, pair[1].potential.mass
    estimates = pair[1].estimates - pair[0].estimates
    slopes = np.array([_slopes(pair, place) for place in range(len(estimates))])

    def signal(batch: Batch, place: int) -> Terms:
        ones = average.ones(batch)
        return Terms(mass * (estimates[place] + _influence(pair, slopes[place], place, batch)), mass * ones, ones)

    def made_outcome(batch: Batch, place: int) -> Floats:
        first, second = (
            (each.variable.values[place](batch) - each.variable.means[place])
            * slope
            * each.potential.weighted(batch).members
            for each, slope in zip(pair, slopes[place], strict=True)
        )
        return (first + second)[None]

    def made_models(batch: Batch, place: int) -> Floats:
        in_arm = np.zeros((2, batch.size))
        for (potential, _, models, means), slope in zip((each.variable for each in pair), slopes[place], strict=True):
            for cell, predictions in zip(potential.cells, models.predictions(batch, place), strict=True):
                in_arm[cell.side] += slope * (predictions - means[place] * cell.share(batch))
        return in_arm

    # An analysis is going to hold all of these anyway.
    columns = 0 if context.keeps else 5 * len(estimates)
    signals = remembered(signal, context, columns)
    outcomes, predictions = remembered(made_outcome, context, columns), remembered(made_models, context, columns)

    def equation(place: int) -> Equation:
        def terms(batch: Batch) -> Terms:
            return signals(batch, place)

        def in_arm(side: int) -> Fitted:
            task = context.task("y", target, arms_of(arms.part)[side * contrast.arm])
            return _Made(task, lambda batch: predictions(batch, place)[side], _learned(pair, side, place))

        target = Target(outcome.name, lambda batch: outcomes(batch, place), 0.0)
        plain = average.equation(context, contrast, [in_arm(0), in_arm(1)], terms)
        # With its own terms again, which the batches do not keep.
        score = _AtItsRoot(**vars(replace(plain.score, terms=terms)), estimate=float(estimates[place]))
        checks = [*plain.checks, *(Check.known(each.bends[place], None) for each in pair if each.bends is not None)]
        return replace(plain, score=score, checks=checks)

    return [equation(place) for place in range(len(estimates))]


def _influence(pair: Sequence[Linearised], slopes: Floats, place: int, batch: Batch) -> Floats:
    """Each row's, on one level's difference."""
    return slopes[1] * pair[1].variable.influence(batch, place) - slopes[0] * pair[0].variable.influence(batch, place)


def _slopes(pair: Sequence[Linearised], place: int) -> Floats:
    """Each arm's slope at one level. An estimate that may jump has no normal error, so the margins add up in full."""
    slopes, errors = np.array([each.slopes[place] for each in pair]), [each.std_errors[place] for each in pair]
    if not any(each.uneven[place] for each in pair) or not all(errors):
        return slopes
    (together,) = pair[1].potential.std_errors(lambda batch: _influence(pair, slopes, place, batch)[None])
    return slopes * (sum(errors) / max(together, 1e-6 * sum(errors)))


@dataclass(frozen=True, eq=False)
class _AtItsRoot(Score):
    """A score whose root is known. Summing the rows again would turn a difference of exactly 0 into 1e-16."""

    estimate: float = 0.0

    def sums(self, batch: Batch, over: Summing = TOGETHER) -> Sums:
        sums = super().sums(batch, over)
        return sums._replace(moment=sums.jacobian[0] * self.estimate)


def _learned(pair: Sequence[Linearised], side: int, place: int) -> Fitted | None:
    """The learner's fit that one arm's model of the made outcome rests on most."""
    learned = None
    for each in pair:
        for cell, fits in zip(each.potential.cells, each.variable.models.fits, strict=True):
            if cell.side == side and (cell.sign > 0 or learned is None):
                learned = fits[place]
    return learned


class _Made(Known):
    """The made outcome's model in one arm, by which overlap is judged and the learner is reported."""

    def __init__(self, task: Task, values: Callable[[Batch], Floats], learned: Fitted | None) -> None:
        super().__init__(task, values)
        if learned is not None:
            self.kept, self.members, self.notes = learned.kept, learned.members, learned.notes
            as_steady_as(learned, self)

    def held_out(self, batch: Batch) -> Floats:
        return self._held_out(batch)  # or the batch would keep a column for every level
