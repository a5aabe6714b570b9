"""Rounding decides nothing in a lasso's choices, where a logistic fit ends, or in an inverse."""

import numpy as np
import polars as pl
import pytest
from draws import controls
from helpers import quiet

from dmlframe import learners
from dmlframe.core.arrays import pseudo_inverse
from dmlframe.kernels import lasso


def faint(seed):
    """A signal behind two correlated columns, so that it is a near thing how far the tuning looks."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((120, 12)) ** 3
    x[:, :2] = 0.1 * rng.standard_normal((120, 2)) + rng.standard_normal((120, 1))
    return x, 4 * (x[:, 0] - x[:, 1]) + rng.standard_normal(120)


def coefs_with_the_grid_moved(x, y, nudge):
    solve = lasso.solve

    def nudged(gram, trainings, targets, factors, penalties, *rest):
        solve(gram, trainings, targets, factors, penalties * (1 + nudge), *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lasso, "solve", nudged)
        return learners.Lasso().fit(x, y).coef_


@pytest.mark.parametrize("seed", [24, 154, 184])
def test_it_does_not_matter_on_which_side_of_the_first_kink_rounding_puts_the_first_penalty(seed):
    above, below, well_below = (coefs_with_the_grid_moved(*faint(seed), nudge) for nudge in (1e-13, -1e-13, -1e-8))
    np.testing.assert_allclose(below, above, atol=1e-9)
    assert np.abs(well_below - above).max() > 0.01  # the side does matter for this problem


def rare_and_collinear(seed):
    """About 20 events, which some rare levels and flags separate."""
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(80, 260))
    x = rng.standard_normal((5, rows)) + rng.choice([0, 1, 6]) * rng.standard_normal(rows)
    index, flag = rng.choice([0, 1, 3]) * np.abs(x[0]) + rng.logistic(size=rows), rng.random(rows) < 0.04
    more = {"sum": x[0] + x[1], "copy": -2 * x[0], "flag": flag, "kind": [f"k{k}" for k in rng.geometric(0.45, rows)]}
    targets = {"y": rng.standard_normal(rows), "d": index > np.sort(index)[-20], "id": np.arange(rows)}
    return pl.DataFrame(controls(x) | more | targets)


@pytest.mark.parametrize("learner", ["linear", "post_lasso", "spline_lasso"])
def test_rare_events_get_the_same_predictions_in_any_order_and_units(learner):
    for seed in range(6):
        frame = rare_and_collinear(seed)
        moved, x = frame.reverse().with_columns(pl.col("^x.*$") * 37 + 5), frame.drop("y", "d", "id").columns
        with quiet():
            first, second = (
                each.dml.with_residuals("y", "d", x, key="id", learner=learner, repeats=1).sort("id")["d_hat"]
                for each in (frame, moved)
            )
        np.testing.assert_allclose(first, second, atol=1e-6)


def test_a_column_of_zeros_has_zeros_in_the_inverse():
    columns = np.random.default_rng(0).standard_normal((5, 50)) * np.array([[1], [1], [0], [1], [1]])
    products = columns @ columns.T
    assert pseudo_inverse(products) == pytest.approx(np.linalg.pinv(products), abs=1e-12)
