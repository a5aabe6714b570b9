import numpy as np
import polars as pl
import pytest
from helpers import quiet
from pytest import approx

import dmlframe
from dmlframe import DMLError

OPTIONS = {"learner": "linear", "n_jobs": 1}
d, y = pl.col("d"), pl.col("y")


@pytest.fixture(scope="module")
def sales():
    x, noise, error, other = np.random.default_rng(0).normal(size=(4, 1000))
    dose = 0.3 * (x + noise)
    return pl.DataFrame({"x": x, "d": dose, "y": x - 2 * dose + error, "other": other, "store": np.arange(1000) // 20})


@pytest.mark.parametrize(
    ("made", "source"),
    [
        (d.exp(), "treatment 'd'"),
        (d.exp().round(1), "treatment 'd'"),
        (d.exp() + 0.01 * pl.col("other"), "treatment 'd'"),
        (pl.when(pl.int_range(1000) > 3).then(d.exp()).otherwise(-999), "treatment 'd'"),
        (d**2, "treatment 'd'"),
        (d > 0.2, "treatment 'd'"),
        ((5 * d).round().clip(-2, 2).cast(pl.String) + " tier", "treatment 'd'"),
        (pl.when(d > 0).then("other"), "treatment 'd'"),
        (y.exp(), "outcome 'y'"),
        (y > 0, "outcome 'y'"),
    ],
)
def test_a_function_of_the_treatment_or_outcome_is_refused(sales, kind, made, source):
    frame = kind(sales.with_columns(made=made))
    with pytest.raises(DMLError, match=f"'made' in on= is a function of the {source}"):
        dmlframe.analyze(frame, "y", "d", "x", **OPTIONS).cate(["x", "made"])


def test_every_question_refuses(sales):
    frame = sales.with_columns(d=pl.col("other") > 0, bought=y > 0, taken=(pl.col("other") > 0).cast(pl.String))
    fit = frame.dml.analyze("y", "d", "x", estimand="ate", **OPTIONS)
    for name in ("bought", "taken"):
        for ask in (fit.group_effects, fit.policy, lambda on: frame.dml.with_effects("y", "d", "x", on=on)):
            with pytest.raises(DMLError, match=f"'{name}' in .* is a function"):
                ask(name)
    with pytest.raises(DMLError, match="'bought' in rule= is a function"):
        fit.policy(rule="bought")


def test_a_control_is_refused_only_as_the_treatment_on_another_scale(sales):
    with pytest.raises(DMLError, match="out of on= and x="):
        sales.with_columns(price=d.exp()).dml.with_effects("y", "d", ["x", "price"])
    frame = sales.with_columns(usual=d + 0.01 * pl.col("other"))
    with pytest.raises(DMLError, match="add it to x="):
        frame.dml.analyze("y", "d", "x", **OPTIONS).cate("usual")
    assert frame.dml.analyze("y", "d", ["x", "usual"], **OPTIONS).cate("usual").test()["p_value"][0] > 0.001


def test_the_remedy_finds_a_curved_dose_response(sales):
    frame = sales.with_columns(y=y + 3 * d**2, price=d.exp(), square=d**2)
    with pytest.raises(DMLError, match="list 'd' beside its square in d="):
        frame.dml.analyze("y", "d", "x", **OPTIONS).cate("price")
    assert frame.dml.fit("y", ["d", "square"], "x", **OPTIONS)["estimate"].to_list() == approx([-2, 3], abs=0.4)


def test_a_function_within_each_group_is_found(sales):
    frame = sales.with_columns(market=pl.col("store") % 2, price=d.exp() * (1 + pl.col("store") % 2))
    with pytest.raises(DMLError, match="is a function"):
        frame.dml.analyze("y", "d", "x", by="market", **OPTIONS).cate("price")


def test_good_predictors_and_columns_of_whole_units_are_accepted(sales):
    size = pl.col("other").first().over("store")
    for columns, options in [
        ({"size": d + 0.1 * pl.col("other")}, {}),
        ({"size": size, "d": size + pl.col("x").first().over("store")}, {"cluster": "store"}),
        ({"size": size, "d": 100 * size + d}, {"absorb": "store"}),
    ]:
        with quiet():
            found = sales.with_columns(**columns).dml.analyze("y", "d", "x", **OPTIONS, **options).cate("size").tidy()
        assert found["coefficient"].to_list() == ["(average)", "size"]
