"""The jump of an outcome at a cutoff over that of the treatment, as a linear score.

The estimate is a weighted sum of the rows, and its robust variance (Calonico, Cattaneo and Titiunik 2014) is that of
the same sum of their noise. So the weights serve as an instrument, and the engine's sandwich and its test under a weak
first stage apply.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.equations.cutoff import Cutoff
from dmlframe.equations.local_polynomial import Limit
from dmlframe.inference.scores import Noise, Score, Terms
from dmlframe.inference.weak import STRONG

_AMPLE = 1.5 * STRONG  # a first-stage F that is strong however the sandwich is corrected


class Jump(NamedTuple):
    """Above the cutoff less below it."""

    plain: float  # between the local lines
    corrected: float
    noise: Floats  # of each of the design's rows
    variance: float  # of the corrected jump, with the two sides taken as independent

    @staticmethod
    def of(cutoff: Cutoff, limits: Sequence[Limit], values: Sequence[Floats]) -> Jump:
        pairs = list(zip(limits, values, strict=True))
        below, above = (np.array([limit.line.coefficients(own)[0], limit.curve(own)[0]]) for limit, own in pairs)
        noise = [limit.residuals(own) for limit, own in pairs]
        variance = sum(each.line.side.variance(each.loadings * own) for each, own in zip(limits, noise, strict=True))
        plain, corrected = (above - below).tolist()
        return Jump(plain, corrected, cutoff.placed(noise), float(variance))


def score_of(cutoff: Cutoff, limits: Sequence[Limit], outcome: Jump, treatment: Jump) -> Score:
    """The score whose root is the bias-corrected ratio of two jumps."""
    # The usual correction is linear around the plain ratio. Under a weak first stage that point means nothing, and
    # the Anderson-Rubin test needs the ratio of the corrected jumps.
    strong = min(treatment.plain**2, treatment.corrected**2) > _AMPLE * treatment.variance
    top, bottom = (outcome.plain, treatment.plain) if strong else (outcome.corrected, treatment.corrected)
    ratio = top / bottom
    estimate = ratio + (outcome.corrected - ratio * treatment.corrected) / bottom
    residual = (outcome.noise - ratio * treatment.noise) * (treatment.corrected / bottom)

    weights = [limit.line.side.weights[: limit.rows] for limit in limits]
    loadings = cutoff.placed([-limits[0].loadings, limits[1].loadings])
    instrument = cutoff.placed([-limits[0].loadings / weights[0], limits[1].loadings / weights[1]])
    unit = instrument / (instrument @ loadings)  # a variable with a jump of 1

    def having(jump: float, noise: Floats) -> Floats:
        return noise + (jump - loadings @ noise) * unit

    regressor = having(treatment.corrected, treatment.noise)
    left = having(0.0, residual) + estimate * regressor
    return Score(
        lambda batch: Terms(left[batch.span], regressor[None, batch.span], instrument[None, batch.span]),
        # The residuals allow for leverage already, so this takes back what the sandwich would add.
        leverage=lambda batch: -unit[batch.span] * loadings[batch.span],
        noise=lambda batch: Noise(instrument[None, batch.span], residual[batch.span]),
        conditional=True,
    )
