"""The lasso on the columns, their splines and their pairwise products."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmlframe.arrays import Codes, Floats, Mask
from dmlframe.batches import Batch, Block, Features, Layout
from dmlframe.errors import check_number
from dmlframe.learners.base import Learner
from dmlframe.learners.dictionary import Bases, Terms, curves_of, with_pairs
from dmlframe.learners.linear_model import LinearModel, Solution
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.regression import Penalty, Regression
from dmlframe.learners.rows import Rows, collect
from dmlframe.learners.task import Fitted, Task

_SAMPLE = 20_000  # rows that knots and screening look at
_MOST_PAIRED = 120  # bases whose every product is screened
_ROUNDS = 2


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
        if not task.features.layout.width:
            return fitted
        rows, targets = collect(task, _SAMPLE)
        knots = self.knots or int(np.clip(0.7 * task.rows ** (1 / 3), 5, 15)) // 2 * 2 + 1
        bases, values, curves = task.work.once(("dictionary", rows, knots), lambda: _dictionary(task, rows, knots))
        terms = with_pairs(curves, bases, np.arange(len(values))) if len(values) <= _MOST_PAIRED else curves
        chosen = np.zeros((task.folds.count, terms.count), bool)
        for _ in range(_ROUNDS):

            def screen(fold: int, fitted: Fitted = fitted) -> Floats:
                training = rows.training(task, fold)
                predicted = fitted.predict(rows.block.take(training), np.full(len(training), fold, np.int32))
                residual = rows.weights[training] * (targets[fold % len(targets), training] - predicted)
                return _strengths(terms, values.take(training, axis=1), residual)

            before = chosen.sum()
            for mask, strengths in zip(chosen, task.each_fold(screen), strict=True):
                _admit(mask, terms, strengths, self.terms)
            if chosen.sum() == before:
                break
            fitted = self._fit(task, bases, terms, chosen, values)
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


def _dictionary(task: Task, rows: Rows, knots: int) -> tuple[Bases, Floats, Terms]:
    bases = Bases.of(rows.block, task.features.layout)
    values = bases.values(rows.block)
    return bases, values, curves_of(bases, values, knots)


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
        squares, pairs = centred**2, tuple(terms.pairs)
        totals = np.append(totals, ((centred * residual) @ centred.T)[pairs])
        variances = np.append(variances, ((squares * squared) @ squares.T)[pairs])
    return np.abs(totals) / np.sqrt(variances + 1e-12 * squared.sum() + 1e-300)


def _admit(chosen: Mask, terms: Terms, strengths: Floats, most: int) -> None:
    """Let in the strongest terms. One strong curve brings all of its base's."""
    curves = len(terms.base)
    best = np.zeros(terms.base.max(initial=0) + 1)
    np.maximum.at(best, terms.base, strengths[:curves])
    strengths = np.append(best[terms.base], strengths[curves:])
    threshold = max(np.sqrt(2 * np.log(max(terms.count, 2))) - 0.7, 2.0)
    order = np.argsort(-strengths.round(8), kind="stable")
    fresh = order[(strengths[order] > threshold) & ~chosen[order]]
    chosen[fresh[: max(most - chosen.sum(), 0)]] = True


class _Expanded(Fitted):
    def __init__(self, task: Task, model: LinearModel, expand: object) -> None:
        super().__init__(task)
        self.model, self.expand, self.notes = model, expand, model.notes

    def predict(self, block: Block, models: Codes) -> Floats:
        return self.model.predict(self.expand(block), models)  # type: ignore[operator]
