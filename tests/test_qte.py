"""Quantile effects and tail means: against DoubleML, against slow obvious versions, and on outcomes with ties."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from draws import chance, coverage
from helpers import QUIET, TEXTBOOK, assert_no_interval, assert_same, row
from pytest import approx
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from dmlframe import DMLError
from dmlframe.core.samples import Resident
from dmlframe.core.workers import SERIAL
from dmlframe.estimands import QTE
from dmlframe.learners.many_targets import Piece, fold_coefficients

FOLDER, X = Path(__file__).parent / "data", ["x1", "x2"]
BOTH = [QTE([0.25, 0.8]), QTE([0.25, 0.8], tail=True)]


pytestmark = QUIET


def draw(seed=0, rows=1000, outcome=lambda y: y):
    """The treatment adds 1 to a normal outcome of variance 2. The offer `z` is confounded, and `taken` is chosen."""
    rng = np.random.default_rng(seed)
    x1, x2, noise = rng.standard_normal((3, rows))
    d = rng.random(rows) < expit(0.6 * x1)
    taken = np.where(d, noise > -1, noise > 1.3)
    columns = {"y": outcome(x1 + noise + d), "after": x1 + noise + taken, "fold": np.arange(rows) % 5}
    return pl.DataFrame({"x1": x1, "x2": x2, "d": d, "taken": taken, "id": np.arange(rows)} | columns)


def fit(frame, estimand=BOTH, **options):
    return frame.dml.fit(**{"y": "y", "d": "d", "x": X, "estimand": estimand} | options)


@pytest.mark.parametrize("score", ["PQ", "LPQ", "CVaR"])
def test_doubleml_gives_the_same_to_a_tenth_of_a_standard_error(score):
    theirs = json.loads((FOLDER / "quantiles.json").read_text())[score]
    roles = {"d": "taken", "z": "offered"} if score == "LPQ" else {"d": "offered"}
    options = {"y": "savings", "x": ["age", "income", "educ", "married", "owner"], "folds": "fold", "learner": "linear"}
    estimand = QTE(theirs["quantiles"], tail=score == "CVaR")
    found = fit(pl.read_parquet(FOLDER / "quantiles.parquet"), estimand, **TEXTBOOK | options | roles)
    distances = np.abs(found["estimate"].to_numpy() - theirs["estimates"]) / theirs["std_errors"]
    # At the compliers' 0.1, one of DoubleML's first estimates is -6.9 where the other folds have 18. It is 0.11 away.
    assert distances[int(score == "LPQ") :].max() < 0.1
    assert found["std_error"].to_list() == approx(theirs["std_errors"], rel=0.05)


def slow_quantile(frame, arm, level):
    """Localised DML by the book, with scikit-learn and a search over every outcome."""
    x, y, fold = frame.select(X).to_numpy(), frame["y"].to_numpy(), frame["fold"].to_numpy()
    inside = frame["d"].to_numpy() == arm

    def chance(target, rows):
        out = np.empty(len(y))
        for k in range(5):
            model = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10)
            out[fold == k] = model.fit(x[rows & (fold != k)], target[rows & (fold != k)]).predict_proba(x[fold == k])[
                :, 1
            ]
        return out

    weights, values = inside / chance(inside, np.ones(len(y), bool)), np.sort(y[inside])
    weights /= weights.mean()
    first = min(values, key=lambda value: abs(np.mean(weights * (y <= value)) - level))
    model = chance(y <= first, inside)
    return next(value for value in values if np.mean(model + weights * ((y <= value) - model)) >= level)


@pytest.mark.parametrize("level", [0.2, 0.7])
def test_the_estimate_is_the_root_of_the_localised_score(level):
    frame = draw(rows=600)
    found = row(fit(frame, QTE(level), learner="linear", folds="fold", **TEXTBOOK))
    assert found["estimate"] == approx(slow_quantile(frame, True, level) - slow_quantile(frame, False, level))


def test_without_controls_each_arm_has_its_weighted_sample_quantile_and_tail_mean():
    rng = np.random.default_rng(0)
    arm, counts, y = rng.choice(list("abc"), 900), rng.integers(1, 4, 900), rng.lognormal(size=900)
    frame = pl.DataFrame({"d": arm, "w": counts, "y": y, "z": -y})
    found = fit(frame, y=["y", "z"], x=[], weights="w", reference="a", propensity="constant")
    assert len(found) == 16
    for each in found.to_dicts():
        measures = []
        for name in each["contrast"].split(" - "):
            values = np.sort(frame[each["outcome"]].to_numpy()[arm == name].repeat(counts[arm == name]))
            # Twenty copies of each row make the cut fall between two of them.
            values, cut = values.repeat(20), round(20 * len(values) * each["quantile"])
            measures.append(values[cut:].mean() if "tail" in each["estimand"] else values[cut - 1])
        assert each["estimate"] == approx(measures[0] - measures[1])


def test_the_standard_error_is_the_textbook_one_in_an_experiment():
    rng, rows, levels = np.random.default_rng(0), 100_000, np.array([0.05, 0.5, 0.9])
    d = rng.random(rows) < 0.3
    found = fit(pl.DataFrame({"d": d, "y": (1 + d) * rng.standard_normal(rows)}), QTE(levels), x=[], propensity=0.3)
    each = np.sqrt(levels * (1 - levels) / rows) / stats.norm.pdf(stats.norm.ppf(levels))
    assert found["std_error"].to_numpy() == approx(each * np.sqrt(4 / 0.3 + 1 / 0.7), rel=0.08)


def test_logistic_fits_made_together_are_each_folds_own():
    rng = np.random.default_rng(0)
    x, weights, blocks = rng.standard_normal((3, 9000)), rng.uniform(0.5, 1.5, 9000), rng.integers(3, size=9000)
    targets = np.vstack([x[0] + rng.logistic(size=9000) < np.array([[-2], [0.5]]), x[1] > 0])
    whole = Piece(np.vstack([np.ones(9000), x]), targets, weights, blocks)
    halves = [rows[blocks[rows].argsort()] for rows in np.split(np.arange(9000), 2)]
    found, solved = fold_coefficients(
        Resident(halves, SERIAL), lambda rows: Piece(*(each[..., rows] for each in whole)), ~np.eye(3, dtype=bool), 1e-6
    )
    assert solved.tolist() == [True, True, False]
    for fold, target in np.ndindex(3, 2):
        rows, model = blocks != fold, LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10)
        model.fit(x.T[rows], targets[target, rows], weights[rows])
        assert found[fold, target] == approx(np.append(model.intercept_, model.coef_), abs=3e-3)


@pytest.mark.parametrize("roles", [{}, {"y": "after", "d": "taken", "z": "d"}], ids=["all", "compliers"])
def test_the_default_learner_removes_confounding_and_its_intervals_cover(roles):
    found = pl.concat([fit(draw(seed, 600), **roles) for seed in range(30)])
    assert ((found["conf_low"] < 1) & (found["conf_high"] > 1)).mean() > 0.88
    assert found["estimate"].mean() == approx(1, abs=0.08)
    assert 0.75 < ((found["estimate"] - 1) / found["std_error"]).std() < 1.25


@pytest.mark.parametrize("learner", ["auto", "linear"])
def test_a_level_does_not_depend_on_the_others_or_on_the_order_of_rows(learner):
    frame = draw(rows=3000)
    alone = fit(frame, [QTE(0.5), QTE(0.5, tail=True)], learner=learner)
    among = fit(frame.reverse(), [QTE([0.9, 0.5, 0.02]), QTE([0.1, 0.5], tail=True)], learner=learner)
    assert_same(among.filter(quantile=0.5), alone)


def test_full_compliance_and_a_reversed_instrument_change_nothing():
    frame = draw().with_columns(offer=pl.col("d"), withheld=~pl.col("d"))
    options = {"learner": "linear", "folds": "fold", **TEXTBOOK}
    for z in "offer", "withheld":
        assert_same(fit(frame, z=z, **options), fit(frame, **options), rtol=1e-5)


def test_copies_of_a_row_in_one_cluster_add_nothing():
    frame, options = draw(), {"x": [], "propensity": "constant"}
    copied = fit(pl.concat([frame] * 4), cluster="id", **options)
    assert copied["std_error"].to_list() == approx(fit(frame, **options)["std_error"].to_list(), rel=0.05)


def test_joint_bands_use_the_correlation_between_levels():
    analysis = draw().dml.analyze("y", "d", X, estimand=QTE(np.linspace(0.4, 0.6, 9)), learner="linear")
    plain, joint = (each["conf_high"] - each["conf_low"] for each in (analysis.tidy(), analysis.tidy(joint=True)))
    assert (joint / plain).is_between(1.05, stats.norm.isf(0.025 / 9) / 1.96 - 0.05).all()


def test_a_mass_at_zero_gets_a_null_inside_it_and_an_interval_elsewhere():
    inside, one, above = fit(draw(rows=3000, outcome=lambda y: y.clip(0)), QTE([0.1, 0.4, 0.8])).to_dicts()
    assert (inside["estimate"], inside["std_error"]) == (0, None)
    assert "both arms" in inside["note"] and "values at 0" in inside["note"]
    assert one["conf_low"] < 1 + 2**0.5 * stats.norm.ppf(0.4) < one["conf_high"]
    assert above["conf_low"] < 1 < above["conf_high"] and above["note"] is None


@pytest.mark.parametrize(
    ("outcome", "truth"),
    [(lambda y: y.clip(0), 1), (lambda y: y.clip(max=0), 0), (np.ceil, 1), (lambda y: y + 9 * (y > 0.01), 10)],
    ids=["minimum", "maximum", "whole numbers", "gap"],
)
def test_a_median_at_an_edge_is_covered(outcome, truth):
    found = pl.concat([fit(draw(seed, 600, outcome), QTE(0.5), learner="ols") for seed in range(40)])
    answered = found.drop_nulls("std_error")
    assert len(answered) >= 38
    assert ((answered["conf_low"] <= truth) & (truth <= answered["conf_high"])).mean() >= 0.9
    assert answered["note"].fill_null("").str.contains("conservative").mean() > 0.7


def test_too_few_rows_or_compliers_get_the_estimate_and_the_reason():
    frame = draw(rows=300).with_columns(coin=pl.col("x2") > 0)
    far, weak = fit(frame, QTE([0.01, 0.99])), fit(frame, d="taken", z="coin", x="x1")
    for found, reason in (far, "lie beyond"), (weak, "Weak instrument"):
        assert_no_interval(found)
        assert found["note"].str.contains(reason).all()


@pytest.mark.parametrize("levels", [[], 0, 1, [0.5, 50], "0.5", None, float("nan"), True, [[0.5]]])
def test_levels_must_lie_between_zero_and_one(levels):
    with pytest.raises(DMLError, match="strictly between 0 and 1"):
        QTE(levels)


def test_levels_may_come_in_any_container():
    assert QTE(np.arange(1, 4) * 0.1) == QTE(pl.Series([0.1, 0.2, 0.3, 0.3])) == QTE((0.1, 0.2, 0.3))
    assert QTE(np.float64(0.5)) == QTE([0.5])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"absorb": "fold"}, "no absorb="), ({"d": "after"}, "compares arms"), ({"z": "after"}, "two-valued instrument")],
)
def test_what_it_cannot_do_is_refused_by_name(options, cause):
    with pytest.raises(DMLError, match=f"estimand='qte'.*{cause}"):
        fit(draw(rows=200), "qte", **options)


def test_a_tail_that_one_arm_barely_reaches_is_covered():
    def design(rng):
        x, noise = rng.standard_normal((2, 1000))
        d = chance(rng, x)
        return pl.DataFrame({"x1": x, "d": d, "y": d + 3 * x + 0.3 * noise})

    found = coverage(design, 1, draws=40, estimand=QTE(0.9, tail=True))
    assert found.std_error > 0.9 * found.spread


def test_a_table_of_counts_gives_its_rows_quantiles():
    rng = np.random.default_rng(0)
    x, d, y = np.indices((3, 2, 400)).reshape(3, -1)
    counts = rng.poisson(150 * np.exp(-(((y - 150 - 30 * x - 20 * d) / 100) ** 2)) * (1 + x * d))
    table, options = pl.DataFrame({"x": x, "d": d, "y": y, "n": counts}), {"estimand": QTE(0.5), "learner": "linear"}
    ours = table.dml.fit("y", "d", "x", frequencies="n", **options)
    theirs = table[np.repeat(np.arange(len(table)), counts)].dml.fit("y", "d", "x", **options)
    assert ours["estimate"][0] == theirs["estimate"][0]
    assert ours["std_error"][0] == pytest.approx(theirs["std_error"][0], rel=0.05)
