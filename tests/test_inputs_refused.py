"""Inputs that are an error or get no interval, with a message that names the cause."""

import time
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from clean_data import assert_near, clean, fit, noise, put, refusal, warned, withheld
from helpers import assert_same, names, polars_of, row
from polars import col
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dmlframe
from dmlframe.design.limits import FEWEST_CLUSTERS, FEWEST_CLUSTERS_IN_ARM, FEWEST_IN_ARM, FEWEST_ROWS

DATA = clean()


def test_errors_are_value_errors_and_warnings_are_user_warnings():
    assert issubclass(dmlframe.DMLError, ValueError)
    assert issubclass(dmlframe.DMLWarning, UserWarning)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"x": ["a", "regoin"]}, "Unknown column in x=: 'regoin'. Did you mean 'region'?"),
        ({"x": np.array(["Region "])}, "Unknown column in x=: 'Region '. Did you mean 'region'?"),
        ({"y": "wealth"}, "Unknown column in y=: 'wealth'. Choose from 'id', 'y'"),
        ({"method": "double_selecton"}, "Did you mean 'double_selection'?"),
        ({"learner": "laso"}, "Did you mean 'lasso'?"),
        ({"learner_d": "forrest"}, "Did you mean 'forest'?"),
        ({"estimand": "ATE"}, "Did you mean 'ate'?"),
        ({"score": "ivtype"}, "Did you mean 'iv_type'?"),
        ({"missing": "indicate"}, "Did you mean 'indicator'?"),
        ({"vcov": "hc1"}, "Did you mean 'HC1'?"),
        ({"adjust": "bonferoni"}, "Did you mean 'bonferroni'?"),
        ({"level": 95}, "level= must lie between 0 and 1"),
        ({"folds": 2.5}, "folds= must be a whole number"),
        ({"folds": 0}, "folds= must be a whole number"),
        ({"repeats": 0}, "repeats= must be a whole number"),
        ({"seed": "one"}, "seed= must be a whole number"),
        ({"memory_limit": "1GB"}, "memory_limit= must be a number"),
        ({"x": None}, "pass x=[] for none"),
        ({"y": []}, "y= names no column"),
        ({"y": DATA["y"]}, "y= takes column names, not a Series"),
        ({"y": DATA["y"].to_pandas()}, "y= takes column names, not a Series"),
        ({"y": DATA["y"].to_numpy()}, "y= takes column names"),
        ({"x": DATA.select("a")}, "x= takes column names, not a DataFrame"),
        ({"x": [["a"], "b"]}, "x= takes column names, not a list"),
        ({"x": col("aa") * 2}, "Unknown column in x=: 'aa'. Did you mean 'a'?"),
        ({"weights": ["id", "t"]}, "weights= takes one column, not 2"),
        ({"learner": LinearRegression}, "pass LinearRegression()"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_name_or_option_says_what_would_do(kind, options, words):
    assert words in refusal(kind(DATA), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"x": ["a", "d"]}, "'d' is in both d= and x="),
        ({"x": ["a", "y"]}, "'y' is in both y= and x="),
        ({"d": "y"}, "'y' is in both y= and d="),
        ({"z": "a"}, "'a' is in both z= and x="),
        ({"by": "t", "cluster": "t"}, "'t' is in both by= and cluster="),
        ({"folds": "region"}, "'region' is in both folds= and x="),
    ],
)
def test_roles_that_contradict_each_other_are_refused(kind, options, words):
    assert words in refusal(kind(DATA), **options)


def test_a_control_that_is_also_the_cluster_is_absorbed(kind):
    data = DATA.with_columns(shop=pl.format("shop {}", col("id") % 30))
    found = fit(kind(data), x=["a", "b", "region", "shop"], cluster="shop", key="id")
    assert "The levels of 'shop' cannot be learned from other folds" in row(found)["note"]
    assert_same(found, fit(data, absorb="shop", key="id"))
    assert "Too few clusters of 'region': 4. " in withheld(kind(DATA), cluster="region")


@pytest.mark.parametrize("role", ["y", "d", "x", "z", "by", "cluster", "weights", "folds"])
@pytest.mark.parametrize("values", [pl.concat_list("a", "b"), pl.struct("a"), col("region").cast(pl.Binary)], ids=str)
def test_a_nested_or_binary_column_is_named(kind, role, values):
    message = refusal(kind(DATA.with_columns(odd=values)), **{role: "odd"})
    assert "Column 'odd'" in message
    assert "Cast it to a number or a category" in message


@pytest.mark.parametrize(
    "values",
    [np.ones(240) * 1j, pd.interval_range(0, 240), [object()] * 240, pd.Series(["\udc80"] * 240, dtype=object)],
    ids=["complex", "interval", "objects", "broken text"],
)
def test_a_pandas_column_that_polars_cannot_hold_is_named_and_otherwise_ignored(values):
    frame = DATA.to_pandas().assign(odd=values)
    assert "Column 'odd'" in refusal(frame, x=["a", "odd"])
    assert frame.dml.with_folds()["fold"].tolist() == DATA.dml.with_folds()["fold"].to_list()


def test_labels_are_no_outcome_and_dates_no_weights(kind):
    assert "must hold numbers, not labels such as 'east'" in refusal(kind(DATA), y="region", x=["a"])
    assert "'id' in weights= has type Date" in refusal(kind(DATA.with_columns(col("id").cast(pl.Date))), weights="id")


@pytest.mark.parametrize("learner", ["lasso", "forest", "auto"])
@pytest.mark.parametrize("target", ["y", "d"])
def test_a_copy_of_the_outcome_or_treatment_is_named(kind, target, learner):
    for copy in (col(target), 7 - col(target) / 1000, col(target).cast(pl.Float32)):
        message = refusal(kind(DATA.with_columns(twin=copy)), x=["a", "twin", "region"], learner=learner)
        assert f"Control 'twin' is a copy of {target!r}" in message


def test_a_copy_of_the_treatment_in_words_is_named(kind):
    data = DATA.with_columns(arm=col("t").replace_strict({0: "placebo", 1: "drug"}))
    assert "Control 'arm' is a copy of 't'" in refusal(kind(data), d="t", x=["a", "arm"])


def test_a_treatment_without_variation_of_its_own_is_not_identified(kind):
    assert "Treatment 'd' is constant (2 in all 240 rows)" in refusal(kind(DATA.with_columns(d=2)))
    assert "Treatment 'd' is constant ('yes' in all 240 rows)" in refusal(kind(DATA.with_columns(d=pl.lit("yes"))))
    assert "Outcome 'y' is constant" in refusal(kind(DATA.with_columns(y=0.0)))
    for learner in ("lasso", "forest"):
        message = refusal(kind(DATA.with_columns(d=col("a") - 2 * col("b"))), learner=learner)
        assert "'d' is fully explained by the controls 'a', 'b'" in message
    by_region = DATA.with_columns(d=col("region").is_in(["north", "east"]))
    assert "'d' is fully explained by the controls 'region'" in refusal(kind(by_region))
    by_unit = DATA.with_columns(col("id") % 40).with_columns(col("d").mean().over("id"))
    assert "'d' is constant inside 'id'" in refusal(kind(by_unit), absorb="id")


def test_too_few_rows(kind):
    assert "Too few rows: 9. An estimate needs at least 10" in refusal(kind(DATA[:9]))
    for rows in (10, FEWEST_ROWS - 1):
        assert f"Too few rows: {rows}. " in withheld(kind(DATA[:rows]))
    assert row(fit(kind(DATA[:FEWEST_ROWS]), x=["a"], learner="ols"))["n_obs"] == FEWEST_ROWS
    assert "The frame is empty" in refusal(kind(DATA[:0]))
    assert "The frame is empty" in refusal(kind(DATA[:0]), by="t")


def test_too_few_clusters(kind):
    few, enough = (kind(DATA.with_columns(col("id") % count)) for count in (FEWEST_CLUSTERS - 1, FEWEST_CLUSTERS))
    assert f"Too few clusters of 'id': {FEWEST_CLUSTERS - 1}. " in withheld(few, cluster="id")
    assert_near(fit(enough, cluster="id"), 0.5)


def test_too_few_in_an_arm(kind):
    few = FEWEST_IN_ARM - 1
    for estimand in ("coef", "ate"):
        message = withheld(kind(DATA.with_columns(t=(col("id") < few).cast(int))), d="t", estimand=estimand)
        assert f"Too few rows with 't' = 1: {few}. " in message
    assert row(fit(kind(DATA.with_columns(t=col("id") <= few)), d="t"))["std_error"] > 0
    clustered = DATA.with_columns(col("id") // 4).with_columns(t=col("id") < FEWEST_CLUSTERS_IN_ARM - 1)
    clustered = pl.concat([clustered.with_columns(col("a", "y") + noise(seed=seed)) for seed in range(4)])
    message = withheld(kind(clustered), d="t", cluster="id")
    assert f"Too few clusters of 'id' with 't' = 1: {FEWEST_CLUSTERS_IN_ARM - 1}. " in message


@pytest.mark.parametrize("dose", [col("d"), col("d").abs(), 100 - col("d").abs()], ids=["zero", "lowest", "highest"])
def test_a_dose_that_three_rows_receive_is_an_arm_of_three(kind, dose):
    data = DATA.with_columns(d=pl.when(col("id") < 3).then(pl.Series([-1.0, 2, 3] * 80)).otherwise(0.0))
    assert "all but 3 of 240 have the same value" in withheld(kind(data.with_columns(d=dose)))


def test_weights_that_lie_on_a_few_rows_count_as_those_few(kind):
    data = DATA.with_columns(w=pl.when(col("id") < 3).then(1e6).otherwise(1.0))
    assert "the 240 count as 3.0 equal ones" in withheld(kind(data), weights="w")
    data = DATA.with_columns(w=pl.when((col("t") == 0) | (col("t").cum_sum() <= 3)).then(1.0).otherwise(1e-6))
    message = withheld(kind(data), d="t", weights="w")
    assert "Too few rows with 't' = 1 carry the weight in 'w'" in message
    assert "count as 3.0 equal ones" in message


@pytest.mark.parametrize("name", ["y", "d", "a", "w"])
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_infinite_values(kind, name, value):
    data = DATA.with_columns(w=1.0).with_columns(put(name, value, [3]))
    assert f"Column {name!r} holds infinite values" in refusal(kind(data), weights="w")


def test_values_whose_squares_would_overflow(kind):
    assert "'a' reaches 1e+200" in refusal(kind(DATA.with_columns(put("a", 1e200, [3]))))


def test_negative_weights(kind):
    data = DATA.with_columns(w=1.0).with_columns(put("w", -2.0, [3]))
    assert "'w' holds negative weights, such as -2" in refusal(kind(data), weights="w")


def spelled(pattern):
    return DATA.with_columns(text=pl.Series([pattern.format(1 + row % 20) for row in range(240)]))


@pytest.mark.parametrize("role", ["y", "d", "x", "z", "weights"])
@pytest.mark.parametrize("pattern", ["{},5", " {}", "{}%", "2024-01-{:02}"])
def test_numbers_and_dates_as_text_are_refused_in_every_role(kind, role, pattern):
    message = refusal(kind(spelled(pattern)), **{role: "text"})
    assert f"Column 'text' is text that holds {'dates' if '-' in pattern else 'numbers'}" in message
    assert repr(pattern.format(1)) in message or repr(pattern.format(10)) in message
    assert ("or to a category" in message) == (role not in ("y", "weights"))


@pytest.mark.parametrize(
    "pattern",
    [
        *("{}", "${}.00", "{} €", "{},000.5", "{}\u00a0000,5", "({})", "−{}", "{}-", "{}e3", "'{}", '="00{}"'),
        *("{} kg", "{}.5k", "${}M", "{}/01/2024", "{}.1.24", "{} Jan 2024", "Jan-{:02}", "March 20{:02}"),
        *("Monday, January {}, 2024", "2024-01-05T{:02}:30:00Z", "{}:30 PM"),
    ],
)
def test_every_spelling_of_a_number_or_date_is_recognised(pattern):
    assert "read wrongly upstream" in refusal(spelled(pattern), x="text")


@pytest.mark.parametrize("mark", ["NA", "n/a", ".", "#DIV/0!", "refused"])
def test_numbers_with_a_mark_among_them_show_the_mark(kind, mark):
    assert f"beside {mark!r}" in refusal(kind(spelled("{}").with_columns(put("text", mark, [9]))), x="text")


def test_pandas_objects_that_mix_numbers_and_text():
    frame = DATA.to_pandas().assign(a=pd.Series(["NA", *DATA["a"][1:]], dtype=object))
    assert "beside 'NA'" in refusal(frame)


def test_the_advice_on_numbers_as_text_works(kind):
    data, numbers = spelled("{}"), DATA.with_columns(text=1 + col("id") % 20)
    assert_same(fit(kind(data.with_columns(col("text").cast(pl.Int64))), x="text"), fit(numbers, x="text"))
    as_category = fit(kind(data.with_columns(col("text").cast(pl.Categorical))), x="text", method="ols")
    assert_same(as_category, fit(spelled("level {}"), x="text", method="ols"))


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical], ids=str)
def test_a_text_control_that_is_an_id(kind, dtype):
    data = DATA.with_columns(customer=pl.format("c{}", col("id") % 230).cast(dtype))
    message = refusal(kind(data), x=["a", "customer"])
    assert "'customer' has 230 levels in 240 rows" in message
    assert "key=, cluster= or absorb=" in message


@pytest.mark.parametrize("twin", ["Yes", "yes ", " YES", "yes\u00a0", "\ufeffyes"])
@pytest.mark.parametrize("role", ["d", "x", "by"])
def test_labels_that_differ_only_in_case_or_spaces(kind, twin, role):
    data = DATA.with_columns(col("t").replace_strict({0: "no", 1: "yes"})).with_columns(put("t", twin, [0]))
    message = refusal(kind(data), **{role: "t"})
    assert "differ only in case or spaces" in message
    assert repr(twin) in message


def test_a_treatment_label_that_may_mean_missing(kind):
    data = DATA.with_columns(col("t").replace_strict({0: "no", 1: "yes"})).with_columns(put("t", "NA", range(30)))
    assert "'t' has the label 'NA'. If it means missing, make it null" in refusal(kind(data), d="t", reference="no")


@pytest.mark.parametrize("estimand", ["ate", "att", "late"])
def test_no_overlap(kind, estimand):
    data = DATA.with_columns(t=col("a") > 0).with_columns(taken=col("t") & (noise() > -1))
    roles = {"d": "taken", "z": "t"} if estimand == "late" else {"d": "t"}
    assert "No overlap in 't'" in refusal(kind(data), estimand=estimand, **roles)


def test_weights_reach_a_learner_or_it_is_refused(kind):
    data = DATA.with_columns(w=noise().exp().clip(0.3, 3))
    for learner in (KNeighborsRegressor(), make_pipeline(StandardScaler(), KNeighborsRegressor())):
        assert "KNeighborsRegressor cannot take weights" in refusal(kind(data), weights="w", learner=learner)
    options = {"weights": "w", "folds": 2, "vcov": "HC2"}  # the default also looks for curves that a pipeline missed
    expected = fit(data, learner="ols", **options)
    search = GridSearchCV(LinearRegression(), {"fit_intercept": [True]}, cv=2)
    for learner in (make_pipeline(StandardScaler(), LinearRegression()), search):
        assert_same(fit(kind(data), learner=learner, **options), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "options", [{"method": "ols"}, {"absorb": "t", "cluster": []}, {"learner": LinearRegression()}], ids=str
)
def test_a_design_past_the_memory_limit_is_refused_before_it_is_allocated(kind, options):
    rows, limit = 40_000, 50e6
    frame = kind(clean(rows).with_columns(shop=pl.format("shop {}", col("id") % 15_000)))
    fit(DATA, **options)  # so that no import is counted
    tracemalloc.start()
    try:
        start = time.process_time()
        message = refusal(frame, x=["a", "shop"], memory_limit=limit, n_jobs=1, **options)
        seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "'shop' has 15,000 levels" in message
    assert "memory limit of 0.05 GB" in message
    assert peak < limit
    assert seconds < 5


def test_many_wide_groups_need_the_memory_of_one(kind):
    spare = pl.DataFrame(np.random.default_rng(2).normal(size=(6000, 30)), names(30))
    data = clean(6000).hstack(spare).with_columns(col("id") % 50)
    result = fit(kind(data), x=names(30), by="id", method="ols", memory_limit=500_000)
    assert polars_of(result)["estimate"].is_finite().sum() == 50


SPOILERS = {
    "Treatment 'd' is constant": [col("d") * 0],
    "is a copy of 'y'": [col("y").alias("a")],
    "fully explained": [(col("a") + col("b")).alias("d")],
    "infinite values": [put("b", np.inf, [0])],
    "negative weights": [put("w", -1.0, [0])],
    "is an id": [pl.format("c{}", "id").alias("region")],
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_in_a_group_the_same_cause_is_a_null_row_with_a_note(kind, cause):
    good = DATA.with_columns(w=1.0, group=pl.lit("good"))
    bad = good.with_columns(SPOILERS[cause], group=pl.lit("bad"))
    result, (message,) = warned(fit, kind(pl.concat([good, bad])), by="group", weights="w")
    failed = row(polars_of(result)[0])
    assert cause in failed["note"]
    assert failed["note"] == refusal(bad, weights="w")
    assert failed["note"] in message
    assert failed["estimate"] is None
    assert_same(polars_of(result)[1], fit(good, weights="w"))
