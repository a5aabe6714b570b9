"""Which curves and products each fold of the spline lasso lets in: those that correlate most with its residuals."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.learners.dictionary import Bases, Curves, Dictionary, Products, bases_of
from dmlframe.learners.linear_model import LinearModel, index_of
from dmlframe.learners.rows import Rows
from dmlframe.learners.task import Task

_IN_PAIRS, _IN_TRIPLES = 150, 14  # up to so many bases, every product is screened
_STRONG = 4.5  # a term with a t statistic past this may hide others, so the rest are screened again
_MOST_MIXED = 3  # pairs of columns for which a fold tries curved interactions


class Screening:
    """Rounds of screening on one sample. Each starts from the residuals of a fit on the terms admitted so far."""

    def __init__(self, task: Task, rows: Rows, targets: Floats, linear: LinearModel, knots: int) -> None:
        self.task, self.rows, self.knots = task, rows, knots
        self.bases, self.values, self.families = _candidates(task, rows, linear, knots)
        self.strongest = [np.inf] * task.folds.count  # each fold's largest t statistic in the last round
        self.tried: list[set[tuple[int, ...]]] = [set() for _ in self.strongest]
        # Counting a cluster's equal rows one by one would let every term through the screen.
        independent = rows.independent(targets[0]) if task.work.clustered else True
        self.used = task.folds.training[:, rows.fold_block] & independent

    @property
    def may_find_more(self) -> bool:
        return max(self.strongest) >= _STRONG

    def admit(self, errors: Floats, most: int) -> bool:
        """One round, given each fold's errors. A fold has at most `most` terms in all. Says whether any came in."""
        self._offer_curved_interactions()
        going, residuals = np.array(self.strongest) >= _STRONG, self.used * self.rows.weights * errors
        found = [family.screen(self.task, self.values, residuals, self.used, going) for family in self.families]
        for fold, room in enumerate(np.minimum(most, self.used.sum(axis=1) // 3).tolist()):
            self.strongest[fold] = _admit(self.families, fold, [each[fold] for each in found], room)
        return any(self.strongest)

    def admitted(self) -> tuple[Dictionary, Mask]:
        """The terms that any fold has let in, and for each fold which of those are its own."""
        parts = [family.terms.only(family.chosen.max(axis=0)) for family in self.families]
        chosen = np.hstack([family.chosen for family in self.families])
        return Dictionary(self.bases, parts), chosen[:, chosen.any(axis=0)]

    def _offer_curved_interactions(self) -> None:
        """Add curves in the sum, difference and product of each pair that has shown a strong interaction."""
        if pairs := _interacting_pairs(self.families, self.bases, self.strongest, self.tried):
            first, self.bases = len(self.values), replace(self.bases, mixed=(*self.bases.mixed, *pairs))
            self.values = self.bases.values(self.rows.block)
            curves = Curves.of(self.values, first, self.knots, np.arange(3 * len(pairs)) % 3 == 2)
            offered = np.array(list(pairs.values())).T[:, (curves.base - first) // 3]
            self.families.append(_Family.of(curves, offered, -0.3))


class _Family(NamedTuple):
    """Terms of one kind. Each array is (folds, terms): no fold learns from another's choices."""

    terms: Curves | Products
    offered: Mask
    chosen: Mask
    strengths: Floats  # the most that each term has shown
    margin: float  # added to the largest t statistic that noise would give

    @staticmethod
    def of(terms: Curves | Products, offered: Mask, margin: float) -> _Family:
        return _Family(terms, offered, np.zeros_like(offered), np.zeros(offered.shape), margin)

    def screen(self, task: Task, bases: Floats, residuals: Floats, used: Mask, going: Mask) -> Floats:
        """The t statistics of the terms that are still open to the folds that are `going`, and otherwise 0."""
        terms, open_ = self.terms, self.offered & ~self.chosen & going[:, None]
        if isinstance(terms, Curves):
            return terms.strengths(bases, residuals, used, open_, task.sample.each).round(8)

        def one(fold: int) -> Floats:
            found, rows = np.zeros(len(terms)), np.flatnonzero(used[fold])
            if open_[fold].any():
                found[open_[fold]] = terms.only(open_[fold]).strengths(bases.take(rows, axis=1), residuals[fold, rows])
            return found.round(8)

        return np.array(task.each_fold(one))


def _candidates(task: Task, rows: Rows, linear: LinearModel, knots: int) -> tuple[Bases, Floats, list[_Family]]:
    """The bases, their values, and the terms that are offered at first.

    Each fold also has its own lasso's index as a base, since a curve of many columns at once is no sum of pairs.
    """
    layout, folds = task.features.layout, task.folds.count
    bases = bases_of(task, rows)
    raw = np.array([index_of(layout, rows.block, coefs) for coefs in linear.coefs])
    several = ((linear.coefs[:, 1:] != 0).sum(axis=1) > 1) & (np.ptp(raw, axis=1) > 0)
    scaled = linear.coefs.copy()
    scaled[:, 0] -= raw.mean(axis=1)
    scaled *= np.divide(1, raw.std(axis=1), out=np.zeros(folds), where=several)[:, None]
    bases = replace(bases, indices=[partial(index_of, layout, coefs=coefs) for coefs in scaled])

    count, numbers, values = len(bases.origin), len(bases.mean), bases.values(rows.block)
    curves = Curves.of(values, 0, knots, np.isin(np.arange(len(values)), numbers + np.arange(len(bases.scored))))
    own = np.column_stack([np.ones((folds, count), bool), np.eye(folds, dtype=bool)])
    families = [_Family.of(curves, own[:, curves.base], -0.6)]

    sizes = np.abs(linear.coefs[:, 1:])
    sizes[:, :numbers] *= np.where(np.isfinite(bases.spread), bases.spread, 0)
    sizes = np.maximum.reduceat(sizes, np.append(np.arange(numbers), layout.first - 1), axis=1)[:, bases.origin]
    for make, most, few, margin in ((Products.pairs, _IN_PAIRS, 30, -0.5), (Products.triples, _IN_TRIPLES, 8, 0.3)):
        # Past `most`, only the few variables that the fold's lasso leans on enter products.
        among = np.ones((folds, count), bool) if count <= most else sizes > np.sort(sizes, axis=1)[:, [-few - 1]]
        products = make(np.flatnonzero(among.any(axis=0)), bases.origin)
        families.append(_Family.of(products, among[:, products.factors].min(axis=1), margin))
    return bases, values, families


def _admit(families: list[_Family], fold: int, screened: list[Floats], most: int) -> float:
    """Let in the fold's strongest new terms, up to `most` in all, and return the largest t statistic among them."""
    passing = []
    for (_, offered, _, strengths, margin), found in zip(families, screened, strict=True):
        strengths[fold] = np.maximum(strengths[fold], found)
        passing.append(np.where(found > max(np.sqrt(2 * np.log(max(offered[fold].sum(), 2))) + margin, 2), found, 0))
    every = np.concatenate(passing)
    room = max(most - sum(int(family.chosen[fold].sum()) for family in families), 0)
    every[np.argsort(-every, kind="stable")[room:]] = 0
    for family, admitted in zip(families, np.split(every, np.cumsum([len(part) for part in passing])), strict=False):
        family.chosen[fold] |= admitted > 0
    return float(every.max(initial=0))


def _interacting_pairs(
    families: list[_Family], bases: Bases, strongest: list[float], tried: list[set[tuple[int, ...]]]
) -> dict[tuple[int, int], Mask]:
    """The new pairs of numbers that interact most strongly, each with the folds in which it does."""
    found: dict[tuple[int, int], Mask] = {}
    folds, numbers = len(families[0].chosen), len(bases.mean) + len(bases.scored)
    for fold in np.flatnonzero(np.array(strongest) >= _STRONG):
        strong = [
            (-family.strengths[fold, term], tuple(sorted(set(family.terms.factors[:, term].tolist()))))
            for family in families
            if isinstance(family.terms, Products)
            for term in np.flatnonzero(family.strengths[fold] > _STRONG - 1)
        ]
        pairs = [pair for _, pair in sorted(strong) if len(pair) == 2 and pair[1] < numbers]
        for left, right in list(dict.fromkeys(pairs))[:_MOST_MIXED]:
            if (left, right) not in tried[fold]:
                tried[fold].add((left, right))
                found.setdefault((left, right), np.zeros(folds, bool))[fold] = True
    return found
