"""Columns made of two others, for a curve that follows their weighted sum or their product."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.learners.terms import Surface, TermValues

_MOST_PAIRS, _MOST_ROWS = 3, 4000  # the most that are looked at
_ENOUGH = 0.8  # the share of the variance of a pair's terms that a curve in one column must explain


class Mix(NamedTuple):
    """A weighted sum of two columns and their product."""

    left: int
    right: int
    factors: tuple[float, float, float]

    def values(self, columns: Floats) -> Floats:
        a, b = columns[self.left], columns[self.right]
        return self.factors[0] * a + self.factors[1] * b + self.factors[2] * a * b


def with_mixes(columns: Floats, mixes: Sequence[Mix]) -> Floats:
    return np.vstack([columns, *(mix.values(columns) for mix in mixes)]) if mixes else columns


def find_mixes(surface: Surface, columns: Floats, origin: Ints, continuous: set[int]) -> tuple[list[Mix], Surface]:
    """The mixes that could replace several of a surface's terms, and the surface without those terms.

    `origin` is the variable behind each column, and only the `continuous` variables have enough values to be mixed.
    """
    variables = [{int(origin[factor.column]) for factor in term} for term in surface.terms]
    counts = Counter(pair for each in variables for pair in combinations(sorted(each & continuous), 2))
    table, mixes, kept = TermValues(columns[:, :_MOST_ROWS]), [], np.ones(len(variables), bool)
    for pair, count in counts.most_common(_MOST_PAIRS):
        inside = np.array([bool(each) and each <= set(pair) for each in variables])
        if count >= 2 and inside.sum() >= 3:
            left, right = (int(np.flatnonzero(origin == variable)[-1]) for variable in pair)
            if mix := _best_mix(surface.only(inside).values(table), table.columns, left, right):
                mixes.append(mix)
                kept &= ~inside
    return mixes, surface.only(kept)


def _best_mix(values: Floats, columns: Floats, left: int, right: int) -> Mix | None:
    """The direction in two columns, or their product, of which `values` are most nearly a function."""
    values = values - values.mean()

    def explained(mix: Mix) -> float:
        cells = ((mix.values(columns).clip(-2.5, 2.5) + 2.5) * 5.83).astype(int)
        between = np.bincount(cells, values) ** 2 / np.maximum(np.bincount(cells), 1)
        return round(float(between.sum() / (values @ values + 1e-300)), 8)

    def turned(angle: float) -> Mix:
        return Mix(left, right, (float(np.cos(angle)), float(np.sin(angle)), 0.0))

    angle = 0.01  # off the diagonals, where whole numbers would fall on the cells' edges
    for step, reach in (np.pi / 12, 6), (np.pi / 48, 2), (np.pi / 192, 2):
        angle = max(angle + step * np.arange(-reach, reach + 1), key=lambda angle: explained(turned(angle)))
    best = max(turned(angle), Mix(left, right, (0.0, 0.0, 1.0)), key=explained)
    is_new = best.factors[2] or abs(np.sin(2 * angle)) > 0.4
    return best if is_new and explained(best) > _ENOUGH else None
