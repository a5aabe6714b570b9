"""The clean data that the tests of inputs spoil in one way each, and ways to ask about it."""

import warnings

import numpy as np
import polars as pl
import pytest
from helpers import assert_no_interval, row

import dmlframe
from dmlframe import DMLError, DMLWarning

REGIONS = np.array(["north", "south", "east", "west"])


def clean(rows=240, seed=0):
    """`y` moves by 0.5 with the dose `d` and by 1 with the flag `t`. `a`, `b` and `region` confound both."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows))
    level = rng.integers(0, 4, rows)
    shift = np.array([0.0, 2.0, -1.0, 1.0])[level]
    d = a + 0.5 * b + shift + rng.normal(size=rows)
    t = (rng.random(rows) < 1 / (1 + np.exp(-0.5 * a))).astype(np.int64)
    y = 0.5 * d + t + a + b + shift + rng.normal(size=rows)
    return pl.DataFrame({"id": np.arange(rows), "y": y, "d": d, "t": t, "a": a, "b": b, "region": REGIONS[level]})


def noise(rows=240, seed=1):
    return pl.Series(np.random.default_rng(seed).normal(size=rows))


def fit(frame, **options):
    return dmlframe.fit(frame, **{"y": "y", "d": "d", "x": ["a", "b", "region"], "learner": "lasso", **options})


def refusal(frame, **options):
    with pytest.raises(DMLError) as caught:
        fit(frame, **options)
    return str(caught.value)


def warned(call, *args, **options):
    """What a call returns, and the text of each of its warnings, which must all be ours."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(*args, **options)
    assert {each.category for each in caught} <= {DMLWarning}, [str(each.message) for each in caught]
    return result, [str(each.message) for each in caught]


def withheld(frame, **options):
    """Why a fit gives its estimate without an interval, which is both its note and its one warning."""
    result, messages = warned(fit, frame, **options)
    assert_no_interval(result)
    assert messages == [row(result)["note"]]
    return messages[0]


def put(name, value, rows):
    """An expression that writes `value` into some rows of a column."""
    return pl.when(pl.int_range(pl.len()).is_in(list(rows))).then(pl.lit(value)).otherwise(name).alias(name)


def assert_near(result, truth):
    answer = row(result)
    assert abs(answer["estimate"] - truth) < 3.5 * answer["std_error"] < 1
