"""Regression discontinuity, against rdrobust's frozen numbers, least squares, and simulated truths."""

import datetime as dt
import pickle

import duckdb
import numpy as np
import polars as pl
import pytest
from helpers import assert_no_interval, assert_same, polars_of, quiet, row
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import dmlframe
from dmlframe import DMLError, DMLWarning
from dmlframe.equations.local_polynomial import Side
from dmlframe.estimands import RD

X = ["x1", "x2"]
FUZZY = {"y": "y_fuzzy", "d": "taken"}
TEXTBOOK = {"score": "partialling_out"}
SCORE, POINTS, ABOVE = pl.col("score"), pl.col("points"), pl.col("above")


def scores(seed=0, rows=2000):
    """A curved outcome, on which the treatment has an effect of 1."""
    rng = np.random.default_rng(seed)
    score, luck = 2 * rng.beta(2, 4, rows) - 1, rng.standard_normal(rows)
    school, x1, x2 = rng.integers(60, size=rows), *rng.standard_normal((2, rows))
    above = score >= 0
    taken = rng.random(rows) < np.where(above, 0.85, 0.1)
    rest = np.sin(3 * score) + np.where(above, -2, 1) * score**2 + 0.3 * (x1 + luck + rng.standard_normal(60)[school])
    columns = {"score": score, "points": np.floor(40 * score), "above": above, "taken": taken, "x1": x1, "x2": x2}
    columns |= {"school": school, "room": 2 * school + above, "w": rng.uniform(0.3, 3, rows)}
    return pl.DataFrame(columns | {"y": above + rest, "y_fuzzy": taken + rest})


DATA = scores()


def analyze(frame=DATA, y="y", d="above", x=None, running="score", cutoff=0, bandwidth=None, **options):
    return dmlframe.analyze(frame, y, d, x, estimand=RD(running, cutoff, bandwidth), **{"learner": "lasso"} | options)


def fit(*frame, **options):
    return analyze(*frame, **options).tidy()


# From rdrobust 2.1.1 on DATA: h, b, the robust row's estimate and error, and the rows within h on each side. It ran
# with its defaults, but for `vce` where a `vcov` is named (cr1 with clusters) and `sharpbw=True` in fuzzy designs.
RDROBUST = [
    ({}, [0.22032009, 0.33644731, 1.0922727, 0.11059933, 337, 207]),
    ({"weights": "w"}, [0.21937129, 0.33071984, 1.0525567, 0.12689366, 337, 206]),
    ({"bandwidth": 0.3}, [0.3, 0.3, 1.0936635, 0.11450337, 498, 267]),
    (TEXTBOOK | {"running": "points"}, [8.6891549, 13.4955, 1.090758, 0.10729658, 299, 211]),
    (FUZZY, [0.20748685, 0.33018874, 1.1267191, 0.15843603, 313, 201]),
    (FUZZY | {"weights": "w", "bandwidth": 0.5}, [0.5, 0.5, 1.0627366, 0.14823899, 903, 353]),
    ({"vcov": "HC0"}, [0.21573457, 0.33092199, 1.0910812, 0.10817049, 327, 205]),
    ({"vcov": "HC1"}, [0.21610284, 0.331607, 1.0911535, 0.10856541, 328, 205]),
    ({"vcov": "HC2"}, [0.21639533, 0.33208111, 1.0912046, 0.10911765, 328, 205]),
    ({"vcov": "HC3", "weights": "w"}, [0.21473486, 0.32410755, 1.0528523, 0.12487318, 325, 204]),
    ({"cluster": "room", "vcov": "HC1"}, [0.23528452, 0.33934184, 1.0940938, 0.11251864, 372, 223]),
    (
        FUZZY | {"cluster": "room", "vcov": "HC1", "weights": "w"},
        [0.21012937, 0.31971544, 1.077269, 0.18634257, 318, 202],
    ),
]


@pytest.mark.parametrize(("options", "expected"), RDROBUST)
def test_it_equals_rdrobust(options, expected):
    analysis = analyze(**options)
    found = row(analysis.tidy()) | row(analysis.glance())
    names = "bandwidth", "bias_bandwidth", "estimate", "std_error", "n_below", "n_above"
    assert [found[name] for name in names] == pytest.approx(expected, rel=1e-6)
    assert found["n_obs"] == found["n_below"] + found["n_above"]
    assert found["statistic"] == pytest.approx(found["estimate"] / found["std_error"])


def local_jump(frame, running, bandwidth, order):
    """The jump between two weighted polynomials, by NumPy."""
    limits = []
    for side in (frame.filter(~ABOVE), frame.filter(ABOVE)):
        kernel = np.maximum(1 - np.abs(side[running].to_numpy()) / bandwidth, 0)
        limits.append(np.polyfit(side[running], side["y"], order, w=np.sqrt(kernel))[-1])
    return limits[1] - limits[0]


def test_a_running_variable_in_heaps_gets_a_local_quartic():
    analysis = analyze(running="points")
    found = row(analysis.tidy())
    assert "local quartic" in found["note"]
    assert found["estimate"] == pytest.approx(local_jump(DATA, "points", analysis.glance()["bandwidth"][0], 4))


def test_the_error_allows_for_the_bias_that_a_wide_bandwidth_leaves():
    frame = DATA.with_columns(y=pl.col("y") + 30 * SCORE**3)
    found, textbook = (row(fit(frame, bandwidth=0.8, **options)) for options in ({}, TEXTBOOK))
    parabola, cubic = (local_jump(frame, "score", 0.8, order) for order in (2, 3))
    assert found["estimate"] == textbook["estimate"] == pytest.approx(parabola)
    assert found["std_error"] == pytest.approx(np.hypot(textbook["std_error"], cubic - parabola))
    assert found["conf_low"] < 1 < found["conf_high"]
    assert not textbook["conf_low"] < 1 < textbook["conf_high"]


def test_clusters_that_span_the_cutoff_count_their_covariance():
    """With one bandwidth, the estimate is a coefficient of one regression on two parabolas."""
    near = DATA.filter(SCORE.abs() < 0.5)
    score, above, y, school = (near[name].to_numpy() for name in ("score", "above", "y", "school"))
    root = np.sqrt(1 - np.abs(score) / 0.5)
    columns = np.column_stack([side * score**power * root for side in (above, 1) for power in range(3)])
    loadings = np.linalg.pinv(columns)
    error = np.linalg.norm(np.bincount(school, loadings[0] * (y * root - columns @ (loadings @ (y * root)))))
    assert row(fit(bandwidth=0.5, cluster="school", vcov="HC0"))["std_error"] == pytest.approx(error)


@settings(max_examples=40)
@given(st.lists(st.integers(0, 25), min_size=5, max_size=40), st.integers(0, 25))
def test_neighbours_are_the_three_nearest_rows_and_their_ties(distances, reach):
    distance = np.sort(distances).astype(float)
    side = Side("above", np.arange(len(distance)), distance, np.ones(len(distance)), None, "auto")
    near = distance[distance <= max(reach, distance[3])]
    values, expected = np.random.default_rng(reach).standard_normal(len(near)), []
    for place, value in enumerate(values):
        gaps, others = np.delete(np.abs(near - near[place]), place), np.delete(values, place)
        chosen = others[gaps <= np.sort(gaps)[2]]
        expected.append((value - chosen.mean()) * np.sqrt(len(chosen) / (len(chosen) + 1)))
    np.testing.assert_allclose(side.neighbour_residuals(values), expected, atol=1e-12)


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([-1e6, -1.0, 1e-4]), st.sampled_from(["score", "points"]), st.booleans())
def test_order_units_and_sides_change_nothing(seed, scale, running, fuzzy):
    frame, options = scores(seed, 1500), {"x": X, "running": running, "weights": "w"} | (FUZZY if fuzzy else {})
    # Folds are dealt arm by arm, so they are given where the arms swap.
    frame, options = frame.with_columns(fold=pl.int_range(1500) % 4), options | {"folds": "fold", "learner": "ols"}
    outcome, treatment = pl.col("y", "y_fuzzy"), pl.col("above", "taken")
    changed = frame.reverse().with_columns((pl.col(running) + 2) * scale, -outcome + 7, ~treatment)
    with quiet():
        assert_same(fit(frame, **options), fit(changed, cutoff=2 * scale, **options), rtol=1e-5)


def test_equal_controls_and_outcomes_leave_the_folds_free_of_row_order():
    frame = DATA.with_columns(pl.col("y") > 0.3, pl.col(X) > 0)
    assert_same(fit(frame, x=X), fit(frame.reverse(), x=X))


def test_groups_outcomes_and_methods_equal_themselves_alone():
    frame = pl.concat([DATA.with_columns(g=0), DATA.filter(~ABOVE).with_columns(g=1), scores(1).with_columns(g=2)])
    with quiet():
        found = fit(frame, y=["y_fuzzy", "y"], x=X, by="g", method="all", repeats=2).filter(outcome="y")
    assert_same(found.filter(g=0, method="dml2"), fit(x=X, repeats=2))
    assert_same(found.filter(g=0, method="unadjusted"), fit())
    assert found.filter(g=1)["estimate"].is_null().all()


def test_every_kind_of_frame_and_expression_agrees():
    expected, table = fit(x=X), DATA.to_arrow()
    assert_same(fit(DATA.to_pandas(), x=X), expected)
    assert_same(pl.from_arrow(fit(table, x=X)), expected)
    assert_same(fit(DATA.lazy(), x=X).collect(), expected)
    assert_same(fit(duckdb.from_arrow(table), x=X).pl(), expected)
    assert_same(fit(d=(SCORE >= 0).alias("passed"), x=X, running=100 * SCORE + 50, cutoff=50), expected)


def test_more_rows_than_a_batch():
    frame = scores(rows=40_000)
    found = fit(frame, x=X)
    assert_same(found, fit(frame.reverse(), x=X))
    assert abs(found["estimate"][0] - 1) < 3 * found["std_error"][0] < 0.1


def test_dates_are_days(kind):
    start, expected = dt.date(2020, 3, 1), fit(running="points", bandwidth=12)
    frame = DATA.with_columns(day=pl.lit(start) + pl.duration(days=POINTS.cast(pl.Int64)))
    zoned = frame.with_columns(pl.col("day").cast(pl.Datetime("ns")).dt.replace_time_zone("Asia/Tokyo"))
    assert_same(fit(kind(frame), running="day", cutoff=np.datetime64(start), bandwidth=12), expected)
    assert_same(fit(kind(zoned), running="day", cutoff=start, bandwidth=dt.timedelta(days=12)), expected)
    with pytest.raises(DMLError, match="cutoff= must be a date"):
        fit(kind(frame), running="day")


def test_rows_at_the_cutoff_join_the_side_that_is_treated_as_they_are():
    mirrored = DATA.with_columns(points=(0.1 - POINTS / 10).cast(pl.Float32))
    found = fit(mirrored, running="points", cutoff=0.1, bandwidth=1.25, **TEXTBOOK)
    assert "count as below it" in found["note"][0]
    assert_same(found, fit(running="points", bandwidth=12.5, **TEXTBOOK), rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"learner": "auto"}, {"learner": "boosting", "cluster": "school"}, FUZZY | {"learner_d": LogisticRegression()}],
)
def test_good_controls_shorten_the_interval(options):
    frame = DATA.with_columns(pl.col("y", "y_fuzzy") + 2 * pl.col("x2"))
    plain, adjusted = fit(frame, x=X, method=["unadjusted", "dml2"], **options).to_dicts()
    assert adjusted["std_error"] < 0.5 * plain["std_error"]
    assert abs(adjusted["estimate"] - 1) < 3 * adjusted["std_error"]


def test_controls_cost_no_rows_and_make_no_units():
    """One is often missing, one has thin levels, and two are the running variable or follow from it."""
    frame = DATA.with_columns(
        x1=pl.when(pl.col("x2") < 1).then("x1"), shop=pl.format("shop {}", pl.int_range(2000) % 700), square=SCORE**2
    )
    found = row(analyze(frame, x=["x1", "shop", "score", "square"]).glance())
    assert (found["n_dropped"], found["n_clusters"]) == (0, None)
    assert_same(fit(x="score"), fit())


def test_a_control_that_the_treatment_moves_is_left_out():
    with pytest.warns(DMLWarning, match="jump at the cutoff were left out: 'x1'"):
        found = fit(DATA.with_columns(pl.col("x1") + 3 * ABOVE), x="x1")
    assert_same(found, fit())


@pytest.mark.parametrize(("uptake", "rows"), [((0.1, 0.8), 1500), ((0.4, 0.5), 1000)])
def test_intervals_cover_however_weak_the_first_stage(uptake, rows):
    rng, groups = np.random.default_rng(0), 100
    score, reluctance = rng.uniform(-1, 1, groups * rows), rng.random(groups * rows)
    taken = reluctance < np.where(score < 0, *uptake)
    y = taken + np.sin(2 * score) + 3 * reluctance + 0.3 * rng.standard_normal(len(score))
    frame = pl.DataFrame({"y": y, "above": taken, "score": score, "g": np.arange(len(score)) % groups})
    with quiet():
        found = frame.dml.fit("y", "above", estimand=RD("score"), by="g")
    assert ((found["conf_low"] < 1) & (found["conf_high"] > 1)).mean() >= 0.89
    assert ((found["interval"] == "anderson_rubin").mean() > 0.9) == (uptake == (0.4, 0.5))


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (DATA, {"cutoff": 5}, "no rows above it: 'score' runs from"),
        (DATA, {"cutoff": 0.05}, "does not jump at the cutoff 0.05, but between"),
        (DATA, {"cutoff": dt.date(2020, 1, 1)}, "cutoff= must be a number"),
        (DATA, {"cutoff": "0"}, "cutoff= must be one number"),
        (DATA, {"bandwidth": -1}, "bandwidth= must be"),
        (DATA, {"bandwidth": dt.timedelta(1)}, "bandwidth= must be a number,"),
        (DATA, {"running": "points", "bandwidth": 2}, "too few distinct values below the cutoff within bandwidth=2"),
        (DATA, {"running": (4 * SCORE).floor()}, "too few distinct values below the cutoff: 4.*Pass a bandwidth="),
        (DATA, {"running": SCORE.floor()}, "too few distinct values below the cutoff: 1"),
        (DATA.filter(SCORE < 0.005), {}, "Too few rows lie above the cutoff"),
        (DATA.with_columns(above=SCORE.abs() > 0.6), {}, "'above' does not jump"),
        (DATA, {"d": (ABOVE + pl.col("taken")).cast(pl.String).cast(pl.Categorical)}, "two arms"),
        (DATA, {"absorb": "school"}, "no absorb="),
        (DATA, {"z": "taken"}, "no instrument"),
        (DATA, {"propensity": 0.5}, "no propensity="),
        (DATA, {"method": "dml1"}, "takes method='dml2' or 'unadjusted'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals(frame, options, message):
    with pytest.raises(DMLError, match=message):
        fit(frame, **options)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (DATA[:300], {"bandwidth": 0.04}, "Too few rows lie"),
        (DATA, {"cluster": (10 * SCORE).floor().alias("band"), "bandwidth": 0.25}, "Too few clusters lie"),
        (DATA.with_columns(y=SCORE > 0.7), {}, "varies on neither side"),
    ],
    ids=["rows", "clusters", "outcome"],
)
def test_too_little_near_the_cutoff_gives_no_interval(frame, options, message):
    with pytest.warns(DMLWarning, match=message):
        assert_no_interval(fit(frame, **options))


def test_later_questions_answer_or_refuse():
    analysis = pickle.loads(pickle.dumps(analyze(x=X)))
    assert "x1" in analysis.selected()["control"]
    assert analysis.splits()["estimate"][0] == analysis.tidy()["estimate"][0]
    assert "Running variable: score" in repr(analysis)
    for ask in (analysis.group_effects, analysis.cate, analysis.policy):
        with pytest.raises(DMLError, match="fit groups with by="):
            ask("x1")
    with pytest.raises(DMLError, match="sensitivity does not apply"):
        analysis.sensitivity()
    with pytest.raises(DMLError, match="needs a fit with estimand="):
        DATA.dml.analyze("y", "taken", X, method="ols").plot_discontinuity()


def test_the_chart_shows_the_estimate_as_its_gap(kind):
    analysis = analyze(kind(DATA), x=X, running="score")
    records = analysis.plot_discontinuity(bins=8).data["values"]
    below, above = (each["curve"] for each in records if "curve" in each and each["x"] == 0)
    assert above - below == pytest.approx(polars_of(analysis.tidy())["estimate"][0])
    assert sum("y" in each for each in records) == 16
    assert {each["panel"] for each in analyze(**FUZZY).plot_discontinuity().data["values"]} == {"y_fuzzy", "taken"}


def test_rows_that_share_a_running_value_and_a_shock_get_about_the_clustered_error():
    rng, school = np.random.default_rng(0), np.arange(1000).repeat(6)
    score, shock = rng.standard_normal((2, 1000))[:, school]
    frame = pl.DataFrame({"r": score, "d": score >= 0, "noise": rng.standard_normal(6000), "school": school})
    errors = [
        frame.with_columns(y=pl.col("noise") + size * shock).dml.fit("y", "d", estimand=RD("r", 0, 0.8), **options)
        for size in (1, 0)
        for options in ({}, {"cluster": "school"})
    ]
    errors = np.array([each["std_error"][0] for each in errors])
    assert errors[::2] == pytest.approx(errors[1::2], rel=0.3)


def test_in_a_fuzzy_design_chance_seldom_moves_the_rows_at_the_cutoff():
    moved = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        score = rng.normal(0, 100, 5000).round()
        d = rng.random(5000) < 0.3 + 0.3 * (score >= 0)
        frame = pl.DataFrame({"r": score, "d": d, "y": d + rng.standard_normal(5000)})
        with quiet():
            moved += "count as below" in (frame.dml.fit("y", "d", estimand=RD("r"))["note"][0] or "")
    assert moved <= 2
