"""What a call allocates is freed when it returns, without waiting for the cycle collector."""

import gc
import threading
import weakref

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest

import dmlframe
from dmlframe.core.batches import Batch
from dmlframe.core.workers import Workers

X = cs.starts_with("x")
CALLS = {
    "fit": lambda df: df.dml.fit("y", "d", X, n_jobs=1),
    "groups": lambda df: df.with_columns(g=pl.col("x1") > 0).dml.fit("y", "d", X, by="g", learner="lasso", n_jobs=1),
    "residuals": lambda df: df.dml.with_residuals("y", "d", X, learner="lasso", n_jobs=1),
    "effects": lambda df: df.dml.with_effects("y", "d", X, learner="lasso", n_jobs=1),
    "policy": lambda df: df.dml.analyze("y", "d", X, estimand="ate", learner="lasso", n_jobs=1).policy("x1"),
    "calibration": lambda df: (
        df.dml.analyze("y", "d", X, estimand="ate", learner="lasso", n_jobs=1).cate("x1", learner="lasso").test()
    ),
}


def batches():
    return sum(type(each) is Batch for each in gc.get_objects())


@pytest.mark.filterwarnings("ignore::dmlframe.DMLWarning")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_rows_outlive_a_call(call):
    df = dmlframe.datasets.heterogeneous(600)
    call(df)  # compiling leaves cycles of its own
    gc.collect()
    gc.disable()
    try:
        before = batches()
        call(df)
        assert batches() == before
    finally:
        gc.enable()


def test_work_within_work_keeps_no_results_while_the_other_thread_is_busy():
    workers, both, alive = Workers(2), threading.Barrier(2, timeout=60), []

    def outer(item):
        both.wait()
        made = [weakref.ref(each) for each in workers.map(np.zeros, [3, 4])]
        alive.extend(each() is not None for each in made)
        both.wait()

    workers.map(outer, [0, 1])
    assert alive == [False] * 4
