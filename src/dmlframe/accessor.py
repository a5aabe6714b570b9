"""The `.dml` accessor: each verb, with the frame filled in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import pandas as pd
import polars as pl
import wrapt

from dmlframe import verbs
from dmlframe.report.forest import plot
from dmlframe.report.models import to_models
from dmlframe.report.table import table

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
    with_effects = _method(verbs.with_effects)
    with_folds = _method(verbs.with_folds)
    with_residuals = _method(verbs.with_residuals)
    plot = _method(plot)
    table = _method(table)
    to_models = _method(to_models)


pl.api.register_dataframe_namespace("dml")(DML)
pl.api.register_lazyframe_namespace("dml")(DML)
pd.api.extensions.register_dataframe_accessor("dml")(DML)
# Importing Dask takes a second, so its accessor waits until the caller does.
wrapt.register_post_import_hook(lambda dd: dd.extensions.register_dataframe_accessor("dml")(DML), "dask.dataframe")
