"""`balance` and `predictions`, against slow and obvious versions."""

import pickle

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import polars_of, quiet
from polars.testing import assert_frame_equal
from pytest import approx
from reports import records

import dmlframe
from dmlframe import DMLError
from dmlframe.estimands import ATE, RD, DiD
from dmlframe.learners import OLS

X, ROWS = ["x2", "g", "x1"], 900
NAMES = ["x2", "g[a]", "g[b]", "g[c]", "x1"]


@pytest.fixture(scope="module")
def data():
    rng, index = np.random.default_rng(0), np.arange(ROWS)
    x1, x2, noise = rng.standard_normal((3, ROWS))
    g, z = rng.choice(["a", "b", "c"], ROWS), rng.logistic(size=ROWS) < 0.5 * x2
    d = rng.logistic(size=ROWS) < 0.6 * x1 + 0.5 * (g == "a")
    arm = np.array(["p", "q", "r"])[(rng.gumbel(size=(3, ROWS)) + 0.4 * np.array([x1, x2, 0 * x1])).argmax(axis=0)]
    columns = {"x1": x1, "x2": x2 + 1e4, "g": g, "d": d, "z": z, "arm": arm, "taken": z & (rng.random(ROWS) < 0.7)}
    columns |= {"y": d + x1 + noise, "price": x1 + rng.standard_normal(ROWS), "w": rng.uniform(0.5, 2, ROWS)}
    return pl.DataFrame(columns | {"id": index + 1000, "part": index % 3, "site": index % 20, "half": index % 2})


def analyze(frame, y="y", d="d", x=X, **options):
    with quiet():
        return dmlframe.analyze(frame, y, d, x, **{"learner": "linear", "n_jobs": 1, **options})


def spelled(data):
    return np.column_stack([data["x2"], *(data["g"] == level for level in "abc"), data["x1"]])


def mean(values, weights):
    return np.average(values, axis=0, weights=weights)


def variance(values, weights):
    return mean((values - mean(values, weights)) ** 2, weights)


@pytest.mark.parametrize("estimand", ["ate", "att", "late", "coef", "mean"])
def test_differences_and_effective_sizes_follow_from_the_propensities(data, estimand):
    options = {"d": "taken", "z": "z"} if estimand == "late" else {}
    fit = analyze(data, estimand=estimand, weights="w", **options)
    found, chance = fit.balance().tail(5), fit.predictions()["propensity"].to_numpy()[-ROWS:]
    x, w, arm = spelled(data), data["w"].to_numpy(), data[options.get("z", "d")].to_numpy()
    other = np.ones(ROWS) if estimand == "mean" else ~arm
    tilts = {"att": (chance / (1 - chance), 1), "coef": (chance, 1 - chance), "mean": (1, 1 / chance)}
    first, second = tilts.get(estimand, (1 / (1 - chance), 1 / chance))
    spreads = variance(x, w * other), variance(x, w * arm)
    spread = np.sqrt({"att": spreads[1], "mean": spreads[0]}.get(estimand, sum(spreads) / 2))
    assert found["control"].to_list() == NAMES
    assert found["mean_arm"].to_numpy() == approx(mean(x, w * arm))
    assert found["before"].to_numpy() == approx((mean(x, w * arm) - mean(x, w * other)) / spread)
    first, second = w * other * first, w * arm * second
    assert found["after"].to_numpy() == approx((mean(x, second) - mean(x, first)) / spread, abs=1e-9)
    sizes = other.sum(), arm.sum(), *(each.sum() ** 2 / (each @ each) for each in (first, second))
    assert found.select("n_reference", "n_arm", "effective_reference", "effective_arm").row(0) == approx(sizes)


@pytest.mark.parametrize("options", [{}, {"absorb": "site"}, {"d": "price"}, {"d": "taken", "z": "z"}])
def test_least_squares_balances_exactly_and_no_adjustment_not_at_all(data, options):
    fit = analyze(data, method=["unadjusted", "ols"], weights="w", **options)
    raw, adjusted = fit.balance().partition_by("method")
    assert adjusted["after"].abs().max() < 1e-8 < 0.1 < adjusted["before"].abs().max()
    assert raw["after"].to_numpy() == approx(raw["before"].to_numpy(), abs=0.05 if "absorb" in options else 1e-9)


def test_a_continuous_treatment_gives_correlations(data):
    fit = analyze(data, d="price", repeats=3, learner="lasso")
    found, x, price = fit.balance(), spelled(data), data["price"].to_numpy()
    left = price - fit.predictions()["d_predicted"].to_numpy().reshape(3, ROWS)
    correlations = np.corrcoef([price, *left], x.T)[:4, 4:]
    assert set(found["measure"]) == {"correlation"}
    assert found["before"].to_numpy() == approx(correlations[0])
    assert found["after"].to_numpy() == approx(np.median(correlations[1:], axis=0))


def test_a_control_with_missing_values_is_compared_where_it_is_seen(data):
    frame = data.with_columns(x1=pl.when((pl.col("part") > 0) | pl.col("d")).then("x1"))
    found = analyze(frame, x=["x1"], estimand="ate", propensity=0.5).balance()
    first, second = (frame.filter(d=arm)["x1"] for arm in (False, True))
    assert found["control"].to_list() == ["x1", "x1[missing]"]
    assert found["before"][0] == approx(
        (second.mean() - first.mean()) / np.sqrt((first.var(ddof=0) + second.var(ddof=0)) / 2)
    )
    assert found["mean_reference"][1] == approx(first.is_null().mean())


@pytest.mark.parametrize(
    "options",
    [
        {"d": "arm", "reference": "p", "estimand": ["coef", "att", "mean"], "by": "half", "weights": "w"},
        {"estimand": "ate", "missing": "indicator"},
        {"d": "price", "x": ["x1", "thin"]},  # whose levels are absorbed, so that the stream is gathered
    ],
)
def test_a_stream_and_a_pickle_give_the_same_balance(data, options):
    frame = data.with_columns(thin=pl.format("level {}", pl.col("id") % 150), g=pl.when(pl.col("site") > 1).then("g"))
    fit, streamed = (analyze(each, key="id", **options) for each in (frame, frame.lazy()))
    assert_frame_equal(streamed.balance().collect(), fit.balance(), abs_tol=1e-8)
    assert_frame_equal(pickle.loads(pickle.dumps(fit)).balance(), fit.balance())
    assert data["x1"].to_numpy()[5].tobytes() not in pickle.dumps(streamed)
    with pytest.raises(DMLError, match="Collect"):
        streamed.predictions()


def test_groups_and_batches_are_kept_apart(data, monkeypatch):
    frame = data.with_columns(y=pl.when(pl.col("id") % 50 > 0).then("y"), d=pl.col("d") & (pl.col("part") > 0))
    alone = analyze(frame.filter(part=2), estimand="ate").balance()
    monkeypatch.setattr("dmlframe.effects.balance.BATCH_ROWS", 70)
    found = analyze(frame, estimand="ate", by="part").balance()
    assert_frame_equal(found.filter(part=2).drop("part"), alone)
    assert "constant" in found.filter(part=0)["note"].item()


def test_the_love_plot_shows_the_least_balanced_controls(data):
    fit = analyze(data, estimand="ate")
    table = fit.balance().sort(pl.col("before").abs(), descending=True)
    assert {each["control"]: each["end"] for each in records(fit.plot_balance(), "start")} == dict(
        table.select("control", "after").rows()
    )
    chart = fit.plot_balance(top=2)
    assert {each["control"] for each in records(chart, "start")} == set(table["control"][:2])
    assert "2 least balanced of 5" in chart.description
    with pytest.raises(DMLError, match="top="):
        fit.plot_balance(top=0)


def test_predictions_are_those_of_models_that_did_not_see_the_row(data):
    fit = analyze(data, estimand=["coef", "ate"], folds="part", learner=OLS(), score="partialling_out", clip=0.1)
    coef, ate = fit.predictions().partition_by("estimand")
    x, (y, d, fold) = spelled(data), (data[name].to_numpy().astype(float) for name in ("y", "d", "part"))

    def held_out(target, rows=True):
        fits = [sm.OLS(target[(fold != k) & rows], x[(fold != k) & rows]).fit().predict(x) for k in range(3)]
        return np.choose(fold.astype(int), fits)

    assert coef["fold"].to_list() == fold.tolist()
    assert coef["y_predicted"].to_numpy() == approx(held_out(y), abs=1e-6)
    assert coef["d_predicted"].to_numpy() == approx(held_out(d), abs=1e-6)
    first, second, chance = held_out(y, d == 0), held_out(y, d == 1), held_out(d)
    assert ate.select("y_reference", "y_arm", "propensity").to_numpy() == approx(np.c_[first, second, chance], abs=1e-6)
    chance = chance.clip(0.1, 0.9)
    signal = second - first + d * (y - second) / chance - (1 - d) * (y - first) / (1 - chance)
    assert ate["score"].to_numpy() == approx(signal, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"y": ["y", "price"], "d": "arm", "reference": "q", "estimand": ["coef", "ate", "att", "mean"], "by": "half"},
        {"d": "taken", "z": "z", "estimand": ["coef", "late"], "learner": ["linear", "lasso"]},
        {"d": ["d", "price"], "method": ["ols", "debiased_lasso", "dml2"], "learner": "lasso"},
        {"estimand": ["coef", ATE(sample=True)], "absorb": "site"},
    ],
)
def test_the_scores_average_to_the_estimate(data, options):
    fit = analyze(data, weights="w", **options)
    result, found = fit.tidy(), fit.predictions()
    found = found.with_columns(w=data["w"].gather(found["row"]))
    labels = result.columns[: result.columns.index("estimand") + 1]
    means = found.group_by(labels, maintain_order=True).agg(pl.col("score").dot("w") / pl.col("w").sum())
    assert means.select(labels).equals(result.select(labels))
    assert means["score"].to_numpy() == approx(result["estimate"].to_numpy())


def test_each_arm_has_its_own_propensity_and_model(data):
    found = analyze(data, d="arm", reference="p", estimand=["mean", "ate"]).predictions()
    p, q, r, first, _ = found.partition_by("estimand", "contrast")
    assert (p["propensity"] + q["propensity"] + r["propensity"]).to_numpy() == approx(1)
    assert first.select("y_reference", "propensity_reference").rows() == p.select("y_arm", "propensity").rows()
    assert first.select("y_arm", "propensity").rows() == q.select("y_arm", "propensity").rows()
    late = analyze(data, d="taken", z="z", estimand="late").predictions()
    assert (late["d_reference"].max(), late["d_arm"].mean()) == approx((0, 0.7), abs=0.05)


def test_rows_are_identified_in_every_kind_of_frame(data):
    frame = data.with_columns(y=pl.when(pl.col("id") % 7 > 0).then("y"))
    expected = analyze(frame, key="id", repeats=2, by="half").predictions()
    assert expected["id"].equals(frame["id"].gather(expected["row"]))
    assert len(expected) == 2 * frame["y"].count()
    indexed = frame.to_pandas().set_index(["g", "id"], drop=True)
    for given in (indexed, nw.from_native(indexed)):
        found = nw.to_native(analyze(given, key="id", repeats=2, by="half").predictions(), pass_through=True)
        pd.testing.assert_index_equal(found.index, indexed.index[found["row"]])
        assert polars_of(found)["score"].to_numpy() == approx(expected["score"].to_numpy())
    assert analyze(frame.to_arrow(), key="id", repeats=2, by="half").predictions()["row"].to_pylist() == list(
        expected["row"]
    )


def test_what_has_no_answer_is_refused_by_name(data):
    panel = data.with_columns(unit=pl.col("id") // 4, time=pl.col("id") % 4)
    panel = panel.with_columns(d=(pl.col("unit") % 2 == 0) & (pl.col("time") > 1))
    designs = {"rd": (data.with_columns(d=pl.col("x1") > 0), RD("x1")), "did": (panel, DiD("unit", "time"))}
    for name, (frame, estimand) in designs.items():
        fit = analyze(frame, x="x2", estimand=estimand)
        for question in (fit.balance, fit.plot_balance, fit.predictions):
            with pytest.raises(DMLError, match=f"estimand='{name}"):
                question()
    with pytest.raises(DMLError, match="unadjusted"):
        analyze(data, method="unadjusted").predictions()
    with pytest.raises(DMLError, match="one instrument"):
        analyze(data, d="taken", z=["z", "w"]).balance()
    with pytest.raises(DMLError, match="in x="):
        analyze(data, x=[], propensity=0.5, estimand="ate").balance()
