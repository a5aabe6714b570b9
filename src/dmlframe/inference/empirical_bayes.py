"""Shrinking many noisy estimates towards their mean, with intervals that assume no shape for the true values.

The estimates are posterior means in a normal hierarchy. The intervals are the robust ones of Armstrong, Kolesár and
Plagborg-Møller (2022), which need only the mean square of the true values around their centre. Here that is an upper
bound, taken among estimates of like precision, since it is itself noisy and may differ with the precision.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats

FEWEST = 4  # estimates; with fewer, no pull towards their mean lowers the error whatever the truth is (Stein)
_POWERS = {0: 0.8, 1: 0.1, 2: 0.1}  # of the noise, as which the true values' variance may grow; and their prior chances
_FURTHEST = 2.0  # standard errors by which an estimate may be moved (Efron and Morris 1972)
_APART = 2.5  # standard deviations from the centre, beyond which an estimate also keeps its own interval
_LIKE = 0.35  # the width of the kernel, in the log of the standard error
_ASSURANCE = 0.75  # of the bound on the mean square; the critical value's worst case has room for the rest


class Shrunk(NamedTuple):
    estimate: Floats
    low: Floats
    high: Floats


def shrink(own: Shrunk, variances: Floats, covariance_with: Callable[[Floats], Floats], level: float) -> Shrunk:
    """Shrink estimates that come with their `own` intervals.

    `covariance_with(weights)` gives each estimate's covariance with that weighted sum of them all.
    """
    if len(variances) < FEWEST:
        return own
    estimates, normal = own.estimate, special.ndtri((1 + level) / 2)

    def around_mean(shares: Floats, crossed: Floats) -> Floats:
        """The variance of each estimate less the mean."""
        return np.maximum(variances - 2 * crossed + shares @ crossed, 1e-9 * variances)

    # Noise that the estimates share does not spread them out, so only the rest is a reason to shrink.
    shares = 1 / variances / (1 / variances).sum()
    noise = variances * around_mean(shares, covariance_with(shares)) / around_mean(shares, variances * shares)
    means, spread = _posterior(estimates, noise)
    reach = _FURTHEST * np.sqrt(variances)
    means = means.clip(estimates - reach, estimates + reach)

    shares = 1 / (spread + noise) / (1 / (spread + noise)).sum()
    centre, crossed = shares @ estimates, covariance_with(shares)
    apart = around_mean(shares, crossed)
    squares = _mean_square(estimates - centre, apart, spread, variances)
    kept = squares / (squares + apart)
    error = np.sqrt(kept**2 * variances + 2 * kept * (1 - kept) * crossed + (1 - kept) ** 2 * (shares @ crossed))
    # The own interval is longer than a normal one where its variance rests on few rows or events.
    stretch = np.maximum(own.high - estimates, estimates - own.low) / (normal * np.sqrt(variances))
    half = stretch * error * critical_value((1 - kept) ** 2 * squares / (stretch * error) ** 2, level)
    middle = centre + kept * (estimates - centre)
    low, high = np.minimum(middle - half, means), np.maximum(middle + half, means)
    outlying = np.abs(estimates - centre) > _APART * np.sqrt(spread + apart)
    return Shrunk(
        means, np.where(outlying, np.minimum(low, own.low), low), np.where(outlying, np.maximum(high, own.high), high)
    )


def _posterior(estimates: Floats, noise: Floats) -> tuple[Floats, float]:
    """The posterior means, and the median variance of the true values if that is the same at every precision.

    Their mean and variance have flat priors. With equal noise that is Stein's harmonic prior, under which the expected
    squared error is never above the raw one. The variance may also grow as a power of the noise: otherwise the precise
    estimates would set it, and noisy ones that truly lie further out would be pulled too far.
    """
    scales = np.geomspace(1e-4 * noise.min(), 1e4 * (noise.max() + estimates.var()), 300)
    relative, fits, pulls = noise / np.exp(np.log(noise).mean()), [], []
    for power, chance in _POWERS.items():
        precisions = 1 / (scales[:, None] * relative**power + noise)
        deviations = estimates - (precisions @ estimates / precisions.sum(axis=1))[:, None]
        fit = (np.log(precisions) - precisions * deviations**2).sum(axis=1) - np.log(precisions.sum(axis=1))
        fits.append(fit / 2 + np.log(chance * scales))
        pulls.append(special.softmax(fits[-1]) @ (precisions * deviations))
    means = estimates - noise * (special.softmax(special.logsumexp(fits, axis=1)) @ np.array(pulls))
    return means, float(scales[special.softmax(fits[0]).cumsum().searchsorted(0.5)])


def _mean_square(deviations: Floats, noise: Floats, spread: float, variances: Floats) -> Floats:
    """For each estimate, an upper bound on the mean squared true deviation among those of like precision."""
    sizes, expected = np.log(variances) / 2, spread + noise
    nodes = np.linspace(sizes.min(), sizes.max(), 2 + int(4 * np.ptp(sizes) / _LIKE))
    weights = special.softmax(-(((nodes[:, None] - sizes) / _LIKE) ** 2) / 2 - 2 * np.log(expected), axis=1)
    typical = weights @ noise
    total = np.maximum(weights @ deviations**2, typical)
    dof = (weights @ expected) ** 2 / (weights**2 @ expected**2) * (1 - 1 / len(noise))  # Satterthwaite's
    return np.interp(sizes, nodes, total * dof / special.chdtri(dof, _ASSURANCE) - typical)


def critical_value(mean_square: Floats, level: float) -> Floats:
    """The c for which |Z + b| ≤ c with chance `level`, whatever the distribution of a bias b with this mean square."""
    tolerated, values = _tolerated(level)
    beyond = values[-1] * np.sqrt(mean_square / tolerated[-1])  # out there it is Chebyshev's bound
    return np.where(mean_square > tolerated[-1], beyond, np.interp(mean_square, tolerated, values))


@functools.lru_cache(maxsize=8)
def _tolerated(level: float) -> tuple[Floats, Floats]:
    """The largest mean square that each of many critical values allows. The worst bias is either 0 or one value b."""
    values = special.ndtri((1 + level) / 2) + np.append(0, np.geomspace(1e-3, 1e3, 300))[:, None]

    def missed(bias: Floats | float) -> Floats:
        return special.ndtr(bias - values) + special.ndtr(-bias - values)

    # b is no smaller than the constant bias that uses up the whole allowance, which bisection finds.
    low, high = np.zeros_like(values), values + 10
    for _ in range(50):
        middle = (low + high) / 2
        low, high = np.where(missed(middle) < 1 - level, (middle, high), (low, middle))
    biases = high + np.linspace(0, 8, 400)
    squares = biases**2 * (1 - level - missed(0.0)) / np.maximum(missed(biases) - missed(0.0), 1e-300)
    return np.append(0, squares[1:].min(axis=1)), values[:, 0]
