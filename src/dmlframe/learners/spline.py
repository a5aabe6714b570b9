"""The lasso on the columns, their splines and their pairwise products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Codes, Floats, Mask
from dmlframe.batches import Batch, Block, Features, Layout
from dmlframe.errors import check_number
from dmlframe.learners.base import Learner
from dmlframe.learners.dictionary import Bases, Curves, Products
from dmlframe.learners.linear_model import LinearModel, Solution, index_of
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.regression import Regression
from dmlframe.learners.rows import Rows, collect
from dmlframe.learners.solver import Penalty
from dmlframe.learners.task import Fitted, Task

_SAMPLE, _SAMPLE_VALUES = 20_000, 500_000  # the most rows, and values, that knots and screening look at
_IN_PAIRS, _IN_TRIPLES = 150, 14  # up to so many bases, every product is screened
_ROUNDS = 3
_STRONG = 4.5  # a term with a t statistic past this may hide others, so the rest are screened again
_MOST_MIXED = 3  # pairs of columns for which a fold tries curved interactions


@dataclass(eq=False)
class SplineLasso(Learner):
    """A cross-validated lasso on the columns, their squares, cubes and linear splines, and their products.

    Each training set screens the terms against what a lasso leaves unexplained, which bounds the dictionary.

    Attributes:
        knots: For each column, at quantiles. By default 5 to 15, growing with the rows.
        terms: The most nonlinear terms that a training set lets in.
        cv: Inner folds.
    """

    name = "spline_lasso"

    knots: int | None = None
    terms: int = 200
    cv: int = 10

    def check(self) -> None:
        check_number("knots", self.knots, 1, 100, whole=True, optional=True)
        check_number("terms", self.terms, 1, whole=True)
        check_number("cv", self.cv, 2, 100, whole=True)

    @property
    def inner_folds(self) -> int:
        return self.cv

    def cross_fit(self, task: Task) -> Fitted:
        fitted = linear = task.fit(Lasso(cv=self.cv))
        assert isinstance(linear, LinearModel)
        if not task.features.layout.width:
            return fitted
        rows, targets = collect(task, int(np.clip(_SAMPLE_VALUES / task.features.layout.width, 2000, _SAMPLE)))
        knots = self.knots or int(np.clip(0.7 * task.rows ** (1 / 3), 5, 15)) // 2 * 2 + 1
        bases, families = _dictionary(task, rows, linear, knots)
        values = bases.values(rows.block)
        strongest: list[float] = [np.inf] * task.folds.count
        tried: list[set[tuple[int, ...]]] = [set() for _ in strongest]
        for round_ in range(_ROUNDS):
            if round_ and (mixed := _mixed(families, bases, strongest, tried)):
                first, bases = len(values), replace(bases, mixed=(*bases.mixed, *mixed))
                values = bases.values(rows.block)
                curves = Curves.of(values, first, knots, np.arange(3 * len(mixed)) % 3 == 2)
                families.append(
                    _Family.of(curves, np.array(list(mixed.values())).T[:, (curves.base - first) // 3], -0.3)
                )

            def screen(fold: int, fitted: Fitted = fitted, values: Floats = values) -> float:
                if strongest[fold] < _STRONG:
                    return 0.0
                training = rows.training(task, fold)
                predicted = fitted.predict(rows.block.take(training), np.full(len(training), fold, np.int32))
                residual = rows.weights[training] * (targets[fold % len(targets), training] - predicted)
                return _admit(
                    families, fold, values.take(training, axis=1), residual, min(self.terms, len(training) // 3)
                )

            strongest[:] = task.each_fold(screen)
            if not any(strongest):
                break
            fitted = self._fit(task, bases, families, rows)
        return fitted

    def _fit(self, task: Task, bases: Bases, families: list[_Family], rows: Rows) -> Fitted:
        """One set of cross-products holds every fold's terms, and each fold uses only its own."""
        plain, token, numbers = task.features, object(), len(task.features.layout.names)
        parts = [family.terms.only(family.chosen.max(axis=0)) for family in families]
        chosen = np.hstack([family.chosen for family in families])
        chosen = chosen[:, chosen.any(axis=0)]
        ends = numbers + np.cumsum([0, *map(len, parts)])

        def expand(block: Block) -> Block:
            out, values = np.empty((ends[-1], block.numbers.shape[1])), bases.values(block)
            out[:numbers] = block.numbers
            for part, start, stop in zip(parts, ends, ends[1:], strict=False):
                part.write(values, out[start:stop])
            return Block(out, block.codes)

        def block(batch: Batch) -> Block:
            if task.rows * ends[-1] > 1e7:  # a tall dictionary is made anew for each pass
                return expand(plain.block(batch))
            return batch.once(token, lambda batch: expand(plain.block(batch)))

        names = tuple(f"term {index}" for index in range(chosen.shape[1]))
        centre = expand(rows.block.take(np.arange(min(len(rows.weights), 200)))).numbers[numbers:].mean(axis=1)
        expanded = replace(
            task, features=Features(plain.layout.beside(Layout(names, names, (), centre)), block, plain.always)
        )

        def fit(fold: int) -> Solution:
            regression = Regression(expanded, fold, task.target.binary, self.cv)
            loadings = regression.standard_loadings().copy()
            loadings[numbers : ends[-1]][~chosen[fold]] = np.inf
            return regression.solve(loadings, Penalty(None))

        expanded.moments(self.cv)
        return _Expanded(task, LinearModel(expanded, task.each_fold(fit), task.target.binary, selects=False), expand)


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


def _dictionary(task: Task, rows: Rows, linear: LinearModel, knots: int) -> tuple[Bases, list[_Family]]:
    """Each fold also has its own lasso's index as a base, since a curve of many columns at once is no sum of pairs."""
    layout, folds = task.features.layout, task.folds.count
    bases = task.work.once(("bases", rows), lambda: Bases.of(rows.block, layout))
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
    return bases, families


def _admit(families: list[_Family], fold: int, bases: Floats, residual: Floats, most: int) -> float:
    """Let in the fold's strongest new terms, up to `most` in all, and return the largest t statistic among them."""
    passing = []
    for terms, offered, chosen, strengths, margin in families:
        open_, found = offered[fold] & ~chosen[fold], np.zeros(len(terms))
        if open_.any():
            found[open_] = terms.only(open_).strengths(bases, residual).round(8)
        strengths[fold] = np.maximum(strengths[fold], found)
        passing.append(np.where(found > max(np.sqrt(2 * np.log(max(offered[fold].sum(), 2))) + margin, 2), found, 0))
    every = np.concatenate(passing)
    room = max(most - sum(int(family.chosen[fold].sum()) for family in families), 0)
    every[np.argsort(-every, kind="stable")[room:]] = 0
    for family, admitted in zip(families, np.split(every, np.cumsum([len(part) for part in passing])), strict=False):
        family.chosen[fold] |= admitted > 0
    return float(every.max(initial=0))


def _mixed(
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


class _Expanded(Fitted):
    def __init__(self, task: Task, model: LinearModel, expand: Callable[[Block], Block]) -> None:
        super().__init__(task)
        self.model, self.expand, self.notes = model, expand, model.notes

    def predict(self, block: Block, models: Codes) -> Floats:
        return self.model.predict(self.expand(block), models)
