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


class _Accessor:
    """Polars' and pandas 2's own descriptors store the accessor on the frame, in a cycle that keeps it alive."""

    def __get__(self, frame: Any, owner: type) -> Any:
        return DML if frame is None else DML(frame)


def _register(owner: Any) -> None:
    owner.dml = _Accessor()


_register(pl.DataFrame)
_register(pl.LazyFrame)
_register(pd.DataFrame)
# Importing Dask takes a second, so its accessor waits until the caller does.
wrapt.register_post_import_hook(lambda dd: _register(dd.DataFrame), "dask.dataframe")
