"""The shallow tree of greatest total reward (Athey and Wager), searched over bins two levels at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Ints, Mask, spans
from dmlframe.core.batches import Block, Layout
from dmlframe.core.interrupts import checkpoint
from dmlframe.core.samples import BATCH_ROWS
from dmlframe.effects.sorting import stable_order

_BINS = 32
_TRIES = 8  # about how many independent cuts a column's bins amount to

Binned = NDArray[np.uint8]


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

    def arms(self, block: Block) -> Codes:
        if self.cut is None:
            return np.full(block.numbers.shape[1], self.arm, np.int32)
        left, right = (branch.arms(block) for branch in self.branches)
        left -= right  # arithmetic is several times faster than `np.where` on rows that fall either way at random
        left *= self.cut.goes_left(block)
        return np.add(left, right, out=left)


def grow(
    layout: Layout, block: Block, rewards: Floats, weights: Floats, depth: int, min_share: float, prune: bool = True
) -> Node:
    """Grow a tree for (arms, rows) `rewards`, in which every leaf holds at least `min_share` of the weight."""
    return Search.binned(layout, Stakes.of(block, rewards, weights, min_share), prune).branch(depth)


@dataclass(frozen=True, eq=False)
class Stakes:
    """The columns and weighted rewards of some rows, on which trees are compared."""

    block: Block
    totals: Floats  # each arm's weighted reward, and then the weight
    least: float  # weight of a leaf
    slack: float  # gains this close are ties, so that rounding never picks the tree
    orders: dict[int, Ints]  # those that `order` has found

    @staticmethod
    def of(block: Block, rewards: Floats, weights: Floats, min_share: float) -> Stakes:
        totals = np.empty((len(rewards) + 1, len(weights)))
        np.multiply(rewards, weights, out=totals[:-1])
        totals[-1] = weights
        return Stakes(block, totals, min_share * weights.sum() * (1 - 1e-9), 1e-10 * np.abs(totals[:-1]).sum(), {})

    def order(self, column: int) -> Ints:
        """The rows, from the lowest value of a number to the highest."""
        if column not in self.orders:
            self.orders[column] = stable_order(self.block.numbers[column])
        return self.orders[column]

    def beats(self, candidate: Node, rival: Node, hurdle: float = 0.0) -> bool:
        """Whether a tree gains more than `hurdle` standard errors over another."""
        own, other = candidate.arms(self.block), rival.arms(self.block)
        rows = np.flatnonzero(own != other)
        gains = rewards_of(self.totals, own[rows], rows) - rewards_of(self.totals, other[rows], rows)
        return bool(gains.sum() > hurdle * np.sqrt(gains @ gains) + self.slack)


def rewards_of(totals: Floats, arms: Codes, rows: Ints) -> Floats:
    """`totals[arms, rows]`, in half the time."""
    return totals.take(arms.astype(np.int64) * totals.shape[1] + rows)


@dataclass(frozen=True, eq=False)
class Search(Stakes):
    """The same with the columns in bins, on which trees are grown."""

    bins: Binned
    cuts: tuple[list[Cut], ...]
    hurdle: float

    @staticmethod
    def binned(layout: Layout, stakes: Stakes, prune: bool) -> Search:
        block = stakes.block
        binned = [_bin_number(column, values) for column, values in enumerate(block.numbers)]
        for place, (codes, size) in enumerate(zip(block.codes, layout.sizes, strict=True)):
            binned.append(_bin_category(len(block.numbers) + place, codes, size, stakes.totals))
        bins, cuts = zip(*binned, strict=True)
        hurdle = np.sqrt(2 * np.log(_TRIES * len(bins))) if prune else 0.0
        return Search(**vars(stakes), bins=np.array(bins), cuts=cuts, hurdle=hurdle)

    def among(self, members: Mask) -> Search:
        """The search on some of the rows."""
        rows = np.flatnonzero(members)
        totals, bins = self.totals.take(rows, axis=1), self.bins.take(rows, axis=1)
        return replace(self, block=self.block.take(rows), totals=totals, bins=bins, orders={})

    @property
    def _size(self) -> int:
        return max(_BINS, 1 + max(map(len, self.cuts)))

    def _in_cells(self, cells: np.ndarray, count: int) -> Floats:
        checkpoint()
        cells = cells.astype(np.int64)
        return np.array([np.bincount(cells, values, count) for values in self.totals])

    def below(self) -> Floats:
        """(totals, columns, edges): the sums up to each edge."""
        return np.stack([self._in_cells(bins, self._size) for bins in self.bins], axis=1).cumsum(axis=2)

    def corner(self, below: Floats, first: int, second: int) -> Floats:
        """(totals, edges, edges): the sums up to an edge of each of two columns."""
        size = self._size
        if first == second:
            return below[:, first, np.minimum.outer(np.arange(size), np.arange(size))]
        cells = self._in_cells(self.bins[first].astype(np.uint16) * size + self.bins[second], size**2)
        return cells.reshape(-1, size, size).cumsum(axis=1).cumsum(axis=2)

    def branch(self, depth: int) -> Node:
        """The best tree of at most so many levels, and at least one, of which each has to pass the hurdle."""
        below, slack = self.below(), self.slack
        whole = below[:, 0, -1]
        best = self._leaf(whole)
        for look_ahead in (False, True)[:depth]:
            values = _values(self, below, look_ahead)
            if not values.max() > whole[:-1].max() + slack:
                continue
            column, edge = np.unravel_index((values >= values.max() - slack / 4).argmax(), values.shape)
            if look_ahead:
                left = self.bins[column] <= int(edge)
                branches = tuple(self.among(side).branch(depth - 1) for side in (left, ~left))
            else:
                branches = self._leaf(below[:, column, edge]), self._leaf(whole - below[:, column, edge])
            candidate = Node(0, self.cuts[column][edge], branches)
            if self.beats(candidate, best, self.hurdle):
                best = candidate
        return best

    def _leaf(self, sums: Floats) -> Node:
        return Node(int((sums[:-1] >= sums[:-1].max() - self.slack).argmax()))


def _bin_number(column: int, values: Floats) -> tuple[Binned, list[Cut]]:
    ordered = np.sort(values)
    rises = ordered[:-1] < ordered[1:]
    if np.count_nonzero(rises) < _BINS:
        below = ordered[:-1][rises]
    else:
        below = np.unique(ordered[np.arange(1, _BINS) * (len(values) - 1) // _BINS])
        below = below[below < ordered[-1]]
    above = ordered[ordered.searchsorted(below, "right")]
    edges = [plainest(low, high) for low, high in zip(below.tolist(), above.tolist(), strict=True)]
    if np.count_nonzero(rises) == 1:  # a missing or unseen value is encoded as the mean, so goes with the commoner one
        edges = [float(ordered[[0, -1]].mean())]
    return binned_at(column, values, edges)


def binned_at(column: int, values: Floats, edges: Sequence[float]) -> tuple[Binned, list[Cut]]:
    """Each value's bin, and the cuts between them. With so few edges, comparing with all beats a binary search."""
    bins, limits = np.empty(len(values), np.uint8), np.array(edges)[:, None]
    for part in spans(len(values), BATCH_ROWS):
        (values[part] > limits).view(np.uint8).sum(axis=0, dtype=np.uint8, out=bins[part])
    return bins, [Cut(column, edge) for edge in edges]


def plainest(low: float, high: float) -> float:
    """A short decimal from `low` up to but not `high`, so that the printed rule is the rule."""
    for digits in range(1, 17):
        for candidate in (float(f"{low:.{digits}g}"), float(f"{(low + high) / 2:.{digits}g}")):
            if low <= candidate < high:
                return candidate + 0.0  # or a rule might print "-0", as the sort happened to leave the zeros
    return float(low)


def _bin_category(column: int, codes: Ints, size: int, totals: Floats) -> tuple[Binned, list[Cut]]:
    """Bin levels in the order of their gain from the best treatment. One with no rows goes with the middle one."""
    sums = np.array([np.bincount(codes, values, size + 1) for values in totals])
    seen = np.flatnonzero(sums[-1])
    order = seen[((sums[1:-1, seen].max(axis=0) - sums[0, seen]) / sums[-1, seen]).argsort(kind="stable")]
    middle = order[sums[-1, order].cumsum().searchsorted(sums[-1].sum() / 2)]
    places = np.empty(size + 1, np.uint8)
    places[order] = np.arange(len(order)) * min(len(order), _BINS) // len(order)
    places[sums[-1] == 0] = places[middle]
    return places[codes], [Cut(column, levels=places <= edge) for edge in range(places.max())]


def _values(search: Search, below: Floats, look_ahead: bool) -> Floats:
    """(columns, edges): the reward from cutting there, and with `look_ahead` once more on each side where it gains."""
    least, slack = search.least, search.slack

    def leaf(sums: Floats) -> Floats:
        return np.where(sums[-1] >= least, sums[:-1].max(axis=0), -np.inf)

    sides = np.array([leaf(below), leaf(below[..., -1:] - below)])
    for first, second in combinations_with_replacement(range(len(search.bins)) if look_ahead else (), 2):
        corner = search.corner(below, first, second)
        beside, under = corner[:, :, -1:] - corner, corner[:, -1:] - corner
        a, b, c, d = map(leaf, (corner, beside, under, corner[:, -1:, -1:] - corner - beside - under))
        for column, axis, pairs in ((first, 1, (a + b, c + d)), (second, 0, (a + c, b + d))):
            sides[:, column] = np.maximum(sides[:, column], [pair.max(axis=axis) - slack for pair in pairs])
    return sides.sum(axis=0)
