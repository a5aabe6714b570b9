"""The bandwidths that minimise the mean squared error of a jump and of its bias.

The steps are those of Calonico, Cattaneo and Titiunik (2014), with the variances of Calonico, Cattaneo, Farrell and
Titiunik (2019). Each bandwidth needs a higher derivative, which is estimated at the bandwidth of the step before.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.equations.local_polynomial import Side

FEWEST_VALUES = 6  # on each side: the first step fits a quartic, in which the furthest value has no weight
_RULE_OF_THUMB = 2.576  # Silverman's constant for the triangular kernel
_HEAPED, _VALUES_IF_HEAPED = 0.2, 10  # the share of rows that repeat a value, and the values that pilots then span
_REGULARISATION = 3  # variances of the estimated bias that are added to its square
FEW_VALUES, _ROWS_TO_A_VALUE = 30, 3
_QUARTIC = 1.5  # times the parabola's bandwidth
_BEYOND = 1 + 1e-8


def rule_of_thumb(sides: Sequence[Side]) -> float:
    """A bandwidth from the running variable alone."""
    values = np.concatenate([-sides[0].distance[::-1], sides[1].distance])
    places = np.array([0.25, 0.75]) * len(values)
    low, high = (values[np.ceil(places).astype(int) - 1] + values[places.astype(int)]) / 2
    spread = min(values.std(ddof=1), (high - low) / 1.349 or np.inf)
    return _pilot(sides, float(_RULE_OF_THUMB * spread * sum(len(side.distinct) for side in sides) ** -0.2), 5)


def optimal(sides: Sequence[Side], outcomes: Sequence[Floats]) -> tuple[float, float]:
    """The bandwidths of the local line and of the parabola that estimates its bias."""
    pilot = rule_of_thumb(sides)

    def best(order: int, derivative: int, wider: Sequence[float], regularisation: float) -> float:
        variance = bias = penalty = 0.0
        for sign, side, values, reach in zip((-((-1) ** derivative), 1), sides, outcomes, wider, strict=True):
            near, far = side.fit(pilot, order), side.fit(reach, order + 1)
            factor = near.omitted(derivative) * (pilot / reach) ** (order + 1)
            variance += near.variance(values, derivative)
            bias += sign * factor * far.coefficients(values)[-1]
            penalty += regularisation and regularisation * factor**2 * far.variance(values, order + 1)
        cost = 2 * (order + 1 - derivative) * (bias**2 + penalty)
        if not variance or not cost:  # the outcome does not vary here, so there is nothing to trade off
            return pilot
        return float(pilot * ((2 * derivative + 1) * variance / cost) ** (1 / (2 * order + 3)))

    cubic = _pilot(sides, best(3, 3, [side.distance[-1] * _BEYOND for side in sides], 0), 5)
    parabola = _bounded(sides, best(2, 2, [cubic] * 2, _REGULARISATION), 4)
    return _bounded(sides, best(1, 0, [parabola] * 2, _REGULARISATION), 3), parabola


def for_coarse(sides: Sequence[Side], bandwidth: float) -> float | None:
    """The bandwidth of a local quartic, if the rows within that of the parabola lie in heaps.

    A fit must then reach across the gaps between them, so the bias that a parabola leaves does not shrink with the
    rows. Nor can a few values show that bias: it has to be taken off unseen.
    """
    counts = ((side.count_values(bandwidth), side.count(bandwidth)) for side in sides)
    coarse = any(values < min(FEW_VALUES, rows / _ROWS_TO_A_VALUE) for values, rows in counts)
    return _bounded(sides, _QUARTIC * bandwidth, 5) if coarse else None


def _pilot(sides: Sequence[Side], bandwidth: float, values: int) -> float:
    bandwidth = _bounded(sides, bandwidth, values)
    if all(1 - len(side.distinct) / len(side.distance) < _HEAPED for side in sides):
        return bandwidth
    return max(bandwidth, *(float(side.distinct[:_VALUES_IF_HEAPED][-1]) * _BEYOND for side in sides))


def _bounded(sides: Sequence[Side], bandwidth: float, values: int) -> float:
    """No wider than the data, and wide enough to give weight to some `values` and rows on each side."""
    bandwidth = min(bandwidth, max(float(side.distance[-1]) for side in sides))
    for side in sides:
        needed = max(values, int(side.edges.searchsorted(FEWEST_IN_ARM)))
        last, beyond = side.distinct[:needed][-1], side.distinct[: needed + 1][-1]
        bandwidth = max(bandwidth, float(last + beyond) / 2 if beyond > last else 1.1 * float(last))
    return bandwidth
