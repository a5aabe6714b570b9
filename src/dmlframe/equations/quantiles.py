"""The quantiles of a potential outcome and the means above them, each with the rows' influence on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.memory import hand_back
from dmlframe.equations.potential import Column, Potential
from dmlframe.equations.thresholds import Localised, Models

FEWEST_BEYOND = 5  # effective rows on the far side of a quantile
_ROUNDING = 1e-10  # a distribution function that is this near a level has reached it
# Standard errors of the distribution function. The first is just under a 95% interval's, so that one holds its value.
_REACHES = np.array([1.9, 2.3, 2.7, 3.1])
_HEAVY = 1.0  # standard errors: a tie with more of the mass is not smoothed over
_GAP = 2.0  # times as steep near the quantile as in the wider window


class Variable(NamedTuple):
    """For each level, a function of the outcome, with its models and its doubly robust mean."""

    potential: Potential
    values: Sequence[Column]
    models: Models
    means: Floats

    @staticmethod
    def of(potential: Potential, values: Sequence[Column], models: Models, corrections: Floats) -> Variable:
        def inverse_weighted(batch: Batch) -> Floats:
            return np.array([each(batch) for each in values]) * potential.weighted(batch).inverse_weights

        return Variable(potential, values, models, potential.average(inverse_weighted) / potential.mass + corrections)

    def influence(self, batch: Batch, place: int) -> Floats:
        """Each row's, on one level's mean."""
        weighted = self.potential.weighted(batch)
        signal = weighted.correction(self.models.predictions(batch, place))
        signal += weighted.inverse_weights * self.values[place](batch)
        signal -= self.means[place] * weighted.presence
        signal /= self.potential.mass
        return signal

    def std_errors(self) -> Floats:
        places = range(len(self.means))
        return self.potential.std_errors(lambda batch: np.array([self.influence(batch, place) for place in places]))


class Linearised(NamedTuple):
    """For each level, an estimate whose error is, to first order, `slope` times the error in a variable's mean."""

    estimates: Floats
    slopes: Floats
    variable: Variable
    std_errors: Floats  # of the estimates, without corrections
    uneven: Sequence[str | None]  # what lies near the quantile, where the outcome has no density
    bends: Floats | None = None  # the size of the errors that are not linear

    @property
    def potential(self) -> Potential:
        return self.variable.potential


@dataclass(frozen=True, eq=False)
class Steps:
    """A distribution function, at each distinct value of the outcome."""

    values: Floats
    heights: Floats  # sorted, which is the monotone rearrangement of the compliers' (Chernozhukov et al. 2010)
    ties: Floats  # the mass at each value, beyond that of a single row

    @staticmethod
    def of(potential: Potential, observed: Column) -> Steps:
        design = potential.context.design

        def among_members(column: Column) -> Floats:
            return design.joined(lambda batch: column(batch)[potential.weighted(batch).inverse_weights != 0])

        hand_back(design.rows)
        values = among_members(observed)
        values = values[order := values.argsort()]
        masses = among_members(lambda batch: batch.weights * potential.weighted(batch).inverse_weights)[order]
        counts = among_members(lambda batch: batch.stands_for)[order]
        del order
        if not (new := np.append(True, values[1:] != values[:-1])).all():
            starts = np.flatnonzero(new)
            values, masses, counts = values[starts], np.add.reduceat(masses, starts), np.add.reduceat(counts, starts)
        masses /= design.rows * potential.mass
        heights = masses.cumsum()
        heights.sort()
        masses *= 1 - np.reciprocal(counts, out=counts)
        return Steps(values, heights, masses)

    def place(self, levels: Floats) -> np.ndarray:
        """Of the least value at which each level is reached."""
        return np.minimum(self.heights.searchsorted(levels - _ROUNDING), len(self.values) - 1)

    def cuts(self, levels: Floats) -> Floats:
        """The values that best divide the rows at each level. Beside a heavy tie that may be the one below it."""
        upper = self.place(levels)
        lower = np.maximum(upper - 1, 0)
        nearer = levels - self.heights[lower] < self.heights[upper] - levels - _ROUNDING
        return self.values[np.where(nearer | (upper == len(self.values) - 1), lower, upper)]

    def sparsity(self, level: float, shift: float, std_error: float) -> tuple[float, str | None]:
        """The slope of the quantile function, which is one over the density, and why it is only a bound, if it is.

        The distribution function is `shift` above these steps, with that standard error. Where ties or a gap lie near,
        the slope is the steepest to any value that is not ruled out, so that the interval holds Woodruff's (1952).
        """
        here = self.values[self.place(np.array(level - shift))]
        if std_error < _ROUNDING:
            return 0.0, f"a mass of equal values at {here:g}"
        reached = level + np.outer([-1, 1], _REACHES) * std_error
        near = self.values[self.place(reached - shift)]
        bound = float((np.abs(near - here) / (_REACHES * std_error)).max())
        tie, at = self._heaviest(reached[:, -1] - shift)
        if tie > _HEAVY * std_error:
            return bound, f"a mass of equal values at {at:g}"
        ends = _window(level, std_error)
        if self._heaviest(ends - shift)[0] > _HEAVY * std_error:
            ends = ends.clip(*reached[:, -1])
        low, high = np.interp(ends - shift, self.middles, self.values)
        slope = (high - low) / np.ptp(special.ndtri(ends)) / _density(special.ndtri(level))
        # Rounding moves both the estimate and the true quantile, by up to half a step each.
        slope *= math.sqrt(1 + (tie / std_error) ** 2 / 3)
        if np.ptp(near[:, 0]) / (2 * _REACHES[0] * std_error) > _GAP * slope:
            return bound, f"a gap in the values near {here:g}"
        return float(slope), None

    @cached_property
    def middles(self) -> Floats:
        """Of each step. A line through them smooths over slight ties."""
        return (self.heights + np.append(min(self.heights[0], 0), self.heights[:-1])) / 2

    def _heaviest(self, ends: Floats) -> tuple[float, float]:
        """The mass and the value of the heaviest tie between two levels."""
        first, last = self.place(ends)
        place = first + self.ties[first : last + 1].argmax()
        return max(self.ties[place], 0.0), self.values[place]


def _density(score: float) -> float:
    return math.exp(-(score**2) / 2) / math.sqrt(2 * math.pi)


def _window(level: float, std_error: float) -> Floats:
    """The levels between which a slope is taken: Hall and Sheather's (1988), for as many rows as are this precise.

    They are even in normal scores, against which a bell-shaped outcome's quantiles lie on a line.
    """
    score, rows = special.ndtri(level), level * (1 - level) / std_error**2
    half = (1.5 * 1.96**2 / (2 * score**2 + 1) / rows / _density(score)) ** (1 / 3)
    return special.ndtr(score + np.array([-1, 1]) * min(half, 1.0))


def quantiles(localised: Localised, levels: Floats) -> Linearised:
    """The roots of the doubly robust distribution function, whose models are learned at inverse-weighted quantiles."""
    potential, steps = localised.potential, Steps.of(localised.potential, localised.observed)
    hand_back(potential.context.design.rows)
    models = localised.below(steps.cuts(levels))
    shifts = _corrections(potential, models, len(levels))
    values = [partial(localised.is_below, cut) for cut in steps.cuts(levels - shifts)]
    below = Variable.of(potential, values, models, shifts)
    errors = below.std_errors()
    sparsities, uneven = zip(*map(steps.sparsity, levels, shifts, errors), strict=True)
    estimates, slopes = steps.values[steps.place(levels - shifts)], -np.array(sparsities)
    return Linearised(estimates, slopes, below, -slopes * errors, uneven)


def tail_means(localised: Localised, levels: Floats, quantile: Linearised) -> Linearised:
    """The mean of the top 1 − τ of the outcomes, q + E(Y − q)⁺ / (1 − τ), given the quantiles q.

    That is least at the true quantile (Rockafellar and Uryasev 2002), so an error in q counts only by its square,
    times the density. That matters where few of an arm's rows lie in the tail.
    """
    at = quantile.estimates
    potential, models, slopes = localised.potential, localised.excess(at), 1 / (1 - levels)
    values = [partial(localised.excess_over, each) for each in at]
    excess = Variable.of(potential, values, models, _corrections(potential, models, len(levels)))
    bends = slopes * quantile.std_errors**2 / np.where(quantile.slopes, -quantile.slopes, np.inf)
    # Two models that agree on an arm's own rows may part where only the other arm reaches.
    if models.rival_shifts is not None:
        bends = np.hypot(bends, slopes * models.rival_shifts)
    errors, even = slopes * excess.std_errors(), [None] * len(levels)
    return Linearised(at + slopes * excess.means, slopes, excess, errors, even, bends)


def _corrections(potential: Potential, models: Models, count: int) -> Floats:
    """What the models add to each of `count` inverse-weighted means."""

    def by_row(batch: Batch) -> Floats:
        weighted = potential.weighted(batch)
        return np.array([weighted.correction(models.predictions(batch, place)) for place in range(count)])

    return potential.average(by_row) / potential.mass
