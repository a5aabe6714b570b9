"""Any estimator in scikit-learn's style, as a learner."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dmlframe.arrays import Floats, Ints
from dmlframe.batches import Block, Features
from dmlframe.errors import DMLError
from dmlframe.folds import salt
from dmlframe.learners.base import Learner
from dmlframe.learners.rows import Predictor, Rows, fit_rows
from dmlframe.learners.task import Fitted, Task
from dmlframe.libraries import library
from dmlframe.moments import check_memory
from dmlframe.workers import single_threaded_openmp


@dataclass(eq=False)
class Outside(Learner):
    """Wraps an object with `fit` and `predict`. A classifier gives probabilities, and the object is never changed."""

    name = "outside"

    estimator: Any

    @property
    def identity(self) -> Hashable:
        return id(self.estimator)

    @property
    def label(self) -> str:
        inner = self.estimator
        while hasattr(inner, "steps"):
            inner = inner.steps[-1][1]
        return type(inner).__name__

    @property
    def classifies(self) -> bool:
        tags = getattr(self.estimator, "__sklearn_tags__", None)
        kind = tags().estimator_type if tags else getattr(self.estimator, "_estimator_type", None)
        return kind == "classifier" or hasattr(self.estimator, "predict_proba")

    def cross_fit(self, task: Task) -> Fitted:
        name, features, classifies = task.target.name, task.features, self.classifies
        if classifies and not task.target.binary:
            raise DMLError(
                f"{self.label} is a classifier, but {name!r} is not a two-valued column. "
                "Use a regressor for it: learner_y= and learner_d= each take their own."
            )
        if classifies and not hasattr(self.estimator, "predict_proba"):
            raise DMLError(f"{self.label} gives labels, not probabilities. Wrap it in CalibratedClassifierCV.")
        count = min(task.rows, task.work.max_train_rows or task.rows)
        check_memory(16.0 * count * features.layout.width, task.work.memory_limit, features.layout)
        by_name = any(hasattr(part, "transformers") for part in _settings(self.estimator).values())

        def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
            model = _fresh(self.estimator, salt(task.seed, fold) % 2**31)
            weights = rows.weights[training] / rows.weights[training].mean()
            extra = dict.fromkeys(self._weight_names(), weights) if rows.weighted else {}
            with single_threaded_openmp():
                observed = target[training].astype(np.int64) if classifies else target[training]
                _call(
                    self.label, name, model.fit, _table(features, rows.block.take(training), by_name), observed, **extra
                )

            def predict(block: Block) -> Floats:
                method = model.predict_proba if classifies else model.predict
                with single_threaded_openmp():
                    values = np.asarray(_call(self.label, name, method, _table(features, block, by_name)), float)
                values = values[:, -1] if values.ndim == 2 else values
                if values.shape != block.numbers.shape[1:] or not np.isfinite(values).all():
                    raise DMLError(f"{self.label} did not give one finite prediction of {name!r} for each row.")
                return values

            return predict

        return fit_rows(task, train)

    def _weight_names(self) -> list[str]:
        names = _weight_names(self.estimator)
        if not names:
            raise DMLError(
                f"{self.label} cannot take weights. Use a learner whose fit has sample_weight, or drop weights=."
            )
        return names


def _call(label: str, target: Hashable, method: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except Exception as error:  # one group's failure must not lose the others
        raise DMLError(f"{label} failed on {target!r}: {type(error).__name__}: {error}") from error


def _settings(estimator: Any) -> dict[str, Any]:
    return estimator.get_params(deep=True) if hasattr(estimator, "get_params") else {}


def _fresh(estimator: Any, seed: int) -> Any:
    """An unfitted copy, seeded wherever the caller left the seed open."""
    clone = library("sklearn.base").clone

    model = clone(estimator, safe=False)
    for name, value in _settings(model).items():
        if name.rpartition("__")[2] == "random_state" and value is None:
            model.set_params(**{name: seed})
    return model


def _weight_names(estimator: Any) -> list[str]:
    """The `fit` arguments that carry weights to the estimator that finally predicts."""
    from sklearn import get_config

    if hasattr(estimator, "steps") and not get_config()["enable_metadata_routing"]:
        step, last = estimator.steps[-1]
        return [f"{step}__{name}" for name in _weight_names(last)]
    parameters = inspect.signature(estimator.fit).parameters
    if "sample_weight" in parameters or hasattr(estimator, "steps"):
        return ["sample_weight"]
    inner = getattr(estimator, "estimator", None) or getattr(estimator, "regressor", None)
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return _weight_names(inner) if passes_on and inner is not None else []


def _table(features: Features, block: Block, by_name: bool) -> Any:
    """Columns in the caller's order, with an indicator for each level; or a frame, for a column transformer."""
    layout = features.layout
    if not by_name:
        return np.ascontiguousarray(layout.dense(block)[features.as_listed].T)
    count = len(layout.names)
    columns: dict[Hashable, Any] = {}
    for name, source, values in zip(layout.names, layout.sources, block.numbers, strict=False):
        columns[name if source in columns else source] = values
    for source, levels, codes in zip(layout.sources[count:], layout.levels, block.codes, strict=True):
        columns[source] = pd.Categorical.from_codes(codes, pd.Index(levels))
    return pd.DataFrame(columns)[list(dict.fromkeys([*(name for name in features.order if name in columns), *columns]))]
