"""The default's adaptive splines and kernel ridge, and the test for curves that calls on them."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from dmlframe.kernels import knots
from dmlframe.learners import Auto
from dmlframe.learners.binning import coarse_bins

SHAPES = {
    "corner": (lambda x: 2.0 * (x[0] > 0.37) * (x[1] < 0.6) + x[2], 0.012),
    "hyperbola": (lambda x: 1.5 * (x[0] * x[1] > 0.3), 0.04),
    "wave": (lambda x: np.sin(1.3 * x[0] - 2 * x[1]), 0.015),
    "bump": (lambda x: 2 * np.exp(-((x[0] - 0.4) ** 2) - x[1] ** 2) + x[3], 0.01),
}


def test_a_scan_gives_the_gains_of_least_squares():
    rng = np.random.default_rng(0)
    x, parent, weights = rng.integers(9, size=300) / 3, rng.standard_normal(300).clip(0), rng.uniform(1, 2, 300)
    y, root = parent * (x > 1) + rng.standard_normal(300), weights**0.5

    def loss(*shapes):
        return np.linalg.lstsq((np.array([x**0, *shapes]) * parent * root).T, y * root, rcond=None)[1][0]

    bins, binned = coarse_bins(x[None])
    (found,) = knots.scan(binned, bins.sizes, bins.centres, parent, weights * y, weights, np.ones(1, bool), 1)
    steps = [loss(x) - loss(x, x > knot) for knot in np.unique(x)[:-1]]
    hinges = [loss(x) - loss(x, np.maximum(x, knot)) for knot in np.unique(x)[1:-1]]
    assert_allclose(found, [loss() - loss(x), max(steps), max(hinges), np.argmax(steps), np.argmax(hinges)])


@pytest.mark.parametrize("name", SHAPES)
def test_sharp_and_smooth_shapes_are_learned(name):
    """Each bound is at most a twentieth or so of its shape's variance."""
    (shape, bound), rng = SHAPES[name], np.random.default_rng(0)
    x, new = rng.standard_normal((2, 4, 2500))
    found = Auto().fit(x.T, shape(x) + 0.5 * rng.standard_normal(2500)).predict(new.T)
    assert np.mean((found - shape(new)) ** 2) < bound


def members(x, y, d):
    frame = pl.DataFrame({"y": y, "d": d, **{f"x{j}": column for j, column in enumerate(x)}})
    return set(frame.dml.analyze("y", "d", pl.all(), n_jobs=1).learners().filter(target="y")["member"])


def test_linear_data_seldom_pay_for_curves():
    rng, curved = np.random.default_rng(0), 0
    for _ in range(30):
        *x, d, noise = rng.standard_normal((12, 600))
        curved += "spline_lasso" in members(x, x[0] + x[1] + noise, d)
    assert curved <= 6


@pytest.mark.parametrize(
    "shape",
    [lambda x: x[3] * x[4], lambda x: x[2] * x[3] * x[4], lambda x: 3 * (x[5] > 1.6), lambda x: abs(sum(x)) / 2],
)
def test_a_curve_with_no_line_in_it_is_noticed(shape):
    *x, d, noise = np.random.default_rng(0).standard_normal((10, 600))
    assert "adaptive_splines" in members(x, x[0] + 0.6 * shape(x) + noise, d)


@pytest.mark.parametrize("binary", [False, True])
def test_units_and_order_change_no_curved_prediction(binary):
    rng = np.random.default_rng(1)
    x = np.vstack([rng.standard_normal((2, 900)), rng.lognormal(size=900), rng.integers(12, size=900)])
    signal = 2 * np.sin(x[0] + x[1]) + 2 * (x[3] > 4) * np.log(x[2]) + rng.standard_normal(900)
    frame = pl.DataFrame(
        {"id": range(900), "y": rng.standard_normal(900), "d": 1.0 * (signal > 0) if binary else signal}
    )
    frame = frame.hstack(pl.DataFrame(x.T, ["a", "b", "c", "e"]))
    other = frame.with_columns(pl.col("a", "c", "e") * 37.1 - 500).reverse()
    first, second = (each.dml.with_residuals("y", "d", ["a", "b", "c", "e"], key="id") for each in (frame, other))
    assert first["d_resid"].var() < 0.6 * frame["d"].var()
    assert_allclose(first["d_hat"], second["d_hat"].reverse(), atol=1e-5)


@pytest.mark.parametrize("name", ["exact square", "exact step", "one odd row", "separated", "copies", "wide weights"])
def test_degenerate_targets_are_fitted(name):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((400, 3))
    y = {
        "exact step": 3.0 * (x[:, 0] > 0.2) + 1,
        "one odd row": x[:, 0] ** 2 + 30 * (np.arange(400) == 7),
        "separated": 1.0 * (x[:, 0] ** 2 > 1),
    }.get(name, x[:, 0] ** 2)
    x = np.c_[x, x, x[:, 0] > 0] if name == "copies" else x
    found = Auto().fit(x, y, np.exp(4 * rng.standard_normal(400)) if name == "wide weights" else None).predict(x)
    assert np.median(np.abs(found - y)) < 0.15 * y.std()


def rare_jump(seed):
    """The outcome leaps by 30 in a tail that holds about 40 treated rows and 4 untreated ones."""
    rng, n = np.random.default_rng(seed), 1500
    x = rng.standard_normal((3, n))
    tail = x[0] > 1.9
    d = rng.random(n) < np.where(tail, 0.9, 0.4)
    return pl.DataFrame(x.T).with_columns(d=d, y=d + 30 * tail + x[1] ** 2 + rng.standard_normal(n))


def test_a_jump_that_one_arm_barely_reaches_is_learned_from_the_other():
    """Missing the jump in the untreated arm's model would move the ATT by about 2."""
    found = pl.concat(rare_jump(seed).dml.fit("y", "d", pl.all(), estimand="att", n_jobs=1) for seed in range(4))
    assert (found["estimate"] - 1).abs().max() < 0.3
