"""Values from R (glmnet 4.1, hdm 0.3.2, estimatr, sandwich) on the simulated `textbook` data."""

import numpy as np
import polars as pl
import pytest
from helpers import TEXTBOOK, names, row
from pytest import approx

import dmlframe
from dmlframe.learners import Forest, Lasso, Tree

X = names(10)
KINDS = ["HC0", "HC1", "HC2", "HC3"]


def both(frame, **options):
    result = dmlframe.fit(frame, "y", "d", X, folds="fold", method=["dml1", "dml2"], **TEXTBOOK, **options)
    return (*result["estimate"], *result["std_error"])


@pytest.mark.parametrize("seed", range(5))
def test_cross_validated_lasso(textbook, seed):
    assert both(textbook, learner="lasso", seed=seed) == approx(
        [1.9944517324, 1.9946193207, 0.023926935, 0.023926935], abs=5e-4
    )


def test_lasso_at_a_fixed_penalty(textbook, kind):
    found = both(kind(textbook), learner_y=Lasso(penalty=0.05), learner_d=Lasso(penalty=0.01))
    assert found == approx([1.9952601368, 1.9953899693, 0.02407259839, 0.02407259839], abs=1e-5)


def test_plugin_lasso(textbook, kind):
    found = both(kind(textbook), learner="plugin_lasso")
    assert found == approx([1.9939494477, 1.9941802591, 0.023663614273, 0.023663614273], rel=1e-9)


@pytest.mark.parametrize(
    ("method", "learner", "estimate", "std_error", "within"),
    [
        ("dml1", "lasso", 1.994326, 0.023927, 5e-4),
        ("dml2", Lasso(tune="once"), 1.99448, 0.02392815, 5e-4),
        ("dml2", "plugin_lasso", 1.99418, 0.02366582, 1e-5),
        ("dml2", Tree(min_leaf=10, prune=0.001), 1.620865, 0.02828379, 0.15),
        ("dml2", Forest(trees=1000, min_leaf=10), 1.950607, 0.0246481, 0.03),
    ],
)
def test_published_rows(textbook, method, learner, estimate, std_error, within):
    found = row(textbook.dml.fit("y", "d", X, folds="fold", method=method, learner=learner, **TEXTBOOK))
    assert found["estimate"] == approx(estimate, abs=within)
    assert found["std_error"] == approx(std_error, abs=min(within, 1e-3))


@pytest.mark.parametrize(
    ("method", "estimate", "errors"),
    [
        ("ols", 1.9964619869, [0.023650810065, 0.023665013335, 0.023665455989, 0.023680113479]),
        ("partialling_out", 1.9947590217, [0.023645043553, 0.023646225894, 0.023647318264, 0.023649593361]),
        ("double_selection", 1.9964796599, [0.023651296431, 0.023664315385, 0.023664755799, 0.023678225075]),
    ],
)
def test_textbook_methods(textbook, method, estimate, errors):
    for vcov, error in zip(KINDS, errors, strict=True):
        found = row(textbook.dml.fit("y", "d", X, method=method, learner="plugin_lasso", vcov=vcov))
        assert (found["estimate"], found["std_error"]) == approx((estimate, error), rel=1e-9)


def test_frisch_waugh_lovell_on_residuals(textbook, kind):
    residuals = kind(textbook.drop("fold")).dml.with_residuals("y", "d", X, learner="ols", folds=1)
    for vcov, error in zip(KINDS, [0.023650810065, 0.023651992694, 0.023653090294, 0.023655370913], strict=True):
        found = row(residuals.dml.estimate("y_resid", "d_resid", vcov=vcov))
        assert (found["estimate"], found["std_error"]) == approx((1.9964619869, error), rel=1e-9)


def kept(analysis, target):
    return analysis.selected().filter(target=target)["control"].to_list()


def test_textbook_selection_and_sparsity(textbook):
    analysis = textbook.dml.analyze("y", "d", X, method="partialling_out", learner="plugin_lasso")
    assert kept(analysis, "y") == ["x2", "x3", "x4", "x6", "x7", "x8", "x9", "x10"]
    assert kept(analysis, "d") == ["x1", "x3", "x4", "x6", "x8", "x9", "x10"]
    facts = row(analysis.glance())
    assert (facts["sparsity_no_split"], facts["sparsity_cross_fit"]) == approx(
        (2 * 0.0921034, 2 * 0.000921034), rel=1e-6
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_many_instruments_and_controls_give_two_stage_least_squares_on_those_that_matter(sign):
    """With more columns than rows and signals that leave no doubt, the lassos keep one control and two instruments."""
    rng = np.random.default_rng(0)
    x, z, (confounder, v, u) = rng.normal(size=(150, 80)), rng.normal(size=(150, 140)), rng.normal(size=(3, 150))
    controls = np.column_stack([np.ones(150), x])
    z[:, :2] -= controls @ np.linalg.lstsq(controls, z[:, :2], rcond=None)[0]  # no control echoes them by chance
    d = 3 * x[:, 0] + 2 * z[:, 0] - 2 * z[:, 1] + confounder + v
    y = sign * 0.5 * d + 6 * x[:, 0] + confounder + u
    frame = pl.from_numpy(np.column_stack([y, d, x, z]), ["y", "d", *names(80), *names(140, "z")])
    options = {"method": "partialling_out", "learner": "plugin_lasso", "vcov": "HC0"}
    found = row(frame.dml.fit("y", "d", names(80), z=names(140, "z"), **options))

    def fitted(values, *columns):
        design = np.column_stack([np.ones(150), *columns])
        return design @ np.linalg.lstsq(design, values, rcond=None)[0]

    instrument = fitted(d, x[:, 0], z[:, :2]) - fitted(d, x[:, 0])
    outcome, dose = y - fitted(y, x[:, 0]), d - fitted(d, x[:, 0])
    estimate = instrument @ outcome / (instrument @ dose)
    std_error = np.linalg.norm(instrument * (outcome - estimate * dose)) / (instrument @ dose)
    assert (found["estimate"], found["std_error"]) == approx((estimate, std_error), rel=1e-8)
    assert sign * found["conf_low"] > 0 < sign * found["conf_high"]
