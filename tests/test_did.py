"""Differences in differences, against the numbers that `benchmarks.oracles.freeze_did` froze, and on messy panels."""

import datetime as dt
import json
import pickle
from pathlib import Path

import causaldata
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_no_interval, assert_same, quiet, row
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import dmlframe
from dmlframe import DMLError, DMLWarning
from dmlframe.equations import cell_learning
from dmlframe.estimands import DiD

FOLDER = Path(__file__).parent / "data"
DATA, THEIRS = pl.read_parquet(FOLDER / "did.parquet"), json.loads((FOLDER / "did.json").read_text())
X, CELLS = ["size", "price"], ["cohort", "period"]
YEAR, STORE, COHORT = pl.col("year"), pl.col("store"), pl.col("cohort")
# The estimand's options and the call's. As cross-sections, each cohort is a unit whose rows are independent.
CASES = {
    "not_yet": ({}, {}),
    "never": ({"comparison": "never"}, {}),
    "anticipation": ({"anticipation": 1}, {}),
    "weights": ({}, {"weights": "weight"}),
    "cross_sections": ({"unit": "cohort"}, {"cluster": []}),
}


def did(per=None, **options):
    return DiD(**{"unit": "store", "time": "year", "per": per} | options)


def fit(frame=DATA, per="event_time", x=None, **options):
    return dmlframe.fit(frame, "y", "d", x, estimand=did(per), **{"learner": "linear"} | options)


@pytest.mark.parametrize("case", CASES)
def test_without_controls_cells_and_averages_are_diff_diffs(case):
    own, options = CASES[case]
    analysis = DATA.dml.analyze("y", "d", estimand=did(**own), vcov="HC0", **options)
    for per, theirs in THEIRS[case].items():
        if case == "anticipation" and per in ("", "cohort"):
            continue  # diff-diff averages the periods of anticipation in with the treated ones
        found = analysis.tidy(per=per.split()).drop_nulls("std_error").select(*per.split(), "estimate", "std_error")
        assert_allclose(found.to_numpy(), sorted(theirs), rtol=1e-9)


@pytest.mark.parametrize("case", ["panel", "cross_sections"])
def test_with_controls_the_cells_are_doubleml_s(case):
    own, options = CASES.get(case, ({}, {}))
    textbook = {"learner": "linear", "folds": "fold", "score": "partialling_out", "vcov": "HC0"}
    found = DATA.dml.fit("y", "d", X, estimand=did(CELLS, **own), **textbook, **options)
    found = found.filter(pl.col("event_time") >= 0).select(*CELLS, "estimate", "std_error")
    assert_allclose(found.to_numpy(), THEIRS[f"DoubleML {case}"], rtol=1e-7)


SOME = DATA.filter(STORE % 5 == 0)  # few enough that fits are averaged over several splits
# The frame, the call's options, and whether some fit has no clear optimum and must be left to the learner.
SMALL = {
    "several splits": (SOME, {}, False),
    "least squares": (SOME, {"learner": "ols"}, False),
    "clusters and weights": (DATA.with_columns(chain=STORE // 6), {"cluster": "chain", "weights": "weight"}, False),
    "collinear": (DATA.with_columns(price=pl.format("kind {}", STORE % 3)), {}, False),
    "cross-sections of 0 and 1": (
        DATA.with_columns(y=pl.col("row") % 3 == 0),
        {"estimand": did(CELLS, unit="cohort"), "cluster": []},
        False,
    ),
    "one store stands out": (DATA.with_columns(price=STORE == 7), {}, True),
}


@pytest.mark.parametrize("case", SMALL)
def test_small_cells_fitted_together_equal_those_fitted_one_at_a_time(case, monkeypatch):
    (frame, options, hard), together, found = SMALL[case], cell_learning.fit_together, []
    options = {"estimand": did(CELLS), "learner": "linear"} | options
    monkeypatch.setattr(cell_learning, "fit_together", lambda *given: found.append(together(*given)) or found[-1])
    with quiet():
        fast = frame.dml.analyze("y", "d", X, n_jobs=1, **options)
        monkeypatch.setattr(cell_learning, "fit_together", lambda *given: None)
        slow = frame.dml.analyze("y", "d", X, **options)
    assert (None in found) == hard
    assert frame is not SOME or max(fit.splits for fits in found for fit in fits) > 1
    assert_frame_equal(fast.tidy(), slow.tidy(), rel_tol=1e-7)
    assert_frame_equal(fast.learners(), slow.learners(), rel_tol=1e-7)


def test_two_periods_give_welchs_standard_error_of_the_changes():
    frame = DATA.filter(YEAR.is_in([2, 3]))
    changes = frame.group_by("store").agg(pl.col("y").sort_by("year").diff().last(), pl.col("d").any())
    treated, others = (changes.filter(d=each)["y"] for each in (True, False))
    found = row(fit(frame, None))
    assert found["estimate"] == pytest.approx(treated.mean() - others.mean())
    assert found["statistic"] == pytest.approx(stats.ttest_ind(treated, others, equal_var=False).statistic, rel=0.005)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.sampled_from(["never", "not_yet"]), st.integers(0, 1))
def test_on_any_unbalanced_panel_the_cells_are_the_obvious_means(seed, comparison, anticipation):
    rng = np.random.default_rng(seed)
    start, y = rng.choice([2, 3, 5, 99], 60), rng.standard_normal((60, 6))
    y[rng.random(y.shape) < 0.15] = np.nan
    store, year = np.divmod(np.arange(y.size), 6)
    frame = pl.DataFrame({"store": store, "year": year, "y": y.ravel(), "d": year >= start[store]})
    estimand = did(CELLS, comparison=comparison, anticipation=anticipation)
    with pytest.warns(DMLWarning, match=f"Dropped {np.isnan(y).sum()} rows"):
        found = frame.sample(fraction=1, shuffle=True, seed=seed).dml.fit("y", "d", estimand=estimand)
    assert len(found) == 18
    for cohort, period, estimate in found.select(*CELLS, "estimate").rows():
        base = cohort - 1 - anticipation
        later = start > (90 if comparison == "never" else max(period, base) + anticipation)
        change = y[:, period] - y[:, base]
        assert estimate == pytest.approx(
            np.nanmean(change[start == cohort]) - np.nanmean(change[later & (start != cohort)])
        )


def test_another_average_needs_no_new_fit_and_survives_a_pickle():
    analysis = pickle.loads(pickle.dumps(DATA.dml.analyze("y", "d", X, estimand=did("cohort"), learner="linear")))
    for per in (None, "event_time", "period", CELLS):
        assert_frame_equal(analysis.tidy(per=per), fit(per=per, x=X))
    cells = (
        analysis.tidy(per=CELLS)
        .filter(period=5)
        .join(DATA.group_by("cohort").len(), "cohort")
        .filter(pl.col("event_time") >= 0)
    )
    mean = np.average(cells["estimate"], weights=cells["len"])
    assert row(analysis.tidy(per="period").filter(period=5))["estimate"] == pytest.approx(mean)
    with pytest.raises(DMLError, match="per= averages"):
        DATA.dml.analyze("y", "size", [], method="ols").tidy(per="cohort")


def test_the_reference_period_is_zero_with_no_error_and_no_warning():
    reference = DATA.dml.fit("y", "d", estimand=did("event_time", anticipation=1)).filter(event_time=-2)
    assert_no_interval(reference)
    assert (row(reference)["estimate"], row(reference)["note"]) == (0, None)


def test_the_pre_trend_test_sees_a_trend_that_the_controls_remove():
    frame = DATA.with_columns(pl.col("y") + 2 * YEAR * pl.col("size"))
    glance = frame.dml.analyze("y", "d", X, estimand=did(), method=["unadjusted", "dml2"], learner="linear").glance()
    raw, adjusted = glance["p_pre_trend"]
    assert raw < 0.01 and adjusted > 0.05
    assert glance["n_clusters"].to_list() == [300, 300]


TIMES = {
    "dates": pl.date(2000, 2 * YEAR, 1),
    "zoned times": pl.datetime(2000, YEAR, 1, time_zone="Europe/Paris"),
    "uneven years": YEAR.replace_strict({1: 1990, 2: 1991, 3: 1995, 4: 2004, 5: 2005}),
    "quarters": YEAR.replace_strict({1: 20093, 2: 20094, 3: 20101, 4: 20102, 5: 20103}),
    "fractions": YEAR / 4,
    "text": YEAR.replace_strict({1: "2009m9", 2: "2009m10", 3: "2009m11", 4: "2010m1", 5: "2010m2"}),
    "school years": pl.format("{}-0{}", YEAR + 2000, YEAR + 1),
    "years as text": (YEAR + 2000).cast(str),
    "ordered": YEAR.replace_strict(dict(enumerate("ECDAB", 1)), return_dtype=pl.Enum(list("ECDAB"))),
}


@pytest.mark.parametrize("kind", TIMES)
def test_event_time_counts_periods_however_they_are_coded(kind):
    frame = DATA.with_columns(year=TIMES[kind])
    found, plain = fit(frame, CELLS), fit(per=CELLS)
    assert_same(found, plain)
    assert found["event_time"].equals(plain["event_time"])
    assert set(found["period"]) == set(frame["year"])


@pytest.mark.parametrize("source", ["pandas", "index", "pyarrow", "lazy", "duckdb"])
def test_every_source_gives_the_same_answer(source):
    frames = {
        "pandas": lambda: DATA.to_pandas().assign(
            year=lambda each: pd.PeriodIndex((each.year + 2000).astype(str), freq="Y")
        ),
        "index": lambda: DATA.to_pandas().set_index(["store", "year"]),
        "pyarrow": DATA.to_arrow,
        "lazy": DATA.lazy,
        "duckdb": lambda: pytest.importorskip("duckdb").from_arrow(DATA.to_arrow()),
    }
    found = fit(frames[source](), x=X)
    found = found.collect() if source == "lazy" else found.pl() if source == "duckdb" else pl.DataFrame(found)
    assert_same(found, fit(x=X))


@pytest.mark.parametrize("case", ["not_yet", "cross_sections"])
def test_the_invariants_hold(case):
    own, options = CASES[case]
    options = {"y": "y", "d": "d", "x": X, "estimand": did(**own), "learner": "lasso"} | options
    alone = DATA.dml.fit(**options)
    assert_same(DATA.reverse().dml.fit(**options | {"x": [*X[::-1], "year"]}, n_jobs=3), alone)
    short = DATA.filter(YEAR > 1).with_columns(copy=2, y=-pl.col("y"))
    for grouped in pl.concat([DATA.with_columns(copy=1), short]), pl.concat([short, DATA.with_columns(copy=1)]).lazy():
        assert_same(grouped.dml.fit(**options, by="copy").lazy().collect().filter(copy=1), alone)
    with quiet():
        both = DATA.with_columns(other=pl.when(STORE > 20).then("y")).dml.fit(**options | {"y": ["other", "y"]})
    assert_same(both.filter(outcome="y"), alone)
    if case == "not_yet":  # each unit's and each period's level cancels
        assert_same(DATA.with_columns(pl.col("y") + STORE**2 + 9 * YEAR).dml.fit(**options), alone, rtol=1e-6)


def test_it_stands_beside_another_estimand_that_controls_for_the_time():
    options = {"y": "y", "d": "d", "x": [*X, "year"], "learner": "linear", "cluster": "store"}
    with quiet():
        both = DATA.dml.fit(**options, estimand=["coef", did()])
        assert_same(both, pl.concat([DATA.dml.fit(**options), fit(per=None, x=X)]))


def test_units_without_a_period_before_are_counted_and_left_out():
    always, late = STORE < 7, STORE.is_between(7, 10)
    frame = DATA.with_columns(pl.col("d") | always | late).filter(~late | (YEAR > 2))
    found = fit(frame, None)
    assert_same(found, fit(DATA.filter(STORE > 10), None))
    assert "7 of 300 units are treated from the start" in row(found)["note"]
    assert "4 of 300 units enter late and already treated" in row(found)["note"]


def test_with_nobody_never_treated_the_last_cohort_is_only_compared_with():
    frame = DATA.filter(COHORT > 0)
    found = fit(frame, None)
    assert row(found)["estimate"] == pytest.approx(row(fit(frame.filter(YEAR < 5), None))["estimate"])
    assert "3 of 6 pairs" in row(found)["note"]


def test_a_control_that_one_cohort_lacks_in_one_period_loses_no_cell():
    def without(year):
        return fit(DATA.with_columns(pl.when((COHORT != 4) | year.not_()).then("size")), CELLS, ["size"], folds="fold")

    whole = fit(per=CELLS, x=["size"], folds="fold")
    assert_same(without(YEAR == 5), whole)
    assert_same(found := without(YEAR == 3), whole)
    assert "compared on its values of 2" in found.filter(cohort=4)["note"][0]
    with pytest.warns(DMLWarning, match="'size' is all but missing for the cohort of '4'"):
        assert_same(without(YEAR > 0).filter(cohort=4), fit(per=CELLS).filter(cohort=4))


def test_a_control_that_most_units_lack_is_still_adjusted_for():
    kept, options = STORE % 5 < 2, {"per": None, "x": ["size"], "folds": "fold"}
    with pytest.warns(DMLWarning, match="Up to 180 units lack a control"):
        found = fit(DATA.with_columns(pl.when(kept).then("size")), **options)
    assert row(found)["estimate"] == pytest.approx(row(fit(DATA.filter(kept), **options))["estimate"])
    with pytest.raises(DMLError, match="fill it in"):
        fit(DATA.with_columns(pl.when(YEAR == 5).then("size")), **options)


def test_the_mean_effect_is_over_the_treated_rows_that_there_are():
    frame = DATA.filter((YEAR < 5) | (STORE % 6 == 0)).with_columns(y=pl.col("d") * YEAR**2)
    assert row(fit(frame, None))["estimate"] == pytest.approx(frame.filter("d")["y"].mean())


def test_a_units_level_does_not_pass_for_an_effect_when_its_rows_multiply():
    frame = DATA.with_columns(pl.col("y") + 10 * (STORE % 2))
    many = frame.select(pl.all().repeat_by(pl.when("d", STORE % 2 == 1).then(20).otherwise(2)).explode())
    found = fit(many, CELLS)
    assert_allclose(found["estimate"], fit(frame, CELLS)["estimate"], atol=1e-9)
    assert "each keeps its share" in found["note"][-1]


def test_in_cross_sections_the_effect_is_on_the_treated_rows_although_their_controls_drift():
    rng, n = np.random.default_rng(0), 4000
    group, year = rng.integers(2, size=(2, n))
    x = rng.standard_normal(n) + (d := group * year)
    frame = pl.DataFrame({"store": group, "year": year, "d": d, "x": x, "y": x + d * (1 + x) + rng.normal(0, 0.1, n)})
    found = row(fit(frame, None, ["x"], cluster=[]))
    assert found["estimate"] == pytest.approx(1 + x[d == 1].mean(), abs=0.03)


def test_anticipation_bridges_a_dropped_year_of_transition():
    frame = DATA.filter(YEAR != COHORT, COHORT != 5)
    with pytest.raises(DMLError, match="anticipation= allows"):
        fit(frame)
    found = frame.dml.fit("y", "d", estimand=did(CELLS, comparison="never", anticipation=1)).filter(period=5)
    whole = DATA.dml.fit("y", "d", estimand=did(CELLS, comparison="never")).filter(COHORT < 5, period=5)
    assert_same(found, whole)


def test_a_mistyped_time_makes_no_period():
    stray = pl.col("row") == DATA.filter(cohort=0, year=2)["row"][0]
    with pytest.warns(DMLWarning, match="nearly empty periods of 'year', which are not counted: '2.1'"):
        found = fit(DATA.with_columns(year=YEAR + 0.1 * stray))
    assert_same(found, fit(DATA.filter(~stray)))


@pytest.mark.parametrize("control", [pl.col("size") + 20 * (COHORT == 3), pl.format("kind {}", COHORT + STORE % 3)])
def test_a_tiny_cohort_unlike_all_the_others_gets_no_interval(control):
    frame = DATA.filter((COHORT == 0) | (COHORT == 3) & (STORE < 20)).with_columns(size=control)
    with pytest.warns(DMLWarning, match="none of the units that it is compared with is like it in 'size'"):
        assert_no_interval(fit(frame, None, ["size"]))


def test_a_control_that_is_collinear_in_one_cell_changes_nothing_there():
    frame = DATA.with_columns(twin=pl.when(YEAR == 2).then(2 * pl.col("size") + 1).otherwise("price"))
    found, plain = (fit(frame, CELLS, x).filter(cohort=3) for x in (["size", "twin"], ["size"]))
    assert_same(found, plain, rtol=1e-5)


def test_a_cohort_with_no_counterparts_gets_no_interval():
    with pytest.warns(DMLWarning, match="Cohort of 3: No overlap"):
        found = fit(DATA.with_columns(pl.col("size") + 20 * (COHORT == 3)), "cohort", X)
    assert found["std_error"].is_null().to_list() == [True, False, False]


def test_clusters_above_the_unit_count_copies_once():
    copies = pl.concat([DATA.with_columns(store=STORE + 1000 * each, chain=STORE) for each in range(3)])
    assert_same(fit(copies, cluster="chain"), fit())


def test_one_treated_unit_gets_the_exact_interval_of_a_new_observation():
    frame = DATA.filter(YEAR.is_in([2, 3]), (COHORT != 3) | (DATA.filter(cohort=3)["store"][0] == STORE))
    changes = frame.group_by("store").agg(pl.col("y").sort_by("year").diff().last(), pl.col("d").any())
    exact = stats.ttest_ind(*(changes.filter(d=each)["y"] for each in (True, False)))
    assert row(fit(frame, None))["p_value"] == pytest.approx(exact.pvalue)


def test_castle_gives_an_event_study_and_its_chart():
    pytest.importorskip("altair")
    castle = causaldata.castle.load_pandas().data
    analysis = dmlframe.analyze(castle, "l_homicide", "post", estimand=DiD("sid", "year", "event_time"))
    found, band = (analysis.tidy(joint=joint).set_index("event_time").drop(-1) for joint in (False, True))
    assert found.std_error.notna().all() and (band.conf_low < found.conf_low).all()
    assert found.std_error[4] > 3 * found.std_error[3]  # one state, against fourteen
    for joint, mark in (False, "rule"), (True, "area"):
        chart = dmlframe.plot(analysis.tidy(joint=joint)).to_dict(validate=False)
        (records,) = chart["datasets"].values()
        assert chart["layer"][2]["mark"]["type"] == mark
        assert [each["time"] for each in records if each.get("reference") == 0] == [-1]
        assert {(each["time"] < 0, each["side"]) for each in records if "time" in each} == {
            (True, "Before treatment"),
            (False, "After treatment"),
        }


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"d": pl.col("d") & ((YEAR < 5) | (STORE > 50))}, {}, "switches off again.*cum_max"),
        ({"d": COHORT}, {}, "first treated period, pass d="),
        ({"d": COHORT.cast(pl.Float64).replace(0, np.inf)}, {}, "first treated period, pass d="),
        ({"d": pl.when(COHORT > 0).then(dt.date(2000, 1, 1))}, {}, "never changes|type Date"),
        ({"d": COHORT > 0}, {}, "marks the treated group"),
        ({"d": pl.col("d") * YEAR}, {}, "more than two values"),
        ({"d": YEAR > 3}, {}, "all are treated at once"),
        ({"store": STORE % 3}, {}, "differs between rows of the same"),
        ({"year": pl.when(pl.col("row") == 0).then(2).otherwise(YEAR)}, {}, "Drop the duplicates"),
        ({"year": YEAR.replace_strict(dict(enumerate("ECDAB", 1)))}, {}, "order of the labels"),
        ({"y": pl.when(STORE < 9).then(-9999).otherwise("y")}, {}, "wild value -9999"),
        ({"d": pl.col("d") | (YEAR == 5)}, {"estimand": did(comparison="never")}, "none is never treated"),
        ({}, {"cluster": "year"}, "must hold whole units"),
        ({"fold": YEAR}, {"folds": "fold"}, "with_folds"),
        ({}, {"absorb": "store"}, "Leave out absorb="),
        ({}, {"method": "ols"}, "Use 'dml2'"),
        ({}, {"estimand": "did"}, r"DiD\(unit=\.\.\., time=\.\.\.\)"),
        ({}, {"estimand": did(time="yaer")}, "Did you mean 'year'"),
        ({}, {"memory_limit": 1e5}, "longer periods"),
    ],
)
def test_what_is_no_difference_in_differences_is_refused(change, options, message):
    with pytest.raises(DMLError, match=message):
        DATA.with_columns(**change).dml.fit("y", "d", **{"estimand": did()} | options)


def test_the_remedy_for_a_first_treated_year_works():
    with pytest.raises(DMLError) as caught:
        DATA.dml.fit("y", "cohort", estimand=did())
    remedy = eval(str(caught.value).partition("pass d=")[2].partition(". If")[0])
    assert_same(DATA.dml.fit("y", remedy, estimand=did()), fit(per=None))


def test_later_questions_are_answered_or_refused_by_name():
    analysis = DATA.dml.analyze("y", "d", X, estimand=did(), learner="lasso", repeats=2)
    assert "size" in analysis.selected()["control"]
    assert len(analysis.learners()) and len(analysis.splits())
    for ask in (analysis.sensitivity, lambda: analysis.group_effects("fold"), lambda: analysis.policy("size")):
        with pytest.raises(DMLError, match="estimand='did'"):
            ask()
    for chart in (analysis.plot_overlap, analysis.plot_residuals):
        with pytest.raises(DMLError):
            chart()
