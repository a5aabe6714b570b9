"""Many tests at once: adjusted p-values and simultaneous intervals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from dmlframe.core.arrays import Codes, Floats, as_correlations, distinct
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Keyed

CLASSIC = ("holm", "bonferroni", "bh")
MOST_LINKED = 4000
_DRAWS = 20_000
_MOST_VALUES = 40_000_000


def classic(p_values: Floats, name: str) -> Floats:
    """P-values adjusted by Holm's steps down, Bonferroni's factor, or Benjamini and Hochberg's steps up."""
    count, order, adjusted = len(p_values), p_values.argsort(), np.empty(len(p_values))
    rank, rising = np.arange(1, count + 1), p_values[order]
    if name == "holm":
        adjusted[order] = np.maximum.accumulate(rising * (count + 1 - rank))
    elif name == "bh":
        adjusted[order] = np.minimum.accumulate((rising * count / rank)[::-1])[::-1]
    else:
        adjusted[order] = rising * count
    return adjusted.clip(max=1)


def draws_from_influence(influences: Sequence[Keyed], seed: int) -> Floats:
    """(estimates, draws) of a multiplier bootstrap with one normal multiplier for each unit, standardised.

    Such draws are normal with the influences' correlation, so they are taken from it and cost nothing in the rows.
    Estimates that share no unit are independent.
    """
    matrix = by_unit(influences)
    family = _linked(matrix)
    draws = _normals(len(influences), seed)
    order = family.argsort(kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(family[order])) + 1):
        if len(members) > MOST_LINKED:
            raise DMLError(
                f"{len(members):,} estimates share rows or clusters, and the bootstrap takes at most {MOST_LINKED:,}. "
                "Use adjust='holm' or 'bh'."
            )
        if len(members) > 1:
            part = matrix if len(members) == len(influences) else matrix[members]
            draws[members] = _exact_margins(_root((part @ part.T).toarray()) @ draws[members])
    return draws


def by_unit(influences: Sequence[Keyed]) -> Any:
    """The influences as one sparse (estimates, units) matrix."""
    from scipy import sparse

    units = distinct(np.concatenate([keyed.ids for keyed in influences]))
    place = np.concatenate([units.searchsorted(keyed.ids) for keyed in influences])
    starts = np.cumsum([0, *(len(keyed.ids) for keyed in influences)])
    values = np.concatenate([keyed.sums[0] for keyed in influences])
    return sparse.csr_array((values, place, starts), shape=(len(influences), len(units)))


def _linked(matrix: Any) -> Codes:
    """A label for each estimate, the same for any that a chain of shared units joins."""
    from scipy import sparse

    count, units = matrix.shape
    owner = np.empty(units, np.int32)  # any one of the estimates that use the unit
    owner[matrix.indices] = np.arange(count, dtype=np.int32).repeat(np.diff(matrix.indptr))
    links = sparse.csr_array((np.ones(matrix.nnz, bool), owner[matrix.indices], matrix.indptr.copy()), (count, count))
    links.sum_duplicates()
    return sparse.csgraph.connected_components(links, directed=False)[1]


def draws_from_covariance(covariance: Floats, seed: int) -> Floats:
    """The draws of `draws_from_influence`, for estimates whose covariance is already known."""
    return _exact_margins(_root(covariance) @ _normals(len(covariance), seed))


def _normals(count: int, seed: int) -> Floats:
    return np.random.default_rng(seed).standard_normal((count, max(min(_DRAWS, _MOST_VALUES // count), 2000)))


def _exact_margins(draws: Floats) -> Floats:
    """Each size becomes the quantile of its rank, so that only the dependence is left to simulation."""
    quantiles = special.ndtri(0.5 + (np.arange(draws.shape[1]) + 0.5) / (2 * draws.shape[1]))
    np.put_along_axis(draws, np.abs(draws).argsort(axis=1), quantiles, axis=1)
    return draws


def _root(covariance: Floats) -> Floats:
    """The symmetric root of the correlation, which unlike Cholesky's exists for duplicates too."""
    values, vectors = np.linalg.eigh(as_correlations(covariance)[0])
    return (vectors * np.sqrt(np.where(values > 1e-10, values, 0))) @ vectors.T


def romano_wolf(p_values: Floats, draws: Floats) -> Floats:
    """Step down from the smallest p-value. Going through p-values keeps each test's own degrees of freedom."""
    order = p_values.round(14).argsort(kind="stable")
    thresholds, largest = -special.ndtri(p_values / 2), np.zeros(draws.shape[1])
    adjusted = np.empty(len(order))
    for left, test in enumerate(order[::-1], 1):
        np.maximum(largest, np.abs(draws[test]), out=largest)
        # The true value lies between the raw p-value and Holm's, so those bounds only remove simulation error.
        adjusted[test] = np.clip((largest >= thresholds[test]).mean(), p_values[test], p_values[test] * left)
    adjusted[order] = np.maximum.accumulate(adjusted[order])
    return adjusted


def joint_level(draws: Floats, level: float) -> float:
    """The level at which separate intervals all cover together with probability `level`."""
    critical = np.quantile(np.abs(draws).max(axis=0), level)
    return float(np.clip(1 - 2 * special.ndtr(-critical), level, 1 - (1 - level) / len(draws)))
