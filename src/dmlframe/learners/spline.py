"""The lasso on the columns, their splines and their pairwise products."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.core.batches import Batch, Block, Features, Layout
from dmlframe.core.errors import check_number
from dmlframe.core.pieces import never_held, pieces
from dmlframe.core.workers import SERIAL, cached
from dmlframe.learners.base import Learner
from dmlframe.learners.dictionary import Dictionary
from dmlframe.learners.linear_model import LinearModel, Solution, expit, index_of
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.regression import Regression
from dmlframe.learners.rows import Rows, check_rows, collect
from dmlframe.learners.solver import Penalty
from dmlframe.learners.spline_screening import Screening
from dmlframe.learners.stack import with_held_out_rows
from dmlframe.learners.task import ByValue, Fitted, Task

_SAMPLE, _SAMPLE_VALUES = 20_000, 500_000  # the most rows, and values, that knots and screening look at
_ROUNDS = 3
_WORTH_HOLDING, _ROWS_AT_ONCE = 5_000_000, 5000  # the terms' values; past that, they are made anew for each pass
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
        screening = Screening(task, rows, targets, linear, knots)
        for _ in range(_ROUNDS):
            if not screening.admit(targets - _every_prediction(fitted, rows.block), self.terms):
                break
            fitted = self._fit(task, *screening.admitted(), rows)
            if not screening.may_find_more:
                break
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
    """Every fold's prediction for every row, as (folds, rows)."""
    if isinstance(fitted, Expanded):
        dictionary, layout, every = fitted.active
        block = _expanded(dictionary, block)
    else:
        assert isinstance(fitted, LinearModel)
        layout, every = fitted.task.features.layout, fitted.coefs
    indices = np.hstack([[index_of(layout, piece, coefs) for coefs in every] for _, piece in pieces(block)])
    return expit(indices) if fitted.task.target.binary else indices


def _sample(task: Task) -> tuple[Rows, Floats]:
    """The rows that knots and screening look at, with their targets."""
    return collect(task, int(np.clip(_SAMPLE_VALUES / task.features.layout.width, 2000, _SAMPLE)))


def _held_out_losses(fitted: Fitted, rows: Rows, targets: Floats) -> Floats:
    """Each row's weighted squared error or, for a 0/1 target, log loss, under the model that did not see it."""
    models, observed = rows.held_out(fitted.task, targets)
    errors = observed - fitted.predict(rows.block, models)
    return rows.weights * (-np.log1p(-np.abs(errors)) if fitted.task.target.binary else errors**2)


class Expanded(Fitted):
    """A linear model on the columns and the terms of a dictionary. `chosen` marks each fold's own terms."""

    flattened = False  # whether it was trained on terms with limits

    def __init__(self, task: Task, model: LinearModel, dictionary: Dictionary, chosen: Mask) -> None:
        super().__init__(task)
        self.model, self.dictionary, self.chosen, self.notes = model, dictionary, chosen, model.notes

    @cached
    def active(self) -> tuple[Dictionary, Layout, Floats]:
        """The terms that have a coefficient in some fold, with their layout and coefficients. Most have none."""
        plain, coefs = self.task.features.layout, self.model.coefs
        terms = 1 + len(plain.names) + np.arange(len(self.dictionary))
        kept = np.count_nonzero(coefs[:, terms], axis=0) > 0
        layout = _beside_terms(plain, self.model.task.features.layout.centre[terms[kept] - 1])
        return self.dictionary.only(kept), layout, np.ascontiguousarray(np.delete(coefs, terms[~kept], axis=1))

    def predict(self, block: Block, models: Codes) -> Floats:
        dictionary, layout, coefs = self.active
        index = index_of(layout, _expanded(dictionary, block), coefs, models)
        return expit(index) if self.model.logistic else index
