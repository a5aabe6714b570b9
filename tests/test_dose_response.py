"""The dose-response curve and the average slope: against known curves, plain means, and each other."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, quiet
from sklearn.tree import DecisionTreeRegressor

import dmlframe
from dmlframe import DMLError, DMLWarning
from dmlframe.estimands import DoseResponse, Slope

X = ["a", "b"]
DOSES = np.array([-1.0, 0.0, 1.0])
BOTH = [DoseResponse(DOSES), Slope()]


def mean_of(d, a, b):
    return np.sin(1.5 * d) + 0.6 * d * a + a + b


def draw(seed=0, n=2000, dose=lambda rng, a, b: 0.6 * a + rng.standard_normal(len(a)), mean=mean_of, noise=0.5):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, n))
    d = dose(rng, a, b)
    return pl.DataFrame({"y": mean(d, a, b) + noise * rng.standard_normal(n), "d": d, "a": a, "b": b, "id": range(n)})


def fit(frame, estimand=BOTH, **options):
    return dmlframe.fit(frame, **{"y": "y", "d": "d", "x": X, "learner": "lasso"} | options, estimand=estimand)


def assert_near(result, truth, widest):
    assert result["std_error"].null_count() == 0
    assert result["std_error"].max() < widest
    assert ((result["estimate"] - np.asarray(truth)).abs() < 3.5 * result["std_error"]).all()


TRUTH = [*np.sin(1.5 * DOSES), 1.5 * np.exp(-(1.5**2) * 1.36 / 2)]


@pytest.fixture(scope="module")
def data():
    return draw()


@pytest.mark.parametrize("learner", ["auto", "linear", "boosting", DecisionTreeRegressor(min_samples_leaf=30)], ids=str)
def test_any_learner_finds_a_confounded_curve_that_differs_between_rows(data, learner):
    assert_near(fit(data, learner=learner), TRUTH, 0.1)


@pytest.mark.parametrize("role", ["learner_y", "learner_d"])
def test_one_of_the_two_learners_may_learn_nothing(data, role):
    blind = DecisionTreeRegressor(min_samples_leaf=5000)
    assert_near(fit(data, **{role: blind}), TRUTH, 0.15)
    assert abs(fit(data, learner=blind)["estimate"][-1] - TRUTH[-1]) > 0.3


def test_intervals_cover_and_are_as_wide_as_the_errors():
    results = [fit(draw(seed, 400, noise=1)) for seed in range(50)]
    statistics = np.array([(each["estimate"] - np.array(TRUTH)) / each["std_error"] for each in results])
    assert 0.8 < statistics.std() < 1.15
    assert np.abs(statistics.mean(axis=0)).max() < 0.5


def test_without_controls_price_points_are_their_plain_means_and_the_slope_their_differences():
    frame = draw(dose=lambda rng, a, b: rng.choice([1.0, 2.0, 4.0], len(a))).with_columns(a=0.0)
    cells = frame.group_by("d").agg(mean=pl.col("y").mean(), sd=pl.col("y").std(), n=pl.len()).sort("d")
    result, (low, middle, high) = fit(frame, ["dose_response", "slope"], x=["a"]), cells["mean"]
    slope = np.average([middle - low, (high - low) / 3, (high - middle) / 2], weights=cells["n"])
    assert result["dose"].to_list() == [1, 2, 4, None]
    np.testing.assert_allclose(result["estimate"], [low, middle, high, slope], atol=2e-3)
    np.testing.assert_allclose(result["std_error"][:3], cells["sd"] / cells["n"].sqrt(), rtol=0.02)


def test_two_doses_give_the_means_and_the_effect_of_arms():
    frame = draw(dose=lambda rng, a, b: a + rng.logistic(size=len(a)) > 0)
    ours, arms = fit(frame, ["dose_response", "slope"]), fit(frame, ["mean", "ate"])
    assert ((ours["estimate"] - arms["estimate"]).abs() < 0.4 * arms["std_error"]).all()
    np.testing.assert_allclose(ours["std_error"], arms["std_error"], rtol=0.15)


def test_the_slope_is_no_coefficient_where_the_spread_goes_with_the_effect():
    frame = draw(dose=lambda rng, a, b: np.exp(0.4 * b) * rng.standard_normal(len(a)), mean=lambda d, a, b: d * b + a)
    result = fit(frame, ["slope", "coef"])
    assert_near(result[0], [0], 0.05)
    assert result["conf_low"][1] > 0.5


def test_each_group_has_its_own_slope():
    frame = draw(n=3000, mean=lambda d, a, b: d * np.where(b > 0, 2, -1) + a).with_columns(high=pl.col("b") > 0)
    analysis = frame.dml.analyze("y", "d", [*X, "high"], estimand="slope", learner="lasso")
    assert_near(analysis.group_effects("high").sort("high"), [-1, 2], 0.05)


@pytest.mark.parametrize("options", [{"absorb": "store"}, {"x": [*X, "store"]}])
def test_stores_count_alike_though_they_differ_in_slope_and_spread(options):
    store = np.arange(2000) % 100
    kind = np.random.default_rng(1).standard_normal(100)[store]
    slopes = 1 + kind - kind.mean()
    frame = draw(
        dose=lambda rng, a, b: np.exp(0.5 * kind) * rng.standard_normal(len(a)),
        mean=lambda d, a, b: slopes * d + a - a.mean(),
        noise=0.1,
    ).with_columns(store=pl.Series(np.char.add("s", store.astype(str))), slope=slopes)
    analysis = dmlframe.analyze(
        frame, **{"y": "y", "d": "d", "x": X} | options, estimand=[DoseResponse(0.5), Slope()], learner="lasso"
    )
    np.testing.assert_allclose(analysis.tidy()["estimate"], [0.5, 1], atol=0.04)
    each = analysis.group_effects("store").join(frame.unique("store"), on="store")
    assert each.select(pl.col("slope").is_between("conf_low", "conf_high").mean()).item() > 0.88


def test_a_column_that_is_no_control_may_move_the_spread_of_the_dose():
    wide = np.arange(3000) % 2 == 1
    frame = draw(
        n=3000,
        dose=lambda rng, a, b: 0.5 * a + np.where(wide, 2, 0.7) * rng.standard_normal(len(a)),
        mean=lambda d, a, b: np.where(wide, -3, -1) * d + a,
        noise=1,
    ).with_columns(wide=wide)
    options = {"estimand": "slope", "learner": "lasso", "key": "id"}
    analysis = dmlframe.analyze(frame, "y", "d", X, **options)
    groups = analysis.group_effects("wide").sort("wide")
    assert_near(groups, [-1, -3], 0.06)
    np.testing.assert_allclose(analysis.cate("wide").predict(groups.select("wide"))["effect"], groups["estimate"])
    lazy = dmlframe.analyze(frame.lazy(), "y", "d", X, **options).group_effects("wide")
    assert_same(lazy.lazy().collect().sort("wide"), groups)
    panel = frame.with_columns(store=pl.col("id") // 10)
    with quiet():
        groups = dmlframe.analyze(panel, "y", "d", X, absorb="store", **options).group_effects("wide").sort("wide")
    assert_near(groups, [-1, -3], 0.06)


def test_each_group_has_its_own_effect_of_two_doses():
    frame = draw(dose=lambda rng, a, b: rng.integers(0, 2, len(a)), mean=lambda d, a, b: d * (1 + (b > 0)) + a, noise=1)
    analysis = frame.with_columns(high=pl.col("b") > 0).dml.analyze("y", "d", ["a"], estimand="slope", learner="lasso")
    assert_near(analysis.group_effects("high").sort("high"), [1, 2], 0.08)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_slope_of_a_curve_that_is_steep_at_a_limit_of_the_dose(sign):
    frame = draw(
        dose=lambda rng, a, b: sign * rng.random(len(a)), mean=lambda d, a, b: np.sqrt(sign * d) + a, noise=0.002
    )
    assert abs(fit(frame, "slope", learner="linear")["estimate"][0] - sign) < 0.025


def test_a_mass_at_zero_has_its_own_mean_and_no_slope():
    frame = draw(
        dose=lambda rng, a, b: (a + rng.logistic(size=len(a)) > 0) * rng.lognormal(0.2 * b, 0.4),
        mean=lambda d, a, b: 2 * (d > 0) + d + a + b,
    )
    result = fit(frame, [DoseResponse([0, 1, 2]), Slope()])
    assert_near(result, [0, 3, 4, 1], 0.15)
    assert result["n_obs"][-1] == (frame["d"] > 0).sum()
    assert "leaves out" in result["note"][-1]
    assert fit(frame, "dose_response")["dose"][0] == 0
    frame = frame.with_columns(high=pl.col("a") > 0)
    groups = frame.dml.analyze("y", "d", X, estimand="slope", learner="lasso").group_effects("high").sort("high")
    assert_near(groups, [1, 1], 0.15)
    assert (
        groups["n_obs"].to_list()
        == frame.filter(pl.col("d") > 0)["high"].value_counts().sort("high")["count"].to_list()
    )
    assert groups["note"].str.contains("leaves out").to_list() == [True, True]


def test_weights_choose_the_population_and_absorbed_effects_keep_the_level(data):
    tilted = data.with_columns(w=(0.5 * pl.col("b")).exp())  # b then has a mean of 0.5
    assert_near(fit(tilted, weights="w"), TRUTH + np.array([0.5, 0.5, 0.5, 0]), 0.1)
    store = np.arange(len(data)) // 10
    shock = np.random.default_rng(1).standard_normal(store.max() + 1)[store]
    panel = draw(dose=lambda rng, a, b: 0.5 * shock + rng.standard_normal(len(a)), mean=lambda d, a, b: d**2 + d + a)
    panel = panel.with_columns(y=pl.col("y") + 5 + shock - shock.mean(), store=store)
    assert_near(fit(panel, absorb="store"), [5, 5, 7, 1], 0.15)


def test_default_doses_are_supported_and_the_same_in_every_repeat():
    frame = draw(dose=lambda rng, a, b: 1.3 * a + rng.standard_normal(len(a)))
    once, thrice = (fit(frame, "dose_response", repeats=repeats) for repeats in (1, 3))
    assert once["dose"].n_unique() == 25
    assert once["dose"].equals(thrice["dose"])
    assert frame["d"].quantile(0.05) < once["dose"].min() < -1
    assert_near(thrice, np.sin(1.5 * thrice["dose"].to_numpy()), 0.3)


@pytest.mark.parametrize(
    ("dose", "asked", "reason"),
    [
        (lambda rng, a, b: rng.uniform(0, 2, len(a)), 1e300, "The data support 'd' from"),
        (lambda rng, a, b: rng.uniform(0.5, 2, len(a)) * rng.choice([-1, 1], len(a)), 0, "in a gap"),
        (lambda rng, a, b: rng.choice([1, 2, 3], len(a)), 2.5, "the nearest are 2 and 3"),
        (lambda rng, a, b: 1 + 0.5 * a + rng.uniform(-1, 1, len(a)), 2.4, "No overlap"),
    ],
)
def test_a_dose_without_support_gets_nulls_and_the_reason(dose, asked, reason):
    with pytest.warns(DMLWarning, match=reason):
        result = fit(draw(dose=dose), DoseResponse([1, asked]))
    assert result["estimate"].is_null().to_list() == [False, True]
    assert result["dose"].to_list() == [1, asked]


def test_a_price_in_single_precision_is_the_price_asked_for():
    frame = draw(dose=lambda rng, a, b: rng.choice([8.99, 9.99, 10.99], len(a))).cast({"d": pl.Float32})
    assert_same(fit(frame, DoseResponse([8.99, 9.99, 10.99])), fit(frame, "dose_response"))


@pytest.mark.parametrize("doses", [[], "1", [1, None], [np.nan], [[1, 2]], np.ones((2, 2))], ids=repr)
def test_doses_must_be_numbers(doses):
    with pytest.raises(DMLError, match="doses="):
        DoseResponse(doses)


def test_what_has_no_curve_is_refused(data):
    with pytest.raises(DMLError, match="needs a numeric treatment"):
        fit(data.with_columns(d=pl.format("arm {}", pl.col("id") % 3)), reference="arm 0")
    with pytest.raises(DMLError, match="'square' follows from 'd'"):
        fit(data.with_columns(square=pl.col("d") ** 2), d=["d", "square"])


@pytest.mark.parametrize("skewed", [False, True])
def test_the_invariants_hold_for_a_continuous_dose(data, skewed):
    frame = data.head(700).with_columns(d=(pl.col("d") / 1.5).exp() if skewed else pl.col("d"), other=pl.col("y") ** 2)
    estimands, options = [DoseResponse([0.6, 1.2]), Slope()], {"key": "id"}
    alone = fit(frame, estimands, **options)
    assert_same(fit(frame.reverse(), estimands, x=X[::-1], n_jobs=2, **options), alone)
    assert_same(fit(frame.lazy(), estimands, **options).collect(), alone)
    assert_same(fit(frame, estimands, y=["other", "y"], **options).filter(outcome="y"), alone)
    grouped = pl.concat([frame.with_columns(copy=1), frame.with_columns(copy=2, d=pl.col("d") + 0.1)])
    assert_same(fit(grouped, estimands, by="copy", **options).filter(copy=1), alone)
    moved = fit(frame.with_columns(d=100 * pl.col("d") + 7), [DoseResponse([67, 127]), Slope()], **options)
    for name in ("estimate", "std_error"):
        np.testing.assert_allclose(moved[name] * np.array([1, 1, 100]), alone[name], rtol=1e-5)


def test_the_chart_is_a_curve_for_each_group_with_its_joint_band(data):
    frame = data.with_columns(group=pl.col("id") % 2, many=pl.col("id") % 5)
    with quiet():
        analysis = frame.dml.analyze("y", "d", X, estimand=DoseResponse([-1, 0, 1, 9]), learner="linear", by="group")
    joint, single = analysis.tidy(joint=True), analysis.tidy()
    assert (joint["conf_high"] > single["conf_high"]).sum() == 6
    chart = joint.dml.plot().to_dict()
    (records,) = chart["datasets"].values()
    assert [layer["mark"]["type"] for layer in chart["layer"]][:2] == ["area", "line"]
    assert sorted(each["high"] for each in records) == sorted(joint["conf_high"].drop_nulls())
    assert {each["colour"] for each in records} == {"0", "1"}
    assert "all the doses at once" in chart["description"]
    assert "2 of 8 rows" in chart["description"]
    assert "facet" in single.dml.plot(facet="group").to_dict()
    assert "facet" in fit(frame, DoseResponse(DOSES), learner="linear", by="many").dml.plot().to_dict()
    assert "area" not in single.dml.plot(axis="dose").to_json()
