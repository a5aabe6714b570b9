"""Regression trees on binned columns: one pruned tree, or any part of a random forest."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.core.errors import DMLError
from dmlframe.kernels.tree_predict import add_predictions
from dmlframe.kernels.tree_splits import Binned, Indices
from dmlframe.kernels.trees import Space, grow_trees
from dmlframe.learners.binning import Bins

_BLOCK = 1024
_CACHED_BINS = 1 << 18
_FIRST_NODES = 1 << 18


@dataclass(frozen=True, eq=False)
class Grove:
    """Trees laid out as `dmlframe.kernels.trees` describes. Tree t has the nodes from `roots[t]` to `roots[t + 1]`."""

    numbers: int  # how many of the binned columns are numeric; the categories follow
    columns: int
    roots: Ints
    nodes: Codes
    values: Floats
    sets: Binned

    def __len__(self) -> int:
        return len(self.roots) - 1

    def total(self, binned: Binned, rows: Ints) -> Floats:
        """The sum of the trees' predictions for `rows` of `binned`."""
        indices = _checked(binned, self.columns, rows)
        total = np.zeros(len(rows))
        active, reached = np.empty((2, _BLOCK), np.uint32)
        add_predictions(
            binned,
            self.numbers,
            indices,
            self.roots,
            self.nodes.ravel(),
            self.values,
            self.sets,
            active,
            reached,
            total,
        )
        return total

    def leaves(self, binned: Binned, rows: Ints) -> Ints:
        """For a single tree, the node in which each of the rows ends."""
        return replace(self, values=np.arange(len(self.nodes), dtype=float)).total(binned, rows).astype(np.int64)


def grow(
    binned: Binned,
    bins: Bins,
    rows: Ints,
    target: Floats,
    weights: Floats | None,
    *,
    trees: range,
    seed: int,
    min_leaf: int,
    max_depth: int | None,
    features: int,
    bootstrap: bool,
    prune: float,
) -> Grove:
    """Grow trees of least weighted squared error on `rows` of `binned`, `target` and `weights`.

    Tree t depends on `seed` and t, not on the others in `trees`. A leaf has at least `min_leaf` distinct rows, and
    rows of no weight are left out. Each split tries `features` random columns, and more until one is not constant.
    A bootstrap draws rows with equal chances and multiplies their weights. A split has to lower the error by `prune`
    times the root's for each leaf it adds, as with rpart's `cp`.
    """
    if min_leaf < 1 or features < 1 or not prune >= 0:
        raise DMLError("min_leaf and features must be at least 1, and prune must not be negative.")
    indices = _checked(binned, len(bins.sizes), rows)
    shares = np.ones(len(rows)) if weights is None else np.asarray(weights[rows], np.float64)
    indices, shares = indices[shares > 0], shares[shares > 0]
    n = len(indices)
    if n == 0:
        raise DMLError("A tree needs at least one training row of positive weight.")
    data = binned, bins.sizes, bins.centres, indices, np.asarray(target[indices], np.float64), shares / shares.max()
    depth = n if max_depth is None else int(max_depth)
    settings = min(int(min_leaf), n), depth, int(features), bool(bootstrap), float(prune)

    most_nodes = 2 * max(n // int(min_leaf), 1)
    # Copying every column of a subtree pays when the whole is far larger than the cache and many columns are tried.
    nearby = _CACHED_BINS // len(binned) if binned.size > 4 * _CACHED_BINS and 8 * features >= len(binned) else 0
    space = Space.of(n, len(binned), int(bins.sizes.max()), most_nodes, nearby)
    room = max(min(most_nodes * len(trees), _FIRST_NODES), most_nodes)
    nodes, values = np.empty((room, 3), np.int32), np.empty(room)
    sets = np.empty(room + 2 * len(space.counts), np.uint16)
    numbers, roots = np.arange(trees.start, trees.stop, trees.step), np.zeros(len(trees) + 1, np.int64)
    key, done, used = np.uint64(int(seed) % 2**64), 0, 0
    while True:
        more, used = grow_trees(*data, key, numbers[done:], *settings, space, roots[done:], nodes, values, sets, used)
        done += more
        end = roots[done]
        if done == len(trees):
            return Grove(
                len(bins.edges), len(binned), roots, nodes[:end].copy(), values[:end].copy(), sets[:used].copy()
            )
        if end + most_nodes > len(values):
            nodes, values = np.concatenate([nodes, nodes]), np.concatenate([values, values])
        else:
            sets = np.concatenate([sets, sets])


def _checked(binned: Binned, columns: int, rows: Ints) -> Indices:
    """The rows as the kernels take them, after checking the bounds that they do not."""
    if binned.dtype != np.uint16 or not binned.flags.carray or len(binned) != columns:
        raise DMLError("`binned` must be a writeable C-contiguous array from `apply` of the trees' own bins.")
    if len(rows) and not 0 <= rows.min() <= rows.max() < binned.shape[1]:
        raise IndexError("A row number lies outside `binned`.")
    return rows.astype(np.uint32)
