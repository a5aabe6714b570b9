"""missing="weight", and response instruments. `test_peers.py` has DoubleML's numbers for both."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, quiet, row
from pytest import approx
from sklearn.ensemble import HistGradientBoostingRegressor

from dmlframe import DMLError
from dmlframe.estimands import ATE, ATT, RD


def survey(rows=3000, seed=0, selection=0.0):
    """The effect is 1 + 2x, and rows with a high x answer most. `selection` ties answering to the outcome's noise."""
    rng = np.random.default_rng(seed)
    x, calls, noise, other = rng.standard_normal((4, rows))
    d = rng.random(rows) < 0.5
    full = d * (1 + 2 * x) + x + noise
    shock = selection * noise + (1 - selection**2) ** 0.5 * other
    seen = 0.2 + 0.6 * x + 0.6 * d + (selection > 0) * calls + shock > 0
    columns = {"x": x, "d": d, "calls": calls, "full": full, "y": np.where(seen, full, np.nan), "id": np.arange(rows)}
    return pl.DataFrame(columns | {"w": rng.uniform(0.5, 2, rows), "site": np.arange(rows) % 60})


SURVEY = survey()


@pytest.mark.parametrize("estimand", ["coef", "ate", "att", "mean", ATT(sample=True)])
def test_the_effect_is_on_everybody_and_not_on_those_who_answer(estimand):
    with quiet():
        found, dropped, whole = (
            SURVEY.dml.fit(y, "d", "x", estimand=estimand, missing=missing).row(-1, named=True)
            for y, missing in (("y", "weight"), ("y", "drop"), ("full", "raise"))
        )
    assert found["n_obs"] == len(SURVEY) and "no value of 'y'" in found["note"]
    assert abs(found["estimate"] - whole["estimate"]) < 2 * found["std_error"] < dropped["estimate"] - whole["estimate"]


def test_every_row_has_a_prediction():
    found = SURVEY.dml.analyze("y", "d", "x", missing="weight", learner="lasso").predictions()
    assert (found["y_predicted"] - (0.5 + 2 * SURVEY["x"])).abs().to_numpy().max() < 0.5


def test_a_denominator_that_is_missing_too_is_completed():
    frame = SURVEY.with_columns(visits=pl.col("y") * 0 + 2 + pl.col("d"), all_visits=2 + pl.col("d"))
    found = row(frame.dml.fit("y", "d", "x", estimand=ATE(denominator="visits"), missing="weight"))
    whole = row(frame.dml.fit("full", "d", "x", estimand=ATE(denominator="all_visits")))
    assert found["n_obs"] == len(frame)
    assert found["estimate"] == approx(whole["estimate"], abs=2 * found["std_error"])


def test_rare_events_have_their_ratios():
    frame = SURVEY.with_columns(y=pl.when(pl.col("y").is_not_nan()).then(pl.col("id") % 70 == 0))
    found = frame.dml.fit("y", "d", "x", estimand=[ATE("ratio"), ATE("odds_ratio")], missing="weight")
    assert ((found["conf_low"] < 1) & (found["conf_high"] > 1)).sum() == 2


def test_effects_that_vary_are_learned_on_all_the_rows():
    analysis = SURVEY.dml.analyze("y", "d", "x", estimand="ate", missing="weight", learner="lasso")
    slope = analysis.cate("x").tidy().row(1, named=True)
    assert slope["estimate"] == approx(2, abs=3 * slope["std_error"])
    assert analysis.policy("x").rules()["n_obs"].sum() == len(SURVEY)


def test_an_instrument_with_two_values_is_named():
    frame = survey(6000, selection=0.5).with_columns(pl.col("calls") > 0)
    with pytest.raises(DMLError, match="'calls' has too few values"):
        frame.dml.fit("y", "d", "x", estimand=ATE(response_instrument="calls"))


def test_a_continuous_treatment_an_instrument_and_a_yes_or_no():
    frame = SURVEY.with_columns(dose=pl.col("d") + pl.col("calls") / 4, took=pl.col("d") & (pl.col("calls") > -1))
    frame = frame.with_columns(yes=pl.when(pl.col("y").is_not_nan()).then(pl.col("y") > 0), all_yes=pl.col("full") > 0)
    calls = [("y", "full", "dose", {}), ("y", "full", "took", {"z": "d", "estimand": "late"})]
    for y, full, d, options in [*calls, ("yes", "all_yes", "d", {"estimand": ATE("ratio")})]:
        found, whole = (row(frame.dml.fit(name, d, "x", missing="weight", **options)) for name in (y, full))
        assert found["estimate"] == approx(whole["estimate"], abs=2 * found["std_error"])


@pytest.mark.parametrize("estimand", ["coef", ATE(response_instrument="calls")])
def test_the_invariants_hold(kind, estimand):
    frame = survey(800, selection=0.5)
    options = {"estimand": estimand, "missing": "weight", "learner": "lasso", "weights": "w", "cluster": "site"}
    alone = frame.dml.fit("y", "d", "x", **options)
    assert_same(kind(frame.reverse()).dml.fit("y", "d", "x", **options), alone)
    assert_same(frame.lazy().dml.fit("y", "d", "x", **options).collect(), alone, 1e-6)
    both = frame.dml.fit(["full", "y"], "d", "x", **options)
    assert_same(both[1:], alone)
    assert_same(both[:1], frame.dml.fit("full", "d", "x", **options | {"missing": "auto"}))


@pytest.mark.parametrize(
    "learner", ["auto", HistGradientBoostingRegressor(max_iter=30, max_depth=2, learning_rate=0.3)]
)
def test_an_instrument_undoes_selection_on_the_outcome(learner):
    frame = survey(6000, selection=0.9).with_columns(pl.col("y") - 2 * pl.col("d") * pl.col("x"))
    estimands = ["ate", ATE(response_instrument="calls")]
    wrong, right = frame.dml.fit("y", "d", "x", estimand=estimands, missing="weight", learner=learner).to_dicts()
    assert wrong["conf_high"] < 1 and right["conf_low"] < 1 < right["conf_high"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (pl.when(pl.col("x") > -0.5).then("y"), {}, "Next to no rows have a value of 'y' where 'x' is at most"),
        (pl.when("d").then("y"), {}, "Too few rows with 'd' = 0 have a value"),
        (pl.lit(None, pl.Float64), {}, "missing in all"),
        (pl.col("y"), {"estimand": ATE(response_instrument="calls")}, "hardly predicts"),
        (pl.col("y"), {"absorb": "site"}, "absorbed"),
        (pl.col("y"), {"estimand": RD("calls")}, "cannot take missing='weight'"),
    ],
)
def test_what_cannot_be_adjusted_for_is_refused(change, options, message):
    with pytest.raises(DMLError, match=message):
        SURVEY.with_columns(y=change).dml.fit("y", "d", "x", missing="weight", **{"estimand": "ate"} | options)
