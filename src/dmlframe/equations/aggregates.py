"""Averages of a difference in differences' cells, weighted by the cohorts' sizes (Callaway and Sant'Anna 2021)."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Target
from dmlframe.equations.base import Check, Context, Equation, Nuisance, Own
from dmlframe.equations.cells import Cell
from dmlframe.inference.scores import Noise, Root, Score, Terms

_FEW = 2.5  # effective clusters, which are too few to show their own variance
_ALONE = 0.9  # a cluster with this share of a comparison leaves next to no residual
_MOST_NOTES = 6
_BORROWED = (
    "Only one or two treated units carry this estimate. The default variance takes them to be as noisy as the units "
    "that they are compared with."
)
_TOO_FEW = (
    "Too few units on both sides of this comparison for an interval. If the rows of a unit are independent, as in two "
    "large groups, pass cluster=[]."
)


def average(context: Context, outcome: Target, labels: dict[str, Any], cells: Sequence[Cell], own: Own) -> Equation:
    """The equation whose root is the cells' mean. Each cluster moves it through the cells, and through their weights.

    With no cells it is the reference period's.
    """
    from scipy.linalg.blas import daxpy  # adds a multiple in place

    size, folds = context.design.rows, context.folds
    values, mass, treated, compared, unseen = np.zeros((5, size))
    shares = np.array([cell.mass.sum() for cell in cells])
    total, shares = shares.sum(), shares / shares.sum()
    for share, cell in zip(shares, cells, strict=True):
        for out, factor, each in (
            (values, share, cell.pulls),
            (values, cell.estimate / total, cell.mass),
            (mass, 1 / total, cell.mass),
            (treated, share, cell.treated),
        ):
            daxpy(each, out, a=factor)
        if cell.compared.max() < _ALONE:
            daxpy(cell.compared, compared, a=share)
        else:  # that unit's noise is taken to be a treated one's, and the same in each of its cells
            unseen[cell.compared.argmax()] += share * _noise(cell)
    if not cells:
        mass += 1 / size
    thin = bool(cells) and (treated @ treated) ** 2 < _FEW * (treated**2 @ treated**2)
    loadings = compared if thin else np.hypot(treated, compared)
    added = float(unseen @ unseen)
    if thin:
        shown = (values - values.sum() * mass)[treated > 0]
        added += np.maximum(_borrowed(cells, shares) - shown @ shown, 0)
    terms, noise = Terms(values, mass[None], np.ones((1, size))), Noise(loadings[None], np.zeros(size))
    shift = math.hypot(math.sqrt(added), sum(share * cell.shift for share, cell in zip(shares, cells, strict=True)))
    nuisances: dict[str, list[Nuisance]] = defaultdict(list)
    for cell in cells:
        for role, learned in cell.nuisances.items():
            nuisances[role] += learned
    withheld = next((cell.withheld for cell in cells if cell.withheld), _TOO_FEW if math.isnan(shift) else None)
    alert = next((cell.alert for cell in cells if cell.alert), None)
    remarks = tuple(dict.fromkeys(note for cell in cells for note in cell.remarks))[:_MOST_NOTES]
    facts = {
        "n_clusters": size,
        "n_treated": np.count_nonzero(treated),
        "n_compared": np.count_nonzero(compared + unseen),
    }

    def offers(root: Root, coefficient: int) -> dict[str, Any]:
        return {"facts": facts}

    return Equation(
        outcome,
        [labels],
        Score(lambda batch: terms, noise=lambda batch: noise),
        folds if nuisances else folds.whole,
        checks=[Check(lambda root, batch: None, lambda _, root, error: (shift, alert))],
        offers=offers,
        own=own._replace(
            withheld=withheld,
            remarks=((_BORROWED,) if thin else ()) + remarks + own.remarks,
            reference=not cells,
            nuisances=nuisances,
            inflation=float(sum(share * cell.inflation for share, cell in zip(shares, cells, strict=True))) or 1.0,
        ),
    )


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
