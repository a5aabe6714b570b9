"""Fold columns: even, faithful to strata and clusters, and fixed by the data and the seed."""

import numpy as np
import polars as pl
import pytest
from clean_data import clean, put
from helpers import TEXTBOOK, polars_of, row
from polars import col

from dmlframe import DMLError
from dmlframe.core.folds import hash_order
from dmlframe.kernels.hashing import find_sorted

DATA = clean(243).with_columns(firm=pl.format("firm {}", col("id") % 31))
WAYS = [{}, {"stratify": ["t", "region"]}, {"cluster": "firm"}, {"key": "id"}, {"by": "region", "stratify": "t"}]


def folded(frame, *args, **options):
    return polars_of(frame.dml.with_folds(*args, **options))


def assert_even(frame, folds, *within):
    counts = frame.group_by(*within, "fold").len()
    for part in counts.partition_by(within) if within else [counts]:
        assert len(part) == folds
        assert part["len"].max() - part["len"].min() <= 1


@pytest.mark.parametrize("folds", [2, 5, 10])
def test_folds_are_even_and_added_last(kind, folds):
    frame = kind(DATA)
    assert type(frame.dml.with_folds(folds)) is type(frame)
    result = folded(frame, folds)
    assert result.drop("fold").equals(DATA)
    assert (result.columns[-1], result["fold"].dtype) == ("fold", pl.Int64)
    assert set(result["fold"]) == set(range(folds))
    assert_even(result, folds)


def test_each_stratum_is_spread_evenly_and_null_is_one(kind):
    result = folded(kind(DATA.with_columns(put("region", None, range(40)))), stratify=["t", "region"])
    assert_even(result, 5, "t", "region")
    assert_even(result, 5)


def test_each_group_gets_even_folds(kind):
    result = folded(kind(DATA), by="region", stratify="t")
    assert_even(result, 5, "region")
    assert_even(result, 5, "region", "t")


def test_a_cluster_stays_in_one_fold(kind):
    data = DATA.with_columns(arm=col("id") % 31 < 10)
    firms = folded(kind(data), cluster="firm", stratify="arm").unique(["firm", "fold"])
    assert len(firms) == 31
    assert_even(firms, 5)
    assert_even(firms, 5, "arm")


def test_with_a_key_a_rows_fold_depends_on_nothing_else(kind):
    whole = folded(DATA, key="id")["fold"]
    part = DATA[100:].select(col("id").cast(pl.Float64), other=1)
    assert folded(kind(part), key="id")["fold"].equals(whole[100:])
    assert set(whole) == set(range(5))


def test_keyed_folds_are_those_that_a_fit_makes(kind):
    made = polars_of(kind(DATA).dml.with_residuals("y", "d", "a", learner="ols", key="id", seed=3))
    assert made["fold"].equals(folded(DATA, key="id", seed=3)["fold"])


@pytest.mark.parametrize("role", ["key", "cluster"])
def test_a_row_without_its_key_or_cluster_has_no_fold(kind, role):
    result = folded(kind(DATA.with_columns(put("id", None, [0, 1]))), **{role: "id"})
    assert result["fold"].dtype == pl.Int64
    assert result["fold"].to_list() == [None, None, *folded(DATA[2:], **{role: "id"})["fold"]]


def test_repeats_and_seeds_are_unrelated_splits(kind):
    result = folded(kind(DATA), repeats=3, name="split")
    assert result.columns[-3:] == ["split_0", "split_1", "split_2"]
    assert result["split_0"].to_list() == folded(DATA)["fold"].to_list()
    for other in (result["split_1"], result["split_2"], folded(kind(DATA), seed=1)["fold"]):
        assert 0.1 < (other == result["split_0"]).mean() < 0.3


def test_many_repeats_bring_no_warning_from_pandas():
    assert DATA.to_pandas().dml.with_folds(repeats=150).shape == (243, 158)


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_neither_the_order_of_rows_and_columns_nor_the_library_matters(kind, options):
    shuffled = DATA.sample(fraction=1, shuffle=True, seed=1).select(reversed(DATA.columns))
    assert folded(kind(shuffled), **options).sort("id")["fold"].equals(folded(DATA, **options)["fold"])


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["west", "south", "north", "east"])], ids=str)
def test_a_category_gives_the_folds_of_its_text(kind, options, dtype):
    typed = DATA.with_columns(col("region").cast(dtype))
    assert folded(kind(typed), **options)["fold"].equals(folded(DATA, **options)["fold"])


def test_every_plain_type_hashes_alike_in_both_libraries():
    number = pl.when(col("id") % 7 > 0).then(col("id") % 5)
    types = [pl.Int8, pl.Boolean, pl.Float32, pl.Decimal(6, 2), pl.Date, pl.Datetime("us", "UTC"), pl.Duration("ms")]
    data = DATA.select(
        *(number.cast(dtype).alias(str(dtype)) for dtype in [*types, pl.String]),
        nested=pl.concat_list("a", "b"),
        nothing=None,
        no_text=pl.lit(None, pl.String),
        id="id",
    )
    in_pandas = data.to_pandas().astype({"no_text": "string"})  # pandas 2 would not know that it is text
    assert in_pandas.dml.with_folds()["fold"].tolist() == folded(data)["fold"].to_list()


def test_equal_rows_are_spread_over_the_folds_whatever_their_order(kind):
    data = clean(2000).select("t", "region")
    counts = [
        folded(kind(rows)).group_by("t", "region", "fold").len().sort("t", "region", "fold")
        for rows in (data, data.sort("region", "t"))
    ]
    assert counts[0].equals(counts[1])
    shares = counts[0].select(col("len") / col("len").sum().over("t", "region")).to_series()
    assert len(shares) == 40
    assert shares.is_between(0.1, 0.3).all()


def test_folds_do_not_follow_the_values(kind):
    rows = 20_000
    result = folded(kind(pl.DataFrame({"time": np.arange(rows)})))
    assert (result["fold"].diff() == 0).mean() == pytest.approx(0.2, abs=0.015)
    assert result.group_by("fold").agg(col("time").mean() / rows)["time"].is_between(0.48, 0.52).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"folds": 1}, "folds= must be a whole number from 2"),
        ({"repeats": 0}, "repeats= must be a whole number"),
        ({"name": "t"}, "already has 't'"),
        ({"stratify": "regoin"}, "Did you mean 'region'"),
        ({"cluster": "region"}, "4 clusters are too few for 5 folds"),
        ({"cluster": ["firm", "region"]}, "two kinds of cluster"),
        ({"key": "id", "stratify": "t"}, "cannot be stratified"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused(kind, options, words):
    with pytest.raises(DMLError, match=words):
        kind(DATA).dml.with_folds(**options)


def test_too_few_rows_are_refused(kind):
    for rows, words in ((3, "3 rows are too few for 5 folds"), (0, "empty")):
        with pytest.raises(DMLError, match=words):
            kind(DATA[:rows]).dml.with_folds()


@pytest.mark.parametrize(("known", "wanted"), [(1, 1), (1000, 3), (1000, 1000), (5, 200)])
def test_find_sorted_is_searchsorted(known, wanted):
    rng = np.random.default_rng(known + wanted)
    known, wanted = (np.sort(rng.integers(0, 2000, size, np.uint64)) for size in (known, wanted))
    assert (find_sorted(known, wanted) == np.searchsorted(known, wanted)).all()


@pytest.mark.parametrize("bits", [16, 24, 63])
def test_hash_order_is_argsort_even_where_only_the_last_bits_differ(bits):
    hashes = np.random.default_rng(bits).choice(2**bits - 1, 6000, replace=False).astype(np.uint64)
    assert (hash_order(hashes) == hashes.argsort()).all()


# Made of whole numbers and fractions, so that no generator of random numbers can change it.
PINNED = pl.DataFrame({"id": range(120)}).with_columns(
    y=col("id") * 37 % 101 / 7 - 5,
    d=col("id") * 53 % 97 / 3,
    t=col("id") * 11 % 7 < 3,
    a=col("id") * 29 % 89 / 9,
    firm=pl.format("firm {}", col("id") % 31),
    day=(col("id") * 3 + 19_000).cast(pl.Date),
)
MOVED = "Published estimates would move. If that is meant, say so in the changelog and pin the new values."


@pytest.mark.parametrize(
    ("options", "digits"),
    [
        ({}, "040331012023402230232421414123"),
        ({"seed": 7}, "323222334303102133143120244414"),
        ({"key": "id"}, "204040030101010332024300230100"),
        ({"key": "day"}, "322321421242314343221432401001"),
        ({"cluster": "firm"}, "430203103413020314412402242131"),
        ({"stratify": "t"}, "143132014103314444222111143003"),
    ],
)
def test_the_folds_are_those_of_every_release(kind, options, digits):
    assert "".join(map(str, folded(kind(PINNED), **options)["fold"][:30])) == digits, MOVED


@pytest.mark.parametrize(
    ("options", "estimate"),
    [
        ({}, 0.0475537789901),
        ({"d": "t"}, 0.283491554324),
        ({"key": "id"}, 0.0451584270787),
        ({"cluster": "firm"}, 0.0389939865461),
        ({"repeats": 3, "seed": 1}, 0.0432625339382),
    ],
)
def test_a_fits_own_folds_are_those_of_every_release(kind, options, estimate):
    """Least squares with the textbook's score depends on nothing but the folds."""
    found = kind(PINNED).dml.fit(**{"y": "y", "d": "d", "x": "a", "learner": "ols"} | TEXTBOOK | options)
    assert row(found)["estimate"] == pytest.approx(estimate, rel=1e-9), MOVED
