"""Residual columns carry their design, so that `with_residuals(...).dml.estimate()` is `fit`."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from draws import chance
from helpers import QUIET, assert_same, polars_of

import dmlframe
from dmlframe import DMLError

LABELS = ["term", "contrast", "method", "learner", "outcome", "estimand", "n_obs"]
DESIGNS = {
    "plain": {},
    "clusters": {"cluster": "school"},
    "two-way clusters": {"cluster": ["school", "week"]},
    "weights": {"weights": "w"},
    "absorbed": {"absorb": ["week", "school"], "weights": "w"},
    "absorbed, no clusters": {"absorb": "school", "cluster": []},
    "groups": {"by": "half", "cluster": "school"},
    "instrument": {"z": "z"},
    "two outcomes and treatments": {"y": ["y", "other"], "d": ["d", "offer"]},
    "three arms": {"d": "arm", "by": "half"},
    "few doses": {"d": "visits"},
    "units": {"d": "policy", "x": ["x", "funding"]},
    "units in one group": {"d": "mixed", "x": ["x", "funding"], "by": "half"},
    "thin levels": {"x": ["x", "teacher"]},
    "a thin arm": {"d": "pilot"},
    "noisy enough to repeat": {"by": "tenth", "x": ["x", "z", "w", "visits", "other"]},
}


@pytest.fixture(scope="module")
def pupils():
    rng, rows = np.random.default_rng(0), 900
    school, teacher = rng.integers(30, size=rows), rng.integers(100, size=rows)
    x, z, other, noise = rng.standard_normal((4, rows))
    funding, policy = rng.standard_normal((2, 30))[:, school]
    skill, half = rng.standard_normal(100)[teacher], rng.integers(2, size=rows)
    d = x + z + skill + funding + rng.standard_normal(rows)
    return pl.DataFrame(
        {
            "id": np.arange(rows),
            "school": school,
            "teacher": [f"teacher {each}" for each in teacher],
            "week": rng.integers(12, size=rows),
            "half": half,
            "tenth": rng.integers(10, size=rows),
            "w": rng.uniform(0.2, 3, rows),
            "x": x,
            "z": z,
            "funding": funding,
            "d": d,
            "offer": chance(rng, x),
            "pilot": np.arange(rows) < 6,
            "visits": rng.integers(4, size=rows),
            "arm": rng.choice(["control", "a", "b"], rows),
            "policy": policy,
            "mixed": np.where(half, policy, d),
            "other": other,
            "y": 0.5 * d + x + skill + funding + noise,
        }
    )


pytestmark = QUIET


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_the_chain_equals_fit_through_a_filter_and_a_file(pupils, design, kind, tmp_path):
    options = {"y": "y", "d": "d", "x": "x", "learner": "lasso", **design}
    frame = pl.concat([pupils, pupils.head(5).with_columns(x=None)], how="vertical_relaxed")
    residuals, path = kind(frame).dml.with_residuals(**options), tmp_path / "residuals.parquet"
    if isinstance(residuals, pd.DataFrame):
        residuals.dropna(subset="x").to_parquet(path)
    else:
        residuals.drop_nulls("x").reverse().write_parquet(path)
    expected = frame.dml.fit(**options)
    for read in pl.read_parquet, pd.read_parquet, pl.scan_parquet:
        found = read(path).dml.estimate()
        found = polars_of(found.collect() if isinstance(found, pl.LazyFrame) else found)
        assert_same(found, expected)
        assert found.select(LABELS).rows() == expected.select(LABELS).rows()


@pytest.mark.parametrize("name", ["clusters", "three arms", "units", "groups"])
def test_a_lazy_chain_equals_fit(pupils, name):
    options = {"y": "y", "d": "d", "x": "x", "key": "id", **DESIGNS[name]}
    assert_same(pupils.lazy().dml.with_residuals(**options).dml.estimate().collect(), pupils.dml.fit(**options))


def test_thin_levels_in_a_lazy_frame_are_refused_and_the_remedy_works(pupils):
    options = {"y": "y", "d": "d", "x": ["x", "teacher"], "key": "id"}
    with pytest.raises(DMLError, match=r"'teacher'.*Collect it first"):
        pupils.lazy().dml.with_residuals(**options)
    assert_same(pupils.dml.with_residuals(**options).dml.estimate(), pupils.lazy().dml.fit(**options).collect())


def test_named_residuals_inherit_the_design_unless_it_is_overridden(pupils):
    residuals = pupils.dml.with_residuals("y", "d", "x", cluster="school", weights="w")
    assert_same(residuals.dml.estimate("y_resid", "d_resid"), residuals.dml.estimate())
    bare = residuals.drop("dml_design").dml.estimate("y_resid", "d_resid", vcov="HC1")
    assert_same(residuals.dml.estimate(cluster=[], weights=[], vcov="HC1"), bare)


def test_a_filter_to_one_group_gives_its_row(pupils):
    options = {"y": "y", "d": "d", "x": ["x", "z"], "by": "tenth"}
    found = pupils.dml.with_residuals(**options).filter(tenth=3).dml.estimate()
    assert_same(found, pupils.dml.fit(**options).filter(tenth=3))


def test_two_calls_keep_a_design_each(pupils):
    both = pupils.dml.with_residuals("y", "d", "x", weights="w").dml.with_residuals("other", "offer", "x", folds="fold")
    assert_same(both.dml.estimate("y_resid", "d_resid"), pupils.dml.fit("y", "d", "x", weights="w"))
    assert_same(both.dml.estimate("other_resid", "offer_resid"), both.dml.fit("other", "offer", "x", folds="fold"))
    with pytest.raises(DMLError, match="several calls"):
        both.dml.estimate()


def test_residuals_that_were_made_again_have_the_latest_design(pupils):
    first = pupils.dml.with_residuals("y", "d", "x", weights="w").drop("y_hat", "y_resid", "d_hat", "d_resid", "fold")
    again, expected = (
        first.dml.with_residuals("y", "d", "x", cluster="school"),
        pupils.dml.fit("y", "d", "x", cluster="school"),
    )
    assert_same(again.dml.estimate(), expected)
    assert_same(again.dml.estimate("y_resid", "d_resid"), expected)


def test_the_one_residual_of_several_arms_is_pointed_to_its_successors(pupils):
    with pytest.raises(DMLError, match=r"call estimate\(\) with no arguments"):
        pupils.dml.with_residuals("y", "arm", "x").dml.estimate("y_resid", ["arm_a_resid", "arm_b_resid"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop("school"), "'school' in cluster=, which the frame no longer has"),
        (lambda frame: frame.drop("dml_design"), "Name the residuals"),
        (lambda frame: frame.with_columns(dml_design=pl.lit("mine")), "does not hold what with_residuals wrote"),
        (lambda frame: frame.with_columns(dml_design=pl.lit('{"version":2}')), "later release"),
    ],
)
def test_a_damaged_design_is_an_error(pupils, change, message):
    with pytest.raises(DMLError, match=message):
        change(pupils.dml.with_residuals("y", "d", "x", cluster="school", learner="ols")).dml.estimate()


def test_residuals_that_were_stored_in_format_one_still_open():
    """The file was written by with_residuals, and the figures are those of fit on the same call."""
    stored = pl.read_parquet(Path(__file__).parent / "data" / "residuals_format_1.parquet")
    found = dmlframe.estimate(stored)
    assert found.select("half", "term", "contrast").rows() == [
        (half, "arm", f"{arm} - control") for half in (0, 1) for arm in "ab"
    ]
    assert found["estimate"].to_list() == pytest.approx(
        [0.9306705086, 0.060813037, 0.4892579442, -0.258902113], rel=1e-8
    )
    assert found["std_error"].to_list() == pytest.approx(
        [0.1845948609, 0.2390998644, 0.2464902298, 0.2934941447], rel=1e-8
    )
