"""The first stage's strength, and the Anderson-Rubin interval that holds however weak it is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.inference.sandwich import Influence
from dmlframe.inference.scores import Root, inverse

STRONG = 16.38  # Stock and Yogo's first-stage F for one instrument: a 5% Wald test then rejects at most 10% of the time
# Either alone takes the coverage of a 95% Wald interval to about 93%.
_MOST_BIAS = 0.4  # in standard errors
_MOST_EXTRA_VARIANCE = 0.15  # as a share of the sandwich's


@dataclass(frozen=True)
class Instrument:
    """How the instrument of a score was made."""

    combined: int = 1  # instruments that were combined on these same rows
    searched: int = 1  # instruments among which those were chosen
    learned: bool = False  # on other folds: those folds' scores are then dependent, which at most doubles the variance
    freedom: float = 1.0  # the degrees of freedom that were spent on combining them, with those of any search


def reduced_form(root: Root, batch: Batch) -> Influence:
    """The influence of the outcome's, and then of each treatment's, regression on the instruments.

    Each treatment is first freed of the others, as Sanderson and Windmeijer do.
    """
    outcome, regressors, instruments = root.score.terms(batch)
    whiten = inverse(root.sums.squares)
    first_stage = whiten @ root.sums.jacobian
    contrasts = inverse(root.sums.jacobian.T @ first_stage)
    unexplained = (contrasts / contrasts.diagonal()).T @ (regressors - first_stage.T @ instruments)
    outcome_left = outcome - root.estimate @ regressors + root.estimate[:, None] * unexplained
    return Influence(np.tile(root.loadings(batch), (2, 1)), np.concatenate([outcome_left, unexplained]), root.leverage)


@dataclass(frozen=True)
class AndersonRubin:
    """The test of θ. With one instrument it is (estimate − θ)² / (outcome − 2θ·cross + θ²·treatment).

    A combination of several instruments has fitted some of the treatment's noise, whose covariance with the outcome's
    is c = cross − θ·treatment. Each `spare` degree of freedom adds c² to the variance (Bekker), and on the rows that
    it was fitted to, c to the estimate (Nagar). Some of the rows bear only part of that bias, and a lasso's degrees of
    freedom are known only roughly, so θ is rejected only if it would be under every bias from none to all of it.
    """

    estimate: float
    outcome: float
    cross: float
    treatment: float
    dof: float
    instrument: Instrument
    separable: bool  # false if there are several treatments and any is weakly identified: the test then bounds none
    spare: float = 0.0  # the first stage's degrees of freedom, beyond one for each treatment

    @staticmethod
    def each(root: Root, covariance: Floats, dofs: Floats, instrument: Instrument) -> list[AndersonRubin]:
        """A test for each coefficient, from the covariance of `reduced_form`."""
        k = len(root.estimate)
        # A shrunken first stage has a slope above 1, and each of its degrees of freedom counts for that much more.
        slopes = root.sums.jacobian.diagonal() / root.sums.squares.diagonal()
        # A learned instrument that points the wrong way has learned only noise.
        treatment = np.where(instrument.learned & (slopes < 0), math.inf, covariance.diagonal()[k:])
        spare = (instrument.freedom - 1) * np.abs(slopes) ** (2 if instrument.learned else 1)
        separable = k == 1 or bool((treatment * instrument.combined * STRONG <= 1).all())
        numbers = np.array([root.estimate, covariance.diagonal()[:k], covariance.diagonal(k), treatment, dofs])
        return [
            AndersonRubin(estimate, outcome, cross, own, dof, instrument, separable, float(extra))
            for (estimate, outcome, cross, own, dof), extra in zip(numbers.T.tolist(), spare, strict=True)
        ]

    @property
    def first_stage_f(self) -> float:
        return 1 / self.treatment / self.instrument.combined if self.treatment > 0 else math.inf

    @property
    def distortion(self) -> float:
        """What the first stage's fit to noise does to a Wald interval, where 1 is as much as it can bear."""
        if not self._informative:
            return math.inf
        variance, covariance = max(self._variance(self.estimate), 1e-300), self._covariance(self.estimate)
        if self.instrument.learned:
            return self.spare * covariance**2 / variance / _MOST_EXTRA_VARIANCE
        # The standard error shrinks as the bias grows, which in the tails counts as up to 3 more degrees of freedom.
        return (self.spare + min(self.spare, 3)) * abs(covariance) / math.sqrt(variance) / _MOST_BIAS

    def statistic(self, value: float) -> float:
        """The t statistic against an effect of `value`."""
        if not (self._informative and self.separable):
            return 0.0
        covariance, distance = self._covariance(value), self.estimate - value
        distances = [distance - bias * covariance for bias in self._biases]
        factor, spare = self._widening
        nearest = max(min(distances), 0) + min(max(distances), 0)
        return nearest / math.sqrt(max(factor * self._variance(value) + spare * covariance**2, 1e-300))

    def turning_points(self, level: float) -> list[float]:
        """The values of the effect at which the verdict may change."""
        if not self._informative:
            return []
        critical, (factor, spare), points = special.stdtrit(self.dof, (1 + level) / 2) ** 2, self._widening, []
        # Each is a quadratic in θ − estimate.
        variance, covariance = self._variance(self.estimate), self._covariance(self.estimate)
        for bias in self._biases:
            slope = 1 - bias * self.treatment
            a = slope**2 - critical * self.treatment * (factor + spare * self.treatment)
            b = covariance * (bias * slope + critical * (factor + spare * self.treatment))
            c = (bias * covariance) ** 2 - critical * (factor * variance + spare * covariance**2)
            points += [self.estimate + float(root.real) for root in np.roots([a, 2 * b, c]) if not root.imag]
        return [self.estimate, *points]

    @property
    def _informative(self) -> bool:
        return math.isfinite(self.treatment + self.outcome + self.dof)

    @property
    def _biases(self) -> set[float]:
        """The least and the most bias, as multiples of c."""
        return {0.0} if self.instrument.learned else {0.0, self.spare}

    @property
    def _widening(self) -> tuple[float, float]:
        """The variance's factor, and its multiple of c². Dependence between folds at most doubles it."""
        if self.instrument.learned and (self.first_stage_f < STRONG or self.spare * self.treatment > 1):
            return 2.0, 0.0
        return 1.0, self.spare

    def _variance(self, value: float) -> float:
        return self.outcome - 2 * value * self.cross + value**2 * self.treatment

    def _covariance(self, value: float) -> float:
        return self.cross - value * self.treatment


def is_weak(tests: Sequence[AndersonRubin]) -> bool:
    """Whether a Wald interval cannot be trusted, given each repeat's test. With no instruments there are no tests."""
    if not tests:
        return False
    return median(test.first_stage_f for test in tests) < STRONG or median(test.distortion for test in tests) > 1


def p_value(tests: Sequence[AndersonRubin], value: float = 0.0) -> float:
    """Of an effect of `value`. Over repeats, it is rejected when most of them reject it on the same side."""
    statistics, dofs = np.array([(test.statistic(value), test.dof) for test in tests]).T
    tails = np.sort(special.stdtr(dofs, [statistics, -statistics]), axis=1)[:, len(tests) // 2]
    return float(np.fmin(2 * tails.min(), 1))


def confidence_set(tests: Sequence[AndersonRubin], level: float) -> list[tuple[float, float]]:
    """The ranges of effects that are not rejected, in order."""
    points = sorted({point for test in tests for point in test.turning_points(level)}) or [0.0]
    reach = points[-1] - points[0] or 1.0
    inside = [points[0] - reach, *((low + high) / 2 for low, high in pairwise(points)), points[-1] + reach]
    pieces = zip(pairwise([-math.inf, *points, math.inf]), inside, strict=True)
    runs = groupby(pieces, lambda piece: p_value(tests, piece[1]) >= 1 - level)
    accepted = [[ends for ends, _ in run] for kept, run in runs if kept]
    # An outcome with no noise leaves the estimate alone.
    return [(run[0][0], run[-1][1]) for run in accepted] or [(points[0], points[-1])]


def combined_interval(tests: Sequence[AndersonRubin], level: float) -> tuple[float, float, float]:
    """The ends of the smallest interval around the confidence set, and the p-value of no effect."""
    ranges = confidence_set(tests, level)
    return ranges[0][0], ranges[-1][1], p_value(tests)


def describe(tests: Sequence[AndersonRubin]) -> str:
    """How weak the instruments are, as the start of a sentence."""
    strength = median(test.first_stage_f for test in tests)
    many = f", too low for {tests[0].instrument.searched:,} instruments" if strength >= STRONG else ""
    return f"Weak instrument (first-stage F = {strength:.3g}{many})"


def note(tests: Sequence[AndersonRubin], level: float) -> str:
    """What a weakly identified row says. A confidence set with a gap is spelled out, since its ends hide that."""
    words, ranges = f"{describe(tests)}: the interval and p-value are Anderson-Rubin's.", confidence_set(tests, level)
    if len(ranges) == 1:
        return words
    # Enough figures to tell the two sides of each gap apart.
    gaps = [(before[1], after[0]) for before, after in pairwise(ranges)]
    digits = next((n for n in range(3, 17) if all(f"{a:.{n}g}" != f"{b:.{n}g}" for a, b in gaps)), 17)
    parts = [
        f"{'(' if math.isinf(low) else '['}{low:.{digits}g}, {high:.{digits}g}{')' if math.isinf(high) else ']'}"
        for low, high in ranges
    ]
    return f"{words} The {100 * level:g}% confidence set is {' and '.join(parts)}."
