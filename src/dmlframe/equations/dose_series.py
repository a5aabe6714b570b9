"""The outcome's regression on curves of the dose and their products with the learned indices, and its scores.

Any mean of this regression is a weighted mean of the outcomes. Its weights are the smallest that balance every term
exactly, and so are the Riesz representer within that series: they take the place of an inverse conditional density.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Batch, Target
from dmlframe.core.samples import Keyed
from dmlframe.design.absorb import Effects
from dmlframe.equations.base import Check, Context, Equation
from dmlframe.equations.dose_axis import PIECES, Axis, Limit, powers
from dmlframe.equations.dose_indices import Assignment, Response
from dmlframe.equations.dose_spreads import level_spreads
from dmlframe.inference.scores import Noise, Root, Terms

_HIGHEST = 7  # degree of a product
_COARSE, _FINE = 4, 8  # pieces of the splines in products, which count as degrees 4 and 5
_RIDGE = 1e-11  # on the correlations, so that terms which coincide need no threshold to tell them apart
_PENALTY = 3.0  # for each term; at Akaike's 2, too many series are picked for their noise
_UNITS_FOR_A_TERM = 6
_TAIL = 3.0  # standard deviations, past which an index enters only as a line
_MOST_LEVERAGE, _MOST_CLUSTER_LEVERAGE = 0.4, 0.8
_FEW_CLUSTERS = 2000

# The indices' rows, and each modifier as a product of them with the degree that it counts for.
_CENTRE, _PRECISION, _LEVEL, _RESPONSE, _OF_LEVELS = range(5)  # from the last on, two for each column of levels
_MODIFIERS = (
    *(((index,), 1) for index in (_CENTRE, _LEVEL, _RESPONSE)),
    *(((_CENTRE,) * power, power) for power in (2, 3, 4)),
    *(((_PRECISION, *(_CENTRE,) * power), 2 + power) for power in range(3)),
)


@dataclass(frozen=True, eq=False)
class Modifiers:
    """The functions of the controls that a row's curve may depend on."""

    indices: Callable[[Batch], Floats]
    means: Floats
    spreads: Floats
    factors: tuple[tuple[int, ...], ...]
    degrees: Ints

    @staticmethod
    def of(context: Context, assignment: Assignment, response: Response, effects: Effects | None) -> Modifiers:
        folds, outcome = context.folds, response.fit.task.target
        of_levels = context.work.once(("spreads", assignment), partial(level_spreads, context, assignment, effects))

        def indices(batch: Batch) -> Floats:
            precision = (assignment.typical / assignment.width(batch)) ** 2 - 1
            return np.vstack(
                [assignment.location(batch), precision, response.indices(batch), *(each(batch) for each in of_levels)]
            )

        def summarise(batch: Batch) -> tuple[Floats, Floats]:
            values = np.vstack([np.ones(batch.size), indices(batch), outcome.values(batch) - outcome.centre])
            by_fold = [np.bincount(folds.held_out(batch), row * batch.weights, folds.count) for row in values]
            return np.array(by_fold), values**2 @ batch.weights

        sums, squares = context.work.sample.reduce(summarise)
        means = sums.sum(axis=1) / squares[0]
        spreads = np.sqrt(np.maximum(squares / squares[0] - means**2, 0))
        # An index that differs only between the folds' models says nothing about a row.
        inside = (squares - (sums**2 / np.maximum(sums[0], 1e-300)).sum(axis=1)) / squares[0]
        varies = inside[1:-1] > 1e-10 * np.array([1, 1, spreads[-1] ** 2, spreads[-1] ** 2, *[1, 1] * len(of_levels)])
        own = range(_OF_LEVELS, len(varies))
        offered = [*_MODIFIERS, *(((index,), 3) for index in own), *(((index, _CENTRE), 3) for index in own[::2])]
        used = [each for each in offered if varies[list(each[0])].all()]
        degrees = np.array([degree for _, degree in used], int)
        return Modifiers(indices, means[1:-1], np.where(varies, spreads[1:-1], 1), tuple(f for f, _ in used), degrees)

    def values(self, batch: Batch) -> Floats:
        standard = (self.indices(batch) - self.means[:, None]) / self.spreads[:, None]
        bounded, out = standard.clip(-_TAIL, _TAIL), np.empty((len(self.factors), batch.size))
        for row, factors in zip(out, self.factors, strict=True):
            row[:] = standard[factors[0]] if len(factors) == 1 else bounded[list(factors)].prod(axis=0)
        return out


@dataclass(frozen=True, eq=False)
class Series:
    """The terms: curves of the dose alone, products of a shape of the dose with a modifier, and any steep ends."""

    axis: Axis
    modifiers: Modifiers
    pieces: int
    pairs: Ints  # (3, products): each one's shape, modifier and degree
    limits: tuple[Limit, ...]

    @staticmethod
    def richest(axis: Axis, modifiers: Modifiers, limits: tuple[Limit, ...]) -> Series:
        """Every product up to the highest degree. `shapes` gives the order of the dose's factors."""
        degrees = [*range(_power(axis) + 1), *np.where(axis.knots_of(_COARSE), 4, 5)[axis.knots_of(_FINE)].tolist()]
        line = 1 if axis.scale.width is None else len(degrees)  # the dose itself
        degrees += [2] * (int(axis.scale.width is not None) + int(axis.ends.sum()))
        pairs = [
            (i, j, first + second) for i, first in enumerate(degrees) for j, second in enumerate(modifiers.degrees)
        ]
        # The fit cannot show that a level's spread matters, since narrow levels add little to it. So these always stay.
        always = {(line, j) for j, each in enumerate(modifiers.factors) if len(each) == 1 and each[0] >= _OF_LEVELS}
        pairs = [(i, j, 1 if (i, j) in always else degree) for i, j, degree in pairs]
        found = np.array([each for each in pairs if each[2] <= _HIGHEST], int).reshape(-1, 3).T
        return Series(axis, modifiers, PIECES[-1], found, limits)

    def columns(self, pieces: int, degree: int, limits: tuple[Limit, ...] = ()) -> Ints:
        """Where a smaller series' terms lie among those of the richest."""
        first = len(self.axis.columns(self.pieces))
        kept = np.append(self.pairs[2] <= degree, [each in limits for each in self.limits])
        return np.concatenate([self.axis.columns(pieces), first + np.flatnonzero(kept)])

    def within(self, pieces: int, degree: int, limits: tuple[Limit, ...]) -> Series:
        return replace(self, pieces=pieces, pairs=self.pairs[:, self.pairs[2] <= degree], limits=limits)

    def at(self, doses: Floats, modifiers: Floats, derivative: bool = False) -> Floats:
        """(terms, doses), or their derivatives."""
        out = self.axis.curves(doses, self.pieces, derivative, spare=self.pairs.shape[1] + len(self.limits))
        last, shapes = len(out) - len(self.limits), self.shapes(doses, derivative)
        for row, shape, modifier in zip(out[last - self.pairs.shape[1] : last], *self.pairs[:2], strict=True):
            np.multiply(shapes[shape], modifiers[modifier], out=row)
        for row, limit in zip(out[last:], self.limits, strict=True):
            np.multiply(limit.root(doses, derivative), self.axis.inner(doses), out=row)
        return out

    def shapes(self, doses: Floats, derivative: bool = False) -> Floats:
        """Powers of the scaled dose, a spline in it, the dose itself if that differs, and the masses at the ends."""
        axis = self.axis
        shapes = [powers(axis.scale, doses, _power(axis), derivative), axis.hinges(doses, _FINE, derivative)]
        if axis.scale.width is not None:
            shapes.append(powers(axis.plain, doses, 1, derivative)[1:])
        return np.concatenate([*shapes, axis.members(doses)[axis.ends] * (not derivative)])

    def curves_of_rows(self, coefs: Floats, doses: Floats, modifiers: Floats) -> Floats:
        """(doses, rows): each row's fitted curve, with no table of terms for each dose. It takes no `limits`."""
        curves, shapes = self.axis.curves(doses, self.pieces), self.shapes(doses)
        table = np.zeros((len(shapes), len(modifiers)))
        table[self.pairs[0], self.pairs[1]] = coefs[len(curves) :]
        return (coefs[: len(curves)] @ curves)[:, None] + shapes.T @ table @ modifiers


def _power(axis: Axis) -> int:
    return min(len(axis.points) - 1, 5) if axis.discrete else 3


class Margin(NamedTuple):
    """The fewest pieces that a spline gets."""

    power: float  # of the number that fits best
    growth: float  # times the fourth root of the units
    steep_ends: bool = False  # whether it may also get the root of a `Limit`


class Rows(NamedTuple):
    """One batch, as the regression sees it: less any absorbed effects."""

    terms: Floats
    outcome: Floats
    weights: Floats  # inverse propensities, which come on top of the caller's


def _rows(series: Series, assignment: Assignment, outcome: Target, effects: Effects | None, batch: Batch) -> Rows:
    terms = series.at(series.axis.target.observed(batch), series.modifiers.values(batch))
    values = outcome.scale * (outcome.values(batch) - outcome.centre)
    if effects is None:
        return Rows(terms, values, assignment.weights(batch))
    return Rows(effects.sweep_all(terms), effects.sweep(values), np.ones(batch.size))


def _products(terms: Floats, last: Floats) -> Floats:
    """The cross-products of the terms and one more column, without the copy that stacking them would take."""
    beside = terms @ last
    return np.block([[terms @ terms.T, beside[:, None]], [beside, last @ last]])


@dataclass(frozen=True, eq=False)
class Regression:
    """One outcome's fitted series."""

    context: Context  # with any absorbed effects
    assignment: Assignment
    response: Response
    series: Series
    gram: Floats  # of the terms, as means
    whiten: Floats  # its inverse is whiten' · whiten
    coefs: Floats
    clusters: Floats | None  # where they are few, the leverage of each one's mean
    token: object = field(default_factory=object)

    @staticmethod
    def of(context: Context, plain: Context, axis: Axis, outcome: Target, margin: Margin) -> Regression:
        assignment, response = Assignment.of(plain, axis), Response.of(plain, axis, outcome)
        effects = context.within.effects if context.within else None
        modifiers = Modifiers.of(plain, assignment, response, effects)
        series = Series.richest(axis, modifiers, axis.limits if margin.steep_ends else ())

        few = (plain.design.cluster_count or np.inf) <= _FEW_CLUSTERS and not plain.design.schema.roles.serial

        def summarise(batch: Batch) -> tuple[Floats, Floats, Keyed | None]:
            terms, values, weights = _rows(series, assignment, outcome, effects, batch)
            weights = weights * batch.weights
            sums = batch.by_cluster(0, [*(terms * weights), weights]) if few else None
            terms *= (root := np.sqrt(weights))
            products, errors = _products(terms, values * root), root * response.fit.residual(batch)
            terms *= errors
            return products, _products(terms, errors), sums

        products, noisy, by_cluster = context.work.sample.reduce(summarise)
        products /= (rows := plain.design.rows)
        free = 1.0 if effects is None else max(1 - float(effects.leverage.mean()), 0.1)
        size = _size(series, products, noisy / max(noisy[-1, -1], 1e-300), margin, free)
        used = series.columns(*size)
        whiten = _whiten(gram := products[np.ix_(used, used)])
        coefs, clusters = whiten.T @ (whiten @ products[used, -1]), None
        if by_cluster is not None:
            clusters = np.square(whiten @ by_cluster.sums[used]).sum(axis=0) / by_cluster.sums[-1] / rows
        return Regression(context, assignment, response, series.within(*size), gram, whiten, coefs, clusters)

    @property
    def outcome(self) -> Target:
        return self.response.fit.task.target

    @cached_property
    def rank(self) -> int:
        return round(_trace(self.whiten, self.gram))

    def _directions(self, goals: Floats) -> Floats:
        return self.whiten.T @ (self.whiten @ goals)

    def balances(self, goals: Floats) -> Any:
        """Whether weights exist that give the terms these means. If none do, only the ridge keeps them finite."""
        directions = self._directions(goals)
        return ((self.gram @ directions) * directions).sum(axis=0) >= 0.5 * (goals * directions).sum(axis=0)

    def parts(self, batch: Batch, goals: Floats) -> tuple[Floats, Floats]:
        """The representer for each column of `goals`, the means that the terms are to have; and the residual."""
        effects = self.context.within.effects if self.context.within else None
        terms, outcome, weights = _rows(self.series, self.assignment, self.outcome, effects, batch)
        if self.token not in batch.memo:
            white = self.whiten @ terms
            leverage = np.einsum("ki,ki->i", white, white) * weights * batch.weights / self.context.design.rows
            batch.memo[self.token] = leverage.clip(max=_MOST_LEVERAGE)
        representers = self._directions(goals).T @ terms
        representers *= weights
        return representers, outcome - self.coefs @ terms

    def leverage(self, batch: Batch) -> Floats:
        if self.token not in batch.memo:
            self.parts(batch, np.empty((len(self.coefs), 0)))
        return batch.memo[self.token]

    def equation(
        self, labels: Mapping[str, Any], terms: Callable[[Batch], Terms], noise: Callable[[Batch], Noise]
    ) -> Equation:
        """`terms` and `noise` are called several times for a batch, and remembering them is up to the caller."""
        context = self.context
        score = replace(context.scored(terms, max(self.rank - 1, 0), self.leverage), terms=terms, noise=noise)
        fits = {"y": [self.response.fit], "d": [self.assignment.centre]}
        labels = {"term": self.series.axis.target.name, "contrast": None, **labels}
        checks = [] if self.clusters is None else [Check(_by_cluster, partial(_hidden_shocks, self.clusters))]
        return Equation(self.outcome, [labels], score, context.folds, fits, checks=checks)


def _by_cluster(root: Root, batch: Batch) -> Keyed:
    assert root.score.noise is not None
    representer, residual = root.score.noise(batch)
    pulls = root.bread[0, 0] * batch.weights * representer[0]
    return batch.by_cluster(0, np.array([pulls * residual, pulls * representer[0]]))


def _hidden_shocks(leverage: Floats, sums: Keyed, root: Root, std_error: float) -> tuple[float, None]:
    """The error that the series hides by fitting part of each cluster's shock, as CR2 would restore it.

    The sandwich restores only what one coefficient would hide.
    """
    scores, own = sums.sums
    needed, given = 1 / (1 - np.minimum([leverage, own / (own.sum() or 1)], _MOST_CLUSTER_LEVERAGE))
    return float(np.sqrt((needed - given).clip(0) @ scores**2)), None


def _whiten(gram: Floats) -> Floats:
    size = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    return np.linalg.inv(np.linalg.cholesky(gram / np.outer(size, size) + _RIDGE * np.eye(len(size)))) / size


def _trace(whiten: Floats, products: Floats) -> float:
    return float(((whiten @ products) * whiten).sum())


def _size(
    series: Series, products: Floats, noisy: Floats, margin: Margin, free: float
) -> tuple[int, int, tuple[Limit, ...]]:
    """The spline's pieces, the products' degree and the steep ends: richer than fits best, so that bias is small.

    `noisy` is the terms' products, weighted by each row's share of the squared errors. By Takeuchi's criterion, a term
    that reaches only noisy rows then costs more. `free` is the share of the noise that absorbed effects leave.
    """
    units = series.axis.units

    def cost(used: Ints) -> float:
        whiten = _whiten(gram := products[np.ix_(used, used)])
        left = products[-1, -1] - np.square(whiten @ products[used, -1]).sum()
        charged = max(_trace(whiten, gram), _trace(whiten, noisy[np.ix_(used, used)]))
        return free * units * np.log(max(left, 1e-9 * products[-1, -1])) + _PENALTY * charged

    def affordable(pieces: int, degree: int) -> bool:
        return (len(series.columns(pieces, degree)) - len(series.axis.points)) * _UNITS_FOR_A_TERM <= units

    def parabola(*limits: Limit) -> Ints:
        return np.setdiff1d(series.columns(1, lowest, limits), series.axis.past_a_parabola)

    lowest = 3 if affordable(3, 3) else 2
    ladder = [each for each in PIECES if each == 1 or (len(series.axis.knots) and affordable(each, lowest))]
    best = ladder[int(np.argmin([cost(series.columns(each, lowest)) for each in ladder]))]
    # A spline may fit by the luck of its knots, and is only safe once each piece is halved.
    least = max(2 * best, best**margin.power, margin.growth * units**0.25)
    pieces = next((each for each in ladder if each >= least), ladder[-1])
    degrees = [each for each in range(1, _HIGHEST + 1) if each <= lowest or affordable(pieces, each)]
    best = degrees[int(np.argmin([cost(series.columns(pieces, each)) for each in degrees]))]
    # Beside a whole spline, a steep end would stay hidden long after it had begun to matter.
    limits = tuple(each for each in series.limits if cost(parabola(each)) < cost(parabola()))
    return pieces, min(max(best + 1, lowest), degrees[-1]), limits
