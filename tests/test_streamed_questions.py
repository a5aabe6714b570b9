"""`group_effects` and projections on a lazy frame give what they give in memory."""

import pickle

import cloudpickle
import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from helpers import names, quiet
from polars.testing import assert_frame_equal

import dmlframe
from dmlframe import DMLError, datasets
from dmlframe.core import order_statistics
from dmlframe.core.samples import merge
from dmlframe.estimands import ATE
from dmlframe.sources import backend, polars_lazy

X, ROWS = names(3), 1500


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Four batches, whose summaries go through a pickle as they would between machines."""
    scan = backend.LocalBackend.scan

    def counted(self, names, summarise, threads):
        passes.append(names)
        return scan(self, names, lambda batch: pickle.loads(cloudpickle.dumps(summarise(batch))), threads)

    passes = []
    monkeypatch.setattr(polars_lazy, "batch_rows", lambda names: 400)
    monkeypatch.setattr(backend.LocalBackend, "scan", counted)
    monkeypatch.setattr(order_statistics, "_MOST_FETCHED", 100)
    return passes


@pytest.fixture(scope="module")
def data():
    rng, index = np.random.default_rng(0), np.arange(ROWS)
    frame, offered = datasets.heterogeneous(ROWS), rng.integers(0, 2, ROWS)
    tier = rng.choice(["low", "mid", "high", "top", " "], ROWS, p=[0.3, 0.3, 0.2, 0.1, 0.1])
    tier[:12] = "rare"  # too few for an interval, and all in one batch
    return frame.with_columns(
        id=rng.permutation(ROWS),
        tier=tier,
        age=pl.Series(rng.integers(18, 90, ROWS)).scatter(index[::30], None),
        income=rng.lognormal(10, 0.3, ROWS),
        member=rng.random(ROWS) < 0.4,
        site=rng.integers(0, 40, ROWS),
        week=index // 25,
        half=pl.Series(np.where(index < 8, "tiny", np.where(index % 2, "odd", "even"))),
        w=rng.uniform(0.5, 2, ROWS),
        n=rng.integers(1, 4, ROWS),
        dose=pl.col("x1") + rng.standard_normal(ROWS),
        arm=rng.choice(["control", "a", "b"], ROWS),
        spend=(pl.col("y") / 4).exp(),
        visits=rng.integers(1, 5, ROWS),
        gappy=pl.when(pl.col("x5") > -1).then(pl.col("x4")),
        offered=offered,
        taken=offered * frame["d"].to_numpy(),
    )


def both(frame, **options):
    options = {"y": "y", "d": "d", "x": X, "key": "id", "learner": "ols", "n_jobs": 1, **options}
    with quiet():
        return dmlframe.analyze(frame, **options), dmlframe.analyze(frame.lazy(), **options)


def assert_equal(expected, found):
    assert isinstance(found, pl.LazyFrame)
    assert expected["p_value" if "p_value" in expected.columns else "std_error"].is_not_null().any()
    assert_frame_equal(expected, found.collect(), rel_tol=1e-7, abs_tol=1e-12)


FITS = {
    "dose": {"d": "dose", "weights": "w", "method": ["dml1", "dml2", "ols"]},
    "clusters": {
        "d": "offered",
        "cluster": "site",
        "key": None,
        "repeats": 2,
        "estimand": ["ate", "att"],
        "weights": "w",
    },
    "two ways": {"cluster": ["site", "week"], "vcov": "HC1", "folds": 2},
    "serial": {"serial": "week", "cluster": "site", "d": "dose", "folds": 2},
    "groups": {"by": "half", "y": ["y", "gappy"]},
    "instrument": {"d": "taken", "z": "offered", "estimand": ["coef", "late"]},
    "arms": {"d": "arm", "reference": "control", "estimand": ["coef", "ate"]},
    "trimmed": {"estimand": ATE(trim=0.3), "cluster": "site"},
    "counts": {"frequencies": "n", "estimand": "ate"},
    "collected": {"key": None},
    "absorbed": {"key": None, "absorb": "site", "d": "dose"},
}
OF_LEVELS = {
    "lift": {"y": "spend", "estimand": ATE(scale="ratio", denominator="visits"), "repeats": 2},
    "wild": {"cluster": "site", "vcov": "wild", "d": "dose"},
}


@pytest.mark.parametrize("name", FITS | OF_LEVELS)
def test_group_effects_equal_those_in_memory(data, name):
    options = {"adjust": "holm", "joint": True, "shrink": True} if name != "wild" else {}
    with quiet():
        assert_equal(*(fit.group_effects("tier", **options) for fit in both(data, **(FITS | OF_LEVELS)[name])))


@pytest.mark.parametrize("name", FITS)
def test_projections_equal_those_in_memory(data, name):
    options = FITS[name] | ({"method": ["dml2", "ols"]} if name == "dose" else {})
    with quiet():
        pair = [fit.cate(["income", "age", "tier", "member"], knots=4) for fit in both(data, **options)]
    for ask in (lambda cate: cate.tidy(), lambda cate: cate.curve(points=9)):
        assert_equal(*map(ask, pair))


def test_every_answer_of_a_projection(data):
    on = [pl.col("income").log(), "age", pl.col("tier").cast(pl.Categorical), "member"]
    with quiet():
        memory, streamed = (fit.cate(on) for fit in both(data))
    assert_equal(memory.test(), streamed.test())
    for column in ("income", "age", "tier", "member"):
        assert_equal(memory.curve(column), streamed.curve(column))
    for cate in streamed, pickle.loads(pickle.dumps(streamed)):
        assert_frame_equal(memory.predict(data), cate.predict(data.lazy()).collect(), rel_tol=1e-7)
    assert repr(memory) == repr(streamed)


@pytest.mark.parametrize(
    "column", [pl.col("age") > 50, pl.col("income").rank() > 500, ["member", "half"], cs.starts_with("mem"), "visits"]
)
@pytest.mark.parametrize("key", ["id", None])
def test_any_column_of_the_frame(data, column, key):
    with quiet():
        assert_equal(*(fit.group_effects(column) for fit in both(data, key=key, x=[*X, pl.col("x4") ** 2])))


@pytest.mark.parametrize("cluster", [None, "site"])
def test_romano_wolf_sees_the_same_dependence(data, cluster):
    fits = both(data.with_columns(near=pl.col("w") + pl.col("x5") / 10), y=["w", "near"], cluster=cluster)
    memory, streamed = (fit.group_effects("visits", adjust="romano_wolf").lazy().collect() for fit in fits)
    assert streamed["p_adjusted"].to_list() == pytest.approx(memory["p_adjusted"].to_list(), abs=0.005)


def test_a_fit_that_absorbed_thin_levels_finds_its_rows_by_key():
    rng = np.random.default_rng(0)
    level = rng.integers(150, size=1200)
    effect, (x, d, noise, u) = rng.standard_normal(150)[level], rng.standard_normal((4, 1200))
    frame = pl.DataFrame({"x1": x, "store": level, "d": d + effect, "y": d + 3 * effect + noise, "u": u})
    frame = frame.with_columns(store=pl.format("s{}", "store"), id=pl.int_range(1200))
    fits = both(frame, x=["x1", "store"])
    assert "absorbed" in fits[1].tidy().collect()["note"][0]
    with quiet():
        assert_equal(*(fit.group_effects(pl.col("u") > 0) for fit in fits))
        assert_equal(*(fit.cate("u", basis="spline").curve() for fit in fits))


def test_fits_levels_and_repeats_share_their_passes(data, small_batches):
    _, fit = both(data.filter(pl.col("half") != "tiny"), by="half", estimand=["coef", "ate"], repeats=2)
    for ask, most in (lambda: fit.group_effects(["visits", "member"], shrink=True), 4), (lambda: fit.cate(X), 6):
        small_batches.clear()
        with quiet():
            ask()
        assert len(small_batches) <= most


@pytest.mark.parametrize("key", [{}, {"key": None, "cluster": "site"}, {"key": None}])
def test_the_guards_hold(data, key):
    _, fit = both(data.with_columns(after=pl.col("y") > 1, nested=pl.concat_list("w")), **key)
    refused = {"after": "function of the outcome", "d": "both d=", "teir": "Did you mean", "nested": "has type List"}
    for ask in fit.group_effects, fit.cate:
        for column, cause in refused.items():
            with pytest.raises(DMLError, match=cause):
                ask(column)
    with pytest.raises(DMLError, match="bins"):
        fit.group_effects("income")
    with pytest.raises(DMLError, match=r"cate with learner= .* in memory"):
        fit.cate("age", learner="lasso")
    with pytest.raises(DMLError, match=r"policy .* in memory"):
        fit.policy("age")
    with pytest.raises(DMLError, match="pickle"):
        pickle.loads(pickle.dumps(fit)).group_effects("tier")


def test_a_column_that_changes_between_passes_is_refused(data):
    rng = np.random.default_rng(0)
    coin = pl.col("id").map_batches(lambda ids: pl.Series(rng.integers(2, size=len(ids))), pl.Int64)
    fit = data.lazy().with_columns(coin=coin).dml.analyze("y", "d", X, key="id", learner="ols")
    for ask in fit.group_effects, fit.cate:
        with pytest.raises(DMLError, match="changed between"):
            ask("coin")


def test_a_collected_frame_may_come_back_in_another_order(data):
    rng = np.random.default_rng(0)
    shuffled = data.lazy().map_batches(lambda rows: rows[rng.permutation(len(rows))])
    memory, lazy = (dmlframe.analyze(each, "y", "d", X, learner="ols") for each in (data, shuffled))
    assert_equal(memory.group_effects("visits"), lazy.group_effects("visits"))


@pytest.mark.parametrize("seed", range(4))
def test_order_statistics_are_exact(seed):
    class Passing:
        resident = None

        def reduce(self, summarise):
            return merge([summarise(part) for part in np.array_split(values, 7)])

    rng = np.random.default_rng(seed)
    values = rng.standard_cauchy(5000) ** (1 + 2 * seed) * (rng.random(5000) < 0.7) + 1e9 * (seed % 2)
    ranks, every = rng.integers(5000, size=20), order_statistics.Bracket(values.min(), values.max(), 5000)
    found = order_statistics.order_statistics(Passing(), lambda part: part, ranks, every)
    assert found.tolist() == np.sort(values)[ranks].tolist()
