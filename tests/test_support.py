"""What an estimate rests on: overlap, the counts behind an interval, and the notes that change its reading."""

from contextlib import suppress

import numpy as np
import polars as pl
import pytest
from draws import chance, coverage, fit
from helpers import quiet, row
from sklearn.ensemble import HistGradientBoostingRegressor

from dmlframe import DMLError, DMLWarning
from dmlframe.learners import Forest


def users(rng, rows=4000, dormant=0.25):
    """Dormant users are never treated."""
    x, active = rng.standard_normal(rows), rng.random(rows) > dormant
    d = active & chance(rng, x - 1)
    return pl.DataFrame(
        {"x1": x, "x_active": active, "d": d, "y": 0.3 * d + x + 2 * active + rng.standard_normal(rows)}
    )


@pytest.mark.parametrize("learner", ["auto", "lasso", "boosting"])
def test_rows_that_could_never_be_treated_are_named_and_the_remedy_works(learner):
    frame = users(np.random.default_rng(0), 6000)
    with pytest.raises(
        DMLError, match=r"'d' = 1 where 'x_active' is false, which is 2\d% of the rows.*Leave those rows out"
    ):
        fit(frame, estimand="ate", learner=learner)
    for found in fit(frame.filter("x_active"), estimand="ate"), fit(frame, estimand="att"):
        assert abs(row(found)["estimate"] - 0.3) < 3 * row(found)["std_error"]


def test_a_learner_whose_propensities_hide_such_rows_is_named():
    with pytest.warns(DMLWarning, match="propensities cannot be trusted"):
        fit(users(np.random.default_rng(0), 3000), estimand="ate", learner=Forest(trees=50))


@pytest.mark.parametrize(("rows", "dormant"), [(300, 0.25), (1000, 0.06)])
def test_such_rows_are_refused_or_widen_the_interval(rows, dormant):
    covered = []
    for seed in range(40):
        with quiet(), suppress(DMLError):
            found = row(fit(users(np.random.default_rng(seed), rows, dormant), estimand="ate"))
            covered.append(found["conf_low"] < 0.3 < found["conf_high"])
    assert len(covered) >= 30
    assert np.mean(covered) >= 0.9


def test_an_arm_that_closed_early_costs_the_other_arms_nothing():
    rng = np.random.default_rng(0)
    week = rng.integers(10, size=5000)
    arm = rng.integers(np.where(week > 5, 2, 3))
    frame = pl.DataFrame({"x_week": week, "d": arm, "y": 1.5 * (week > 4) + rng.standard_normal(5000)})
    with pytest.warns(DMLWarning, match="'d' = 2 where 'x_week' is at least 6"):
        open_, closed = fit(frame, estimand="ate").to_dicts()
    assert closed["estimate"] is None
    assert open_["note"] is None
    assert abs(open_["estimate"]) < 3 * open_["std_error"] < 0.11


def test_a_category_without_overlap_is_named():
    frame = users(np.random.default_rng(0), 6000)
    plan = pl.when("x_active").then(pl.format("plan {}", pl.int_range(pl.len()) % 3)).otherwise(pl.lit("free"))
    with pytest.raises(DMLError, match="where 'x_active' is 'free'"):
        fit(frame.with_columns(x_active=plan), estimand="ate")


def test_harmless_clipping_says_nothing():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(20_000)
    d = chance(rng, 1.5 * x)
    analysis = pl.DataFrame({"x": x, "d": d, "y": d + x + rng.standard_normal(20_000)}).dml.analyze(
        "y", "d", "x", estimand="ate"
    )
    assert analysis.glance()["n_clipped"][0] > 10
    assert row(analysis.tidy())["note"] is None


def firms(rng, count, treated):
    firm = np.repeat(np.arange(count), 25)
    x, d = rng.standard_normal(len(firm)), firm < treated
    y = d + x + rng.standard_normal(count)[firm] + rng.standard_normal(len(firm))
    return pl.DataFrame({"firm": firm, "x1": x, "d": d, "y": y})


@pytest.mark.parametrize("estimand", ["coef", "ate", "att"])
@pytest.mark.parametrize(("count", "treated"), [(7, 3), (30, 3)])
def test_a_few_clusters_give_a_valid_interval(count, treated, estimand):
    found = coverage(lambda rng: firms(rng, count, treated), 1, 60, cluster="firm", estimand=estimand, learner="ols")
    assert found.share >= 0.9


@pytest.mark.parametrize("estimand", ["coef", "ate"])
@pytest.mark.parametrize(("count", "treated", "reason"), [(4, 2, "'firm': 4"), (30, 1, "'firm' with 'd' = 1: 1")])
def test_too_few_clusters_leave_the_estimate(count, treated, reason, estimand):
    frame = firms(np.random.default_rng(0), count, treated)
    with pytest.warns(DMLWarning, match=f"Too few clusters of {reason}"):
        found = row(fit(frame, cluster="firm", estimand=estimand))
    assert found["estimate"] == pytest.approx(row(fit(frame, method="ols"))["estimate"], abs=0.15)
    assert found["std_error"] is found["conf_low"] is found["p_value"] is found["interval"] is None


@pytest.mark.parametrize("estimand", ["coef", "ate", "att"])
@pytest.mark.parametrize("members", [1, 6])
def test_a_thin_arm_sinks_only_its_own_interval(estimand, members):
    rng = np.random.default_rng(0)
    arm = np.r_[[2] * members, rng.integers(2, size=600)]
    y = arm + rng.standard_normal(len(arm))
    frame = pl.DataFrame({"x1": rng.standard_normal(len(arm)), "d": np.array(["control", "a", "b"])[arm], "y": y})
    with pytest.warns(DMLWarning, match=f"Too few rows with 'd' = b: {members}"):
        ample, thin = fit(frame, estimand=estimand).to_dicts()
    assert abs(ample["estimate"] - 1) < 3 * ample["std_error"] < 0.3
    assert thin["estimate"] == pytest.approx(y[:members].mean() - y[arm == 0].mean(), abs=0.3)
    assert thin["std_error"] is None


@pytest.mark.parametrize("estimand", ["coef", "ate"])
@pytest.mark.parametrize("treated", [9, 10])
def test_a_level_has_the_limits_of_a_fit(estimand, treated):
    rng = np.random.default_rng(0)
    d = np.r_[np.arange(60) < treated, rng.random(400) < 0.5]
    frame = pl.DataFrame(
        {"small": np.arange(460) < 60, "x1": rng.standard_normal(460), "d": d, "y": rng.standard_normal(460)}
    )
    with quiet():
        level = frame.dml.analyze("y", "d", "x1", estimand=estimand).group_effects("small").row(1, named=True)
        alone = row(fit(frame.filter("small"), estimand=estimand))
    assert (level["std_error"] is None) == (alone["std_error"] is None) == (treated < 10)
    assert level["note"] == alone["note"]
    assert level["estimate"] is not None


def experiment(rng, rows=4000, share=0.5):
    x, new, d = rng.standard_normal(rows), rng.random(rows) < 0.4, rng.random(rows) < share
    return pl.DataFrame({"x1": np.where(new, np.nan, x), "d": d, "y": x + d * new + rng.standard_normal(rows)})


def test_an_experiment_keeps_the_rows_that_lack_a_control():
    frame = experiment(np.random.default_rng(0))
    found = row(fit(frame, estimand="ate", propensity=0.5))
    assert found["n_obs"] == 4000
    assert abs(found["estimate"] - 0.4) < 3 * found["std_error"]
    with pytest.warns(DMLWarning, match="Dropped"):
        dropped = row(fit(frame, estimand="ate", propensity=0.5, missing="drop"))
    assert dropped["note"] == f"Dropped {4000 - dropped['n_obs']:,} rows with missing values."


def test_only_a_learner_that_takes_missing_values_keeps_their_rows():
    frame = experiment(np.random.default_rng(0), 600)
    with pytest.warns(DMLWarning, match="Dropped"):
        found = fit(frame, learner=["lasso", HistGradientBoostingRegressor(max_iter=10)])
    assert found["n_obs"].to_list() == [frame["x1"].is_not_nan().sum(), 600]


def test_a_flag_on_a_confounder_is_named():
    rng = np.random.default_rng(0)
    x, other = rng.standard_normal((2, 2000))
    d, gaps = x + rng.standard_normal(2000), rng.random(2000) < 0.2
    frame = pl.DataFrame({"x1": x, "x2": other, "d": d, "y": d + x + other + rng.standard_normal(2000)})
    with pytest.warns(DMLWarning, match="'x1' is a confounder, and 2.% of the rows lack it"):
        fit(frame.with_columns(x1=np.where(gaps, np.nan, x)), missing="indicator")
    assert row(fit(frame.with_columns(x2=np.where(gaps, np.nan, other)), missing="indicator"))["note"] is None


def test_the_counts_are_tested_against_a_known_split():
    rng = np.random.default_rng(0)
    with pytest.warns(DMLWarning, match=r"50.0% of the rows have 'd' = 1, but 5[12].\d% do"):
        fit(experiment(rng, 200_000, 0.52), propensity=0.5, learner="ols")
    for _ in range(20):
        frame = experiment(rng, 2000).with_columns(w=rng.lognormal(0, 1.5, 2000))
        assert row(fit(frame, propensity=0.5, weights="w", learner="ols"))["note"] is None


@pytest.mark.parametrize("estimand", ["ate", "att"])
def test_lift_is_null_with_no_untreated_events(estimand):
    rng = np.random.default_rng(0)
    d = rng.random(2000) < 0.5
    frame = pl.DataFrame({"x": rng.standard_normal(2000), "d": d, "y": d & (rng.random(2000) < 0.05)})
    found = row(frame.dml.analyze("y", "d", "x", estimand=estimand).glance())
    assert (found["untreated_mean"], found["lift"], found["lift_low"]) == (0, None, None)


def test_a_numeric_treatment_says_what_its_estimate_is_per():
    rng = np.random.default_rng(0)
    level, noise = rng.integers(3, size=3000), rng.standard_normal(3000)
    frame = pl.DataFrame({"x1": rng.standard_normal(3000), "d": level, "y": level + noise})
    assert fit(frame).select("contrast", "note").row(0) == ("per unit", None)
    two = frame.filter(pl.col("d") < 2)
    assert row(fit(two))["contrast"] is None
    found = fit(two.with_columns(pl.col("d") * 4), estimand=["coef", "ate"])
    assert found["contrast"].to_list() == ["per unit", "4 - 0"]
    assert found["estimate"].to_list() == pytest.approx([0.25, 1], rel=0.15)

    bent = frame.with_columns(y=(level > 0) + noise)
    with pytest.warns(DMLWarning, match="not a line.*reference=0"):
        fit(bent)
    assert fit(bent, reference=0)["estimate"].to_list() == pytest.approx([1, 1], abs=0.15)
