"""A group's counts, ranges and means, from which its encoding follows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.samples import Sample
from dmlframe.design.raw import Raw, Schema


class _Part(NamedTuple):
    """One batch's summary of each numeric column. `at_` counts the rows that have exactly that value."""

    low: Floats
    high: Floats
    total: Floats
    present: Ints
    at_low: Ints
    at_high: Ints
    at_zero: Ints


@dataclass(frozen=True)
class Profile:
    """One group's counts, ranges and means. Arrays have an entry for each of `schema.numbers`."""

    rows: int
    dropped: int
    nulls: Ints  # for each of `schema.fields`
    ragged: Ints  # for each outcome, the rows that were dropped for it alone
    level_counts: tuple[Ints, ...]
    weight: float  # of all the rows
    low: Floats
    high: Floats
    mean: Floats
    incomplete: Mask
    # The last two are known only for outcomes, treatments and a few instruments.
    two_valued: Mask
    heaped: Ints  # the most rows that share one of the lowest value, the highest and zero


def profile(sample: Sample[Raw], schema: Schema) -> Profile:
    roles = schema.roles
    predicted = roles.y + roles.d + (roles.z if len(roles.z) <= len(roles.d) else ())
    leading = sum(name in schema.numbers for name in predicted)
    sizes = [len(schema.values[name].labels) + 1 for name in schema.codes]

    def summarise(raw: Raw) -> tuple:
        n = len(raw.positions)
        counts = tuple(np.bincount(codes, minlength=size) for codes, size in zip(raw.codes, sizes, strict=True))
        ragged = np.zeros(len(roles.y), np.int64) if raw.ragged is None else raw.ragged
        with np.errstate(all="ignore"):
            weight = float(schema.weights_of(raw).sum()) if roles.weights + roles.frequencies else n
        return n, raw.dropped, raw.nulls, ragged, counts, weight, [_part(raw.numbers, leading)] if n else []

    rows, dropped, nulls, ragged, level_counts, weight, parts = sample.reduce(summarise)
    parts = parts or [_part(np.zeros((len(schema.numbers), 1)), leading)]
    low, high, total, present, at_low, at_high, at_zero = parts[0] if len(parts) == 1 else _merged(parts)
    return Profile(
        rows=rows,
        dropped=dropped,
        nulls=nulls,
        ragged=ragged,
        level_counts=level_counts,
        weight=weight,
        low=low,
        high=high,
        mean=total / np.maximum(present, 1),
        incomplete=present < rows,
        two_valued=(at_low + at_high == (present if schema.keeps_unobserved else rows)) & (low < high),
        heaped=np.maximum(np.maximum(at_low, at_high), at_zero),
    )


def _merged(parts: list[_Part]) -> _Part:
    lows, highs, totals, presents, at_lows, at_highs, at_zeros = map(np.array, zip(*parts, strict=True))
    low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
    total = np.nan_to_num(totals, nan=0, posinf=0, neginf=0).sum(axis=0)
    at_low, at_high = (at_lows * (lows == low)).sum(axis=0), (at_highs * (highs == high)).sum(axis=0)
    return _Part(low, high, total, presents.sum(axis=0), at_low, at_high, at_zeros.sum(axis=0))


def _part(numbers: Floats, leading: int) -> _Part:
    """Only the `leading` columns get their counts of equal values."""
    low, high = numbers.min(axis=1), numbers.max(axis=1)
    present = np.full(len(numbers), numbers.shape[1])
    with np.errstate(all="ignore"):  # infinite and huge values are refused by name later
        total = numbers.sum(axis=1)
        for row in np.isnan(low).nonzero()[0]:
            values = numbers[row]
            low[row], high[row], total[row] = np.fmin.reduce(values), np.fmax.reduce(values), np.nansum(values)
            present[row] -= np.isnan(values).sum()
    heaps = np.zeros((3, len(numbers)), np.int64)
    for row in range(leading):
        values = numbers[row]
        heaps[:, row] = [np.count_nonzero(values == value) for value in (low[row], high[row], 0.0)]
    return _Part(low, high, total, present, *heaps)
