"""What every built-in learner is: settings, a way to cross-fit, and scikit-learn's estimator interface."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from dmlframe.core.arrays import Floats
from dmlframe.core.errors import unknown
from dmlframe.core.workers import threads_for
from dmlframe.learners import standalone
from dmlframe.learners.task import Fitted, Task


def label_of(learner: Any) -> str:
    """A learner's name, with the settings that differ from their defaults."""
    settings = ((each, getattr(learner, each.name)) for each in fields(learner))
    changed = [f"{setting.name}={value!r}" for setting, value in settings if value != setting.default]
    return f"{learner.name}({', '.join(changed)})" if changed else learner.name


@dataclass(eq=False)
class Learner(ABC):
    """A learner also works alone: `Lasso().fit(X, y).predict(X)`. For a 0/1 target it predicts probabilities."""

    name: ClassVar[str]
    linear: ClassVar[bool] = False  # in the features, so that it may do without folds and fit demeaned data
    selects: ClassVar[bool] = False

    _estimator_type: ClassVar[str] = "regressor"  # the tag, before scikit-learn 1.6

    def checked_copy(self) -> Self:
        """A copy for one call, whose settings are checked. scikit-learn forbids checking them in the constructor."""
        self.check()
        return replace(self)

    def check(self) -> None:  # noqa: B027
        """Refuse settings that make no sense."""

    @abstractmethod
    def cross_fit(self, task: Task) -> Fitted: ...

    @property
    def inner_folds(self) -> int:
        """The folds of its own cross-validation, for each of which the cross-products are summed in advance."""
        return 1

    @property
    def classifies(self) -> bool:
        """Whether it can learn only a 0/1 target."""
        return False

    @property
    def takes_missing(self) -> bool:
        """Whether it deals with missing controls itself, so that no row need be dropped for them."""
        return False

    @property
    def identity(self) -> Hashable:
        """Equal for two learners that do the same work."""
        return type(self), repr(self.get_params(deep=False))

    @property
    def label(self) -> str:
        return label_of(self)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def set_params(self, **params: Any) -> Self:
        for name, value in params.items():
            if name not in self.get_params():
                raise unknown(f"setting of {type(self).__name__}:", name, self.get_params())
            setattr(self, name, value)
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, n_jobs: int | None = None) -> Self:
        """Fit on all the rows of an array, or of a Polars or pandas frame with columns of any type.

        `n_jobs` is the number of threads, by default all usable cores.
        """
        model = standalone.fit(self.checked_copy(), X, y, sample_weight, threads_for(n_jobs), self.linear)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(model.attributes(), model_=model)
        return self

    def predict(self, X: Any) -> Floats:
        if not hasattr(self, "model_"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"Call fit on this {type(self).__name__} before predict.")
        return self.model_.predict(X, type(self).__name__)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R²."""
        from sklearn.metrics import r2_score

        return float(r2_score(y, self.predict(X), sample_weight=sample_weight))

    def get_metadata_routing(self) -> Any:
        """What `fit` and `score` ask for under scikit-learn's metadata routing. By default both take the weights."""
        from sklearn.utils.metadata_routing import MetadataRequest

        if hasattr(self, "_metadata_request"):  # the one attribute that scikit-learn's `clone` keeps
            return copy.deepcopy(self._metadata_request)
        request = MetadataRequest(owner=type(self).__name__)
        request.fit.add_request(param="sample_weight", alias=True)
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def set_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        return self._request("fit", sample_weight)

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        return self._request("score", sample_weight)

    def _request(self, method: str, alias: bool | str | None) -> Self:
        self._metadata_request: Any = self.get_metadata_routing()
        getattr(self._metadata_request, method).add_request(param="sample_weight", alias=alias)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=True), regressor_tags=RegressorTags())
