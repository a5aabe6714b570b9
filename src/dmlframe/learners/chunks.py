"""Products of many columns, a few rows at a time, so that no second copy of the columns is held."""

from __future__ import annotations

from dmlframe.core.arrays import Floats, spans

CACHED_VALUES, _FEWEST_ROWS = 100_000, 1000


def cached_spans(columns: Floats) -> list[slice]:
    """Runs of the rows that are short enough to stay in the cache."""
    return spans(columns.shape[1], max(CACHED_VALUES // max(len(columns), 1), _FEWEST_ROWS))


def weighted_products(columns: Floats, weights: Floats) -> Floats:
    """Σ weight · column · column, for every two of the columns."""
    first, *rest = ((columns[:, rows] * weights[rows]) @ columns[:, rows].T for rows in cached_spans(columns))
    return sum(rest, first)
