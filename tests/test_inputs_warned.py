"""Inputs that get an answer, with a warning and a note."""

import warnings

import numpy as np
import polars as pl
import pytest
from clean_data import assert_near, clean, fit, noise, put, warned
from helpers import polars_of, row
from polars import col
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

from dmlframe import DMLWarning
from dmlframe.learners import linear_model

DATA = clean()


def noted(frame, **options):
    """The one row of a fit whose one warning is also its note."""
    result, messages = warned(fit, frame, **options)
    answer = row(result)
    assert messages == [answer["note"]]
    assert np.isfinite(answer["estimate"])
    return answer


@pytest.mark.parametrize("digits", [8, 0], ids=["continuous controls", "continuous outcome"])
def test_copied_rows_are_clustered_on(kind, digits):
    once = DATA.with_columns(col("a", "b").round(digits))
    twice = kind(pl.concat([once, once]))
    found = noted(twice)
    assert "rows were copied" in found["note"]
    assert "clustered on those 240 units" in found["note"]
    clustered, honest = row(fit(twice, cluster="id")), row(fit(once, cluster="id"))
    assert clustered["std_error"] == pytest.approx(honest["std_error"], rel=0.02)
    assert found["std_error"] == pytest.approx(honest["std_error"], rel=0.05)  # on other folds
    note = noted(twice, cluster=[])["note"]
    assert "240 of 480 rows are exact copies" in note
    assert "cluster=" in note


def test_equal_rows_in_discrete_data_are_no_copies(kind):
    data = clean(2000).with_columns(col("y").round(), col("a") > 0)
    assert row(fit(kind(data), d="t", x=["a", "region"]))["note"] is None
    assert row(fit(kind(data), d="t", x=[]))["note"] is None


def test_equal_rows_at_the_zero_of_a_continuous_column_are_no_copies(kind):
    data = clean(2000).with_columns(spent=(col("b") - 0.8).clip(0), bought=col("y") > 3, spends=(col("y") - 4).clip(0))
    for outcome in ("bought", "spends"):
        assert row(fit(kind(data), y=outcome, d="t", x=["spent", "region"]))["note"] is None


def test_a_rounded_copy_of_the_outcome_is_named(kind):
    data = DATA.with_columns(euros=(col("y") * 0.92).round(2))
    assert "Control 'euros' is all but a copy of 'y'" in noted(kind(data), x=["a", "euros"])["note"]


def test_harmless_clipping_is_counted_without_a_note(kind):
    data = DATA.with_columns(t=col("a") + noise() > 0)
    options = {"d": "t", "x": ["a"], "learner": "linear", "repeats": 1}
    chances = data.dml.with_residuals("y", **options)["t_hat"]
    count = (~chances.is_between(0.1, 0.9)).sum()
    analysis = kind(data).dml.analyze("y", estimand="ate", clip=0.1, **options)
    assert row(analysis.glance())["n_clipped"] == count > 0
    assert polars_of(analysis.tidy())["note"].is_null().all()


def test_a_weak_instrument_gives_its_strength_and_an_interval_that_holds_the_truth(kind):
    answer = noted(kind(DATA.with_columns(z=noise())), z="z")
    assert "Weak instrument (first-stage F = " in answer["note"]
    assert answer["conf_low"] < 0.5 < answer["conf_high"]
    assert answer["conf_high"] - answer["conf_low"] > 4 * answer["std_error"]


def test_a_solver_that_did_not_converge(kind, monkeypatch):
    build = linear_model.LinearModel.__init__

    def unconverged(self, task, solutions, *rest, **options):
        build(self, task, [solution._replace(converged=False) for solution in solutions], *rest, **options)

    monkeypatch.setattr(linear_model.LinearModel, "__init__", unconverged)
    assert noted(kind(DATA))["note"] == "The solver for 'y' did not converge. The solver for 'd' did not converge."


def test_a_learner_much_worse_than_the_mean(kind):
    note = noted(kind(DATA), learner_y=DummyRegressor(strategy="constant", constant=50))["note"]
    assert "predicts 'y' much worse than its mean does" in note


class Grumbler(LinearRegression):
    def fit(self, x, y):
        warnings.warn(f"grumbling about {len(y)} rows", RuntimeWarning, stacklevel=1)
        return super().fit(x, y)


@pytest.mark.parametrize("by", [None, "t"])
def test_a_learners_warning_arrives_once_for_the_call(kind, by):
    with pytest.warns(RuntimeWarning, match="grumbling") as caught:
        result = fit(kind(DATA), learner=Grumbler(), by=by, repeats=2)
    assert len(caught) == 1
    assert_near(result[:1], 0.5)


def test_a_warning_points_at_the_callers_line(kind):
    with pytest.warns(DMLWarning) as caught:
        kind(DATA.with_columns(put("a", None, [0]))).dml.fit("y", "d", "a", learner="ols")
    assert caught[0].filename == __file__
