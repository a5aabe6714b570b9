import causaldata
import numpy as np
import polars as pl
import pytest
from helpers import polars_of, quiet, row
from linear_analyses import X, analyze
from pytest import approx
from scipy import stats

import dmlframe
from dmlframe import DMLError, DMLWarning, datasets

BOUNDS = ["bound_low", "bound_high", "conf_low", "conf_high", "robustness_value", "robustness_value_conf"]


@pytest.fixture(scope="module")
def data():
    index = np.arange(1000)
    return datasets.heterogeneous(1000).with_columns(id=index, fold=index % 4, site=index % 40, w=1.0 + index % 3)


def numbers(table):
    return polars_of(table).select(BOUNDS).to_numpy()


@pytest.mark.parametrize("unit", ["id", "site"])
def test_limits_against_a_jackknife(data, unit):
    rng = np.random.default_rng(0)
    frame = data.with_columns(y=pl.col("y") + pl.col("d") * 4 * (rng.exponential(size=1000) - 1))
    options = {"folds": "fold", "weights": "w", "learner": "linear", "cluster": "site" if unit == "site" else None}
    residuals = frame.with_columns(fold=pl.col("site") % 4).dml.with_residuals("y", "d", X, **options)
    u, v, w, units = (residuals[name].to_numpy() for name in ("y_resid", "d_resid", "w", unit))

    def bounds(weights):
        slope = weights @ (u * v) / (weights @ v**2)
        bias = 0.8 * np.sqrt(0.5 * 0.4 / 0.6 * (weights @ (u - slope * v) ** 2) / (weights @ v**2))
        return np.array([slope - bias, slope + bias])

    # The infinitesimal jackknife: how each bound moves with each unit's weight.
    moves = np.array([(bounds(w * (1 + 1e-6 * (units == each))) - bounds(w)) / 1e-6 for each in np.unique(units)])
    margins = np.sqrt((moves**2).sum(axis=0)) * stats.t.ppf(0.9, len(moves) - 1)
    assert margins[1] > 1.2 * margins[0]
    found = analyze(residuals, vcov="HC0", **options).sensitivity(0.5, 0.4, rho=-0.8, level=0.9)
    assert numbers(found)[0, :4] == approx([*bounds(w), *(bounds(w) + margins * [-1, 1])], rel=1e-4)


def test_robustness_values_are_where_zero_is_reached(data):
    fit = analyze(data, repeats=3, cluster="site", estimand="ate")
    found = row(fit.sensitivity())
    value, conf = found["robustness_value"], found["robustness_value_conf"]
    assert 0 < conf < value < 1
    assert row(fit.sensitivity(value, value))["bound_low"] == approx(0, abs=1e-9)
    assert row(fit.sensitivity(conf, conf))["conf_low"] == approx(0, abs=1e-9)
    assert row(fit.sensitivity(rho=0))["robustness_value"] == 1


@pytest.mark.parametrize(
    "options", [{"method": "all", "learner": "plugin_lasso"}, {"absorb": "site"}, {"estimand": "att"}]
)
def test_no_confounding_is_the_result_itself(data, options):
    fit = analyze(data, **options)
    found, expected = fit.sensitivity(0, 0), fit.tidy(level=0.9)
    assert numbers(found)[:, :4] == approx(
        expected.select("estimate", pl.col("estimate").alias("e"), "conf_low", "conf_high").to_numpy()
    )


def test_the_bound_is_the_omitted_variable_bias():
    """With least squares, a confounder's true partial R² values give back the long regression."""
    frame = datasets.partially_linear(500, 5)
    hidden = frame.dml.with_residuals("y", "d", X[1:], learner="ols", folds=1)
    seen = frame.dml.with_residuals("y", "d", X, learner="ols", folds=1)
    left = [
        np.linalg.lstsq(each[["d_resid"]].to_numpy(), each["y_resid"].to_numpy(), rcond=None)[1][0]
        for each in (seen, hidden)
    ]
    cf_y, cf_d = 1 - left[0] / left[1], 1 - seen["d_resid"].var() / hidden["d_resid"].var()
    found = row(analyze(frame, x=X[1:], method="ols").sensitivity(cf_y, cf_d))
    assert found["bound_low"] == approx(row(analyze(frame, method="ols").tidy())["estimate"])


def test_grid_groups_and_failures(data, kind):
    frame = data.with_columns(part=pl.when(pl.col("id") < 995).then((pl.col("id") + 490) // 500).otherwise(3))
    with quiet():
        found = polars_of(analyze(kind(frame), by="part").sensitivity(np.linspace(0, 0.1, 3), [0.02, 0.05]))
    assert found.filter(part=1).select("cf_y", "cf_d").rows()[:3] == [(0, 0.02), (0, 0.05), (0.05, 0.02)]
    assert found.filter(part=0).select("bound_low", "conf_low", "robustness_value_conf").null_count().row(0) == (
        0,
        6,
        6,
    )
    assert found.filter(part=0)["note"].str.contains("Too few rows").sum() == 6
    assert found.filter(part=3)["bound_low"].null_count() == 6
    assert numbers(found.filter(part=1)[-1]) == approx(numbers(analyze(frame.filter(part=1)).sensitivity(0.1, 0.05)))


@pytest.mark.parametrize("options", [{"estimand": ["coef", "ate"]}, {"absorb": "site", "learner": "tree"}])
def test_benchmarks_with_arms_outcomes_and_categories(options):
    frame = datasets.experiment(1500).with_columns(
        site=pl.int_range(1500) % 30, tier=pl.col("x1").round().clip(-1, 1).cast(pl.String).cast(pl.Categorical)
    )
    with quiet():
        fit = analyze(frame, ["spend", "visits"], "arm", ["tier", "x2", "x3"], reference="control", **options)
    found = fit.sensitivity(benchmark=["tier", ["tier", "x2"]])
    assert found["benchmark"].to_list() == [None, "tier", "tier + x2"] * len(fit.tidy())
    assert (found.filter(benchmark="tier + x2")["cf_y"] > found.filter(benchmark="tier")["cf_y"]).all()
    assert found.filter(benchmark="tier")["cf_y"].min() > 0.1


def test_a_stream_gives_the_same(data):
    options = {"key": "id", "estimand": ["coef", "ate", "att"]}
    streamed, resident = (analyze(frame, **options).sensitivity(benchmark="x2") for frame in (data.lazy(), data))
    streamed = streamed.collect() if isinstance(streamed, pl.LazyFrame) else streamed
    assert numbers(streamed) == approx(numbers(resident), rel=1e-6)


def test_what_is_refused(data):
    fit = analyze(data)
    for options in ({"cf_y": 1}, {"cf_d": -0.1}, {"cf_y": []}, {"rho": 2}, {"benchmark": "w"}, {"level": 95}):
        with pytest.raises(DMLError, match=f"{next(iter(options))}="):
            fit.sensitivity(**options)
    with pytest.raises(DMLError, match="z="):
        analyze(datasets.instrumented(300), z="z1").sensitivity()


def test_poor_propensities_do_not_pass_for_robustness(data):
    """With half treated and a propensity of 0.28, the debiased ν² is about 2.6, and no true one is under 4."""
    frame = data.with_columns(d=pl.col("id") // 4 % 2)
    with pytest.warns(dmlframe.DMLWarning, match="but 50.0% do"):
        fit = analyze(frame, x=[], estimand="ate", propensity=0.28, folds="fold")
    with pytest.warns(DMLWarning, match="worse than a constant"):
        found = row(fit.sensitivity(0.04, 0.2))
    y, d, fold = (frame[name].to_numpy() for name in ("y", "d", "fold"))
    means = np.array([[y[(fold != k) & (d == arm)].mean() for k in range(4)] for arm in (0, 1)])
    size = np.sqrt(np.mean((y - means[d, fold]) ** 2) * np.mean((d / 0.28 - (1 - d) / 0.72) ** 2))
    assert found["bound_high"] - found["estimate"] == approx(0.1 * size)
    assert "worse than a constant" in found["note"]


def test_a_benchmark_past_the_scale_says_so(data):
    fit = analyze(data.with_columns(d=pl.col("d") + 2 * pl.col("x5")))
    found = fit.sensitivity(benchmark=["x5", "x4"])
    assert "cf_d capped at 1" in found["note"][1]
    assert found["note"].is_null().to_list() == [True, False, True]


def test_a_benchmark_by_least_squares_is_the_partial_r2_and_gives_the_shift():
    frame = datasets.partially_linear(500, 5)
    found = analyze(frame, method="ols").sensitivity(benchmark="x1").row(1, named=True)

    def left(target, columns):
        return np.linalg.lstsq(np.c_[np.ones(500), frame[columns]], frame[target].to_numpy(), rcond=None)[1][0]

    assert found["cf_y"] == approx(left("y", ["d", *X[1:]]) / left("y", ["d", *X]) - 1)
    assert found["cf_d"] == approx(left("d", X[1:]) / left("d", X) - 1)
    bias = found["bound_high"] - found["estimate"]
    assert bias * np.sqrt((1 - found["cf_d"]) / (1 + found["cf_d"])) == approx(abs(found["shift"]))


def test_a_control_that_matters_a_little_for_the_treatment_is_a_stable_benchmark():
    controls = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]
    frame = causaldata.nhefs_complete.load_pandas().data
    frame = pl.from_pandas(frame[[*controls, "wt82_71", "qsmk"]].astype(float))
    options = {"learner": "auto", "estimand": ["coef", "ate"]}
    with quiet():
        tables = [
            analyze(frame, "wt82_71", "qsmk", controls, seed=seed, **options).sensitivity(benchmark="age")
            for seed in range(5)
        ]
    for _, found in pl.concat(tables).filter(benchmark="age").group_by("estimand"):
        assert found["cf_d"].max() < 2.5 * found["cf_d"].min()
        assert ((found["bound_high"] - found["estimate"]) / found["shift"].abs()).is_between(2 / 3, 3).all()


def test_a_multiple_of_a_benchmark_bounds_a_confounder_that_explains_so_much_more():
    frame = datasets.partially_linear(500, 5)
    found = analyze(frame, method="ols").sensitivity(benchmark=["x3", "x4"], times=[0.5, 2])
    assert found["benchmark"].to_list() == [None, "x3", "x3", "x4", "x4"]
    assert found["times"].to_list() == [None, 0.5, 2, 0.5, 2]

    def left(target, columns):
        design, values = np.c_[np.ones(500), frame[columns]], frame[target].to_numpy()
        return values - design @ np.linalg.lstsq(design, values, rcond=None)[0]

    # Build a confounder that takes twice as much from each sum of squares as x3 did, and put it in the regression.
    others = [name for name in X if name != "x3"]
    on_d, on_y = left("d", X), left("y", ["d", *X])
    cf_d = 2 * (np.sum(left("d", others) ** 2) - on_d @ on_d) / (on_d @ on_d)
    cf_y = 2 * (np.sum(left("y", ["d", *others]) ** 2) - on_y @ on_y) / (on_y @ on_y)
    frame = frame.with_columns(noise=np.sin(np.arange(500)))
    parts = (each / np.linalg.norm(each) for each in (on_d, on_y, left("noise", ["y", "d", *X])))
    hidden = np.sqrt([cf_d, (1 - cf_d) * cf_y, (1 - cf_d) * (1 - cf_y)]) @ np.array(list(parts))
    adjusted = np.linalg.lstsq(np.c_[frame["d"], np.ones(500), frame[X], hidden], frame["y"].to_numpy(), rcond=None)[0]
    assert found.select("cf_y", "cf_d", "bound_low").row(2) == approx((cf_y, cf_d, adjusted[0]))


def test_multiples_stay_below_one_and_are_drawn(data):
    fit = analyze(data.with_columns(d=pl.col("d") + 2 * pl.col("x5")))
    found = fit.sensitivity(benchmark="x5", times=[0.001, 0.002, 1])
    assert found["cf_d"].max() < 1
    assert found["cf_d"][2] == approx(2 * found["cf_d"][1])
    assert f"more than {0.001 / found['cf_d'][1]:.3g} times" in found["note"][3]
    drawn = str(fit.plot_sensitivity(benchmark="x4", times=[1, 3]).to_dict())
    assert all(f"{k}\N{MULTIPLICATION SIGN} x4" in drawn for k in (1, 3))
    for options in ({"times": 2}, *({"benchmark": "x4", "times": each} for each in (-1, [], "2", np.nan))):
        with pytest.raises(DMLError, match="times="):
            fit.sensitivity(**options)
