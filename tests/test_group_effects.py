import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import assert_no_interval, assert_same, names, polars_of, quiet
from linear_analyses import X, analyze
from pytest import approx
from scipy import optimize, stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.oneway import anova_generic

from dmlframe import DMLError, DMLWarning, datasets
from dmlframe.inference import empirical_bayes


@pytest.fixture(scope="module")
def data():
    rng, index = np.random.default_rng(0), np.arange(1200)
    frame = datasets.heterogeneous(1200)
    offered = rng.integers(0, 2, 1200)
    return frame.with_columns(
        tier=pl.Series(np.array(["low", "mid", "high"])[np.searchsorted([-0.5, 0.5], frame["x1"])]),
        site=index % 40,
        week=index // 40,
        fold=index % 40 % 4,
        w=rng.uniform(0.5, 2, 1200),
        offered=offered,
        taken=offered * frame["d"].to_numpy(),
        everyone=1,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cluster": "site", "weights": "w", "repeats": 3, "estimand": ["coef", "ate", "att"]},
        {"cluster": ["site", "week"], "vcov": "HC1", "folds": 3},
        {"method": ["ols", "partialling_out", "double_selection", "debiased_lasso", "dml1"], "learner": "plugin_lasso"},
        {"d": "taken", "z": "offered", "estimand": ["coef", "late"], "cluster": "site"},
        {"absorb": "site", "cluster": [], "vcov": "HC1"},
        {"absorb": ["site", "week"]},
        {"score": "iv_type", "y": ["y", "x5"], "x": X[:4]},
    ],
)
def test_one_level_is_the_overall_result(data, options):
    with quiet():
        fit = analyze(data, **options)
    assert_same(fit.group_effects("everyone"), fit.tidy())


@pytest.mark.parametrize("options", [{"vcov": "HC3"}, {"vcov": "HC0", "cluster": "site"}])
def test_against_one_interacted_regression(data, options):
    shared = {"folds": "fold", "weights": "w", "learner": "linear"}
    residuals = data.dml.with_residuals("y", "d", X, **shared)
    levels = np.array([residuals["tier"] == level for level in ("high", "low", "mid")]).T
    model = sm.WLS(residuals["y_resid"].to_numpy(), levels * residuals["d_resid"].to_numpy()[:, None], data["w"])
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": data["site"].to_numpy(), "use_correction": False}}
    expected = model.fit(**(clustered if "cluster" in options else {"cov_type": "HC3"}))
    found = analyze(data, **shared, **options).group_effects("tier")
    assert [*found["estimate"], *found["std_error"]] == approx([*expected.params, *expected.bse], rel=1e-8)
    if "cluster" in options:
        wald = expected.wald_test(np.array([[1, -1, 0], [1, 0, -1]]), use_f=False, scalar=True).statistic
        p_value = stats.f.sf(wald * 38 / (2 * 39), 2, 38)
    else:
        sizes = found["n_obs"].to_numpy()
        p_value = anova_generic(expected.params, expected.bse**2 * sizes, sizes).pvalue
    assert found["p_equal"].to_list() == approx([p_value] * 3, rel=1e-6, abs=0)


@pytest.mark.parametrize("cluster", [None, "site"])
def test_joint_intervals_are_near_sidak(data, cluster):
    fit = analyze(data, cluster=cluster)
    joint, sidak = fit.group_effects("tier", joint=True), fit.group_effects("tier", level=0.95 ** (1 / 3))
    assert (joint["conf_high"] - joint["estimate"]).to_list() == approx(
        sidak["conf_high"] - sidak["estimate"], rel=0.02
    )


def test_row_order_and_kind_change_nothing(data, kind):
    shuffled = kind(data.sample(fraction=1, shuffle=True, seed=1))
    if isinstance(shuffled, pd.DataFrame):
        shuffled.index = shuffled.index[::-1] % 7
    assert_same(analyze(shuffled).group_effects("tier"), analyze(data).group_effects("tier"))


def test_the_column_keeps_its_type_and_null_is_last(data, kind):
    order = pl.Enum(["low", "mid", "high"])
    frame = kind(data.with_columns(tier=pl.when(pl.col("site") > 4).then(pl.col("tier")).cast(order)))
    found = analyze(frame).group_effects("tier")
    assert found["tier"].dtype == frame["tier"].dtype
    assert polars_of(found)["tier"].to_list() == ["low", "mid", "high", None]
    assert found["n_obs"].sum() == 1200


def test_groups_equal_fits_alone_and_failures_are_null(data, kind):
    frame = data.with_columns(
        part=pl.when(pl.col("site") < 20).then(0).when(pl.int_range(1200) > 25).then(1).otherwise(2)
    )
    with quiet():
        found = polars_of(analyze(kind(frame), by="part").group_effects("tier"))
    assert found.columns[:3] == ["part", "tier", "term"]
    assert_same(found.filter(part=1), analyze(frame.filter(part=1)).group_effects("tier"))
    assert found.filter(part=2)["estimate"].is_null().all()
    assert "Too few rows" in found.filter(part=2)["note"][0]


@pytest.mark.parametrize(
    ("members", "options", "cause"),
    [
        (pl.int_range(1200) < 12, {}, "Too few rows: 12"),
        (pl.col("site") < 3, {"cluster": "site"}, "Too few clusters of 'site': 3"),
        (
            (pl.col("site") < 9) & (pl.col("d") == 0) | (pl.col("d") * pl.col("d").cum_sum()).is_between(1, 9),
            {"estimand": "ate"},
            "Too few rows with 'd' = 1: 9",
        ),
    ],
)
def test_a_thin_level_has_no_interval(data, members, options, cause):
    fit = analyze(data.with_columns(thin=members), **options)
    with pytest.warns(DMLWarning, match=cause):
        found = fit.group_effects("thin")
    assert found["std_error"][0] > 0
    assert_no_interval(found[1])
    assert cause in found["note"][1]


def test_a_level_with_one_arm_is_null(data):
    fit = analyze(data.with_columns(thin=(pl.col("site") < 9) & (pl.col("d") == 0)), estimand="ate")
    with pytest.warns(DMLWarning, match="No row here has 'd' = 1"):
        found = fit.group_effects("thin")
    assert found["estimate"].is_null().to_list() == [False, True]
    assert "No row here has 'd' = 1" in found["note"][1]


def test_each_cluster_has_an_estimate_and_no_interval(data):
    fit = analyze(data, cluster="site")
    with pytest.warns(DMLWarning, match="40 of 40 rows.*Too few clusters of 'site': 1"):
        assert_no_interval(fit.group_effects("site"))


def test_a_weak_level_gets_a_robust_interval():
    strong, weak = (datasets.instrumented(600, strength=each, seed=each) for each in (2, 0))
    frame = pl.concat([strong.with_columns(moved=True), weak.with_columns(moved=False)])
    with pytest.warns(DMLWarning, match="Weak instrument"):
        found = analyze(frame, z="z1", x=[*X, "moved"]).group_effects("moved")
    assert found["conf_high"][0] == np.inf
    assert found["conf_low"][1] < 0.5 < found["conf_high"][1] < 0.7


@pytest.mark.parametrize("estimand", ["coef", "ate", "att"])
def test_arms(estimand):
    fit = analyze(
        datasets.experiment().with_columns(loyal=pl.col("x1") > 0),
        "spend",
        "arm",
        names(3),
        reference="control",
        estimand=estimand,
    )
    found = fit.group_effects("loyal")
    assert found["contrast"].to_list() == ["coupon - control"] * 2 + ["email - control"] * 2
    assert ((found["estimate"] - np.array([3, 3, 1, 1])).abs() < 3.5 * found["std_error"]).all()


def test_a_learners_quantiles_for_each_of_several_arms():
    fit = analyze(datasets.experiment(), "spend", "arm", names(3), reference="control")
    with quiet():
        found = fit.cate("x1", learner="ols").tidy(quantiles=2)
    assert ((found["estimate"] - np.array([3, 3, 1, 1])).abs() < 3.5 * found["std_error"]).all()


def test_levels_inside_absorbed_units_get_a_note():
    fit = analyze(
        datasets.panel().with_columns(late=pl.col("period") > 2, odd=pl.col("unit") % 2), x=names(3), absorb="unit"
    )
    assert fit.group_effects("odd")["note"].is_null().all()
    with pytest.warns(DMLWarning, match="17% too small"):
        fit.group_effects("late")


def test_what_is_refused(data):
    fit = analyze(data, cluster="site")
    for column, cause in [("teir", "Did you mean 'tier'"), ("y", "both y="), ("x1", "bins")]:
        with pytest.raises(DMLError, match=cause):
            fit.group_effects(column)
    with pytest.raises(DMLError, match="unadjusted"):
        analyze(data, method="unadjusted").group_effects("tier")
    assert set(analyze(data, method=["unadjusted", "ols"]).group_effects("tier")["method"]) == {"ols"}


@pytest.mark.parametrize(("adjust", "name"), [("holm", "holm"), ("bonferroni", "bonferroni"), ("bh", "fdr_bh")])
def test_adjusted_p_values_span_the_levels_and_outcomes_of_a_method(data, adjust, name):
    found = analyze(data, y=["y", "w"], method=["ols", "dml2"], adjust=adjust).group_effects("tier")
    for _, family in found.group_by("method"):
        assert family["p_adjusted"].to_numpy() == approx(multipletests(family["p_value"], method=name)[1])


@pytest.mark.parametrize("cluster", [None, "site"])
def test_romano_wolf_does_not_charge_for_a_copied_outcome(data, cluster):
    frame = data.with_columns(copy=2 * pl.col("w"))
    once, twice = (
        analyze(frame, y=y, cluster=cluster).group_effects("tier", adjust="romano_wolf") for y in ("w", ["w", "copy"])
    )
    assert twice["p_adjusted"][:3].to_numpy() == approx(once["p_adjusted"].to_numpy(), abs=0.02)
    if cluster is None:  # independent levels get Šidák's adjustment
        assert once["p_adjusted"].min() == approx(1 - (1 - once["p_value"].min()) ** 3, abs=0.02)


@pytest.mark.parametrize(("square", "level"), [(0.1, 0.95), (1, 0.95), (9, 0.9), (2, 0.6)])
def test_the_robust_critical_value_holds_for_the_worst_distribution_of_the_bias(square, level):
    value, bias = empirical_bayes.critical_value(np.array(square), level), np.linspace(0, 20, 1001)
    missed = stats.norm.cdf(bias - value) + stats.norm.cdf(-bias - value)
    worst = optimize.linprog(-missed, A_eq=[np.ones(1001), bias**2], b_eq=[1, square])
    assert -worst.fun == approx(1 - level, abs=2e-4)


@pytest.mark.parametrize(
    ("count", "truth", "gain"),
    [
        (4, lambda z, errors: z, 0.95),
        (60, lambda z, errors: 0 * z, 0.15),
        (60, lambda z, errors: 2.5 * errors * (z > 1.3), 0.7),
        (60, lambda z, errors: 0.7 * z * errors**2, 0.8),
        (60, lambda z, errors: 2 * errors * (errors > 1.4), 0.9),
    ],
)
def test_shrinkage_lowers_the_error_and_covers(count, truth, gain):
    rng, figures = np.random.default_rng(0), []
    for _ in range(max(25, 600 // count)):
        errors = np.exp(0.5 * rng.standard_normal(count))
        effects = truth(rng.standard_normal(count), errors)
        raw = effects + errors * rng.standard_normal(count)
        own = empirical_bayes.Shrunk(raw, raw - 1.96 * errors, raw + 1.96 * errors)
        shrunk, low, high = empirical_bayes.shrink(own, errors**2, (errors**2).__mul__, 0.95)
        assert ((low <= shrunk) & (shrunk <= high)).all()
        figures.append([(shrunk - effects) ** 2, (raw - effects) ** 2, (low <= effects) & (effects <= high)])
    error, raw_error, coverage = np.mean(figures, axis=(0, 2))
    assert error < gain * raw_error
    assert coverage > 0.93


def test_noise_that_the_levels_share_is_not_averaged_away():
    """Twenty levels hold the same rows, but for a little noise, so together they know no more than one does."""
    rng = np.random.default_rng(0)
    d, noise, x = np.tile(rng.standard_normal((3, 60)), 20)
    frame = pl.DataFrame({"level": np.arange(1200) // 60, "week": np.arange(1200) % 60, "d": d, "x1": x})
    frame = frame.with_columns(y=d + noise + 0.2 * rng.standard_normal(1200))
    found = analyze(frame, x="x1", cluster="week", method="ols").group_effects("level", shrink=True)
    ratio = (found["shrunk_high"] - found["shrunk_low"]) / (found["conf_high"] - found["conf_low"])
    assert ratio.is_between(0.95, 1.1).all()
    assert found["shrunk"].std() < 0.6 * found["estimate"].std()


def test_shrunk_columns_are_added_to_the_table_and_shown_beside_the_raw_ones(data):
    frame = data.with_columns(part=pl.when(pl.int_range(1200) < 15).then(-1).otherwise(pl.col("site") % 6))
    fit = analyze(frame)
    with quiet():
        plain, found = fit.group_effects("part"), fit.group_effects("part", shrink=True)
        scaled = analyze(frame.with_columns(y=-1e6 * pl.col("y"))).group_effects("part", shrink=True)
    assert found.drop("shrunk", "shrunk_low", "shrunk_high").equals(plain)
    assert found["shrunk"].is_null().to_list() == [True] + [False] * 6
    assert scaled["shrunk_low"][1:].to_numpy() == approx(-1e6 * found["shrunk_high"][1:].to_numpy(), rel=1e-6)
    few = fit.group_effects("tier", shrink=True)
    assert few.select("shrunk", "shrunk_low").rows() == few.select("estimate", "conf_low").rows()

    (records,) = found.dml.plot().to_dict()["datasets"].values()
    assert [each["estimate"] for each in records if "shrunk" in each["colour"]] == found["shrunk"][1:].to_list()
    latex = found.dml.table(digits=3).as_latex()
    assert f"[{found['shrunk_low'][1]:.3f}, {found['shrunk_high'][1]:.3f}]" in latex
    assert f"({found['std_error'][1]:.3f})" in latex


def test_bad_options_of_group_effects_are_refused(data):
    for options in ({"adjust": "sidak"}, {"shrink": "yes"}):
        with pytest.raises(DMLError, match=f"{next(iter(options))}="):
            analyze(data).group_effects("tier", **options)
    with pytest.raises(DMLError, match="shrink=True"):
        analyze(data, cluster="site", vcov="wild").group_effects("tier", shrink=True)
