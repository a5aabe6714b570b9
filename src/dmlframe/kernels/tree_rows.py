"""The rows of a growing tree: drawing them, summing them and dividing them between nodes."""

from __future__ import annotations

from numpy import uint64

from dmlframe.core.arrays import Codes, Floats
from dmlframe.kernels.jit import step
from dmlframe.kernels.tree_splits import Binned, Indices, Pairs
from dmlframe.kernels.tree_vectors import signed

STRIDE = uint64(0x9E3779B97F4A7C15)


@step
def mix(state: uint64) -> uint64:
    """SplitMix64's output function."""
    state = (state ^ (state >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> uint64(27))) * uint64(0x94D049BB133111EB)
    return state ^ (state >> uint64(31))


@step
def draw(state: uint64, limit: int) -> uint64:
    return ((mix(state) >> uint64(32)) * uint64(limit)) >> uint64(32)


@step
def sample(
    rows: Indices,
    target: Floats,
    weights: Floats,
    bootstrap: bool,
    state: uint64,
    drawn: Codes,
    members: Indices,
    records: Pairs,
) -> int:
    """List one tree's distinct rows, leaving `drawn` at zero; return their number."""
    if bootstrap:
        for _ in range(len(rows)):
            state += STRIDE
            drawn[draw(state, len(rows))] += 1
    size = 0
    for i in range(len(rows)):
        times = drawn[i] if bootstrap else 1
        drawn[i] = 0
        members[uint64(size)], records[uint64(size)] = rows[i], complex(target[i], times * weights[i])
        size += times > 0
    return size


@step
def summarise(records: Pairs, pairs: Pairs) -> tuple[float, float, float, float]:
    """Write a node's pairs; return an origin for its target, the mean from there, its weight and its error.

    The origin is one of the node's own targets, so an offset costs no precision and a pure node has no error at all.
    """
    origin = records[0].real
    total, weight, squares = 0.0, 0.0, 0.0
    for i in range(len(records)):
        deviation, share = records[i].real - origin, records[i].imag
        pairs[i] = complex(share * deviation, share)
        total += share * deviation
        weight += share
        squares += share * deviation * deviation
    mean = total / weight
    return origin, mean, weight, squares - total * mean


@step
def partition(
    members: Indices, records: Pairs, column: Binned, cut: int, marks: Codes, new_members: Indices, new_records: Pairs
) -> int:
    """Copy the rows that go left to the front and the others to the back, without a branch; count the first.

    With a negative `cut`, the rows whose level is marked go right.
    """
    left, last = 0, len(members) - 1
    for i in range(len(members)):
        row, record = members[i], records[i]
        goes_left = signed(column[row] <= cut if cut >= 0 else marks[column[row]] == 0)
        place = uint64(left + ((last - i) & (goes_left - 1)))
        new_members[place], new_records[place] = row, record
        left += goes_left
    return left


@step
def copy_bins(binned: Binned, members: Indices, nearby: Binned) -> None:
    """Copy the bins of `members` to the start of `nearby`, and renumber them to match."""
    for column in range(len(binned)):
        for i in range(len(members)):
            nearby[column, i] = binned[column, members[i]]
    for i in range(len(members)):
        members[i] = i
