"""Bounds on the bias from an unobserved confounder (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis).

|bias| ≤ |ρ|·√(cf_y·cf_d/(1 − cf_d))·σν, where σ² is the outcome's residual variance and ν² the second moment of the
Riesz representer. Two passes give σν and its covariance with the estimate. Any number of scenarios is then arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.inference.sandwich import Influence
from dmlframe.inference.scores import Root
from dmlframe.inference.summary import over_repeats
from dmlframe.results.values import Estimate, Evidence, Repeat

MOST_SHARE = 1 - 1e-9
_POOR = 0.9  # of the ν² of constant propensities


class Variances(NamedTuple):
    """The residual variance σ² and the representer's ν², with the (2, rows) scores whose means they are."""

    outcome: float
    representer: float
    scores: Callable[[Batch], Floats]
    poor: bool  # whether the debiased ν² came out lower than it can be
    plain: float  # the mean of the squared representer
    values: Callable[[Batch], Floats]  # (2, rows): the outcome's residual and the representer

    @property
    def size(self) -> float:
        return math.sqrt(self.outcome * self.representer)


class BiasBound(NamedTuple):
    """All that the bounds of one result row need, with an entry for each repeat."""

    estimates: Floats
    sizes: Floats  # σν
    covariances: Floats  # (repeats, 2, 2), of the estimate and σν
    dof: float

    def bounds(self, strengths: Floats, level: float) -> Floats:
        """(4, strengths): the low and high bound, and a one-sided confidence limit for each."""
        (own, cross), (_, other) = self.covariances.transpose(1, 2, 0)[..., None]
        bounds, limits = [], []
        for sign in (-1, 1):
            signed = sign * strengths
            errors = np.sqrt(np.maximum(own + 2 * signed * cross + signed**2 * other, 0))
            bound, error = over_repeats(self.estimates[:, None] + signed * self.sizes[:, None], errors)
            bounds.append(bound)
            limits.append(bound + sign * special.stdtrit(self.dof, level) * error)
        return np.array(bounds + limits)

    def robustness(self, rho: float, level: float) -> tuple[float, float]:
        """The least cf_y = cf_d at which the bounds, and then their confidence limits, take in zero."""
        shares = []
        for pair in (slice(0, 2), slice(2, 4)):
            low, high = 0.0, MOST_SHARE
            for _ in range(8):  # each round narrows the range 64-fold
                grid = np.linspace(low, high, 65)
                below, above = self.bounds(strength(grid, grid, rho), level)[pair]
                first = int(np.append((below <= 0) & (above >= 0), True).argmax())
                low, high = grid[max(first - 1, 0)], grid[min(first, 64)]
            shares.append(1.0 if high == MOST_SHARE else float(high))
        return shares[0], shares[1]


def strength(cf_y: Floats, cf_d: Floats, rho: float) -> Floats:
    """The bias, in units of σν, from a confounder that explains these shares."""
    return abs(rho) * np.sqrt(cf_y * cf_d / (1 - cf_d))


def variances_of(row: Estimate, evidence: Evidence, repeat: Repeat) -> Variances:
    """σ² and ν² in one repeat."""
    rows, riesz = repeat.sandwich.rows, repeat.offers[evidence.coefficient]["riesz"]
    if isinstance(riesz, DMLError):
        raise riesz

    def parts(batch: Batch) -> Floats:
        residual, representer, debiased, *rest = riesz(batch)
        return np.array([residual**2, debiased, representer**2, *rest])

    outcome, debiased, plain, _, *shares = evidence.rows.reduce(lambda batch: parts(batch) @ batch.weights) / rows
    if not outcome > 0:
        raise DMLError(f"{row.outcome!r} is fitted exactly, which leaves a confounder nothing to explain.")
    # The debiased ν² errs low by the representer's mean squared error, and would pass poor propensities off as a robust
    # result. No true ν² is below that of constant propensities; well below it, the plain mean of squares stands in.
    poor = bool(debiased < _POOR * sum(1 / share for share in shares))
    chosen, representer = (2, plain) if poor and plain > debiased else (1, debiased)

    def scores(batch: Batch) -> Floats:
        values = parts(batch)
        return np.array([values[0], values[chosen] - 2 * representer * values[3]])

    return Variances(outcome, representer, scores, poor, plain, lambda batch: riesz(batch)[:2])


def bias_bound(row: Estimate, evidence: Evidence, variances: Sequence[Variances]) -> BiasBound:
    """σν, and its covariance with the estimate, in each repeat."""
    j, roots = evidence.coefficient, [each.solution.root for each in evidence.repeats]
    sandwich = replace(evidence.repeats[0].sandwich, inflation=1.0)

    def meat(batch: Batch, root: Root, found: Variances) -> Any:
        own = root.influence(batch)
        of_size = found.size * (np.array([0.5 / found.outcome, 0.5 / found.representer]) @ found.scores(batch) - 1)
        loadings = np.array([own.loadings[j], np.full(batch.size, 1 / sandwich.rows)])
        return sandwich.meat(batch, Influence(loadings, np.array([own.residual[0], of_size]), own.leverage))

    meats = evidence.rows.reduce(lambda batch: tuple(meat(batch, *pair) for pair in zip(roots, variances, strict=True)))
    covariances = [sandwich.covariance(each, root.parameters) for each, root in zip(meats, roots, strict=True)]
    for covariance, repeat in zip(covariances, evidence.repeats, strict=True):  # the estimate keeps the fit's error
        factors = np.sqrt([repeat.solution.covariance[j, j] / covariance[0, 0], 1])
        covariance *= np.outer(factors, factors)
    sizes = np.array([each.size for each in variances])
    return BiasBound(np.array(evidence.estimates), sizes, np.array(covariances), row.dof)


def benchmark_gains(
    evidence: Evidence, variances: Sequence[Variances], short: Estimate, gain: str
) -> tuple[float, ...]:
    """What some controls add to each model and how they move the estimate, given the `short` fit without them."""
    if short.evidence is None or len(short.evidence.repeats) != len(variances):
        raise DMLError(f"There is no estimate without the benchmark's controls. {short.note}")
    j, found = evidence.coefficient, []
    for repeat, other, full in zip(evidence.repeats, short.evidence.repeats, variances, strict=True):
        less = variances_of(short, short.evidence, other)
        gains = _from_losses(full, less) if gain == "losses" else _from_predictions(evidence, full, less)
        found.append((*gains.clip(0), other.solution.estimate[j] - repeat.solution.estimate[j]))
    return tuple(map(median, zip(*found, strict=True)))


def _from_predictions(evidence: Evidence, full: Variances, short: Variances) -> Floats:
    """The mean squared change in the outcome's predictions and in the representer, relative to σ² and ν².

    These equal the rise in σ² and in ν², since each short function is a projection of the full one. Unlike those
    differences they are never negative, and the shift is minus the mean product of the two changes.
    """
    sums = evidence.rows.reduce(lambda batch: (full.values(batch) - short.values(batch)) ** 2 @ batch.weights)
    return sums / evidence.repeats[0].sandwich.rows / [full.outcome, short.plain]


def _from_losses(full: Variances, short: Variances) -> Floats:
    """The relative rise in σ² and in ν², as DoubleML measures a benchmark."""
    rise = full.plain / short.plain if full.poor or short.poor else full.representer / short.representer
    return np.array([short.outcome / full.outcome - 1, rise - 1])
