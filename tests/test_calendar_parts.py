"""A control that holds times also gives its hour, weekday and season."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from clean_data import assert_near, fit, put
from helpers import assert_same, polars_of, quiet, row
from polars import col

from dmlframe.learners import OLS

WHEN = col("when")
EVENING, WEEKEND, DECEMBER = WHEN.dt.hour() > 17, WHEN.dt.weekday() > 5, WHEN.dt.month() == 12


def moments(days, rows=3000):
    minutes = np.random.default_rng(0).integers(int(days * 1440), size=rows).astype("m8[m]")
    return pl.DataFrame({"when": (np.datetime64("2023-01-01T00:00") + minutes).astype("M8[ms]")})


def confounded(frame, busy):
    """An effect of 0.2, where `busy` rows are treated more and also do better."""
    rng, push = np.random.default_rng(1), frame.select(busy.cast(pl.Float64)).to_series().to_numpy()
    d = rng.random(len(frame)) < 1 / (1 + np.exp(1 - 1.5 * push))
    return frame.with_columns(d=d, y=0.2 * d + 1.5 * push + rng.normal(size=len(frame)), id=np.arange(len(frame)))


def offered(frame):
    model = OLS().fit(frame, np.random.default_rng(2).normal(size=len(frame)))
    return {name.removeprefix("when[").removesuffix("]") for name in model.coef_names_}


SHAPES = {
    "evenings and weekends": confounded(moments(365), EVENING.cast(int) + WEEKEND.cast(int)),
    "dates": confounded(moments(700).cast(pl.Date), WEEKEND),
    "months": confounded(moments(7300).select(WHEN.dt.month_start().dt.date()), DECEMBER | (WHEN.dt.month() == 7)),
    "five days": confounded(moments(5), EVENING),
    "times of day": confounded(moments(1).select(WHEN.dt.time()), EVENING),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_confounding_by_the_calendar_is_removed(kind, shape):
    assert row(fit(SHAPES[shape], x="when", method="unadjusted"))["conf_low"] > 0.4
    assert_near(fit(kind(SHAPES[shape]), x="when", learner="auto"), 0.2)


@pytest.mark.parametrize(
    ("frame", "cycles"),
    [
        (moments(800), {"hour", "weekend", "month"}),
        (moments(300), {"hour", "weekend"}),
        (moments(5), {"hour"}),
        (moments(0.9), set()),
        (moments(800).cast(pl.Date), {"weekend", "month"}),
        (moments(800).select(WHEN.dt.truncate("1w")), {"month"}),
        (moments(3000).select(WHEN.dt.month_end().dt.date()), {"month"}),
        (moments(9000).select(WHEN.dt.truncate("1y")), set()),
        (moments(800).select(WHEN - WHEN.min()), set()),
        (moments(800).cast(pl.Int64), set()),
    ],
)
def test_only_parts_that_vary_and_repeat_are_offered(kind, frame, cycles):
    assert offered(kind(frame)) & {"hour", "weekend", "month"} == cycles


def test_the_parts_replay_on_new_rows(kind):
    frame = moments(800).with_columns(y=2.0 * WEEKEND + 3.0 * DECEMBER)
    model = OLS().fit(kind(frame.select("when")), frame["y"])
    later = pl.DataFrame({"when": [dt.datetime(2031, 12, 6, 9), dt.datetime(2031, 12, 8), dt.datetime(2032, 3, 2)]})
    np.testing.assert_allclose(model.predict(kind(later)), [5, 3, 0], atol=1e-5)


@pytest.mark.parametrize("zone", ["America/New_York", "Pacific/Auckland"])
def test_a_zoned_column_goes_by_its_local_clock(kind, zone):
    frame = moments(400).select(WHEN.dt.replace_time_zone("UTC").dt.convert_time_zone(zone))
    weekend = frame.select(WEEKEND.cast(float)).to_series()
    model = OLS().fit(kind(frame), weekend)
    np.testing.assert_allclose(model.predict(kind(frame)), weekend, atol=1e-6)
    np.testing.assert_allclose(model.predict(kind(frame.select(WHEN.dt.convert_time_zone("UTC")))), weekend, atol=1e-6)


BY_DATEUTIL = pytest.param(
    "dateutil/Europe/Paris",
    marks=pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 fails on a new dateutil's zones"),
)


@pytest.mark.parametrize(
    "zone", [dt.timezone(dt.timedelta(hours=-8)), dt.timezone(dt.timedelta(hours=5.5)), BY_DATEUTIL]
)
def test_so_do_the_zones_that_only_pandas_has(zone):
    frame = moments(400).to_pandas()
    frame["when"] = frame["when"].dt.tz_localize("UTC").dt.tz_convert(zone)
    weekend = (frame["when"].dt.day_of_week > 4).astype(float)
    np.testing.assert_allclose(OLS().fit(frame, weekend).predict(frame), weekend, atol=1e-6)


def test_pandas_and_a_stream_give_the_answer_of_polars():
    zoned = WHEN.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
    frame = SHAPES["evenings and weekends"].with_columns(zoned).with_columns(put("when", None, range(40)))
    options = {"x": "when", "key": "id", "missing": "indicator"}
    with quiet():
        expected = fit(frame, **options)
        assert_same(fit(frame.to_pandas(), **options), expected)
        assert_same(fit(frame.lazy(), **options).collect(), expected)
    assert row(expected)["n_obs"] == len(frame)


def test_each_group_has_its_own_parts():
    frame = pl.concat(
        [SHAPES[shape].with_columns(g=g) for g, shape in enumerate(["five days", "evenings and weekends"])]
    )
    both = polars_of(fit(frame, x="when", by="g"))
    for g in (0, 1):
        assert_same(both[g], fit(frame.filter(g=g), x="when"))


def test_a_number_has_no_calendar_so_its_origin_changes_nothing(kind):
    days = SHAPES["dates"].with_columns(WHEN.cast(pl.Int64))
    shifted = kind(days.with_columns(WHEN + 3))
    assert_same(fit(shifted, x="when", key="id"), fit(days, x="when", key="id"), rtol=1e-6)
