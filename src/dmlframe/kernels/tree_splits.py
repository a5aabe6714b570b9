"""The best split of one node on one column.

A node is its `members`, rows of the binned column, and their `pairs`: the weighted target as the real part and the
weight as the imaginary part. A histogram adds pairs into `totals` and rows into `counts`; reading it empties it, so it
never needs clearing. A scan lists candidate `bins` with the `gains`, or falls in error, from a cut after each.

Hot indices are cast to unsigned, which spares numba's test for negative ones.
"""

from __future__ import annotations

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from dmlframe.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import step
from dmlframe.kernels.tree_vectors import (
    LANES,
    LEAST_SHARE,
    NO_SPLIT,
    WORD,
    add_pair,
    lowest_bit,
    nonzero_bits,
    signed,
    try_cuts,
)

Binned = NDArray[np.uint16]
Indices = NDArray[np.uint32]
Pairs = NDArray[np.complex128]

# Up to this many rows, comparing every row with every other is quicker than a histogram.
FEW = 48


@step
def scan_few(
    column: Binned,
    members: Indices,
    pairs: Pairs,
    size: int,
    mean: float,
    weight: float,
    min_leaf: int,
    bins: Codes,
    gains: Floats,
) -> tuple[float, int]:
    """Try a cut after each row. Return the greatest gain and the number of candidates, 1 for a constant column."""
    first, differs, best = column[members[0]], False, NO_SPLIT
    for i in range(size):
        level = column[members[i]]
        bins[i] = level
        differs |= level != first
    if not differs:
        return NO_SPLIT, 1
    # Lanes past `size` hold stale bins, whose cuts can only repeat those of the node's own.
    for start in range(0, size, LANES):
        gain = try_cuts(bins, pairs, size, start, mean, weight, min_leaf, gains)
        best = gain if gain > best else best
    return best, size


@step
def scan_many(
    column: Binned,
    members: Indices,
    pairs: Pairs,
    size: int,
    mean: float,
    weight: float,
    min_leaf: int,
    bins: Codes,
    gains: Floats,
    totals: Pairs,
    counts: Codes,
    width: int,
) -> tuple[float, int]:
    """Try a cut after each occupied bin of `width`. Return the greatest gain and the number of candidates."""
    for i in range(size):
        level = column[members[i]]
        add_pair(totals, level, pairs, i)
        counts[level] += 1
    left_sum, left_weight, left_rows, found, best = 0.0, 0.0, 0, 0, NO_SPLIT
    slack = uint64(size - 2 * min_leaf)
    for block in range(0, width, WORD):
        bits = nonzero_bits(counts, block)
        while bits:
            slot = uint64(block + lowest_bit(bits))
            bits &= bits - 1
            left_sum += totals[slot].real
            left_weight += totals[slot].imag
            left_rows += counts[slot]
            totals[slot] = 0
            counts[slot] = 0
            gain = _gain(left_sum - mean * left_weight, left_weight, weight)
            gain = gain if uint64(left_rows - min_leaf) <= slack else NO_SPLIT
            best = gain if gain > best else best
            gains[uint64(found)] = gain
            bins[uint64(found)] = slot
            found += 1
    return best, found


@step
def _gain(excess: float, left_weight: float, weight: float) -> float:
    """The fall in squared error, given the left side's weighted sum of deviations from the node's mean."""
    balance = left_weight * (weight - left_weight)
    floor = LEAST_SHARE * weight * weight
    return excess * excess * weight / (balance if balance > floor else floor)


@step
def scan_category(
    column: Binned,
    members: Indices,
    pairs: Pairs,
    size: int,
    mean: float,
    weight: float,
    min_leaf: int,
    listed: Codes,
    keys: Ints,
    totals: Pairs,
    counts: Codes,
    tolerance: float,
    to_beat: float,
) -> tuple[float, int]:
    """Cut the levels in the order of their means; return the score and the number `listed` on the lighter side.

    Ordering k levels by the target fits k − 1 parameters where a number fits one, so a category of pure noise would
    win nearly every node. Its score is the fall in error less what noise would give for each of the other k − 2.
    """
    found, between, squares = signed(0), 0.0, 0.0
    for i in range(size):
        level = column[members[i]]
        keys[uint64(found)] = level
        found += counts[level] == 0
        add_pair(totals, level, pairs, i)
        counts[level] += 1
        excess = pairs[i].real - mean * pairs[i].imag
        squares += excess * excess
    for i in range(found):
        total = totals[keys[i]]
        excess = total.real - mean * total.imag
        between += excess * excess / total.imag
    penalty = (found - 2) * squares / weight
    best, cut, cut_weight = penalty - 2 * tolerance, 0, 0.0
    if found > 1 and between - penalty > to_beat and between > best:
        # Means are rounded to a grid, so that equal ones keep the order of their levels in any units.
        grid = 2.0**20 * np.sqrt(weight / (between + tolerance))
        for i in range(found):
            total = totals[keys[i]]
            height = min(max((total.real / total.imag - mean) * grid, -(2.0**40)), 2.0**40)
            keys[i] += int(np.floor(height + 0.381966)) << 20
        _sort(keys, found)
        excess, left_weight, left_rows = 0.0, 0.0, 0
        for i in range(found):
            keys[i] &= (1 << 20) - 1
            excess += totals[keys[i]].real - mean * totals[keys[i]].imag
            left_weight += totals[keys[i]].imag
            left_rows += counts[keys[i]]
            gain = _gain(excess, left_weight, weight)
            if gain > best + tolerance and min_leaf <= left_rows <= size - min_leaf:
                best, cut, cut_weight = gain, i + 1, left_weight
    for i in range(found):
        totals[keys[i]] = 0
        counts[keys[i]] = 0
    if cut == 0:
        return NO_SPLIT, 0
    start, length = (0, cut) if cut_weight < weight * (0.5 + 1e-10) else (cut, found - cut)
    for i in range(length):
        listed[i] = keys[start + i]
    return max(best - penalty, 0.0), length


@step
def _sort(keys: Ints, size: int) -> None:
    """Shell's sort, which needs no memory and compiles far sooner than numba's own."""
    gap = 1
    while gap < size // 6:
        gap = gap * 9 // 4 + 2
    while gap > 0:
        for i in range(gap, size):
            key, j = keys[uint64(i)], i
            while j >= gap and keys[uint64(j - gap)] > key:
                keys[uint64(j)] = keys[uint64(j - gap)]
                j -= gap
            keys[uint64(j)] = key
        gap = 1 if 1 < gap < 5 else gap * 4 // 9


@step
def place_cut(bins: Codes, gains: Floats, found: int, enough: float, centres: Floats) -> int:
    """The last bin to go left, for the lowest candidate whose gain is `enough`.

    The cut lies midway to the node's next bin, and a bin on that midpoint goes left in any units.
    """
    below = above = signed(len(centres))
    for i in range(found):
        below = min(below, bins[i] if gains[i] >= enough else above)
    for i in range(found):
        above = min(above, bins[i] if bins[i] > below else len(centres))
    low, high = centres[below], centres[above]
    middle = 0.5 * low + 0.5 * high + 1e-6 * (high - low) + 4e-16 * abs(low)
    width = above - below
    while width > 1:
        half = width >> 1
        below += half * (centres[uint64(below + half)] <= middle)
        width -= half
    return below
