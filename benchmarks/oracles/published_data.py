"""hdm 0.3.2's and DoubleML 0.11.4's values on three data sets of the R package hdm, which may not be committed.

    HDM_DATA=folder python -m pytest benchmarks/oracles/published_data.py

The folder holds growth.csv, pension.csv and eminent_domain.csv. The test suite checks the same code on simulated data.
"""

import os
from pathlib import Path

import polars as pl
import pytest
from helpers import TEXTBOOK, names, quiet, row
from pytest import approx

import dmlframe  # noqa: F401

KINDS = ["HC0", "HC1", "HC2", "HC3"]
PENSION = {
    "y": "net_tfa",
    "x": ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"],
    "folds": "fold",
}


def read(name):
    return pl.read_csv(Path(os.environ["HDM_DATA"]) / f"{name}.csv", infer_schema_length=None)


@pytest.mark.parametrize(
    ("method", "estimate", "errors"),
    [
        ("partialling_out", -0.049811465301, [0.015219351531, 0.015304614671, 0.015527515182, 0.015852235654]),
        ("double_selection", -0.050005854515, [0.015073210087, 0.015888558509, 0.015934787592, 0.01686684509]),
    ],
)
def test_growth(method, estimate, errors):
    for vcov, error in zip(KINDS, errors, strict=True):
        analysis = read("growth").dml.analyze(
            "Outcome", "gdpsh465", pl.all(), method=method, learner="plugin_lasso", vcov=vcov
        )
        found = row(analysis.tidy())
        assert (found["estimate"], found["std_error"]) == approx((estimate, error), rel=1e-9)
    kept = dict(analysis.selected().group_by("target").agg("control").rows())
    assert kept["Outcome"] == ["bmp1l"]
    assert kept["gdpsh465"] == ["freetar", "hm65", "sf65", "lifee065", "humanf65", "pop6565"]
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
def test_pension(options, estimate, std_error):
    with quiet():
        found = row(
            read("pension").dml.fit(
                **{**PENSION, **TEXTBOOK, "d": "e401", "learner": "linear", "vcov": "HC0", **options}
            )
        )
    assert (found["estimate"], found["std_error"]) == approx((estimate, std_error), rel=1e-6)


def test_eminent_domain():
    with quiet():
        result = read("eminent_domain").dml.fit(
            "y", "d", names(80), z=names(140, "z"), method="partialling_out", learner="plugin_lasso", vcov="HC0"
        )
    # Collinear columns leave the selection open: hdm gives −0.0156, and a second implementation −0.030.
    assert -0.031 < row(result)["estimate"] < -0.015
    assert row(result)["std_error"] == approx(0.12115544643, rel=0.1)
