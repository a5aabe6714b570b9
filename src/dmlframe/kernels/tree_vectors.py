"""Vector operations that the tree kernel needs and that numba does not find by itself.

They are written in generic LLVM, which lowers them to whatever the processor has. None checks its bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlframe.kernels.lanes import address, operation, spread

WORD = 64
LANES = 16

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


def _spread(builder: Any, value: Any) -> Any:
    return spread(builder, value, LANES)


def _larger(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", one, other), one, other)


def _largest(builder: Any, vector: Any) -> Any:
    index, width = ir.IntType(32), LANES
    while width > 1:
        width //= 2
        halves = [ir.Constant(ir.VectorType(index, width), list(range(at, at + width))) for at in (0, width)]
        vector = _larger(builder, *(builder.shuffle_vector(vector, vector, half) for half in halves))
    return builder.extract_element(vector, index(0))


@operation
def try_cuts(
    typing: Any, bins: Any, pairs: Any, size: Any, start: Any, mean: Any, weight: Any, min_leaf: Any, gains: Any
) -> Any:
    """Write the fall in error from a cut after each of the `LANES` int32 `bins` from `start`; return the greatest.

    Each of the node's `size` rows is compared with all those cuts at once, so nothing is sorted and nothing branches.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bin_array, pair_array, rows, at, node_mean, node_weight, least, gain_array = args
        real, whole = ir.DoubleType(), ir.IntType(32)
        reals, wholes = ir.VectorType(real, LANES), ir.VectorType(whole, LANES)
        cuts = builder.load(address(context, builder, bins, bin_array, at, wholes), align=4)
        sums = [cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for kind in (reals, reals, wholes)]
        with cgutils.for_range(builder, rows) as loop:
            own = builder.load(address(context, builder, bins, bin_array, loop.index, whole))
            goes_left = builder.icmp_signed("<=", _spread(builder, own), cuts)
            pair = address(context, builder, pairs, pair_array, loop.index, real)
            terms = builder.load(pair), builder.load(builder.gep(pair, [whole(1)])), whole(1)
            for total, term, add in zip(sums, terms, (builder.fadd, builder.fadd, builder.add), strict=True):
                before = builder.load(total)
                builder.store(builder.select(goes_left, add(before, _spread(builder, term)), before), total)
        left_sum, left_weight, left_rows = (builder.load(total) for total in sums)

        weights = _spread(builder, node_weight)
        excess = builder.fsub(left_sum, builder.fmul(_spread(builder, node_mean), left_weight))
        balance = builder.fmul(left_weight, builder.fsub(weights, left_weight))
        floor = _spread(builder, builder.fmul(builder.fmul(node_weight, node_weight), real(LEAST_SHARE)))
        gain = builder.fdiv(builder.fmul(builder.fmul(excess, excess), weights), _larger(builder, balance, floor))
        fewest, most = (_spread(builder, builder.trunc(n, whole)) for n in (least, builder.sub(rows, least)))
        allowed = builder.and_(builder.icmp_signed(">=", left_rows, fewest), builder.icmp_signed("<=", left_rows, most))
        gain = builder.select(allowed, gain, _spread(builder, real(NO_SPLIT)))
        builder.store(gain, address(context, builder, gains, gain_array, at, reals), align=8)
        return _largest(builder, gain)

    integer, number = types.int64, types.float64
    return number(bins, pairs, integer, integer, number, number, integer, gains), emit


@operation
def lowest_bit(typing: Any, word: Any) -> Any:
    """The position of the lowest set bit of a word that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit
