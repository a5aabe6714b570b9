"""Nonlinear terms made from a block of features: powers, linear splines and products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.batches import Block, Layout
from dmlframe.core.workers import SERIAL
from dmlframe.learners.chunks import CACHED_VALUES
from dmlframe.learners.rows import Rows
from dmlframe.learners.task import Task

_SKEWED = 1.5  # a column this skewed, or with tails to match, also enters by its normal scores
_SCORE_GRID = np.linspace(-2.75, 2.75, 23)
_COMMON_LEVELS = 8  # of a category, which enter products


@dataclass(frozen=True, eq=False)
class Bases:
    """What terms are built from, each on a standard scale.

    In order: the numbers, normal scores of the skewed ones, common levels, linear indices, and then for each of
    `mixed` the sum, difference and product of two earlier bases.
    """

    mean: Floats
    spread: Floats
    scored: list[tuple[int, Floats, Floats]]  # a number, its quantiles, and their scores
    levels: list[tuple[int, int, float]]  # a category, a level, and its share
    origin: Ints  # the variable behind each base that comes before the indices
    indices: Sequence[Callable[[Block], Floats]] = ()
    mixed: Sequence[tuple[int, int]] = ()

    @staticmethod
    def of(block: Block, layout: Layout) -> Bases:
        numbers, count = block.numbers, len(block.numbers)
        mean, spread = numbers.mean(axis=1), numbers.std(axis=1)
        spread[np.ptp(numbers, axis=1) == 0] = np.inf
        standard = (numbers - mean[:, None]) / spread[:, None]
        squares = standard * standard
        skewed = (np.abs((squares * standard).mean(axis=1)) > _SKEWED) | ((squares**2).mean(axis=1) > 9)
        scored = []
        for row in np.flatnonzero(skewed).tolist():
            quantiles = np.quantile(standard[row], special.ndtr(_SCORE_GRID), method="nearest")
            distinct, place = np.unique(quantiles, return_inverse=True)
            if len(distinct) > 4:
                scored.append((row, distinct, np.bincount(place, _SCORE_GRID) / np.bincount(place)))
        levels = []
        for row, (codes, size) in enumerate(zip(block.codes, layout.sizes, strict=True)):
            shares = np.bincount(codes, minlength=size) / len(codes)
            common = np.argsort(-shares, kind="stable")[:_COMMON_LEVELS]
            levels += [(row, int(level), float(shares[level])) for level in common if 0.04 < shares[level] < 1]
        origin = [*range(count), *(row for row, _, _ in scored), *(count + row for row, _, _ in levels)]
        return Bases(mean, spread, scored, levels, np.array(origin, np.int64))

    def values(self, block: Block) -> Floats:
        count = len(self.mean)
        out = np.empty((len(self.origin) + len(self.indices) + 3 * len(self.mixed), block.numbers.shape[1]))
        np.subtract(block.numbers, self.mean[:, None], out=out[:count])
        out[:count] /= self.spread[:, None]
        rest = iter(out[count:])
        for row, quantiles, scores in self.scored:
            next(rest)[:] = np.interp(out[row], quantiles, scores)
        for row, level, share in self.levels:
            next(rest)[:] = ((block.codes[row] == level) - share) / (share * (1 - share)) ** 0.5
        for index in self.indices:
            next(rest)[:] = index(block)
        for left, right in self.mixed:
            for combine in (np.add, np.subtract, np.multiply):
                combine(out[left], out[right], out=next(rest))
        return out


def bases_of(task: Task, rows: Rows) -> Bases:
    """The bases of a sample, made once for every target and learner."""
    return task.work.once(("bases", rows), lambda: Bases.of(rows.block, task.features.layout))


@dataclass(frozen=True, eq=False)
class Curves:
    """base^power or, for power 0, a hinge at `knot` that rises away from the base's mean."""

    base: Ints
    power: Ints
    knot: Floats

    @staticmethod
    def of(bases: Floats, first: int, knots: int, new: Mask) -> Curves:
        """For each base from `first` on: itself if `new`, and its square, cube and hinges, as its values allow."""
        ordered = np.sort(bases[first:], axis=1)
        distinct = 1 + (np.diff(ordered, axis=1) > 1e-9).sum(axis=1)
        shares = special.ndtr(np.linspace(-1, 1, knots) * (1.2 + 0.05 * min(knots, 20)))
        cuts = ordered[:, (shares * (ordered.shape[1] - 1)).round().astype(int)]
        fresh = (cuts > np.column_stack([ordered[:, 0], cuts[:, :-1]]) + 1e-9) & (cuts < ordered[:, -1:] - 1e-9)
        base, column = np.nonzero(np.column_stack([new, distinct > 2, distinct > 3, fresh & (distinct > 3)[:, None]]))
        knot = np.column_stack([np.zeros((len(cuts), 3)), cuts])[base, column]
        return Curves(first + base, np.where(column < 3, column + 1, 0), knot)

    def __len__(self) -> int:
        return len(self.base)

    def only(self, kept: Mask | Ints) -> Curves:
        return Curves(self.base[kept], self.power[kept], self.knot[kept])

    def write(self, bases: Floats, out: Floats) -> None:
        for row, base, power, knot in zip(
            out, self.base.tolist(), self.power.tolist(), self.knot.tolist(), strict=True
        ):
            if power == 0:
                (np.maximum if knot > -1e-9 else np.minimum)(bases[base], knot, out=row)
            else:
                _multiply(bases, [base] * power, row)

    def strengths(self, bases: Floats, residuals: Floats, used: Mask, wanted: Mask, each: Any = SERIAL.map) -> Floats:
        """For each fold, the largest t statistic among the `wanted` curves of each one's base, given that base.

        A fold has a row of `residuals`, which are 0 off the rows that it `used`. All folds share each curve's values.
        `each` runs the jobs.
        """
        weights, found = np.concatenate([used.astype(float), residuals, residuals**2]).T, np.zeros(wanted.shape)

        def sums(values: Floats) -> Floats:
            """Over each fold's rows: plain, times the residual, and times its square."""
            return (values @ weights).T.reshape(3, len(used), -1)

        ones, lines, line_squares = sums(np.ones((1, len(weights)))), sums(bases), sums(bases * bases)
        places, most = np.flatnonzero(wanted.any(axis=0)), max(CACHED_VALUES // len(weights), 1)

        def screen(start: int) -> None:
            some = self.only(part := places[start : start + most])
            values = np.empty((len(some), len(weights)))
            some.write(bases, values)
            curve, crossed, square = sums(values), sums(values * bases[some.base]), sums(np.square(values, out=values))
            line, line_square = lines[..., some.base], line_squares[..., some.base]
            # The curve, less its projection `level + slope · base`.
            spread = line_square[0] - line[0] ** 2 / ones[0]
            varies = (some.power != 1) & (spread > 1e-10 * line_square[0])
            slope = varies * (crossed[0] - curve[0] * line[0] / ones[0]) / np.where(varies, spread, 1)
            level = (curve[0] - slope * line[0]) / ones[0]
            variance = square[2] + level**2 * ones[2] + slope**2 * line_square[2]
            variance += 2 * (level * slope * line[2] - level * curve[2] - slope * crossed[2])
            found[:, part] = _t_statistics(curve[1] - level * ones[1] - slope * line[1], variance.clip(0), ones[2])

        each(screen, range(0, len(places), most))
        best = np.zeros((len(used), len(bases)))
        np.maximum.at(best.T, self.base, (found * wanted).T)
        return best[:, self.base] * wanted


@dataclass(frozen=True, eq=False)
class Products:
    """Products of two bases, or of three."""

    factors: Ints  # (2 or 3, products)

    @staticmethod
    def pairs(among: Ints, origin: Ints) -> Products:
        pairs = among[np.array(np.triu_indices(len(among), 1))]
        return Products(pairs[:, origin[pairs[0]] != origin[pairs[1]]])

    @staticmethod
    def triples(among: Ints, origin: Ints) -> Products:
        """Three variables, or one squared (which comes first) times another."""
        a, b, c = among[np.indices((len(among),) * 3).reshape(3, -1)]
        apart = (origin[a] != origin[c]) & (origin[b] != origin[c])
        return Products(np.array([a, b, c])[:, apart & ((a == b) | ((a < b) & (b < c) & (origin[a] != origin[b])))])

    def __len__(self) -> int:
        return self.factors.shape[1]

    def only(self, kept: Mask | Ints) -> Products:
        return replace(self, factors=self.factors[:, kept])

    def write(self, bases: Floats, out: Floats) -> None:
        for row, factors in zip(out, self.factors.T.tolist(), strict=True):
            _multiply(bases, factors, row)

    def strengths(self, bases: Floats, residual: Floats) -> Floats:
        """Every t statistic from two matrix products: the leading factors against the last."""
        size = len(bases)
        keys, lead = np.unique(self.factors[0] * size + self.factors[-2], return_inverse=True)
        used, last = np.unique(self.factors[-1], return_inverse=True)
        left = bases[keys // size] if len(self.factors) == 2 else bases[keys // size] * bases[keys % size]
        right = bases[used]
        for side in left, right:
            side -= side.mean(axis=1, keepdims=True)
        right *= residual
        totals = (left @ right.T)[lead, last]
        variances = (np.square(left, out=left) @ np.square(right, out=right).T)[lead, last]
        return _t_statistics(totals, variances, residual @ residual)


@dataclass(frozen=True, eq=False)
class Dictionary:
    """The terms that a model uses. With `limits`, each term stays flat past its lower and upper one."""

    bases: Bases
    parts: Sequence[Curves | Products]
    limits: Floats | None = None  # (2, terms, 1)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def only(self, kept: Mask) -> Dictionary:
        masks = np.split(kept, np.cumsum([len(part) for part in self.parts]))
        parts = [part.only(mask) for part, mask in zip(self.parts, masks, strict=False)]
        return Dictionary(self.bases, parts, None if self.limits is None else self.limits[:, kept])

    def expand(self, block: Block) -> Block:
        """The block with the terms after its own numbers."""
        numbers, values = len(block.numbers), self.bases.values(block)
        out = np.empty((numbers + len(self), block.numbers.shape[1]))
        out[:numbers], start = block.numbers, numbers
        for part in self.parts:
            part.write(values, out[start : start + len(part)])
            start += len(part)
        if self.limits is not None:
            out[numbers:].clip(*self.limits, out=out[numbers:])
        return Block(out, block.codes)

    def reach(self, block: Block, skipped: int) -> tuple[Floats, Mask]:
        """Limits for the terms, and the block's rows in which some term lies past them.

        They are twice as far from each term's mean as its values go, less the `skipped` most extreme at each end.
        Hinges of the first part have none. They already go on as lines, and may be there to cancel a column's own.
        """
        bases, rows = self.bases.values(block), block.numbers.shape[1]
        limits, beyond, step = [np.empty((2, 0, 1))], np.zeros(rows, bool), max(CACHED_VALUES // rows, 1)
        for part in self.parts:
            for start in range(0, len(part), step):
                some = part.only(np.arange(start, min(start + step, len(part))))
                some.write(bases, terms := np.empty((len(some), rows)))
                inner = np.sort(terms, axis=1)[:, skipped : rows - skipped]
                own = (2 * inner[:, [0, -1]] - inner.mean(axis=1, keepdims=True)).T[:, :, None]
                if part is self.parts[0] and isinstance(some, Curves):
                    own[:, some.power == 0] = [[[-np.inf]], [[np.inf]]]
                beyond |= ((terms < own[0]) | (terms > own[1])).any(axis=0)
                limits.append(own)
        return np.concatenate(limits, axis=1), beyond


def _multiply(bases: Floats, factors: list[int], out: Floats) -> None:
    np.multiply(bases[factors[0]], bases[factors[1]] if len(factors) > 1 else 1.0, out=out)
    for factor in factors[2:]:
        out *= bases[factor]


def _t_statistics(totals: Floats, variances: Floats, squared_error: Floats) -> Floats:
    """The robust t statistic of a covariance with the residual; 0 for a term that is only rounding."""
    return np.abs(totals) / np.sqrt(variances + 1e-12 * squared_error + 1e-300)
