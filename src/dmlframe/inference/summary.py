"""From estimates and standard errors to what is reported."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats


def over_repeats(estimates: Any, std_errors: Any) -> tuple[Any, Any]:
    """The median estimate, with an error that counts how far the splits disagree. Repeats are the first axis."""
    if len(estimates) == 1:
        return estimates[0], std_errors[0]
    middle = np.median(estimates, axis=0)
    return middle, np.median(np.hypot(std_errors, estimates - middle), axis=0)


def t_columns(
    estimate: Floats, std_error: Floats, dof: Floats, level: float | Floats, skew: float | Floats = 0.0
) -> dict[str, Floats]:
    """The numeric columns of a tidy frame, in order, from Student's t.

    With a `skew`, a value θ on that side of the estimate is tested with the variance that it would itself bring,
    std_error² + skew·(θ − estimate), as in Wilson's interval for a proportion. An arm with no events then has one too.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / np.hypot(std_error, np.sqrt(np.maximum(-skew * estimate, 0)))
    critical = -special.stdtrit(dof, (1 - level) / 2)
    below, above = (
        shift + np.hypot(shift, critical * std_error)
        for shift in (critical**2 * np.maximum(side * skew, 0) / 2 for side in (-1, 1))
    )
    return {
        "statistic": statistic,
        "p_value": 2 * special.stdtr(dof, -np.abs(statistic)),
        "estimate": estimate,
        "std_error": std_error,
        "conf_low": estimate - below,
        "conf_high": estimate + above,
    }
