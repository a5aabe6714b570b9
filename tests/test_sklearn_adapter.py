"""What another library's estimator is handed, and which of them are refused."""

import datetime as dt
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from clean_data import assert_near, clean, fit, noise, put, refusal
from helpers import TEXTBOOK, TEXTBOOK_RESIDUALS, assert_same, pandas_of, quiet, row
from polars import col
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import (
    AdaBoostRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from dmlframe.core.batches import Block, Features, Layout
from dmlframe.learners.names import as_learner
from dmlframe.learners.sklearn_adapter import SklearnAdapter

DATA = clean().with_columns(w=noise().exp().clip(0.3, 3))
LARGE = clean(2000)
SEEN = []
UNDERFITTED = pytest.mark.filterwarnings("ignore:The learners missed")  # rightly said of few trees


class Spy(TransformerMixin, BaseEstimator):
    """Records the tables that it is fitted on."""

    def fit(self, x, y=None):
        SEEN.append(x)
        self.fitted_ = True
        return self

    def transform(self, x):
        return np.zeros((len(x), 1))


def handed(frame, x, **options):
    """The rows of all the tables that a column transformer gets, in the order of `id`."""
    SEEN.clear()
    columns = make_column_transformer((Spy(), lambda table: list(table.columns)))
    with quiet():
        fit(frame, x=["id", *x], learner=make_pipeline(columns, DecisionTreeRegressor()), **options)
    return pd.concat(SEEN).drop_duplicates("id").sort_values("id").reset_index(drop=True)


def by_name(numbers=("a", "b")):
    columns = make_column_transformer((OneHotEncoder(drop="first"), ["region"]), ("passthrough", list(numbers)))
    return make_pipeline(columns, LinearRegression())


TYPED = DATA.with_columns(
    flag=col("t") == 1,
    count=(col("id") % 7).cast(pl.Int16),
    sex=pl.Series(["m", "f", "f"] * 80),
    size=pl.Series(["small", "large", "medium"] * 80, dtype=pl.Enum(["small", "medium", "large", "huge"])),
    when=(pl.lit(dt.datetime(2024, 1, 1)) + pl.duration(minutes=col("id") * 4001)).dt.replace_time_zone("Asia/Tokyo"),
    day=(col("id") + 19_000).cast(pl.Date),
    wait=pl.duration(seconds=col("id") % 50),
    one=7,
    same=pl.lit("always"),
)


def test_a_column_transformer_gets_the_callers_own_table(kind):
    x = ["when", "region", "flag", "one", "b", "count", "same", "sex", "size", "day", "wait"]
    pd.testing.assert_frame_equal(handed(kind(TYPED), x), pandas_of(TYPED.select("id", *x)))


def test_pandas_objects_and_categories_of_numbers_stay_so():
    frame = TYPED.to_pandas().astype({"region": object, "count": "category"})
    pd.testing.assert_frame_equal(handed(frame, ["region", "count"]), frame[["id", "region", "count"]])


def test_missing_values_reach_a_pipeline_that_takes_them(kind, monkeypatch):
    monkeypatch.setattr(SklearnAdapter, "takes_missing", True)  # the spy has no tags to say so
    x = ["a", "region", "sex", "when", "same"]
    frame = TYPED.with_columns(put(name, None, range(j, 60, 5)) for j, name in enumerate(x))
    expected = frame.select("id", *x).to_pandas()
    pd.testing.assert_frame_equal(handed(kind(frame), x, missing="indicator"), expected.where(expected.notna()))


def test_a_pipeline_that_picks_text_by_type_finds_it(kind):
    text = OneHotEncoder(drop="first"), make_column_selector(dtype_include=["object", "string"])
    learner = make_pipeline(make_column_transformer(text, ("passthrough", ["a", "b"])), LinearRegression())
    assert_same(fit(kind(DATA), learner=learner, **TEXTBOOK), fit(DATA, learner="ols", **TEXTBOOK))


def test_a_stream_hands_over_the_same_table():
    options = {"key": "id", "learner": by_name(), "max_train_rows": 200}
    assert_same(fit(LARGE.lazy(), **options).collect(), fit(LARGE, **options))


def test_a_named_column_may_be_constant_in_one_group(kind):
    frame = DATA.with_columns(half=col("id") % 2).with_columns(col("b") * col("half"))
    assert_same(
        fit(kind(frame), by="half", learner=by_name(), **TEXTBOOK),
        fit(frame, by="half", learner="ols", **TEXTBOOK),
        rtol=1e-6,
    )


def test_a_function_that_needs_a_frame_gets_one(kind):
    def spelled_out(table):
        return table[["a", "b"]].assign(**{name: table["region"] == name for name in ("north", "south", "west")})

    learner = make_pipeline(FunctionTransformer(spelled_out), LinearRegression())
    assert_same(fit(kind(DATA), learner=learner, **TEXTBOOK), fit(DATA, learner="ols", **TEXTBOOK))


@pytest.mark.parametrize(
    "learner",
    [
        HistGradientBoostingRegressor(max_iter=40, max_depth=3, categorical_features=["region"]),
        HistGradientBoostingRegressor(max_iter=40, max_depth=3, monotonic_cst={"a": 1}),
        GridSearchCV(HistGradientBoostingRegressor(max_iter=40, max_depth=3), {"monotonic_cst": [{"a": 1}]}, cv=2),
        HistGradientBoostingRegressor(max_iter=40, max_depth=3, monotonic_cst=[1, 1, 0]),
        Ridge(),
        RandomForestRegressor(20, min_samples_leaf=10),
    ],
    ids=["categories", "monotonic", "search", "by place", "ridge", "forest"],
)
@UNDERFITTED
def test_text_controls_work_whether_or_not_a_setting_names_a_column(kind, learner):
    assert_near(fit(kind(LARGE), learner=learner), 0.5)


def test_a_constraint_binds_on_the_column_that_it_names():
    def fit_of_y(constraint):
        learner = HistGradientBoostingRegressor(max_iter=20, monotonic_cst=constraint)
        found = LARGE.dml.with_residuals(
            "y", "d", ["region", "b", "a"], learner_y=learner, learner_d="ols", **TEXTBOOK_RESIDUALS
        )
        return found.select(pl.corr("y_hat", "a")).item()

    assert fit_of_y({"a": -1}) < 0.1 < 0.4 < fit_of_y({"b": -1})


def changed(learner, change):
    """The learner, on features that `change` has altered."""

    class Changed(SklearnAdapter):
        def cross_fit(self, task):
            return super().cross_fit(replace(task, features=change(task.features)))

    return Changed(learner)


@pytest.mark.parametrize("learner", [by_name(), LinearRegression()], ids=["by name", "plain"])
@pytest.mark.parametrize("left_out", ["b", "region"])
def test_features_may_leave_a_column_out(learner, left_out):
    found = fit(DATA, key="id", learner=changed(learner, lambda features: features.without([left_out])), **TEXTBOOK)
    rest = [name for name in ("a", "b", "region") if name != left_out]
    assert_same(found, fit(DATA, key="id", x=rest, learner="ols", **TEXTBOOK), 1e-6)


@pytest.mark.parametrize("learner", [by_name(), LinearRegression()], ids=["by name", "plain"])
def test_derived_features_reach_the_model(learner):
    layout = Layout(("a[square]",), ("a",), (), np.ones(1))
    square = Features(layout, lambda batch: Block.of(batch.controls.numbers[:1] ** 2))
    found = fit(DATA, key="id", learner=changed(learner, lambda features: features.beside(square)))
    frame = DATA.with_columns(square=col("a") ** 2)
    assert_same(found, fit(frame, key="id", x=["a", "b", "region", "square"], learner="ols"), rtol=1e-6)


def lines():
    return [("plain", Ridge(1e-9)), ("scaled", make_pipeline(StandardScaler(), LinearRegression()))]


@pytest.mark.parametrize("weights", [None, "w"])
def test_voting_and_stacking_ensembles_work(weights):
    expected = fit(DATA, weights=weights, learner="ols", **TEXTBOOK)
    assert_same(fit(DATA, weights=weights, learner=VotingRegressor([*lines(), ("off", "drop")]), **TEXTBOOK), expected)
    assert_near(fit(DATA, weights=weights, learner=StackingRegressor(lines(), cv=2)), 0.5)
    chances = [("plain", LogisticRegression()), ("scaled", make_pipeline(StandardScaler(), LogisticRegression()))]
    for learner in (StackingClassifier(chances, cv=2), VotingClassifier(chances, voting="soft")):
        assert_near(fit(DATA, d="t", x=["a", "b", "d", "region"], weights=weights, learner_d=learner), 1)


def test_weights_steer_every_member_of_a_stack():
    """Half of the rows point the other way, and carry almost no weight."""
    frame = DATA.with_columns(w=1e-4 ** (col("id") % 2), y=col("a") * (1 - 2 * (col("id") % 2)) + noise() / 10)
    stack = StackingRegressor(lines()[1:], make_pipeline(StandardScaler(), LinearRegression()), cv=2)
    found = frame.dml.with_residuals("y", "d", "a", weights="w", learner_y=stack, learner_d="ols")
    np.testing.assert_allclose(found["y_hat"], found["a"], atol=0.2)


def test_an_ensemble_that_cannot_do_the_job_says_why():
    mixed = VotingRegressor([*lines(), ("near", KNeighborsRegressor())])
    assert "sample_weight in every member" in refusal(DATA, weights="w", learner=mixed)
    assert "Set voting='soft'" in refusal(DATA, d="t", learner_d=VotingClassifier([("a", LogisticRegression())]))


class Boosted(LogisticRegression):
    """Has LightGBM's settings for uneven classes. LightGBM itself would need the system's OpenMP library."""

    def __init__(self, scale_pos_weight=1, is_unbalance=False):
        self.scale_pos_weight, self.is_unbalance = scale_pos_weight, is_unbalance


BALANCED = LogisticRegression(class_weight="balanced")


@pytest.mark.parametrize(
    ("learner", "setting"),
    [
        (BALANCED, "class_weight='balanced'"),
        (LogisticRegression(class_weight={1: 5}), "class_weight={1: 5}"),
        (make_pipeline(StandardScaler(), BALANCED), "class_weight='balanced'"),
        (GridSearchCV(BALANCED, {"C": [1]}), "class_weight='balanced'"),
        (GridSearchCV(LogisticRegression(), {"class_weight": [None, "balanced"]}), "class_weight='balanced'"),
        (VotingClassifier([("a", BALANCED)], voting="soft"), "class_weight='balanced'"),
        (StackingClassifier([("a", LogisticRegression())], BALANCED), "class_weight='balanced'"),
        (Boosted(scale_pos_weight=9), "scale_pos_weight=9"),
        (Boosted(is_unbalance=True), "is_unbalance=True"),
    ],
)
def test_a_classifier_that_favours_a_class_is_refused_by_name(learner, setting):
    assert f"has {setting}" in refusal(DATA, d="t", learner_d=learner)


@pytest.mark.parametrize(
    "learner",
    [
        CalibratedClassifierCV(BALANCED),
        StackingClassifier([("a", BALANCED)]),
        LogisticRegression(class_weight={0: 1, 1: 1}),
    ],
    ids=["calibrated", "stacked", "even"],
)
def test_the_remedy_for_class_weights_gives_true_chances(learner):
    rare = LARGE.with_columns(t=col("a") + 1.5 * noise(2000) > 2).with_columns(y=col("t") + col("a") + noise(2000, 2))
    options = {"learner_y": "ols", "learner_d": learner}
    assert rare.dml.with_residuals("y", "t", "a", **options)["t_hat"].mean() == pytest.approx(
        rare["t"].mean(), abs=0.01
    )
    assert_near(fit(rare, d="t", x="a", **options), 1)


IMPUTING = make_column_transformer((SimpleImputer(), ["a", "b"]), (OneHotEncoder(), ["region"]))
TAKE_NAN = [
    HistGradientBoostingRegressor(max_iter=10),
    make_pipeline(SimpleImputer(), Ridge()),
    make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=3)),
    make_pipeline(IMPUTING, Ridge()),
    GridSearchCV(make_pipeline(SimpleImputer(), Ridge()), {"ridge__alpha": [1]}, cv=2),
    StackingRegressor([("a", make_pipeline(SimpleImputer(), Ridge()))], cv=2),
]
NEED_FILLING = [
    "lasso",
    Ridge(),
    by_name(),
    make_pipeline(StandardScaler(), Ridge()),
    AdaBoostRegressor(DecisionTreeRegressor(max_depth=3), n_estimators=3),
    VotingRegressor([("a", DecisionTreeRegressor(max_depth=3)), ("b", Ridge())]),
    StackingRegressor([("a", DecisionTreeRegressor(max_depth=3))], cv=2, passthrough=True),
]


@pytest.mark.parametrize(("learner", "takes"), [(e, True) for e in TAKE_NAN] + [(e, False) for e in NEED_FILLING])
def test_takes_missing_is_true_of_those_that_do(learner, takes):
    assert as_learner(learner).takes_missing is takes
    frame = DATA.with_columns(put("b", None, range(30)), put("region", None, range(20, 50)))
    with quiet():
        assert row(fit(frame, learner=learner, missing="indicator"))["n_obs"] == len(frame)


def test_an_imputer_gets_real_missing_values(kind):
    frame, options = DATA.with_columns(put("b", None, range(30))), {"x": ["b"], "key": "id"}
    SEEN.clear()
    with quiet():
        learner = make_pipeline(SimpleImputer(strategy="constant", fill_value=-99), Spy(), Ridge())
        fit(kind(frame), learner=learner, missing="indicator", **options)
    assert SEEN
    for table in SEEN:
        assert table[:, 1].any()
        np.testing.assert_array_equal(table[:, 0] == -99, table[:, 1] == 1)
