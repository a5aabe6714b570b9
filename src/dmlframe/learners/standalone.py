"""A learner fitted to all the rows of one table, outside any estimate."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Target
from dmlframe.core.errors import DMLError
from dmlframe.core.workers import Workers, single_threaded_blas, usable_cores
from dmlframe.design.build import build
from dmlframe.design.encoding import Encoding
from dmlframe.design.limits import check_values
from dmlframe.design.profile import profile
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Roles
from dmlframe.design.schemas import schema_of
from dmlframe.design.splitting import identify_rows, make_folds
from dmlframe.learners.linear_model import LinearModel
from dmlframe.learners.task import CrossFitter, Fitted, Task, Workspace
from dmlframe.sources import open_memory
from dmlframe.sources.memory import MemorySource

_TARGET, _WEIGHTS = "the target", "the weights"


@dataclass(frozen=True)
class Model:
    schema: Schema
    encoding: Encoding
    target: Target
    fitted: Fitted

    def predict(self, table: Any) -> Floats:
        block = _open(table, self.schema.roles.x).replay(self.schema, self.encoding)
        predictions = self.fitted.predict(block, np.zeros(block.numbers.shape[1], np.int32))
        return self.target.offset + self.target.scale * predictions

    def coefficients(self) -> dict[str, Any]:
        """For a linear model: `coef_` for each column or level in order, their names, and `intercept_`."""
        if not isinstance(self.fitted, LinearModel):
            return {}
        layout, coefs = self.encoding.layout, self.fitted.coefs[0]
        scale, offset = (1, 0) if self.fitted.logistic else (self.target.scale, self.target.offset)
        columns: dict[Any, list[tuple[str, float]]] = {name: [] for name in self.schema.roles.x}
        for (name, source), coef in zip(layout.columns, coefs[1:], strict=True):
            columns[source].append((name, coef * scale))
        pairs = [pair for source, found in columns.items() for pair in found or [(str(source), 0.0)]]
        return {
            "coef_": np.array([coef for _, coef in pairs]),
            "coef_names_": [name for name, _ in pairs],
            "intercept_": offset + scale * (coefs[0] - coefs[1 : 1 + len(layout.centre)] @ layout.centre),
        }

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        """Pickle by value: a fitted model holds small functions."""
        import cloudpickle

        return _restore, (cloudpickle.dumps(self.__dict__),)


def _restore(data: bytes) -> Model:
    import cloudpickle

    return Model(**cloudpickle.loads(data))


def _open(table: Any, names: tuple[Any, ...] | None = None) -> MemorySource:
    if isinstance(table, (pl.DataFrame, pd.DataFrame)):
        return open_memory(table)
    from sklearn.utils import check_array

    values = check_array(table, dtype=np.float64)
    if names is not None and len(names) != values.shape[1]:
        raise DMLError(f"X has {values.shape[1]} features, but the learner was fitted on {len(names)}.")
    digits = len(str(values.shape[1] - 1))
    return open_memory(pd.DataFrame(values, columns=list(names or (f"x{j:0{digits}}" for j in range(values.shape[1])))))


def fit(learner: CrossFitter, table: Any, y: Any, weights: Any) -> Model:
    source = _open(table)
    given = {_TARGET: y} if weights is None else {_TARGET: y, _WEIGHTS: weights}
    arrays = {name: pl.Series(np.asarray(values, float).ravel()) for name, values in given.items()}
    for name, values in arrays.items():
        if len(values) != source.height:
            raise DMLError(f"X has {source.height:,} rows, but {name} has {len(values):,}.")
    roles = Roles(y=(_TARGET,), x=tuple(source.names), weights=tuple(arrays)[1:])
    source = open_memory(source.with_columns(arrays))
    schema = schema_of(roles, source.column, missing="raise")
    with single_threaded_blas():
        raws = source.groups(()).sample(0, schema, Workers(usable_cores()))
        seen = profile(raws, schema)
        check_values(schema, seen)
        design = identify_rows(build(raws, schema, seen))
        work = Workspace(design.sample, design.rows, design.targets, False, None, math.inf)
        task = Task(work, make_folds(design, 5, 0, 0).whole, design.controls, design.outcomes[0], 0, keep_models=True)
        fitted = task.fit(learner)
    work.release()
    return Model(schema, design.encoding, design.outcomes[0], fitted)
