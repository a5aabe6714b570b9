"""A copy of the caller's estimator, made ready for one training set: seeded, on one thread, and with clusters whole."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Hashes, Ints
from dmlframe.core.libraries import library
from dmlframe.learners import sklearn_traits as traits

_UNGROUPED_SPLITTERS = (
    "KFold",
    "StratifiedKFold",
    "RepeatedKFold",
    "RepeatedStratifiedKFold",
    "ShuffleSplit",
    "StratifiedShuffleSplit",
)
_HAND_ON_EVERY_ROW = (
    "Pipeline",
    "ColumnTransformer",
    "FeatureUnion",
    "TransformedTargetRegressor",
    "SelectFromModel",
    "VotingRegressor",
    "VotingClassifier",
)


def seeded_copy(estimator: Any, seed: int) -> Any:
    """An unfitted copy. Seeds and numbers of threads that the caller left open are filled in, at any depth."""
    try:
        model = library("sklearn.base").clone(estimator, safe=False)
    except RuntimeError:  # it copies its own settings, as CatBoost does its cat_features
        model = copy.deepcopy(estimator)
    for part in list(traits.parts(model)):
        settings = traits.settings(part, deep=False)
        if changes := _unset_settings(part, settings, seed):
            part.set_params(**changes)
        splitter = settings.get("cv")
        if getattr(splitter, "random_state", seed) is None and getattr(splitter, "shuffle", True):
            splitter.random_state = seed  # type: ignore[union-attr]
    return model


def _unset_settings(part: Any, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if settings.get("random_state", seed) is None:
        changes["random_state"] = seed
    # None is one thread in scikit-learn, and every core in LightGBM and XGBoost.
    one = None if traits.from_sklearn(part) else 1
    if (jobs := settings.get("n_jobs", one)) != one and (jobs is None or jobs < 0):
        changes["n_jobs"] = one
    if isinstance(categories := settings.get("categorical_features"), str) and categories == "warn":
        changes["categorical_features"] = "from_dtype"  # the default from scikit-learn 1.6 on
    if traits.is_a(part, "CatBoost"):  # it lists only the settings that were given
        if settings.get("thread_count", -1) < 0:
            changes["thread_count"] = 1
        if not {"train_dir", "allow_writing_files"} & set(settings):
            changes["allow_writing_files"] = False  # every fold would write to one folder of the working directory
    return changes


def pass_through(model: Any, added: list[str]) -> None:
    """Keep a column transformer from dropping columns that the fit added, which the caller could not have listed."""
    for reader in traits.readers(model) if added else ():
        if hasattr(reader, "transformers") and getattr(reader, "remainder", None) == "drop":
            reader.transformers = [*reader.transformers, ("added by dmlframe", "passthrough", added)]


def split_by_groups(model: Any, groups: Hashes, observed: Floats | Ints, clustered: bool, classifies: bool) -> None:
    """Give the model's own cross-validation folds that keep each group whole.

    A splitter that asks for groups gets them. Under clusters, folds that would ignore them are replaced by as many that
    do not, or the model would be tuned to learn each cluster by heart.
    """
    validators = list(_validators(model))
    codes = np.unique(groups, return_inverse=True)[1] if validators else np.zeros(0, np.int64)
    for part in validators:
        cv = part.cv
        if hasattr(cv, "split") and ("Group" in type(cv).__name__ or not traits.from_sklearn(cv)):
            if not isinstance(cv, str):
                part.cv = list(cv.split(np.zeros((len(codes), 1)), observed, codes))
        elif clustered and codes.max() > 0 and (count := _ungrouped_folds(part)):
            part.cv = _grouped_folds(codes, observed if classifies else np.zeros(len(codes)), count)


def _validators(part: Any) -> Iterator[Any]:
    """The parts that cross-validate on all the rows. One inside another gets only some, and cannot be told which."""
    if "cv" in traits.settings(part, deep=False):
        # A target encoder's folds hide a row's own target from it, and tune nothing.
        if (traits.from_sklearn(part) or traits.is_a(part, "BaseSearchCV")) and not traits.is_a(part, "TargetEncoder"):
            yield part
            yield from _validators(getattr(part, "final_estimator", None))
    elif traits.is_a(part, *_HAND_ON_EVERY_ROW):
        for inner in traits.children(part):
            yield from _validators(inner)


def _ungrouped_folds(part: Any) -> int | None:
    """How many folds a part asks for, if it leaves the choice of their rows to chance or to their order."""
    if part.cv is None:  # RidgeCV stores its errors only when it leaves out one row at a time
        return None if getattr(part, "store_cv_results", False) else 5
    if isinstance(part.cv, (int, np.integer)):
        return int(part.cv)
    return max(part.cv.get_n_splits(), 2) if type(part.cv).__name__ in _UNGROUPED_SPLITTERS else None


def _grouped_folds(codes: Ints, classes: Floats | Ints, count: int) -> list[tuple[Ints, Ints]]:
    """Groups dealt to folds in turn, in the order of their share of ones, so that a rare class reaches every fold."""
    shares = np.bincount(codes, classes) / np.bincount(codes)
    fold = (shares.argsort(kind="stable").argsort() % count)[codes]
    return [(np.flatnonzero(fold != each), np.flatnonzero(fold == each)) for each in range(fold.max() + 1)]
