"""What the learners miss in both the treatment and the outcome: taken out where it can be, and else allowed for."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from draws import controls, fit
from helpers import assert_same, names, quiet, row
from sklearn.tree import DecisionTreeRegressor

from dmlframe import DMLWarning, learners
from dmlframe.sources import backend

EFFECT = 0.5


def confounded(rng, x, on_d, on_y, binary=False):
    d = on_d + rng.standard_normal(len(on_d))
    d = (d > 0) * 1.0 if binary else d
    return pl.DataFrame({**controls(x), "d": d, "y": EFFECT * d + on_y + rng.standard_normal(len(d))})


def dense(rng, rows=400, count=30, size=0.25, sign=1):
    x = rng.standard_normal((count, rows))
    return confounded(rng, x, size * x.sum(axis=0), sign * size * x.sum(axis=0))


def chequered(rng, rows=2000, binary=False, sign=1):
    """A pattern in two of eight controls, which a tree of few leaves cannot follow."""
    x = rng.standard_normal((8, rows))
    pattern = np.sign(np.sin(2 * x[2]) * np.sin(2 * x[5])) + x[2] + x[5]
    return confounded(rng, x, 0.5 * pattern, sign * pattern, binary)


STUMPY = learners.Tree(max_depth=3)


def covers(result):
    return result["conf_low"] < EFFECT < result["conf_high"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_lassos_shrinkage_is_taken_out(sign):
    frame, lasso = dense(np.random.default_rng(0), sign=sign), learners.Lasso(penalty=0.1)
    exact = sm.OLS(frame["y"].to_numpy(), sm.add_constant(frame.select("d", *names(30)).to_numpy())).fit()
    with quiet():
        default, shrunk = (row(fit(frame, learner=lasso, score=score)) for score in ("auto", "iv_type"))
    assert abs(shrunk["estimate"] - exact.params[1]) > 2 * exact.bse[1]
    assert abs(default["estimate"] - exact.params[1]) < 0.7 * exact.bse[1]
    assert default["std_error"] == pytest.approx(exact.bse[1], rel=0.3)


def test_the_estimate_is_least_squares_of_the_residuals_beside_the_kept_controls(monkeypatch):
    rng = np.random.default_rng(1)
    shop = rng.integers(0, 3, 400)
    frame = dense(rng, count=15, size=1).with_columns(shop=pl.Series(shop).cast(str) + "a", w=rng.uniform(1, 3, 400))
    frame = frame.with_columns(pl.col("y", "d") + 3 * shop, e=pl.col("x1") + rng.standard_normal(400))
    options = {"y": "y", "d": ["d", "e"], "x": [*names(15), "shop"], "weights": "w", "learner": learners.Lasso(0.1)}
    estimates = frame.dml.fit(**options)["estimate"]
    monkeypatch.setattr("dmlframe.equations.baseline.unshrunk", lambda fit, _: fit)
    plain = frame.dml.with_residuals(**options)
    columns = np.column_stack([plain.select("d_resid", "e_resid", *names(15)), np.eye(3)[shop, :]])
    expected = sm.WLS(plain["y_resid"].to_numpy(), columns, frame["w"].to_numpy()).fit().params[:2]
    np.testing.assert_allclose(estimates, expected, rtol=1e-6)


def test_double_selection_with_a_tuned_lasso_does_not_select_on_the_effect():
    frame = dense(np.random.default_rng(2), 150, 100, 0).with_columns(pl.col("y", "d") + pl.col("x1"))
    before, after = (
        row(fit(frame.with_columns(pl.col("y") + c * pl.col("d")), method="double_selection", learner="lasso"))
        for c in (0, 7)
    )
    assert (after["estimate"] - 7, after["std_error"]) == pytest.approx((before["estimate"], before["std_error"]))


CASES = {
    "ridge": (dense, {"learner": learners.Ridge(penalty=0.7)}),
    "too weak to keep": (lambda rng: dense(rng, 400, 200, 0.07), {"learner": "plugin_lasso"}),
    "alike": (chequered, {"learner": STUMPY}),
    "opposed": (lambda rng: chequered(rng, sign=-1), {"learner": STUMPY}),
    "ate": (lambda rng: chequered(rng, 4000, True), {"learner": STUMPY, "estimand": "ate"}),
    "att": (lambda rng: chequered(rng, 4000, True), {"learner": STUMPY, "estimand": "att"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_interval_shows_a_bias_that_the_learner_leaves(case):
    design, options = CASES[case]
    for seed in range(3):
        frame = design(np.random.default_rng(seed))
        with quiet():
            default, plain = (row(fit(frame, vcov=vcov, **options)) for vcov in ("auto", "HC3"))
        assert covers(default)
        assert not covers(plain)
        assert default["std_error"] < 3 * abs(default["estimate"] - EFFECT)


def test_sound_data_pay_little(monkeypatch):
    frames = [dense(np.random.default_rng(seed), 600, 5) for seed in range(25)]

    def errors():
        return np.array([row(fit(frame, learner="spline_lasso"))["std_error"] for frame in frames])

    allowed = errors()
    monkeypatch.setattr("dmlframe.engine.solving._leftovers", lambda *_: [])
    assert 1 <= (allowed / errors()).mean() < 1.1


def test_shocks_that_a_cluster_shares_are_no_learning_error():
    def design(rng):
        firm = np.arange(1200) // 20
        x, (on_d, on_y) = rng.standard_normal((3, 60))[:, firm], rng.standard_normal((2, 60))[:, firm]
        return confounded(rng, x, on_d, on_y).with_columns(firm=firm)

    with quiet():
        ratios = [
            np.divide(*(row(fit(frame, cluster="firm", learner=STUMPY, vcov=v))["std_error"] for v in ("auto", "HC3")))
            for frame in map(design, map(np.random.default_rng, range(10)))
        ]
    assert np.median(ratios) < 1.25


@pytest.mark.parametrize(("design", "learner"), [(chequered, STUMPY), (dense, learners.Lasso(0.3))])
def test_the_chain_a_stream_and_other_units_agree(design, learner, monkeypatch):
    monkeypatch.setattr(backend, "BATCH_ROWS", 300)
    frame = design(np.random.default_rng(3)).with_row_index("id")
    options = {"y": "y", "d": "d", "x": frame.drop("y", "d", "id").columns, "key": "id", "learner": learner}
    with quiet():
        whole = frame.dml.fit(**options)
        assert row(whole)["std_error"] > 1.2 * row(frame.dml.fit(**options, vcov="HC3"))["std_error"]
        assert_same(frame.dml.with_residuals(**options).dml.estimate(), whole)
        assert_same(frame.reverse().lazy().dml.fit(**options).collect(), whole)
        assert_same(frame.with_columns(pl.col("^x.*$") * 37 + 5).dml.fit(**options), whole, rtol=1e-6)


def test_an_interval_that_the_bias_rules_says_so():
    with pytest.warns(DMLWarning, match="learners missed some of what moves both"):
        fit(chequered(np.random.default_rng(4)), learner=STUMPY)


@pytest.mark.parametrize("seed", range(4))
def test_a_constant_prediction_leaves_an_interval(seed):
    rng = np.random.default_rng(seed)
    x, d = rng.standard_normal(300), rng.random(300) < 0.5
    frame = pl.DataFrame({"y": x * d, "d": d, "x": x, "firm": np.arange(300) % 30})
    options = {"learner": "ols", "learner_y": DecisionTreeRegressor(), "cluster": "firm"}
    with quiet():
        assert row(frame.dml.fit("y", "d", "x", estimand="ate", **options))["std_error"] > 0
