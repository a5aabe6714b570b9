"""What a call allocates stays within its limit, and is freed when it returns, without the cycle collector."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from helpers import TEXTBOOK, assert_same, names, quiet
from sklearn.linear_model import Ridge

import dmlframe
from dmlframe.core.batches import Batch
from dmlframe.core.memory import reserved
from dmlframe.core.workers import Workers
from dmlframe.learners import Tree
from dmlframe.learners.names import NAMED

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


def table(rows, controls, outcomes=1):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, controls))
    d = x[:, 0] + rng.normal(size=rows)
    y = (0.5 * d + x[:, 0] * x[:, 1])[:, None] + rng.normal(size=(rows, outcomes))
    return pl.from_numpy(np.column_stack([x, d, y]), [*names(controls), "d", *names(outcomes, "y")], orient="row")


def peak(frame, **options):
    """The most bytes that NumPy and Python hold at once during a fit."""
    with quiet():
        frame[:60].dml.fit("y1", "d", names(2), n_jobs=1, repeats=1, learner=options["learner"])  # loads the kernels
        tracemalloc.start()
        try:
            frame.dml.fit(cs.starts_with("y"), "d", X, n_jobs=1, repeats=1, **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("learner", "outcomes"), [("lasso", 100), ("spline_lasso", 8)])
def test_an_outcome_adds_little_more_than_its_own_columns(learner, outcomes):
    """The products of 200 outcomes with each other would take 90 kB an outcome, and a dictionary's far more."""
    few, many = (peak(table(200, 4, count), learner=learner) for count in (outcomes, 2 * outcomes))
    assert (many - few) / outcomes < {"lasso": 60e3, "spline_lasso": 120e3}[learner]


@pytest.mark.parametrize("lazy", [False, True])
def test_outcomes_past_one_bundle_equal_their_own_fits(lazy):
    frame, options = table(200, 3, 37).with_row_index("id"), {"learner": "lasso", "key": "id"}
    together = (frame.lazy() if lazy else frame).dml.fit(names(37, "y"), "d", X, **options).lazy().collect()
    for place in (0, 16, 25, 36):
        assert_same(together[place], frame.dml.fit(f"y{place + 1}", "d", X, **options))


def test_a_copy_of_a_late_outcome_is_still_refused():
    with pytest.raises(dmlframe.DMLError, match="'x2' is a copy of 'y37'"):
        table(200, 3, 37).with_columns(y37="x2").dml.fit(names(37, "y"), "d", X, learner="lasso")


@pytest.mark.parametrize("learner", [*NAMED, Ridge()], ids=str)
def test_every_learner_refuses_a_wide_table_past_the_limit(learner):
    with pytest.raises(dmlframe.DMLError, match="past the memory limit"):
        table(100, 400).dml.fit("y1", "d", X, learner=learner, memory_limit=5e5)


def test_ridge_is_refused_before_it_tunes(monkeypatch):
    monkeypatch.setattr("dmlframe.learners.solver.tune_mixed", None)
    with pytest.raises(dmlframe.DMLError, match="past the memory limit"):
        table(100, 400).dml.fit("y1", "d", X, learner="ridge", memory_limit=1e7)


def test_a_forest_that_must_be_kept_counts_against_the_limit():
    frame, options = table(2000, 2).with_row_index("id"), {"key": "id", "memory_limit": 5e6, **TEXTBOOK}
    with pytest.raises(dmlframe.DMLError, match="Set max_train_rows="):
        frame.lazy().dml.fit("y1", "d", X, learner="forest", **options)
    assert frame.lazy().dml.fit("y1", "d", X, learner="forest", max_train_rows=200, **options).collect().height == 1


def test_large_allocations_take_turns_and_small_ones_overlap():
    both, inside, most = threading.Barrier(2, timeout=60), [], []

    def large(_):
        both.wait()
        with reserved(60, 100):
            inside.append(None)
            threading.Event().wait(0.02)
            most.append(len(inside))
            inside.pop()

    def small(_):
        with reserved(50, 100):
            both.wait()

    Workers(2).map(large, [0, 1])
    Workers(2).map(small, [0, 1])
    assert most == [1, 1]


def test_models_that_were_dropped_refuse_to_predict():
    class Asking(Tree):
        def cross_fit(self, task):
            batch = task.sample.resident[0]
            return super().cross_fit(task).predict(task.features.block(batch), task.folds.held_out(batch))

    with pytest.raises(RuntimeError, match="dropped"):
        table(100, 2).dml.fit("y1", "d", X, learner=Asking())
