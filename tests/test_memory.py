"""What a call allocates stays within its limit, and is freed when it returns, without the cycle collector."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
import scipy.sparse.linalg  # noqa: F401  (or the first test to absorb would count its import)
from helpers import TEXTBOOK, assert_same, names, quiet
from sklearn.linear_model import Ridge

import dmlframe
from dmlframe.core.batches import Batch
from dmlframe.core.memory import reserved
from dmlframe.core.moments import Moments
from dmlframe.core.sparse import Entries
from dmlframe.core.workers import Workers
from dmlframe.estimands import QTE
from dmlframe.learners import Lasso, Tree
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


def traced(call, frame, first=None):
    """The most bytes that NumPy and Python hold at once during a call."""
    with quiet():
        (first or call)(frame[:60])  # loads the kernels
        tracemalloc.start()
        try:
            call(frame)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def peak(frame, **options):
    return traced(
        lambda rows: rows.dml.fit(cs.starts_with("y"), "d", X, n_jobs=1, repeats=1, **options),
        frame,
        lambda rows: rows.dml.fit("y1", "d", names(2), n_jobs=1, repeats=1, learner=options["learner"]),
    )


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


def panel(rows, controls):
    row = pl.int_range(rows)
    return table(rows, controls).with_columns(unit=row // 10, period=row % 10, store=row * 7919 % 400)


@pytest.fixture
def in_pieces(monkeypatch):
    """Swept controls are made a piece at a time, as they are on many rows."""
    monkeypatch.setattr("dmlframe.core.pieces._WORTH_HOLDING", 0)
    monkeypatch.setattr("dmlframe.core.pieces._PIECE", 2000)
    monkeypatch.setattr("dmlframe.core.pieces._FEWEST_ROWS", 70)


def test_absorbing_holds_no_second_copy_of_the_controls(in_pieces, monkeypatch):
    monkeypatch.setattr("dmlframe.core.pieces._FEWEST_ROWS", 1000)
    few, many = (peak(panel(20_000, count), learner="lasso", absorb=["unit", "period"]) for count in (10, 20))
    assert (many - few) / (10 * 8 * 20_000) < 1.5


@pytest.mark.parametrize("learner", ["lasso", "ols", "tree", "plugin_lasso", "auto"])
@pytest.mark.parametrize("absorb", [["unit", "period"], ["unit", "store"]], ids=["dense", "sparse"])
def test_controls_swept_in_pieces_give_the_same_fit(learner, absorb, request):
    frame = panel(1200, 3).with_columns(
        kind=(pl.col("x1") * 2).round().clip(-1, 1).cast(pl.String).cast(pl.Categorical),
        fixed=pl.col("unit") % 7,
        w=1 + pl.col("x2").abs(),
    )
    options = {"x": [*names(3), "fixed", "kind"], "absorb": absorb, "weights": "w", "learner": learner, "repeats": 1}
    with quiet():
        held = frame.dml.fit("y1", "d", **options)
        request.getfixturevalue("in_pieces")
        assert_same(frame.dml.fit("y1", "d", **options), held)


def test_a_clustered_plugin_lasso_holds_no_second_copy_of_the_controls():
    few, many = (peak(panel(20_000, count), learner="plugin_lasso", cluster="unit") for count in (10, 20))
    assert (many - few) / (10 * 8 * 20_000) < 1.5


def test_pairs_of_clusters_as_many_as_the_rows_add_few_columns():
    frame = panel(140_000, 2)
    one, two = (peak(frame, learner="ols", cluster=cluster) for cluster in ("unit", ["unit", "period"]))
    assert (two - one) / (8 * len(frame)) < 16


def test_a_many_level_control_is_summed_once_and_gets_no_square_table(monkeypatch):
    frame, passes = panel(20_000, 2).with_columns(x3=pl.col("store").cast(pl.String).cast(pl.Categorical)), []
    join = Entries.join
    monkeypatch.setattr(Entries, "join", lambda *parts: passes.append(None) or join(*parts))
    assert peak(frame, learner="lasso") < 8 * 400**2 * 11
    assert len(passes) == 1


def test_a_sum_of_targets_has_the_products_that_its_own_rows_give(monkeypatch):
    frame = table(3000, 2, 2).with_columns(
        x3=(pl.int_range(3000) % 160).cast(pl.String).cast(pl.Categorical),
        x4=pl.col("x1").sign().add(pl.col("x2").sign()).cast(pl.String).cast(pl.Categorical),
    )
    with quiet():
        combined = frame.dml.fit(["y1", "y2"], "d", X, learner=Lasso(0.01), repeats=1)
        monkeypatch.setattr(Moments, "combines", False)
        assert_same(frame.dml.fit(["y1", "y2"], "d", X, learner=Lasso(0.01), repeats=1), combined)


def test_effects_keep_less_of_their_fit_than_an_analysis_does():
    frame, options = (
        table(70_000, 2).with_columns(pl.col("d") + 2 * pl.col("y1").shuffle(0) > 0),
        {"learner": "ols", "estimand": "ate", "n_jobs": 1},
    )
    effects = traced(lambda rows: rows.dml.with_effects("y1", "d", X, on="x1", learner_effect="ols", **options), frame)
    assert (traced(lambda rows: rows.dml.analyze("y1", "d", X, **options), frame) - effects) / (8 * len(frame)) > 10


@pytest.mark.parametrize("learner", ["auto", "linear", "lasso"])
def test_quantiles_made_anew_for_each_pass_are_the_same(learner, monkeypatch):
    frame = table(1500, 2).with_columns(pl.col("d") > 0)
    options = {"estimand": [QTE([0.3, 0.6]), QTE([0.3, 0.6], tail=True)], "learner": learner, "repeats": 1}
    with quiet():
        held = frame.dml.fit("y1", "d", X, **options)
        monkeypatch.setattr("dmlframe.equations.remembered._WORTH_HOLDING", 0)
        assert_same(frame.dml.fit("y1", "d", X, **options), held)


def test_a_further_quantile_adds_less_than_a_column(monkeypatch):
    monkeypatch.setattr("dmlframe.equations.remembered._WORTH_HOLDING", 0)
    frame = table(200_000, 2).with_columns(pl.col("d") > 0)
    few, many = (peak(frame, learner="linear", estimand=QTE(np.linspace(0.2, 0.8, count))) for count in (2, 6))
    assert (many - few) / (4 * 8 * len(frame)) < 1


@pytest.mark.parametrize("d", ["d", pl.col("d") > 0], ids=["continuous", "binary"])
def test_spline_terms_made_in_pieces_give_the_same_fit(d, monkeypatch):
    kind = (pl.col("x1") * 2).round().clip(-1, 1).cast(pl.String).cast(pl.Categorical)
    frame = table(1200, 3).with_columns(d=pl.col("d") + pl.col("x2").abs() - 1, x4=kind).with_columns(d=d)
    with quiet():
        whole = frame.dml.fit("y1", "d", X, learner="spline_lasso", repeats=1)
        for name, value in ("_ROWS_AT_ONCE", 500), ("_WORTH_HOLDING", 0):
            monkeypatch.setattr(f"dmlframe.learners.spline.{name}", value)
        for name, value in ("_COPIED", 0), ("_AT_ONCE", 100):
            monkeypatch.setattr(f"dmlframe.core.moments.{name}", value)
        assert_same(frame.dml.fit("y1", "d", X, learner="spline_lasso", repeats=1), whole)
