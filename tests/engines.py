"""Sending a frame to an engine, and checking that it gives the answer that the frame gives in memory."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
from helpers import names
from polars.testing import assert_frame_equal

import dmlframe
from dmlframe import DMLWarning, datasets

X = [*names(4), "region"]
ROWS = 3000


class Engine(NamedTuple):
    name: str
    send: Callable  # a Polars frame, in a number of partitions
    fetch: Callable


def mixed_columns():
    rng = np.random.default_rng(3)
    return datasets.partially_linear(ROWS, 4, seed=3).with_columns(
        id=rng.permutation(ROWS) - 1000,
        label=pl.Series([f"row é{i}" for i in range(ROWS)]),
        region=rng.choice(["north", "south", "east"], ROWS),
        firm=pl.Series([f"firm {i}" for i in rng.integers(0, 80, ROWS)]),
        shop=rng.integers(0, 12, ROWS),
        w=rng.uniform(0.5, 2, ROWS),
        treated=pl.col("x1") * 0.4 + rng.standard_normal(ROWS) > 0,
    )


def agree(engine, frame, verb=dmlframe.fit, parts=2, order=None, **options):
    """The same values, types and warnings as in memory, in the caller's kind of frame."""
    sent, results, messages = engine.send(frame, parts), [], []
    for each in (frame, sent):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DMLWarning)
            results.append(verb(each, **options))
        messages.append([str(warning.message) for warning in caught])
    assert type(results[1]) is type(sent)
    assert messages[0] == messages[1]
    expected, found = results[0], engine.fetch(results[1])
    if order:
        expected, found = expected.sort(order), found.sort(order)
    assert_frame_equal(found, expected, rel_tol=1e-8, abs_tol=1e-12)
    return found
