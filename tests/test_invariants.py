"""The five statements that always hold, for every built-in learner, on both kinds of frame."""

import random

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import NETS_TAKE_WEIGHTS, NUMBERS, QUIET, assert_same, polars_of
from hypothesis import given, settings
from hypothesis import strategies as st

import dmlframe
from dmlframe.learners import NAMED, Best, Forest, NeuralNet, Stack
from dmlframe.sources import memory

SMALLER = {"forest": Forest(trees=30), "neural_net": NeuralNet(layers=(8,), epochs=3)}
LEARNERS = {name: SMALLER.get(name, name) for name in NAMED if name != "neural_net" or NETS_TAKE_WEIGHTS} | {
    "stack": Stack(["lasso", "tree"]),
    "best": Best(["ridge", "tree"]),
}
X = ["age", "flag", "income", "region", "score"]

every_learner = pytest.mark.parametrize("learner", LEARNERS.values(), ids=LEARNERS)
few = settings(max_examples=3)


pytestmark = QUIET


@st.composite
def problems(draw):
    """A frame with mixed controls, perhaps only discrete ones, and options that change how it is split."""
    rng, n = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(420, 520))
    score, income = rng.standard_normal(n), rng.lognormal(10, 1, n)
    age, region = rng.integers(20, 60, n), rng.integers(0, 4, n)
    if draw(st.booleans()):
        score, income, age = score.round(), income > 3e4, age // 20
    signal = score + (score > 0.4) * 2 + 0.3 * region
    d = (signal + 2 * rng.logistic(size=n) > 1).astype(int) if draw(st.booleans()) else signal + rng.standard_normal(n)
    frame = pl.DataFrame(
        {
            "y": 0.5 * d + signal + rng.standard_normal(n),
            "d": d,
            "age": age,
            "flag": rng.random(n) < 0.3,
            "income": income * 1.0,
            "region": np.array(["north", "east", "south", "west"])[region],
            "score": score,
            "id": rng.permutation(n),
            "half": rng.integers(0, 2, n),
            "firm": rng.integers(0, 40, n),
            "w": rng.uniform(0.5, 2, n),
        }
    )
    options = draw(st.sampled_from([{}, {"weights": "w"}, {"cluster": "firm"}]))
    return frame, {"y": "y", "d": "d", "x": X, "seed": draw(st.integers(0, 99)), **options}


kinds = st.sampled_from([lambda frame: frame, pl.DataFrame.to_pandas])


@every_learner
@few
@given(problems(), kinds)
def test_the_same_call_gives_the_same_answer_on_any_number_of_threads(learner, problem, kind):
    frame, options = problem
    before = np.random.get_state()[1].copy(), random.getstate()
    first = dmlframe.fit(kind(frame), learner=learner, n_jobs=1, **options)
    assert_same(first, dmlframe.fit(kind(frame), learner=learner, n_jobs=3, **options), rtol=1e-12)
    assert (np.random.get_state()[1] == before[0]).all()
    assert random.getstate() == before[1]


@every_learner
@few
@given(problems(), st.permutations(X))
def test_order_unused_columns_index_and_kind_of_frame_do_not_matter(learner, problem, order):
    frame, options = problem
    shuffled = frame.sample(fraction=1, shuffle=True, seed=1).drop("half").with_columns(noise=pl.int_range(pl.len()))
    other = shuffled.select(reversed(shuffled.columns)).to_pandas().set_index(pd.Index([7] * len(frame)))
    assert_same(frame.dml.fit(learner=learner, **options), other.dml.fit(learner=learner, **{**options, "x": order}))


@every_learner
@few
@given(problems(), kinds)
def test_a_group_equals_its_rows_alone(learner, problem, kind):
    frame, options = problem
    grouped = polars_of(kind(frame).dml.fit(learner=learner, by="half", **options))
    assert_same(grouped.filter(half=1), kind(frame.filter(half=1)).dml.fit(learner=learner, **options))


@settings(max_examples=2)
@given(problems(), kinds)
def test_a_row_of_a_list_equals_that_call_alone(problem, kind):
    frame, options = problem
    together = polars_of(kind(frame).dml.fit(method="all", learner=LEARNERS, **options))
    assert together.filter(method="dml2")["learner"].to_list() == list(LEARNERS)
    for found in together.filter(pl.col("method") != "dml1").iter_slices(1):
        alone = kind(frame).dml.fit(
            method=found["method"][0], learner=LEARNERS.get(found["learner"][0], "auto"), **options
        )
        assert_same(found, alone)


@every_learner
@few
@given(problems(), kinds)
def test_the_chain_equals_fit(learner, problem, kind):
    frame, options = problem
    folded = kind(frame).dml.with_folds(4, cluster=options.get("cluster"))
    shared = {name: options[name] for name in ("weights", "cluster") if name in options}
    chained = folded.dml.with_residuals(learner=learner, folds="fold", **options).dml.estimate(
        "y_resid", "d_resid", folds="fold", method=["dml1", "dml2"], **shared
    )
    assert_same(chained, folded.dml.fit(learner=learner, folds="fold", method=["dml1", "dml2"], **options))


@every_learner
@few
@given(problems(), kinds, st.sampled_from([1e-6, 0.37, 1e5]), st.sampled_from([-3.0, 1e4]))
def test_units_change_the_answer_only_as_the_algebra_says(learner, problem, kind, scale, shift):
    frame, options = problem
    moved = frame.with_columns(
        (pl.col("y", "score", "age", "income") + shift) * scale, d=(pl.col("d") + shift) * 4, w=pl.col("w") * scale
    )
    expected = frame.dml.fit(learner=learner, key="id", **options).with_columns(pl.col(NUMBERS) * scale / 4)
    assert_same(kind(moved).dml.fit(learner=learner, key="id", **options), expected, rtol=1e-6)


@every_learner
@few
@given(problems())
def test_several_batches_equal_one(learner, problem):
    frame, options = problem
    whole = frame.dml.fit(learner=learner, method="all", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "BATCH_ROWS", 47)
        assert_same(frame.dml.fit(learner=learner, method="all", **options), whole)


@pytest.mark.parametrize("estimand", ["ate", "att", "late"])
@pytest.mark.parametrize("learner", ["lasso", "auto"])
@settings(max_examples=3)
@given(problem=problems(), absorbed=st.booleans())
def test_the_statements_hold_for_average_effects(estimand, learner, problem, absorbed):
    frame, options = problem
    offered = (pl.col("id") * 7919 % 101) / 101 + pl.col("score") / 10 > 0.5
    frame = frame.with_columns(z=offered, d=offered ^ (pl.col("id") % 9 == 0))
    options |= {"estimand": estimand, "learner": learner, "key": "id", "z": "z" if estimand == "late" else None}
    options |= {"absorb": "firm"} if absorbed else {}
    alone = frame.dml.fit(**options, n_jobs=1)
    assert_same(frame.reverse().to_pandas().dml.fit(**options | {"x": X[::-1]}, n_jobs=3), alone)
    listed = frame.dml.fit(**options | {"estimand": ["coef", estimand], "learner": ["tree", learner]})
    assert_same(listed.filter(estimand=estimand, learner=learner), alone)
    grouped = pl.concat([frame.with_columns(copy=1), frame.with_columns(copy=2, y=-pl.col("y"))])
    assert_same(grouped.dml.fit(**options, by="copy")[0], alone)
    moved = frame.with_columns(pl.col("y", "score", "income") * 37 + 5)
    assert_same(moved.dml.fit(**options), alone.with_columns(pl.col(NUMBERS) * 37), rtol=1e-6)
