"""The last step of a log odds ratio where a control's levels are too thin to learn: a conditional logit.

An intercept for each level would inflate θ by about one over the rows in a level. Given how many events a level has,
which of its rows have them no longer depends on its intercept.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError, listed
from dmlframe.design.absorb import Within
from dmlframe.equations.logistic import Logistic, no_finite_fit, prior_of
from dmlframe.inference.scores import Noise, is_singular
from dmlframe.learners.linear_model import expit

_STEPS, _THERE, _LONGEST = 60, 1e-7, 2.0  # and the last two as changes in the log odds
_WAVES = 15  # enough to invert a count's characteristic function to about eight digits
_LEAST = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class _Conditional(Logistic):
    swept: Floats  # the columns less their means in each level, scaled as in a Newton step
    errors: Floats

    def noise(self, batch: Batch) -> Noise:
        return Noise(self.odds.doses.units * (self.projection @ self.swept), self.errors)


def within_levels(pooled: Logistic, within: Within) -> Logistic:
    """Fit `pooled` again, comparing only rows that share every absorbed level. Such a design is one batch."""
    batch = within.plain.batch
    place = np.unique(within.effects.places, axis=1, return_inverse=True)[1].ravel()
    events, (offset, columns) = pooled.odds.outcome.task.target.values(batch), pooled.columns(batch)
    sizes, counts = np.bincount(place), np.bincount(place, events).astype(float)
    # A level is one observation, so it has one weight. With only events, or none, it says nothing of θ.
    weights = (np.bincount(place, batch.weights) / sizes * ((counts > 0) & (counts < sizes)))[place]
    if not weights.any():
        raise InapplicableError(
            f"No rows that share their {listed(within.effects.names)} differ in the outcome, so estimand='log_odds' "
            "has nothing to compare. Merge those levels into larger ones, or use estimand='coef'."
        )
    prior, coefs = prior_of(pooled.count, pooled.recalibrates), pooled.coefs
    prior[pooled.count] = 1.0  # the levels leave nothing of the constant
    for _ in range(_STEPS):
        chance = chances_given(counts, place, offset + coefs @ columns)
        variance = np.maximum(chance * (1 - chance), _LEAST)
        shares = variance / np.bincount(place, variance)[place]
        swept = columns - np.array([np.bincount(place, shares * column)[place] for column in columns])
        # Hájek's approximation to the covariance of the events, which is exact for pairs.
        variance /= np.maximum(1 - np.bincount(place, shares**2), _LEAST)[place]
        if is_singular(curvature := (swept * (weights * variance)) @ swept.T + np.diag(prior)):
            break
        step = np.linalg.solve(curvature, swept @ (weights * (events - chance)) - prior * coefs)
        if (longest := np.abs(step).max()) < _THERE:
            scale = np.sqrt(weights / batch.weights * variance)
            swept, errors = swept * scale, (events - chance) * scale / variance
            model = _Conditional(pooled.odds, pooled.recalibrates, coefs, pooled.projection, swept=swept, errors=errors)
            return model.settled(curvature, float(np.abs(events - chance) @ (weights > 0)))
        coefs = coefs + step * min(_LONGEST / longest, 1.0)
    raise no_finite_fit(pooled.odds)


def chances_given(counts: Floats, place: Ints, index: Floats) -> Floats:
    """Each row's chance of an event, given its log odds and the count of events in its level.

    That is p·P(the others have count − 1) / P(all have count), and both follow from the characteristic function.
    """
    # Any intercepts give the same answer, but only those that make the count likely keep it above rounding.
    aims, intercepts = counts.clip(0.5, np.bincount(place) - 0.5), np.zeros(len(counts))
    for _ in range(_STEPS):
        chance = expit(index + intercepts[place])
        gaps, variances = aims - np.bincount(place, chance), np.bincount(place, chance * (1 - chance))
        if np.abs(gaps).max() < 0.1:
            break
        intercepts += (gaps / variances).clip(-1, 1)
    spacing, own, whole = 2 * np.pi / np.maximum(2 * _WAVES + 1, 10 * np.sqrt(variances)), chance, np.ones(len(counts))
    for wave in range(1, 1 + _WAVES):
        event = chance * np.exp(1j * wave * spacing)[place]
        logs = np.log(factors := 1 - chance + event)
        level = np.exp(np.bincount(place, logs.real) + 1j * (np.bincount(place, logs.imag) - wave * spacing * counts))
        own, whole = own + 2 * (level[place] * event / factors).real, whole + 2 * level.real
    return (own / whole[place]).clip(0, 1)
