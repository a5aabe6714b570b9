import pickle

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import assert_same, polars_of, quiet
from linear_analyses import X
from linear_analyses import analyze_ate as analyze
from pytest import approx
from sklearn.dummy import DummyRegressor

from dmlframe import DMLError, datasets


def rows(size=2000, seed=0):
    rng, index = np.random.default_rng(seed), np.arange(size)
    frame = datasets.heterogeneous(size, seed=seed)
    return frame.with_columns(site=index % 50, fold=index // 50 % 4, w=rng.uniform(0.5, 2, size))


def signal(frame):
    """Without controls and with a known propensity, it needs only the other folds' means."""
    y, d, w, fold = (frame[name].to_numpy() for name in ("y", "d", "w", "fold"))
    g0, g1 = (np.array([np.average(y, weights=w * (fold != k) * (d == arm)) for k in range(4)])[fold] for arm in (0, 1))
    return g1 - g0 + d * (y - g1) / 0.5 - (1 - d) * (y - g0) / 0.5


PLAIN = {"x": [], "propensity": 0.5, "folds": "fold", "weights": "w", "vcov": "HC1"}


def top(predictions, weights, share):
    """How much of each row is in the top share, the slow way."""
    above, tied = ((compare(predictions, predictions[:, None]) @ weights) for compare in (np.greater, np.equal))
    return ((share * weights.sum() - above) / tied).clip(0, 1)


@pytest.mark.parametrize("on", ["x1", pl.col("x1").round().alias("tied")])
def test_new_rows_against_a_slow_curve_and_the_jackknife(on, kind):
    new = rows(400, seed=1)
    cate = analyze(kind(rows()), **PLAIN).cate(on)
    found = polars_of(cate.qini(kind(new), points=4))
    gains, w, predicted = signal(new), new["w"].to_numpy(), cate.predict(new)["effect"].round(9).to_numpy()
    expected = [np.average(gains * top(predicted, w, share), weights=w) for share in (0.25, 0.5, 0.75, 1)]
    assert found["estimate"].to_list() == approx(expected)
    assert found["random"].to_list() == approx((found["share"] * expected[-1]).to_list())
    assert found["std_error"][-1] == approx(sm.WLS(gains, np.ones(400), w).fit(cov_type="HC1").bse[0])
    order = np.sign(predicted[:, None] - predicted)

    def area(w):
        return (w * gains) @ order @ w / w.sum() ** 2 / 2

    left_out = np.array([area(w * (np.arange(400) != row)) for row in range(400)])
    assert found["area"][0] == approx(area(w))
    assert (found["area_high"][0] - found["area"][0]) / 1.966 == approx(left_out.std() * 399**0.5, rel=0.02)


def test_each_fold_is_ranked_by_the_folds_before_it():
    frame = rows(800)
    gains, w, fold, x = signal(frame), frame["w"].to_numpy(), frame["fold"].to_numpy(), frame[X[1:3]].to_numpy()
    added = np.zeros(800)
    for k in (1, 2, 3):
        line = sm.WLS(gains[fold < k], sm.add_constant(x[fold < k]), w[fold < k]).fit()
        added[fold == k] = gains[fold == k] * (top(x[fold == k] @ line.params[1:], w[fold == k], 0.5) - 0.5)
    expected = 0.5 * np.average(gains, weights=w) + np.average(added[fold > 0], weights=w[fold > 0])
    fit = analyze(frame, **PLAIN)
    for cate in (fit.cate(X[1:3]), fit.cate(X[1:3], learner="linear")):
        assert cate.qini(points=2)["estimate"][0] == approx(expected)


@pytest.mark.parametrize("options", [{}, {"cluster": "site", "repeats": 2}, {"estimand": "coef"}])
def test_the_curve_is_near_the_truth(options):
    fit = analyze(rows(), **options)
    for found in (fit.cate(X).qini(points=4), fit.cate(X, learner="lasso").qini(rows(seed=1), points=4)):
        truth = found["share"] + pl.Series([0.3178, 0.3989, 0.3178, 0])  # the effect is 1 + a standard normal
        assert ((found["estimate"] - truth).abs() < 3.5 * found["std_error"]).all()
        assert found["area"][0] == approx(0.2821, abs=0.06)
        assert found["p_area"][0] < 1e-6


def test_the_curve_ends_at_the_average_effect():
    fit = analyze(rows(), cluster="site", weights="w")
    assert_same(fit.cate("x1").qini().tail(1), fit.tidy())


def test_a_gain_counts_rows_alike_however_much_their_treatment_varies():
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    d = rng.standard_normal(4000) * np.exp(2 * x)
    fit = analyze(pl.DataFrame({"x": x, "d": d, "y": x * d + rng.normal(0, 0.1, 4000)}), x="x", estimand="coef")
    assert fit.tidy()["estimate"][0] > 0.7
    assert fit.cate("x").qini(points=2)["estimate"].to_list() == approx([0.375, 0.5], abs=0.02)


def test_equal_predictions_give_the_random_line():
    found = analyze(rows()).cate("x1", learner=DummyRegressor()).qini()
    assert found["estimate"].to_list() == approx(found["random"].to_list())
    assert found.select("area", "p_area").row(0) == (0, 1)
    assert "by lot" in found["note"][0]


def test_groups_and_row_order(kind):
    frame, new = (rows(seed=seed).with_columns(part=pl.col("site") % 2) for seed in (0, 1))
    cate, alone = analyze(kind(frame.reverse()), by="part").cate("x1"), analyze(frame.filter(part=1)).cate("x1")
    assert_same(polars_of(cate.qini(points=3)).filter(part=1), alone.qini(points=3))
    with quiet():
        found = polars_of(cate.qini(kind(new.filter(part=1)), points=3))
    assert_same(found.filter(part=1), alone.qini(new.filter(part=1), points=3))
    assert "lack its group" in found.filter(part=0)["note"].item()


def test_new_rows_need_no_fold_column():
    assert analyze(rows(), folds="fold").cate("x1").qini(rows(seed=1).drop("fold"), points=2)["p_area"][0] < 1e-6


def test_what_is_refused():
    frame = rows()
    cate = analyze(frame, weights="w").cate("x1")
    for ask, cause in [
        (lambda: cate.qini(pl.concat([frame.head(500), rows(500, 1)])), "50% of these rows were in the fit"),
        (lambda: cate.qini(rows(seed=1).drop("y")), "the fit used: 'y'"),
        (lambda: cate.qini(rows(seed=1).drop("w")), "the fit used: 'w'"),
        (lambda: cate.qini(rows(seed=1).lazy()), "Collect it"),
        (lambda: cate.qini(points=1), "points="),
        (pickle.loads(pickle.dumps(cate)).qini, "needs the fitted rows"),
        (analyze(frame, estimand="att").cate("x1").qini, "on the treated"),
        (analyze(frame, estimand="coef", method="ols").cate("x1").qini, "cross-fitted"),
    ]:
        with pytest.raises(DMLError, match=cause):
            ask()


def test_the_charts_hold_the_tables():
    pytest.importorskip("altair")
    cate = analyze(rows()).cate(X, learner="linear")
    drawn = pl.DataFrame(cate.plot_qini(points=5).data["values"]).sort("share")
    assert drawn["estimate"].to_list() == approx([0, *cate.qini(points=5)["estimate"]])
    drawn, table = pl.DataFrame(cate.plot_calibration().data["values"]), cate.tidy()
    for name, column in ("Predicted", "predicted"), ("Estimated", "estimate"):
        assert drawn.filter(kind=name)["estimate"].to_list() == approx(table[column].to_list())
    groups = analyze(rows().with_columns(half=pl.col("site") % 2), by="half").cate("x1")
    for chart in (groups.plot_qini(points=3), groups.plot_calibration(3)):
        assert {each["panel"] for each in chart.data["values"]} == {"half = 0", "half = 1"}
