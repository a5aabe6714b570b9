"""From estimates and standard errors to what is reported."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from scipy import special

from dmlframe.arrays import Floats


def over_repeats(estimates: Sequence[float], std_errors: Sequence[float]) -> tuple[float, float]:
    """The median estimate, with an error that counts how far the splits disagree."""
    if len(estimates) == 1:
        return estimates[0], std_errors[0]
    middle = median(estimates)
    return middle, median(math.hypot(error, value - middle) for value, error in zip(estimates, std_errors, strict=True))


def t_columns(estimate: Floats, std_error: Floats, dof: Floats, level: float | Floats) -> dict[str, Floats]:
    """The numeric columns of a tidy frame, in order, from Student's t."""
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / std_error
    margin = -special.stdtrit(dof, (1 - level) / 2) * std_error
    return {
        "statistic": statistic,
        "p_value": 2 * special.stdtr(dof, -np.abs(statistic)),
        "estimate": estimate,
        "std_error": std_error,
        "conf_low": estimate - margin,
        "conf_high": estimate + margin,
    }
