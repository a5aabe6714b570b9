"""The default on long-tailed revenue, beside least squares and the true mean.

python -m pytest benchmarks/statistics/long_tails.py
"""

import pytest
from helpers import QUIET
from long_tailed import revenue, rmse

import dmlframe

pytestmark = QUIET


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
