"""Simulated revenue with a long tail."""

import numpy as np
import polars as pl


def revenue(seed, buyers=1.0, rows=2000):
    """An experiment with an effect of 0.5 on revenue that is its lognormal past value times noise."""
    rng = np.random.default_rng(seed)
    past, d = rng.lognormal(0, 1.7, rows), rng.random(rows) < 0.5
    y = past * rng.lognormal(0, 0.5, rows) * (rng.random(rows) < buyers) + 0.5 * d
    return pl.DataFrame({"y": y, "d": d, "past": past, "expected": buyers * np.exp(0.125) * past})


def rmse(estimates):
    return np.sqrt(np.mean((np.array(estimates) - 0.5) ** 2))
