"""The default learner stays sane on controls with long tails, and still follows a true curve into one."""

import numpy as np
import polars as pl
import pytest
from helpers import QUIET

import dmlframe

# Tails this long may be remarked on. The estimates are what is tested here.
pytestmark = QUIET


def revenue(seed, buyers=1.0, rows=2000):
    """An experiment with an effect of 0.5 on revenue that is its lognormal past value times noise."""
    rng = np.random.default_rng(seed)
    past, d = rng.lognormal(0, 1.7, rows), rng.random(rows) < 0.5
    y = past * rng.lognormal(0, 0.5, rows) * (rng.random(rows) < buyers) + 0.5 * d
    return pl.DataFrame({"y": y, "d": d, "past": past, "expected": buyers * np.exp(0.125) * past})


def rmse(estimates):
    return np.sqrt(np.mean((np.array(estimates) - 0.5) ** 2))


@pytest.mark.parametrize("buyers", [1.0, 0.4])
def test_past_revenue_helps_about_as_much_as_the_true_mean_would(buyers):
    default, oracle, unadjusted, least_squares = [], [], [], []
    for seed in range(60):
        frame = revenue(seed, buyers)
        default.append(dmlframe.fit(frame, "y", "d", "past", estimand="ate", propensity=0.5, n_jobs=1)["estimate"][0])
        least_squares.append(dmlframe.fit(frame, "y", "d", "past", method="ols", n_jobs=1)["estimate"][0])
        y, d, expected = (frame[name].to_numpy() for name in ("y", "d", "expected"))
        oracle.append((y - expected)[d].mean() - (y - expected)[~d].mean())
        unadjusted.append(y[d].mean() - y[~d].mean())
    assert rmse(default) < rmse(unadjusted)
    assert rmse(default) < 1.05 * rmse(least_squares)  # sixty draws cannot tell a closer gap
    assert rmse(default) < 1.25 * rmse(oracle)


def test_predictions_past_the_last_row_grow_no_faster_than_a_line():
    for seed in range(20):
        frame = revenue(seed)
        model = dmlframe.learners.Auto().fit(frame.select("past").to_numpy(), frame["y"].to_numpy())
        far = 10 * frame["past"].max()
        assert abs(model.predict(np.array([[far]]))[0]) < 10 * far


def test_a_true_square_is_followed_into_the_tail():
    estimates = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = rng.exponential(size=2000)
        d = 0.5 * x**2 + rng.normal(size=2000)
        frame = pl.DataFrame({"y": 0.5 * d + 0.5 * x**2 + rng.normal(size=2000), "d": d, "x": x})
        estimates.append(dmlframe.fit(frame, "y", "d", "x", n_jobs=1)["estimate"][0])
    assert rmse(estimates) < 1.5 / np.sqrt(2000)  # knowing both curves gives 1/√n
