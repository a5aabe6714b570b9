"""Small simulations, for tests of coverage."""

from typing import NamedTuple

import numpy as np
import polars as pl
import polars.selectors as cs
from helpers import quiet

import dmlframe


class Coverage(NamedTuple):
    share: float
    bias: float
    spread: float  # of the estimates
    noise: float  # of the bias
    std_error: float  # the mean reported


def controls(x):
    return {f"x{j}": values for j, values in enumerate(x, 1)}


def chance(rng, index):
    """True with the logistic chance of `index`."""
    return rng.logistic(size=len(index)) < index


def fit(frame, **options):
    """Of `y` on `d`, with the columns that start with x as controls."""
    return dmlframe.fit(frame, "y", "d", cs.starts_with("x"), n_jobs=1, **options)


def coverage(design, truth, draws=100, **options):
    """Every draw must give an interval."""
    with quiet():
        found = pl.concat(fit(design(np.random.default_rng(seed)), **options) for seed in range(draws))
    assert not found["conf_low"].has_nulls()
    share = ((found["conf_low"] <= truth) & (truth <= found["conf_high"])).mean()
    spread = found["estimate"].std()
    return Coverage(share, found["estimate"].mean() - truth, spread, spread / draws**0.5, found["std_error"].mean())
