"""A table of counts gives what its rows would."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, quiet, row
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from dmlframe import DMLError, DMLWarning
from dmlframe.estimands import ATE, RD, DiD

X = ["age", "region"]


def table_of(rows, seed=0):
    """Counts of a discrete population, in which the treatment is confounded."""
    rng = np.random.default_rng(seed)
    age, region, d, y = np.indices((6, 3, 2, 2)).reshape(4, -1)
    treated, event = 0.2 + 0.1 * age + 0.05 * (region == 1), 0.05 + 0.02 * age + 0.03 * d * (1 + region)
    chances = np.where(d, treated, 1 - treated) * np.where(y, event, 1 - event) / (1 + age) ** 2
    columns = {"age": age, "region": np.array(["a", "b", "c"])[region], "d": d, "y": y, "id": np.arange(len(y))}
    return pl.DataFrame(columns | {"n": rng.multinomial(rows, chances / chances.sum()), "w": 1 + age % 2})


def rows_of(table):
    return table[np.repeat(np.arange(len(table)), table["n"])]


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([{}, {"weights": "w"}, {"by": "region"}, {"cluster": "age"}]))
def test_a_small_table_equals_its_rows(seed, options):
    table, options = table_of(3000, seed), options | {"estimand": ["coef", ATE("ratio")], "learner": "lasso"}
    with quiet():
        found, theirs = (
            table.dml.fit("y", "d", X, frequencies="n", **options),
            rows_of(table).dml.fit("y", "d", X, **options),
        )
    assert_same(found, theirs)
    assert found["n_obs"].equals(theirs["n_obs"])


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"method": "ols", "estimand": "coef"}])
def test_a_large_table_gives_its_rows_estimate_and_error(options):
    table, options = table_of(250_000), {"estimand": ["coef", "ate"], "learner": "linear"} | options
    ours, theirs = (
        table.dml.analyze("y", "d", X, frequencies="n", **options),
        rows_of(table).dml.analyze("y", "d", X, **options),
    )
    for ask in (lambda fit: fit.tidy(joint=True), lambda fit: fit.group_effects("region")):
        found, wanted = ask(ours), ask(theirs)
        assert found["n_obs"].equals(wanted["n_obs"])
        assert found["std_error"].to_list() == approx(wanted["std_error"].to_list(), rel=0.002)
        for name in ("estimate", "conf_high"):
            assert ((found[name] - wanted[name]).abs() < 0.05 * wanted["std_error"]).all()


def test_a_benchmark_does_not_depend_on_the_count():
    small, large = (
        table_of(rows).dml.analyze("y", "d", X, frequencies="n", estimand="ate", learner="linear")
        for rows in (10**5, 10**7)
    )
    assert large.sensitivity(benchmark="age")["cf_d"][1] == approx(
        small.sensitivity(benchmark="age")["cf_d"][1], rel=0.1
    )


def test_billions_of_rows_equal_the_stratified_difference():
    table = table_of(5_000_000_000)
    cells = table.group_by(*X, "d").agg(pl.col("n").sum(), rate=(pl.col("n") * pl.col("y")).sum() / pl.col("n").sum())
    cells = cells.with_columns(share=pl.col("n").sum().over(X) / 5e9)
    effect = ((2 * cells["d"] - 1) * cells["rate"] * cells["share"]).sum()
    error = (cells["share"] ** 2 * cells["rate"] * (1 - cells["rate"]) / cells["n"]).sum() ** 0.5
    found = row(table.dml.fit("y", "d", X, frequencies="n", estimand="ate"))
    assert found["n_obs"] == 5_000_000_000
    assert found["estimate"] == approx(effect, abs=error / 2)
    assert found["std_error"] == approx(error, rel=0.03)


def test_a_stream_and_pandas_agree():
    table, options = table_of(30_000), {"frequencies": "n", "key": "id", "learner": "lasso", "estimand": "att"}
    alone = table.dml.fit("y", "d", X, **options)
    assert_same(table.lazy().dml.fit("y", "d", X, **options).collect(), alone, 1e-6)
    assert_same(table.reverse().to_pandas().dml.fit("y", "d", X, **options), alone, 1e-6)


def test_four_rows_are_an_ab_test_with_its_sample_ratio_check():
    table = pl.DataFrame({"d": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [990_000, 10_000, 979_000, 11_000]})
    with pytest.warns(DMLWarning, match="49.7% do"):
        found = row(table.dml.fit("y", "d", estimand=ATE("ratio"), propensity=0.5, frequencies="n"))
    ratio = 11_000 / 990_000 / 0.01
    assert found["estimate"] == approx(ratio, rel=1e-4)
    assert found["std_error"] == approx(ratio * (1 / 11_000 - 1 / 990_000 + 1 / 10_000 - 1e-6) ** 0.5, rel=0.01)


@pytest.mark.parametrize("estimand", [RD("score"), DiD("unit", "t")])
def test_designs_equal_their_rows(estimand):
    rng = np.random.default_rng(0)
    unit, t = np.indices((60, 4, 3)).reshape(3, -1)[:2]
    score = rng.uniform(-1, 1, len(t))
    d = score > 0 if isinstance(estimand, RD) else (unit < 30) & (t > 1)
    table = pl.DataFrame({"unit": unit, "t": t, "score": score, "d": d, "y": d + rng.standard_normal(len(t))})
    table = table.with_columns(n=rng.integers(0, 4, len(t)))
    with quiet():
        assert_same(
            table.dml.fit("y", "d", estimand=estimand, frequencies="n"),
            rows_of(table).dml.fit("y", "d", estimand=estimand),
        )


@pytest.mark.parametrize("count", [0.5, -1, float("inf")])
def test_what_is_no_count_is_refused(count):
    with pytest.raises(DMLError, match="counts of rows"):
        table_of(1000).with_columns(pl.col("n") * count).dml.fit("y", "d", X, frequencies="n")
