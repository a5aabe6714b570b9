"""From estimates and standard errors to what is reported."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from dmlframe.arrays import Floats


def over_repeats(estimates: Any, std_errors: Any) -> tuple[Any, Any]:
    """The median estimate, with an error that counts how far the splits disagree. Repeats are the first axis."""
    if len(estimates) == 1:
        return estimates[0], std_errors[0]
    middle = np.median(estimates, axis=0)
    return middle, np.median(np.hypot(std_errors, estimates - middle), axis=0)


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
