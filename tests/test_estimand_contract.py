"""What every estimand owes: on each source it keeps the invariants, and answers each question or says why not."""

import dataclasses
import pickle
import re
from pathlib import Path
from typing import get_args

import cloudpickle
import numpy as np
import polars as pl
import pytest
from helpers import NUMBERS, assert_same, polars_of, quiet
from polars.testing import assert_frame_equal

import dmlframe
from dmlframe import DMLError, estimands
from dmlframe.estimands.base import NAMED

X = ["age", "region", "score"]
PLAIN = {name: kind for name, kind in NAMED.items() if not kind.roles}  # the others need frames of their own
EVERY = {name: kind() for name, kind in PLAIN.items()}
OPTIONS = (estimands.ATE(sample=True, trim="optimal"), estimands.ATT(sample=True), estimands.ATT(denominator="visits"))
EVERY |= {each.label: each for each in OPTIONS}

# Each question, what an estimand must declare to answer it, and whether it needs a frame in memory.
QUESTIONS = {
    "tidy": (lambda fit: fit.tidy(adjust="romano_wolf", joint=True), None, False),
    "glance": (lambda fit: fit.glance(), None, False),
    "splits": (lambda fit: fit.splits(), None, False),
    "selected": (lambda fit: fit.selected(), None, False),
    "learners": (lambda fit: fit.learners(), None, False),
    "group_effects": (lambda fit: fit.group_effects("region"), "subsets", False),
    "projection": (lambda fit: fit.cate("score").tidy(), "projection", False),
    "learned effects": (lambda fit: fit.cate("score", learner="ridge").curve(), "signal", True),
    "policy": (lambda fit: fit.policy("score").tidy(), "policy", True),
    "sensitivity": (lambda fit: fit.sensitivity(benchmark="score"), "sensitivity", False),
}


@pytest.fixture(scope="module", autouse=True)
def _quietly():
    with quiet():
        yield


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(7), 900
    score, offered = rng.standard_normal(n), rng.random(n) < 0.5
    d = score / 2 + 3 * offered + rng.logistic(size=n) > 1.5
    return pl.DataFrame(
        {
            "y": d * (1 + score / 2) + score + rng.standard_normal(n),
            "d": d,
            "z": offered,
            "score": score,
            "age": rng.uniform(20, 60, n),
            "region": rng.choice(["north", "south", "east"], n),
            "id": rng.permutation(n),
            "visits": rng.poisson(3, n),
            "email": [f"customer{i}@example.org" for i in range(n)],
        }
    ).with_columns(event=pl.col("y") > 0.5)


@pytest.fixture(scope="module", params=EVERY.values(), ids=EVERY)
def options(request):
    z = "z" if request.param.instruments == "required" else None
    y = "event" if isinstance(request.param, estimands.LogOdds) else "y"
    return {"y": y, "d": "d", "x": X, "z": z, "estimand": request.param, "learner": "lasso", "key": "id"}


@pytest.fixture(scope="module")
def analysis(data, options):
    return data.dml.analyze(**options)


def test_the_registry_names_every_estimand():
    assert sorted(get_args(estimands.EstimandName)) == sorted(PLAIN)
    assert all(getattr(estimands, kind.__name__) is kind for kind in NAMED.values())


def test_no_other_file_compares_the_name_of_an_estimand():
    names, package = "|".join(NAMED), Path(dmlframe.__file__).parent
    comparison = re.compile(rf"""estimand(\.name|\.label)? (==|!=|in|not in) |"({names})" (in|not in) .*estimand""")
    lines = (line for path in package.rglob("*.py") for line in path.read_text("utf-8").splitlines())
    assert [line for line in lines if comparison.search(line) and " for estimand in " not in f" {line.strip()}"] == []


def test_an_estimand_is_a_value_and_its_name_is_its_defaults(data, options, analysis):
    estimand = options["estimand"]
    assert estimand == dataclasses.replace(estimand) == pickle.loads(pickle.dumps(estimand))
    assert set(analysis.tidy()["estimand"]) == {estimand.label}
    if estimand == type(estimand)():
        assert_frame_equal(data.dml.fit(**options | {"estimand": [estimand.name, estimand]}), analysis.tidy())
    with pytest.raises(DMLError, match="an object, not a class"):
        data.dml.fit(**options | {"estimand": type(estimand)})


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_question_is_answered_or_refused_by_name(data, options, analysis, question):
    (ask, needs, in_memory), estimand = QUESTIONS[question], options["estimand"]
    if needs is not None and not estimand.can_answer(needs):
        with pytest.raises(DMLError, match=f"{re.escape(estimand.label)}|instruments|z="):
            ask(analysis)
        return
    answer = ask(analysis)
    assert len(answer)
    assert "estimate" not in answer.columns or answer["estimate"].is_finite().all()
    assert_frame_equal(ask(pickle.loads(pickle.dumps(analysis))), answer)
    streamed = data.lazy().dml.analyze(**options)
    if in_memory:
        with pytest.raises(DMLError, match="Collect"):
            ask(streamed)
    elif question != "tidy":  # a stream's bootstrap pools rows, so its draws differ
        assert_frame_equal(ask(streamed).collect(), answer, rel_tol=1e-6)


@pytest.mark.parametrize("chart", ["plot_overlap", "plot_residuals", "plot_sensitivity"])
def test_a_chart_is_drawn_or_refused(options, analysis, chart):
    if chart == "plot_sensitivity" and not options["estimand"].can_answer("sensitivity"):
        with pytest.raises(DMLError, match="confounder"):
            analysis.plot_sensitivity()
    elif chart != "plot_sensitivity" and isinstance(options["estimand"], (estimands.DoseResponse, estimands.Slope)):
        with pytest.raises(DMLError, match=options["estimand"].name):
            getattr(analysis, chart)()
    else:
        assert getattr(analysis, chart)().to_dict(validate=False)["datasets"]


@pytest.mark.parametrize("source", ["pandas", "pyarrow", "lazy", "duckdb"])
def test_every_source_gives_the_same_answer(data, options, analysis, source):
    if source == "duckdb":
        found = dmlframe.fit(pytest.importorskip("duckdb").from_arrow(data.to_arrow()), **options).pl()
    else:
        frame = {"pandas": data.to_pandas, "pyarrow": data.to_arrow, "lazy": data.lazy}[source]()
        found = pl.DataFrame(
            dmlframe.fit(frame, **options).collect() if source == "lazy" else dmlframe.fit(frame, **options)
        )
    assert_same(found, analysis.tidy())


def test_the_invariants_hold(data, options, analysis):
    alone, estimand = analysis.tidy(), options["estimand"]
    assert_same(data.reverse().dml.fit(**options | {"x": X[::-1]}, n_jobs=3), alone)
    listed = data.dml.fit(**options | {"estimand": ["coef", estimand], "learner": ["ridge", "lasso"]})
    assert_same(listed.filter(estimand=estimand.label, learner="lasso"), alone)
    grouped = pl.concat([data.with_columns(copy=1), data.with_columns(copy=2, y=-pl.col("y"))])
    assert_same(grouped.dml.fit(**options, by="copy").filter(copy=1), alone)
    moved = data.with_columns(pl.col("y") * 37, pl.col("score", "age") * 0.01 + 5)
    factor = 37 if options["y"] == "y" else 1
    assert_same(moved.dml.fit(**options), alone.with_columns(pl.col(NUMBERS) * factor), rtol=1e-6)


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_pickle_holds_no_column_that_the_call_did_not_use(data, options, kind, dumps, lazy):
    fit = (data.lazy() if lazy else kind(data)).dml.analyze(**options)
    stored = dumps(fit)
    assert b"example.org" not in stored
    loaded = pickle.loads(stored)
    assert repr(loaded) == repr(fit)
    assert_same(loaded.tidy().collect() if lazy else polars_of(loaded.tidy()), data.dml.fit(**options))
    lazy = lazy and options["estimand"].streams
    if lazy or options["estimand"].can_answer("subsets"):
        with pytest.raises(DMLError, match="pickle"):
            loaded.splits() if lazy else loaded.group_effects("email")
