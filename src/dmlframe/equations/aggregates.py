"""Averages of a difference in differences' cells, weighted by the cohorts' sizes (Callaway and Sant'Anna 2021)."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Target
from dmlframe.equations.base import Check, Context, Equation, Nuisance, Own
from dmlframe.equations.cells import Cell
from dmlframe.inference.scores import Noise, Score, Terms

_FEW = 2.5  # effective clusters, which are too few to show their own variance
_ALONE = 0.9  # a cluster with this share of a comparison leaves next to no residual
_TAINTED = 0.25  # an average with more of its weight in cells that have no interval has none either
_MOST_NOTES = 6
_BORROWED = (
    "Only one or two treated units carry this estimate. The default variance takes them to be as noisy as the units "
    "that they are compared with."
)
_CONCENTRATED = "One or two of the units that are compared with carry most of the weight, so the interval is wide."
_TOO_FEW = "Too few units on both sides of this comparison for an interval."


def average(
    context: Context, outcome: Target, labels: dict[str, Any], cells: Sequence[Cell], own: Own, shared: Sequence[str]
) -> Equation:
    """The equation whose root is the cells' mean. Each cluster moves it through the cells, and through their weights.

    With no cells it is the reference period's. `shared` are warnings about all of the outcome's cells.
    """
    size, masses = context.design.rows, np.array([cell.mass.sum() for cell in cells])
    shares = masses / masses.sum()

    def total(factors: Iterable[float], name: str) -> Floats:
        return _sum(size, zip(factors, map(attrgetter(name), cells), strict=True))

    mass = total(1 / masses.sum().repeat(len(cells)), "mass") if cells else np.full(size, 1 / size)
    values = total(shares, "pulls") + total([cell.estimate / masses.sum() for cell in cells], "mass")
    alone = np.array([cell.compared.max() >= _ALONE for cell in cells], bool)
    treated, compared, unseen = total(shares, "treated"), total(shares * ~alone, "compared"), np.zeros(size)
    if alone.any():  # that unit's noise is taken to be a treated one's, and the same in each of its cells
        noises = np.array([_noise(cell) for cell in cells])
        unseen = total(shares * alone * np.where(np.isnan(noises), np.fmax.reduce(noises), noises), "compared")
    added, thin = float(unseen @ unseen), _is_few(treated)
    if thin:
        shown = (values - values.sum() * mass)[treated > 0]
        added += np.maximum(_borrowed(cells, shares) - shown @ shown, 0)
    terms = Terms(values, mass[None], np.ones((1, size)))
    noise = Noise((compared if thin else np.sqrt(treated**2 + compared**2))[None], np.zeros(size))
    shift = math.hypot(math.sqrt(added), shares @ [cell.shift for cell in cells])
    remarks = [_BORROWED] * thin + [_CONCENTRATED] * _is_few(compared)
    remarks += list(dict.fromkeys(note for cell in cells for note in cell.remarks))[:_MOST_NOTES]
    causes = [cell.withheld for cell in cells if cell.withheld]
    withheld = _TOO_FEW if math.isnan(shift) else None
    if shares @ [bool(cell.withheld) for cell in cells] > _TAINTED:
        withheld = causes[0]
    alerts = [*causes, *(alert for cell in cells for alert in cell.alerts)][:1]
    nuisances: dict[str, list[Nuisance]] = defaultdict(list)
    for cell in cells:
        for role, learned in cell.nuisances.items():
            nuisances[role] += learned
    counts = {"n_treated": np.count_nonzero(treated), "n_compared": np.count_nonzero(compared + unseen)}
    return Equation(
        outcome,
        [labels],
        Score(lambda batch: terms, noise=lambda batch: noise),
        context.folds if nuisances else context.folds.whole,
        checks=[Check.known(shift, " ".join([*alerts, *shared]))],
        offers=lambda root, coefficient: {"facts": {"n_clusters": size, **counts}},
        own=own._replace(
            withheld=withheld,
            remarks=(*remarks, *own.remarks),
            reference=not cells,
            nuisances=nuisances,
            inflation=float(shares @ [cell.inflation for cell in cells]) or 1.0,
        ),
    )


def _sum(size: int, terms: Iterable[tuple[float, Floats]]) -> Floats:
    """A sum of multiples of arrays, with no array in between."""
    from scipy.linalg.blas import daxpy

    total = np.zeros(size)
    for factor, values in terms:
        daxpy(values, total, a=factor)
    return total


def _is_few(shares: Floats) -> bool:
    squares = shares**2
    return bool(squares.sum() ** 2 < _FEW * (squares @ squares))


def _noise(cell: Cell) -> float:
    """The standard deviation of a treated cluster's change, or NaN if there is only one."""
    squares = float(cell.treated @ cell.treated)
    return math.sqrt(cell.pulls**2 @ (cell.treated > 0) / squares / (1 - squares)) if squares < _ALONE else math.nan


def _borrowed(cells: Sequence[Cell], shares: Floats) -> float:
    """What the treated add to the variance if each is as noisy as those it is compared with (Conley and Taber 2011).

    Each cohort has its own periods, and so its own variance. It is NaN if the comparison does not show one either.
    """
    sums: dict[int, Any] = defaultdict(float)
    for share, cell in zip(shares, cells, strict=True):
        sums[cell.cohort] += share * np.array([cell.pulls, cell.treated, cell.compared])
    total = 0.0
    for pulls, treated, compared in sums.values():
        rows = (treated == 0) & (compared > 0)
        if np.count_nonzero(rows) < 2:
            return math.nan
        squares = compared[rows] ** 2
        total += (pulls[rows] ** 2 / (1 - squares / squares.sum())).sum() / squares.sum() * (treated @ treated)
    return total
