"""Exact quantiles of a stream, in memory that does not grow with its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.samples import Sample
from dmlframe.core.summing import Extent

B = TypeVar("B")

_BINS, _MOST_FETCHED = 4096, 65_536


class Bracket(NamedTuple):
    """The values from `low` to `high`, which are both among them."""

    low: float
    high: float
    size: int
    below: int = 0  # how many values are lower


def order_statistics(sample: Sample[B], values_of: Callable[[B], Floats], ranks: Ints, every: Bracket) -> Floats:
    """The values that would have these places if all were sorted. NaN is no value.

    On a stream each pass narrows a rank down to one bin of a histogram, until that bin is small enough to fetch.
    """
    if sample.resident is not None:
        return np.sort(np.concatenate([values_of(batch) for batch in sample.resident]))[ranks]
    brackets = [every] * len(ranks)
    while wide := list(dict.fromkeys(each for each in brackets if each.low < each.high)):

        def summarise(batch: B, wide: list[Bracket] = wide) -> tuple[Any, ...]:
            values = values_of(batch)
            return tuple(_inside(each, values[(values >= each.low) & (values <= each.high)]) for each in wide)

        found = dict(zip(wide, sample.reduce(summarise), strict=True))
        pairs = zip(brackets, ranks.tolist(), strict=True)
        brackets = [_narrowed(each, found[each], rank) if each in found else each for each, rank in pairs]
    return np.array([each.low for each in brackets])


def _inside(bracket: Bracket, values: Floats) -> list[Floats] | tuple[Ints, Extent]:
    if bracket.size <= _MOST_FETCHED:
        return [values]
    bins = ((values - bracket.low) / (bracket.high - bracket.low) * _BINS).astype(np.intp).clip(max=_BINS - 1)
    extent = Extent(np.full(_BINS, np.inf), np.full(_BINS, -np.inf))
    np.minimum.at(extent.low, bins, values)
    np.maximum.at(extent.high, bins, values)
    return np.bincount(bins, minlength=_BINS), extent


def _narrowed(bracket: Bracket, found: list[Floats] | tuple[Ints, Extent], rank: int) -> Bracket:
    # An engine's rounding may move a value across a bracket's end between passes, so the count can be a little off.
    if isinstance(found, list):
        values = np.sort(np.concatenate(found))
        value = float(values[min(rank - bracket.below, len(values) - 1)]) if len(values) else bracket.low
        return Bracket(value, value, 1, rank)
    counts, extent = found
    if not (ends := counts.cumsum())[-1]:
        return Bracket(bracket.low, bracket.low, 1, rank)
    place = int(ends.searchsorted(min(rank - bracket.below, ends[-1] - 1), "right"))
    below = bracket.below + int(ends[place] - counts[place])
    return Bracket(float(extent.low[place]), float(extent.high[place]), int(counts[place]), below)
