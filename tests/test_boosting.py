"""Boosting, against scikit-learn's and its own invariances."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor

from dmlframe.learners import Boosting, boosting


def sample(rows, binary=False, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 7))
    mean = x[:, 0] + np.sin(2 * x[:, 1]) + (x[:, 2] > 0.5) * x[:, 3]
    mean = 1 / (1 + np.exp(-mean)) if binary else mean
    return x, (1.0 * (rng.random(rows) < mean) if binary else mean + rng.standard_normal(rows)), mean


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.filterwarnings("ignore:Could not find the number of physical cores")  # scikit-learn, on a slim image
def test_it_predicts_as_well_as_scikit_learn(binary):
    (x, y, _), (new, _, truth) = sample(6000, binary), sample(3000, binary, seed=1)
    make = HistGradientBoostingClassifier if binary else HistGradientBoostingRegressor
    peer = make(max_leaf_nodes=14, early_stopping=True, l2_regularization=1, random_state=0).fit(x, y)
    theirs = peer.predict_proba(new)[:, 1] if binary else peer.predict(new)
    assert np.mean((Boosting().fit(x, y).predict(new) - truth) ** 2) < 1.1 * np.mean((theirs - truth) ** 2)


def test_one_whole_tree_is_a_regression_tree():
    """Up to the held-out rows and the ridge, which a target with no noise and large leaves makes slight."""
    x = np.random.default_rng(0).integers(6, size=(1500, 3)).astype(float)
    y = 5.0 * (x[:, 0] > 2) + 2 * (x[:, 0] > 2) * (x[:, 1] > 3) + (x[:, 0] <= 2) * (x[:, 2] > 1)
    for leaves, tolerance in (2, 0.1), (4, 0.03):
        found = Boosting(trees=1, learning_rate=1, leaves=leaves).fit(x, y).predict(x)
        assert len(np.unique(found)) == leaves
        assert_allclose(found, DecisionTreeRegressor(max_leaf_nodes=leaves).fit(x, y).predict(x), atol=tolerance)


def test_a_leaf_has_its_fewest_rows():
    x, y, _ = sample(1000)
    found = Boosting(trees=1, leaves=50, min_leaf=60).fit(x, y).predict(x)
    counts = np.unique(found, return_counts=True)[1]
    assert len(counts) > 5
    assert counts.min() >= 60


@pytest.mark.parametrize("binary", [False, True])
def test_weights_decide_between_rows_that_disagree(binary):
    rng = np.random.default_rng(0)
    x, heavy = rng.standard_normal((3000, 2)), rng.random(3000) < 0.5
    y = ((x[:, 0] > 0) == heavy) * (1.0 if binary else 3.0) + (0 if binary else 0.01 * x[:, 1])
    found = Boosting().fit(x, y, np.where(heavy, 4, 1)).predict(x) / (1 if binary else 3)
    assert_allclose([found[x[:, 0] < 0].mean(), found[x[:, 0] > 0].mean()], [0.2, 0.8], atol=0.04)


def test_levels_are_split_in_sets():
    rng = np.random.default_rng(0)
    level, x = rng.integers(90, size=4000), rng.standard_normal(4000)
    mean = (level % 3 == 0) * np.where(x > 0, 3, 1)
    frame = pl.DataFrame({"place": [f"place {each}" for each in level], "x": x})
    found = Boosting().fit(frame, mean + 0.5 * rng.standard_normal(4000)).predict(frame)
    assert np.mean((found - mean) ** 2) < 0.03


@pytest.mark.parametrize("binary", [False, True])
def test_memory_and_returns_to_python_change_nothing(monkeypatch, binary):
    x, y, _ = sample(3000, binary)
    usual = Boosting().fit(x, y).predict(x)
    monkeypatch.setattr(boosting, "_HISTOGRAMS", 0)
    monkeypatch.setattr(boosting, "_AT_ONCE", 1)
    assert_allclose(Boosting().fit(x, y).predict(x), usual, atol=1e-9)


def test_the_default_needs_no_other_boosting_library():
    script = (
        "import sys; sys.modules['lightgbm'] = None; import dmlframe, polars.selectors as cs;"
        "dmlframe.datasets.partially_linear(nonlinear=True).dml.fit('y', 'd', cs.starts_with('x'),"
        " learner=['auto', 'boosting'])"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
