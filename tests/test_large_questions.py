"""What questions and dose responses do differently on many rows gives the answers that they give on few."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_same
from linear_analyses import analyze_ate

import dmlframe
from dmlframe import datasets
from dmlframe.core.samples import BATCH_ROWS
from dmlframe.effects import projection, questions
from dmlframe.effects.policy_tree import binned_at, plainest
from dmlframe.effects.sorting import stable_order
from dmlframe.estimands import DoseResponse, dose_response

pytestmark = pytest.mark.filterwarnings("ignore::dmlframe.DMLWarning")


@pytest.fixture(scope="module")
def data():
    rng, index = np.random.default_rng(0), np.arange(3000)
    return datasets.heterogeneous(3000).with_columns(site=index % 60, shop=index // 70, w=rng.uniform(0.5, 2, 3000))


@pytest.mark.parametrize("rows", [0, 1, 5000])
@pytest.mark.parametrize("digits", [0, 2, 15])
def test_ties_keep_their_order(rows, digits):
    values = np.random.default_rng(digits).standard_normal(rows).round(digits)
    assert np.array_equal(stable_order(values), values.argsort(kind="stable"))


def test_a_threshold_of_zero_has_no_sign():
    assert str(plainest(-0.0, 1.0)) == "0.0"


def test_bins_are_those_of_a_binary_search():
    values, edges = np.random.default_rng(0).standard_normal(BATCH_ROWS + 99).round(1), [-1.0, 0.0, 0.25, 2.0]
    assert np.array_equal(binned_at(0, values, edges)[0], np.searchsorted(edges, values))
    assert not binned_at(0, values, [])[0].any()


@pytest.mark.parametrize("options", [{}, {"cluster": "site"}, {"serial": "shop"}])
def test_a_projection_in_pieces(data, monkeypatch, options):
    fit = analyze_ate(data, weights="w", **options)
    whole = fit.cate(["x1", "x2"]).tidy()
    monkeypatch.setattr(projection, "_PIECE_ROWS", 700)
    assert_same(fit.cate(["x1", "x2"]).tidy(), whole)


def test_policies_and_qini_curves_on_two_threads(data, monkeypatch):
    fit = analyze_ate(data, weights="w", repeats=2, n_jobs=2)

    def answers():
        policy = fit.policy(["x1", "x2"], budget=0.2)
        return policy.tidy(), fit.cate("x1").qini()

    in_turn = answers()
    monkeypatch.setattr(questions, "BATCH_ROWS", 0)
    for found, expected in zip(answers(), in_turn, strict=True):
        assert_same(found, expected)


def test_a_dose_response_that_keeps_no_signals(monkeypatch):
    x, push, noise = np.random.default_rng(0).standard_normal((3, 2 * BATCH_ROWS + 500))
    frame = pl.DataFrame({"y": np.sin(x + push) + x + noise, "d": x + push, "x": x})

    def curve():
        return dmlframe.fit(frame, "y", "d", "x", estimand=DoseResponse([-1, 0, 1]), learner="ols", n_jobs=2)

    kept = curve()
    monkeypatch.setattr(dose_response, "_MOST_KEPT", 0)
    assert_same(curve(), kept)
