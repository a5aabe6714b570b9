"""Our own 64-bit hashes, the same on every engine and in every version of it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints
from dmlframe.kernels.jit import kernel, step

_ODD = np.uint64(0x9E3779B97F4A7C15)
_SPARE_BITS = np.uint64(29)  # of a float64 over a float32
_HALF = np.uint64(1 << 28)


@step
def _mix(value: np.uint64) -> np.uint64:
    """The SplitMix64 step: a one-to-one scramble in which every bit moves every other."""
    value = value + _ODD
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def scramble(values: Hashes, salt: int) -> Hashes:
    """An unrelated set of hashes for each salt."""
    shift = _mix(np.uint64(salt))
    out = np.empty(len(values), np.uint64)
    for i in range(len(values)):
        out[i] = _mix(_mix(values[i]) + shift)
    return out


def hash_in_order(columns: Iterable[np.ndarray], rows: int) -> Hashes:
    """One hash for each row of some columns of whole numbers."""
    state = np.zeros(rows, np.uint64)
    for column in columns:
        state = scramble(state ^ column.astype(np.uint64, copy=False), 0)
    return state


@kernel
def hash_rows(numbers: Floats, codes: Codes) -> Hashes:
    """Hash each row's values, in any column order.

    Numbers are rounded to single precision first, so that a last digit lost by a parser does not move a row.
    """
    out = np.zeros(numbers.shape[1], np.uint64)
    for j in range(numbers.shape[0]):
        for i in range(numbers.shape[1]):
            value = numbers[j, i]
            bits = np.float64(value).view(np.uint64) if abs(value) > 0 else np.uint64(value != 0) << _SPARE_BITS
            out[i] += _mix((bits + _HALF) >> _SPARE_BITS)  # both zeros are one value, and so is every NaN
    for j in range(codes.shape[0]):
        for i in range(codes.shape[1]):
            out[i] += _mix(~np.uint64(codes[j, i]))
    return out


@kernel
def hash_text(data: NDArray[np.uint8], offsets: Ints) -> Hashes:
    """Hash the byte strings that lie between successive offsets."""
    out = np.empty(len(offsets) - 1, np.uint64)
    for i in range(len(out)):
        state = np.uint64(offsets[i + 1] - offsets[i])
        for start in range(offsets[i], offsets[i + 1], 8):
            word = np.uint64(0)
            for at in range(start, min(start + 8, offsets[i + 1])):
                word = (word << np.uint64(8)) | np.uint64(data[at])
            state = _mix(state) ^ word
        out[i] = _mix(state)
    return out


@kernel
def find_sorted(known: Hashes, wanted: Hashes) -> Ints:
    """`np.searchsorted` for `wanted` in order. Each search starts where the last ended, so it stays in the cache."""
    out, low = np.empty(len(wanted), np.int64), 0
    for i in range(len(wanted)):
        stride = max(len(known) // len(wanted), 1)
        while stride:
            if low + stride <= len(known) and known[low + stride - 1] < wanted[i]:
                low += stride
            else:
                stride >>= 1
        out[i] = low
    return out


@kernel
def running_count(order: Ints, groups: Codes, size: int) -> Codes:
    """For each row, how many rows of its group come before it in `order`."""
    seen = np.zeros(size, np.int32)
    out = np.empty(len(order), np.int32)
    for row in order:
        out[row] = seen[groups[row]]
        seen[groups[row]] += 1
    return out
