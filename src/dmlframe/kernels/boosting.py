"""Gradient boosting on binned columns. Its trees grow best leaf first, and are laid out as in `kernels.trees`.

A row's pair is its weighted residual as the real part, and the loss's curvature there as the imaginary part. A row's
score is its prediction or, under the log loss, its odds, which a tree multiplies with no exponential for each row.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import uint64

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import kernel, step
from dmlframe.kernels.tree_splits import Binned, Indices, Pairs, scan_category, store_levels
from dmlframe.kernels.tree_vectors import LANES, SLOT, WORD, add_row, signed

_TIE = 1e-9  # gains that differ by less than this share are equal, and the first one wins
_GOLDEN = 0.6180339887498949
_LONGEST_STEP = 4.0  # in log odds
_REMEMBERED, _RESTING = 4, 4  # a number that the last few trees have not used is tried by one tree in so many

# A leaf's span of `members`, which is searched up to REST; its node; its best split; and its histogram.
START, REST, STOP, NODE, COLUMN, CUT, STORE = range(7)


class Space(NamedTuple):
    """Working memory for one booster."""

    members: Indices  # with each leaf's together
    spare: Indices
    by_row: Pairs  # zero for held-out rows
    pairs: Pairs  # of the leaf that is being searched
    histograms: Floats  # (leaves, slots · SLOT). Given only one, each leaf is summed from its own rows
    leaves: Ints
    gains: Floats  # of each leaf's best split
    tried: Ints  # (2, numbers): those that this tree tries, and the first slot of each
    last_used: Ints  # the tree that last split on each number
    listed: Codes
    keys: Ints
    totals: Pairs
    counts: Codes

    @classmethod
    def of(cls, rows: int, sizes: Ints, numbers: int, leaves: int, memory: float) -> Space:
        """Every leaf keeps its histogram if those fit in `memory` bytes."""
        width = SLOT * int(sizes[:numbers].sum() + LANES * sizes[0])
        kept, levels = leaves if 8 * leaves * width <= memory else 1, int(sizes[numbers:].max(initial=0)) + WORD
        block = np.empty(kept * width + 8)
        return cls(
            members=np.empty(rows, np.uint32),
            spare=np.empty(rows, np.uint32),
            by_row=np.zeros(rows, np.complex128),
            pairs=np.empty(rows, np.complex128),
            histograms=block[-block.ctypes.data % 64 // 8 :][: kept * width].reshape(kept, width),
            leaves=np.zeros((leaves, 7), np.int64),
            gains=np.zeros(leaves),
            tried=np.zeros((2, numbers + LANES + 1), np.int64),
            last_used=np.full(numbers, -_REMEMBERED, np.int64),
            listed=np.zeros(levels, np.int32),
            keys=np.empty(levels, np.int64),
            totals=np.zeros(levels, np.complex128),
            counts=np.zeros(levels, np.int32),
        )


@step
def _choose_numbers(tree: int, last_used: Ints, sizes: Ints, tried: Ints) -> int:
    """List the numbers that a tree tries, and count them."""
    count = 0
    for column in range(len(last_used)):
        tried[0, count] = column
        count += tree < 2 or tree - last_used[column] <= _REMEMBERED or (tree + column) % _RESTING == 0
    lay_out(tried, count, sizes)
    return count


@step
def _gather(members: Indices, by_row: Pairs, pairs: Pairs) -> tuple[float, float]:
    total, curvature = 0.0, 0.0
    for i in range(len(members)):
        pair = by_row[members[i]]
        pairs[i] = pair
        total += pair.real
        curvature += pair.imag
    return total, curvature


@step
def lay_out(tried: Ints, count: int, sizes: Ints) -> None:
    """Give each of `count` columns its first slot in a histogram, and fill the last lanes with column 0."""
    for place in range(count + LANES - 1):
        tried[0, place] *= place < count
        tried[1, place + 1] = tried[1, place] + sizes[tried[0, place]]


@step
def sum_up(binned: Binned, members: Indices, pairs: Pairs, tried: Ints, count: int, histogram: Floats) -> None:
    """Write the histogram of some rows' pairs, for the first `count` columns that are `tried`."""
    for lead in range(0, count, LANES):
        a, b, c, d = tried[1, lead], tried[1, lead + 1], tried[1, lead + 2], tried[1, lead + 3]
        for i in range(SLOT * a, SLOT * tried[1, lead + LANES]):
            histogram[uint64(i)] = 0.0
        first, second = binned[tried[0, lead]], binned[tried[0, lead + 1]]
        third, fourth = binned[tried[0, lead + 2]], binned[tried[0, lead + 3]]
        for i in range(len(members)):
            row = members[i]
            at = a + first[row], b + second[row], c + third[row], d + fourth[row]
            add_row(histogram, at[0], pairs, i)
            add_row(histogram, at[1], pairs, i)
            add_row(histogram, at[2], pairs, i)
            add_row(histogram, at[3], pairs, i)


@step
def _best_cut(
    histogram: Floats, tried: Ints, count: int, size: int, total: float, curvature: float, min_leaf: int, best: float
) -> tuple[float, int, int]:
    """The greatest gain past `best`, its number or -1, and the last bin to go left, midway through any empty ones."""
    mean, place, cut = total / curvature, -1, 0
    for each in range(count):
        excess, left, rows, bar = 0.0, 0.0, 0.0, best * (1 + _TIE) / (curvature + 2)
        for slot in range(tried[1, each], tried[1, each + 1]):
            at = uint64(SLOT * slot)
            excess += histogram[at] - mean * histogram[at + uint64(1)]
            left += histogram[at + uint64(1)]
            rows += histogram[at + uint64(2)]
            balance = (left + 1) * (curvature - left + 1)  # the ones are a ridge on each side's value
            if excess * excess > bar * balance and min_leaf <= rows <= size - min_leaf:
                best, place, cut = excess * excess / balance * (curvature + 2), each, slot
                bar = best * (1 + _TIE) / (curvature + 2)
    if place < 0:
        return best, -1, 0
    above = cut + 1
    while histogram[SLOT * above + 2] == 0:
        above += 1
    return best, tried[0, place], (cut + above - 1) // 2 - tried[1, place]


@step
def _divide(members: Indices, searched: int, column: Binned, cut: int, marks: Codes, spare: Indices) -> tuple[int, int]:
    """Move the rows that go left to the front, in order. Count those among the first `searched`, and among all."""
    left, left_searched = 0, 0
    for part in range(2):
        left_searched = left
        for i in range(searched * part, len(members) if part else searched):
            row = members[uint64(i)]
            members[uint64(left)] = spare[uint64(i - left)] = row
            left += column[row] <= cut if cut >= 0 else marks[column[row]] == 0
    for i in range(len(members) - left):
        members[uint64(left + i)] = spare[i]
    return left_searched, left


@kernel
def boost(
    binned: Binned, sizes: Ints, rows: Indices, trained: int, searched: int, target: Floats, weights: Floats,
    scores: Floats, logistic: bool, rate: float, min_leaf: int, least_gain: float, first: int, last: int,
    space: Space, roots: Ints, nodes: Codes, values: Floats, sets: Binned, used: int,
) -> int:  # fmt: skip
    """Grow trees `first` to `last`, for which there must be room, and return the length of `sets` now used.

    They learn from the first `trained` of `rows`, and update the `scores` of all. Weights are positive, with mean 1.
    Each tree searches for its splits among `searched` of the training rows, which must come in no meaningful order.
    """
    members, by_row, pairs, leaves, gains = space.members, space.by_row, space.pairs, space.leaves, space.gains
    histograms, tried, listed, marks = space.histograms, space.tried, space.listed, space.counts
    numbers, subtracts = len(space.last_used), len(histograms) > 1
    for tree in range(first, last):
        count, root = _choose_numbers(tree, space.last_used, sizes, tried), roots[tree]
        turned = int(tree * _GOLDEN % 1 * trained)
        for i in range(len(rows)):
            members[i] = rows[uint64(i if i >= trained else i + turned - trained * (i + turned >= trained))]
        for i in range(trained):
            row = rows[i]
            fitted = scores[row] / (1 + scores[row]) if logistic else scores[row]
            curvature = fitted * (1 - fitted) + 1e-9 if logistic else 1.0
            by_row[row] = complex(weights[row] * (target[row] - fitted), weights[row] * curvature)
        leaves[0, START] = leaves[0, NODE] = leaves[0, STORE] = 0
        leaves[0, REST], leaves[0, STOP] = searched, len(rows)
        grown, smaller, larger = 1, 0, 0
        while grown < len(leaves):
            for turn in range(min(grown, 2)):
                leaf = larger if turn else smaller
                own, histogram = members[leaves[leaf, START] : leaves[leaf, REST]], histograms[leaves[leaf, STORE]]
                total, curvature = _gather(own, by_row, pairs)
                gain, column, cut = least_gain, signed(-1), signed(0)
                if turn and subtracts:
                    sibling = histograms[leaves[smaller, STORE]]
                    for i in range(SLOT * tried[1, count]):
                        histogram[i] -= sibling[i]
                else:
                    sum_up(binned, own, pairs, tried, count, histogram)
                if len(own) >= 2 * min_leaf:
                    gain, column, cut = _best_cut(histogram, tried, count, len(own), total, curvature, min_leaf, gain)
                    for category in range(numbers, len(sizes)):
                        score, _ = scan_category(
                            binned[category], own, pairs, len(own), total / curvature, curvature, min_leaf, listed,
                            space.keys, space.totals, marks, least_gain, 0.0,
                        )  # fmt: skip
                        if score > gain * (1 + _TIE):
                            gain, column, cut = score, category, -1
                leaves[leaf, COLUMN], leaves[leaf, CUT], gains[leaf] = column, cut, gain
            leaf = 0
            for other in range(grown):
                leaf = other if gains[other] > gains[leaf] * (1 + _TIE) else leaf
            column, cut = leaves[leaf, COLUMN], leaves[leaf, CUT]
            if column < 0:
                break
            start, rest, stop = leaves[leaf, START], leaves[leaf, REST], leaves[leaf, STOP]
            if cut < 0:
                total, curvature = _gather(members[start:rest], by_row, pairs)
                _, found = scan_category(
                    binned[column], members[start:rest], pairs, rest - start, total / curvature, curvature, min_leaf,
                    listed, space.keys, space.totals, marks, least_gain, 0.0,
                )  # fmt: skip
                for i in range(found):
                    marks[listed[i]] = 1
            else:
                space.last_used[column] = tree
            left_searched, left = _divide(members[start:stop], rest - start, binned[column], cut, marks, space.spare)
            if cut < 0:
                cut, used = used, store_levels(marks, sizes[column], sets, used)
            node, child = root + leaves[leaf, NODE], 2 * grown - 1
            nodes[node, 0], nodes[node, 1], nodes[node, 2], values[node] = column, cut, child, 0.0
            leaves[leaf, REST], leaves[leaf, STOP], leaves[leaf, NODE] = start + left_searched, start + left, child
            leaves[grown, START], leaves[grown, REST] = start + left, rest + left - left_searched
            leaves[grown, STOP], leaves[grown, NODE] = stop, child + 1
            # The larger child takes over its parent's histogram, and subtracts the smaller one's.
            smaller, larger = (leaf, grown) if 2 * left_searched < rest - start else (grown, leaf)
            leaves[larger, STORE] = leaves[leaf, STORE]
            leaves[smaller, STORE] = grown if subtracts else 0
            grown += 1
        for leaf in range(grown):
            own = members[leaves[leaf, START] : leaves[leaf, STOP]]
            total, curvature = _gather(own, by_row, pairs)
            change, node = total / (curvature + 1), root + leaves[leaf, NODE]
            change = rate * (min(max(change, -_LONGEST_STEP), _LONGEST_STEP) if logistic else change)
            nodes[node, 0], nodes[node, 1], nodes[node, 2], values[node] = 0, 0, 0, change
            factor, shift = (np.exp(change), 0.0) if logistic else (1.0, change)
            for i in range(len(own)):
                scores[own[i]] = scores[own[i]] * factor + shift
        roots[tree + 1] = root + 2 * grown - 1
    return used
