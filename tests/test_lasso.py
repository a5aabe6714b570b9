"""The penalised learners against their optimality conditions and independent solvers."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import TEXTBOOK, TEXTBOOK_RESIDUALS, assert_same, names, row
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from sklearn import linear_model

from dmlframe import datasets, learners
from dmlframe.core import moments
from dmlframe.engine import fit

SHAPES = {"tall": (400, 8), "square": (60, 55), "wide": (50, 160)}


def problem(seed, shape, correlation=0.5, awkward=False, binary=False, weighted=False):
    rng, (n, p) = np.random.default_rng(seed), SHAPES[shape]
    x = correlation**0.5 * rng.standard_normal((n, 1)) + (1 - correlation) ** 0.5 * rng.standard_normal((n, p))
    if awkward:  # a duplicate, a sum, and a full set of dummies
        x[:, 3], x[:, 4], x[:, 5:8] = x[:, 0], x[:, 1] - x[:, 2], np.eye(3)[rng.integers(0, 3, n)]
    index = x[:, 0] - x[:, 1] + 0.5 * x[:, 5]
    y = (rng.random(n) < special.expit(index)) * 1.0 if binary else 10 + index + rng.standard_normal(n)
    return x * 10.0 ** rng.integers(-3, 4, p) + 5, y, rng.uniform(0.2, 3, n) if weighted else np.ones(n)


def standardised(x, weights):
    centred = x - np.average(x, axis=0, weights=weights)
    spread = np.sqrt(np.average(centred**2, axis=0, weights=weights))
    return centred / spread, spread


def assert_optimal(model, x, y, weights, level, ridge=0.0):
    """No column's gradient passes its penalty, and an active one's equals it."""
    z, spread = standardised(x, weights)
    coefs, residual = model.coef_ * spread, y - model.predict(x)
    gradient = np.average(z * residual[:, None], axis=0, weights=weights) - ridge * coefs
    assert abs(np.average(residual, weights=weights)) < 1e-8
    assert (np.abs(gradient) <= level + 1e-7).all()
    np.testing.assert_allclose(gradient[coefs != 0], (level * np.sign(coefs))[coefs != 0], atol=1e-7)


problems = st.builds(
    problem, st.integers(0, 2**32), st.sampled_from(list(SHAPES)), st.sampled_from([0, 0.5, 0.99]), *[st.booleans()] * 3
)


@settings(max_examples=120)
@given(problems, st.sampled_from([0.003, 0.02, 0.1]), st.sampled_from([1, 1, 0.5, 0]))
def test_fixed_penalties_meet_the_optimality_conditions(data, penalty, share):
    x, y, weights = data
    model = (learners.Lasso(penalty) if share == 1 else learners.ElasticNet(penalty, l1_ratio=share)).fit(*data)
    assert_optimal(model, x, y, weights, penalty * share, penalty * (1 - share))


@settings(max_examples=80)
@given(problems)
def test_the_tuned_lasso_is_optimal_at_the_penalty_that_it_chose(data):
    model = learners.Lasso().fit(*data)
    assert_optimal(model, *data, model.model_.fitted.penalties[0])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("share", [1, 0.3, 0])
def test_agrees_with_scikit_learn(shape, share):
    x, y, weights = problem(1, shape, weighted=True)
    z, spread = standardised(x, weights)
    other = (
        linear_model.ElasticNet(0.05, l1_ratio=share, tol=1e-13, max_iter=10**6)
        if share
        else linear_model.Ridge(0.05 * weights.sum())
    )
    ours = {1: learners.Lasso(0.05), 0: learners.Ridge(0.05)}.get(share, learners.ElasticNet(0.05, l1_ratio=share))
    np.testing.assert_allclose(ours.fit(x, y, weights).coef_ * spread, other.fit(z, y, weights).coef_, atol=1e-7)


def inner_folds(frame, **options):
    """The folds that an analysis tuned its first outer fold on, and that fold's fit of d."""
    with mock.patch.object(fit, "solve_all", wraps=fit.solve_all) as solve_all:
        frame.dml.fit("y", "d", pl.all(), **TEXTBOOK, **options)
    prepared, (equation,), _ = solve_all.call_args.args
    batch = prepared.design.batch
    return equation.folds.trains(batch, 0), equation.folds.split.inner(batch, 10), equation.fits["d"][0]


@pytest.mark.parametrize(("rows", "controls"), [(300, 20), (80, 150)])
def test_tuning_equals_a_slow_nested_cross_validation(rows, controls):
    frame = datasets.partially_linear(rows, controls, seed=3)
    training, inner, fitted = inner_folds(frame, learner="lasso")
    z, _ = standardised(frame.select(names(controls)).to_numpy()[training], None)
    d, inner = frame["d"].to_numpy()[training], inner[training]
    grid = np.abs(z.T @ d).max() / len(d) * np.geomspace(1, 1e-4 if rows > controls else 1e-2, 100)
    losses = np.zeros(100)
    for fold in range(10):
        train, test = inner != fold, inner == fold
        centre, mean = z[train].mean(axis=0), d[train].mean()
        coefs = linear_model.lasso_path(z[train] - centre, d[train] - mean, alphas=grid, tol=1e-8, max_iter=10**5)[1]
        losses += ((d[test, None] - mean - (z[test] - centre) @ coefs) ** 2).sum(axis=0)
    assert fitted.penalties[0] == pytest.approx(grid[losses.argmin()], rel=1e-9)


@pytest.mark.parametrize(("rows", "controls", "seed"), [(600, 15, 0), (200, 30, 1), (120, 200, 2), (120, 200, 3)])
def test_logistic_tuning_is_as_good_as_exact_inner_fits(rows, controls, seed):
    frame = datasets.partially_linear(rows, controls, binary=True, seed=seed)
    training, inner, fitted = inner_folds(frame, learner="lasso")
    x, d, inner = frame.select(names(controls)).to_numpy()[training], frame["d"].to_numpy()[training], inner[training]

    def loss(penalty):
        chances = np.empty(len(d))
        for fold in range(10):
            chances[inner == fold] = (
                learners.Lasso(penalty).fit(x[inner != fold], d[inner != fold]).predict(x[inner == fold])
            )
        return -np.log(np.where(d == 1, chances, 1 - chances)).mean()

    assert loss(fitted.penalties[0]) < 1.01 * min(map(loss, np.geomspace(0.2, 0.01, 12)))


def test_signal_behind_correlated_columns_is_found():
    """The loss first rises, as noise enters, and falls only far down the path."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 40))
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    y = 100 * (x[:, 1] - x[:, 0]) + rng.standard_normal(2000)
    assert learners.Lasso().fit(x, y).score(x, y) > 0.45


@pytest.mark.parametrize("learner", ["lasso", "plugin_lasso", "elastic_net", "ols", "sqrt_lasso"])
def test_columns_made_on_demand_equal_summed_cells(learner, monkeypatch):
    frame = datasets.partially_linear(400, 12, binary=True).with_columns(
        kind=(pl.col("x1") * 2).round().cast(pl.Int8).cast(pl.String).cast(pl.Categorical), w=pl.col("x2").abs() + 0.5
    )
    summed = frame.dml.fit("y", "d", pl.all(), weights="w", learner=learner, method="all")
    monkeypatch.setattr(moments, "_SMALL", 0)
    assert_same(frame.dml.fit("y", "d", pl.all(), weights="w", learner=learner, method="all"), summed)


@pytest.mark.parametrize("binary", [False, True])
def test_post_lasso_refits_what_the_lasso_kept(binary):
    x, y, _ = problem(2, "tall", binary=binary)
    kept = learners.Lasso(0.05).fit(x, y).coef_ != 0
    refit = (sm.GLM(y, sm.add_constant(x[:, kept]), sm.families.Binomial() if binary else None)).fit(tol=1e-13)
    assert 0 < kept.sum() < len(kept)
    np.testing.assert_allclose(learners.PostLasso(0.05).fit(x, y).predict(x), refit.fittedvalues, atol=1e-8)


def test_adaptive_lasso_is_a_lasso_on_columns_scaled_by_a_first_one():
    x, y, _ = problem(3, "square")
    first = np.abs(learners.Lasso().fit(x, y).coef_)
    other = linear_model.Lasso(0.02, tol=1e-13, max_iter=10**6).fit(x * first, y)
    np.testing.assert_allclose(learners.AdaptiveLasso(0.02).fit(x, y).predict(x), other.predict(x * first), atol=1e-7)


@pytest.mark.parametrize("shape", SHAPES)
def test_square_root_lasso_meets_its_optimality_conditions(shape):
    x, y, weights = problem(4, shape)
    model = learners.SqrtLasso().fit(x, y)
    penalty = 1.1 * stats.norm.ppf(1 - 0.05 / (2 * x.shape[1])) / len(y) ** 0.5
    assert_optimal(model, x, y, weights, penalty * np.sqrt(np.mean((y - model.predict(x)) ** 2)))


@pytest.mark.parametrize("shape", SHAPES)
def test_dantzig_equals_the_whole_linear_program(shape):
    x, y, weights = problem(5, shape)
    z, spread = standardised(x, weights)
    gram, target = z.T @ z / len(y), z.T @ y / len(y)
    whole = optimize.linprog(
        np.ones(2 * len(target)), np.block([[gram, -gram], [-gram, gram]]), np.r_[0.08 + target, 0.08 - target]
    )
    coefs = learners.Dantzig(0.08).fit(x, y).coef_ * spread
    assert np.abs(coefs).sum() == pytest.approx(whole.fun, rel=1e-7)
    assert np.abs(target - gram @ coefs).max() <= 0.08 + 1e-7


@pytest.mark.parametrize("logistic", [False, True])
@pytest.mark.parametrize("homoskedastic", [False, True])
def test_plugin_lasso_is_optimal_at_the_loadings_of_its_own_residuals(logistic, homoskedastic):
    x, y, _ = problem(6, "tall", correlation=0, binary=logistic)
    model = learners.PluginLasso(post=False, logistic=logistic, homoskedastic=homoskedastic).fit(x, y)
    (n, p), centred, residual = x.shape, x - x.mean(axis=0), y - model.predict(x)
    loadings = (
        centred.std(axis=0) * residual.std() if homoskedastic else np.sqrt(np.mean((centred.T * residual) ** 2, axis=1))
    )
    ratios = np.abs(centred.T @ residual) / (1.1 * n**0.5 * stats.norm.ppf(1 - 0.1 / np.log(n) / (2 * p)) * loadings)
    assert (model.coef_ != 0).sum() >= 2
    np.testing.assert_allclose(ratios[model.coef_ != 0], 1, atol=1e-3)
    assert ratios.max() < 1.001


@pytest.mark.parametrize("learner", ["lasso", "plugin_lasso", "post_lasso", "adaptive_lasso", "sqrt_lasso", "dantzig"])
def test_always_is_never_dropped(learner):
    frame = datasets.partially_linear(300, 30)
    analysis = frame.dml.analyze("y", "d", names(29), always="x30", learner=learner, method="all")
    assert analysis.selected().filter(control="x30")["share"].to_list() == [1.0] * 10


def test_a_huge_penalty_leaves_only_what_is_always_there():
    frame = datasets.partially_linear(300, 6)
    found = frame.dml.fit(
        "y", "d", names(6), always=["x1", "x2"], learner=learners.Lasso(1e6), method="partialling_out"
    )
    assert row(found)["estimate"] == pytest.approx(row(frame.dml.fit("y", "d", ["x1", "x2"], method="ols"))["estimate"])


@pytest.mark.parametrize(
    "learner", ["lasso", "plugin_lasso", "elastic_net", "linear", "sqrt_lasso", learners.Lasso(0.01)]
)
@pytest.mark.parametrize("options", [{"weights": "w"}, {"cluster": "firm"}])
def test_sparse_products_equal_dense_ones(learner, options, monkeypatch):
    rng = np.random.default_rng(1)
    frame = datasets.partially_linear(1200, 3, binary=True).with_columns(
        kind=pl.Series(rng.choice(list("abcdefgh"), 1200)), size=pl.Series(rng.choice(list("sml"), 1200)),
        w=rng.uniform(0.5, 2, 1200), firm=rng.integers(0, 60, 1200),
    ).with_columns(y=pl.col("y") + 2 * (pl.col("kind") < "c"))  # fmt: skip
    call = {
        "y": "y",
        "d": "d",
        "x": [*names(3), "kind", "size"],
        "learner": learner,
        "method": ["ols", "dml2"],
        **options,
        **(TEXTBOOK if learner == "lasso" else {}),
    }
    dense = frame.dml.fit(**call)
    monkeypatch.setattr(moments, "MANY_LEVELS", 0)
    # Tuning walks the path to a looser tolerance there, and may stop a step away.
    assert_same(frame.dml.fit(**call), dense, rtol=2e-3 if learner == "lasso" else 1e-6)


def test_plugin_loadings_sum_each_clusters_scores():
    rng = np.random.default_rng(1)
    frame = datasets.partially_linear(900, 3).with_columns(
        firm=pl.int_range(900) // 6, kind=pl.Series(rng.choice(list("abc"), 900))
    )
    frame = frame.with_columns(
        y=pl.col("y") + 3 * (pl.col("kind") == "a") + pl.Series(rng.standard_normal(150).repeat(6))
    )
    fitted = frame.dml.with_residuals(
        "y",
        "d",
        [*names(3), "kind"],
        cluster="firm",
        folds=1,
        learner=learners.PluginLasso(post=False),
        **TEXTBOOK_RESIDUALS,
    )
    x = frame.select(*names(3), "kind").to_dummies("kind").to_numpy()
    scores = ((x - x.mean(axis=0)) * fitted["y_resid"].to_numpy()[:, None]).reshape(150, 6, 6).sum(axis=1)
    ratios = (
        np.abs(scores.sum(axis=0)) / np.linalg.norm(scores, axis=0) / (1.1 * stats.norm.ppf(1 - 0.1 / np.log(900) / 12))
    )
    assert ratios[[0, 3]] == pytest.approx(1, abs=1e-3)
    assert ratios.max() < 1.001
