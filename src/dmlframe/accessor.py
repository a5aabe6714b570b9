"""The `.dml` accessor: each verb, with the frame filled in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import pandas as pd
import polars as pl

from dmlframe import verbs

P = ParamSpec("P")


def _method(verb: Callable[Concatenate[Any, P], Any]) -> Callable[Concatenate[DML, P], Any]:
    @functools.wraps(verb)
    def method(self: DML, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return verb(self._frame, *args, **kwargs)

    return method


class DML:
    """Double Machine Learning on this frame."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    fit = _method(verbs.fit)
    analyze = _method(verbs.analyze)
    estimate = _method(verbs.estimate)
    with_folds = _method(verbs.with_folds)
    with_residuals = _method(verbs.with_residuals)


pl.api.register_dataframe_namespace("dml")(DML)
pd.api.extensions.register_dataframe_accessor("dml")(DML)
