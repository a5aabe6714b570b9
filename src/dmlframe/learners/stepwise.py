"""Stepwise selection of a surface's terms, as in Friedman's (1991) adaptive regression splines (MARS).

Steps and lines are offered beside the hinges. Each term has a price, which is its penalty in an information criterion.
A sweep adds the terms that lower the loss by more than that, moves the steps to their best knots, and drops the terms
that no longer pay. A candidate is called an offer, and the term that it extends by one factor its parent.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.interrupts import checkpoint
from dmlframe.kernels.knots import HINGE_BIN, HINGE_GAIN, LINE_GAIN, STEP_BIN, STEP_GAIN, scan
from dmlframe.learners.binning import coarse_bins
from dmlframe.learners.chunks import cached_spans, weighted_products
from dmlframe.learners.linear_model import expit
from dmlframe.learners.terms import ABOVE, BELOW, LINE, RISE, Factor, Surface, Term, TermValues, times, without

_MOST_FACTORS, _MOST_TERMS, _MOST_SWEEPS = 4, 100, 20  # the most in a term, in a surface and in a search
_OFFERS = 14  # pairs of a term and a column whose shapes are weighed exactly in one sweep
_CHOSEN_SINGLY = 4  # offers in a sweep, past which it pays to multiply out every two of them at once
_PARTNERS = 4  # columns that are tried in products although they have no effect alone
_LEAST_NEW = 1e-6  # the least share of a term's norm that the others may leave
_FEWEST_BESIDE_KNOT = 6  # rows on each side of a knot
_ENTRY_SHARE = 0.7  # the share of its price at which a term is let in, since it may lead to a better one
_PER_FACTOR, _PER_KNOT = 7.5, 5.5  # added to a term's price


class _SurfaceFit(NamedTuple):
    """A surface, and the least squares problem around it. The arrays over rows are multiplied by `root`."""

    surface: Surface
    root: Floats  # of the working weights
    residual: Floats
    whitener: Floats  # makes the terms, times `root`, orthonormal
    loss: float  # the squared error, or the deviance
    noise: float  # the variance of a working residual


class StepwiseSearch:
    """One training set. Its columns are on a standard scale, as is a target that is not `binary`."""

    def __init__(self, columns: Floats, target: Floats, weights: Floats, binary: bool) -> None:
        self.columns, self.table, (self.bins, self.binned) = columns, TermValues(columns), coarse_bins(columns)
        self.target, self.weights, self.binary = target, weights / weights.mean(), binary
        self.root, self.even = np.sqrt(self.weights), not binary and bool((self.weights == 1).all())
        self.least_price, self.knotted = 2 * math.log(len(columns) + 3) - 2, (self.bins.sizes > 2).tolist()
        self.orders: dict[int, tuple[Ints, Ints]] = {}
        self.scans: dict[Term, tuple[float, Floats]] = {}  # the loss at a parent's last full scan, and its gains
        self.partners: tuple[float, list[Term]] = np.inf, []
        self.prices: dict[Term, float] = {}
        self.products: tuple[dict[Term, int], Floats] = {}, np.zeros((1, 1))  # the last surface's terms, and theirs
        self.last_values: Floats | None = None  # of the last surface's terms, until `_admit` overwrites them

    def price(self, term: Term) -> float:
        """The fall in loss, in units of the noise's variance, that chance could give among all the terms like it."""
        if (price := self.prices.get(term)) is None:
            knots = sum([factor.shape != LINE and self.knotted[factor.column] for factor in term])
            price = self.prices[term] = self.least_price + _PER_FACTOR * (len(term) - 1) + _PER_KNOT * min(knots, 2)
        return price

    def cost(self, fit: _SurfaceFit) -> float:
        """Twice the negative log likelihood, plus the terms' prices."""
        deviance = fit.loss if self.binary else len(self.target) * math.log(fit.loss + 1e-9 * len(self.target))
        return deviance + sum(map(self.price, fit.surface.terms))

    def run(self, start: Surface) -> tuple[Surface, float]:
        """The surface of least cost that is found from a start, and that cost."""
        fit = self._solve(start)
        best, least, stalled = fit.surface, self.cost(fit), 0
        for _ in range(_MOST_SWEEPS):
            checkpoint()
            terms, coefs = fit.surface
            self.table = TermValues(self.columns)  # lets go of the factors that were offered in vain
            if chosen := self._admit(fit, self._offers(fit), min(_MOST_TERMS - len(terms), 3 + len(terms))):
                fit = self._solve(Surface((*terms, *chosen), np.append(coefs, np.zeros(len(chosen)))))
            fit = self._prune(self._move_steps(fit))
            cost = self.cost(fit)
            stalled = stalled + 1 if cost > least - 3 else 0
            if cost < least - 1e-4:
                best, least = fit.surface, cost
            if stalled > bool(chosen):
                break
        return best, least

    def _solve(self, surface: Surface) -> _SurfaceFit:
        """Least squares or, for a 0/1 target, Newton steps from the surface's coefficients."""
        self.last_values = None
        values, coefs, rows = self.table.of(surface.terms), surface.coefs, len(self.target)
        after, residual, loss = self._errors(coefs @ values)
        for _ in range(8):
            root, gram = (
                after,
                weighted_products(values, after**2) if self.binary else self._products(surface.terms, values),
            )
            # For a 0/1 target the ridge keeps a term that separates the classes finite.
            ridge = 1e-10 * gram.diagonal() + (0.02 if self.binary else 1e-12)
            whitener = np.linalg.inv(np.linalg.cholesky(gram + np.diag(ridge)))
            change, before = whitener @ (values @ (root * residual) - ridge * coefs) @ whitener, loss
            for _ in range(6):
                after, residual, loss = self._errors((coefs + change) @ values)
                if loss < before + 0.1 or not self.binary:
                    break
                change /= 2
            coefs = coefs + change
            if not self.binary or before - loss < 1.0:
                break
        self.last_values = values
        noise = 1.0 if self.binary else max(loss / max(rows - 2 * len(coefs), 1), 1e-9)
        return _SurfaceFit(Surface(surface.terms, coefs), root, residual * after / root, whitener, loss, noise)

    def _products(self, terms: tuple[Term, ...], values: Floats) -> Floats:
        """The terms' cross-products under the rows' own weights. Those of the last surface's terms are known."""
        places, known = self.products
        old = [places.get(term, 0) for term in terms]
        new = [row for row, term in enumerate(terms) if term not in places]
        gram = known[np.ix_(old, old)]
        if new:
            gram[new] = (values[new] * self.weights) @ values.T
            gram[:, new] = gram[new].T
        self.products = {term: row for row, term in enumerate(terms)}, gram
        return gram

    def _errors(self, index: Floats) -> tuple[Floats, Floats, float]:
        """The root of the working weights, the working residual times that, and the loss."""
        if not self.binary:
            residual = self.root * (self.target - index)
            return self.root, residual, float(residual @ residual)
        miss = self.target - (chance := expit(index))
        root = np.sqrt(self.weights * np.maximum(chance * (1 - chance), 1e-4))
        return root, self.weights * miss / root, float(-2 * self.weights @ np.log1p(-np.abs(miss)))

    def _offers(self, fit: _SurfaceFit) -> list[Term]:
        """The products of a term and one more factor that look best when only that term is partialled out."""
        pull, weights, noise = fit.root * fit.residual, fit.root**2, fit.noise
        parents, everything = _parents([*fit.surface.terms, *self._partners(fit)]), np.ones(len(self.columns), bool)
        binned = self.binned, self.bins.sizes, self.bins.centres
        tables, worth = [], np.zeros((len(parents), len(self.columns)))
        for row, parent in zip(worth, parents, strict=True):
            # A column that showed nothing is tried again once the loss has fallen enough to uncover it.
            then, gains = self.scans.get(parent, (np.inf, row))
            fresh = not parent or fit.loss < then * (0.9 if self.binary else 0.6)
            wanted = everything if fresh else gains > (0.5 * self.least_price + 1) * noise
            found = scan(*binned, self.table[parent], pull, weights, wanted, _FEWEST_BESIDE_KNOT)
            beyond = np.maximum(found[:, STEP_GAIN], found[:, HINGE_GAIN]) - _PER_KNOT * noise
            gains = found[:, LINE_GAIN] + np.maximum(beyond, 0)
            self.scans[parent] = fit.loss if fresh else then, gains
            row[:] = gains / noise - 0.6 * _ENTRY_SHARE * (self.price(parent) + _PER_FACTOR)
            tables.append(found)
        offers: dict[Term, None] = {}
        taken: list[int] = []
        ranks = worth.round(5).ravel()
        for place in sorted(np.flatnonzero(ranks > 0).tolist(), key=lambda place: -ranks[place]):
            index, column = divmod(place, len(self.columns))
            if taken.count(column) < 3 or not parents[index]:
                taken.append(column)
                products = (times(parents[index], each) for each in self._shapes(column, tables[index][column]))
                offers.update(dict.fromkeys([parents[index], *products]))
            if len(taken) == _OFFERS:
                break
        return [term for term in offers if term not in fit.surface.terms]

    @cached_property
    def _product_norms(self) -> Floats:
        squares = self.columns**2
        return np.sqrt(squares @ squares.T + 0.1 * len(self.target))

    def _partners(self, fit: _SurfaceFit) -> list[Term]:
        """The columns in the products of two that fit the residual best."""
        if fit.loss < self.partners[0] / 1.3:
            products = np.abs((self.columns * (fit.root * fit.residual)) @ self.columns.T) / self._product_norms
            best = np.argsort(-products.max(axis=1).round(7), kind="stable")[:_PARTNERS]
            self.partners = fit.loss, [(Factor(column),) for column in best.tolist()]
        return self.partners[1]

    def _shapes(self, column: int, found: Floats) -> list[Factor]:
        """A column's factors, given its row of a scan. Of two sides that fit alike, the outer comes first."""
        step = Factor(column, ABOVE, float(self.bins.edges[column, int(found[STEP_BIN])]))
        if not self.knotted[column]:
            return [step, step.mirrored]
        shapes = [Factor(column)]
        hinge = Factor(column, RISE, float(self.bins.centres[column, int(found[HINGE_BIN]) + 1]))
        for factor, gain in (hinge, found[HINGE_GAIN]), (step, found[STEP_GAIN]):
            if gain > 0:
                shapes += [factor, factor.mirrored] if factor.knot > -1e-9 else [factor.mirrored, factor]
        return shapes

    def _admit(self, fit: _SurfaceFit, offers: list[Term], room: int) -> list[Term]:
        """Forward selection among the offers, with all the terms before each one partialled out."""
        if not offers:
            return []
        basis = self.table.of(fit.surface.terms) if self.last_values is None else self.last_values
        pool, self.last_values = self.table.of(offers, keep=False), None
        if not self.even:
            pool *= fit.root
            basis *= fit.root
        for rows in cached_spans(basis):
            basis[:, rows] = fit.whitener @ basis[:, rows]
        # The orthonormal basis of the surface, and after it one more direction for each offer that is chosen.
        added, along_added = np.empty((min(room, len(pool)), pool.shape[1])), np.empty((len(pool), len(pool)))
        along, sizes = pool @ basis.T, np.einsum("oi,oi->o", pool, pool)
        norms, free = sizes - np.square(along).sum(axis=1), 1 - np.einsum("ti,ti->i", basis, basis)
        residual = fit.residual - (basis @ fit.residual) @ basis
        slopes, later, gram = pool @ residual, np.arange(len(pool)), None
        prices, first = _ENTRY_SHARE * np.array([self.price(term) for term in offers]) + 1e-3 * later, 0.0
        chosen: list[Term] = []
        while (count := len(chosen)) < room:
            gains = np.where(norms > _LEAST_NEW * sizes, slopes**2 / np.maximum(norms, 1e-100), 0)
            best = int((gains * (1 - 1e-7 * later) - prices * fit.noise).argmax())
            # Far weaker offers wait for the next sweep, which may find better ones.
            if gains[best] <= max(prices[best] * fit.noise, 0.1 * first):
                break
            unit, length = pool[best] - along[best] @ basis, math.sqrt(norms[best])
            if count:
                unit -= along_added[:count, best] @ added[:count]
            unit *= 1 / length
            left, still_free = residual - slopes[best] / length * unit, free - unit * unit
            # The noise where the term lives, from errors that leave each row out: a few wild rows make no term.
            errors = unit * left
            errors /= np.maximum(still_free, 1e-3)
            if gains[best] > 0.7 * prices[best] * float(errors @ errors):
                gram = pool @ pool.T if count == _CHOSEN_SINGLY else gram
                products = pool @ pool[best] if gram is None else gram[best]
                shares = (products - along @ along[best] - along_added[:count, best] @ along_added[:count]) / length
                added[count], along_added[count], first = unit, shares, first or gains[best]
                slopes, norms = slopes - shares * (slopes[best] / length), norms - shares**2
                residual, free = left, still_free
                chosen.append(offers[best])
            prices[best] = np.inf
        return chosen

    def _move_steps(self, fit: _SurfaceFit) -> _SurfaceFit:
        """Put each step between the two rows where it fits best, since bins place it only roughly."""
        residual, terms = fit.residual, list(fit.surface.terms)
        for index, coef in enumerate(fit.surface.coefs.tolist()):
            for place, factor in enumerate(terms[index]):
                if factor.shape >= ABOVE and self.knotted[factor.column]:
                    term, height = terms[index], coef * fit.root * self.table[without(terms[index], place)]
                    free = residual + height * self.table[(factor,)]
                    moved = self._moved(factor, height * (height - 2 * free) / fit.noise)
                    terms[index] = (*term[:place], moved, *term[place + 1 :])
                    residual = free - height * self.table[(moved,)]
        if tuple(terms) == fit.surface.terms:
            return fit
        return self._solve(Surface(tuple(tuple(sorted(term)) for term in terms), fit.surface.coefs))

    def _moved(self, step: Factor, losses: Floats) -> Factor:
        """The step at its best knot, given what each row adds to the loss where the step is 1."""
        x = self.columns[step.column]
        if step.column not in self.orders:
            order = x.argsort()
            self.orders[step.column] = order, np.flatnonzero(np.diff(x[order]) > 1e-9)
        (order, gaps), losses = self.orders[step.column], losses if step.shape == BELOW else -losses
        totals = losses[order].cumsum()[gaps]
        if totals.min() > losses @ (x <= step.knot) - 0.5:
            return step
        tied = gaps[totals <= totals.min() + 1e-4]
        low, high = x[order[tied[len(tied) // 2] + np.arange(2)]]
        return step._replace(knot=float(low + 0.500001 * (high - low)))

    def _prune(self, fit: _SurfaceFit) -> _SurfaceFit:
        """Backward elimination."""
        (terms, coefs), inverse = fit.surface, fit.whitener.T @ fit.whitener
        prices = fit.noise * np.array([self.price(term) for term in terms]) * (1 + 1e-5 * np.arange(len(terms)))
        kept, prices[0] = np.ones(len(terms), bool), -np.inf
        while True:
            surplus = np.where(kept, coefs**2 / np.maximum(inverse.diagonal(), 1e-100) - prices, np.inf)
            if surplus[worst := int(surplus.argmin())] >= 0:
                return fit if kept.all() else self._solve(Surface(terms, coefs).only(kept))
            shares, kept[worst] = inverse[worst] / inverse[worst, worst], False
            coefs, inverse = coefs - shares * coefs[worst], inverse - np.outer(shares, inverse[worst])


def _parents(terms: list[Term]) -> list[Term]:
    """The terms that may take one more factor: these, each less a factor, and the other side of a lone knot."""
    shorter = [without(term, place) for term in terms for place in range(len(term))]
    mirrored = [(term[0].mirrored,) for term in terms if len(term) == 1]
    return [term for term in dict.fromkeys([*terms, *shorter, *mirrored]) if len(term) < _MOST_FACTORS]
