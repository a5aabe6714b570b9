"""The wild cluster bootstrap, against pyfixest and against refitting every draw."""

import itertools
import pickle

import numpy as np
import polars as pl
import pytest
from helpers import assert_no_interval, assert_same, row

from dmlframe import DMLError, DMLWarning, datasets
from dmlframe.estimands import DiD

X = ["x1", "x2"]
WILD = {"cluster": "g", "vcov": "wild"}


def panel(clusters, seed=0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(clusters), rng.integers(15, 40, clusters))
    x1, x2, dose, noise = rng.standard_normal((4, clusters))[:, g] + rng.standard_normal((4, len(g)))
    t = rng.integers(6, size=len(g))
    d = dose + 0.5 * x1 + 0.2 * t
    return pl.DataFrame({"g": g, "t": t, "x1": x1, "x2": x2, "d": d, "y": 0.2 * d + x1 + 0.3 * t + noise})


def fit(frame, **options):
    return frame.dml.fit("y", "d", X, **({"learner": "ols"} | WILD | options))


# From pyfixest 0.60: feols(...).wildboottest(param="d", reps=99999, seed=1), with Webb's weights for 7 clusters.
@pytest.mark.parametrize(
    ("clusters", "absorb", "expected"),
    [
        (12, [], 0.47705078125),
        (12, ["t"], 0.892578125),
        (12, ["g", "t"], 0.21630859375),
        (7, ["t"], 0.07516),
        (7, ["g", "t"], 0.00777),
        (25, ["t"], 0.00622),
    ],
)
def test_p_values_equal_pyfixests(clusters, absorb, expected):
    found = row(fit(panel(clusters), method="ols", absorb=absorb))
    # Twelve are enumerated, and pyfixest leaves it to rounding whether the sample and its negative count.
    allowed = 2 / 4096 if clusters == 12 else 3 * np.sqrt(expected / 9999)
    assert found["interval"] == "wild"
    assert abs(found["p_value"] - expected) <= allowed


def refitted_p_value(frame, value):
    """Of the coefficient of d, by weighted least squares on the rows of every draw."""
    g, root = frame["g"].to_numpy(), np.sqrt(frame["w"].to_numpy())
    design = np.column_stack([frame.select("d", "x2", "x1").to_numpy(), np.eye(6)[frame["t"]]]) * root[:, None]
    y, solver = frame["y"].to_numpy() * root - value * design[:, 0], np.linalg.pinv(design)
    residual = y - design[:, 1:] @ np.linalg.lstsq(design[:, 1:], y, rcond=None)[0]
    drawn = y - residual + np.array(list(itertools.product((1, -1), repeat=10)))[:, g] * residual
    coefficients = drawn @ solver.T
    scores = ((drawn - coefficients @ design.T) * solver[0]) @ np.eye(10)[g]
    statistics = np.abs(coefficients[:, 0]) / np.linalg.norm(scores, axis=1)
    return np.mean(statistics >= statistics[0] * (1 - 1e-9))


@pytest.mark.parametrize("level", [0.8, 0.95])
@pytest.mark.parametrize("options", [{"x": "x1", "absorb": "t"}, {"x": ["x1", pl.col("t").cast(pl.String) + "th"]}])
def test_the_interval_ends_where_refitting_every_draw_starts_to_reject(options, level):
    frame = panel(10).with_columns(w=1 + pl.col("x1").abs())
    analysis = frame.dml.analyze("y", ["d", "x2"], method="ols", weights="w", **options, **WILD)
    found = analysis.tidy(level=level).row(0, named=True)
    assert found["p_value"] == refitted_p_value(frame, 0)
    for end, outward in ((found["conf_low"], -1e-6), (found["conf_high"], 1e-6)):
        assert refitted_p_value(frame, end + outward) < 1 - level <= refitted_p_value(frame, end - outward)


def test_the_interval_holds_zero_just_where_the_p_value_says_so():
    for seed in range(8):
        analysis = panel(6 + seed, seed).dml.analyze("y", "d", X, learner="ols", repeats=1 + seed % 3, **WILD)
        p_value = row(analysis.tidy())["p_value"]
        for size in (0.99 * p_value, min(1.01 * p_value, (1 + p_value) / 2)):
            found = row(analysis.tidy(level=1 - size))
            assert (found["conf_low"] <= 0 <= found["conf_high"]) == (size < p_value)


def test_it_covers_with_few_clusters():
    found = pl.concat(fit(panel(10, seed), absorb="t") for seed in range(60))
    assert ((found["conf_low"] < 0.2) & (found["conf_high"] > 0.2)).mean() >= 0.87


def test_order_streams_groups_residuals_and_pickles_change_nothing():
    frame = panel(16)
    expected = fit(frame)
    assert_same(fit(frame.reverse()), expected, 1e-6)
    assert_same(fit(frame.lazy()).collect(), expected, 1e-6)
    assert_same(fit(pl.concat(frame.with_columns(k=k) for k in (0, 1)), by="k")[1], expected, 1e-6)
    residuals = frame.dml.with_residuals("y", "d", X, learner="ols", cluster="g")
    assert_same(residuals.dml.estimate(vcov="wild"), expected, 1e-6)
    assert_same(pickle.loads(pickle.dumps(frame.dml.analyze("y", "d", X, learner="ols", **WILD))).tidy(), expected)


def test_few_treated_clusters_get_a_t_interval_on_those_or_none():
    found = row(fit(panel(20).with_columns(d=pl.col("g") < 4)))
    assert found["interval"] == "t"
    assert "only 4 of the 20 clusters" in found["note"]
    assert found["conf_high"] - found["estimate"] >= 3.18 * found["std_error"]
    with pytest.warns(DMLWarning, match="Too few clusters"):
        assert_no_interval(fit(panel(20).with_columns(d=pl.col("g") < 2)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"cluster": None}, "have none"), ({"cluster": ["g", "t"]}, "not both"), ({"serial": "t"}, "serial=")],
)
def test_it_needs_one_set_of_independent_clusters(options, cause):
    with pytest.raises(DMLError, match=f"vcov='wild'.*{cause}"):
        fit(panel(8), **options)


def test_a_difference_in_differences_resamples_its_units():
    frame = panel(14).group_by("g", late=pl.col("t") > 2).agg(pl.col("y").mean())
    frame = frame.with_columns(t=pl.col("late").cast(int), d=pl.col("late") & (pl.col("g") < 7))
    found, default = (row(frame.dml.fit("y", "d", estimand=DiD("g", "t"), vcov=vcov)) for vcov in ("wild", "auto"))
    assert found["interval"] == "wild"
    for end in ("conf_low", "conf_high"):  # with equal arms, Student's t is about right
        assert abs(found[end] - default[end]) < 0.3 * default["std_error"]
    alone = frame.with_columns(d=pl.col("late") & (pl.col("g") < 1))
    assert_same(*(alone.dml.fit("y", "d", estimand=DiD("g", "t"), vcov=vcov) for vcov in ("wild", "auto")))


def test_later_questions_use_the_bootstrap_or_refuse():
    frame = panel(20).with_columns(d=pl.col("x2") > 0, late=pl.col("t") > 2, y=pl.col("y") + 5)
    analysis = frame.dml.analyze("y", "d", "t", learner="ols", estimand="ate", **WILD)
    levels, facts = analysis.group_effects("late"), row(analysis.glance())
    assert levels.select("interval", "p_equal").rows() == [("wild", None)] * 2
    assert facts["vcov"].startswith("wild")
    assert facts["lift_low"] is None
    for question in (analysis.sensitivity, lambda: analysis.cate("t"), lambda: analysis.policy("t")):
        with pytest.raises(DMLError, match="vcov='wild'"):
            question()


def test_the_sample_is_one_of_the_draws():
    frame = datasets.panel(units=12, periods=30)
    analysis = frame.dml.analyze("y", "d", ["x1", "x2", "x3"], cluster="unit", vcov="wild", learner="linear")
    assert analysis.tidy()["p_value"][0] >= 1 / 2048
    assert analysis.tidy(level=0.9999).select("conf_low", "conf_high").row(0) == (-np.inf, np.inf)
