"""Stored trees, which are checked node by node, since the kernel that follows them checks no bounds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.kernels.trees import CHILD, COLUMN, CUT
from dmlframe.learners.binning import MOST_BINS, Bins
from dmlframe.learners.tree_ensemble import Grove
from dmlframe.saving.kinds import require
from dmlframe.saving.steps import Step, block_of


@dataclass(frozen=True, eq=False)
class Trees(Step):
    """The sum of the leaves that a row reaches. It reads numbers, and then categories with so many `levels` each.

    Tree t has the nodes from `roots[t]` to `roots[t + 1]`. `child` counts from the root, and is 0 in a leaf; the right
    child follows the left. `column` and `cut` have an entry for each split, and `leaves` for each leaf. Number j goes
    right if it exceeds `edges[j][cut]`. For a category, `sets[cut]` is a length, and that many ascending codes
    follow: they go right.
    """

    kind, single = "trees", False

    edges: tuple[Floats, ...]
    levels: Ints
    roots: Ints
    child: Ints
    column: Ints
    cut: Ints
    leaves: Floats
    sets: Ints

    @staticmethod
    def of_grove(places: list[int], bins: Bins, grove: Grove) -> Trees:
        """Only the columns and the edges that some split uses, and no mean but a leaf's."""
        child = grove.nodes[:, CHILD].astype(np.int64)
        column, cut = (grove.nodes[child > 0, each].astype(np.int64) for each in (COLUMN, CUT))
        used, column = np.unique(column, return_inverse=True)
        edges, sets = [], [np.empty(0, np.int64)]
        for place, old in enumerate(used.tolist()):
            own, cut[column == place] = np.unique(cut[column == place], return_inverse=True)
            if old < grove.numbers:
                edges.append(bins.edges[old, own])
                continue
            lists = [grove.sets[at : at + 1 + int(grove.sets[at])].astype(np.int64) for at in own.tolist()]
            cut[column == place] = np.cumsum([sum(map(len, sets)), *map(len, lists)])[cut[column == place]]
            sets += lists
        read, levels = tuple(places[old] for old in used.tolist()), bins.sizes[used[len(edges) :]] - 1
        leaves = grove.values[child == 0]
        return Trees(read, tuple(edges), levels, grove.roots, child, column, cut, leaves, np.concatenate(sets))

    def check(self) -> None:
        roots, child, column, cut, sets = self.roots, self.child, self.column, self.cut, self.sets
        arrays = (*self.edges, self.levels, roots, child, column, cut, self.leaves, sets)
        require(all(each.ndim == 1 for each in arrays), "a tree's arrays are not flat")
        require(len(self.edges) + len(self.levels) == len(self.of), "a tree's columns do not match")
        require(all(len(each) < MOST_BINS and (np.diff(each) > 0).all() for each in self.edges), "edges are unsorted")
        require(_within(self.levels, MOST_BINS) and _within(sets, MOST_BINS + 1), "a tree has too many levels")
        ends = len(roots) and roots[0] == 0 and roots[-1] == len(child) and _within(roots, 2**29)
        require(ends and (np.diff(roots) > 0).all(), "trees overlap")
        sizes, splits = np.diff(roots), child != 0
        place = np.arange(len(child)) - np.repeat(roots[:-1], sizes)
        # A child after its parent also means that every descent ends.
        require(((child > place) & (child < np.repeat(sizes, sizes) - 1))[splits].all(), "a child is not in its tree")
        require(len(column) == len(cut) == splits.sum() == len(child) - len(self.leaves), "a tree lacks nodes")
        require(_within(column, len(self.of)), "a tree splits on no column")
        room = np.array([*map(len, self.edges), *[len(sets)] * len(self.levels)], np.int64)
        require(_within(cut, room[column]) and _within(cut, 2**31), "a cut does not exist")
        starts = cut[column >= len(self.edges)]
        require(((sets[starts] > 0) & (starts + sets[starts] < len(sets))).all(), "a set of levels does not exist")

    @cached_property
    def compiled(self) -> tuple[Bins, Grove]:
        """As the kernels take them."""
        edges = np.full((len(self.edges), 1 + max(map(len, self.edges), default=0)), np.inf)
        for row, own in zip(edges, self.edges, strict=True):
            row[: len(own)] = own
        sizes = 1 + np.array([*map(len, self.edges), *self.levels], np.int64)
        nodes, values, splits = np.zeros((len(self.child), 3), np.int32), np.zeros(len(self.child)), self.child > 0
        nodes[:, CHILD], nodes[splits, COLUMN], nodes[splits, CUT] = self.child, self.column, self.cut
        values[~splits] = self.leaves
        grove = Grove(len(edges), len(sizes), self.roots, nodes, values, self.sets.astype(np.uint16))
        return Bins(edges, edges, sizes), grove

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        if not values:
            return np.full(rows, self.leaves.sum())
        (bins, grove), block = self.compiled, block_of(values, self.levels, rows)
        return grove.total(bins.apply(block.numbers, block.codes), np.arange(rows))


def _within(values: Ints, end: Ints | int) -> bool:
    return bool(((values >= 0) & (values < end)).all())
