"""Nonlinear terms made from a block of features: powers, linear splines and pairwise products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from dmlframe.arrays import Floats, Ints, Mask
from dmlframe.batches import Block, Layout

_SKEWED = 1.5  # a column this skewed, or with tails to match, also enters by its normal scores
_SCORE_GRID = np.linspace(-2.75, 2.75, 23)
_COMMON_LEVELS = 8  # of a category, which enter products


@dataclass(frozen=True, eq=False)
class Bases:
    """What terms are built from: standardised numbers, normal scores of the skewed ones, and common levels."""

    mean: Floats
    spread: Floats
    scored: list[tuple[int, Floats, Floats]]  # a number, its quantiles, and their scores
    levels: list[tuple[int, int, float]]  # a category, a level, and its share
    origin: Ints  # each base's variable
    indices: Callable[[Block], Floats] | None = None  # standardised linear indices, which come last

    @staticmethod
    def of(block: Block, layout: Layout) -> Bases:
        numbers, count = block.numbers, len(block.numbers)
        mean, spread = numbers.mean(axis=1), numbers.std(axis=1)
        spread[np.ptp(numbers, axis=1) == 0] = np.inf
        standard = (numbers - mean[:, None]) / spread[:, None]
        squares = standard * standard
        scored = []
        for row in np.flatnonzero(
            (np.abs((squares * standard).mean(axis=1)) > _SKEWED) | ((squares**2).mean(axis=1) > 9)
        ):
            quantiles = np.quantile(standard[row], special.ndtr(_SCORE_GRID), method="nearest")
            distinct, place = np.unique(quantiles, return_inverse=True)
            if len(distinct) > 4:
                scored.append((int(row), distinct, np.bincount(place, _SCORE_GRID) / np.bincount(place)))
        levels = []
        for row, (codes, size) in enumerate(zip(block.codes, layout.sizes, strict=True)):
            shares = np.bincount(codes, minlength=size) / len(codes)
            common = np.argsort(-shares, kind="stable")[:_COMMON_LEVELS]
            levels += [(row, int(level), float(shares[level])) for level in common if 0.04 < shares[level] < 1]
        origin = [*range(count), *(row for row, _, _ in scored), *(count + row for row, _, _ in levels)]
        return Bases(mean, spread, scored, levels, np.array(origin, np.int64))

    def values(self, block: Block) -> Floats:
        count = len(self.mean)
        out = np.empty((len(self.origin), block.numbers.shape[1]))
        if self.indices is not None:
            indices = self.indices(block)
            out[len(out) - len(indices) :] = indices
        np.subtract(block.numbers, self.mean[:, None], out=out[:count])
        out[:count] /= self.spread[:, None]
        for values, (row, quantiles, scores) in zip(out[count:], self.scored, strict=False):
            values[:] = np.interp(out[row], quantiles, scores)
        for values, (row, level, share) in zip(out[count + len(self.scored) :], self.levels, strict=False):
            values[:] = ((block.codes[row] == level) - share) / (share * (1 - share)) ** 0.5
        return out


@dataclass(frozen=True, eq=False)
class Terms:
    """Curves of one base, and then products of two.

    A curve is base^power or, for power 0, a hinge at `knot` that rises away from the base's mean.
    """

    base: Ints
    power: Ints
    knot: Floats
    pairs: Ints  # (2, products)

    @cached_property
    def count(self) -> int:
        return len(self.base) + self.pairs.shape[1]

    def values(self, bases: Floats, out: Floats | None = None) -> Floats:
        out = np.empty((self.count, bases.shape[1])) if out is None else out
        for row, base, power, knot in zip(
            out, self.base.tolist(), self.power.tolist(), self.knot.tolist(), strict=False
        ):
            if power == 0:
                (np.maximum if knot > -1e-9 else np.minimum)(bases[base], knot, out=row)
            else:
                row[:] = bases[base]
                for _ in range(power - 1):
                    row *= bases[base]
        for row, left, right in zip(out[len(self.base) :], *self.pairs.tolist(), strict=True):
            np.multiply(bases[left], bases[right], out=row)
        return out

    def only(self, kept: Mask) -> Terms:
        curves = kept[: len(self.base)]
        return Terms(self.base[curves], self.power[curves], self.knot[curves], self.pairs[:, kept[len(self.base) :]])


def curves_of(values: Floats, knots: int, new: Mask) -> Terms:
    """For each base: itself if it is `new`, and its square, cube and hinges at quantiles, as its values allow."""
    numbers, ordered = len(values), np.sort(values, axis=1)
    distinct = 1 + (ordered[:, 1:] != ordered[:, :-1]).sum(axis=1)
    places = (
        (special.ndtr(np.linspace(-1, 1, knots) * (1.2 + 0.05 * min(knots, 20))) * (values.shape[1] - 1))
        .round()
        .astype(int)
    )
    cuts = ordered[:, places]
    fresh = (cuts > np.column_stack([ordered[:, 0], cuts[:, :-1]])) & (cuts < ordered[:, -1:])
    wanted = np.column_stack([new, distinct > 2, distinct > 3, fresh & (distinct > 3)[:, None]])
    base, column = np.nonzero(wanted)
    knot = np.column_stack([np.zeros((numbers, 3)), cuts])[base, column]
    return Terms(base, np.where(column < 3, column + 1, 0), knot, np.empty((2, 0), np.int64))


def pairs_of(bases: Bases, among: Ints) -> Ints:
    """Every two of the bases `among` that come from different variables."""
    pairs = among[np.array(np.triu_indices(len(among), 1))]
    return pairs[:, bases.origin[pairs[0]] != bases.origin[pairs[1]]]
