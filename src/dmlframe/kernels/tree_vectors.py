"""Vector operations that the tree kernel needs and that numba does not find by itself.

They are written in generic LLVM, which lowers them to whatever the processor has. None checks its bounds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlframe.kernels.lanes import address, operation, spread

WORD = 64
LANES = 4  # columns that are tried together
SLOT = 4  # numbers in a histogram's slot: the weighted target, the weight, the rows, and one spare
RANKED = 16  # rows that are ranked together

NO_SPLIT = -1.0
# Below this share of a node's weight, the weight of one side is lost in rounding.
LEAST_SHARE = 1e-14

# A cast to int64. A counter that starts as a bare literal makes numba compile the steps it is passed to twice.
signed = cast(Callable[[Any], int], np.int64)


@operation
def add_pair(typing: Any, totals: Any, slot: Any, pairs: Any, index: Any) -> Any:
    """`totals[slot] += pairs[index]` for complex128 arrays, as one addition."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), 2)
        total = address(context, builder, totals, args[0], args[1], vector)
        pair = address(context, builder, pairs, args[2], args[3], vector)
        builder.store(builder.fadd(builder.load(total, align=8), builder.load(pair, align=8)), total, align=8)

    return types.void(totals, types.uint64, pairs, types.uint64), emit


@operation
def nonzero_bits(typing: Any, counts: Any, start: Any) -> Any:
    """A word whose bit i says that `counts[start + i]`, a 32-bit integer, is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), WORD)
        block = builder.load(address(context, builder, counts, args[0], args[1], vector), align=4)
        return builder.bitcast(builder.icmp_unsigned("!=", block, ir.Constant(vector, None)), ir.IntType(WORD))

    return types.int64(counts, types.int64), emit


@operation
def add_row(typing: Any, slots: Any, slot: Any, pairs: Any, index: Any) -> Any:
    """Add `pairs[index]` and one row to a slot, as one addition."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        two = ir.VectorType(ir.DoubleType(), 2)
        pair = builder.load(address(context, builder, pairs, args[2], args[3], two), align=8)
        row = builder.shuffle_vector(pair, ir.Constant(two, [1.0, 0.0]), _places(range(SLOT)))
        total = address(context, builder, slots, args[0], builder.mul(args[1], args[1].type(SLOT)), row.type)
        builder.store(builder.fadd(builder.load(total, align=8), row), total, align=8)

    return types.void(slots, types.uint64, pairs, types.uint64), emit


def _places(places: Iterable[int]) -> Any:
    listed = list(places)
    return ir.Constant(ir.VectorType(ir.IntType(32), len(listed)), listed)


@operation
def rank_rows(typing: Any, bins: Any, size: Any, start: Any, ranks: Any) -> Any:
    """For `RANKED` rows from `start`, in each lane: how many of `size` rows have a lower bin. Bins are below 2¹⁵."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, block = (ir.VectorType(ir.IntType(16), count) for count in (LANES, LANES * RANKED))
        at = builder.mul(args[2], args[2].type(LANES))
        own = builder.load(address(context, builder, bins, args[0], args[2], block), align=2)
        lower = cgutils.alloca_once_value(builder, ir.Constant(block, None))
        with cgutils.for_range(builder, args[1]) as loop:
            other = builder.load(address(context, builder, bins, args[0], loop.index, row), align=2)
            others = builder.shuffle_vector(other, other, _places([*range(LANES)] * RANKED))
            is_lower = builder.sext(builder.icmp_signed("<", others, own), block)
            builder.store(builder.sub(builder.load(lower), is_lower), lower)
        builder.store(builder.load(lower), address(context, builder, ranks, args[3], at, block), align=2)

    return types.void(bins, types.int64, types.int64, ranks), emit


@operation
def try_cuts(
    typing: Any, slots: Any, stride: Any, width: Any, size: Any, mean: Any, weight: Any, min_leaf: Any, gains: Any
) -> Any:
    """Read and empty `width` slots of each lane's histogram, writing the gain from a cut after each to `gains`.

    A gain is the fall in error over the node's weight. The row after the last gets each lane's greatest.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        array, lane_stride, count, *numbers, out = args
        vector, integer = ir.VectorType(ir.DoubleType(), LANES), count.type
        rows, node_mean, node_weight, fewest = (spread(b, number, LANES) for number in numbers)
        nothing, refused, least = (ir.Constant(vector, [value] * LANES) for value in (0.0, NO_SPLIT, LEAST_SHARE))
        most, floor = b.fsub(rows, fewest), b.fmul(b.fmul(node_weight, node_weight), least)
        *left, best = (cgutils.alloca_once_value(b, start) for start in (nothing, nothing, nothing, refused))

        def larger(first: Any, second: Any) -> Any:
            return b.select(b.fcmp_ordered(">", first, second), first, second)

        def write(row: Any, values: Any) -> None:
            b.store(values, address(context, b, gains, out, b.mul(row, integer(LANES)), vector), align=8)

        with cgutils.for_range(b, count) as loop:
            starts = [b.mul(b.add(loop.index, b.mul(lane_stride, integer(k))), integer(SLOT)) for k in range(LANES)]
            places = [address(context, b, slots, array, start, vector) for start in starts]
            read = [b.load(place, align=8) for place in places]
            for place in places:
                b.store(nothing, place, align=8)
            for k, total in enumerate(left):
                halves = [b.shuffle_vector(*two, _places([k, k + SLOT])) for two in (read[:2], read[2:])]
                b.store(b.fadd(b.load(total), b.shuffle_vector(*halves, _places(range(LANES)))), total)
            left_sum, left_weight, left_rows = map(b.load, left)
            excess = b.fsub(left_sum, b.fmul(node_mean, left_weight))
            gain = b.fdiv(b.fmul(excess, excess), larger(b.fmul(left_weight, b.fsub(node_weight, left_weight)), floor))
            allowed = b.and_(b.fcmp_ordered(">=", left_rows, fewest), b.fcmp_ordered("<=", left_rows, most))
            gain = b.select(allowed, gain, refused)
            write(loop.index, gain)
            b.store(larger(gain, b.load(best)), best)
        write(count, b.load(best))

    whole, number = types.int64, types.float64
    return types.void(slots, whole, whole, number, number, number, number, gains), emit


@operation
def count_bits(typing: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@operation
def lowest_bit(typing: Any, word: Any) -> Any:
    """The position of the lowest set bit of a word that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit
