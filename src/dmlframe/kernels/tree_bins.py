"""Choosing bins for numeric columns, and looking values up in them."""

from __future__ import annotations

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from dmlframe.core.arrays import Floats, Ints
from dmlframe.kernels.jit import kernel

# Shares of the cuts that are spaced evenly in rank, in the logarithm of the rank from either end, and in value.
_BY_RANK, _BY_TAIL, _BY_VALUE = 0.6, 0.2, 0.2


@kernel
def choose_bins(ordered: Floats, max_bins: int, claims: Floats, edges: Floats, centres: Floats, sizes: Ints) -> None:
    """Write the edges, centres and number of bins for each sorted row of `ordered`, which is overwritten.

    Every gap between distinct values has a claim to a cut. Claims are scaled to add up to the cuts allowed, but none
    may exceed one, so that a frequent value or a wide gap passes its surplus on.
    """
    n = ordered.shape[1]
    for column in range(len(ordered)):
        values = ordered[column]
        gaps = 0
        claims[0] = 1.0
        for i in range(1, n):
            if values[i] > values[uint64(gaps)]:
                gaps += 1
                values[uint64(gaps)], claims[uint64(gaps)] = values[i], 0.0
            claims[uint64(gaps)] += 1.0
        scale = float(n)
        if gaps >= max_bins:
            by_rank, by_tail = _BY_RANK / (2 * n), _BY_TAIL / (2 * np.log(gaps))
            by_value = _BY_VALUE / (values[gaps] - values[0])
            for i in range(gaps):
                tails = (gaps + 1.0) / ((i + 1.0) * (gaps - i))
                claims[i] = by_rank * (claims[i] + claims[i + 1]) + by_tail * tails
                claims[i] += by_value * (values[i + 1] - values[i])
            scale = 0.5 * (max_bins - 1)
            for _ in range(8):  # Newton's method on a concave function, which never overshoots
                full, rest = 0, 0.0
                for i in range(gaps):
                    capped = claims[i] * scale >= 1
                    full += capped
                    rest += 0.0 if capped else claims[i]
                if full + scale * rest > 0.999 * (max_bins - 1):
                    break
                scale = (max_bins - 1 - full) / rest
        # The irrational start keeps evenly spaced data off the exact ties that rounding would decide.
        size, first, credit = 0, 0, 0.381966
        for i in range(gaps):
            claim = claims[i] * scale
            credit += claim if claim < 1 else 1.0
            if credit >= size + 1 and size < max_bins - 1:
                low, high = values[i], values[i + 1]
                edge = 0.5 * low + 0.5 * high + 1e-6 * (high - low) + 4e-16 * abs(low)
                edges[column, size] = edge if edge < high else low
                centres[column, size] = 0.5 * values[first] + 0.5 * low
                size, first = size + 1, i + 1
        centres[column, size] = 0.5 * values[first] + 0.5 * values[gaps]
        sizes[column] = size + 1


@kernel
def look_up(numbers: Floats, edges: Floats, sizes: Ints, binned: NDArray[np.uint16]) -> None:
    """Count the edges below each number, one binary digit at a time. A row of `edges` ends in infinity.

    A block of searches advances together so that their loads overlap, and none of them branches.
    """
    for column in range(len(numbers)):
        limits, last = edges[column], uint64(sizes[column] - 1)
        digits = 0
        while 1 << digits < sizes[column]:
            digits += 1
        for start in range(0, numbers.shape[1], 512):
            values, found = numbers[column][start : start + 512], binned[column][start : start + 512]
            for i in range(len(values)):
                found[i] = 0
            for digit in range(digits - 1, -1, -1):
                for i in range(len(values)):
                    edge = uint64(((2 * found[i] + 1) << digit) - 1)
                    found[i] = 2 * found[i] + (limits[edge if edge < last else last] < values[i])
