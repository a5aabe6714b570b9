"""Any estimator in scikit-learn's style, as a learner."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import salt
from dmlframe.core.libraries import guarded, library
from dmlframe.learners import sklearn_traits as traits
from dmlframe.learners.base import Learner
from dmlframe.learners.rows import Predictor, Rows, fit_tables
from dmlframe.learners.sklearn_copies import pass_through, seeded_copy, split_by_groups
from dmlframe.learners.sklearn_tables import TableFormat
from dmlframe.learners.task import Fitted, Task


class NoWeightsError(DMLError):
    """The estimator takes no weights, so it is not tried again on another kind of table."""


@dataclass(eq=False)
class SklearnAdapter(Learner):
    """Wraps an object with `fit` and `predict`. A classifier gives probabilities, and the object is never changed."""

    name = "sklearn_adapter"

    estimator: Any
    # scikit-learn keeps its configuration for each thread, so the caller's travels with the estimator.
    config: dict[str, Any] = field(default_factory=lambda: library("sklearn").get_config(), repr=False)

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
        return traits.tags_of(self.estimator).classifier or hasattr(self.estimator, "predict_proba")

    @property
    def takes_missing(self) -> bool:
        return traits.takes_missing(self.estimator)

    def cross_fit(self, task: Task) -> Fitted:
        name, features, classifies = task.target.name, task.features, self.classifies
        if classifies:
            self._check_classifier(task)
        with_nan = self.takes_missing
        nan_labels = with_nan and not any(traits.is_a(part, "CatBoost") for part in traits.readers(self.estimator))
        tables = [
            TableFormat(features, form, with_nan, nan_labels) for form in traits.forms(self.estimator, features.order)
        ]

        def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
            observed = target[training].astype(np.int64) if classifies else target[training]
            weights = rows.weights[training] / rows.weights[training].mean() if rows.weighted else None
            groups = rows.clusters[training]

            def fit_on(table: TableFormat) -> Any:
                model = seeded_copy(self.estimator, salt(task.seed, fold) % 2**31)
                if table.form != "array":
                    pass_through(model, table.added)
                extra = {} if weights is None else dict.fromkeys(self._route_weights(model), weights)
                split_by_groups(model, groups, observed, task.work.clustered, classifies)
                model.fit(table.of(rows.block.take(training)), observed, **extra)
                return model

            model, table = self._first_to_fit(name, tables, fit_on)
            if classifies and not hasattr(model, "predict_proba"):
                remedy = "Set voting='soft'" if hasattr(model, "voting") else "Wrap it in CalibratedClassifierCV"
                raise DMLError(f"{self.label} gives labels, not probabilities. {remedy}.")

            def predict(block: Block) -> Floats:
                try:
                    method = model.predict_proba if classifies else model.predict
                    values = np.asarray(self._run(lambda: method(table.of(block))), float)
                except Exception as error:
                    raise self._failure(name, [error]) from error
                values = values[:, -1] if values.ndim == 2 else values
                if values.shape != block.numbers.shape[1:] or not np.isfinite(values).all():
                    raise DMLError(f"{self.label} did not give one finite prediction of {name!r} for each row.")
                return values

            return predict

        return fit_tables(task, train)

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

    def _run(self, work: Callable[[], Any]) -> Any:
        return guarded(library("sklearn").config_context(**self.config)(work))

    def _first_to_fit(
        self, name: Hashable, tables: list[TableFormat], fit_on: Callable[[TableFormat], Any]
    ) -> tuple[Any, TableFormat]:
        """A copy fitted on the first kind of table that it accepts, and that kind."""
        errors = []
        for table in tables:
            try:
                return self._run(partial(fit_on, table)), table
            except NoWeightsError:
                raise
            except Exception as error:  # one group's failure must not lose the others
                errors.append(error)
        raise self._failure(name, errors) from errors[0]

    def _route_weights(self, model: Any) -> list[str]:
        names = library("dmlframe.learners.sklearn_weights").route_weights(model)
        if not names:
            members = " in every member" if traits.members(model) else ""
            raise NoWeightsError(
                f"{self.label} cannot take weights. "
                f"Use a learner whose fit has sample_weight{members}, or drop weights=."
            )
        return names

    def _failure(self, target: Hashable, errors: list[Exception]) -> DMLError:
        causes = dict.fromkeys(f"{type(error).__name__}: {error}" for error in errors)
        return DMLError(f"{self.label} failed on {target!r}: " + "\nGiven a frame in place of an array: ".join(causes))
