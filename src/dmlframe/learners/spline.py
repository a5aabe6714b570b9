"""The lasso on the columns, their splines and their pairwise products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dmlframe.arrays import Codes, Floats, Mask
from dmlframe.batches import Batch, Block, Features, Layout
from dmlframe.errors import check_number
from dmlframe.learners.base import Learner
from dmlframe.learners.dictionary import Bases, Terms, curves_of, pairs_of
from dmlframe.learners.linear_model import LinearModel, Solution, index_of
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.regression import Penalty, Regression
from dmlframe.learners.rows import Rows, collect
from dmlframe.learners.task import Fitted, Task

_SAMPLE, _SAMPLE_VALUES = 20_000, 500_000  # the most rows, and values, that knots and screening look at
_MOST_PAIRED = 150  # bases whose every product is screened
_ROUNDS = 2
_MASKING = 5  # a term with a t statistic past this may hide others, so the rest are screened again


@dataclass(eq=False)
class SplineLasso(Learner):
    """A cross-validated lasso on the columns, their squares, cubes and linear splines, and their pairwise products.

    Each training set screens the terms against what a lasso leaves unexplained, which bounds the dictionary.

    Attributes:
        knots: For each column, at quantiles. By default 5 to 15, growing with the rows.
        terms: The most nonlinear terms that a training set lets in.
        cv: Inner folds.
    """

    name = "spline_lasso"

    knots: int | None = None
    terms: int = 150
    cv: int = 10

    def check(self) -> None:
        check_number("knots", self.knots, 1, 100, whole=True, optional=True)
        check_number("terms", self.terms, 1, whole=True)
        check_number("cv", self.cv, 2, 100, whole=True)

    @property
    def inner_folds(self) -> int:
        return self.cv

    def cross_fit(self, task: Task) -> Fitted:
        fitted = task.fit(Lasso(cv=self.cv))
        assert isinstance(fitted, LinearModel)
        if not task.features.layout.width:
            return fitted
        rows, targets = collect(task, int(np.clip(_SAMPLE_VALUES / task.features.layout.width, 2000, _SAMPLE)))
        knots = self.knots or int(np.clip(0.7 * task.rows ** (1 / 3), 5, 15)) // 2 * 2 + 1
        bases, values, terms, offered = _dictionary(task, rows, fitted, knots)
        chosen = np.zeros_like(offered)
        for _ in range(_ROUNDS):

            def screen(fold: int, fitted: Fitted = fitted) -> float:
                training, own = rows.training(task, fold), terms.only(offered[fold])
                predicted = fitted.predict(rows.block.take(training), np.full(len(training), fold, np.int32))
                residual = rows.weights[training] * (targets[fold % len(targets), training] - predicted)
                strengths = _strengths(own, values.take(training, axis=1), residual)
                chosen[fold, offered[fold]] = _admit(chosen[fold, offered[fold]], own, strengths, self.terms)
                return strengths.max(initial=0)

            before = chosen.sum()
            strongest = max(task.each_fold(screen))
            if chosen.sum() == before:
                break
            fitted = self._fit(task, bases, terms, chosen, values)
            if strongest < _MASKING:
                break
        return fitted

    def _fit(self, task: Task, bases: Bases, terms: Terms, chosen: Mask, sample: Floats) -> Fitted:
        """One set of cross-products holds every fold's terms, and each fold uses only its own."""
        anywhere, plain, token = chosen.any(axis=0), task.features, object()
        terms, chosen = terms.only(anywhere), chosen[:, anywhere]
        names = tuple(f"term {index}" for index in range(terms.count))
        layout = plain.layout.beside(Layout(names, names, (), terms.values(sample[:, :500]).mean(axis=1)))
        numbers = len(plain.layout.names)

        def expand(block: Block) -> Block:
            out = np.empty((numbers + terms.count, block.numbers.shape[1]))
            out[:numbers] = block.numbers
            terms.values(bases.values(block), out[numbers:])
            return Block(out, block.codes)

        def block(batch: Batch) -> Block:
            kept = task.rows * terms.count < 1e7  # a tall dictionary is made anew for each pass
            return batch.once(token, lambda batch: expand(plain.block(batch))) if kept else expand(plain.block(batch))

        expanded = replace(task, features=Features(layout, block, plain.always))

        def fit(fold: int) -> Solution:
            regression = Regression(expanded, fold, task.target.binary, self.cv)
            loadings = regression.standard_loadings().copy()
            loadings[numbers : numbers + terms.count][~chosen[fold]] = np.inf
            return regression.solve(loadings, Penalty(None))

        expanded.moments(self.cv)
        return _Expanded(task, LinearModel(expanded, task.each_fold(fit), task.target.binary, selects=False), expand)


def _dictionary(task: Task, rows: Rows, linear: LinearModel, knots: int) -> tuple[Bases, Floats, Terms, Mask]:
    """The bases, their values in `rows`, every term, and which of those each fold may choose from.

    Each fold also has its own lasso's index as a base, since a curve of many columns at once is no sum of pairs.
    """
    layout, folds = task.features.layout, task.folds.count
    plain = task.work.once(("bases", rows), lambda: Bases.of(rows.block, layout))
    raw = np.array([index_of(layout, rows.block, coefs) for coefs in linear.coefs])
    mixed = ((linear.coefs[:, 1:] != 0).sum(axis=1) > 1) & (np.ptp(raw, axis=1) > 0)
    scaled = linear.coefs.copy()
    scaled[:, 0] -= raw.mean(axis=1)
    scaled *= np.divide(1, raw.std(axis=1), out=np.zeros(folds), where=mixed)[:, None]
    count = len(plain.origin)
    bases = replace(
        plain,
        origin=np.append(plain.origin, np.full(folds, -1)),
        indices=lambda block: np.array([index_of(layout, block, coefs) for coefs in scaled]),
    )
    values, scores = bases.values(rows.block), len(plain.mean) + np.arange(len(plain.scored))

    paired = np.ones((folds, count), bool)
    if count > _MOST_PAIRED:  # then only among the variables that the fold's lasso leans on most
        sizes = np.abs(linear.coefs[:, 1:])
        sizes[:, : len(plain.mean)] *= np.where(np.isfinite(plain.spread), plain.spread, 0)
        sizes = np.maximum.reduceat(sizes, np.append(np.arange(len(plain.mean)), layout.first - 1), axis=1)[
            :, plain.origin
        ]
        paired = sizes > np.sort(sizes, axis=1)[:, [-_MOST_PAIRED // 5]]
    curves = curves_of(values, knots, np.isin(np.arange(len(values)), scores))
    terms = replace(curves, pairs=pairs_of(bases, np.flatnonzero(paired.any(axis=0))))
    own = np.column_stack([np.ones((folds, count), bool), np.eye(folds, dtype=bool)])
    return bases, values, terms, np.column_stack([own[:, terms.base], paired[:, terms.pairs].all(axis=1)])


def _strengths(terms: Terms, bases: Floats, residual: Floats) -> Floats:
    """For each term, the robust t statistic of its covariance with the residual; a curve is first freed of its base."""
    centred, squared = bases - bases.mean(axis=1, keepdims=True), residual**2
    curves = replace(terms, pairs=terms.pairs[:, :0]).values(bases)
    curves -= curves.mean(axis=1, keepdims=True)
    own = centred[terms.base]
    slopes = np.einsum("ti,ti->t", curves, own) / np.maximum(np.einsum("ti,ti->t", own, own), 1e-300)
    curves -= (slopes * (terms.power != 1))[:, None] * own
    totals, variances = curves @ residual, np.square(curves, out=curves) @ squared
    if terms.pairs.size:
        used, places = np.unique(terms.pairs, return_inverse=True)
        centred, pairs = centred[used], tuple(places.reshape(2, -1))
        squares = centred**2
        totals = np.append(totals, ((centred * residual) @ centred.T)[pairs])
        variances = np.append(variances, ((squares * squared) @ squares.T)[pairs])
    return np.abs(totals) / np.sqrt(variances + 1e-12 * squared.sum() + 1e-300)


def _admit(chosen: Mask, terms: Terms, strengths: Floats, most: int) -> Mask:
    """Let in the strongest terms. One strong curve brings all of its base's."""
    curves = len(terms.base)
    best = np.zeros(terms.base.max(initial=0) + 1)
    np.maximum.at(best, terms.base, strengths[:curves])
    strengths = np.append(best[terms.base], strengths[curves:])
    threshold = max(np.sqrt(2 * np.log(max(terms.count, 2))) - 0.7, 2.0)
    order = np.argsort(-strengths.round(8), kind="stable")
    fresh = order[(strengths[order] > threshold) & ~chosen[order]]
    chosen[fresh[: max(most - chosen.sum(), 0)]] = True
    return chosen


class _Expanded(Fitted):
    def __init__(self, task: Task, model: LinearModel, expand: Callable[[Block], Block]) -> None:
        super().__init__(task)
        self.model, self.expand, self.notes = model, expand, model.notes

    def predict(self, block: Block, models: Codes) -> Floats:
        return self.model.predict(self.expand(block), models)
