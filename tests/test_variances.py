"""Estimates and errors against statsmodels, pyfixest and slow obvious versions."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from helpers import TEXTBOOK, assert_no_interval, assert_same, names, row
from pytest import approx
from scipy import stats
from sklearn.linear_model import LinearRegression
from statsmodels.api import OLS
from statsmodels.stats.multitest import multipletests

from dmlframe import DMLError, DMLWarning, datasets, learners
from dmlframe.core.samples import Keyed
from dmlframe.inference.multiple import draws_from_influence

X = names(3)


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(1)  # not the simulator's own stream
    frame = datasets.panel(60, 12).sample(fraction=0.8, seed=0)
    return frame.with_columns(
        w=rng.lognormal(0, 0.5, len(frame)),
        kind=pl.Series(rng.choice(list("abcd"), len(frame))),
        size=pl.Series(rng.choice(["s", "m", "l"], len(frame))),
        state=pl.col("unit") // 3,
    )


@pytest.mark.parametrize("vcov", ["HC0", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_ols_equals_statsmodels(panel, kind, vcov, weights):
    data = panel.to_pandas()
    model = smf.wls("y ~ d + x1 + x2 + x3 + kind + size", data, weights=data["w"] if weights else 1).fit()
    whitened, at = (
        OLS(model.model.wendog, model.model.wexog).fit(cov_type=vcov, use_t=True),
        model.model.exog_names.index("d"),
    )
    found = row(
        kind(panel).dml.fit("y", "d", [*X, "kind", "size"], method="ols", weights=weights, vcov=vcov, level=0.9)
    )
    expected = whitened.params[at], whitened.bse[at], whitened.pvalues[at], *whitened.conf_int(0.1)[at]
    assert [found[name] for name in ("estimate", "std_error", "p_value", "conf_low", "conf_high")] == approx(
        expected, rel=1e-8
    )


@pytest.mark.parametrize(
    ("absorb", "cluster", "vcov"),
    [
        ([], ["unit"], {"CRV1": "unit"}),
        ([], ["unit", "period"], {"CRV1": "unit+period"}),
        (["unit"], None, {"CRV1": "unit"}),
        (["unit", "period"], None, {"CRV1": "unit"}),
        (["unit", "period"], ["state"], {"CRV1": "state"}),
        (["period", "unit"], ["unit", "period"], {"CRV1": "unit+period"}),
        (["unit", "period", "kind"], [], "HC1"),
    ],
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_ols_with_clusters_and_absorbed_effects_equals_pyfixest(panel, absorb, cluster, vcov, weights):
    data = pl.concat([panel, panel.head(1).with_columns(unit=pl.lit(999, pl.Int64))]).to_pandas()  # with a singleton
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import pyfixest

        formula = "y ~ d + x1 + x2 + x3 + size" + (" | " + " + ".join(absorb) if absorb else "")
        model = pyfixest.feols(formula, data, vcov=vcov, weights=weights)
    found = row(
        data.dml.fit("y", "d", [*X, "size"], method="ols", absorb=absorb, cluster=cluster, weights=weights, vcov="HC1")
    )
    expected = model.coef()["d"], model.se()["d"], model.confint().loc["d"].iloc[0]
    assert (found["estimate"], found["std_error"], found["conf_low"]) == approx(expected, rel=1e-6)


def test_one_absorbed_effect_equals_its_dummies(panel):
    options = {"y": "y", "d": "d", "method": "ols", "weights": "w", "cluster": []}
    as_control = panel.with_columns(pl.col("unit").cast(pl.String).cast(pl.Categorical)).dml.fit(
        x=[*X, "unit"], **options
    )
    assert_same(panel.dml.fit(x=X, absorb="unit", **options), as_control)


def test_clustered_hc3_is_the_jackknife_over_clusters(panel):
    frame = panel.dml.with_residuals("y", "d", X, cluster="state", weights="w", learner="lasso")
    found = row(frame.dml.estimate("y_resid", "d_resid", cluster="state", weights="w", vcov="HC3"))
    slope = (pl.col("w") * pl.col("y_resid") * pl.col("d_resid")).sum() / (pl.col("w") * pl.col("d_resid") ** 2).sum()
    left_out = np.array([frame.filter(pl.col("state") != state).select(slope).item() for state in range(20)])
    assert found["std_error"] == approx(np.sqrt(20 / 19 * ((left_out - found["estimate"]) ** 2).sum()))
    assert found["conf_high"] - found["estimate"] == approx(stats.t.ppf(0.975, 19) * found["std_error"])


@pytest.mark.parametrize("cluster", [["unit"], ["unit", "period"]])
def test_no_training_row_shares_a_cluster_with_a_held_out_one(panel, cluster):
    """Models also predict rows of other folds, to measure their noise. No such prediction may reach a residual."""
    trained = []

    class Spy:
        def fit(self, x, y):
            self.trained = x
            trained.append(len(x))
            return self

        def predict(self, x):
            shared = [np.isin(x[:, way], self.trained[:, way]) for way in range(len(cluster))]
            return 1000.0 * np.any(shared, axis=0)

    frame = panel.with_columns(a=pl.col("unit"), b=pl.col("period"))
    options = {"y": "y", "d": "d", "x": ["a", "b"], "cluster": cluster, "learner": Spy()}
    found = row(frame.dml.analyze(**options, **TEXTBOOK).glance())
    assert len(trained) == 2 * 5 ** len(cluster)
    assert (found["rmse_y"], found["rmse_d"]) == approx([(frame[name] ** 2).mean() ** 0.5 for name in "yd"])
    assert row(frame.dml.analyze(**options, vcov="HC2").glance())["rmse_d"] == approx(found["rmse_d"])


def test_weighted_cross_fitting_equals_a_slow_version(panel):
    frame = panel.dml.with_folds(4)
    x, w, fold = frame.select(X).to_numpy(), frame["w"].to_numpy(), frame["fold"].to_numpy()
    u, v = frame["y"].to_numpy().copy(), frame["d"].to_numpy().copy()
    for values, name in ((u, "y"), (v, "d")):
        for k in range(4):
            values[fold == k] -= (
                LinearRegression()
                .fit(x[fold != k], frame[name].to_numpy()[fold != k], w[fold != k])
                .predict(x[fold == k])
            )
    pooled = (w * u) @ v / ((w * v) @ v)
    by_fold = [
        np.average(u * v, weights=w * (fold == k)) / np.average(v * v, weights=w * (fold == k)) for k in range(4)
    ]
    error = np.sqrt(((w * v * (u - pooled * v)) ** 2).sum()) / ((w * v) @ v)
    for learner in ("ols", LinearRegression()):
        analysis = frame.dml.analyze(
            "y", "d", X, folds="fold", weights="w", learner=learner, method=["dml1", "dml2"], vcov="HC0"
        )
        assert analysis.tidy()["estimate"].to_list() == approx([np.mean(by_fold), pooled])
        assert analysis.tidy()["std_error"].to_list() == approx([error, error])
    assert analysis.splits().filter(method="dml2")["estimate"].to_list() == approx([pooled, *by_fold])
    assert analysis.glance()["rmse_y"][0] == approx(np.sqrt(np.average(u**2, weights=w)))


@pytest.mark.parametrize("learner", [learners.Lasso(0.02), learners.Ridge(0.1), "linear"])
def test_whole_weights_equal_repeated_rows(learner):
    frame = (
        datasets.partially_linear(200, 5, binary=True)
        .with_columns(w=pl.int_range(200) % 3 + 1, id=pl.int_range(200))
        .dml.with_folds()
    )
    repeated = frame[np.repeat(np.arange(200), frame["w"])]
    options = {"y": "y", "d": "d", "x": names(5), "folds": "fold", "learner": learner, "cluster": "id", "vcov": "HC0"}
    assert_same(frame.dml.fit(weights="w", **options), repeated.dml.fit(**options))


def test_repeats_take_the_median_and_count_the_spread(panel):
    frame = panel.dml.with_folds(repeats=4)
    each = pl.concat(frame.dml.fit("y", "d", X, folds=f"fold_{r}", learner="ols") for r in range(4))
    analysis = frame.dml.analyze("y", "d", X, folds=[f"fold_{r}" for r in range(4)], learner="ols")
    middle = each["estimate"].median()
    assert row(analysis.tidy())["estimate"] == approx(middle)
    assert row(analysis.tidy())["std_error"] == approx(
        np.median(np.hypot(each["std_error"], each["estimate"] - middle))
    )
    assert row(analysis.glance())["repeat_sd"] == approx(each["estimate"].std())
    assert (
        panel.dml.analyze("y", "d", X, repeats=3, learner="ols")
        .splits()
        .filter(pl.col("fold").is_null())["estimate"]
        .n_unique()
        == 3
    )


def test_under_a_named_score_each_treatment_has_the_others_among_its_controls(panel):
    both = panel.dml.fit("y", ["d", "x1"], ["x2", "x3"], learner="lasso", **TEXTBOOK)
    assert_same(both.filter(term="x1"), panel.dml.fit("y", "x1", ["d", "x2", "x3"], learner="lasso", **TEXTBOOK))


def test_by_default_several_treatments_are_solved_together(panel):
    roles = {"y": "y", "d": ["d", "x1"], "x": ["x2", "x3"], "learner": "lasso"}
    residuals = panel.dml.with_residuals(**roles)
    model = OLS(residuals["y_resid"].to_numpy(), residuals.select("d_resid", "x1_resid").to_numpy()).fit(cov_type="HC3")
    found = panel.dml.fit(**roles, vcov="HC3")
    np.testing.assert_allclose(found.select("estimate", "std_error"), np.c_[model.params, model.bse], rtol=1e-8)


def test_a_categorical_treatment_equals_its_dummies(panel):
    model = smf.ols("y ~ C(kind, Treatment('c')) + x1", panel.to_pandas()).fit(cov_type="HC3")
    found = panel.dml.fit("y", "kind", "x1", reference="c", method="ols", **TEXTBOOK)
    assert found["contrast"].to_list() == ["a - c", "b - c", "d - c"]
    np.testing.assert_allclose(found.select("estimate", "std_error"), np.c_[model.params, model.bse][1:4], rtol=1e-8)


def test_debiased_lasso_follows_its_formula():
    frame = datasets.partially_linear(80, 120)
    x, y, d = frame.select(names(120)).to_numpy(), frame["y"].to_numpy(), frame["d"].to_numpy()
    full, nodewise = learners.Lasso(0.2).fit(np.c_[d, x], y), learners.Lasso(0.2).fit(x, d)
    e, v = y - full.predict(np.c_[d, x]), d - nodewise.predict(x)
    found = row(frame.dml.fit("y", "d", names(120), method="debiased_lasso", learner=learners.Lasso(0.2)))
    assert found["estimate"] == approx(full.coef_[0] + v @ e / (v @ d))


@pytest.mark.parametrize("learner", ["lasso", "auto", learners.Forest(trees=50)])
def test_absorbing_removes_unit_effects_that_confound(learner):
    frame = datasets.panel(400, 5)
    assert row(frame.dml.fit("y", "d", X, learner=learner, cluster="unit"))["conf_low"] > 0.7
    found = row(frame.dml.fit("y", "d", X, learner=learner, absorb=["unit", "period"]))
    assert found["estimate"] == approx(0.5, abs=3 * found["std_error"])


def test_a_flexible_learner_under_fixed_effects_removes_curved_confounding():
    frame = datasets.panel(1000, 3).with_columns(
        d=pl.col("d") + pl.col("x1") ** 2, y=pl.col("y") + 1.5 * pl.col("x1") ** 2
    )
    assert row(frame.dml.fit("y", "d", X, learner="lasso", absorb=["unit", "period"]))["conf_low"] > 1
    found = row(frame.dml.fit("y", "d", X, absorb=["unit", "period"]))
    assert found["estimate"] == approx(0.5, abs=3 * found["std_error"])


def test_a_treatment_that_is_constant_within_units_is_refused(panel):
    with pytest.raises(DMLError, match="constant inside 'unit'"):
        panel.with_columns(d=pl.col("d").mean().over("unit")).dml.fit("y", "d", X, absorb="unit")


@pytest.fixture(scope="module")
def outcomes():
    rng = np.random.default_rng(1)  # not the simulator's own stream
    frame = datasets.partially_linear(600, 3, effect=0.09)
    return frame.with_columns(
        twin=pl.col("y") * 2,
        near=pl.when(pl.col("x3") < 1).then(pl.col("y") + 0.5 * rng.standard_normal(600)),
        other=0.07 * pl.col("d") + rng.standard_normal(600),
        firm=pl.int_range(600) // 6,
    )


@pytest.mark.parametrize(("adjust", "name"), [("holm", "holm"), ("bonferroni", "bonferroni"), ("bh", "fdr_bh")])
def test_classic_adjustments_go_by_method(outcomes, adjust, name):
    result = outcomes.dml.fit(["y", "twin", "other"], "d", X, method=["ols", "dml2"], learner="lasso", adjust=adjust)
    for family in result.partition_by("method"):
        np.testing.assert_allclose(family["p_adjusted"], multipletests(family["p_value"], method=name)[1])


def test_romano_wolf_charges_nothing_for_a_copy(outcomes):
    analysis = outcomes.dml.analyze(["y", "twin"], "d", X, learner="lasso", adjust="romano_wolf")
    np.testing.assert_allclose(analysis.tidy()["p_adjusted"], analysis.tidy()["p_value"], atol=0.005)
    np.testing.assert_allclose(analysis.tidy(joint=True)["conf_low"], analysis.tidy()["conf_low"], atol=0.002)


def test_independent_groups_get_sidaks_level(outcomes):
    analysis = outcomes.with_columns(group=pl.col("firm") % 5).dml.analyze("y", "d", X, by="group", learner="lasso")
    np.testing.assert_allclose(
        analysis.tidy(joint=True)["conf_low"], analysis.tidy(level=0.95**0.2)["conf_low"], atol=0.004
    )


@pytest.mark.filterwarnings("ignore::dmlframe.DMLWarning")
@pytest.mark.parametrize("cluster", [None, "firm"])
def test_romano_wolf_equals_a_slow_multiplier_bootstrap(outcomes, cluster):
    """On unequal samples: `near` is missing for some rows."""
    targets, scores = ["y", "near", "other"], {}
    result = outcomes.dml.fit(targets, "d", X, method="ols", cluster=cluster, vcov="HC0", adjust="romano_wolf")
    data = outcomes.to_pandas()
    for name in targets:
        kept = data.dropna(subset=name)
        score = smf.ols(f"{name} ~ d + x1 + x2 + x3", kept).fit().resid * smf.ols("d ~ x1 + x2 + x3", kept).fit().resid
        scores[name] = score.groupby(kept["firm"]).sum() if cluster else score
    matrix = pd.DataFrame(scores).fillna(0).to_numpy()
    draws = np.abs(
        np.random.default_rng(1).standard_normal((40_000, len(matrix))) @ (matrix / np.linalg.norm(matrix, axis=0))
    )
    order, sizes = result["p_value"].arg_sort().to_list(), stats.norm.isf(result["p_value"] / 2)
    steps = [(draws[:, order[step:]].max(axis=1) >= sizes[test]).mean() for step, test in enumerate(order)]
    np.testing.assert_allclose(result["p_adjusted"].gather(order), np.maximum.accumulate(steps), atol=0.01)
    shuffled = outcomes.reverse().dml.fit(
        targets, "d", X, method="ols", cluster=cluster, vcov="HC0", adjust="romano_wolf"
    )
    np.testing.assert_allclose(shuffled["p_adjusted"], result["p_adjusted"], rtol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_bootstrap_draws_depend_on_each_other_as_their_influences_do(seed):
    """Estimates on short runs of units, so that some overlap, some are joined by a chain, and some stand alone."""
    rng, dense = np.random.default_rng(seed), np.zeros((8, 30))
    for values, start in zip(dense, rng.integers(0, 25, len(dense)), strict=True):
        values[start : start + 5] = rng.normal(1, 0.5, 5)
    influences = [Keyed(np.flatnonzero(values).astype(np.uint64), values[None, values != 0]) for values in dense]
    sizes = np.abs(draws_from_influence(influences, seed))
    expected = np.abs(dense @ rng.standard_normal((30, 100_000)))
    np.testing.assert_allclose(np.corrcoef(sizes), np.corrcoef(expected), atol=0.04)


@pytest.mark.parametrize("learner", ["lasso", "auto"])
def test_an_estimate_that_would_rest_on_one_wild_value_is_refused(learner):
    frame = datasets.partially_linear(400, 3).with_columns(x1=pl.when(pl.int_range(400) == 3).then(1e6).otherwise("x1"))
    with pytest.raises(DMLError, match=r"'x1' has the wild value 1e\+06 in 1 of 400 rows"):
        frame.dml.fit("y", "d", X, learner=learner)


@pytest.mark.parametrize("learner", ["lasso", "auto"])
def test_an_estimate_that_rests_on_one_row_has_no_interval(learner):
    frame = datasets.partially_linear(400, 3).with_columns(d=pl.when(pl.int_range(400) == 3).then(200).otherwise("d"))
    with pytest.warns(DMLWarning, match="One row holds over 90%"):
        found = frame.dml.fit("y", "d", X, learner=learner)
    assert_no_interval(found)
    assert "One row holds over 90%" in row(found)["note"]


@pytest.mark.parametrize("options", [{"d": "twin"}, {"d": "d", "z": "twin"}])
@pytest.mark.parametrize("x", [X, []])
def test_a_treatment_or_instrument_that_copies_the_outcome_is_refused(outcomes, options, x):
    with pytest.raises(DMLError, match="'twin' is a copy of the outcome 'y'"):
        outcomes.dml.fit("y", x=x, learner="lasso", **options)
