"""Columns are read by what they mean: yes and no, untreated arms, and codes."""

import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from clean_data import clean, fit, noise, put, refusal
from helpers import assert_same, polars_of, quiet
from polars import col

from dmlframe import DMLError
from dmlframe.design.columns import Column
from dmlframe.design.fields import outcome_field

DATA = clean().with_columns(taken=((col("t") == 1) ^ (noise() > 1.3)).cast(pl.Int64))
REGIONS = ["east", "north", "south", "west"]
NO_YES = [
    *(("No", "Yes"), ("N", "Y"), ("false", "true"), ("F", "T"), ("control", "treated"), ("0", "1")),
    *(("2. No", "1. Yes"), ("(2) no", "(1) yes"), ("not employed", "employed"), ("No, never", "Yes, at times")),
]


def backwards(no, yes):
    """`t` as a category that declares its yes first."""
    return DATA.with_columns(col("t").replace_strict({0: no, 1: yes}, return_dtype=pl.Enum([yes, no])))


def field_of(labels, dtype):
    series = pl.Series(labels, dtype=dtype)
    return outcome_field(Column("status", series.dtype, series.unique))


@pytest.mark.parametrize("roles", [{"y": "t"}, {"d": "t"}, {"d": "taken", "z": "t", "estimand": "late"}], ids=str)
@pytest.mark.parametrize(("no", "yes"), NO_YES)
def test_yes_wins_over_a_declared_order(kind, no, yes, roles):
    assert_same(fit(kind(backwards(no, yes)), **roles), fit(DATA, **roles))


def test_a_stata_file_keeps_its_sign(tmp_path):
    frame = DATA.with_columns(t=2 - col("t")).to_pandas()
    frame.to_stata(tmp_path / "survey.dta", value_labels={"t": {1: "1. Yes", 2: "2. No"}}, write_index=False)
    assert_same(fit(pd.read_stata(tmp_path / "survey.dta"), y="t"), fit(DATA, y="t"))


def test_a_stream_reads_yes_and_no_as_memory_does():
    options = {"y": "t", "key": "id"}
    assert_same(fit(backwards("No", "Yes").lazy(), **options).collect(), fit(DATA, **options))


@pytest.mark.parametrize(("no", "yes"), NO_YES)
def test_a_yes_or_no_outcome_needs_no_note(no, yes):
    assert field_of([yes, no], pl.Enum([yes, no])).note is None


@pytest.mark.parametrize(
    ("zero", "one", "dtype"),
    [
        ("stayed", "left", pl.Enum(["stayed", "left"])),
        ("left", "stayed", pl.String),
        ("M", "F", pl.Enum(["M", "F"])),
        ("S", "N", pl.Enum(["S", "N"])),
        ("9", "10", pl.Categorical),
    ],
)
def test_any_other_outcome_says_which_label_is_one(kind, zero, one, dtype):
    assert f"'status' counts {one!r} as 1 and {zero!r} as 0" in field_of([one, zero], dtype).note
    with quiet():
        found = fit(kind(DATA.with_columns(col("t").replace_strict({0: zero, 1: one}).cast(dtype))), y="t")
    assert_same(found, fit(DATA, y="t"))


def test_a_missing_mark_is_not_an_outcomes_second_label():
    with pytest.raises(DMLError, match="has the label 'NA'"):
        field_of(["yes", "NA"], pl.String)


def arms(labels, dtype):
    return DATA.with_columns(col("region").replace_strict(REGIONS, labels).cast(dtype))


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("word", ["control", "Placebo", "baseline", "untreated", "hold-out", "3. Control group"])
def test_an_arm_that_is_plainly_untreated_needs_no_reference(kind, word, declared):
    labels, options = ["a", "b", word, "c"], {"d": "region", "x": ["a", "b"], "method": "ols"}
    result = polars_of(fit(kind(arms(labels, pl.Enum(labels) if declared else pl.String)), **options))
    assert result["contrast"].to_list() == [f"{arm} - {word}" for arm in "abc"]
    assert_same(result, fit(DATA, reference="south", **options))


@pytest.mark.parametrize("labels", [["a", "control", "placebo", "b"], ["a", "birth control", "controlled", "b"]])
def test_arms_with_no_one_plain_control_still_need_a_reference(kind, labels):
    assert "Say which is untreated" in refusal(kind(arms(labels, pl.String)), d="region", x="a")


def test_a_reference_wins_over_the_word_control(kind):
    result = fit(kind(arms(["a", "b", "control", "c"], pl.String)), d="region", x="a", reference="b", method="ols")
    assert all(contrast.endswith(" - b") for contrast in result["contrast"])


@pytest.mark.parametrize(
    "labels",
    [
        ["02134", "10001", "60601", "94110"],
        ["02134", "10001-1234", "60601", "94110"],
        ["1.2.3", "1.2.10", "2.0", "10.4.1.7"],
    ],
    ids=str,
)
def test_plain_codes_and_versions_are_labels(kind, labels):
    assert_same(fit(kind(arms(labels, pl.String)), method="ols"), fit(DATA, method="ols"))
    assert "text that holds" in refusal(kind(arms(labels, pl.String)), y="region", x="a")


@pytest.mark.parametrize(
    "labels",
    [["1.234.567", "2.000.100", "950.000", "12.500.000"], ["1.2.24", "15.3.24", "1.4.24", "30.4.24"], list("0123")],
    ids=str,
)
def test_amounts_and_dates_are_not_taken_for_codes(labels):
    assert "read wrongly upstream" in refusal(arms(labels, pl.String))


def test_misread_columns_come_in_one_error_whose_code_works(kind):
    names = [f"code {j}" for j in range(7)]
    codes = {name: (10_001 + (col("id") // (j + 1)) % 3).cast(pl.String) for j, name in enumerate(names)}
    data = DATA.with_columns(**codes, version=pl.format("1.{}", col("id") % 4))
    frame, options = kind(data), {"x": ["a", *names, "version"], "method": "ols"}
    in_polars, in_pandas = re.findall("`(.*?)`", refusal(frame, **options))
    mended = eval(in_polars if frame is data else in_pandas, {"df": frame, "pl": pl})
    lettered = data.with_columns(pl.format("c{}", name).alias(name) for name in [*names, "version"])
    assert_same(fit(mended, **options), fit(lettered, **options))


def test_an_outcome_is_reported_with_the_controls_but_never_made_a_category():
    data = DATA.with_columns(col("y", "a").cast(pl.String), put("region", "West", [0]))
    with pytest.raises(DMLError, match=r"'y' is text.*'a' is text.*fromkeys\(\['a'\]") as caught:
        fit(data)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert np.isfinite(fit(data.cast({"y": pl.Float64, "a": pl.Float64}), x="a")["estimate"][0])


@pytest.mark.parametrize(("low", "high"), [(20240101, 20240105), (0.1234561, 0.1234562)])
def test_two_numbered_arms_keep_the_digits_that_tell_them_apart(low, high):
    data = DATA.with_columns(t=col("id") % 5 == 0).with_columns(variant=pl.when("t").then(high).otherwise(low))
    found = fit(data, d="variant", estimand="ate", propensity={high: 0.2})
    assert_same(found, fit(data, d="t", estimand="ate", propensity=0.2))
    assert found["contrast"].item() == f"{high} - {low}"


def test_a_reference_is_found_as_it_is_written():
    prices = DATA.with_columns(d=(col("id") % 3).replace_strict({0: 4.99, 1: 5.0, 2: 6.99}))
    single = fit(prices.cast({"d": pl.Float32}), reference=4.99)
    assert single["contrast"].to_list() == ["5 - 4.99", "6.99 - 4.99"]
    assert_same(single, fit(prices, reference=4.99))
    assert_same(fit(prices.to_pandas().astype({"d": "category"}), reference=5.0), fit(prices, reference=5.0))
