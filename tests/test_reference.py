"""Values from R (glmnet 4.1, hdm 0.3.2, estimatr, sandwich) and DoubleML 0.11.4."""

import polars as pl
import pytest
from helpers import TEXTBOOK, names, quiet, row
from pytest import approx

import dmlframe
from dmlframe.learners import Forest, Lasso, Tree

X = names(10)
KINDS = ["HC0", "HC1", "HC2", "HC3"]
PENSION = {
    "y": "net_tfa",
    "x": ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"],
    "folds": "fold",
}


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


@pytest.mark.parametrize(
    ("method", "estimate", "errors"),
    [
        ("partialling_out", -0.049811465301, [0.015219351531, 0.015304614671, 0.015527515182, 0.015852235654]),
        ("double_selection", -0.050005854515, [0.015073210087, 0.015888558509, 0.015934787592, 0.01686684509]),
    ],
)
def test_growth(reference, method, estimate, errors):
    for vcov, error in zip(KINDS, errors, strict=True):
        analysis = reference("growth").dml.analyze(
            "Outcome", "gdpsh465", pl.all(), method=method, learner="plugin_lasso", vcov=vcov
        )
        found = row(analysis.tidy())
        assert (found["estimate"], found["std_error"]) == approx((estimate, error), rel=1e-9)
    assert kept(analysis, "Outcome") == ["bmp1l"]
    assert kept(analysis, "gdpsh465") == ["freetar", "hm65", "sf65", "lifee065", "humanf65", "pop6565"]
    assert "kept 6 controls" in found["note"]


@pytest.mark.parametrize(
    ("options", "estimate", "std_error"),
    [
        ({}, 6124.630842281079, 1466.234872083496),
        ({"learner": "ols"}, 5913.915954723649, 1527.6343779294768),
        ({"score": "iv_type"}, 6134.880795992525, 1470.9989213413096),
        ({"learner": "ols", "d": "p401", "z": "e401"}, 8528.266219323603, 2198.9452395236754),
        ({"estimand": "ate"}, 1956.0955335547924, 3532.44089754447),
        ({"estimand": "att"}, -766.8132473103439, 8758.880061013559),
        ({"estimand": "late", "d": "p401", "z": "e401"}, 2842.109447373545, 5131.672691881395),
    ],
)
def test_pension(reference, kind, options, estimate, std_error):
    with quiet():
        found = row(
            kind(reference("pension")).dml.fit(
                **{**PENSION, **TEXTBOOK, "d": "e401", "learner": "linear", "vcov": "HC0", **options}
            )
        )
    assert (found["estimate"], found["std_error"]) == approx((estimate, std_error), rel=1e-6)


def test_pension_by_income_quintile(reference, kind):
    pension = reference("pension").with_columns(quintile=(pl.col("inc").rank("ordinal") - 1) * 5 // pl.len())
    result = kind(pension).dml.fit(**PENSION, d="e401", by="quintile", learner="lasso")
    assert list(result["quintile"]) == [0, 1, 2, 3, 4]
    assert list(result["n_obs"]) == [1983] * 5
    assert result["estimate"][4] == approx(
        row(pension.filter(quintile=4).dml.fit(**PENSION, d="e401", learner="lasso"))["estimate"]
    )


def test_eminent_domain(reference):
    with quiet():
        result = reference("eminent_domain").dml.fit(
            "y", "d", names(80), z=names(140, "z"), method="partialling_out", learner="plugin_lasso", vcov="HC0"
        )
    assert row(result)["estimate"] == approx(-0.015594931095, abs=0.05)
    assert row(result)["std_error"] == approx(0.12115544643, rel=0.1)
