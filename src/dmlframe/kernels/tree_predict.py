"""Predictions from trees laid out as `dmlframe.kernels.trees` describes."""

from __future__ import annotations

from numpy import int64, uint32, uint64

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import kernel
from dmlframe.kernels.tree_splits import Binned, Indices
from dmlframe.kernels.trees import CHILD, COLUMN, CUT


@kernel
def add_predictions(
    binned: Binned,
    numbers: int,
    rows: Indices,
    roots: Ints,
    nodes: Codes,
    values: Floats,
    sets: Binned,
    active: Indices,
    reached: Indices,
    total: Floats,
) -> None:
    """Add every tree's prediction for `rows` to `total`. `nodes` is flat; `active` and `reached` are scratch.

    A block descends one level at a time, so that no row waits on its own last step and no branch depends on a number.
    """
    for tree in range(len(roots) - 1):
        splits, means = nodes[3 * roots[tree] :], values[roots[tree] :]
        for start in range(0, len(rows), len(active)):
            block = rows[start : start + len(active)]
            for i in range(len(block)):
                active[i], reached[i] = i, 0
            moving = len(block) if splits[CHILD] else 0
            while moving:
                kept = 0
                for i in range(moving):
                    row = active[i]
                    node = 3 * int64(reached[row])
                    column, cut = splits[uint64(node + COLUMN)], splits[uint64(node + CUT)]
                    level = binned[uint64(column), block[row]]
                    goes_right = level > cut
                    if column >= numbers:
                        at, width = cut + 1, int64(sets[cut])
                        while width > 1:
                            half = width >> 1
                            at += half * (sets[uint64(at + half)] <= level)
                            width -= half
                        goes_right = sets[uint64(at)] == level
                    child = uint32(splits[uint64(node + CHILD)] + goes_right)
                    reached[row] = child
                    active[uint64(kept)] = row
                    kept += splits[uint64(3 * child + CHILD)] != 0
                moving = kept
            for i in range(len(block)):
                total[uint64(start + i)] += means[reached[i]]
