"""A forest of honest trees that solves Σ weight · instrument · (outcome − θ · treatment) = 0 near each point.

Its trees come in bags. A bag draws half of the clusters, and each of its trees chooses its splits on one half of those
and fills its leaves from the other. The bags' disagreement is the forest's variance: the bootstrap of little bags of
Athey, Tibshirani and Wager (2019).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.folds import salt
from dmlframe.core.interrupts import checkpoint
from dmlframe.core.workers import SERIAL, Workers
from dmlframe.kernels.honest_trees import Walk, add_bags, fill_leaves
from dmlframe.kernels.tree_splits import Binned
from dmlframe.kernels.trees import CHILD, COLUMN, CUT
from dmlframe.learners.binning import Bins
from dmlframe.learners.half_samples import random_half
from dmlframe.learners.tree_ensemble import Grove, grow
from dmlframe.learners.weak_regions import SLIGHT, set_apart, weak_rows

Bits = NDArray[np.uint8]  # (bytes, rows): a bit for each bag

BAG = 10  # trees
_FEWEST_IN_A_LEAF = 5  # rows, and clusters, behind any stored mean, so that it gives none of them away
_BINS = 256
_MOST_SEARCHED = 25_000  # rows on which one tree chooses its splits
_USUAL_LEAF, _MOST_LEAVES = 15, 128
_ROWS_AT_ONCE, _MEASURED = 4096, 1000
_TINY = np.finfo(float).tiny
_ROWS_FOR_RARITY = 12  # puts about three rare events in a leaf
_COMMON = 8  # the rarity of normal noise with 5% treated, where larger leaves would only hide bias


class Local(NamedTuple):
    """A forest's estimate at some rows."""

    effect: Floats
    variance: Floats
    signal: float  # the forest's

    @property
    def clear(self) -> Floats:
        """The effect, shrunk to zero as far as it may be noise: by its own t statistic, and by the forest's signal."""
        strength = self.effect**2 / 2 + self.signal * self.variance
        return self.effect * strength / np.maximum(strength + self.variance, _TINY)


@dataclass(frozen=True, eq=False)
class HonestForest:
    """A leaf's value is its mean of instrument · outcome, and its strength that of instrument · treatment."""

    bins: Bins
    grove: Grove
    strengths: Floats  # for each node; their mean over the rows is 1
    bag: int  # so many trees in a row share a half sample
    unit: float  # of the ratio of value to strength
    signal: float = 0.0  # how far the mean square of its t statistics exceeds 1

    @cached_property
    def _compiled(self) -> tuple[Walk, NDArray[np.float32]]:
        grove = self.grove
        means = np.column_stack([grove.values, self.strengths]).astype(np.float32)
        return Walk.of(grove.numbers, grove.roots, grove.nodes, grove.sets), means

    def at(self, block: Block, usable: Bits | None = None, workers: Workers = SERIAL) -> Local:
        """The estimate at each row: from all the bags, or from those that have its bit in `usable`."""
        walk, means = self._compiled

        def part(start: int) -> Floats:
            span = slice(start, start + _ROWS_AT_ONCE)
            binned = self.bins.apply(block.numbers[:, span], block.codes[:, span])
            own = None if usable is None else usable[:, span]
            return self._estimate(*_bag_sums(binned, walk, self.bag, means, own))

        starts = range(0, block.numbers.shape[1], _ROWS_AT_ONCE)
        effect, variance = np.hstack([np.empty((2, 0)), *workers.map(part, starts)])
        return Local(effect, variance, self.signal)

    def _estimate(self, sums: Floats, bags: Floats) -> Floats:
        size, bags = self.bag, np.maximum(bags, 2)
        a, b, *products = sums.T / (bags * size)
        slope = np.maximum(np.abs(b), 1e-6)
        effect = a / np.maximum(b, SLIGHT)
        of_trees, of_bags = (aa - 2 * effect * ab + effect**2 * bb for aa, ab, bb in (products[:3], products[3:]))
        between = np.maximum(of_bags / size - (a - effect * b) ** 2, 0) * bags / (bags - 1)
        within = np.maximum(of_trees - of_bags / size, 0) / (size - 1)
        # What a bag's own few trees add is taken off, but never so far that chance could leave no variance at all.
        variance = np.maximum(between - within, within * np.sqrt(2 / bags)) + between / bags
        # Without strength the bags agree on nothing at all, and the effect is as unknown as from a single row.
        unknown = np.clip(1 - b / SLIGHT, 0, 1) ** 2
        return np.array([effect * self.unit, np.maximum(variance / slope**2, unknown) * self.unit**2])


def _bag_sums(
    binned: Binned, whole: Walk, size: int, means: NDArray[np.float32], usable: Bits | None
) -> tuple[Floats, Floats]:
    """The sums of `add_bags` for each row, and the number of bags in them."""
    walk, rows, count = whole.for_this_thread(), binned.shape[1], (len(whole.roots) - 1) // size
    sums, scratch = np.zeros((rows, 8)), np.empty((len(walk.leaves), 5))
    if usable is None:
        add_bags(binned, np.arange(rows, dtype=np.uint32), size, means, walk, scratch, sums)
        return sums, np.full(rows, float(count))
    masks = np.unpackbits(usable, axis=0, count=count)
    for bag, mask in enumerate(masks):
        own = np.flatnonzero(mask).astype(np.uint32)
        added, trees = np.zeros((len(own), 8)), walk._replace(roots=walk.roots[bag * size : (bag + 1) * size + 1])
        add_bags(binned, own, size, means, trees, scratch, added)
        sums[own] += added
    return sums, masks.sum(axis=0, dtype=float)


class Training(NamedTuple):
    """Rows in a random order that does not depend on the frame's."""

    block: Block
    levels: Ints  # of each category
    outcome: Floats
    treatment: Floats
    instrument: Floats  # the treatment itself, if there is no other
    weights: Floats
    clusters: Sequence[Ints]  # for each cluster column, each row's number in it
    counts: Ints | None  # how many independent rows each stands for
    originals: Sequence[Ints] = ()  # where rows are copies, each one's number of its original


class _Tree(NamedTuple):
    nodes: Codes
    sets: Binned
    means: Floats  # (nodes, 2)


def grow_forest(
    training: Training, trees: int, min_leaf: int | None, features: int, seed: int, workers: Workers
) -> tuple[HonestForest, Bits]:
    """The forest, and for each row a bit for each bag that saw neither it nor its clusters."""
    block, instrument, weights = training.block, training.instrument, training.weights
    bins = Bins.of(block.numbers, block.codes, training.levels, _BINS)
    binned, numbers = bins.apply(block.numbers, block.codes), len(block.numbers)
    products = np.column_stack([instrument * training.outcome, instrument * training.treatment])
    scales = np.abs(products[:, 0]).mean() or 1.0, float(np.average(products[:, 1], weights=weights)) or 1.0
    products /= scales
    # Splits seek differences in the outcome's slope on the instrument. A floor keeps that ratio finite.
    floored = np.copysign(np.maximum(np.abs(instrument), 1e-4 * np.abs(instrument).mean()), instrument)
    slopes, precision = training.outcome / floored, floored**2
    each = weights if training.counts is None else weights / training.counts
    counts = np.ones(len(weights), np.int64) if training.counts is None else training.counts
    weak, slight, uncertain = weak_rows(binned, bins, products[:, 1], each, counts, training.clusters, seed)
    if weak.any():
        slopes, precision = set_apart(weak * (1 + (slight | uncertain)), slopes, precision, weights)
        products[uncertain] = 0  # the ratio of a few rows fits them exactly, and would show no variance

    def tree(rows: Ints, drawn: Ints, usual: int, number: int, rng: np.random.Generator) -> _Tree:
        choosing = random_half(drawn, [place[rows] for place in training.clusters[:1]], rng)[0]
        searched, filling = np.flatnonzero(choosing), np.flatnonzero(drawn - choosing)
        if len(searched) > _MOST_SEARCHED:
            searched = np.sort(rng.choice(searched, _MOST_SEARCHED, replace=False))
        own, nodes, sets = rows[searched], np.zeros((1, 3), np.int32), np.empty(0, np.uint16)
        leaf = min_leaf or max(usual, len(own) // _MOST_LEAVES)
        if len(own) >= 2 * leaf:
            grove = grow(
                binned.take(own, axis=1), bins, np.arange(len(own)), slopes[own],
                each[own] * choosing[searched] * precision[own], trees=range(number, number + 1), seed=seed,
                min_leaf=leaf, max_depth=None, features=features, bootstrap=False, prune=0.0,
            )  # fmt: skip
            nodes, sets = grove.nodes, grove.sets
        own, sums = rows[filling], np.zeros((len(nodes), 4))
        walk = Walk.of(numbers, np.array([0, len(nodes)]), nodes, sets)
        shares = each[own] * (drawn - choosing)[filling]
        fill_leaves(binned, own.astype(np.uint32), shares, products, _FEWEST_IN_A_LEAF, walk, sums)
        if not (owners := [*training.clusters, *training.originals]):
            return _Tree(nodes, sets, sums[:, :2])
        leaves = Grove(numbers, len(binned), walk.roots, nodes, walk.places, sets).leaves(binned, own)
        return _Tree(nodes, sets, sums[_lenders(nodes, leaves, [place[own] for place in owners]), :2])

    def bag(first: int) -> tuple[list[_Tree], NDArray[np.uint8]]:
        rng = np.random.default_rng(salt(seed, first))
        drawn, unseen = random_half(counts, training.clusters, rng)
        rows, grown = np.flatnonzero(drawn), []
        usual = max(_USUAL_LEAF, _leaf_for_rare_events(each[rows] * products[rows, 0], drawn[rows]))
        for number in range(first, first + BAG):
            checkpoint()
            grown.append(tree(rows, drawn[rows], usual, number, rng))
        return grown, np.packbits(unseen)

    bags, unseen = zip(*workers.map(bag, range(0, trees, BAG)), strict=True)
    usable = np.zeros((-(-len(bags) // 8), len(weights)), np.uint8)
    for number, bits in enumerate(unseen):
        usable[number // 8] |= np.unpackbits(bits, count=len(weights)) << np.uint8(7 - number % 8)
    forest = _joined([each for grown in bags for each in grown], bins, float(scales[0] / scales[1]))
    effect, variance, _ = forest.at(block.take(np.arange(min(len(weights), _MEASURED))))
    return replace(forest, signal=max(float(np.mean(effect**2 / np.maximum(variance, _TINY))) - 1, 0.0)), usable


def _leaf_for_rare_events(scores: Floats, counts: Ints) -> int:
    """The rows that a leaf needs where a few hold most of the variance, since leaves without any would show none.

    For events of chance p, the mean square is about 1 / 4p times the squared mean size. For normal noise it is π/2.
    """
    if not scores.any():
        return 0
    rarity = np.average((scores / np.average(np.abs(scores), weights=counts)) ** 2, weights=counts)
    return int(_ROWS_FOR_RARITY * (rarity - _COMMON) / counts.mean())


def _lenders(nodes: Codes, leaves: Ints, clusters: Sequence[Ints]) -> Ints:
    """For each node, the nearest at or above it that holds five clusters of each kind, or all that the root holds."""
    inner = np.flatnonzero(nodes[:, CHILD])
    left, parents, enough = nodes[inner, CHILD], np.zeros(len(nodes), np.int64), np.ones(len(nodes), bool)
    parents[left] = parents[left + 1] = inner
    for place in clusters:
        # A bit for each cluster. Past 64 some share one, which can only make a count too low.
        marks, bits = np.zeros(len(nodes), np.uint64), (np.bincount(place) > 0).cumsum()[place] % 64
        np.bitwise_or.at(marks, leaves, np.uint64(1) << bits.astype(np.uint64))
        while ((joined := marks[left] | marks[left + 1]) != marks[inner]).any():
            marks[inner] = joined
        held = np.unpackbits(marks.view(np.uint8)).reshape(-1, 64).sum(axis=1)
        enough &= held >= min(_FEWEST_IN_A_LEAF, held[0])
    lenders = np.where(enough, np.arange(len(nodes)), parents)
    while not enough[lenders].all():
        lenders = lenders[lenders]
    return lenders


def _joined(trees: Sequence[_Tree], bins: Bins, unit: float) -> HonestForest:
    """Leaves keep seven digits, which halves a file."""
    nodes, sets, means = (np.concatenate(parts) for parts in zip(*trees, strict=True))
    lengths, numbers = [len(tree.nodes) for tree in trees], len(bins.edges)
    earlier = np.repeat(np.cumsum([0, *(len(tree.sets) for tree in trees[:-1])]), lengths)
    by_level = (nodes[:, CHILD] > 0) & (nodes[:, COLUMN] >= numbers)
    nodes[by_level, CUT] += earlier[by_level]
    values, strengths = means.T.astype(np.float32).astype(float, order="C")
    grove = Grove(numbers, len(bins.sizes), np.cumsum([0, *lengths]), nodes, values, sets)
    return HonestForest(bins, grove, strengths, BAG, unit)
