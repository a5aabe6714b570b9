"""Any estimator in scikit-learn's style, as a learner."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import salt
from dmlframe.core.libraries import library
from dmlframe.core.moments import check_memory
from dmlframe.core.workers import single_threaded_openmp
from dmlframe.learners import sklearn_traits as traits
from dmlframe.learners.base import Learner
from dmlframe.learners.rows import Predictor, Rows, fit_rows
from dmlframe.learners.sklearn_tables import Table
from dmlframe.learners.task import Fitted, Task


@dataclass(eq=False)
class SklearnAdapter(Learner):
    """Wraps an object with `fit` and `predict`. A classifier gives probabilities, and the object is never changed."""

    name = "sklearn_adapter"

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
        tags = traits.tags_of(self.estimator)
        kind = tags.estimator_type if tags else getattr(self.estimator, "_estimator_type", None)
        return kind == "classifier" or hasattr(self.estimator, "predict_proba")

    @property
    def takes_missing(self) -> bool:
        return traits.takes_missing(self.estimator)

    def cross_fit(self, task: Task) -> Fitted:
        name, features, classifies = task.target.name, task.features, self.classifies
        if classifies:
            self._check_classifier(task)
        count = min(task.rows, task.work.max_train_rows or task.rows)
        check_memory(16.0 * count * features.layout.width, task.work.memory_limit, features.layout)
        tables = [Table(features, form, self.takes_missing) for form in traits.forms(self.estimator, features.order)]

        def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
            observed = target[training].astype(np.int64) if classifies else target[training]
            weights = rows.weights[training] / rows.weights[training].mean() if rows.weighted else None
            seed = salt(task.seed, fold) % 2**31
            model, table = self._fit(name, tables, rows.block.take(training), observed, weights, seed)
            if classifies and not hasattr(model, "predict_proba"):
                remedy = "Set voting='soft'" if hasattr(model, "voting") else "Wrap it in CalibratedClassifierCV"
                raise DMLError(f"{self.label} gives labels, not probabilities. {remedy}.")

            def predict(block: Block) -> Floats:
                try:
                    with single_threaded_openmp():
                        method = model.predict_proba if classifies else model.predict
                        values = np.asarray(method(table.of(block)), float)
                except Exception as error:
                    raise self._failure(name, [error]) from error
                values = values[:, -1] if values.ndim == 2 else values
                if values.shape != block.numbers.shape[1:] or not np.isfinite(values).all():
                    raise DMLError(f"{self.label} did not give one finite prediction of {name!r} for each row.")
                return values

            return predict

        return fit_rows(task, train)

    def _check_classifier(self, task: Task) -> None:
        if not task.target.binary:
            raise DMLError(
                f"{self.label} is a classifier, but {task.target.name!r} is not a two-valued column. "
                "Use a regressor for it: learner_y= and learner_d= each take their own."
            )
        if cause := traits.rebalancing(self.estimator):
            raise DMLError(
                f"{self.label} has {cause}, so its probabilities are not the chances of {task.target.name!r} and "
                "would bias the estimate. Leave that out, or wrap the whole learner in CalibratedClassifierCV."
            )

    def _fit(
        self, name: Hashable, tables: list[Table], block: Block, observed: Any, weights: Floats | None, seed: int
    ) -> tuple[Any, Table]:
        """A copy fitted on the first kind of table that it accepts, and that kind."""
        errors = []
        for table in tables:
            model = _fresh(self.estimator, seed)
            if table.form != "array":
                _pass_through(model, table.added)
            extra = {} if weights is None else dict.fromkeys(self._route_weights(model), weights)
            try:
                with single_threaded_openmp():
                    model.fit(table.of(block), observed, **extra)
            except Exception as error:  # one group's failure must not lose the others
                errors.append(error)
            else:
                return model, table
        raise self._failure(name, errors) from errors[0]

    def _route_weights(self, model: Any) -> list[str]:
        names = library("dmlframe.learners.sklearn_weights").route_weights(model)
        if not names:
            members = " in every member" if traits.members(model) else ""
            raise DMLError(
                f"{self.label} cannot take weights. "
                f"Use a learner whose fit has sample_weight{members}, or drop weights=."
            )
        return names

    def _failure(self, target: Hashable, errors: list[Exception]) -> DMLError:
        causes = dict.fromkeys(f"{type(error).__name__}: {error}" for error in errors)
        return DMLError(f"{self.label} failed on {target!r}: " + "\nGiven a frame in place of an array: ".join(causes))


def _fresh(estimator: Any, seed: int) -> Any:
    """An unfitted copy, seeded wherever the caller left the seed open."""
    model = library("sklearn.base").clone(estimator, safe=False)
    for name, value in traits.settings(model).items():
        if name.rpartition("__")[2] == "random_state" and value is None:
            model.set_params(**{name: seed})
    return model


def _pass_through(model: Any, added: list[str]) -> None:
    """Keep a column transformer from dropping columns that the fit added, which the caller could not have listed."""
    for reader in traits.readers(model) if added else ():
        if hasattr(reader, "transformers") and getattr(reader, "remainder", None) == "drop":
            reader.transformers = [*reader.transformers, ("added by dmlframe", "passthrough", added)]
