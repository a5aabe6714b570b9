"""The jump of an outcome at a cutoff over that of the treatment, as a linear score.

The estimate is a weighted sum of the rows, and its robust variance (Calonico, Cattaneo and Titiunik 2014) is that of
the same sum of their noise. So the weights serve as an instrument, and the engine's sandwich and its test under a weak
first stage apply.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.equations.cutoff import Cutoff
from dmlframe.equations.local_polynomial import Limit
from dmlframe.inference.scores import Noise, Score, Terms
from dmlframe.inference.weak import STRONG

_AMPLE = 1.5 * STRONG  # a first-stage F that is strong however the sandwich is corrected
_VALUES_FOR_A_CUBIC = 4
_HEAPED = 1.25  # rows to a value
_SHOCK_REACH, _FEWEST_DEPARTURES = 3, 20  # in bandwidths; and values


class Jump(NamedTuple):
    """One variable's limit above the cutoff, less its limit below it."""

    values: Sequence[Floats]  # on each side
    plain: float
    corrected: float
    noise: list[Floats]  # of each side's first rows
    variance: float  # of the corrected jump, with the two sides taken as independent

    @staticmethod
    def of(limits: Sequence[Limit], values: Sequence[Floats]) -> Jump:
        pairs = list(zip(limits, values, strict=True))
        below, above = (np.array([each.local.coefficients(own)[0], each.coefficients(own)[0]]) for each, own in pairs)
        noise = [limit.residuals(own) for limit, own in pairs]
        variance = sum(each.side.variance(each.loadings * own) for each, own in zip(limits, noise, strict=True))
        plain, corrected = (above - below).tolist()
        return Jump(values, plain, corrected, noise, float(variance))


class Ratio(NamedTuple):
    """The outcome's jump over the treatment's, corrected for bias by a linear step from `start`."""

    limits: Sequence[Limit]
    outcome: Jump
    treatment: Jump
    start: float
    denominator: float
    strong: bool  # whether the first stage is

    @staticmethod
    def of(limits: Sequence[Limit], outcome: Jump, treatment: Jump) -> Ratio:
        """The usual start is the plain ratio. Under a weak first stage that means nothing, and the Anderson-Rubin
        test needs the ratio of the corrected jumps.
        """
        strong = min(treatment.plain**2, treatment.corrected**2) > _AMPLE * treatment.variance
        top, bottom = (outcome.plain, treatment.plain) if strong else (outcome.corrected, treatment.corrected)
        return Ratio(limits, outcome, treatment, top / bottom, bottom, strong)

    def _linearised(self, outcome: Any, treatment: Any) -> Any:
        return (outcome - self.start * treatment) / self.denominator

    @property
    def _noise(self) -> list[Floats]:
        return list(map(self._linearised, self.outcome.noise, self.treatment.noise))

    def leftover(self) -> float:
        """How far a local cubic on the same rows would move the estimate, if by more than that move's own error."""
        reach = max(self.limits[0].local.bandwidth, self.limits[0].noisy.bandwidth)
        if not self.strong or min(each.side.count_values(reach) for each in self.limits) < _VALUES_FOR_A_CUBIC:
            return 0.0
        shift = variance = 0.0
        for place, (limit, noise) in enumerate(zip(self.limits, self._noise, strict=True)):
            change = Limit.of_polynomial(limit.side, reach, 3).loadings - limit.loadings
            values = self._linearised(*(each.values[place][: limit.rows] for each in (self.outcome, self.treatment)))
            shift += (2 * place - 1) * float(change @ (values - values[0]))
            variance += float(limit.side.variance(change * noise))
        return shift if shift**2 > variance else 0.0

    def shared_shocks(self) -> float:
        """The error from shocks that the rows at one value of the running variable share, as a school's pupils do.

        Noise that is measured among such rows leaves those out. They show where a value's mean departs from the line
        between its neighbours' by more than that noise explains.
        """
        found, squares = [], 0.0
        for place, limit in enumerate(self.limits):
            side = limit.side
            edges = side.edges[: 1 + side.count_values(_SHOCK_REACH * limit.noisy.bandwidth)]
            if len(edges) <= 3 or edges[-1] < _HEAPED * len(edges):
                continue
            values = self._linearised(*(each.values[place][: edges[-1]] for each in (self.outcome, self.treatment)))
            found.append(_departures(side.distinct[: len(edges) - 1], edges, values))
            squares += float(np.square(np.add.reduceat(limit.loadings, edges[edges < limit.rows])).sum())
        excess = np.concatenate([np.empty(0), *found])
        # Neighbouring departures overlap, which about doubles the variance of their mean.
        if len(excess) < _FEWEST_DEPARTURES or excess.mean() <= 2 * excess.std() * (2 / len(excess)) ** 0.5:
            return 0.0
        return float((excess.mean() * squares) ** 0.5)

    def score(self, cutoff: Cutoff) -> Score:
        (below, above), uptake = self.limits, self.treatment.corrected
        estimate = self.start + self._linearised(self.outcome.corrected, uptake)
        loadings, residual = cutoff.placed([-below.loadings, above.loadings]), cutoff.placed(self._noise) * uptake
        instrument = loadings * cutoff.placed([1 / limit.side.weights[: limit.rows] for limit in self.limits])
        unit = instrument / (instrument @ loadings)  # a variable with a jump of 1

        def having(jump: float, noise: Floats) -> Floats:
            return noise + (jump - loadings @ noise) * unit

        regressor = having(uptake, cutoff.placed(self.treatment.noise))
        left = having(0.0, residual) + estimate * regressor
        return Score(
            lambda batch: Terms(left[batch.span], regressor[None, batch.span], instrument[None, batch.span]),
            # The residuals allow for leverage already, so this takes back what the sandwich would add.
            leverage=lambda batch: -unit[batch.span] * loadings[batch.span],
            noise=lambda batch: Noise(instrument[None, batch.span], residual[batch.span]),
            conditional=True,
        )


def _departures(places: Floats, edges: Ints, values: Floats) -> Floats:
    """For each heap but the outer two, an unbiased estimate of the variance of the heaps' own shocks."""
    sizes = np.diff(edges)
    means = np.add.reduceat(values, edges[:-1]) / sizes
    squares = np.add.reduceat((values - means.repeat(sizes)) ** 2, edges[:-1])
    noise = np.where(sizes > 1, squares / np.maximum(sizes - 1, 1), squares.sum() / (sizes - 1).sum()) / sizes
    share = (places[2:] - places[1:-1]) / (places[2:] - places[:-2])
    departure = means[1:-1] - share * means[:-2] - (1 - share) * means[2:]
    expected = noise[1:-1] + share**2 * noise[:-2] + (1 - share) ** 2 * noise[2:]
    return (departure**2 - expected) / (1 + share**2 + (1 - share) ** 2)
