"""From what a caller passes as `learner=` to labelled learners."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dmlframe.core.errors import DMLError, one_of
from dmlframe.learners.base import Learner
from dmlframe.learners.causal_forest import CausalForest
from dmlframe.learners.sklearn_adapter import SklearnAdapter

NAMED: dict[str, type[Learner]] = {}  # filled by the package, which knows every learner


def as_effect_learner(value: Any) -> Learner | CausalForest:
    """A learner of effects, which may also be a causal forest."""
    if isinstance(value, str) and one_of("learner", value, [*NAMED, CausalForest.name]) == CausalForest.name:
        value = CausalForest()
    if not isinstance(value, CausalForest):
        return as_learner(value)
    value.check()
    if value.start is not None:
        as_learner(value.start)
    return value


def as_learner(value: Any) -> Learner:
    """A name, a built-in learner or a scikit-learn estimator, as a learner whose settings are checked."""
    if isinstance(value, CausalForest) or (isinstance(value, str) and value == CausalForest.name):
        raise DMLError(
            "'causal_forest' learns effects from a fit's residuals, and cannot predict a column. Use 'forest' here, "
            "and pass it alone to cate(on, learner=) or to with_effects(learner_effect=)."
        )
    if isinstance(value, str):
        return NAMED[one_of("learner", value, NAMED)]()
    if isinstance(value, Learner):
        return value.checked_copy()
    if isinstance(value, type):
        raise DMLError(f"A learner must be an object, not a class: pass {value.__name__}().")
    # A stacking ensemble may hide its class's methods until it is fitted.
    predicts = any(hasattr(owner, name) for owner in (value, type(value)) for name in ("predict", "predict_proba"))
    if hasattr(value, "fit") and predicts:
        return SklearnAdapter(value)
    raise DMLError(f"A learner is a name, or an object with fit and predict, not {value!r}.")


def labelled(value: Any) -> dict[str, Learner]:
    """One learner, a list or a dict of them, each under a label of its own."""
    if isinstance(value, Mapping):
        return {str(label): as_learner(item) for label, item in value.items()}
    found: dict[str, Learner] = {}
    for learner in map(as_learner, value if isinstance(value, (list, tuple)) else [value]):
        label, count = learner.label, 1
        while label in found and found[label].identity != learner.identity:
            count += 1
            label = f"{learner.label} {count}"
        found[label] = learner
    return found
