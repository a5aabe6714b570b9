"""A learner fitted to all the rows of one table, outside any estimate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.errors import DMLError
from dmlframe.core.libraries import library
from dmlframe.core.machine import usable_memory
from dmlframe.core.workers import Workers, single_threaded_blas
from dmlframe.design.build import build
from dmlframe.design.encoding import Encoding
from dmlframe.design.limits import check_values
from dmlframe.design.profile import profile
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Roles
from dmlframe.design.row_ids import identify_rows
from dmlframe.design.schemas import schema_of
from dmlframe.design.splitting import make_folds
from dmlframe.learners.linear_model import LinearModel
from dmlframe.learners.task import CrossFitter, Fitted, Task, Workspace
from dmlframe.sources import open_memory
from dmlframe.sources.memory import MemorySource

_TARGET, _WEIGHTS = "the target", "the weights"


@dataclass(frozen=True)
class TrainedLearner:
    """What `Learner.fit` keeps in `model_`."""

    names: tuple[Any, ...]
    named: bool  # whether those are the caller's
    predictor: Callable[[MemorySource], Floats]
    coefficients: dict[str, Any]
    fitted: Fitted | None = None  # a constant target needs none

    def predict(self, table: Any, learner: str) -> Floats:
        names = self.names
        if not (self.named and _is_frame(table)):
            values = _numbers(table)
            if values.shape[1] != len(names):
                raise DMLError(
                    f"X has {values.shape[1]} features, but {learner} is expecting {len(names)} features as input."
                )
            table = pd.DataFrame(values, columns=list(names))
        return self.predictor(open_memory(table))

    def attributes(self) -> dict[str, Any]:
        """What scikit-learn's users look for on a fitted estimator."""
        named = {"feature_names_in_": np.array(self.names, object)} if self.named else {}
        return {"n_features_in_": len(self.names), **named, **self.coefficients}

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        """Pickle by value: a fitted model holds small functions."""
        import cloudpickle

        return _restore, (cloudpickle.dumps(self.__dict__),)


def _restore(data: bytes) -> TrainedLearner:
    import cloudpickle

    return TrainedLearner(**cloudpickle.loads(data))


def _is_frame(table: Any) -> bool:
    return isinstance(table, (pl.DataFrame, pd.DataFrame))


def _numbers(table: Any) -> Floats:
    return library("sklearn.utils").check_array(table, dtype=np.float64)


def _column(values: Any, name: str, rows: int) -> pl.Series:
    if values is None:
        raise DMLError("A learner requires y to be passed, but the target y is None.")
    values = np.asarray(values)
    if values.ndim != 1:
        values = library("sklearn.utils").column_or_1d(values, warn=True)
    if len(values) != rows:
        raise DMLError(f"X has {rows:,} rows, but {name} has {len(values):,}.")
    return pl.Series(values.astype(float))


def fit(learner: CrossFitter, table: Any, y: Any, weights: Any, threads: int, linear: bool) -> TrainedLearner:
    if not (named := _is_frame(table)):
        values = _numbers(table)
        digits = len(str(values.shape[1] - 1))
        table = pd.DataFrame(values, columns=[f"x{j:0{digits}}" for j in range(values.shape[1])])
    source = open_memory(table)
    given = {_TARGET: y} if weights is None else {_TARGET: y, _WEIGHTS: weights}
    arrays = {name: _column(column, name, source.height) for name, column in given.items()}
    names, observed = tuple(source.names), arrays[_TARGET].to_numpy()
    if weights is not None and not len(observed := observed[arrays[_WEIGHTS].to_numpy() != 0]):
        raise DMLError("Every weight is zero, so there is nothing to learn from.")
    if len(observed) and np.isfinite(first := float(observed[0])) and (observed == first).all():
        flat = {"coef_": np.zeros(len(names)), "coef_names_": list(map(str, names)), "intercept_": first}
        return TrainedLearner(names, named, lambda rows: np.full(rows.height, first), flat if linear else {})
    roles = Roles(y=(_TARGET,), x=names, weights=tuple(arrays)[1:])
    source = open_memory(source.with_columns(arrays))
    schema = schema_of(roles, source.column, missing="raise")
    with single_threaded_blas():
        raws = source.groups(()).sample(0, schema, Workers(threads))
        seen = profile(raws, schema)
        check_values(schema, seen)
        design = identify_rows(build(raws, schema, seen))
        work = Workspace(design.sample, design.rows, design.targets, False, None, usable_memory() / 2)
        task = Task(work, make_folds(design, 5, 0, 0).whole, design.controls, design.outcomes[0], 0, keep_models=True)
        fitted = task.fit(learner)
    work.release()
    coefficients = _coefficients(names, fitted) if isinstance(fitted, LinearModel) else {}
    return TrainedLearner(names, named, partial(_predict, schema, design.encoding, fitted), coefficients, fitted)


def _predict(schema: Schema, encoding: Encoding, fitted: Fitted, rows: MemorySource) -> Floats:
    block, target = rows.replay(schema, encoding), fitted.task.target
    return target.offset + target.scale * fitted.predict(block, np.zeros(block.numbers.shape[1], np.int32))


def _coefficients(names: tuple[Any, ...], fitted: LinearModel) -> dict[str, Any]:
    """`coef_` for each column or level in order, their names, and `intercept_`."""
    layout, target, coefs = fitted.task.features.layout, fitted.task.target, fitted.coefs[0]
    scale, offset = (1, 0) if fitted.logistic else (target.scale, target.offset)
    columns: dict[Any, list[tuple[str, float]]] = {name: [] for name in names}
    for (name, source), coef in zip(layout.columns, coefs[1:], strict=True):
        columns[source].append((name, coef * scale))
    pairs = [pair for source, found in columns.items() for pair in found or [(str(source), 0.0)]]
    return {
        "coef_": np.array([coef for _, coef in pairs]),
        "coef_names_": [name for name, _ in pairs],
        "intercept_": offset + scale * (coefs[0] - coefs[1 : 1 + len(layout.centre)] @ layout.centre),
    }
