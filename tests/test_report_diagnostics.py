"""The charts of an analysis and of a CATE."""

import datetime as dt
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from reports import AWKWARD, X, drawn_text, records

import dmlframe
from dmlframe import DMLError, DMLWarning


@pytest.fixture(scope="module")
def data():
    frame = dmlframe.datasets.heterogeneous(1500, 3).with_row_index("id")
    return frame.with_columns(w=pl.when(pl.col("x1") > 0).then(5.0).otherwise(1.0))


@pytest.fixture(scope="module")
def analysis(data):
    return data.dml.analyze("y", "d", X, learner="lasso", estimand=["coef", "ate"], weights="w", key="id")


@pytest.fixture(scope="module")
def residuals(data):
    return data.dml.with_residuals("y", "d", X, learner="lasso", weights="w", key="id")


def test_overlap_is_the_weighted_histogram_of_each_arm(analysis, residuals):
    chart = analysis.plot_overlap()
    assert {each["panel"] for each in records(chart)} == {""}  # both estimands rest on the same propensities
    for arm, sign in ((1, 1), (0, -1)):
        own = residuals.filter(pl.col("d") == arm)
        mass = np.histogram(own["d_hat"], 40, (0, 1), weights=own["w"])[0]
        shares = [sign * each["share"] for each in records(chart, "share") if each["arm"] == f"d = {arm}"]
        assert shares == pytest.approx(mass[mass > 0] / mass.sum())
    assert [each["clip"] for each in records(chart, "clip")] == [0.01, 0.99]


def test_overlap_has_a_panel_for_each_set_of_propensities(data):
    fit = data.dml.analyze(["y", "true_effect"], "d", ["x2", "x3"], learner=["ols", "lasso"], estimand="ate")
    assert list(dict.fromkeys(each["panel"] for each in records(fit.plot_overlap()))) == ["ols", "lasso"]


def test_overlap_of_several_arms_and_of_an_instrument(data):
    arms = dmlframe.datasets.experiment(900).dml.analyze(
        "spend", "arm", X, learner="lasso", estimand=["coef", "ate"], reference="control"
    )
    bars = records(arms.plot_overlap(), "share")
    assert {bar["arm"] for bar in bars} == {"arm = control", "arm = coupon", "arm = email"}
    assert len({bar["panel"] for bar in bars}) == 4
    for estimand, centre in (("Coefficient", 0.49), ("ATE", 0.32)):  # a coefficient is fitted on its two arms alone
        low, share = np.array([(bar["low"], abs(bar["share"])) for bar in bars if estimand in bar["panel"]]).T
        assert np.average(low, weights=share) == pytest.approx(centre, abs=0.04)
    offered = data.with_columns(taken=pl.col("d") * (pl.col("id") % 4 > 0))
    late = offered.dml.analyze("y", "taken", X, z="d", estimand="late", learner="lasso")
    for chart in (late.plot_overlap(), late.plot_residuals()):
        assert {each["arm"] for each in records(chart, "arm")} == {"d = 0", "d = 1"}


def test_residual_bins_have_equal_weight_and_the_line_is_the_estimate(analysis, residuals):
    chart = analysis.plot_residuals(bins=10)
    share, x, y = np.array([(each["share"], each["x"], each["y"]) for each in records(chart, "y")]).T
    assert share == pytest.approx([0.1] * 10, abs=0.01)
    for binned, name in ((x, "d_resid"), (y, "y_resid")):
        assert share @ binned == pytest.approx(np.average(residuals[name], weights=residuals["w"]))
    end = records(chart, "line")[0]
    assert end["line"] / end["x"] == pytest.approx(analysis.tidy()["estimate"][0])


def test_other_treatments_come_off_the_residuals(data):
    both = data.with_columns(e=pl.col("x2") + pl.col("x3"), y=3 * pl.col("x2") + 5 * pl.col("x3") + pl.col("y") / 100)
    points = records(both.dml.analyze("y", ["x2", "e"], ["x1"], method="ols").plot_residuals(), "y")
    for panel, slope in (("x2", -2), ("e", 5)):
        x, y = np.array([(each["x"], each["y"]) for each in points if each["panel"] == panel]).T
        assert y == pytest.approx(slope * x, abs=0.05)


def test_an_average_effect_shows_each_arms_errors_in_the_outcomes_units(analysis, data):
    points = [each for each in records(analysis.plot_residuals(rows=1), "y") if each["arm"] == "d = 1"]
    treated = data.filter(pl.col("d") == 1)
    total = sum(each["share"] * (each["x"] + each["y"]) for each in points)
    assert total == pytest.approx(np.average(treated["y"], weights=treated["w"]))


def test_sensitivity_follows_the_table(analysis):
    chart, table = analysis.plot_sensitivity(rows=1, benchmark="x2"), analysis.sensitivity(benchmark="x2")
    assert records(chart, "crossing")[0]["x"] == pytest.approx(table["robustness_value"][-1])
    last = records(chart, "bound_low")[-1]
    assert last["bound_low"] < 0
    assert last["conf_high"] == pytest.approx(analysis.sensitivity(last["x"], last["x"])["conf_high"][1])
    share = records(chart, "benchmark")[0]["x"]
    assert analysis.sensitivity(share, share)["bound_low"][1] == pytest.approx(table["bound_low"][-1])


def test_equally_strong_benchmarks_each_have_a_row(analysis, tmp_path):
    chart = analysis.plot_sensitivity(rows=0, benchmark={AWKWARD: "x2", "twin": "x2"}, times=[1, 30])
    bars = records(chart, "benchmark")
    assert np.diff([bar["depth"] for bar in bars]).min() >= 12
    assert [bar["overturns"] for bar in bars] == [True, True, False, False]
    names = {f"{k}\N{MULTIPLICATION SIGN} {name}" for k in (1, 30) for name in (AWKWARD, "twin")}
    assert {bar["benchmark"] for bar in bars} == names <= set(drawn_text(chart, tmp_path))


def test_a_streamed_fit_gives_the_same_small_charts(analysis, data):
    streamed = data.lazy().dml.analyze("y", "d", X, learner="lasso", estimand=["coef", "ate"], weights="w", key="id")
    assert repr(streamed) == repr(analysis)
    for name in ("plot_overlap", "plot_residuals", "plot_sensitivity"):
        found, expected = (records(getattr(each, name)()) for each in (streamed, analysis))
        assert len(found) < 170
        for one, other in zip(found, expected, strict=True):
            assert one == pytest.approx(other, abs=1e-6)


def test_the_cate_chart_is_its_curve(analysis):
    cate = analysis.cate(["x1", "x2"], basis="spline")
    points = records(cate.plot("x2", points=9), "estimate")
    expected = cate.curve("x2", points=9)["x2", "estimate", "conf_low", "band_high"].rows()
    assert [(each["x"], each["estimate"], each["conf_low"], each["band_high"]) for each in points] == expected
    assert {each["panel"] for each in points} == {"Coefficient", "ATE"}
    assert not records(analysis.cate("x1", learner="lasso").plot(rows=1), "band_low")


def test_a_cate_along_dates(data, tmp_path):
    dated = data.with_columns(day=dt.date(2020, 1, 1) + pl.duration(days=pl.col("id")))
    assert "2022" in drawn_text(dated.dml.analyze("y", "d", X, learner="lasso").cate("day").plot(), tmp_path)


def test_text_stays_text(data, tmp_path):
    named = data.rename({"d": AWKWARD}).with_columns(pl.lit("a\\").alias("k.1"), g=pl.col("x1") > 0)
    fitted = named.dml.analyze("y", AWKWARD, X, by="k.1", learner="lasso")
    for chart in (fitted.plot_overlap(), fitted.plot_residuals(), fitted.plot_sensitivity(), fitted.cate("g").plot()):
        text = "\n".join(drawn_text(chart, tmp_path))
        assert AWKWARD in text
        assert "k.1: a\\." in text


def test_many_groups_show_the_first_few_that_have_an_estimate(data):
    groups = data.with_columns(k=(pl.int_range(pl.len()) + 98) // 100)
    with pytest.warns(DMLWarning):
        fitted = groups.dml.analyze("y", "d", ["x1"], by="k", method="ols")
    chart = fitted.plot_residuals()
    assert list(dict.fromkeys(each["panel"] for each in records(chart))) == [f"k = {k}" for k in range(1, 13)]
    assert "The first 12 of 15 fits. Choose others with rows=." in chart.title.subtitle
    assert {each["panel"] for each in records(fitted.plot_residuals(iter([14, 15])))} == {"k = 14", "k = 15"}
    for rows, message in ((0, "None of these rows"), (16, "from 0 to 15"), ([], "empty")):
        with pytest.raises(DMLError, match=message):
            fitted.plot_residuals(rows)


def test_a_dose_has_no_overlap(data):
    with pytest.raises(DMLError, match="For a continuous treatment, use plot_residuals"):
        data.dml.analyze("y", "x1", ["x2"], learner="lasso").plot_overlap()


def test_the_line_has_the_slope_of_dml1(data):
    fit = data.dml.analyze("y", "d", X, learner="ols", method="dml1")
    end = records(fit.plot_residuals(), "line")[0]
    assert end["line"] / end["x"] == pytest.approx(fit.tidy()["estimate"][0], rel=1e-9)


def test_a_few_long_levels_are_all_named(data, tmp_path):
    frame = data.with_columns(band=pl.format("income band {}", pl.col("id") % 6))
    chart = frame.dml.analyze("y", "d", X, learner="ols", method=["dml1", "dml2"]).cate("band").plot()
    chart.save(tmp_path / "chart.svg")
    texts = [each for each in ElementTree.parse(tmp_path / "chart.svg").iter() if "income" in (each.text or "")]
    assert [each.get("opacity") for each in texts] == ["1"] * 12
