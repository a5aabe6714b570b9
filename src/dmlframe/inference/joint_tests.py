"""Several estimates at once: in one test, and in one band."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, as_correlations
from dmlframe.core.samples import Keyed
from dmlframe.inference import multiple

MOST_POINTS = 500  # past which a band is Scheffé's


def wald(estimates: Floats, covariance: Floats, dof: float) -> tuple[float, float]:
    """The F statistic and p-value for all being zero. Hotelling's form allows for a covariance from few clusters."""
    count, size = len(estimates), np.sqrt(covariance.diagonal())
    left = dof - count + 1
    if not count or left < 1 or not size.all():
        return math.nan, math.nan
    values, vectors = np.linalg.eigh(covariance / np.outer(size, size))
    if values[0] < 1e-12:
        return math.nan, math.nan
    statistic = float(((estimates / size) @ vectors) ** 2 @ (1 / values)) * left / (count * dof)
    return statistic, float(special.fdtrc(count, left, statistic))


def all_zero(estimates: Floats, covariance: Floats, dofs: Floats) -> tuple[float, float]:
    """`wald` for estimates that each have degrees of freedom of their own.

    Those are pooled so as to match the total variance of the covariance's entries. Where that leaves too few, there is
    no statistic, and the p-value is Bonferroni's bound on each estimate's own t test.
    """
    count, roots = len(dofs), dofs**-0.5
    if np.isnan(wald(estimates, covariance, count)[1]):  # the covariance is singular
        return math.nan, math.nan
    if (pooled := count * (count + 1) / (roots.sum() ** 2 + roots @ roots)) > count - 1e-9:
        return wald(estimates, covariance, max(pooled, count))
    least = 2 * special.stdtr(dofs, -np.abs(estimates) / np.sqrt(covariance.diagonal())).min()
    return math.nan, min(count * float(least), 1.0)


def p_equal(estimates: Floats, std_errors: Floats, dofs: Floats, correlation: Floats | None, dof: float) -> float:
    """The p-value for all being equal. Independent estimates get Welch's test, with each one's degrees of freedom."""
    count = len(estimates)
    if count < 2 or not std_errors.all():
        return math.nan
    if correlation is not None:
        covariance = correlation * np.outer(std_errors, std_errors)
        differences = covariance[1:, 1:] - covariance[1:, :1] - covariance[:1, 1:] + covariance[0, 0]
        return wald(estimates[1:] - estimates[0], differences, dof)[1]
    precision = std_errors**-2
    shares = precision / precision.sum()
    spread = precision @ (estimates - shares @ estimates) ** 2 / (count - 1)
    correction = ((1 - shares) ** 2 / dofs).sum() / (count**2 - 1)
    return float(special.fdtrc(count - 1, 1 / (3 * correction), spread / (1 + 2 * (count - 2) * correction)))


def correlation_of(influences: Sequence[Keyed]) -> Floats | None:
    """The correlation of estimates, from what each cluster adds to each. None if they share no cluster."""
    matrix = multiple.by_unit(influences)
    if matrix.nnz == matrix.shape[1]:
        return None
    return as_correlations((matrix @ matrix.T).toarray())[0]


def band_level(points: Floats, covariance: Floats, level: float, seed: int) -> float:
    """The level at which the intervals of every column of `points` · coefficients all cover together."""
    points = np.unique(points, axis=1)
    if points.shape[1] > MOST_POINTS:
        return scheffe_level(len(points), level)
    sizes = np.sqrt(np.maximum(variances_at(points, covariance), 1e-300))
    coefficients = np.sqrt(covariance.diagonal())[:, None] * multiple.draws_from_covariance(covariance, seed)
    return multiple.joint_level((points / sizes).T @ coefficients, level)


def scheffe_level(coefficients: int, level: float) -> float:
    """The level at which the intervals of every possible combination of so many coefficients cover together."""
    return float(1 - 2 * special.ndtr(-np.sqrt(special.chdtri(coefficients, 1 - level))))


def variances_at(points: Floats, covariance: Floats) -> Floats:
    """The variance of each column of `points` · coefficients."""
    return ((covariance @ points) * points).sum(axis=0)
