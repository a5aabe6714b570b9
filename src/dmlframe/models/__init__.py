"""The models. Each turns a `Context` into equations; a new one is a file here and a line below."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from dmlframe.models import average, regressions
from dmlframe.models.base import Context, Equation
from dmlframe.models.partially_linear import partially_linear

Model = Callable[[Context], list[Equation]]


class Method(NamedTuple):
    learners: Literal["none", "selecting", "any"]
    model: Model | None = None  # None: cross-fit the estimand's own model
    instruments: bool = True


ESTIMANDS: dict[str, Model] = {"coef": partially_linear, "ate": average.ate, "att": average.att, "late": average.late}

METHODS = {
    "unadjusted": Method("none", regressions.unadjusted),
    "ols": Method("none", regressions.ols),
    "partialling_out": Method("selecting", regressions.partialling_out),
    "double_selection": Method("selecting", regressions.double_selection, instruments=False),
    "debiased_lasso": Method("selecting", regressions.debiased_lasso, instruments=False),
    "dml1": Method("any"),
    "dml2": Method("any"),
}
