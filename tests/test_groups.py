"""`by=`: which groups there are, what their keys look like, and what a failed one costs."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from clean_data import clean, fit, put, refusal, warned
from helpers import assert_same, polars_of
from polars import col

from dmlframe.scheduling import progress

DATA = clean(360).with_columns(group=col("id") % 3)
WORDS = col("group").replace_strict({0: "pear", 1: "apple", 2: "fig"})
KEYS = {
    "text": WORDS,
    "category": WORDS.cast(pl.Categorical),
    "declared order": WORDS.cast(pl.Enum(["pear", "unused", "fig", "apple"])),
    "small integer": (5 - col("group")).cast(pl.Int8),
    "float": col("group") / -2,
    "boolean": col("group") == 1,
    "date": (9 - col("group")).cast(pl.Date),
    "zoned": col("group").cast(pl.Datetime("us", "Europe/Paris")),
    "decimal": col("group").cast(pl.Decimal(5, 2)),
}


@pytest.mark.parametrize("with_null", [False, True], ids=["complete", "null"])
@pytest.mark.parametrize("key", KEYS)
def test_keys_keep_their_type_and_each_row_is_its_group_alone(kind, key, with_null):
    data = DATA.with_columns(group=pl.when(col("id") >= 60 * with_null).then(KEYS[key]))
    frame = kind(data)
    result = fit(frame, by="group")
    assert result["group"].dtype == frame["group"].dtype
    if isinstance(frame, pl.DataFrame):
        assert result["group"].equals(frame["group"].unique().sort(nulls_last=True))
    else:
        assert result["group"].equals(frame["group"].drop_duplicates().sort_values(ignore_index=True))
    result, keys = polars_of(result), polars_of(frame)["group"]
    for index, value in enumerate(result["group"]):
        assert_same(result[index], fit(data.filter(np.array([each == value for each in keys]))))


def test_nan_and_blank_keys_are_the_null_group(kind):
    for key, gap in ((KEYS["float"], np.nan), (WORDS, " ")):
        data = DATA.with_columns(group=key).with_columns(put("group", gap, range(40)))
        result = polars_of(fit(kind(data.with_columns(put("group", None, range(40, 60)))), by="group"))
        assert result["n_obs"].to_list() == [100, 100, 100, 60]
        assert result["group"].is_null().to_list() == [False, False, False, True]


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["", "apple", "fig", " ", "pear"])])
@pytest.mark.parametrize("convert", [pl.DataFrame.clone, pl.DataFrame.lazy, pl.DataFrame.to_pandas])
def test_a_category_s_blank_keys_are_the_null_group(convert, dtype):
    blanks = pl.Series(["", " ", None] * 20 + [None] * 300)
    data = DATA.with_columns(group=pl.when(col("id") < 60).then(blanks).otherwise(WORDS).cast(dtype))
    frame, options = convert(data), {"key": "id", "learner": "ols"}
    results = fit(frame, by="group", **options), frame.dml.analyze("y", "d", "a", **options).group_effects("group")
    by, effects = (polars_of(each).lazy().collect() for each in results)
    assert_same(by[3], fit(data[:60], **options))
    for result in by, effects:
        assert dict(result["group", "n_obs"].rows()) == {"apple": 100, "fig": 100, "pear": 100, None: 60}


def test_several_keys_give_the_observed_combinations_in_order(kind):
    data = DATA.remove(group=1, t=0).with_columns(group=WORDS)
    result = polars_of(fit(kind(data), by=["t", "group"], x=["a", "b"], method=["ols", "dml2"]))
    assert result.columns[:3] == ["t", "group", "term"]
    expected = data.group_by("t", "group").len().sort("t", "group").rows()
    assert result.select("t", "group", "n_obs").rows() == [each for each in expected for _ in range(2)]


def test_a_pandas_category_of_numbers_or_intervals_stays_one():
    frame = DATA.to_pandas()
    for key in (pd.Categorical(frame["group"], [2, 7, 0, 1]), pd.qcut(frame["id"], 3)):
        result = fit(frame.assign(group=key), by="group")
        assert result["group"].dtype == key.dtype
        assert result["group"].cat.codes.is_monotonic_increasing
        assert result["n_obs"].tolist() == [120] * 3


def test_failed_groups_keep_their_rows_and_share_one_warning(kind):
    data = DATA.with_columns(group=pl.when(col("id") < 12).then(10 + col("id") // 2).otherwise("group"))
    result, (message,) = warned(fit, kind(data), by="group", method=["ols", "dml2"])
    assert message.startswith("6 of 9 groups could not be estimated")
    result = polars_of(result)
    failed = result.filter(col("group") >= 10)
    assert failed.select("term", "outcome", "n_obs").unique().rows() == [("d", "y", 2)]
    assert failed["method"].to_list() == ["ols", "dml2"] * 6
    assert failed["note"].str.starts_with("Too few rows: 2.").all()
    assert failed[:, -6:].null_count().row(0) == (12,) * 6
    assert_same(result[:6], fit(DATA[12:], by="group", method=["ols", "dml2"]))


def test_gaps_in_many_groups_share_one_warning(kind):
    _, messages = warned(fit, kind(DATA.with_columns(put("a", None, range(9)))), by="group")
    assert messages == ["Dropped 9 rows with missing values ('a': 9)."]


def test_notes_in_many_groups_share_one_warning(kind):
    result, (message,) = warned(fit, kind(pl.concat([DATA, DATA])), by="group")
    assert message.startswith("3 of 3 rows of the result have a note")
    assert polars_of(result)["note"].str.contains("clustered on those 120 units").all()


def test_a_group_without_the_reference_is_never_compared_with_another_arm(kind):
    data = DATA.remove(group=0, region="west").remove(group=1, region="east")
    result, _ = warned(fit, kind(data), d="region", x=["a", "b"], reference="west", by="group")
    result = polars_of(result)
    assert result.filter(group=0)["note"].to_list() == ["No row of 'region' has the untreated level 'west'."] * 3
    lacking = result.filter(group=1)
    assert lacking["contrast"].to_list() == ["east - west", "north - west", "south - west"]
    assert lacking["estimate"].is_null().to_list() == [True, False, False]
    assert "'east'" in lacking["note"][0]
    alone = data.filter(group=1)
    assert_same(lacking[1:], fit(alone, d="region", x=["a", "b"], reference="west"))


def test_a_wrong_option_is_an_error_and_no_failed_group(kind):
    assert "Did you mean 'lasso'?" in refusal(kind(DATA), by="group", learner="laso")
    assert "name of the result's column 'method'" in refusal(kind(DATA.rename({"group": "method"})), by="method")


def test_threads_change_nothing_for_many_groups(kind):
    frame = kind(clean(3000).with_columns(group=(col("id") ** 0.7 // 12)))
    assert_same(fit(frame, by="group", x="a", n_jobs=3), fit(frame, by="group", x="a", n_jobs=1))


@pytest.mark.parametrize(
    ("wanted", "terminal", "patience", "shown"),
    [
        (True, False, 60, True),
        (False, True, 0, False),
        (None, True, 0, True),
        (None, True, 60, False),
        (None, False, 0, False),
    ],
    ids=["asked for", "turned off", "slow in a terminal", "quick in a terminal", "slow in a log"],
)
def test_when_the_progress_bar_shows(kind, capsys, monkeypatch, wanted, terminal, patience, shown):
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    fit(kind(DATA), by="group", progress=wanted)
    printed = capsys.readouterr()
    assert ("%|" in printed.err) == shown
    assert printed.out == ""


def test_progress_adds_up_to_the_whole_with_failures_and_repeats(kind, monkeypatch):
    ticks = []
    monkeypatch.setattr(progress.Progress, "tick", lambda self, amount: ticks.append(amount))
    warned(fit, kind(DATA.with_columns(col("d") * col("group"))), by="group", repeats=3, learner=["lasso", "ols"])
    assert sum(ticks) == pytest.approx(len(DATA))
