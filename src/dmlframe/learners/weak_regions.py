"""Where a causal forest has little to go on: regions in which the treatment hardly varies, or is hardly moved.

A row's strength is its instrument times its treatment, as a share of their mean product.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.kernels.tree_splits import Binned
from dmlframe.learners.binning import Bins
from dmlframe.learners.half_samples import random_half
from dmlframe.learners.tree_ensemble import grow

SLIGHT = 0.05  # a strength below which a ratio is mostly its denominator's noise
_WEAK = 0.25  # a region of less strength is set apart from the others
_FEWEST_EFFECTIVE = 10  # equal rows that a weak region's strength must be worth; with an instrument, its F statistic
_APART = 10  # standard deviations of the slopes, which is more than any difference between effects
_FEWEST_ROWS, _MOST_ROWS, _MIN_LEAF = 10, 100_000, 15  # for the tree that proposes regions


def weak_rows(
    binned: Binned, bins: Bins, strengths: Floats, each: Floats, counts: Ints, clusters: Sequence[Ints], seed: int
) -> Mask:
    """Three masks. The first has the regions where the treatment hardly varies, or the instrument hardly moves it.

    Among those, the second has the ones of next to no strength, and the third those whose strength is uncertain.
    A pruned tree of the strengths proposes regions from each half of the rows, and the other half has to confirm them.
    """
    masks, everyone = np.zeros((3, len(each)), bool), np.arange(len(each))
    if np.ptp(strengths) == 0:
        return masks
    first = random_half(counts, clusters[:1], np.random.default_rng(seed))[0]
    for proposing in first, counts - first:
        rows = np.flatnonzero(proposing)[:_MOST_ROWS]
        if len(rows) < _FEWEST_ROWS:
            continue
        size = proposing[rows].sum()
        grove = grow(
            binned, bins, rows, strengths, each * proposing, trees=range(1), seed=seed, max_depth=8, bootstrap=False,
            min_leaf=max(_MIN_LEAF * len(rows) // size, 1), features=len(binned), prune=8 / size,
        )  # fmt: skip
        leaves = grove.leaves(binned, everyone)
        others, nodes = counts - proposing, len(grove.nodes)
        total, found = (np.bincount(leaves, each * others * values, nodes) for values in (1, strengths))
        # The variance of a leaf's sum, were its rows like any others.
        spread = np.average((strengths - 1) ** 2, weights=each * counts) * np.bincount(leaves, each**2 * others, nodes)
        spread *= _design_effect(each * counts * (strengths - 1), clusters)
        weak = (found < _WEAK * total) & (total - found > 3 * np.sqrt(spread))
        sums, squares = (np.bincount(leaves, counts * (each * strengths) ** power, nodes) for power in (1, 2))
        uncertain = sums <= np.sqrt(_FEWEST_EFFECTIVE * squares)
        masks |= (weak & np.array([weak, found < SLIGHT * total, uncertain]))[:, leaves]
    return masks


def _design_effect(values: Floats, clusters: Sequence[Ints]) -> float:
    """How many times the clusters raise the variance of the values' sum."""
    return max([1.0, *(float(np.sum(np.bincount(place, values) ** 2) / (values @ values)) for place in clusters)])


def set_apart(grades: Ints, slopes: Floats, precision: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Slopes and precisions on which a tree first parts the rows by their grade of weakness, which is 0 for most.

    Weak rows' own slopes weigh next to nothing, so they would share the others' leaves, and with them their intervals.
    """
    usual = np.average(precision, weights=weights)
    apart = _APART * np.sqrt(np.average(slopes**2, weights=weights * precision)) or 1.0
    return np.where(grades, grades * apart, slopes), np.where(grades, usual, precision)
