"""Lifts, ratios, ratio metrics, trimming and known propensities for each arm."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import assert_same, quiet, row
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression

from dmlframe import DMLError, DMLWarning
from dmlframe.estimands import ATE, ATT

PLAIN = {"learner": "linear", "folds": "fold", "vcov": "HC0", "score": "partialling_out", "clip": 0}


def shop(rows=2000, seed=0, pull=0.6):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(rows)
    d = rng.logistic(size=rows) < pull * x
    sessions = 1 + rng.poisson(np.exp(0.3 * x + 0.2 * d))
    bought = rng.logistic(size=rows) < -1 + 0.5 * x + 0.4 * d
    columns = {"x": x, "d": d, "sessions": sessions, "bought": bought, "fold": np.arange(rows) % 4}
    columns |= {"revenue": bought * sessions * rng.lognormal(2, 0.5, rows), "id": np.arange(rows)}
    return pl.DataFrame(columns | {"segment": rng.choice(["new", "old"], rows), "w": rng.uniform(0.5, 2, rows)})


SHOP = shop()


def slow_signals(frame, name, treated_only=False):
    """Each arm's doubly robust signal for a column, and the propensity."""
    x, d, y = frame.select("x").to_numpy(), frame["d"].to_numpy(), frame[name].to_numpy()
    chance, models = np.empty(len(y)), np.empty((2, len(y)))
    for test in (frame["fold"].to_numpy() == fold for fold in range(4)):
        logit = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-12).fit(x[~test], d[~test])
        chance[test] = logit.predict_proba(x[test])[:, 1]
        for arm in (0, 1):
            models[arm, test] = LinearRegression().fit(x[~test & (d == arm)], y[~test & (d == arm)]).predict(x[test])
    if treated_only:
        return np.array([d * models[0] + ~d * chance / (1 - chance) * (y - models[0]), d * y]), chance
    return models + np.array([~d / (1 - chance), d / chance]) * (y - models), chance


def by_delta_method(function, columns):
    means, steps = columns.mean(axis=1), 1e-6 * np.eye(len(columns))
    slopes = np.array([(function(means + step) - function(means - step)) / 2e-6 for step in steps])
    return function(means), np.sqrt(slopes @ np.cov(columns, bias=True) @ slopes / columns.shape[1])


@pytest.mark.parametrize("kind", [ATE, ATT])
@pytest.mark.parametrize("scale", ["difference", "lift", "ratio"])
def test_a_ratio_metric_equals_the_slow_delta_method(kind, scale):
    columns = np.concatenate([slow_signals(SHOP, name, kind is ATT)[0] for name in ("revenue", "sessions")])
    link = (lambda value: value) if scale == "difference" else np.log
    value, error = by_delta_method(lambda m: link(m[1] / m[3]) - link(m[0] / m[2]), columns)
    back = {"difference": np.asarray, "lift": np.expm1, "ratio": np.exp}[scale]
    found = row(SHOP.dml.fit("revenue", "d", "x", estimand=kind(scale, "sessions"), **PLAIN))
    margin = stats.t.ppf(0.975, len(SHOP) - 1) * error
    ours = [found[name] for name in ("estimate", "conf_low", "conf_high", "statistic")]
    assert ours == approx([*back([value, value - margin, value + margin]), value / error], rel=1e-5)


@pytest.mark.parametrize(("scale", "family"), [("ratio", sm.families.Poisson), ("odds_ratio", sm.families.Binomial)])
def test_unadjusted_ratios_equal_a_glm_in_every_segment(kind, scale, family):
    analysis = kind(SHOP).dml.analyze("bought", "d", "x", estimand=ATE(scale), method="unadjusted", vcov="HC0")
    found = [*analysis.tidy()[["estimate", "std_error"]].to_numpy()]
    found += [*analysis.group_effects("segment")[["estimate", "std_error"]].to_numpy()]
    for ours, rows in zip(found, [SHOP, SHOP.filter(segment="new"), SHOP.filter(segment="old")], strict=True):
        x = sm.add_constant(1.0 * rows["d"].to_numpy())
        theirs = sm.GLM(1.0 * rows["bought"].to_numpy(), x, family()).fit(cov_type="HC0")
        assert ours == approx(np.exp(theirs.params[1]) * np.array([1, theirs.bse[1]]), rel=1e-5)


def test_a_segment_has_its_own_baseline():
    frame = SHOP.with_columns(pl.col("revenue") + 50 * (pl.col("segment") == "old"))
    found = frame.dml.analyze("revenue", "d", "x", estimand=ATE("ratio"), **PLAIN).group_effects("segment")
    signals = slow_signals(frame, "revenue")[0]
    for level, estimate, error in found.select("segment", "estimate", "std_error").iter_rows():
        theirs = by_delta_method(lambda m: m[1] / m[0], signals[:, (frame["segment"] == level).to_numpy()])
        assert (estimate, error) == approx(theirs, rel=1e-5)


def test_raw_and_adjusted_stand_in_one_table_and_one_chart():
    estimands = ["mean", ATE("ratio"), ATE("lift", pl.col("sessions") * 1), ATE("lift", "w", trim=0.1)]
    result = SHOP.dml.fit("revenue", "d", "x", estimand=estimands, method=["unadjusted", "dml2"], learner="lasso")
    assert result["method"].to_list() == ["unadjusted"] * 5 + ["dml2"] * 5
    assert result["estimate"][:2].to_list() == approx([SHOP.filter(d=arm)["revenue"].mean() for arm in (False, True)])
    assert result["estimand"][4] == "ate(scale='lift', denominator='w')"
    (records,) = result.dml.plot().to_dict(validate=False)["datasets"].values()
    lines = {each["panel"]: each["zero"] for each in records if each["zero"] is not None}
    assert (lines["ATE as ratio"], lines["ATE as lift per sessions"], lines["Mean"]) == (1, 0, 0)
    assert "ATE as ratio" in result.dml.table().as_raw_html()


@settings(max_examples=10)
@given(st.floats(1e-3, 1e4), st.floats(1e-3, 1e4), st.sampled_from([ATE, ATT]))
def test_a_ratio_has_no_units(top, bottom, kind):
    options = {"estimand": kind("ratio", "sessions"), "learner": "lasso", "weights": "w"}
    moved = SHOP.with_columns(pl.col("revenue") * top, pl.col("sessions") * bottom)
    assert_same(moved.dml.fit("revenue", "d", "x", **options), SHOP.dml.fit("revenue", "d", "x", **options), 1e-6)


@pytest.mark.parametrize(
    ("outcome", "scale", "cause"),
    [
        (pl.col("bought") & pl.col("d"), "lift", "No row with d = 0 has 'y' above 0"),
        (pl.col("revenue") - 20, "ratio", "must be above 0"),
        (pl.col("revenue"), "odds_ratio", "needs an outcome from 0 to 1"),
        (pl.col("bought") | pl.col("d"), "odds_ratio", "No row with d = 1 has 'y' below 1"),
    ],
)
def test_a_ratio_that_does_not_exist_is_null_beside_the_others(outcome, scale, cause):
    frame = SHOP.with_columns(y=outcome)
    with pytest.warns(DMLWarning, match=cause):
        result = frame.dml.fit(["y", "bought"], "d", "x", estimand=ATE(scale), learner="lasso")
    assert result["estimate"].is_null().to_list() == [True, False]


def test_a_baseline_near_zero_gives_no_interval():
    base = SHOP.dml.fit("revenue", "d", "x", estimand="mean", learner="lasso").row(0, named=True)
    frame = SHOP.with_columns(pl.col("revenue") - base["estimate"] + base["std_error"])
    with pytest.warns(DMLWarning, match="too near 0"):
        assert row(frame.dml.fit("revenue", "d", "x", estimand=ATE("lift"), learner="lasso"))["conf_low"] is None


def test_a_ratio_refuses_what_needs_a_difference():
    analysis = SHOP.dml.analyze("revenue", "d", "x", estimand=ATE("lift"), learner="lasso")
    for ask in (analysis.sensitivity, lambda: analysis.cate("x"), lambda: analysis.policy("x")):
        with pytest.raises(DMLError, match="scale='lift'"):
            ask()
    found, facts = row(analysis.tidy()), row(analysis.glance())
    assert facts["treated_mean"] / facts["untreated_mean"] - 1 == approx(found["estimate"])
    assert analysis.splits()["estimate"][0] == approx(found["estimate"])


@pytest.mark.parametrize("kind", [ATE, ATT])
@pytest.mark.parametrize("trim", [0.1, "optimal"])
def test_trimming_equals_the_slow_version(kind, trim):
    frame = shop(pull=2.5)
    signals, chance = slow_signals(frame, "revenue", kind is ATT)
    focus = frame["d"].to_numpy() if kind is ATT else np.ones(len(frame), bool)
    least, variance = (
        (1 - chance, 1 / (1 - chance)) if kind is ATT else (0.5 - abs(chance - 0.5), 1 / (chance - chance**2))
    )
    analysis = frame.dml.analyze("revenue", "d", "x", estimand=kind(trim=trim), **PLAIN)
    found = row(analysis.tidy())
    bound = float(found["note"].split("at least ")[1].split(". ")[0])
    kept = least >= bound
    theirs = by_delta_method(lambda m: m[0] / m[1], np.array([np.diff(signals, axis=0)[0] * kept, focus * kept]))
    assert (found["estimate"], found["std_error"], found["n_obs"]) == approx((*theirs, kept.sum()), rel=1e-5)
    assert f"Describes the {kept[focus].mean():.1%} of the" in found["note"] and "'x' is at" in found["note"]
    assert analysis.group_effects("segment")["n_obs"].sum() == kept.sum()
    if trim == "optimal":  # Crump and others' condition
        own = 1 / bound if kind is ATT else 1 / (bound - bound**2)
        assert own == approx(2 * variance[kept & focus].mean(), rel=0.1)


def test_a_trim_that_keeps_few_rows_describes_those():
    frame = SHOP.with_columns(d=pl.col("d") & (pl.col("x") > 1))
    note = row(frame.dml.fit("revenue", "d", "x", estimand=ATE(trim=0.1), learner="linear"))["note"]
    assert "They lie where 'x' is at least" in note


def test_a_denominator_may_be_a_control():
    for seed in range(4):
        frame, options = shop(seed=seed, pull=0).with_columns(sessions=pl.col("id") % 7 + 1), {"propensity": 0.5}
        found = frame.dml.fit(
            "revenue", "d", ["x", "sessions"], estimand=["ate", ATE(denominator="sessions")], **options
        )
        assert found["estimate"][1] == approx(found["estimate"][0] / frame["sessions"].mean(), rel=1e-3)


def test_a_lift_covers_with_few_buyers_and_a_long_tail():
    rng, d = np.random.default_rng(0), np.tile(np.arange(1000) < 200, 400)
    y = (rng.random(len(d)) < 0.1) * rng.lognormal(0, 1.3, len(d))
    frame = pl.DataFrame({"y": y, "d": d, "draw": np.arange(len(d)) // 1000})
    found = frame.dml.fit("y", "d", [], by="draw", estimand=ATE("lift"), method="unadjusted")
    assert ((found["conf_low"] < 0) & (found["conf_high"] > 0)).mean() > 0.93


def test_trimming_answers_where_overlap_fails():
    frame = SHOP.with_columns(active=pl.col("id") % 3 > 0).with_columns(d=pl.col("d") & pl.col("active"))
    with pytest.raises(DMLError, match="trim='optimal'"):
        frame.dml.fit("sessions", "d", ["x", "active"], estimand="ate")
    found = row(frame.dml.fit("sessions", "d", ["x", "active"], estimand=ATE(trim="optimal")))
    alone = row(frame.filter("active").dml.fit("sessions", "d", "x", estimand="ate"))
    assert "where 'active' is false" in found["note"]
    assert found["estimate"] == approx(alone["estimate"], abs=alone["std_error"] / 2)


def arms(rows=1500):
    rng = np.random.default_rng(1)
    x = rng.standard_normal(rows)
    chances = special.softmax([0 * x, x - 1, -0.5 * x], axis=0)
    arm = (rng.random(rows) > chances.cumsum(axis=0)).sum(axis=0)
    columns = {"y": arm + 2 * x + rng.standard_normal(rows), "arm": np.array(["control", "a", "b"])[arm], "x": x}
    return pl.DataFrame(columns | {"p0": chances[0], "pa": chances[1], "pb": chances[2], "id": np.arange(rows)})


def test_a_propensity_for_each_arm_equals_inverse_weighting(kind):
    frame, options = arms(), {"estimand": ["ate", "coef"], "learner": "ols", "folds": 1, "score": "auto"}
    found = kind(frame).dml.fit("y", "arm", [], propensity={"b": "pb", "control": "p0", "a": "pa"}, **options)
    assert_same(frame.dml.fit("y", "arm", [], propensity={"b": pl.col("pb") * 1, "a": "pa"}, **options), found)

    def mean(label, column):
        own = frame.filter(arm=label)
        return own["y"].mean() + ((own["y"] - own["y"].mean()) / own[column]).sum() / len(frame)

    ours = pl.DataFrame(found).filter(estimand="ate")["estimate"].to_list()
    assert ours == approx([mean("a", "pa") - mean("control", "p0"), mean("b", "pb") - mean("control", "p0")])
    coefs = pl.DataFrame(found).filter(estimand="coef")
    assert ((coefs["estimate"] - pl.Series([1, 2])).abs() < 3 * coefs["std_error"]).all()


def test_shares_by_arm_are_tested_against_the_counts():
    with pytest.warns(DMLWarning, match="no accident"):
        arms().dml.fit("y", "arm", "x", estimand="ate", propensity={"a": 0.33, "b": 0.33, "control": 0.33})
    with quiet():
        assert_same(
            SHOP.dml.fit("revenue", "d", "x", estimand="ate", propensity={False: 0.55}, learner="lasso"),
            SHOP.dml.fit("revenue", "d", "x", estimand="ate", propensity=0.45, learner="lasso"),
        )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": 0.3}, "no chance for"),
        ({"a": 0.3, "c": 0.3}, "Unknown arm"),
        ({"a": 0.3, "b": 0.3, "control": 0.3}, "add up to 0.9"),
        ({"a": 0.6, "b": 0.4}, "nothing for 'control'"),
        ({"a": 30, "b": 30}, "propensity"),
        (["pa", "pb"], "one column"),
    ],
)
def test_wrong_shares_are_refused(given, message):
    with pytest.raises(DMLError, match=message):
        arms().dml.fit("y", "arm", "x", estimand="ate", propensity=given, learner="lasso")
