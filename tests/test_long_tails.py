"""The default learner stays sane on controls with long tails, and still follows a true curve into one."""

import numpy as np
import polars as pl
from helpers import QUIET
from long_tailed import revenue, rmse

import dmlframe

# Tails this long may be remarked on. The estimates are what is tested here.
pytestmark = QUIET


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
