"""How far the rows that an arm does not reach could move an average effect.

Where an arm has next to no rows, its outcome is extrapolated and the standard error does not show it. Their share is
the part of the weight that the arm fails to stand for. Their effect is taken to be off by half the noise in the
outcome, or by as much as the model says that it differs from the others', whichever is more.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError, listed
from dmlframe.design.build import Design
from dmlframe.equations.base import Check, RowValues
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.regions import region_of

_EVERYWHERE, _HOPELESS, _SLIGHT = 0.9, 0.5, 0.02  # shares of the weight
_NOTED_ONE_ARMED = 0.25
REFUSED, NOTED = 2.0, 1.0  # standard errors
_BOUNDS, _EMPTY = np.array([1, 1.5, 2, 3, 4, 6]), 10  # on `Weights.plenty`; predicted rows for each one that is there
_OVERCONFIDENT = (
    "Many rows are in an arm that the learner all but ruled out for them, so its propensities cannot be trusted and "
    "overlap cannot be judged. Try a smoother learner for the treatment."
)


def overlap_checks(
    design: Design, contrast: Contrast, effects: RowValues, residual: RowValues, sides: Sequence[int]
) -> list[Check]:
    """The check on some `sides` of a contrast, given each row's `effects` as the outcome's models have them."""
    if contrast.propensity.known:
        return []
    return [
        Check(
            lambda root, batch: _reach(contrast, effects, residual, sides, batch),
            lambda reach, root, error: _judge(design, contrast, reach, abs(root.bread[0, 0]) * reach[1][0], error),
        )
    ]


def overlap_shift(
    design: Design, contrast: Contrast, effects: Floats, residual: Floats, std_error: float
) -> tuple[float, str | None]:
    """The verdict of `overlap_checks` for an effect on the treated, from the arrays of a design in one batch."""
    reach = _reach(contrast, lambda batch: effects, lambda batch: residual, (0,), design.batch)
    return _judge(design, contrast, reach, 1.0, std_error)


def _reach(
    contrast: Contrast, effects_of: RowValues, residual: RowValues, sides: Sequence[int], batch: Batch
) -> tuple[Floats, Floats]:
    """Weighted sums over the rows that lack an arm, and over all the rows.

    The first are (5, bounds, 2 arms): the weight that the arm does not stand for, all their weight, their effects, and
    the numbers of the arm's rows that were predicted and that are there. The second are the mass, the effects, the
    arms' mass and squared residuals, and the mass left out.
    """
    focus, scale, arms, plenty = contrast.weights(batch)
    reached = arms / np.maximum(scale, 1)
    weights, effects, members = batch.weights * focus, effects_of(batch), arms > 0
    if contrast.strata is not None:  # no model says what the effect is in a level with one arm
        effects = np.zeros(batch.size)
    whole = [
        weights.sum(),
        weights @ effects,
        batch.weights @ members[list(sides)].any(axis=0),
        batch.weights @ residual(batch) ** 2,
        (weights * (scale == 0)).sum(),
    ]
    lacking, slight = np.zeros((5, len(_BOUNDS), 2)), contrast.propensity.slight[[0, contrast.arm], 0]
    for side in sides:
        rows = np.flatnonzero(plenty[side] < _BOUNDS[-1])
        missed = weights[rows] - batch.weights[rows] * reached[side, rows]
        values = [
            missed,
            weights[rows],
            weights[rows] * effects[rows],
            plenty[side, rows] * slight[side],
            members[side, rows],
        ]
        lacking[..., side] = np.array(values) @ (plenty[side, rows, None] < _BOUNDS)
    return lacking, np.array(whole)


def _judge(
    design: Design, contrast: Contrast, reach: tuple[Floats, Floats], scale: float, std_error: float
) -> tuple[float, str | None]:
    """The possible shift in the estimate, and a note if it is large. The estimate is `scale` times a mean."""
    lacking, (mass, effects, rows, squares, left_out) = reach
    # A learner may smooth over an empty region. A higher bound counts if the arm is all but absent below it.
    predicted, present = lacking[3:]
    bounds = ((_EMPTY * (present + 1) < predicted) * np.arange(len(_BOUNDS))[:, None]).max(axis=0)
    missed, masses, own = lacking[:3, bounds, [0, 1]]
    shares = np.maximum(missed, 0) / mass
    differences = np.abs(own / np.maximum(masses, 1e-300) - effects / mass)
    shifts = scale * shares * np.maximum(differences, math.sqrt(squares / rows) / 2)
    shift, side = float(np.hypot(*shifts)), int(shifts.argmax())
    if shares.sum() <= _HOPELESS and shift <= NOTED * std_error:
        if left_out > _NOTED_ONE_ARMED * mass:
            return shift, f"{contrast.one_armed(left_out / mass)}. Levels of like size stand for them."
        return shift, _OVERCONFIDENT if (present[0] > 3 * predicted[0] + 10).any() else None
    part = contrast.propensity.part
    if masses[side] > _EVERYWHERE * mass:
        hint = "" if design.long else " For a difference in differences, use estimand=DiD(unit, time)."
        raise InapplicableError(
            f"No overlap in {part.name!r}: the controls all but decide it, so next to no rows have counterparts in "
            f"the other arm. Leave out any control that follows from it.{hint}"
        )
    refuses = shares.sum() > _HOPELESS or (shift > REFUSED * std_error and shares.sum() > _SLIGHT)
    region = region_of(
        design,
        lambda batch: contrast.weights(batch).plenty[side] < _BOUNDS[bounds[side]],
        lambda batch: contrast.weights(batch).focus,
    )
    if region.control in design.control_function:  # the caller gave no such control, and cannot leave those rows out
        cause = (
            f"response_instrument={design.schema.roles.response_instrument[0]!r} has too few values, or moves who is "
            "observed too little, to match rows of the two arms that are equally likely to be observed."
        )
        if refuses:
            raise InapplicableError(f"{cause} Use missing='weight' if outcomes are missing at random.")
        return shift, f"{cause} The interval is wider for that."
    where = region.words
    if contrast.strata is not None and not region.clear:
        where = f"in the levels of {listed(contrast.strata.names)} that have only the other arm"
    cause = (
        f"next to no rows have {part.name!r} = {part.arms[side * contrast.arm]} {where}, "
        f"which is {masses[side] / mass:.0%} of the {contrast.whom}"
    )
    if refuses:
        raise InapplicableError(
            f"No overlap in {part.name!r}: {cause}. The data cannot say what the effect is there. "
            "Leave those rows out, or trim them as in ATE(trim='optimal'), to estimate it for the others."
        )
    return shift, f"Poor overlap: {cause}. The interval is wider for that; leave those rows out to narrow it."
