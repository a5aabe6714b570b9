"""The confounding that the learners left, which `vcov="auto"` allows for.

A partially linear estimate is biased by the mean of (m − m̂)(g − ĝ). One row's two residuals cannot show that product,
since they also hold the effect. But if one row's treatment residual predicts the outcome residual of *other* rows
like it, both learners missed the same thing there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.core.batches import Batch, Target
from dmlframe.core.memory import hand_back
from dmlframe.equations.base import Context
from dmlframe.equations.shrinkage import is_crowded
from dmlframe.inference.scores import Noise, Solution, inverse, is_singular
from dmlframe.learners.rows import Rows, collect
from dmlframe.learners.task import Fitted, Task

FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 150, 60_000, 2_000_000  # that are put in cells
# Times as many beside curves, which are slow anyway. A small sample cannot show a bias that a million rows would feel.
_MORE_FOR_CURVES = 17, 3
_LINES = ("lasso", "plugin_lasso")
_CELL_ROWS = 20
_COLUMNS, _SCREENING_ROWS = 6, 2000  # the controls that make the grids, and the rows that choose them
PARTS = 10  # `Rows.inner`
_AT_ONCE = 50_000  # rows times grids that are summed together
# Evidence counts for nothing up to this z statistic. Its weight then rises to 2, since it sees about half of an error.
_CHANCE, _MOST_WEIGHT = 2.2, 2.0
_UNRELATED = 0.3  # predictions less correlated than this say little about each other's errors
_WIDE = 0.1  # controls for each row
NOTED = 3.0  # standard errors; at 2, about half of the warnings were false alarms
_NOTE = (
    "The learners missed some of what moves both the treatment and the outcome. The interval allows for that bias, "
    "and is over three times as wide for it. A more flexible learner, or controls in a better form, would narrow it."
)


def error_correlations(context: Context, outcome: Fitted, treatments: Sequence[Fitted]) -> list[float]:
    """For each treatment, the correlation between its residual and the model's error that the learners caused.

    It has no units and is rounded, so that residuals can carry it as text.
    """
    fits = [outcome, *treatments]

    def values(batch: Batch) -> Floats:
        residuals = [fit.unscaled_residual(batch) for fit in fits]
        return np.array([*residuals, *_predictions(fits, batch)])

    return _correlations(context, fits, values, holds_effects=True)


def arm_correlations(
    context: Context, outcomes: Sequence[Fitted], propensity: Fitted, noise: Callable[[Batch], Noise]
) -> list[float]:
    """`error_correlations` for an average effect, where the arms' weights stand for the treatment's residual."""
    fits = [outcomes[0], propensity]

    def values(batch: Batch) -> Floats:
        representer, residual = noise(batch)
        return np.array([residual, *representer, *_predictions(fits, batch)])

    # The residual is zero outside the arms that have a model, which dilutes its mean by their share.
    share = sum(fit.task.rows for fit in outcomes) / context.design.rows
    return [each / share for each in _correlations(context, fits, values, holds_effects=False)]


def widened(solution: Solution, squares: float, correlations: Sequence[float]) -> tuple[Solution, str | None]:
    """With the squared bias added, and a note if that rules. `squares` sums the outcome's squared residuals."""
    if not any(correlations):
        return solution, None
    root, sizes = solution.root, solution.root.sums.noise
    if sizes is None:
        sizes, squares = root.sums.squares, max(squares - float(root.estimate @ root.sums.moment), 0.0)
    bias = root.bread @ (np.array(correlations) * np.sqrt(squares * sizes.diagonal()))
    note = _NOTE if (np.abs(bias) > NOTED * solution.std_error).any() else None
    return solution._replace(covariance=solution.covariance + np.outer(bias, bias), bias=bias), note


def _predictions(fits: Sequence[Fitted], batch: Batch) -> list[Floats]:
    return [fit.held_out(batch) - fit.task.target.centre for fit in fits]


def _correlations(
    context: Context, fits: Sequence[Fitted], values: Callable[[Batch], Floats], holds_effects: bool
) -> list[float]:
    """`values` gives the residuals of the outcome and of each treatment, and then the predictions of each."""
    count = len(fits) - 1
    task, nothing = context.task("y", Target("residuals", values, 0.0, count=2 + 2 * count)), [0.0] * count
    width, linear = context.plain.controls.layout.width, context.learners.y.linear and context.learners.d.linear
    learned = context.propensity is None and task.folds.count > 1 and width > 0
    if (
        not learned
        or context.design.schema.roles.z
        or context.score == "iv_type"
        or (linear and not is_crowded(task.features.layout.width, task.units))
    ):
        return nothing
    curved, wide = not linear, is_wide(width, task.rows)

    def summarise(batch: Batch) -> tuple[float, Floats, Floats]:
        weighted = (found := values(batch)) * batch.weights
        return float(batch.weights.sum()), weighted.sum(axis=1), weighted @ found.T

    jobs: list[Any] = [partial(task.sample.reduce, summarise)]
    bent = curved and all(
        not fit.members or any(e.weight and e.label not in _LINES for e in fit.members) for fit in fits
    )
    if (curved or wide) and task.rows >= FEWEST_ROWS:
        jobs.append(partial(_sample, replace(task, features=context.plain.controls), bent))
    (mass, sums, products), *sampled = task.sample.sharing_passes(*jobs)
    own, less_effects = slice(1, 1 + count), np.eye(1 + count)
    if is_singular(products[own, own]):
        return nothing
    if holds_effects:
        less_effects[0, 1:] = -inverse(products[own, own]) @ products[own, 0]
    change = np.kron(np.eye(2), less_effects)  # the outcome's residual becomes the model's error, and its fit ĝ
    covariances = change @ (products / mass - np.outer(sums, sums) / mass**2) @ change.T
    scales = products.diagonal().reshape(2, -1).sum(axis=0) / mass
    if not (covariances.diagonal()[: 1 + count] > 1e-14 * scales).all():  # such residuals are only rounding
        return nothing

    for rows, found in sampled:
        found -= (found @ rows.weights / rows.weights.sum())[:, None]
        for residual_or_fit in found.reshape(2, 1 + count, -1):
            residual_or_fit[0] = less_effects[0] @ residual_or_fit
        hand_back(task.rows)

    def correlation(place: int) -> float:
        four = [0, place, 1 + count, 1 + count + place]
        shared = float(from_shrinkage(covariances[np.ix_(four, four)]))
        for rows, found in sampled:
            centred = found if count == 1 else found[four]
            # A sample's noise is large beside the standard error of all the rows, so it must show more.
            chance = _CHANCE + 0.6 * math.log(task.rows / len(rows.weights))
            shared = max(shared, _from_lines(rows, centred, chance) if wide else 0.0, key=abs)
            if curved:
                columns = [*rows.block.numbers, *rows.block.codes]
                shared += from_cells(columns, rows.weights, rows.inner, centred, chance)
        return round(shared / math.sqrt(covariances[0, 0] * covariances[place, place]), 5) + 0.0

    return [correlation(place) for place in range(1, 1 + count)]


def is_wide(width: int, rows: int) -> bool:
    """Whether to look for many weak controls."""
    return width >= _WIDE * rows and rows >= FEWEST_ROWS


def from_shrinkage(covariances: Floats) -> Floats:
    """The errors' covariance, from the covariances of the two residuals and the two predictions.

    If m̂ and ĝ hold the shares a and b of signals with covariance c, then each residual has (1 − a)·b·c or (1 − b)·a·c
    with the other's prediction, and the predictions have a·b·c. The errors' (1 − a)(1 − b)·c follows.
    """
    both = covariances[2, 3]
    # Rounding can leave a constant prediction a variance just below zero.
    floor = (
        _UNRELATED**2 * np.abs(covariances[2, 2] * covariances[3, 3]) + 1e-20 * covariances[0, 0] * covariances[1, 1]
    )
    return covariances[1, 2] * covariances[0, 3] * both / np.maximum(both**2, floor)


def _sample(task: Task, bent: bool) -> tuple[Rows, Floats]:
    more_rows, more_values = _MORE_FOR_CURVES if bent else (1, 1)
    most = min(more_values * _MOST_VALUES, task.work.memory_limit / 50) / len(task.features.layout.sources)
    # With a memo of its own, one outcome's sample is freed before the next is drawn.
    alone = replace(task, work=replace(task.work, memo={}, max_train_rows=None))
    hand_back(task.rows)
    return collect(alone, int(np.clip(most, FEWEST_ROWS, more_rows * _MOST_ROWS)))


def _trusted(covariance: float, z: float, chance: float) -> float:
    return covariance * min(max(z - chance, 0.0), _MOST_WEIGHT)


def _from_lines(rows: Rows, values: Floats, chance: float) -> float:
    """The errors' covariance along a sum of all the controls, each weighted by its slope on the treatment's residual.

    It finds many weak controls, none of which a lasso would keep. The outcome has no say in the sum, so z is normal.
    """
    weights, numbers, (error, residual) = rows.weights, rows.block.numbers, values[:2]
    numbers = numbers[np.ptp(numbers, axis=1) > 0]
    numbers -= np.average(numbers, axis=1, weights=weights)[:, None]
    line = (numbers @ (weights * residual) / (numbers**2 @ weights)) @ numbers
    for codes in rows.block.codes:
        line += np.bincount(codes, weights * residual)[codes] / np.bincount(codes, weights)[codes]
    size, shared = weights @ residual**2, weights @ (line * residual)
    line -= shared / size * residual
    scores = np.bincount(np.unique(rows.clusters, return_inverse=True)[1], weights * line * error)
    left = weights @ line**2
    if not left > 1e-9 * size:
        return 0.0
    z = abs(scores.sum()) / math.sqrt(scores @ scores + 1e-300)
    return _trusted(float(shared * scores.sum() / left / weights.sum()), z, chance)


def from_cells(
    columns: Floats | Sequence[np.ndarray], weights: Floats, inner: Codes, values: Floats, chance: float = _CHANCE
) -> float:
    """The errors' covariance, summed over grids on one or two controls, of which no two share a control.

    `values` holds the two residuals and the two predictions, centred, and `inner` each row's inner fold.
    """
    ranks = _ranks(np.array([column[:_SCREENING_ROWS] for column in columns], float))
    chosen, side = _confounders(ranks, values[2:, :_SCREENING_ROWS]), math.sqrt(len(weights) / _CELL_ROWS)
    # A column and a few grids at a time, so that a large sample is not held many times over.
    ranked = [ranks[chosen]] if len(weights) <= _SCREENING_ROWS else (_ranks(columns[at][None]) for at in chosen)
    binned = [(_bins(each, side), _bins(each, min(4 * side, side**2))) for each in ranked]
    coarse, fine = (np.concatenate(each) for each in zip(*binned, strict=True))
    del binned
    hand_back(len(weights))
    pairs = [*itertools.combinations(range(len(chosen)), 2), *((a, a) for a in range(len(chosen)))]
    first, second = np.array(pairs)[: -len(chosen)].T
    levels = np.int64(coarse.max()) + 1
    weighted = [weights, *(values[:2] if (weights == 1).all() else values[:2] * weights)]
    step = max(_AT_ONCE // len(weights), 1)
    grids = itertools.chain(
        (
            coarse[first[at : at + step]].astype(np.int64) * levels + coarse[second[at : at + step]]
            for at in range(0, len(first), step)
        ),
        (fine[at : at + step].astype(np.int64) for at in range(0, len(fine), step)),
    )
    found = list(itertools.chain.from_iterable(map(partial(_between_rows, inner=inner, weighted=weighted), grids)))
    total, used = 0.0, set[int]()
    for pair, (covariance, z) in sorted(zip(pairs, found, strict=True), key=lambda item: -round(item[1][1], 6)):
        if z > chance and used.isdisjoint(pair):
            total += _trusted(covariance, z, chance)
            used.update(pair)
    return total


def _between_rows(grids: Ints, inner: Codes, weighted: Sequence[Floats]) -> list[tuple[float, float]]:
    """For each grid, the mean product of one row's residual and another's in the same cell, and the size of its z.

    Only rows of different inner folds are paired, so never two of one cluster. It overwrites `grids`.
    """
    count, size = len(grids), int(grids.max()) + 1
    grids += inner * np.int32(count * size)
    mass, first, second = _sums(grids, size, weighted, PARTS)

    def apart(left: Floats, right: Floats) -> Floats:
        return left.sum(axis=0) * right.sum(axis=0) - np.einsum("pgc,pgc->gc", left, right)

    whole, pairs, both = mass.sum(axis=0), apart(mass, mass), np.multiply(first, second, out=mass)
    shares = np.divide(whole / whole[0].sum(), pairs, out=np.zeros(whole.shape), where=pairs > 1e-9 * whole**2)
    covariances = (shares * apart(first, second)).sum(axis=1).tolist()
    variances = (
        (shares**2 * (apart(np.square(first, out=first), np.square(second, out=second)) + apart(both, both)))
        .sum(axis=1)
        .tolist()
    )
    return [
        (covariance, abs(covariance) / math.sqrt(variance) if variance > 0 else 0.0)
        for covariance, variance in zip(covariances, variances, strict=True)
    ]


def _sums(grids: Ints, size: int, values: Floats | Sequence[Floats], parts: int = 1) -> list[Floats]:
    """Each row of `values`, summed into (parts, grids, cells)."""
    shape = parts, len(grids), size
    if len(grids) == 1:
        sums = [np.bincount(grids[0], row, math.prod(shape)) for row in values]
    else:
        places = (grids + size * np.arange(len(grids))[:, None]).ravel()
        sums = [np.bincount(places, row[None].repeat(len(grids), axis=0).ravel(), math.prod(shape)) for row in values]
    return [np.asarray(each, float).reshape(shape) for each in sums]


def _confounders(ranks: Floats, predictions: Floats) -> Ints:
    """The few controls on which both predictions depend most, in their level or, as in a product, their spread."""
    if len(ranks) <= _COLUMNS:
        return np.arange(len(ranks))
    signals = np.concatenate([predictions, np.abs(predictions), np.ones((1, ranks.shape[1]))])
    signals[:4] -= signals[:4].mean(axis=1, keepdims=True)
    sums = np.array(_sums(_bins(ranks, 7).astype(np.int64), 7, signals))[:, 0]
    strengths = (sums[:4] ** 2 / np.maximum(sums[4], 1)).sum(axis=2).reshape(2, 2, -1).sum(axis=0).prod(axis=0)
    return np.argsort(-np.round(strengths / max(strengths.max(), 1e-300), 8), kind="stable")[:_COLUMNS]


def _ranks(columns: Floats) -> Floats:
    """Along each row: between −1/2 and 1/2, and the same for equal values or missing ones."""
    count, order = columns.shape[1], columns.argsort(axis=1)
    order += count * np.arange(len(columns))[:, None]
    ordered, new = columns.ravel()[order.ravel()].astype(float, copy=False), np.ones(columns.size + 1, bool)
    new[1:-1] = (ordered[1:] != ordered[:-1]) & ~np.isnan(ordered[:-1])
    new[::count] = True
    starts = np.flatnonzero(new).astype(np.int32)
    middles = starts[:-1] + starts[1:]  # twice the middle of each run of equal values
    places = (middles if len(middles) == columns.size else middles.repeat(np.diff(starts))).reshape(columns.shape)
    places -= count * np.arange(1, 2 * len(columns), 2, dtype=np.int32)[:, None]
    ranks = ordered  # which is no longer needed
    ranks[order.ravel()] = places.ravel()
    ranks /= 2 * count
    return ranks.reshape(columns.shape)


def _bins(ranks: Floats, about: float) -> NDArray[np.int16]:
    """An odd number of them, so that a change of the control's sign only mirrors them."""
    half = max(round((about - 1) / 2), 1)
    return np.rint(ranks * (2 * half + 1)).astype(np.int16) + np.int16(half)
