"""A smooth surface in the few variables that adaptive splines found to be curved, where their corners fit badly."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Floats, Ints, spans
from dmlframe.core.batches import Block
from dmlframe.learners.adaptive import MOST_DISCRETE_VALUES, AdaptiveSplines, Spline
from dmlframe.learners.rows import Predictor, RowModel, Rows, fit_rows
from dmlframe.learners.task import ByValue, Fitted, Task
from dmlframe.learners.terms import LINE, Factor, Surface, Term, TermValues

_MOST_VARIABLES, _MOST_CENTRES, _MOST_ROWS = 4, 80, 8000
_CACHED_ROWS = 800  # whose kernels stay in the cache
_FEWEST_IN_A_CELL = 5  # rows
_LENGTH = 1.2  # of the kernel, in standard deviations, for three variables; it grows with the root of their number
_UNDERSMOOTHING = 0.4  # times the tuned penalty: shrinking both targets alike biases the effect, and noise does not
_RIDGES = np.geomspace(1e-4, 1e3, 29)


@dataclass(frozen=True, eq=False)
class Smoothed:
    """One fold's model: some of a spline's terms, and a kernel at each centre."""

    spline: Spline
    terms: list[Term]
    columns: list[int]
    centres: Floats
    coefs: Floats

    def __call__(self, block: Block) -> Floats:
        table, count = self.spline.table(block), len(self.terms)
        total, points = Surface(tuple(self.terms), self.coefs[:count]).values(table), table.columns[self.columns]
        for rows in spans(len(total), _CACHED_ROWS):
            total[rows] += self.coefs[count:] @ _kernel(self.centres, points[:, rows])
        return total.clip(*self.spline.reach)


@dataclass(frozen=True)
class KernelRidge(ByValue):
    """Ridge regression on a Matérn kernel, tuned by marginal likelihood. With no curves, or many, it is the splines."""

    splines: AdaptiveSplines

    def cross_fit(self, task: Task) -> Fitted:
        splines = task.fit(self.splines)
        assert isinstance(splines, RowModel)

        def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
            spline, training = splines.predictors[fold], training[:_MOST_ROWS]
            assert isinstance(spline, Spline)
            table = spline.table(rows.block.take(training))
            curved = _curved(spline, table)
            if not 0 < len(curved) <= _MOST_VARIABLES:
                return spline
            return _fit(spline, table, curved, target[training], rows.weights[training], task.may_be_saved)

        return fit_rows(replace(task, keep_models=True), train, self.splines.most)


def _variables(spline: Spline, term: Term) -> set[int]:
    origin, columns = spline.bases.origin, [factor.column for factor in term]
    mixed = [side for column in columns if column >= len(origin) for side in spline.mixes[column - len(origin)][:2]]
    return {int(origin[column]) for column in columns + mixed if column < len(origin)}


def _curved(spline: Spline, table: TermValues) -> set[int]:
    """The continuous variables in terms that are more than a line."""
    count = len(spline.bases.mean)
    bent = [
        term for term in spline.surface.terms[1:] if len(term) > 1 or term[0].shape != LINE or term[0].column >= count
    ]
    found = {variable for term in bent for variable in _variables(spline, term) if variable < count}
    return {variable for variable in found if len(np.unique(table.columns[variable, :500])) > MOST_DISCRETE_VALUES}


def _cell_means(points: Floats) -> Floats:
    """Centres that are nobody's row: the means of cells of several rows, each halved along its widest variable."""
    cells = [np.unique(points, axis=1)]  # one customer's many visits must not make a cell of their own
    while 2 * len(cells) <= _MOST_CENTRES and cells[0].shape[1] >= 2 * _FEWEST_IN_A_CELL:
        ordered = (cell[:, cell[cell.var(axis=1).round(9).argmax()].argsort(kind="stable")] for cell in cells)
        cells = [half for cell in ordered for half in np.split(cell, [cell.shape[1] // 2], axis=1)]
    return np.array([cell.mean(axis=1) for cell in cells]).T


def kernel_length(variables: int) -> float:
    return _LENGTH * (variables / 3) ** 0.5


def _kernel(centres: Floats, points: Floats) -> Floats:
    """(centres, points): the Matérn kernel of smoothness 3/2."""
    scale, distances = 1 / kernel_length(len(centres)), np.zeros((centres.shape[1], points.shape[1]))
    for centre, point in zip(centres * scale, points * scale, strict=True):
        apart = np.subtract.outer(centre, point)
        distances += np.square(apart, out=apart)
    np.sqrt(distances, out=distances)
    values = np.exp(np.negative(distances, out=apart), out=apart)
    distances += 1
    values *= distances
    return values


def _fit(spline: Spline, table: TermValues, curved: set[int], target: Floats, weights: Floats, saved: bool) -> Smoothed:
    """Put a kernel in place of the spline's terms in the `curved` variables. Lines and other terms have no penalty."""
    columns = [int(np.flatnonzero(spline.bases.origin == variable)[-1]) for variable in sorted(curved)]
    others = [term for term in spline.surface.terms if not term or _variables(spline, term) - curved]
    terms = others + [(Factor(column),) for column in columns]
    centres = _cell_means(table.columns[columns]) if saved else table.columns[columns, :_MOST_CENTRES]
    points, root, count, level = table.columns[columns], np.sqrt(weights / weights.mean()), len(terms), target.mean()
    whitener = np.linalg.inv(np.linalg.cholesky(_kernel(centres, centres) + 1e-5 * np.eye(centres.shape[1])))
    free, rest = table.of(terms) * root, np.empty((len(whitener) + 1, len(target)))
    for rows in spans(len(target), _CACHED_ROWS):
        np.multiply(whitener @ _kernel(centres, points[:, rows]), root[rows], out=rest[:-1, rows])
    rest[-1] = (target - level) * root
    gram = free @ free.T
    lines = np.linalg.solve(gram + np.diag(1e-9 * gram.diagonal() + 1e-12), free @ rest.T)
    parts = (rest[:, rows] - lines.T @ free[:, rows] for rows in spans(len(target), _CACHED_ROWS))
    products = np.sum([part @ part.T for part in parts], axis=0)
    sizes, axes = np.linalg.eigh(products[:-1, :-1])
    along, shrunk = products[-1, :-1] @ axes, sizes.clip(0) + _RIDGES[:, None]
    left = np.maximum(products[-1, -1] - (along**2 / shrunk).sum(axis=1), 1e-12 * products[-1, -1] + 1e-300)
    best = ((len(target) - count) * np.log(left) + np.log(shrunk / _RIDGES[:, None]).sum(axis=1)).argmin()
    slopes = axes @ (along / (sizes.clip(0) + _UNDERSMOOTHING * _RIDGES[best]))
    coefs = np.concatenate([lines[:, -1] - lines[:, :-1] @ slopes, slopes @ whitener])
    coefs[0] += level
    return Smoothed(spline, terms, columns, centres, coefs)
