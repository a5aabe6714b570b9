"""Missing values: the three policies, and outcomes that each keep their own rows."""

import numpy as np
import polars as pl
import pytest
from clean_data import clean, fit, noise, put, refusal, warned
from helpers import assert_same, polars_of, row
from polars import col

from dmlframe.estimands import RD

DATA = clean()


@pytest.mark.parametrize("gap", [None, np.nan])
def test_incomplete_rows_are_dropped_with_one_warning_that_counts_by_column(kind, gap):
    data = DATA.with_columns(put("y", gap, [0, 1, 2]), put("a", gap, [2, 3]), put("region", None, [4]))
    result, messages = warned(fit, kind(data))
    assert messages == ["Dropped 5 rows with missing values ('y': 3, 'a': 2, 'region': 1)."]
    assert_same(result, fit(DATA[5:]))
    assert row(result)["n_obs"] == 235


@pytest.mark.parametrize("role", ["weights", "cluster", "absorb", "key", "folds", "z"])
def test_a_gap_in_any_used_column_drops_the_row(kind, role):
    values = {"key": col("id"), "folds": col("id") % 3, "z": col("d") + noise()}.get(role, 10 + col("id") % 30)
    data = DATA.with_columns(extra=values)
    result, messages = warned(fit, kind(data.with_columns(put("extra", None, [0, 1]))), **{role: "extra"})
    assert messages == ["Dropped 2 rows with missing values ('extra': 2)."]
    assert_same(result, fit(data[2:], **{role: "extra"}))


def test_a_running_variable_that_is_also_a_control_gets_no_indicator(kind):
    data = clean(600).with_columns(t=col("b") > 0).with_columns(put("b", None, range(9)))
    options = {"d": "t", "estimand": RD("b", 0), "missing": "indicator"}
    result, messages = warned(fit, kind(data), **options)
    assert messages == ["Dropped 9 rows with missing values ('b': 9)."]
    assert_same(result, fit(data[9:], **options))


def test_a_row_without_an_interval_still_counts_its_dropped_rows(kind):
    result, _ = warned(fit, kind(DATA[:22].with_columns(put("a", None, range(5)))))
    assert row(result)["note"].startswith("Too few rows: 17. ")
    assert "Dropped 5 rows with missing values." in row(result)["note"]


def test_a_blank_label_is_missing(kind):
    result, messages = warned(
        fit, kind(DATA.with_columns(put("region", "", [0])).with_columns(put("region", " ", [1])))
    )
    assert messages == ["Dropped 2 rows with missing values ('region': 2)."]
    assert_same(result, fit(DATA[2:]))


@pytest.mark.parametrize("by", [None, "t"])
def test_empty_rows_at_the_end_change_nothing_and_make_no_group(kind, by):
    result, (message,) = warned(fit, kind(pl.concat([DATA, DATA.clear(3)])), by=by)
    assert message.startswith("Dropped 3 rows")
    assert_same(result, fit(DATA, by=by))


def test_a_column_with_no_values_is_named(kind):
    for dtype in (pl.Null, pl.Float64, pl.String):
        for name in ("y", "d", "a"):
            message = refusal(kind(DATA.with_columns(pl.lit(None, dtype).alias(name))))
            assert f"Too few rows: 0 once rows with missing values are dropped ({name!r}: 240)" in message


@pytest.mark.parametrize("by", [None, "t"])
def test_raise_refuses_any_gap(kind, by):
    message = refusal(kind(DATA.with_columns(put("a", None, [5]))), missing="raise", by=by)
    assert "1 rows have missing values ('a': 1)" in message
    assert_same(fit(kind(DATA.with_columns(put("id", None, [5]))), missing="raise", by=by), fit(DATA, by=by))


def test_indicator_fills_a_number_and_flags_it_and_gives_a_category_a_level(kind):
    data = DATA.with_columns(put("a", None, range(30)), put("region", None, range(20, 60)))
    by_hand = data.with_columns(col("a").fill_null(0), col("region").fill_null("unknown"), gap=col("a").is_null())
    options = {"method": ["ols", "dml2"], "learner": "ols", "key": "id"}
    result, (message,) = warned(fit, kind(data), missing="indicator", **options)
    assert "'a' is a confounder, and 12% of the rows lack it" in message
    assert_same(result, fit(by_hand, x=["a", "b", "region", "gap"], **options))
    assert polars_of(result)["n_obs"].to_list() == [240, 240]


def test_indicator_keeps_a_level_named_missing_apart_from_the_gaps(kind):
    data = DATA.with_columns(put("region", None, range(40)))
    renamed = data.with_columns(col("region").replace("north", "missing"))
    assert_same(fit(kind(renamed), missing="indicator", method="ols"), fit(data, missing="indicator", method="ols"))


def test_indicator_still_drops_rows_without_an_outcome_or_treatment(kind):
    data = DATA.with_columns(put("y", None, [0]), put("d", None, [1]), put("a", None, range(30)))
    result, (dropped, confounder) = warned(fit, kind(data), missing="indicator")
    assert dropped == "Dropped 2 rows with missing values ('y': 1, 'd': 1)."
    expected, (message,) = warned(fit, data[2:], missing="indicator")
    assert message.startswith("'a' is a confounder")
    assert confounder.startswith(message)
    assert row(result)["note"] == f"{message} Dropped 2 rows with missing values."
    assert_same(result, expected)


def test_indicator_passes_over_a_control_with_no_values(kind):
    data = DATA.with_columns(number=pl.lit(None, pl.Float64), label=pl.lit(None, pl.String))
    assert_same(fit(kind(data), x=["a", "b", "region", "number", "label"], missing="indicator"), fit(DATA))


def test_each_outcome_keeps_its_own_rows(kind):
    data = DATA.with_columns(early=col("y") + noise(), late=col("y") - noise())
    data = data.with_columns(put("early", None, range(200, 240)), put("late", None, range(25)))
    result, (message,) = warned(fit, kind(data), y=["late", "y", "early"])
    assert "('early': 40, 'late': 25). Each outcome keeps its own complete rows." in message
    result = polars_of(result)
    assert result.select("outcome", "n_obs").rows() == [("late", 215), ("y", 240), ("early", 200)]
    for index, outcome in enumerate(result["outcome"]):
        assert_same(result[index], fit(data.drop_nulls(outcome), y=outcome))


def test_an_outcome_that_fails_in_a_group_loses_no_other(kind):
    data = DATA.with_columns(other=pl.when(t=1).then(col("y") + noise()).otherwise(3.0))
    result, (message,) = warned(fit, kind(data), y=["y", "other"], by="t")
    assert "'other' is constant" in message
    assert polars_of(result)["estimate"].is_null().to_list() == [False, True, False, False]
    assert_same(polars_of(result).filter(outcome="y"), fit(DATA, by="t"))


def test_a_label_that_may_mean_missing_is_pointed_out(kind):
    data = DATA.with_columns(col("region").replace("north", "NA"))
    result, (message,) = warned(fit, kind(data), method="ols")
    assert "'region' has the label 'NA', which is used as a level" in message
    assert_same(result, fit(DATA, method="ols"))
    assert_same(fit(kind(data.with_columns(col("region").cast(pl.Categorical))), method="ols"), result)
