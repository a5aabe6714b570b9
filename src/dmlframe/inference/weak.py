"""The first stage's strength, and the Anderson-Rubin interval that holds however weak it is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from dmlframe.arrays import Floats
from dmlframe.batches import Batch
from dmlframe.inference.sandwich import Influence
from dmlframe.inference.scores import Root, inverse

STRONG = 16.38  # Stock and Yogo's first-stage F, above which a 5% Wald test rejects at most 10% of the time


@dataclass(frozen=True)
class Instrument:
    """How the instrument of a score was made."""

    combined: int = 1  # instruments that were combined on these same rows
    searched: int = 1  # instruments among which those were chosen
    learned: bool = False  # on other folds: those folds' scores are then dependent, which at most doubles the variance


def reduced_form(root: Root, batch: Batch) -> Influence:
    """The influence of the outcome's, and then of each treatment's, regression on the instruments.

    Each treatment is first freed of the others, as Sanderson and Windmeijer do.
    """
    outcome, regressors, instruments = root.score.terms(batch)
    whiten = inverse(root.sums.squares)
    first_stage = whiten @ root.sums.jacobian
    contrasts = inverse(root.sums.jacobian.T @ first_stage)
    unexplained = (contrasts / contrasts.diagonal()).T @ (regressors - first_stage.T @ instruments)
    outcome_left = np.tile(outcome - (whiten @ root.sums.moment) @ instruments, (len(regressors), 1))
    return Influence(np.tile(root.loadings(batch), (2, 1)), np.concatenate([outcome_left, unexplained]), root.leverage)


@dataclass(frozen=True)
class AndersonRubin:
    """The test of θ is (estimate − θ)² / (outcome − 2θ·cross + θ²·treatment)."""

    estimate: float
    outcome: float
    cross: float
    treatment: float
    dof: float
    instrument: Instrument
    alone: bool  # with several treatments the test is joint, and bounds none of them alone

    @staticmethod
    def each(root: Root, covariance: Floats, dofs: Floats, instrument: Instrument) -> list[AndersonRubin]:
        k = len(root.estimate)
        # A learned instrument that points the wrong way has learned only noise.
        wrong_way = instrument.learned & (root.sums.jacobian.diagonal() < 0)
        return [
            AndersonRubin(
                float(root.estimate[j]),
                covariance[j, j],
                covariance[j, k + j],
                math.inf if wrong_way[j] else covariance[k + j, k + j],
                float(dofs[j]),
                instrument,
                k == 1,
            )
            for j in range(k)
        ]

    @property
    def first_stage_f(self) -> float:
        return 1 / self.treatment / self.instrument.combined if self.treatment > 0 else math.inf

    @property
    def _inflation(self) -> float:
        """Scheffé's factor covers any combination of the instruments searched."""
        return self.instrument.searched * (2 if self.instrument.learned else 1)

    def interval(self, level: float) -> tuple[float, float]:
        """The smallest interval around every value that is not rejected."""
        critical = self._inflation * special.fdtri(self.instrument.searched, self.dof, level)
        a, b = 1 - critical * self.treatment, self.estimate - critical * self.cross
        if a <= 0 or not self.alone:
            return -math.inf, math.inf
        half = math.sqrt(max(b * b - a * (self.estimate**2 - critical * self.outcome), 0))
        return (b - half) / a, (b + half) / a

    @property
    def p_value(self) -> float:
        """Below a level just when the interval is bounded and leaves out zero."""
        if not self.alone:
            return 1.0
        statistic = min(self.estimate**2 / max(self.outcome, 1e-300), 1 / max(self.treatment, 1e-300))
        return float(special.fdtrc(self.instrument.searched, self.dof, statistic / self._inflation))


def combined_interval(tests: Sequence[AndersonRubin], level: float) -> tuple[float, float, float]:
    """Bounds and p-value over repeats: the medians, taking the wider of two middle values."""
    lows, highs = zip(*(test.interval(level) for test in tests), strict=True)
    middle = len(tests) // 2
    low, high = sorted(lows, reverse=True)[middle], sorted(highs)[middle]
    # Zero is left out when most repeats leave it out on the same side.
    sides = [sorted(test.p_value if sign * test.estimate > 0 else 1.0 for test in tests)[middle] for sign in (-1, 1)]
    return low, high, min(sides)
