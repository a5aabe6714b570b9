"""DoubleML's numbers on a simulated programme, as `benchmarks/oracles/freeze_peers.py` froze them."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import TEXTBOOK, quiet, row
from pytest import approx
from scipy import stats

from dmlframe.estimands import ATE

FOLDER = Path(__file__).parent / "data"
DATA, THEIRS = pl.read_parquet(FOLDER / "peers.parquet"), json.loads((FOLDER / "peers.json").read_text())
SHARED = {"y": "savings", "x": ["age", "income", "educ", "married", "owner"], "folds": "fold", "vcov": "HC0"}
OPTIONS = {
    "coef": {},
    "coef, ols": {"learner": "ols"},
    "coef, iv_type": {"score": "iv_type"},
    "ate": {"estimand": "ate"},
    "att": {"estimand": "att"},
    "instrument, ols": {"learner": "ols", "d": "taken", "z": "offered"},
    "late": {"estimand": "late", "d": "taken", "z": "offered"},
    "at random": {"estimand": "ate", "y": "reported", "missing": "weight"},
}


def analyze(name, frame=DATA):
    with quiet():
        return frame.dml.analyze(**TEXTBOOK | SHARED | {"d": "offered", "learner": "linear"} | OPTIONS[name])


@pytest.mark.parametrize("name", OPTIONS)
def test_estimates(kind, name):
    found, theirs = row(analyze(name, kind(DATA)).tidy()), THEIRS[name]
    assert (found["estimate"], found["std_error"]) == approx((theirs["estimate"], theirs["std_error"]), rel=1e-6)


def test_means():
    found = DATA.dml.fit(**TEXTBOOK | SHARED, d="offered", learner="linear", estimand="mean")
    assert list(found["estimate"]) == approx(THEIRS["mean"]["estimates"], rel=1e-6)
    assert list(found["std_error"]) == approx(THEIRS["mean"]["std_errors"], rel=1e-6)


def test_selection_with_an_instrument():
    """DoubleML trains each model on half of a fold's training rows, so its mean over 40 halvings is frozen."""
    options = {"y": "reported", "d": "offered", "learner": "linear", "estimand": ATE(response_instrument="reminders")}
    found, theirs = row(DATA.dml.fit(**TEXTBOOK | SHARED | options)), THEIRS["not at random"]
    assert found["estimate"] == approx(theirs["estimate"], abs=0.1 * theirs["std_error"])


@pytest.mark.parametrize("name", ["coef", "ate"])
def test_group_effects(kind, name):
    found, theirs = analyze(name, kind(DATA)).group_effects("married"), THEIRS[name]
    assert list(found["married"]) == [0, 1]
    assert list(found["estimate"]) == approx(theirs["group_estimates"], rel=1e-6)
    assert list(found["std_error"]) == approx(theirs["group_errors"], rel=1e-6)


@pytest.mark.parametrize("name", ["coef", "ate", "att"])
def test_bounds_and_benchmark(name):
    plain, marked = analyze(name).sensitivity(0.04, 0.03, benchmark="income", gain="losses").to_dicts()
    assert [plain["bound_low"], plain["bound_high"]] == approx(THEIRS[name]["bounds"], rel=1e-6)
    assert plain["robustness_value"] == approx(THEIRS[name]["robustness_value"], rel=1e-3)
    assert [marked["cf_y"], marked["cf_d"], marked["shift"]] == approx(THEIRS[name]["benchmark"], rel=1e-5)


@pytest.mark.parametrize("name", ["coef", "ate"])
def test_limits(name):
    """DoubleML 0.11.4 gives each bound the other's standard error; `test_sensitivity.py` shows which is whose."""
    found, theirs = row(analyze(name).sensitivity(0.04, 0.03)), THEIRS[name]
    ours = np.array([found["bound_low"] - found["conf_low"], found["conf_high"] - found["bound_high"]])
    margins = np.abs(np.subtract(theirs["limits"], theirs["bounds"]))
    assert ours / stats.t.ppf(0.95, len(DATA) - 1) == approx(margins[::-1] / stats.norm.ppf(0.95), rel=1e-6)
