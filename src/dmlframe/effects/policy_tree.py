"""The shallow tree of greatest total reward (Athey and Wager), searched over bins two levels at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.batches import Block, Layout

_BINS = 32
_TRIES = 8  # about how many independent cuts a column's bins amount to


@dataclass(frozen=True, eq=False)
class Cut:
    """A split. A number goes left up to `threshold`; a category where `levels` says so, with unseen ones last."""

    column: int  # among the numbers and then the categories
    threshold: float = np.nan
    levels: Mask | None = None

    def goes_left(self, block: Block) -> Mask:
        if self.levels is None:
            return block.numbers[self.column] <= self.threshold
        return self.levels[block.codes[self.column - len(block.numbers)]]


@dataclass(frozen=True, eq=False)
class Node:
    """A leaf that gives `arm`, or a cut with two branches."""

    arm: int = 0
    cut: Cut | None = None
    branches: tuple[Node, ...] = ()

    def leaves(self, block: Block) -> Iterator[tuple[list[tuple[Cut, bool]], int, Mask]]:
        """For each leaf: its cuts with the side taken, its arm, and the rows that reach it."""
        if self.cut is None:
            yield [], self.arm, np.ones(block.numbers.shape[1], bool)
            return
        left = self.cut.goes_left(block)
        for side, branch in zip((True, False), self.branches, strict=True):
            for path, arm, rows in branch.leaves(block):
                yield [(self.cut, side), *path], arm, rows & (left == side)

    @property
    def depth(self) -> int:
        return max((1 + branch.depth for branch in self.branches), default=0)

    def arms(self, block: Block) -> Ints:
        return sum(arm * rows for _, arm, rows in self.leaves(block))  # type: ignore[return-value]


def grow(
    layout: Layout, block: Block, rewards: Floats, weights: Floats, depth: int, min_share: float, prune: bool = True
) -> Node:
    """Grow a tree for (arms, rows) `rewards`, in which every leaf holds at least `min_share` of the weight."""
    return search_of(layout, block, rewards, weights, min_share, prune).branch(np.arange(len(weights)), depth)


def search_of(
    layout: Layout, block: Block, rewards: Floats, weights: Floats, min_share: float, prune: bool = True
) -> Search:
    """Bin the columns, for any number of trees on these rows."""
    least = min_share * weights.sum() * (1 - 1e-9)
    totals = np.concatenate([rewards * weights, weights[None]])
    slack = 1e-10 * np.abs(totals[:-1]).sum()  # gains this close are ties, so that rounding never picks the tree
    binned = [_bin_number(column, values) for column, values in enumerate(block.numbers)]
    for place, (codes, size) in enumerate(zip(block.codes, layout.sizes, strict=True)):
        binned.append(_bin_category(len(block.numbers) + place, codes, size, totals))
    bins, cuts = zip(*binned, strict=True)
    hurdle = np.sqrt(2 * np.log(_TRIES * len(bins))) if prune else 0.0
    return Search(block, totals, np.array(bins), cuts, least, slack, hurdle)


@dataclass(frozen=True, eq=False)
class Search:
    """Binned columns and weighted rewards, on which trees are grown and compared."""

    block: Block
    totals: Floats  # each arm's weighted reward, and then the weight
    bins: Ints
    cuts: tuple[list[Cut], ...]
    least: float
    slack: float
    hurdle: float

    def branch(self, rows: Ints, depth: int) -> Node:
        own, bins, slack = self.totals[:, rows], self.bins, self.slack
        sums = own[:-1].sum(axis=1)
        best = Node(int((sums >= sums.max() - slack).argmax()))
        for look_ahead in (False, True)[:depth]:
            values = _values(bins[:, rows], own, self.least, look_ahead, slack)
            if not values.max() > sums.max() + slack:
                continue
            column, edge = np.unravel_index((values >= values.max() - slack / 4).argmax(), values.shape)
            left = bins[column, rows] <= edge
            branches = tuple(self.branch(side, (depth - 1) * look_ahead) for side in (rows[left], rows[~left]))
            candidate = Node(0, self.cuts[column][edge], branches)
            if self.beats(candidate, best, rows, self.hurdle):
                best = candidate
        return best

    def beats(self, candidate: Node, rival: Node, rows: Ints, hurdle: float) -> bool:
        """Whether a tree gains more than `hurdle` standard errors over another, on some rows."""
        part = self.block.take(rows)
        gains = self.totals[candidate.arms(part), rows] - self.totals[rival.arms(part), rows]
        return bool(gains.sum() > hurdle * np.sqrt(gains @ gains) + self.slack)


def _bin_number(column: int, values: Floats) -> tuple[Ints, list[Cut]]:
    distinct, counts = np.unique(values, return_counts=True)
    below = distinct[:-1]
    if len(distinct) > _BINS:
        ranks = np.arange(1, _BINS) * (len(values) - 1) // _BINS
        below = np.unique(distinct[counts.cumsum().searchsorted(ranks, side="right")])
        below = below[below < distinct[-1]]
    above = distinct[distinct.searchsorted(below) + 1]
    edges = np.array([plainest(low, high) for low, high in zip(below, above, strict=True)])
    if len(distinct) == 2:  # a missing or unseen value is encoded as the mean, and so goes with the commoner one
        edges = distinct.mean(keepdims=True)
    return edges.searchsorted(values), [Cut(column, float(edge)) for edge in edges]


def plainest(low: float, high: float) -> float:
    """A short decimal from `low` up to but not `high`, so that the printed rule is the rule."""
    for digits in range(1, 17):
        for candidate in (float(f"{low:.{digits}g}"), float(f"{(low + high) / 2:.{digits}g}")):
            if low <= candidate < high:
                return candidate
    return float(low)


def _bin_category(column: int, codes: Ints, size: int, totals: Floats) -> tuple[Ints, list[Cut]]:
    """Bin levels in the order of their gain from the best treatment. One with no rows goes with the middle one."""
    sums = np.array([np.bincount(codes, values, size + 1) for values in totals])
    seen = np.flatnonzero(sums[-1])
    order = seen[((sums[1:-1, seen].max(axis=0) - sums[0, seen]) / sums[-1, seen]).argsort(kind="stable")]
    middle = order[sums[-1, order].cumsum().searchsorted(sums[-1].sum() / 2)]
    places = np.empty(size + 1, np.int64)
    places[order] = np.arange(len(order)) * min(len(order), _BINS) // len(order)
    places[sums[-1] == 0] = places[middle]
    return places[codes], [Cut(column, levels=places <= edge) for edge in range(places.max())]


def _values(bins: Ints, totals: Floats, least: float, look_ahead: bool, slack: float) -> Floats:
    """(columns, edges): the reward from cutting there, and with `look_ahead` once more on each side where it gains."""

    def leaf(sums: Floats) -> Floats:
        return np.where(sums[-1] >= least, sums[:-1].max(axis=0), -np.inf)

    below = np.array([[np.bincount(column, values, _BINS) for column in bins] for values in totals]).cumsum(axis=2)
    sides = np.array([leaf(below), leaf(below[..., -1:] - below)])
    for first, second in combinations_with_replacement(range(len(bins)) if look_ahead else (), 2):
        cells = bins[first] * _BINS + bins[second]
        corner = np.array([np.bincount(cells, values, _BINS**2) for values in totals]).reshape(-1, _BINS, _BINS)
        corner = corner.cumsum(axis=1).cumsum(axis=2)
        beside, under = corner[:, :, -1:] - corner, corner[:, -1:] - corner
        a, b, c, d = map(leaf, (corner, beside, under, corner[:, -1:, -1:] - corner - beside - under))
        for column, axis, pairs in ((first, 1, (a + b, c + d)), (second, 0, (a + c, b + d))):
            sides[:, column] = np.maximum(sides[:, column], [pair.max(axis=axis) - slack for pair in pairs])
    return sides.sum(axis=0)
