"""What an estimator in scikit-learn's style needs and does, as far as its settings and tags tell."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from dmlframe.core.libraries import library
from dmlframe.learners.sklearn_tables import Form

_BY_COLUMN = (
    "categorical_feature",
    "categorical_features",
    "cat_features",
    "monotonic_cst",
    "monotone_constraints",
    "interaction_cst",
    "interaction_constraints",
)
_ABOUT_COLUMNS = re.compile("col|feature|variable")
_CLASS_WEIGHTS = ("class_weight", "class_weights", "auto_class_weights", "is_unbalance", "unbalance", "unbalanced_sets")
_CLASS_FACTORS = ("scale_pos_weight", "pos_bagging_fraction", "neg_bagging_fraction")


def settings(estimator: Any, deep: bool = True) -> dict[str, Any]:
    return estimator.get_params(deep=deep) if hasattr(estimator, "get_params") else {}


class Tags(NamedTuple):
    classifier: bool
    takes_nan: bool = False
    takes_labels: bool = False


def tags_of(estimator: Any) -> Tags:
    """What its scikit-learn tags say, if it has any."""
    classifier = getattr(estimator, "_estimator_type", None) == "classifier"
    try:
        if not hasattr(library("sklearn.utils"), "get_tags"):  # before scikit-learn 1.6
            old = estimator._get_tags()
            return Tags(classifier, old["allow_nan"], "categorical" in old["X_types"])
        tags = estimator.__sklearn_tags__()
    except AttributeError:  # also from a mixin that is used without BaseEstimator
        return Tags(classifier)
    return Tags(tags.estimator_type == "classifier", tags.input_tags.allow_nan, tags.input_tags.categorical)


def members(estimator: Any) -> list[Any]:
    """The estimators that a stacking or voting ensemble combines."""
    pairs = getattr(estimator, "estimators", None)
    if not isinstance(pairs, (list, tuple)):
        return []
    return [pair[1] for pair in pairs if isinstance(pair, (list, tuple)) and hasattr(pair[1], "fit")]


def wrapped(estimator: Any) -> Any:
    """The one estimator inside a search or another wrapper, or None."""
    inner = getattr(estimator, "estimator", None)
    return getattr(estimator, "regressor", None) if inner is None else inner


def readers(estimator: Any) -> Iterator[Any]:
    """The parts that get the table just as it is handed in."""
    if steps := _steps(estimator):
        first = steps[:1]
    elif hasattr(estimator, "transformer_list"):
        first = [part for _, part in estimator.transformer_list]
    else:
        first = members(estimator) or [part for part in [wrapped(estimator)] if part is not None]
    if not first:
        yield estimator
    for part in first:
        yield from readers(part)


def _steps(estimator: Any) -> list[Any]:
    return [step for _, step in getattr(estimator, "steps", ()) if hasattr(step, "fit")]


def is_a(estimator: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(estimator).__mro__)


def _choices(estimator: Any) -> Iterator[tuple[str, Any]]:
    """An estimator's own settings, and every value that a search would try for one inside it."""
    for name, value in settings(estimator, deep=False).items():
        if name not in ("param_grid", "param_distributions", "search_spaces"):
            yield name, value
            continue
        for grid in value if isinstance(value, (list, tuple)) else [value]:
            for key, values in grid.items() if isinstance(grid, Mapping) else ():
                listed = isinstance(values, (list, tuple, np.ndarray, range))
                yield from ((key.rpartition("__")[2], each) for each in (values if listed else [values]))


def _leaves(value: Any) -> Iterator[Any]:
    """Everything in nested lists and dicts, keys included."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple, set, frozenset)):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def children(estimator: Any) -> Iterator[Any]:
    """The estimators directly inside this one, and those that a search would try."""
    for _, value in _choices(estimator):
        yield from filter(_is_estimator, _leaves(value))


def parts(estimator: Any) -> Iterator[Any]:
    """The estimator and all those inside it."""
    yield estimator
    for child in children(estimator):
        yield from parts(child)


def from_sklearn(value: Any) -> bool:
    return type(value).__module__.startswith("sklearn.")


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "fit") and not isinstance(value, type)


def forms(estimator: Any, columns: Collection[Hashable]) -> tuple[Form, ...]:
    """The kinds of table to offer, in turn.

    One that picks columns gets no second offer: from other names or types it could pick nothing, and still run.
    """
    every, first, names = list(parts(estimator)), list(readers(estimator)), set(columns)
    if any(hasattr(part, "transformers") for part in every) or any(map(_encodes_labels, first)):
        return ("own",)
    if naming := [part for part in every if any(_picks(*choice, names) for choice in _choices(part))]:
        transforms = any(hasattr(part, "transform") and not hasattr(part, "predict") for part in naming)
        return ("own",) if transforms else ("named",)
    # Code of the caller's own may want a frame, and only trying tells.
    custom = any(not from_sklearn(part) or is_a(part, "FunctionTransformer") for part in every)
    return ("array", "own") if custom else ("array",)


def _encodes_labels(part: Any) -> bool:
    # Imputers carry the tag too, but leave labels as they are.
    return tags_of(part).takes_labels and hasattr(part, "transform") and not _imputes(part)


def _picks(setting: str, value: Any, columns: Collection[Hashable]) -> bool:
    """Whether a setting refers to columns, by name or by place."""
    if isinstance(value, str):
        return value in columns and bool(_ABOUT_COLUMNS.search(setting))
    if setting in ("steps", "estimators", "transformer_list", "scoring"):  # their names are not of columns
        return False
    if setting in _BY_COLUMN:
        return value is not None
    return any(isinstance(leaf, str) and leaf in columns for leaf in _leaves(value))


def _imputes(part: Any) -> bool:
    return any("Imputer" in kind.__name__ for kind in type(part).__mro__)


def takes_missing(estimator: Any) -> bool:
    """Whether it can be fitted on a table with NaN in any column."""
    return _on_missing(estimator) != "fails"


def _on_missing(part: Any) -> Literal["fails", "passes", "removes"]:
    """What becomes of a NaN in this part. A model that takes it passes it, as a scaler does."""
    if part is None or isinstance(part, str):
        return "removes" if part == "drop" else "passes"
    if hasattr(part, "steps"):
        return next((fate for step in _steps(part) if (fate := _on_missing(step)) != "passes"), "passes")
    branches = [branch[1] for branch in getattr(part, "transformers", getattr(part, "transformer_list", ()))]
    if branches := (branches and [*branches, getattr(part, "remainder", "drop")]) or members(part):
        if getattr(part, "passthrough", False):  # a stack's last estimator then sees the columns too
            if part.final_estimator is None:
                return "fails"
            branches.append(part.final_estimator)
        fates = set(map(_on_missing, branches))
        return "fails" if "fails" in fates else "passes" if "passes" in fates else "removes"
    # These wrappers hand the table on unread, and their tags do not say what is inside.
    if is_a(part, "BaseSearchCV", "CalibratedClassifierCV", "TransformedTargetRegressor"):
        return "fails" if wrapped(part) is None else _on_missing(wrapped(part))
    if not tags_of(part).takes_nan:
        return "fails"
    return "removes" if _imputes(part) or is_a(part, "OneHotEncoder", "TargetEncoder") else "passes"


def rebalancing(estimator: Any) -> str | None:
    """The setting or step that makes a classifier's probabilities favour one class, unless a later step undoes it."""
    if is_a(estimator, "CalibratedClassifierCV"):
        return None
    if is_a(estimator, "StackingClassifier"):
        return rebalancing(estimator.final_estimator)
    if hasattr(estimator, "fit_resample") or "sampling_strategy" in settings(estimator, deep=False):
        return f"the resampling of {type(estimator).__name__}"
    for name, value in _choices(estimator):
        if _favours_a_class(name, value):
            return f"{name}={value!r}"
        if name == "steps":  # a model that only selects columns for the last step gives no probabilities
            value = [step for _, step in value[:-1] if hasattr(step, "fit_resample")] + [value[-1][1]]
        for part in filter(_is_estimator, _leaves(value)):
            if cause := rebalancing(part):
                return cause
    return None


def _favours_a_class(setting: str, value: Any) -> bool:
    if value is None:
        return False
    if setting in _CLASS_FACTORS:
        return bool(value != 1)
    if setting not in _CLASS_WEIGHTS:
        return False
    if isinstance(value, Mapping):
        return bool(value.get(0, 1) != value.get(1, 1))
    return len(set(value)) > 1 if isinstance(value, (list, tuple)) else bool(value)
