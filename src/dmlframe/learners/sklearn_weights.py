"""Getting weights to the models inside a scikit-learn estimator. It imports scikit-learn, so it is loaded on demand."""

from __future__ import annotations

import inspect
from typing import Any

from sklearn import get_config
from sklearn.pipeline import Pipeline

from dmlframe.learners import sklearn_traits as traits


class WeightedPipeline(Pipeline):
    """Hands `sample_weight` to its last step. An ensemble gives that one name to every member."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Any:
        if sample_weight is not None:
            params |= dict.fromkeys(_in_last_step(self), sample_weight)
        return super().fit(X, y, **params)


def route_weights(model: Any) -> list[str]:
    """The `fit` arguments that carry weights to all that predicts, or none. Pipelines inside `model` are replaced."""
    if not get_config()["enable_metadata_routing"]:
        # The innermost come first, since replacing a pipeline copies its list of steps.
        for name, part in sorted(traits.settings(model).items(), key=lambda item: -len(item[0])):
            if type(part) is Pipeline and not hasattr(part, "transform"):
                model.set_params(**{name: WeightedPipeline(**part.get_params(deep=False))})
    return _names(model)


def _in_last_step(pipeline: Any) -> list[str]:
    step, last = pipeline.steps[-1]
    return [f"{step}__{name}" for name in _names(last)]


def _names(estimator: Any) -> list[str]:
    if hasattr(estimator, "steps"):
        if get_config()["enable_metadata_routing"]:
            return ["sample_weight"]
        names = _in_last_step(estimator)
        return ["sample_weight"] if names and isinstance(estimator, WeightedPipeline) else names
    if members := traits.members(estimator):
        final = getattr(estimator, "final_estimator", None)
        parts = members if final is None else [*members, final]
        return ["sample_weight"] if all(_names(part) == ["sample_weight"] for part in parts) else []
    parameters = inspect.signature(estimator.fit).parameters
    if "sample_weight" in parameters:
        return ["sample_weight"]
    inner = traits.wrapped(estimator)
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return _names(inner) if passes_on and inner is not None else []
