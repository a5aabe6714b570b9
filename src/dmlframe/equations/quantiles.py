"""The quantiles of a potential outcome and the means above them, each with the rows' influence on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Mask
from dmlframe.equations.potential import Potential
from dmlframe.equations.thresholds import Localised, Models

FEWEST_BEYOND = 5  # effective rows on the far side of a quantile
_ROUNDING = 1e-10  # a distribution function that is this near a level has reached it
# Standard errors of the distribution function. The first is just under a 95% interval's, so that one holds its value.
_REACHES = np.array([1.9, 2.3, 2.7, 3.1])
_HEAVY = 1.0  # standard errors: a tie with more of the mass is not smoothed over
_GAP = 2.0  # times as steep near the quantile as in the wider window


class Linearised(NamedTuple):
    """For each level, an estimate whose error is, to first order, `slope` times the error in a variable's mean."""

    potential: Potential
    estimates: Floats
    slopes: Floats
    values: Floats | Mask  # (levels, rows): the variable
    models: Models
    means: Floats
    influence: Floats  # (levels, rows), on those means
    std_errors: Floats  # of the estimates, without corrections
    uneven: Sequence[str | None]  # what lies near the quantile, where the outcome has no density
    bends: Floats | None = None  # the size of the errors that are not linear


@dataclass(frozen=True, eq=False)
class Steps:
    """A distribution function, at each distinct value of the outcome."""

    values: Floats
    heights: Floats  # sorted, which is the monotone rearrangement of the compliers' (Chernozhukov et al. 2010)
    ties: Floats  # the mass at each value, beyond that of a single row

    @staticmethod
    def of(potential: Potential, observed: Floats) -> Steps:
        rows = np.flatnonzero(potential.inverse_weights)
        values, place = np.unique(observed[rows], return_inverse=True)
        counts = np.bincount(place, potential.counts[rows])
        masses = np.bincount(place, (potential.weights * potential.inverse_weights)[rows]) / potential.mass
        return Steps(values, np.sort(masses.cumsum()), masses * (1 - 1 / counts))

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
    models = localised.below(steps.cuts(levels))
    shifts = potential.correction(models.predictions) @ potential.weights / potential.mass
    below = localised.observed <= steps.cuts(levels - shifts)[:, None]
    means, influence = potential.mean(below, models.predictions)
    errors = potential.std_errors(influence)
    sparsities, uneven = zip(*map(steps.sparsity, levels, shifts, errors), strict=True)
    estimates, slopes = steps.values[steps.place(levels - shifts)], -np.array(sparsities)
    return Linearised(potential, estimates, slopes, below, models, means, influence, -slopes * errors, uneven)


def tail_means(localised: Localised, levels: Floats, quantile: Linearised) -> Linearised:
    """The mean of the top 1 − τ of the outcomes, q + E(Y − q)⁺ / (1 − τ), given the quantiles q.

    That is least at the true quantile (Rockafellar and Uryasev 2002), so an error in q counts only by its square,
    times the density. That matters where few of an arm's rows lie in the tail.
    """
    at = quantile.estimates
    potential, models, slopes = localised.potential, localised.excess(at), 1 / (1 - levels)
    excess = np.maximum(localised.observed - at[:, None], 0)
    means, influence = potential.mean(excess, models.predictions)
    errors, even = slopes * potential.std_errors(influence), [None] * len(levels)
    bends = slopes * quantile.std_errors**2 / np.where(quantile.slopes, -quantile.slopes, np.inf)
    if (
        models.rivals is not None
    ):  # two models that agree on an arm's own rows may part where only the other arm reaches
        bends = np.hypot(bends, slopes * (potential.correction(models.rivals) @ potential.weights) / potential.mass)
    return Linearised(potential, at + slopes * means, slopes, excess, models, means, influence, errors, even, bends)
