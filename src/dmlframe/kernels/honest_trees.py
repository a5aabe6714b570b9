"""Honest trees: filling their leaves from rows that did not choose the splits, and summing over bags of them.

Trees lie as `dmlframe.kernels.trees` describes. A leaf holds two means, whose ratio is its effect.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import kernel, step
from dmlframe.kernels.tree_predict import add_predictions
from dmlframe.kernels.tree_splits import Binned, Indices
from dmlframe.kernels.trees import CHILD

_BLOCK = 1024


class Walk(NamedTuple):
    """Trees whose prediction is the number of a row's leaf, and one thread's working memory for a block of rows."""

    numbers: int
    roots: Ints
    nodes: Codes  # flat
    sets: Binned
    places: Floats
    active: Indices
    reached: Indices
    leaves: Floats

    @classmethod
    def of(cls, numbers: int, roots: Ints, nodes: Codes, sets: Binned) -> Walk:
        active, reached = np.empty((2, _BLOCK), np.uint32)
        places = np.arange(len(nodes), dtype=np.float64)
        return cls(numbers, roots, nodes.ravel(), sets, places, active, reached, np.empty(_BLOCK))

    def for_this_thread(self) -> Walk:
        return self._replace(active=self.active.copy(), reached=self.reached.copy(), leaves=self.leaves.copy())


@step
def _descend(binned: Binned, block: Indices, tree: int, walk: Walk) -> None:
    leaves = walk.leaves
    for i in range(len(block)):
        leaves[i] = 0.0
    add_predictions(
        binned, walk.numbers, block, walk.roots[tree : tree + 2], walk.nodes, walk.places, walk.sets, walk.active,
        walk.reached, leaves,
    )  # fmt: skip


@kernel
def fill_leaves(
    binned: Binned, rows: Indices, weights: Floats, products: Floats, fewest: int, walk: Walk, sums: Floats
) -> None:
    """Give each node of one tree the weighted means of its rows' two `products`, as the first two of its four `sums`.

    A node with fewer than `fewest` rows takes its parent's means, and such a root has none.
    """
    nodes, leaves = walk.nodes, walk.leaves
    for start in range(0, len(rows), len(leaves)):
        block = rows[start : start + len(leaves)]
        _descend(binned, block, 0, walk)
        for i in range(len(block)):
            leaf, weight = uint64(leaves[i]), weights[start + i]
            sums[leaf, 0] += weight * products[block[i], 0]
            sums[leaf, 1] += weight * products[block[i], 1]
            sums[leaf, 2] += weight
            sums[leaf, 3] += 1.0
    for node in range(len(sums) - 1, -1, -1):
        left = nodes[3 * node + CHILD]
        for k in range(4 if left else 0):
            sums[node, k] = sums[left, k] + sums[left + 1, k]
    for k in range(2):
        sums[0, k] = sums[0, k] / sums[0, 2] if sums[0, 3] >= fewest else 0.0
        for node in range(len(sums)):
            left = nodes[3 * node + CHILD]
            for child in range(left, left + 2 if left else 0):
                sums[child, k] = sums[child, k] / sums[child, 2] if sums[child, 3] >= fewest else sums[node, k]


@kernel
def add_bags(
    binned: Binned, rows: Indices, size: int, means: NDArray[np.float32], walk: Walk, bag: Floats, sums: Floats
) -> None:
    """Add to `sums`, for each of `rows`, what its leaves' means a and b come to in bags of `size` trees.

    The eight sums are of a and b; of aa, ab and bb; and of the same three products of each bag's totals.
    """
    leaves = walk.leaves
    for start in range(0, len(rows), len(leaves)):
        block = rows[start : start + len(leaves)]
        for first in range(0, len(walk.roots) - 1, size):
            for i in range(len(block)):
                for k in range(5):
                    bag[i, k] = 0.0
            for tree in range(first, first + size):
                _descend(binned, block, tree, walk)
                for i in range(len(block)):
                    leaf = uint64(leaves[i])
                    a, b = np.float64(means[leaf, 0]), np.float64(means[leaf, 1])
                    bag[i, 0] += a
                    bag[i, 1] += b
                    bag[i, 2] += a * a
                    bag[i, 3] += a * b
                    bag[i, 4] += b * b
            for i in range(len(block)):
                row, a, b = uint64(start + i), bag[i, 0], bag[i, 1]
                for k in range(5):
                    sums[row, k] += bag[i, k]
                sums[row, 5] += a * a
                sums[row, 6] += a * b
                sums[row, 7] += b * b
