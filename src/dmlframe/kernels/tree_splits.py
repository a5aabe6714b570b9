"""The best split of one node on some columns.

A node is its `members`, rows of the binned columns, and their `pairs`: the weighted target as the real part and the
weight as the imaginary part. Reading a histogram empties it, so it never needs clearing.

Hot indices are cast to unsigned, which spares numba's test for negative ones.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints
from dmlframe.kernels.jit import inlined, step
from dmlframe.kernels.tree_vectors import (
    LANES,
    LEAST_SHARE,
    NO_SPLIT,
    RANKED,
    SLOT,
    WORD,
    add_pair,
    add_row,
    count_bits,
    lowest_bit,
    nonzero_bits,
    rank_rows,
    signed,
    try_cuts,
)

Binned = NDArray[np.uint16]
Indices = NDArray[np.uint32]
Pairs = NDArray[np.complex128]

# Up to this many rows, comparing every row with every other is the quickest way to rank them.
FEW = 128


class Scan(NamedTuple):
    """Working memory for trying `LANES` numeric columns."""

    columns: Ints
    slots: Floats  # (lanes, slots, 4): a histogram of each column's bins or, in a small node, of their ranks
    gains: Floats  # (slots, lanes)
    bins: Hashes  # each row's, 16 bits to a lane
    ranks: Binned  # (rows, lanes)
    words: Ints  # for each lane, a bit for each occupied bin; then the number of bits before each word

    @classmethod
    def of(cls, bins: int) -> Scan:
        slots = max(bins, FEW) + 9  # lanes that lie a power of two apart would share their places in the cache
        memory = np.zeros(LANES * slots * SLOT + 8)
        aligned = memory[-memory.ctypes.data % 64 // 8 :][: LANES * slots * SLOT]
        return cls(
            columns=np.zeros(LANES, np.int64),
            slots=aligned.reshape(LANES, slots, SLOT),
            gains=np.empty((slots, LANES)),
            bins=np.zeros(FEW + RANKED, np.uint64),
            ranks=np.empty((FEW + RANKED, LANES), np.uint16),
            words=np.zeros((LANES + 1, slots // WORD + 1), np.int64),
        )


@inlined
def scan_numbers(
    binned: Binned,
    sizes: Ints,
    lanes: int,
    members: Indices,
    pairs: Pairs,
    mean: float,
    weight: float,
    min_leaf: int,
    tolerance: float,
    scan: Scan,
) -> tuple[float, int, int]:
    """The greatest fall in error on the first `lanes` of `scan.columns`, its column, and the last bin to go left."""
    size, stride, slots, gains = len(members), scan.slots.shape[1], scan.slots, scan.gains
    bins = 0
    for lane in range(lanes):
        bins = max(bins, sizes[scan.columns[lane]])
    compared, packed = size <= FEW and 2 * size < bins <= 2**15, 3 * size < bins
    width = size if compared else 0 if packed else bins
    listed = scan.columns
    a, b, c, d = binned[listed[0]], binned[listed[1]], binned[listed[2]], binned[listed[3]]
    if compared:
        for i in range(size):
            row = members[i]
            scan.bins[i] = a[row] | b[row] << 16 | c[row] << 32 | d[row] << 48
        for start in range(0, size, RANKED):
            rank_rows(scan.bins, size, start, scan.ranks)
        for i in range(size):
            for lane in range(LANES):
                if lane < lanes:
                    add_row(slots, lane * stride + scan.ranks[i, lane], pairs, i)
    elif packed:
        for lane in range(lanes):
            width = max(width, _add_packed(binned[scan.columns[lane]], bins, members, pairs, lane, scan))
    else:  # row by row: a column of few values adds to one slot again and again, and would wait on itself
        for i in range(size):
            row = members[i]
            add_row(slots, a[row], pairs, i)
            if lanes > 1:
                add_row(slots, stride + b[row], pairs, i)
            if lanes > 2:
                add_row(slots, 2 * stride + c[row], pairs, i)
            if lanes > 3:
                add_row(slots, 3 * stride + d[row], pairs, i)
    try_cuts(slots, stride, width, size, mean, weight, min_leaf, gains)

    best, chosen, tie = NO_SPLIT, 0, tolerance / weight
    for lane in range(lanes):
        better = (gains[width, lane] >= 0) & ((best < 0) | (gains[width, lane] > best + tie))
        best, chosen = (gains[width, lane] if better else best), (lane if better else chosen)
    if best < 0:
        return NO_SPLIT, -1, -1
    slot, enough = 0, max(best - tie, 0.0)
    while gains[uint64(slot), uint64(chosen)] < enough:
        slot += 1
    column = scan.columns[chosen]
    if compared:
        i = 0
        while scan.ranks[uint64(i), uint64(chosen)] != slot:
            i += 1
        slot = binned[column, members[i]]
    elif packed:
        slot = _unpacked(scan.words[chosen], slot)
    return best * weight, column, slot


@inlined
def _add_packed(column: Binned, width: int, members: Indices, pairs: Pairs, lane: int, scan: Scan) -> int:
    """Fill a lane with the occupied bins only, and count them."""
    bits, before, count = scan.words[lane], scan.words[LANES], 0
    for word in range(width // WORD + 1):
        bits[word] = 0
    for i in range(len(members)):
        level = column[members[i]]
        bits[uint64(level >> 6)] |= 1 << (level & 63)
    for word in range(width // WORD + 1):
        before[word] = count
        count += count_bits(bits[word])
    for i in range(len(members)):
        level = column[members[i]]
        at = uint64(level >> 6)
        rank = before[at] + count_bits(bits[at] & ((1 << (level & 63)) - 1))
        add_row(scan.slots, lane * scan.slots.shape[1] + rank, pairs, i)
    return count


@step
def _unpacked(bits: Ints, rank: int) -> int:
    """The position of the set bit that has `rank` others before it."""
    word = 0
    while rank >= count_bits(bits[word]):
        rank -= count_bits(bits[word])
        word += 1
    rest = bits[word]
    for _ in range(rank):
        rest &= rest - 1
    return word * WORD + lowest_bit(rest)


@step
def varies(column: Binned, members: Indices) -> bool:
    i = 1
    while i < len(members) and column[members[i]] == column[members[0]]:
        i += 1
    return i < len(members)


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
def store_levels(marks: Codes, levels: int, sets: Binned, used: int) -> int:
    """Append the marked levels to `sets` and unmark them; return the length now used."""
    end = used + 1
    for block in range(0, levels, WORD):
        bits = nonzero_bits(marks, block)
        while bits:
            level = block + lowest_bit(bits)
            bits &= bits - 1
            marks[level] = 0
            sets[end] = level
            end += 1
    sets[used] = end - used - 1
    return end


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
def place_cut(below: int, column: Binned, right: Indices, centres: Floats) -> int:
    """The last bin to go left: midway to the lowest of the `right` rows. One just there goes left in any units."""
    lowest = column[right[0]]
    for i in range(len(right)):
        lowest = min(lowest, column[right[i]])
    above = signed(lowest)
    low, high = centres[below], centres[above]
    middle = 0.5 * low + 0.5 * high + 1e-6 * (high - low) + 4e-16 * abs(low)
    width = above - below
    while width > 1:
        half = width >> 1
        below += half * (centres[uint64(below + half)] <= middle)
        width -= half
    return below
