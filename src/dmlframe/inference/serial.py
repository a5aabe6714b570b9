"""The variance of a sum whose terms are dependent in time, from each period's scores in order."""

from __future__ import annotations

import math

import numpy as np

from dmlframe.core.arrays import Floats

_FEWEST_COSINES = 3
_FLAT = 0.35  # below this share of the frequency at which its power halves, a spectrum is within 4% of flat on average


def lags(periods: int) -> int:
    """Newey and West's rule of thumb."""
    return int(4 * (periods / 100) ** (2 / 9))


def newey_west(scores: Floats) -> Floats:
    """The covariance with Bartlett's weights, from (estimates, periods) scores."""
    total, most = scores @ scores.T, lags(scores.shape[1])
    for lag in range(1, most + 1):
        products = scores[:, lag:] @ scores[:, :-lag].T
        total += (1 - lag / (most + 1)) * (products + products.T)
    return total


def most_cosines(periods: int) -> int:
    """The rule of Lazarus, Lewis, Stock and Watson, which is made for an autocorrelation of up to 0.7."""
    return max(min(max(int(0.4 * periods ** (2 / 3)), _FEWEST_COSINES), periods - 1), 1)


def cosines(scores: Floats, count: int) -> Floats:
    """The slowest waves in the scores. They are about independent, and their squares sum to the variance."""
    from scipy import fft

    return fft.dct(scores, norm="ortho")[:, 1 : 1 + count] * np.sqrt(scores.shape[1] / count)


def slow_waves(scores: Floats) -> float:
    """How many waves are slow enough for the most persistent of the scores.

    An AR(1)'s spectrum is fitted to the slow waves alone, by Whittle's likelihood. The correlation of neighbouring
    periods would miss a persistent part that lies under noise.
    """
    power = cosines(scores, 3 * most_cosines(scores.shape[1])) ** 2
    if not (power := power[power.any(axis=1)]).size:
        return math.inf
    waves = np.arange(1, power.shape[1] + 1)
    halving = np.geomspace(1, 8 * len(waves), 40)
    falls = 1 + (waves / halving[:, None]) ** 2
    losses = len(waves) * np.log(power @ falls.T) - np.log(falls).sum(axis=1)
    return max(_FLAT * float(halving[losses.argmin(axis=1)].min()), _FEWEST_COSINES)


def stretch_starts(periods: int, count: int) -> np.ndarray:
    """Where each of so many equal stretches of the periods begins."""
    return np.unique(np.arange(count) * periods // count)
