"""Each remedy that an error gives for a fit leads to the right answer when it is followed."""

import numpy as np
import polars as pl
import pytest
from draws import chance
from helpers import quiet
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

from dmlframe import DMLError, DMLWarning

ATE = {"d": "offer", "y": "bought", "estimand": "ate"}

# The options that are refused, words of the message, and each way of following it.
CASES = {
    "an id as a control": (
        {"x": ["x", "name"]},
        "key=, cluster=",
        [{"x": "x", "key": "name"}, {"x": "x", "cluster": "name"}],
    ),
    "a key that repeats": ({"key": "school"}, "pass it as cluster=", [{"key": None, "cluster": "school"}]),
    "missing values": ({"x": ["x", "sparse"], "missing": "raise"}, "missing='drop'", [{"missing": "drop"}]),
    "a copy of d": ({"x": ["x", "copy"]}, "Leave it out of x=", [{"x": "x"}]),
    "an unused instrument": ({**ATE, "z": "invited"}, "'late' or 'coef'", [{"estimand": "late"}, {"estimand": "coef"}]),
    "ate of a dose": ({"estimand": "ate"}, "estimand='coef' for a continuous treatment", [{"estimand": "coef"}]),
    "late of a dose": ({**ATE, "z": "push", "estimand": "late"}, "Use estimand='coef'", [{"estimand": "coef"}]),
    "a classifier for y": (
        {**ATE, "learner": LogisticRegression()},
        "learner_y=",
        [{"learner_y": LinearRegression()}],
    ),
    "a learner without weights": (
        {"learner": KNeighborsRegressor(), "weights": "w"},
        "sample_weight, or drop weights=",
        [{"learner": LinearRegression()}, {"weights": None}],
    ),
    "one fold": (
        {"folds": 1},
        "two or more folds, or a learner such as 'plugin_lasso'",
        [{"folds": 2}, {"learner": "plugin_lasso"}],
    ),
    "an absorbed treatment": (
        {"d": "policy", "y": "score", "estimand": "ate", "absorb": "school"},
        "from absorb= to cluster=",
        [{"absorb": None, "cluster": "school"}],
    ),
    "a known propensity with effects": (
        {"d": "invited", "y": "came", "propensity": 0.5, "absorb": "school"},
        "Leave one out",
        [{"absorb": None}, {"propensity": None}],
    ),
    "too little memory for trees": (
        {"learner": "boosting", "memory_limit": 40_000},
        "max_train_rows=",
        [{"max_train_rows": 1000}],
    ),
}


@pytest.fixture(scope="module")
def frame():
    """Each treatment has an effect of 1 on its own outcome."""
    rng, rows = np.random.default_rng(0), 2000
    x, noise, push, own = rng.standard_normal((4, rows))
    school, invited, d = rng.integers(40, size=rows), rng.random(rows) < 0.5, x + own
    offer, policy = chance(rng, 0.5 * x + 2 * invited + push - 1), school % 2 == 0
    base = x + noise
    return pl.DataFrame(
        {
            "name": [f"pupil {row}" for row in range(rows)],
            "school": school,
            "w": rng.uniform(1, 2, rows),
            "x": x,
            "sparse": np.where(rng.random(rows) < 0.1, np.nan, rng.random(rows)),
            "push": push,
            "d": d,
            "copy": 2 * d,
            "copy_cubed": d**3,
            "y": d + base,
            "offer": offer,
            "bought": offer + base,
            "invited": invited,
            "came": invited + base,
            "policy": policy,
            "score": policy + base,
        }
    )


@pytest.mark.parametrize(("refused", "words", "remedies"), CASES.values(), ids=CASES)
def test_following_the_remedy_gives_the_right_answer(frame, refused, words, remedies):
    options = {"y": "y", "d": "d", "x": "x", **refused}
    with pytest.raises(DMLError, match=words):
        frame.dml.fit(**options)
    for remedy in remedies:
        with quiet():
            found = frame.dml.fit(**options | remedy).row(0, named=True)
        assert abs(found["estimate"] - 1) < 3 * found["std_error"] < 0.6


def test_a_power_of_the_treatment_under_a_named_score(frame):
    options = {"y": "y", "d": ["d", "copy_cubed"], "x": "x", "learner": "spline_lasso"}
    with pytest.warns(DMLWarning, match="use score='auto'"):
        frame.dml.fit(**options, score="partialling_out")
    found = frame.dml.fit(**options)
    assert ((found["estimate"] - np.array([1, 0])).abs() < 3 * found["std_error"]).all()
