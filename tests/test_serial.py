"""Errors that are dependent in time: against statsmodels, and by coverage."""

import json

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from helpers import assert_no_interval, assert_same, row
from scipy import signal

from dmlframe import DMLError, DMLWarning
from dmlframe.estimands import DiD

X = ["x1", "x2"]


def series(periods=300, units=1, rho=0.8, seed=0):
    """Everything is AR(1), and half of it is common to the units."""
    shocks = np.random.default_rng(seed).standard_normal((4, 1 + units, periods))
    x1, x2, dose, noise = signal.lfilter([1], [1, -rho], shocks[:, :1] + shocks[:, 1:]).reshape(4, -1)
    (unit, t), d = np.indices((units, periods)).reshape(2, -1), dose + 0.5 * x1
    frame = pl.DataFrame({"unit": unit, "t": t, "x1": x1, "x2": x2, "d": d, "y": 0.5 * d + x1 + noise})
    return frame.with_columns(date=(pl.col("t") + 18_262).cast(pl.Date))


def fit(frame, x=X, **options):
    return frame.dml.fit("y", "d", x, **({"learner": "ols", "serial": "date"} | options))


@pytest.mark.parametrize("vcov", ["HC0", "HC1"])
def test_named_variances_are_newey_wests_and_driscoll_kraays(vcov):
    for frame, kind, lags in ((series(), "HAC", 5), (series(60, 8), "hac-groupsum", 3)):
        settings = {"maxlags": lags, "use_correction": vcov == "HC1"}
        if kind != "HAC":
            settings |= {"time": frame["t"].to_numpy(), "use_correction": vcov == "HC1" and "cluster"}
        expected = smf.ols("y ~ d + x1 + x2", frame.to_pandas()).fit(cov_type=kind, cov_kwds=settings)
        assert row(fit(frame, method="ols", vcov=vcov))["std_error"] == pytest.approx(expected.bse["d"], rel=1e-9)


def test_it_covers_where_independent_errors_would_not():
    frames = [series(400, seed=seed, rho=0.85) for seed in range(80)]
    for serial, (least, most) in (("date", (0.88, 1)), (None, (0, 0.75))):
        found = pl.concat(fit(frame, serial=serial) for frame in frames)
        assert least <= ((found["conf_low"] < 0.5) & (found["conf_high"] > 0.5)).mean() <= most


def test_independent_errors_cost_little():
    frame = series(3000, rho=0)
    assert row(fit(frame))["std_error"] == pytest.approx(row(fit(frame, serial=None))["std_error"], rel=0.25)


def test_folds_are_runs_of_whole_periods_and_residuals_carry_the_time():
    frame = series(300, 3)
    residuals = frame.dml.with_residuals("y", "d", X, learner="ols", serial="date")
    runs = residuals.select("t", "fold").unique().sort("t")["fold"].rle().struct.field("len")
    assert runs.to_list() == [15] * 20
    assert json.loads(residuals["dml_design"][0])["serial"] == ["date"]
    assert_same(residuals.dml.estimate(), fit(frame))
    assert row(residuals.dml.estimate(serial=[]))["std_error"] < row(fit(frame))["std_error"]


@pytest.mark.parametrize(
    "time",
    [
        pl.col("t") - 150,
        pl.col("t") ** 2 / 7,
        pl.format("week {}", "t"),
        pl.format("Q{}{}", pl.col("t") % 4 + 1, pl.col("t") // 4 + 1950),
        pl.col("date").cast(pl.String),
        pl.col("date").cast(pl.Datetime("ns")),
        pl.format("day {}", "t").cast(pl.Enum([f"day {t}" for t in range(300)])),
    ],
)
def test_only_the_order_of_the_times_matters(time):
    frame = series()
    assert_same(fit(frame.with_columns(date=time).reverse()), fit(frame))


def test_streams_and_groups_equal_their_own_fits():
    frame = series(60, 8)
    assert_same(fit(frame.lazy()).collect(), fit(frame))
    assert_same(fit(frame, by="unit", learner="lasso")[3], fit(frame.filter(unit=3), learner="lasso"))


def test_units_with_a_treatment_of_their_own_become_a_second_cluster():
    frame = series(60, 20).with_columns(d=pl.col("unit") % 3 == 0, size=pl.col("unit").sin())
    with pytest.warns(DMLWarning, match="those 20 units"):
        found = fit(frame, [*X, "size"], method="ols")
    assert_same(found, fit(frame, [*X, "size"], method="ols", cluster="unit"))


def test_levels_that_last_a_short_time_are_absorbed():
    frame = series().with_columns(month=pl.col("date").dt.strftime("%b"))
    assert_same(fit(frame, [*X, "month"]), fit(frame, absorb="month"))


def test_later_questions_keep_the_variance():
    frame = series(600).with_columns(all=pl.lit("a"))
    analysis = frame.dml.analyze("y", "d", X, learner="ols", serial="date")
    assert_same(analysis.group_effects("all"), analysis.tidy())
    assert "cosines" in row(analysis.glance())["vcov"]


def test_too_little_time_gives_no_interval():
    with pytest.warns(DMLWarning, match="Too few periods of 'date': 12"):
        assert_no_interval(fit(series(12, 10)))
    with pytest.warns(DMLWarning, match="One stretch of time"):
        assert_no_interval(fit(series().with_columns(d=pl.col("t") < 12), method="ols"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"serial": pl.col("date").dt.strftime("%d/%m/%Y")}, "Cast it to a date"),
        ({"serial": pl.format("{} of {}", pl.col("t") % 7, pl.col("t") // 7)}, "is not clear"),
        ({"estimand": DiD("unit", "t")}, "cannot take serial="),
        ({"serial": ["date", "t"]}, "one column"),
        ({"cluster": "date"}, "contradict"),
        ({"cluster": ["unit", "t"]}, "cluster= takes one column"),
    ],
)
def test_what_has_no_meaning_is_refused(options, cause):
    with pytest.raises(DMLError, match=cause):
        fit(series(), **options)
