"""Estimators are called as their authors expect, and the built-in learners are such estimators themselves."""

import warnings

import numpy as np
import polars as pl
import pytest
import sklearn
from clean_data import assert_near, clean, fit, noise, put
from helpers import assert_same, quiet
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import StackingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegressionCV, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils import estimator_checks

from dmlframe import learners
from dmlframe.learners.names import NAMED
from dmlframe.learners.sklearn_copies import seeded_copy, split_by_groups

DATA = clean().with_columns(firm=pl.col("id") % 40, w=noise().exp().clip(0.3, 3))
SEEN = []


class Spy(RegressorMixin, BaseEstimator):
    """Records what each fit meets, and whether it is asked about new rows of firms that it knows."""

    def __init__(self, n_jobs=None):
        self.n_jobs = n_jobs

    def fit(self, x, y):
        self.known_ = np.asarray(x)
        SEEN.append({"jobs": self.n_jobs, "config": sklearn.get_config()})
        return self

    def predict(self, x):
        firms, rows = (np.isin(np.asarray(x)[:, column], self.known_[:, column]).any() for column in (0, 1))
        SEEN.append({"known": firms and not rows, "config": sklearn.get_config()})
        return np.zeros(len(x))


def seen(what, learner, frame=DATA, **options):
    SEEN.clear()
    with quiet():
        fit(frame, x=["firm", "a"], learner_y=learner, learner_d="ols", repeats=1, folds=2, **options)
    return [each[what] for each in SEEN if what in each]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("wrap", [clone, lambda spy: learners.Stack([spy, "ols"])], ids=["alone", "stacked"])
def test_the_callers_configuration_holds_on_every_thread(wrap, lazy):
    with sklearn.config_context(working_memory=77):
        configs = seen("config", wrap(Spy()), DATA.lazy() if lazy else DATA, key="id", n_jobs=2)
    assert {config["working_memory"] for config in configs} == {77}


@pytest.mark.parametrize(("given", "used"), [(None, 1), (-1, 1), (3, 3)])
def test_an_estimator_gets_one_thread_unless_it_names_a_number(given, used):
    assert set(seen("jobs", make_pipeline(StandardScaler(), Spy(given)))) == {used}
    assert seeded_copy(GridSearchCV(Ridge(), {}, n_jobs=given), 0).n_jobs == (3 if given == 3 else None)


def test_xgboost_takes_nan_labels_and_weights_and_ignores_the_number_of_threads():
    xgboost = pytest.importorskip("xgboost", reason="On macOS, XGBoost needs an OpenMP library from Homebrew.")
    small = {"n_estimators": 15, "max_depth": 3, "subsample": 0.8}
    frame = clean(1000).with_columns(put("region", None, range(20)), w=noise(1000).exp().clip(0.5, 2))
    options = {"d": "t", "x": ["a", "b", "d", "region"], "weights": "w", "folds": 2, "repeats": 1}
    options["learner_y"] = xgboost.XGBRegressor(**small, enable_categorical=True, monotone_constraints={"d": 1})
    options["learner_d"] = xgboost.XGBClassifier(**small)
    with quiet():
        alone, shared = (fit(frame, n_jobs=count, **options) for count in (1, 2))
    assert_same(alone, shared, rtol=1e-12)
    assert_near(alone, 1)
    assert alone["n_obs"][0] == 1000


def test_catboost_gets_one_thread_and_writes_no_files():
    class CatBoost(dict):
        """As the real one, it knows only the settings that it was given."""

        def get_params(self, deep=True):
            return dict(self)

        set_params = dict.update

    assert seeded_copy(CatBoost(depth=3), 0) == {"depth": 3, "thread_count": 1, "allow_writing_files": False}
    assert seeded_copy(CatBoost(thread_count=2, train_dir="logs"), 0) == {"thread_count": 2, "train_dir": "logs"}


@pytest.mark.parametrize("cv", [KFold(2, shuffle=True), ShuffleSplit(1)], ids=["folds", "shuffles"])
def test_a_shuffling_splitter_and_a_searchs_candidates_are_seeded(cv):
    trees = [DecisionTreeRegressor(max_depth=depth, max_features=1) for depth in (2, 3, 4)]
    search = GridSearchCV(make_pipeline(Ridge()), {"ridge": trees}, cv=cv)
    state, options = np.random.get_state()[1:3], {"learner_y": search, "folds": 2, "repeats": 1}
    assert_same(fit(DATA, n_jobs=1, **options), fit(DATA, n_jobs=2, **options), rtol=1e-12)
    np.testing.assert_equal(np.random.get_state()[1:3], state)
    assert cv.random_state is None


@pytest.mark.parametrize(
    "learner",
    [
        GridSearchCV(Spy(), {}, cv=3),
        GridSearchCV(Spy(), {}, cv=KFold(3, shuffle=True)),
        GridSearchCV(Spy(), {}, cv=GroupKFold(3)),
        make_pipeline(StandardScaler(), GridSearchCV(Spy(), {})),
        StackingRegressor([("spy", Spy())], LinearRegression(), cv=3),
    ],
    ids=["a number", "shuffled", "groups", "in a pipeline", "a stack"],
)
def test_an_estimators_own_folds_keep_clusters_whole(learner):
    assert not any(seen("known", learner, cluster="firm"))
    assert sum(seen("known", learner, cluster=[])) >= 6


def test_inner_folds_of_clusters_each_get_a_rare_class():
    groups, model = np.arange(300) % 30, LogisticRegressionCV(cv=3)
    rare = np.isin(groups, [0, 3, 6]).astype(int)
    split_by_groups(model, groups, rare, clustered=True, classifies=True)
    assert [(len(held), rare[held].sum()) for _, held in model.cv] == [(100, 10)] * 3


def test_leaving_one_out_becomes_leaving_clusters_out():
    assert_near(fit(DATA, learner=RidgeCV([0.1]), cluster="firm", folds=2, repeats=1), 0.5)


def test_weights_reach_a_pipeline_under_metadata_routing():
    expected = fit(DATA, x=["a", "b"], weights="w", learner=LinearRegression())
    with sklearn.config_context(enable_metadata_routing=True, transform_output="pandas"):
        scaled = make_column_transformer((StandardScaler().set_fit_request(sample_weight=False), ["a", "b"]))
        learner = make_pipeline(scaled, LinearRegression().set_fit_request(sample_weight=True))
        assert_same(fit(DATA, x=["a", "b"], weights="w", learner=learner, n_jobs=2), expected)


def test_built_in_learners_get_weights_under_metadata_routing():
    x, y, weights = DATA.select("a", "b").to_numpy(), DATA["y"].to_numpy(), DATA["w"].to_numpy()
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        for learner, used in [(learners.OLS(), weights), (learners.OLS().set_fit_request(sample_weight=False), None)]:
            pipeline = clone(make_pipeline(scaler, learner)).fit(x, y, sample_weight=weights)
            np.testing.assert_allclose(pipeline.predict(x), LinearRegression().fit(x, y, used).predict(x))
        search = GridSearchCV(learners.Lasso(), {"penalty": [5.0, 0.01]}, cv=2).fit(x, y, sample_weight=weights)
    assert search.best_params_ == {"penalty": 0.01}


QUICK = {"forest": {"trees": 10}, "neural_net": {"layers": (16,), "epochs": 10, "learning_rate": 0.05}}
BUILT_IN = {name: kind(**QUICK.get(name, {})) for name, kind in NAMED.items()}
BUILT_IN["stack"] = learners.Stack(("ridge", "tree"))


@pytest.mark.skipif(not hasattr(sklearn.utils, "get_tags"), reason="The checks before 1.6 need a BaseEstimator.")
@pytest.mark.parametrize("learner", BUILT_IN.values(), ids=BUILT_IN)
def test_scikit_learns_estimator_checks(learner):
    # scikit-learn excuses its own forests and tuned models from this check too.
    reason = "A weight is not a count of rows: leaves and folds are made of rows."
    excused = {"check_sample_weight_equivalence_on_dense_data": reason}
    with warnings.catch_warnings(action="ignore"):
        estimator_checks.check_estimator(learner, expected_failed_checks=excused)


@pytest.mark.parametrize("learner", [learners.OLS(), learners.Lasso(penalty=0.1), learners.Ridge(penalty=0.1)])
def test_without_leaves_or_tuning_a_weight_equals_repeating_the_row(learner):
    x, y, counts = DATA.select("a", "b", "d").to_numpy(), DATA["y"].to_numpy(), DATA["id"].to_numpy() % 4
    repeated = clone(learner).fit(x.repeat(counts, axis=0), y.repeat(counts))
    np.testing.assert_allclose(clone(learner).fit(x, y, counts).predict(x), repeated.predict(x), rtol=1e-7)


def test_a_constant_target_is_predicted_as_it_is():
    model = learners.Lasso().fit(DATA.select("a", "region"), np.full(len(DATA), 3.0))
    assert model.predict(DATA[:2]).tolist() == [3, 3]
    assert list(model.feature_names_in_) == ["a", "region"]
