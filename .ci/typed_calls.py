"""Calls that mypy must accept, and that it must reject: an `ignore` that is not needed is itself an error."""

import polars as pl

import dmlframe
from dmlframe.estimands import ATE


def calls(frame: pl.DataFrame) -> pl.DataFrame:
    dmlframe.fit(frame, "y", "d", ["x"], estimand="atee")  # type: ignore[arg-type]
    dmlframe.fit(frame, "y", "d", ["x"], vcov="HC9")  # type: ignore[arg-type]
    dmlframe.analyze(frame, "y", "d", ["x"], clusters="firm")  # type: ignore[call-arg]
    dmlframe.with_residuals(frame, "y", "d", ["x"], level=0.9)  # type: ignore[call-arg]
    return dmlframe.analyze(frame, "y", "d", ["x"], estimand=["coef", ATE()], method="all").tidy()
