"""Noticing that a source gave other rows in one pass than in another, whatever their order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Hashes
from dmlframe.core.errors import DMLError
from dmlframe.design.raw import Raw
from dmlframe.kernels.hashing import hash_in_order
from dmlframe.kernels.jit import kernel, step

# A parallel engine sums in any order, so a column such as a group mean differs in its last digits between passes.
_ROUNDING = 1e-11


def changed() -> DMLError:
    return DMLError(
        "The frame changed between two passes over it. If its query samples, draws random numbers or numbers "
        "unordered rows, or its files are being written to, save it first and fit on the saved copy."
    )


class Checksum(NamedTuple):
    """Exact for counts and labels. Numbers are tied to their row's labels and its outcome by sums of products."""

    rows: int
    dropped: int
    labels: Hashes
    sums: Floats  # for each number: times a hash of the labels, times the outcome, and squared

    @staticmethod
    def of(raw: Raw) -> Checksum:
        state = hash_in_order((*raw.hashes, *raw.codes), len(raw.positions))
        signed = state.view(np.int64) / 2.0**63 if len(raw.hashes) else 1 + state.view(np.int64) / 2.0**64
        return Checksum(len(state), raw.dropped, state.sum(keepdims=True), _products(raw.numbers, signed))

    def matches(self, other: Checksum) -> bool:
        if (self.rows, self.dropped, self.labels[0]) != (other.rows, other.dropped, other.labels[0]):
            return False
        sizes = np.sqrt(self.sums[2])
        noise = np.array([sizes, sizes * sizes[0], np.zeros(len(sizes))]) + np.abs(self.sums)
        return bool((np.abs(self.sums - other.sums) <= _ROUNDING * noise).all())


@step
def _finite(value: float) -> float:
    """A missing or infinite value would hide every other in its sums."""
    return value if abs(value) < 1e100 else 0.0


@kernel
def _products(numbers: Floats, signed: Floats) -> Floats:
    out = np.zeros((3, len(numbers)))
    outcome = np.empty(len(signed))
    for i in range(len(signed)):
        outcome[i] = _finite(numbers[0, i])
    for j in range(len(numbers)):
        values, hashed, crossed, squares = numbers[j], 0.0, 0.0, 0.0
        for i in range(len(signed)):
            value = _finite(values[i])
            hashed += value * signed[i]
            crossed += value * outcome[i]
            squares += value * value
        out[0, j], out[1, j], out[2, j] = hashed, crossed, squares
    return out
