"""Weighted summaries of a sample in a few bins. Each is a reduction, so its size does not depend on the rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.samples import Sample

_CELLS = 2000  # fine cells with fixed edges, which merge over batches and are then joined into bins
_REACH = 8.0  # asinh of 1,490 standard deviations


def histograms(sample: Sample[Batch], chances: Callable[[Batch], tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """Edges, and each arm's share in each bin. `chances` gives numbers from 0 to 1, and (arms, rows) memberships."""

    def summarise(batch: Batch) -> Floats:
        values, members = chances(batch)
        cells = (values * _CELLS).clip(0, _CELLS - 1).astype(np.int64)
        return np.array([np.bincount(cells, batch.weights * member, _CELLS) for member in members], float)

    mass = sample.reduce(summarise)
    # A rare treatment's propensities would all fall in the first of 40 bins from 0 to 1.
    last = np.flatnonzero(mass.sum(axis=0))[-1]
    width = next(width for width in (1, 5, 10, 50) if last < 40 * width)
    binned = mass[:, : 40 * width].reshape(len(mass), 40, width).sum(axis=2)
    return np.arange(41) * width / _CELLS, binned / binned.sum(axis=1, keepdims=True)


def binned_means(sample: Sample[Batch], values: Callable[[Batch], Floats], bins: int) -> Floats:
    """(share, mean x, mean y) in bins of about equal weight. `values` gives (membership, what to bin on, x, y)."""

    def moments(batch: Batch) -> Floats:
        member, ranked = values(batch)[:2]
        return np.array([np.ones(batch.size), ranked, ranked**2]) @ (batch.weights * member)

    mass, total, squares = sample.reduce(moments)
    mean = total / mass
    spread = np.sqrt(max(squares / mass - mean**2, 1e-14 * mean**2)) or 1.0

    def summarise(batch: Batch) -> Floats:
        member, ranked, x, y = values(batch)
        # asinh keeps cells fine in the middle however long the tails are.
        cells = ((np.arcsinh((ranked - mean) / spread) / _REACH + 1) * _CELLS / 2).clip(0, _CELLS - 1).astype(np.int64)
        weights = batch.weights * member
        return np.array([np.bincount(cells, weights * each, _CELLS) for each in (1, x, y)], float)

    sums = sample.reduce(summarise)
    places = ((sums[0].cumsum() - sums[0] / 2) / mass * bins + 1e-9).astype(np.int64).clip(0, bins - 1)
    merged = np.array([np.bincount(places, each, bins) for each in sums])
    merged = merged[:, merged[0] > 0]
    return np.array([merged[0] / mass, *(merged[1:] / merged[0])])
