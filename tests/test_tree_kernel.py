"""The binned tree kernel, against scikit-learn and its own invariances."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

from dmlframe.core.errors import DMLError
from dmlframe.learners import tree_ensemble as grove_module
from dmlframe.learners.binning import Bins
from dmlframe.learners.tree_ensemble import grow

TREE = {"trees": range(1), "seed": 0, "min_leaf": 5, "max_depth": None, "features": 99, "bootstrap": False, "prune": 0}
FOREST = {"trees": range(20), "features": 2, "bootstrap": True}


def binning(numbers=None, codes=None, max_bins=None):
    n = (codes if numbers is None else numbers).shape[1]
    numbers = np.empty((0, n)) if numbers is None else numbers
    codes = np.empty((0, n), np.int32) if codes is None else codes.astype(np.int32)
    bins = Bins.of(numbers, codes, [row.max() + 1 for row in codes], max_bins)
    return bins.apply(numbers, codes), bins


def fit(data, y, weights=None, train=None, **settings):
    return grow(*data, np.arange(train or len(y)), y, weights, **TREE | settings)


def predict(data, y, weights=None, train=None, **settings):
    grove = fit(data, y, weights, train, **settings)
    return grove.total(data[0], np.arange(len(y))) / len(grove)


def sample(n=1200):
    rng = np.random.default_rng(0)
    x = np.array([rng.integers(count, size=n) ** power for count, power in [(400, 1), (30, 2), (7, 1), (2, 1)]], float)
    y = np.sin(x[0] / 50) + x[1] / 500 + x[2] * x[3] / 4 + rng.standard_normal(n)
    return x, y, rng


def test_few_distinct_values_get_a_bin_each():
    x, _, _ = sample()
    binned, bins = binning(np.vstack([x, np.ones(x.shape[1])]))
    assert binned.dtype == np.uint16
    assert_array_equal(binned[:4], [np.unique(row, return_inverse=True)[1] for row in x])
    assert bins.sizes[4] == 1


@pytest.mark.parametrize("max_bins", [2, 63, 255])
def test_bins_use_their_budget_and_ignore_units(max_bins):
    rng = np.random.default_rng(0)
    n = 4000
    x = np.array([rng.normal(size=n), np.arange(n), rng.lognormal(0, 3, n), rng.normal(size=n) * (rng.random(n) < 0.2)])
    binned, bins = binning(x, max_bins=max_bins)
    assert np.all((0.95 * max_bins <= bins.sizes) & (bins.sizes <= max_bins))
    for row, column, edges, size in zip(x, binned, bins.edges, bins.sizes, strict=True):
        assert_array_equal(column, np.searchsorted(edges, row))
        assert len(np.unique(column)) == size
    for scale, shift in [(0.1, 0), (1e-12, 0), (3.7, -1e4)]:
        assert_array_equal(binning(scale * x + shift, max_bins=max_bins)[0], binned)


def test_long_tails_and_frequent_values_keep_their_resolution():
    rng = np.random.default_rng(0)
    x = np.array([rng.lognormal(0, 2, 50_000), rng.normal(size=50_000) * (rng.random(50_000) < 0.5)])
    binned, _ = binning(x, max_bins=255)
    assert len(np.unique(binned[0, np.argsort(x[0])[-100:]])) > 20
    assert_array_equal(binned[1] == binned[1, x[1] == 0][0], x[1] == 0)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.1, 0), (1 / 3, 7.7), (0.1, 1e9)])
def test_a_new_value_on_a_midpoint_goes_left_in_any_units(scale, shift):
    values, none = scale * np.arange(101.0)[None] + shift, np.empty((0, 101), np.int32)
    bins = Bins.of(values[:, ::2], none[:, ::2], [])
    assert_array_equal(bins.apply(values, none)[0], np.arange(101) // 2)
    data, y = binning(values), np.arange(101.0)
    grove = grow(*data, np.arange(0, 101, 2), y, None, **TREE | {"min_leaf": 1})
    assert_array_equal(grove.total(data[0], np.arange(101)), y // 2 * 2)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("min_leaf", "max_depth", "prune"), [(1, None, 0), (5, None, 0), (20, 4, 0), (3, None, 0.002), (10, None, 0.01)]
)
def test_a_tree_equals_scikit_learns(weighted, min_leaf, max_depth, prune):
    x, y, rng = sample()
    weights = rng.lognormal(size=len(y)) if weighted else np.ones(len(y))
    variance = np.cov(y, aweights=weights, ddof=0)
    peer = DecisionTreeRegressor(
        min_samples_leaf=min_leaf, max_depth=max_depth, ccp_alpha=float(prune * variance), random_state=0
    ).fit(x.T, y, weights)
    data = binning(x)
    grove = fit(data, y, weights if weighted else None, min_leaf=min_leaf, max_depth=max_depth, prune=prune)
    assert len(grove.values) == peer.tree_.node_count
    assert_allclose(grove.total(data[0], np.arange(len(y))), peer.predict(x.T), atol=1e-12)


def test_held_out_rows_fall_as_in_scikit_learn():
    # One column, because two can divide the training rows alike and the held-out rows differently.
    x, y, _ = sample()
    for column in x[:, None]:
        peer = DecisionTreeRegressor(min_samples_leaf=2).fit(column.T[:200], y[:200])
        assert_allclose(predict(binning(column), y, train=200, min_leaf=2), peer.predict(column.T), atol=1e-12)


def test_a_forest_is_as_accurate_as_scikit_learns():
    x, y, _ = sample(3000)
    peer = RandomForestRegressor(200, min_samples_leaf=5, max_features=2, random_state=0).fit(x.T[:1000], y[:1000])
    ours = predict(binning(x), y, train=1000, **FOREST | {"trees": range(200)})
    assert np.mean((ours - y)[1000:] ** 2) == pytest.approx(np.mean((peer.predict(x.T) - y)[1000:] ** 2), rel=0.01)


def test_leaves_count_distinct_rows_under_a_bootstrap():
    x, y, rng = sample()
    data = binning(x)
    for tree in range(5):
        leaves = predict(data, y, rng.lognormal(size=len(y)), trees=range(tree, tree + 1), bootstrap=True, min_leaf=7)
        assert np.unique(leaves, return_counts=True)[1].min() >= 7
    # Ten rows make two leaves of five only if none is drawn twice.
    assert len(fit(data, y, train=10, trees=range(5), bootstrap=True).values) == 5


def test_the_search_goes_past_constant_columns():
    x = np.vstack([np.zeros((9, 40)), np.arange(40)])
    y = (x[9] > 17).astype(float)
    assert_array_equal(predict(binning(x), y, trees=range(10), features=1), y)


@pytest.mark.parametrize("prune", [0, 0.002])
@pytest.mark.parametrize("binary", [False, True])
def test_trees_ignore_the_units_of_target_and_weights(binary, prune):
    x, y, rng = sample()
    y = (y > 1.5).astype(float) if binary else y
    data, weights = binning(x, rng.integers([[4], [40]], size=(2, len(y)))), rng.integers(1, 4, len(y)).astype(float)
    base = fit(data, y, weights, prune=prune, **FOREST)
    for scale, shift, factor in [(0.1, 0, 1), (1e-9, 0, 1), (7e11, 3, 1), (1, 1e9, 1), (1, 0, 0.1), (1, 0, 1e200)]:
        other = fit(data, scale * y + shift, factor * weights, prune=prune, **FOREST)
        assert_array_equal(other.nodes, base.nodes)
        assert_array_equal(other.sets, base.sets)
        assert_allclose((other.values - shift) / scale, base.values, atol=1e-6)


def test_rows_of_no_weight_and_rows_not_listed_have_no_effect():
    x, y, rng = sample()
    data, kept = binning(x), rng.random(len(y)) < 0.7
    listed = grow(*data, np.flatnonzero(kept), np.where(kept, y, np.nan), None, **TREE | FOREST)
    assert_array_equal(fit(data, y, kept.astype(float), **FOREST).values, listed.values)


def test_a_tree_depends_only_on_the_seed_and_its_number(monkeypatch):
    x, y, rng = sample()
    data = binning(x, rng.integers(60, size=(1, len(y))))
    y = y + np.sin(data[0][4])
    whole = fit(data, y, **FOREST)
    monkeypatch.setattr(grove_module, "_FIRST_NODES", 1)  # so that the arrays have to be enlarged on the way
    monkeypatch.setattr(grove_module, "_CACHED_BINS", 1000)  # and subtrees work on copies of their bins
    with ThreadPoolExecutor(2) as pool:
        parts = list(pool.map(lambda trees: fit(data, y, **FOREST | {"trees": trees}), [range(7), range(7, 20)]))
    assert_array_equal(np.concatenate([part.values for part in parts]), whole.values)
    rows = np.arange(len(y))
    total = sum(pickle.loads(pickle.dumps(part)).total(data[0], rows) for part in parts)
    assert_allclose(total, whole.total(data[0], rows), atol=1e-12)
    assert not np.allclose(fit(data, y, seed=1, **FOREST).total(data[0], rows), total)


def test_a_category_splits_by_its_means():
    rng = np.random.default_rng(0)
    codes = rng.integers(12, size=(1, 900))
    y = rng.standard_normal(12)[codes[0]] + 0.3 * rng.standard_normal(900)
    means = (np.bincount(codes[0], y) / np.bincount(codes[0]))[codes.T]
    peer = DecisionTreeRegressor(max_depth=1).fit(means, y)
    assert_allclose(predict(binning(codes=codes), y, max_depth=1), peer.predict(means))


def test_thousands_of_levels_are_told_apart(monkeypatch):
    monkeypatch.setattr(grove_module, "_FIRST_NODES", 1)  # so that the lists of levels outgrow their array
    codes = np.tile(np.arange(3000), 10)[None]
    y = np.random.default_rng(0).integers(50, size=3000).astype(float)[codes[0]]
    assert_allclose(predict(binning(codes=codes), y, trees=range(3)), y)


@pytest.mark.parametrize(("weights", "heavier"), [([1, 1], 0), ([1, 3], 1)])
def test_absent_and_unseen_levels_go_to_the_heavier_side(weights, heavier):
    codes, none = np.repeat([0, 1], [20, 10]).astype(np.int32)[None], np.empty((0, 30))
    bins = Bins.of(none, codes, [3])
    grove = fit((bins.apply(none, codes), bins), codes[0].astype(float), np.array(weights, float)[codes[0]])
    new = bins.apply(none[:, :4], np.array([[0, 1, 2, -1]], np.int32))
    assert_array_equal(new, [[0, 1, 2, 3]])
    assert_array_equal(grove.total(new, np.arange(4)), [0, 1, heavier, heavier])


@pytest.mark.parametrize("levels", [20, 300, 3000])
def test_a_category_of_noise_costs_no_more_than_a_number_of_noise(levels):
    x, y, rng = sample(4000)
    noise = rng.integers(levels, size=(1, 4000))
    as_category, as_number = (
        np.mean((predict(data, y, train=2000, **FOREST | {"trees": range(200)}) - y)[2000:] ** 2)
        for data in (binning(x, noise), binning(np.vstack([x, noise])))
    )
    assert as_category < 1.01 * as_number


def test_one_row_and_constant_targets_give_a_single_leaf():
    x, y, _ = sample()
    assert_array_equal(predict(binning(x[:, :1]), y[:1]), y[:1])
    assert_array_equal(fit(binning(x), np.full(len(y), 0.1), **FOREST).values, np.full(20, 0.1))


def test_input_that_the_kernels_cannot_take_is_refused():
    x, y, _ = sample()
    data = binning(x)
    with pytest.raises(DMLError, match="positive weight"):
        fit(data, y, np.zeros(len(y)))
    with pytest.raises(DMLError, match="min_leaf"):
        fit(data, y, min_leaf=0)
    with pytest.raises(IndexError):
        fit(data, y).total(data[0], np.array([len(y)]))
    with pytest.raises(DMLError, match="levels"):
        binning(codes=np.array([[70_000]]))
    with pytest.raises(DMLError, match="columns differ"):
        data[1].apply(x[:2], np.empty((0, len(y)), np.int32))
