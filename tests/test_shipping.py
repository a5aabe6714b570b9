"""A model on its way to production: the rows that it is judged on, the types that it meets, and what it gives away."""

import duckdb
import narwhals as nw
import numpy as np
import polars as pl
import pytest

import dmlframe
from dmlframe import DMLError, DMLWarning
from dmlframe.learners import kernel_ridge

OPTIONS = {"estimand": "ate", "learner": "linear"}
FRAME = dmlframe.datasets.heterogeneous(3000).with_columns(
    side=pl.when(pl.col("x1") > 0).then(pl.lit("hi")).otherwise(pl.lit("lo")), id=pl.int_range(3000)
)


def fitted(frame, on="x1", **options):
    return dmlframe.analyze(frame, "y", "d", ["x1", "x2"], **OPTIONS | options).cate(on)


@pytest.mark.parametrize("values", [pl.col("x1") > 0, pl.when(pl.col("x2") < 2).then(1.0 * (pl.col("x1") > 0))])
@pytest.mark.parametrize("role", ["on", "by"])
def test_a_category_of_booleans_or_numbers_means_the_same_everywhere(values, role, tmp_path):
    table = FRAME.with_columns(tier=values).to_pandas().astype({"tier": "category"})
    analysis = table.dml.analyze("y", "d", ["x1", "x2"], by="tier" if role == "by" else None, **OPTIONS)
    policy = analysis.policy("tier" if role == "on" else "x1", cost=1, depth=1)
    wanted = policy.predict(table)["treat"].tolist()
    assert 0.3 < np.mean(wanted) < 0.7
    assert duckdb.from_df(table).select(f"{policy.to_sql('duckdb')} AS t").df()["t"].tolist() == wanted
    assert nw.from_native(table).with_columns(policy.to_expression())["treat"].to_list() == wanted
    table.to_parquet(tmp_path / "rows.parquet")
    assert policy.predict(pl.scan_parquet(tmp_path / "rows.parquet")).collect()["treat"].to_list() == wanted


def test_no_kernel_centre_is_one_customers_values():
    customers = np.random.default_rng(0).standard_normal((2, 200))
    centres = kernel_ridge._cell_means(customers.repeat(np.where(np.arange(200) < 5, 200, 1), axis=1))
    assert np.abs(centres[:, :, None] - customers[:, None]).max(axis=0).min() > 1e-6


def test_a_curve_on_the_fitted_rows_is_refused_however_they_are_mixed():
    with pytest.raises(DMLError, match="100% of these rows were in the fit"):
        fitted(pl.concat([FRAME, FRAME[:60]])).qini(FRAME[500:1500])
    with pytest.raises(DMLError, match="were in the fit"):
        fitted(FRAME[:200]).qini(FRAME)
    coarse = FRAME.with_columns(pl.col("y", "x1", "x2").round(1))
    assert fitted(coarse[:2000]).qini(coarse[2000:])["p_area"][0] < 0.01


def test_further_rows_of_treated_clusters_are_not_new():
    visits = FRAME[:400].join(pl.DataFrame({"visit": range(4)}), how="cross")
    visits = visits.with_columns(y=pl.col("y") + np.random.default_rng(0).standard_normal(1600))
    with pytest.raises(DMLError, match="clusters of 'id'"):
        fitted(visits.filter(pl.col("visit") < 2), cluster="id").qini(visits.filter(pl.col("visit") >= 2))
    assert fitted(visits.filter(pl.col("id") < 200), cluster="id").qini(visits.filter(pl.col("id") >= 200)).height


def test_a_curve_on_new_rows_warns_as_predict_does():
    with pytest.warns(DMLWarning, match="side"):
        fitted(FRAME[:2000], "side").qini(FRAME[2000:].with_columns(pl.col("side").str.to_uppercase()))


def test_a_streamed_projection_is_judged_on_new_rows():
    found, wanted = (fitted(each, key="id").qini(FRAME[2000:]) for each in (FRAME[:2000].lazy(), FRAME[:2000]))
    assert found.lazy().collect()["area"][0] == pytest.approx(wanted["area"][0])


def test_keys_that_match_no_group_are_warned_of():
    with pytest.warns(DMLWarning, match="every prediction is null"):
        fitted(FRAME, by="side").predict(FRAME.with_columns(pl.col("side").str.to_uppercase()))
