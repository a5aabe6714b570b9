"""A penalised linear fit from cross-products: by the exact path, or by descent where that is the faster."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.memory import reserved
from dmlframe.core.moments import Moments, check_memory
from dmlframe.core.sparse import least_squares
from dmlframe.kernels import lasso
from dmlframe.kernels.descent import descend, tune_mixed
from dmlframe.kernels.gram import Gram
from dmlframe.kernels.lanes import padded
from dmlframe.learners.linear_model import Solution
from dmlframe.learners.task import Task

_SAME_ROWS = np.empty((0, 0), bool)
_TOGETHER = 40  # problems in one call, each of which passes over the blocks of all the others


@dataclass(frozen=True)
class Penalty:
    """λ·Σ (share·|loading·β| + (1 − share)/2·(loading·β)²), added to half the mean deviance."""

    value: float | None = 0.0  # None: choose by cross-validation
    share: float = 1.0
    count: int = 100
    unit: float = 1.0  # divides the squared term, so that a tuned mix does not depend on the target's units


UNPENALISED = Penalty()


def linear_fit(
    task: Task, mass: Floats, gram: Gram, column: int, chosen: Floats, penalty: Penalty, top: float
) -> tuple[Solution, float]:
    """A linear fit, and the top of its grid of penalties; a `top` of 0 is found from the data."""
    loadings, share = _padded(chosen, len(gram.spread)), penalty.share

    sparse = len(gram.source.starts) > 0

    def solve(penalty: Penalty, top: float) -> tuple[Solution, float]:
        if sparse:
            return _descend(gram, column, loadings, penalty, mass[-1], task.features.layout.width)
        return _solve(task, gram, _SAME_ROWS, np.array([column]), loadings, penalty, top, mass)[0]

    if penalty.value is None and (share < 1 or sparse):
        gram = gram if sparse else _with_room_to_tune(task, gram, share)
        top = top or solve(Penalty(np.inf), 0.0)[1] / max(share, 1e-3)
        # Ridge never reaches zero, so it starts far higher, and must still end low.
        grid = top * _falling(
            _span(task.rows, task.features.layout.width) * min(10 * max(share, 1e-3), 1), penalty.count
        )
        best = tune_mixed(gram, column, loadings, grid * share, grid * (1 - share) / penalty.unit, mass)
        penalty = replace(penalty, value=float(grid[best]))
    solution, entry = solve(penalty, top)
    return solution, top or entry


def _with_room_to_tune(task: Task, gram: Gram, share: float) -> Gram:
    """Refuse before the tuning what the last solve would refuse. Ridge also needs every column's products at once."""
    (slots, folds, size), layout = gram.parts.shape, task.features.layout
    needed = 8.0 * padded(1 + layout.width) * size * (3 if share > 0 else 3 + folds)
    check_memory(needed, task.work.memory_limit, layout)
    if share > 0 or slots == size:
        return gram
    return gram._replace(parts=np.empty((size, folds, size)), slot=np.append(np.full(size, -1), 0))


def plain_lasso(task: Task, penalty: Penalty, inner: int) -> list[Solution]:
    """Every fold's linear lasso on standardised columns. A narrow one takes a single call."""
    moments, first = task.moments(inner)
    count, features = task.folds.count, task.features
    factors = _padded(
        (~features.unpenalised).astype(float) if features.always else np.ones(moments.features),
        moments.source.squares.shape[2],
    )
    columns = first + np.arange(count) % task.target.count

    grams: dict[int, Gram] = {}  # one for each thread, since a wide design's takes milliseconds to page in

    def solve(folds: slice) -> list[tuple[Solution, float]]:
        thread = threading.get_ident()
        gram = grams[thread] = grams.get(thread) or moments.blank()
        return _solve(
            task, gram, task.folds.training[folds], columns[folds], factors, penalty, 0.0, np.empty(len(gram.sums))
        )

    parts = [slice(None)] if moments.features <= 32 else [slice(fold, fold + 1) for fold in range(count)]
    solutions = [solution for part in task.sample.each(solve, parts) for solution, _ in part]
    for solution in solutions:
        solution.coefs[0] += task.target.centre
    return solutions


def tuned_grid(rows: int, width: int, count: int) -> Floats:
    """The penalties that a lasso tries, as shares of the one at which its first column enters."""
    return _falling(_span(rows, width), count)


def each_lasso(cells: Floats, problems: Ints, factors: Floats, level: float) -> tuple[Floats, Mask]:
    """Lassos of separate problems, each from the products in one of `cells`, and whether each converged.

    A problem's penalty on a column is `level`, times its factor there, times the column's spread.
    """
    (count, width), size = factors.shape, cells.shape[-1]
    loadings, out = np.full((count, size), np.inf), np.zeros((count, size + 3))
    loadings[:, 0], loadings[:, 1 : 1 + width] = 0, factors
    fixed = np.array([level]), 1.0, 0.0, np.empty(2), padded(1 + width)
    for start in range(0, count, _TOGETHER):
        part = slice(start, start + _TOGETHER)
        gram = Moments.of_cells(own := cells[problems[part], None], width, np.inf).blank()
        lasso.solve(gram, np.eye(len(own), dtype=bool), np.full(len(own), 1 + width), loadings[part], *fixed, out[part])
    return out[:, : 1 + width], out[:, -1] > 0


def _solve(
    task: Task, gram: Gram, trainings: Mask, columns: Ints, factors: Floats, penalty: Penalty, top: float, mass: Floats
) -> list[tuple[Solution, float]]:
    """Each solution, and the penalty at which its first column enters."""
    layout, value, size = task.features.layout, penalty.value, len(factors)
    penalties, ridge = tuned_grid(task.rows, layout.width, penalty.count), 0.0
    if value is not None:
        penalties, top = np.array([float(value * penalty.share)]), 1.0
        ridge = mass[-1] * value * (1 - penalty.share) / penalty.unit if penalty.share < 1 else 0.0
    most = padded(1 + (layout.width if ridge else min(layout.width, task.rows)))
    # The paths of the inner folds seldom come near their full size, and memory that is not touched costs nothing.
    needed = 8.0 * most * (size + 2 * most) * (len(mass) / 4 if value is None else 1)
    check_memory(needed, task.work.memory_limit, layout)
    out = np.zeros((len(columns), size + 3))
    with reserved(2 * needed + gram.parts.nbytes, task.work.memory_limit):
        lasso.solve(gram, trainings, columns, factors[None], penalties, top, ridge, mass, most, out)
    return [
        (Solution(row[: 1 + layout.width], bool(optimal), chosen if value is None else value), entry)
        for row, (chosen, entry, optimal) in zip(out, out[:, size:].tolist(), strict=True)
    ]


def _descend(
    gram: Gram, column: int, loadings: Floats, penalty: Penalty, mass: float, width: int
) -> tuple[Solution, float]:
    """As `_solve`, for many levels. A path's cost grows as their cube, and a sweep's only as their number."""
    assert penalty.value is not None
    source, whole, work = gram.source, len(gram.sums) - 1, np.zeros((3, len(loadings)))
    coefs, pulls, usable = work[0], work[1:], np.isfinite(loadings) & np.isfinite(gram.spread)
    free = np.append(0, np.flatnonzero(usable & ((loadings == 0) | (penalty.value == 0))))
    coefs[free] = least_squares(source.starts, source.partners, source.nonzero[whole], free, column)
    descend(gram, whole, column, loadings, 0.0, 0.0, 0.0, 0, coefs, pulls)
    priced = usable & (loadings > 0)
    entry = np.abs((pulls[0] - coefs[0] * gram.sums[whole])[priced] / loadings[priced]).max(initial=0) / mass
    converged = True
    if 0 < penalty.value < np.inf:
        level, ridge = mass * penalty.value * penalty.share, mass * penalty.value * (1 - penalty.share) / penalty.unit
        converged = descend(gram, whole, column, loadings, level, ridge, 1e-9, 5000, coefs, pulls)[0]
        # Nearly collinear columns can leave descent crawling along a ridge where predictions no longer change.
        converged = converged or descend(gram, whole, column, loadings, level, ridge, 1e-5, 1, coefs, pulls)[0]
    return Solution(coefs[: 1 + width], converged, penalty.value), float(entry)


def _padded(loadings: Floats, size: int) -> Floats:
    """With the constant unpenalised, and the targets left out."""
    out = np.zeros(size)
    out[1 : 1 + len(loadings)], out[1 + len(loadings) :] = loadings, np.inf
    return out


def _span(rows: int, width: int) -> float:
    """The last penalty over the first, as in glmnet."""
    return 1e-4 if 0.8 * rows > width else 1e-2


@functools.cache
def _falling(span: float, count: int) -> Floats:
    return np.geomspace(1, span, count)
