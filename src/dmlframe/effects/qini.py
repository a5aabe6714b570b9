"""What treating the rows with the highest predictions gains, and whether that beats treating as many at random."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy import special

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.effects.questions import workers_within
from dmlframe.effects.scored import Scored
from dmlframe.effects.sorting import stable_order
from dmlframe.inference.scores import Noise, Terms
from dmlframe.inference.summary import over_repeats, t_columns
from dmlframe.results.values import Estimate
from dmlframe.sources.group_index import rows_of_each

COLUMNS = dict.fromkeys(("share", "random", "area", "area_low", "area_high", "p_area"), pl.Float64)
TIED = 1e-10  # predictions this close, for their size, differ only by rounding
_WINDOW = 0.05  # the share on either side of a cutoff whose effect stands for that at the cutoff
_SLICES, _SLICE_ROWS = 20, 100


@dataclass(frozen=True, eq=False)
class _Ranks:
    """Each row's place within its fold, from the top, as shares of the weight. Tied rows have one span."""

    start: Floats
    width: Floats  # above zero
    folds: Sequence[Ints]

    @property
    def middle(self) -> Floats:
        return self.start + self.width / 2

    def chance(self, share: float) -> Floats:
        """Of being in the top share, if ties are drawn by lot."""
        out = share - self.start
        out /= self.width
        return out.clip(0, 1, out=out)


def _ranks(predictions: Floats, weights: Floats, folds: Ints) -> _Ranks:
    start, end = np.empty((2, len(predictions)))
    members = [rows[stable_order(-predictions[rows])] for _, rows in rows_of_each(folds)]
    for rows in members:
        ties = np.append(0, (-np.diff(predictions[rows]) > TIED * np.abs(predictions[rows]).max()).cumsum())
        edges = np.append(0, np.bincount(ties, weights[rows]).cumsum())
        start[rows], end[rows] = edges[ties] / edges[-1], edges[ties + 1] / edges[-1]
    return _Ranks(start, np.maximum(end - start, 1e-300), members)


def qini(
    row: Estimate,
    repeats: Sequence[Scored],
    predictions: Sequence[Floats],
    held_out: bool,
    points: int,
    level: float,
    threads: int,
    note: str | None = None,
) -> list[Estimate]:
    """A finding for each share. Each repeat has its own predictions, which are NaN for the rows that have none.

    `held_out` predictions come from a model for each fold, with a level of its own, so they are ranked within folds.
    """
    shares = np.arange(1, points + 1) / points
    curves = [_curve(scored, own, held_out, shares, threads) for scored, own in zip(repeats, predictions, strict=True)]
    estimates, errors, dofs = np.moveaxis(np.array(curves), 2, 0)
    (*gains, area), (*std_errors, area_error) = over_repeats(estimates, errors)
    *dofs, area_dof = np.median(dofs, axis=0)
    test = t_columns(np.array(area), np.array(area_error), np.array(area_dof), level)
    flat = area == area_error == 0
    shared = {
        "area": float(area),
        "area_low": float(test["conf_low"]),
        "area_high": float(test["conf_high"]),
        "p_area": 1.0 if flat else float(special.stdtr(area_dof, -test["statistic"])),
    }
    findings, size = [], int(repeats[0].batch.stands_for.sum())
    note = "The model predicts the same effect for every row, so its ranking is by lot." if flat else note
    for share, gain, error, dof in zip(shares, gains, std_errors, dofs, strict=True):
        own = "One cluster holds most of this share, so it has no interval." if math.isnan(error) else note
        details = {"share": float(share), "random": float(share * gains[-1]), **shared}
        findings.append(row.finding(details, size, own, gain, error, dof))
    return findings


def _curve(
    scored: Scored, predictions: Floats, held_out: bool, shares: Floats, threads: int
) -> list[tuple[float, float, float]]:
    """The estimate, error and degrees of freedom of the gain at each share, and then of the area.

    A gain is its share of the average effect, to which every row contributes, plus what the ranked rows show that
    the ranking adds. The cutoffs are estimated too, which takes the effect at a cutoff out of the rows' influence.
    """
    rows, is_mean = np.flatnonzero(~np.isnan(predictions)), not np.ptp(scored.terms.regressors)
    folds = scored.block[rows].astype(np.int64) if held_out else np.zeros(len(rows), np.int64)
    ranks = _ranks(predictions[rows], scored.batch.weights[rows], folds)
    if not is_mean:
        scored, rows = _as_mean(scored.take(rows), ranks), np.arange(len(rows))
    signal, weights = scored.terms.outcome / scored.terms.regressors[0], scored.batch.weights[rows]
    own, scale = signal[rows], scored.batch.weights.sum() / weights.sum()
    bias = 0.0 if scored.repeat.solution.bias is None else float(np.abs(scored.repeat.solution.bias).max())

    def solved(share: float, loadings: Floats, added: Floats) -> tuple[float, float, float]:
        mean = np.average(added, weights=weights)
        values, pulls = share * signal + mean, np.full(len(signal), share)
        values[rows] += scale * (added - mean)
        pulls[rows] += scale * loadings
        estimate, error, dof = _mean(scored, values, pulls)
        return estimate, math.hypot(error, share * bias), dof

    def gain(share: float) -> tuple[float, float, float]:
        near = weights * (ranks.chance(share + _WINDOW) - ranks.chance(share - _WINDOW))
        beyond = ranks.chance(share) - share
        return solved(share, beyond, (own - own @ near / near.sum()) * beyond)

    found = workers_within(threads, len(signal)).map(gain, shares.tolist())
    lead = 0.5 - ranks.middle
    return [*found, solved(0.0, lead, own * lead + _gain_above(own, weights, ranks))]


def _gain_above(signal: Floats, weights: Floats, ranks: _Ranks) -> Floats:
    """The curve at each row's own rank, centred: what the row does to the area by pushing the others down."""
    out = np.empty(len(signal))
    for rows in ranks.folds:
        ties = np.unique(ranks.start[rows], return_inverse=True)[1]
        sums = np.bincount(ties, (weights * signal)[rows]) / weights[rows].sum()
        above = (sums.cumsum() - sums / 2)[ties]
        out[rows] = above - np.average(above, weights=weights[rows]) if ties.any() else 0.0
    return out


def _as_mean(scored: Scored, ranks: _Ranks) -> Scored:
    """A regression's score as a signal whose mean is the effect, in each slice of the ranking.

    One regression on all of a top share would weigh its rows by how much their treatment varies, and a gain counts
    every row alike.
    """
    outcome, (regressor,), (instrument,) = scored.terms
    weights, count = scored.batch.weights, int(np.clip(len(outcome) // _SLICE_ROWS, 1, _SLICES))
    slices = np.unique((ranks.middle * count).astype(int), return_inverse=True)[1]
    mass, moments, slopes = (
        np.bincount(slices, weights * each) for each in (1.0, instrument * outcome, instrument * regressor)
    )
    if (slopes <= 1e-9 * slopes.sum()).any():
        raise DMLError("The treatment does not vary in some part of the ranking, so the gain there is not identified.")
    effects, representer = (moments / slopes)[slices], instrument * (mass / slopes)[slices]
    residual, ones = outcome - effects * regressor, np.ones((1, len(outcome)))
    terms = Terms(effects + representer * residual, ones, ones)
    return replace(scored, terms=terms, noise=Noise(representer[None], residual), leverage=None)


def _mean(scored: Scored, values: Floats, pulls: Floats) -> tuple[float, float, float]:
    """The mean of some values under the fit's sandwich. `pulls` is how much of each row's noise is in them."""
    if not values.any():
        return 0.0, 0.0, float(scored.repeat.solution.dofs.min())
    ones = np.ones((1, len(values)))
    noise = scored.noise and scored.noise._replace(representer=scored.noise.representer * pulls)
    try:
        solution = replace(scored, terms=Terms(values, ones, ones), noise=noise).solve()
    except InapplicableError:
        return float(np.average(values, weights=scored.batch.weights)), math.nan, math.nan
    return float(solution.estimate[0]), float(solution.std_error[0]), float(solution.dofs[0])
