"""Lifts, ratios and ratio metrics: a function of two arms' levels, as a score that is linear near its root."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch, Target
from dmlframe.design.build import Treatment
from dmlframe.equations.base import Check, Context, Equation, RowValues, refused
from dmlframe.inference.scores import Noise, Root, Score, Terms

_CLEAR = 3.0  # standard errors from zero, for a level that chance could make negative and that is divided by


class Levels(NamedTuple):
    """Each row's part in two arms' levels. A level is the weighted sum of `totals` over that of `sizes`."""

    totals: Floats  # (2 arms, rows): signals for the outcome
    sizes: Floats  # (2 arms, rows): for the denominator, or else for being one of the rows that the effect is about
    representer: Floats  # a row's weight in its arm, negative in the reference arm
    residuals: Floats  # (2, rows): of the outcome and of the denominator, in the row's own arm
    observed: Floats  # the outcome, where it is not missing


class Sums(NamedTuple):
    mass: float
    levels: Floats  # (total and size, 2 arms)
    products: Floats  # (2, 2, 2 arms): of each row's part in those
    counts: Floats  # (4, 2 arms): the rows whose outcome is below 0, above 0, below 1 and above 1

    @staticmethod
    def of(levels: Levels, batch: Batch) -> Sums:
        parts, values = np.array([levels.totals, levels.sizes]) * batch.weights, levels.observed
        members = np.array([levels.representer < 0, levels.representer > 0], float)
        counts = np.array([values < 0, values > 0, values < 1, values > 1]) @ members.T
        products = np.einsum("jai,kai->jka", parts / batch.stands_for, parts)
        return Sums(float(batch.weights.sum()), parts.sum(axis=2), products, counts)

    @property
    def means(self) -> Floats:
        return self.levels[0] / self.levels[1]


class Scale(NamedTuple):
    """How two levels are compared."""

    name: str
    outcome: Hashable
    denominator: Hashable | None
    arms: tuple[str, ...]
    unseen_noise: bool = False  # whether the treated rows' noise stands in for what they would have had untreated

    def why_not(self, sums: Sums) -> str | None:
        """Why the levels cannot be compared on this scale."""
        negative, positive, below_one, above_one = sums.counts
        odds, remedy = self.name == "odds_ratio", "Use scale='difference'."
        if odds and (negative.any() or (self.denominator is None and above_one.any())):
            return f"An odds ratio needs an outcome from 0 to 1, and {self.outcome!r} is not. Use scale='ratio'."
        for arm, title in enumerate(self.arms):
            if not sums.levels[1, arm] > 0:
                what = "No rows stand for" if self.denominator is None else f"{self.denominator!r} is not above 0 under"
                return f"{what} {title}, so there is nothing to divide by."
            if self.name == "difference":
                continue
            if not positive[arm] or (odds and self.denominator is None and not below_one[arm]):
                value = "below 1" if positive[arm] else "above 0"
                return f"No row with {title} has {self.outcome!r} {value}, so a ratio has no interval. {remedy}"
            if not 0 < (mean := sums.levels[0, arm] / sums.levels[1, arm]) < (1 if odds else math.inf):
                bounds = "between 0 and 1" if odds else "above 0"
                return f"The mean of {self.outcome!r} under {title} is {mean:.3g}, and must be {bounds}. {remedy}"
        return None

    def why_no_interval(self, sums: Sums) -> str | None:
        """Near zero a ratio has no bounds, which an error from its slope would hide."""
        clear = sums.levels**2 > _CLEAR**2 * (np.einsum("jja->ja", sums.products) - sums.levels**2 / sums.mass)
        for arm, title in enumerate(self.arms):
            if self.name != "difference" and sums.counts[0].any() and not clear[0, arm]:
                return (
                    f"The mean of {self.outcome!r} under {title} is too near 0 for a ratio to have an interval. "
                    "Use scale='difference'."
                )
            if self.denominator is not None and not clear[1, arm]:
                return f"The mean of {self.denominator!r} under {title} is too near 0 to divide by."
        return None

    def linearised(self, sums: Sums) -> Linearised:
        means, signs = sums.means, np.array([-1.0, 1.0])
        values, slopes = means, np.ones(2)
        if self.name == "odds_ratio":
            values, slopes = np.log(means / (1 - means)), 1 / (means * (1 - means))
        elif self.name != "difference":
            values, slopes = np.log(means), 1 / means
        slopes = slopes * sums.mass / sums.levels[1]
        of_noise = np.array([slopes[0], slopes.max()]) if self.unseen_noise else slopes
        return Linearised(float(signs @ values), means, signs * slopes, of_noise)


class Linearised(NamedTuple):
    """A lift or a ratio at its estimate, with its slope in each arm's mean: the delta method."""

    value: float
    means: Floats
    slopes: Floats  # of the value in each arm's mean signal
    noise_slopes: Floats

    def terms(self, levels: Levels) -> Terms:
        ones = np.ones((1, len(levels.observed)))
        return Terms(self.value + self.slopes @ (levels.totals - self.means[:, None] * levels.sizes), ones, ones)

    def noise(self, levels: Levels) -> Noise:
        arm, (outcome, denominator) = (levels.representer > 0).astype(np.intp), levels.residuals
        return Noise((self.noise_slopes[arm] * levels.representer)[None], outcome - self.means[arm] * denominator)


def rescaled(context: Context, scale: Scale, outcome: Equation, denominator: Equation | None) -> Equation:
    """The equation on a scale, from those for the differences in the outcome and in any denominator."""

    def arms(equation: Equation, batch: Batch) -> tuple[Floats, Noise]:
        assert equation.untreated is not None and equation.score.noise is not None
        untreated = equation.untreated(batch)
        return np.array([untreated, untreated + equation.score.terms(batch).outcome]), equation.score.noise(batch)

    def levels(batch: Batch) -> Levels:
        totals, noise = arms(outcome, batch)
        sizes, left = outcome.score.terms(batch).regressors.repeat(2, axis=0), np.zeros(batch.size)
        if denominator is not None:
            sizes, (_, left) = arms(denominator, batch)
        residuals = np.array([noise.residual, left])
        return Levels(totals, sizes, noise.representer[0], residuals, outcome.outcome.recorded(batch))

    further = {} if denominator is None else {"denominator": denominator.fits["y"]}
    return _on_scale(context, scale, replace(outcome, fits={**outcome.fits, **further}), levels)


def unadjusted(context: Context, scale: Scale, part: Treatment, outcome: Target, arm: int) -> Equation:
    """The equation on a scale, from the arms' plain means."""
    denominator = context.plain.denominator

    def members(batch: Batch) -> Mask:
        return part.members((0, arm), batch)

    def levels(batch: Batch) -> Levels:
        each, observed = 1.0 * members(batch), outcome.observed(batch)
        sizes = np.ones(batch.size) if denominator is None else denominator.observed(batch)
        return Levels(each * observed, each * sizes, each[1] - each[0], np.array([observed, sizes]), observed)

    def terms(batch: Batch) -> Terms:
        """Used only if the scale is refused: a score is summed before its refusal is raised."""
        return Terms(outcome.observed(batch), *np.ones((2, 1, batch.size)))

    def offers(root: Root, coefficient: int) -> dict[str, Any]:
        weights = lambda batch: np.array([np.ones(batch.size), *members(batch)])  # noqa: E731
        return {"arms": scale.arms, "members": members, "weights": weights}

    labels = [context.labels(part, part.contrasts[arm - 1], per_unit=False)]
    plain = Equation(outcome, labels, Score(terms, others=1), context.folds.whole, arms=(0, arm), offers=offers)
    return _on_scale(context, scale, plain, levels)


def _on_scale(context: Context, scale: Scale, equation: Equation, levels_of: RowValues) -> Equation:
    token = object()

    def levels(batch: Batch) -> Levels:
        return batch.once(token, levels_of)

    sums = context.work.sample.reduce(lambda batch: Sums.of(levels(batch), batch))
    if cause := scale.why_not(sums):
        return refused(equation, cause)
    line = scale.linearised(sums)

    def offers(root: Root, coefficient: int) -> dict[str, Any]:
        found = equation.offers(root, coefficient)
        shared = {name: each for name, each in found.items() if name not in ("untreated", "riesz", "precision")}
        facts = {"untreated_mean": float(line.means[0]), "treated_mean": float(line.means[1])}
        return shared | {"levels": levels, "scale": scale, "facts": facts}

    def converted(check: Check) -> Check:
        """A check measures a shift in the outcome's mean signal, which moves this estimate by its slope."""
        slope = np.abs(line.slopes).max()
        return check._replace(judge=lambda sums, root, error: check.judge(sums, _steeper(root, slope), error))

    score = replace(
        equation.score,
        terms=lambda batch: line.terms(levels(batch)),
        noise=lambda batch: line.noise(levels(batch)),
    )
    own = equation.own._replace(withheld=scale.why_no_interval(sums))
    checks = list(map(converted, equation.checks))
    return replace(equation, score=score, checks=checks, offers=offers, own=own, untreated=None)


def _steeper(root: Root, slope: float) -> Root:
    return root._replace(bread=root.bread * slope)
