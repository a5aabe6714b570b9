"""The lasso on the columns, their splines and their pairwise products."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.core.batches import Batch, Block, Features, Layout
from dmlframe.core.errors import check_number
from dmlframe.core.pieces import never_held, pieces
from dmlframe.core.workers import SERIAL, cached
from dmlframe.learners.base import Learner
from dmlframe.learners.dictionary import Bases, Curves, Dictionary, Products
from dmlframe.learners.linear_model import LinearModel, Solution, expit, index_of
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.regression import Regression
from dmlframe.learners.rows import Rows, check_rows, collect
from dmlframe.learners.solver import Penalty
from dmlframe.learners.stack import with_held_out_rows
from dmlframe.learners.task import ByValue, Fitted, Task

_SAMPLE, _SAMPLE_VALUES = 20_000, 500_000  # the most rows, and values, that knots and screening look at
_IN_PAIRS, _IN_TRIPLES = 150, 14  # up to so many bases, every product is screened
_ROUNDS = 3
_WORTH_HOLDING, _ROWS_AT_ONCE = 5_000_000, 5000  # the terms' values; past that, they are made anew for each pass
_STRONG = 4.5  # a term with a t statistic past this may hide others, so the rest are screened again
_MOST_MIXED = 3  # pairs of columns for which a fold tries curved interactions
_TAIL_ROWS = 5  # a term's most extreme rows, which are too few to support it
_USUAL = 6  # a tail is predicted well if its mean loss is within so many times that of the other rows
_DECISIVE = 2  # or if flat terms would multiply its loss by so much; a smaller win on a row or two may be luck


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
        rows, targets = _sample(task)
        knots = self.knots or int(np.clip(0.7 * task.rows ** (1 / 3), 5, 15)) // 2 * 2 + 1
        bases, families = _dictionary(task, rows, linear, knots)
        values = bases.values(rows.block)
        strongest: list[float] = [np.inf] * task.folds.count
        tried: list[set[tuple[int, ...]]] = [set() for _ in strongest]
        # Counting a cluster's equal rows one by one would let every term through the screen.
        used = task.folds.training[:, rows.fold_block] & (rows.independent(targets[0]) if task.work.clustered else True)
        for round_ in range(_ROUNDS):
            if round_ and (mixed := _mixed(families, bases, strongest, tried)):
                first, bases = len(values), replace(bases, mixed=(*bases.mixed, *mixed))
                values = bases.values(rows.block)
                curves = Curves.of(values, first, knots, np.arange(3 * len(mixed)) % 3 == 2)
                families.append(
                    _Family.of(curves, np.array(list(mixed.values())).T[:, (curves.base - first) // 3], -0.3)
                )
            going = np.array(strongest) >= _STRONG
            if not going.any():
                break
            residuals = used * rows.weights * (targets - _every_prediction(fitted, rows.block))
            found = [family.screen(task, values, residuals, used, going) for family in families]
            for fold, room in enumerate(np.minimum(self.terms, used.sum(axis=1) // 3).tolist()):
                strongest[fold] = _admit(families, fold, [each[fold] for each in found], room)
            if not any(strongest):
                break
            parts = [family.terms.only(family.chosen.max(axis=0)) for family in families]
            chosen = np.hstack([family.chosen for family in families])
            fitted = self._fit(task, Dictionary(bases, parts), chosen[:, chosen.any(axis=0)], rows)
        return fitted

    def _fit(self, task: Task, dictionary: Dictionary, chosen: Mask, rows: Rows) -> Expanded:
        """Each fold's lasso, on the columns and the terms `chosen` for it."""
        numbers = len(task.features.layout.names)
        end = numbers + len(dictionary)
        for batch in (task.sample.resident or ())[:1]:
            check_rows(task, task.rows, 16.0 * end * batch.size, "Use learner='lasso'")
        centre = dictionary.expand(rows.block.take(np.arange(min(len(rows.weights), 200)))).numbers[numbers:].mean(1)

        def linear(fold: int) -> Solution:
            """One set of cross-products holds every fold's terms."""
            regression = Regression(expanded, fold, inner=self.cv)
            loadings = regression.standard_loadings().copy()
            loadings[numbers:end][~chosen[fold]] = np.inf
            return regression.solve(loadings, Penalty(None))

        def logistic(fold: int) -> Solution:
            """Each Newton step sums the products anew, so the other folds' terms are left out of them."""
            with _with_terms(task.alone(fold), dictionary.only(chosen[fold]), centre[chosen[fold]]) as own:
                regression = Regression(own, 0, logistic=True, inner=self.cv)
                solution = regression.solve(regression.standard_loadings(), Penalty(None))
            coefs = np.zeros(1 + expanded.features.layout.width)
            coefs[np.delete(np.arange(len(coefs)), 1 + numbers + np.flatnonzero(~chosen[fold]))] = solution.coefs
            return solution._replace(coefs=coefs)

        with _with_terms(task, dictionary, centre) as expanded:
            if not task.target.binary:
                expanded.moments(self.cv)
            solutions = task.each_fold(logistic if task.target.binary else linear)
        model = LinearModel(expanded, solutions, task.target.binary, selects=False)
        fitted = Expanded(task, model, dictionary, chosen)
        fitted.flattened = dictionary.limits is not None
        return fitted


@dataclass(frozen=True)
class GuardedSplineLasso(ByValue):
    """The spline lasso, with its powers and products held flat in a long tail unless they predict that tail.

    A cube fitted to a skewed column can miss one held-out row by more than all the others together. Yet a true square
    has to be followed to its last row, or it confounds. The held-out errors in the tail tell the two apart.
    """

    def cross_fit(self, task: Task) -> Fitted:
        free = task.fit(SplineLasso())
        if not isinstance(free, Expanded):
            return free
        rows, targets = _sample(task)
        dictionary, crossed = free.dictionary, with_held_out_rows(task)
        limits, tail = dictionary.reach(rows.block, min(_TAIL_ROWS, len(rows.weights) // 10))

        def flattened() -> Expanded:
            return SplineLasso()._fit(task, replace(dictionary, limits=limits), free.chosen, rows)

        if crossed is not task:  # one model for all the rows follows the choice that folds made
            tested = crossed.fit(self)
            if isinstance(tested, Expanded) and tested.flattened:
                return flattened()
        elif tail.any() and not tail.all():
            losses = _held_out_losses(free, rows, targets)
            if losses[tail].mean() > _USUAL * losses[~tail].mean():
                flat = flattened()
                if _held_out_losses(flat, rows, targets)[tail].sum() < _DECISIVE * losses[tail].sum():
                    return flat
        if task.arm is None:
            return free
        # The other arms' rows may lie further out still, where nothing has tested this model.
        return Expanded(task, free.model, replace(dictionary, limits=dictionary.reach(rows.block, 0)[0]), free.chosen)


@contextmanager
def _with_terms(task: Task, dictionary: Dictionary, centre: Floats) -> Iterator[Task]:
    """The task with the terms after its numbers. A logistic fit makes many passes, so it may hold them to the end."""
    plain, token = task.features, object()
    values = task.rows * (len(plain.layout.names) + len(dictionary))

    def block(batch: Batch) -> Block:
        if task.target.binary and values <= min(_WORTH_HOLDING, task.work.memory_limit / 32):
            return batch.once(token, lambda batch: dictionary.expand(plain.block(batch)))
        return _expanded(dictionary, plain.block(batch))

    yield replace(task, features=Features(_beside_terms(plain.layout, centre), block, plain.always))
    for batch in task.sample.resident or ():
        batch.memo.pop(token, None)


def _beside_terms(layout: Layout, centre: Floats) -> Layout:
    names = tuple(f"term {index}" for index in range(len(centre)))
    return layout.beside(Layout(names, names, (), centre))


def _expanded(dictionary: Dictionary, block: Block) -> Block:
    """The block with the terms after its numbers, made a piece at a time for whoever reads it."""
    if (size := block.codes.shape[1]) <= _ROWS_AT_ONCE:
        return dictionary.expand(block)

    def make(rows: slice | Ints) -> Floats:
        some = np.arange(*rows.indices(size)) if isinstance(rows, slice) else rows
        return dictionary.expand(block.take(some)).numbers

    return never_held(make, (len(dictionary.bases.mean) + len(dictionary), size), SERIAL, block.codes, _ROWS_AT_ONCE)


def _every_prediction(fitted: Fitted, block: Block) -> Floats:
    """(folds, rows)."""
    if isinstance(fitted, Expanded):
        dictionary, layout, every = fitted.active
        block = _expanded(dictionary, block)
    else:
        assert isinstance(fitted, LinearModel)
        layout, every = fitted.task.features.layout, fitted.coefs
    indices = np.hstack([[index_of(layout, piece, coefs) for coefs in every] for _, piece in pieces(block)])
    return expit(indices) if fitted.task.target.binary else indices


def _sample(task: Task) -> tuple[Rows, Floats]:
    return collect(task, int(np.clip(_SAMPLE_VALUES / task.features.layout.width, 2000, _SAMPLE)))


def _held_out_losses(fitted: Fitted, rows: Rows, targets: Floats) -> Floats:
    """Each row's weighted squared error or, for a 0/1 target, log loss, under the model that did not see it."""
    models = rows.fold_block if fitted.task.folds.count > 1 else np.zeros_like(rows.fold_block)
    errors = targets[models % len(targets), np.arange(len(models))] - fitted.predict(rows.block, models)
    return rows.weights * (-np.log1p(-np.abs(errors)) if fitted.task.target.binary else errors**2)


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


class Expanded(Fitted):
    flattened = False  # whether it was trained on terms with limits

    def __init__(self, task: Task, model: LinearModel, dictionary: Dictionary, chosen: Mask) -> None:
        super().__init__(task)
        self.model, self.dictionary, self.chosen, self.notes = model, dictionary, chosen, model.notes

    @cached
    def active(self) -> tuple[Dictionary, Layout, Floats]:
        """The terms that have a coefficient in some fold, with their layout and coefficients. Most have none."""
        plain, coefs = self.task.features.layout, self.model.coefs
        terms = 1 + len(plain.names) + np.arange(len(self.dictionary))
        kept = coefs[:, terms].any(axis=0)
        layout = _beside_terms(plain, self.model.task.features.layout.centre[terms[kept] - 1])
        return self.dictionary.only(kept), layout, np.ascontiguousarray(np.delete(coefs, terms[~kept], axis=1))

    def predict(self, block: Block, models: Codes) -> Floats:
        dictionary, layout, coefs = self.active
        index = index_of(layout, _expanded(dictionary, block), coefs, models)
        return expit(index) if self.model.logistic else index
