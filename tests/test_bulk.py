"""Many small groups are fitted together, and each must equal its own fit."""

import warnings

import numpy as np
import polars as pl
import pytest
from helpers import names
from polars.testing import assert_frame_equal

from dmlframe.engine import fit
from dmlframe.learners import Lasso


def draw(sizes, width, seed=0):
    rng, rows = np.random.default_rng(seed), sum(sizes)
    x = rng.standard_normal((width, rows))
    d = x[0] + x[-1] / 2 + rng.standard_normal(rows)
    y = -2 * d + x[0] + x[width // 2] + rng.exponential(2, rows)
    frame = pl.DataFrame(
        {"y": y, "d": d, "g": np.repeat(np.arange(len(sizes)), sizes), **dict(zip(names(width), x, strict=True))}
    )
    return frame.sample(fraction=1, shuffle=True, seed=seed)


def in_bulk(frame, monkeypatch, **options):
    """The groups that were fitted together. The result and its warnings must equal the general path's."""
    together, done, results = fit.fit_ordinary_groups, {}, []
    for replacement in (lambda *given: done.update(together(*given)) or done, lambda *_: {}):
        monkeypatch.setattr(fit, "fit_ordinary_groups", replacement)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = frame.dml.fit("y", "d", pl.selectors.starts_with("x"), by="g", **{"learner": "lasso"} | options)
        results.append((found, [str(each.message) for each in caught]))
    assert_frame_equal(results[0][0], results[1][0], rel_tol=1e-7, abs_tol=1e-10)
    assert results[0][1] == results[1][1]
    return set(done)


@pytest.mark.parametrize(
    ("sizes", "width", "options"),
    [
        ([100] * 40, 12, {}),
        ([500] * 10, 20, {"seed": 3}),
        ([60, 61, 61, 200, 90, 90, 90, 75, 1000, 45], 6, {"folds": 3}),
        ([40] * 20, 1, {"repeats": 1, "learner": Lasso(cv=4, penalties=30)}),
        ([64] * 20, 14, {"folds": 10}),
    ],
)
def test_groups_in_bulk_equal_their_own_fits(monkeypatch, sizes, width, options):
    assert len(in_bulk(draw(sizes, width), monkeypatch, **options)) >= 0.8 * len(sizes)


@pytest.mark.parametrize(
    ("sizes", "width", "least"),
    [([470, 500, 640, 810, 900, 1300, 2000, 560], 8, 5), ([35, 41, 49, 38] * 2, 4, 6), ([500] * 8, 20, 3)],
)
def test_the_default_in_bulk_equals_each_own_fit(monkeypatch, sizes, width, least):
    assert len(in_bulk(draw(sizes, width), monkeypatch, learner="auto")) >= least


@pytest.mark.parametrize(
    ("sizes", "width", "learner", "least"),
    [
        ([100] * 30 + [41, 57, 333], 6, "lasso", 26),
        ([35, 49] * 10, 2, "lasso", 12),
        ([470, 500, 640] * 3, 8, "auto", 4),
    ],
)
def test_a_key_decides_the_folds_in_bulk_too(monkeypatch, sizes, width, learner, least):
    frame = draw(sizes, width).with_columns(id=pl.format("r{}", pl.int_range(pl.len()).over("g")))
    spoilt = pl.when(g=0, id="r1").then(pl.lit("r2")).when(g=1, id="r1").then(None).otherwise("id")
    done = in_bulk(frame.with_columns(id=spoilt), monkeypatch, key="id", learner=learner)
    assert len(done) >= least and done.isdisjoint({0, 1})


@pytest.mark.parametrize("key", [None, "id"])
def test_the_buckets_of_a_lazy_frame_are_fitted_in_bulk(monkeypatch, key):
    frame = draw([60, 90, 75] * 12, 3).with_row_index("id")
    options = {"y": "y", "d": "d", "x": names(3), "by": "g", "learner": "lasso", "key": key}
    expected, together, buckets = frame.dml.fit(**options), fit.fit_ordinary_groups, []
    monkeypatch.setattr(fit, "fit_ordinary_groups", lambda *given: buckets.append(together(*given)) or buckets[-1])
    found = frame.lazy().dml.fit(**options, memory_limit=170_000).collect()
    assert len(buckets) > 1 and sum(map(len, buckets)) >= 30
    assert_frame_equal(found, expected, rel_tol=1e-7)


def test_a_group_with_curves_takes_the_general_path(monkeypatch):
    frame = draw([600] * 8, 3).with_columns(
        d=pl.col("d") + (pl.col("g") == 0) * pl.col("x1").abs(), y=pl.col("y") + (pl.col("g") == 1) * pl.col("x1") ** 2
    )
    done = in_bulk(frame, monkeypatch, learner="auto")
    assert done and done.isdisjoint({0, 1})


def test_collinear_and_rare_controls_give_the_same_lassos(monkeypatch):
    flag = pl.col("x2") > 1.8
    frame = draw(list(range(70, 86)), 4).with_columns(x2=flag, x7=~flag, x8=pl.col("x1") + pl.col("x3"))
    assert len(in_bulk(frame, monkeypatch)) >= 8


def test_ties_and_long_tails_are_ordinary(monkeypatch):
    frame = draw([120] * 20, 5).with_columns(
        x2=pl.col("x2") > 0, x3=(pl.col("x3") * 8 + 40).round(), x4=(2 * pl.col("x4")).exp(), y=pl.col("y").round()
    )
    assert len(in_bulk(frame, monkeypatch)) >= 16


def test_numbers_that_act_as_labels_take_the_general_path(monkeypatch):
    level = pl.int_range(pl.len()).over("g") % pl.when(g=0).then(6).otherwise(5)
    effect = 3 * (level % 2)
    frame = draw([600] * 8, 3).with_columns(x1=level, d=pl.col("d") + effect, y=pl.col("y") + 5 * effect)
    done = in_bulk(frame, monkeypatch)
    assert done and 0 not in done


def test_a_group_that_needs_a_message_takes_the_general_path(monkeypatch):
    frame, first = draw([100] * 20 + [12], 4), pl.int_range(pl.len()).over("g") < 3
    troubles = [
        ("x1", pl.when(~first).then("x1")),
        ("x1", pl.when(first).then(-999).otherwise("x1")),
        ("x1", pl.when(first).then(float("inf")).otherwise("x1")),
        ("x1", pl.col("d") * 2),
        ("x1", pl.col("y") + pl.col("x2") / 1000),
        ("x1", pl.lit(1.0)),
        ("d", pl.lit(1.0)),
        ("d", pl.col("d") > 0),
        ("d", pl.col("d").round().clip(-1, 1)),
        ("d", pl.when(first).then("d").otherwise(0)),
        ("d", pl.col("x1") + pl.col("x2")),
        ("y", pl.col("d") * 3),
        ("y", pl.col("y") > 0),
        ("y", pl.col("y") * 1e70),
    ]
    for group, (name, values) in enumerate(troubles):
        frame = frame.with_columns(pl.when(g=group).then(values).otherwise(name).alias(name))
    copied = frame.filter(g=len(troubles)).head(50)
    frame = pl.concat([frame.filter(pl.col("g") != len(troubles)), copied, copied])
    assert in_bulk(frame, monkeypatch) == set(range(len(troubles) + 1, 20))


@pytest.mark.parametrize(
    "options",
    [{"vcov": "HC3"}, {"weights": pl.col("x1").abs()}, {"learner_d": "ridge"}, {"always": "x1"}, {"repeats": 2}],
)
def test_other_options_take_the_general_path(monkeypatch, options):
    assert not in_bulk(draw([60] * 8, 3), monkeypatch, **options)
