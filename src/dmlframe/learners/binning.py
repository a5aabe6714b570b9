"""Bins for tree learners, learned without a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.core.errors import DMLError
from dmlframe.kernels.tree_bins import choose_bins, look_up

MOST_BINS = 65_535
_SORTED_AT_ONCE = 1 << 20  # values
_COARSE_BINS, _COARSE_ROWS = 32, 5000  # for a scan: the most bins, and the rows that they are learned from


@dataclass(frozen=True, eq=False)
class Bins:
    """A map from m numeric and c categorical columns to small integers.

    Bin b of number j holds the values in (`edges[j, b - 1]`, `edges[j, b]`], and `centres[j, b]` is the middle of
    those it was learned from. `sizes` counts the bins of all m + c columns. A category has one for each level, and a
    last one for unseen levels.
    """

    edges: Floats
    centres: Floats
    sizes: Ints

    @classmethod
    def of(cls, numbers: Floats, codes: Codes, levels: Sequence[int] | Ints, max_bins: int | None = None) -> Bins:
        """Learn bins from finite `numbers` (m, n), for use with `codes` (c, n) that have so many `levels` each.

        A number with at most `max_bins` distinct values gets a bin for each. Otherwise most edges are quantiles, and
        the rest go to the tails and to wide gaps. The default grows with n. Categories are never merged.
        """
        m, n = numbers.shape
        if max_bins is None:
            max_bins = min(max(n // 16, 512), 16_384)
        if not 2 <= max_bins <= MOST_BINS:
            raise DMLError(f"max_bins must be between 2 and {MOST_BINS:,}, not {max_bins}.")
        if n == 0 or len(codes) != len(levels):
            raise DMLError("Bins need at least one row, and a number of levels for each categorical column.")
        if max(levels, default=0) >= MOST_BINS:
            raise DMLError(f"Trees take at most {MOST_BINS - 1:,} levels in a column. Merge the rare ones first.")
        width = min(int(max_bins), n)
        edges, centres = np.full((m, width), np.inf), np.full((m, width), np.inf)
        sizes = np.array([0] * m + [count + 1 for count in levels], np.int64)
        claims, batch = np.empty(n), max(_SORTED_AT_ONCE // n, 1)
        for start in range(0, m, batch):
            part = slice(start, start + batch)
            ordered = np.array(numbers[part], np.float64, order="C")
            ordered.sort()
            choose_bins(ordered, width, claims, edges[part], centres[part], sizes[part])
        return cls(edges, centres, sizes)

    def apply(self, numbers: Floats, codes: Codes) -> NDArray[np.uint16]:
        """Bin numbers as a C-contiguous (m + c, n) array: a row for each number, then one for each category.

        A level keeps its code; an unseen one (-1) becomes the column's number of levels.
        """
        m = len(self.edges)
        if len(numbers) != m or len(codes) != len(self.sizes) - m:
            raise DMLError("The columns differ from those that the bins were learned from.")
        binned = np.empty((len(self.sizes), (numbers if m else codes).shape[1]), np.uint16)
        if m:
            look_up(_read_only(numbers), _read_only(self.edges), self.sizes.copy(), binned)
        for row, column, size in zip(binned[m:], codes, self.sizes[m:], strict=True):
            np.minimum(column.astype(np.uint32), np.uint32(size - 1), out=row, casting="unsafe")
        return binned


def coarse_bins(columns: Floats) -> tuple[Bins, NDArray[np.uint16]]:
    """The columns in the few bins that a scan for knots takes."""
    none = np.empty((0, columns.shape[1]), np.int32)
    bins = Bins.of(columns[:, :_COARSE_ROWS], none, [], _COARSE_BINS)
    return bins, bins.apply(columns, none)


def _read_only(array: Floats) -> Floats:
    """One array type for the kernel, which would compile again for each other."""
    view = np.ascontiguousarray(array, np.float64).view()
    view.flags.writeable = False
    return view
