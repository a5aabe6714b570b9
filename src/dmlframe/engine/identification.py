"""Refusing columns that reproduce each other, which leave no effect to estimate."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmlframe.core.batches import Target
from dmlframe.core.errors import DMLError, listed
from dmlframe.core.moments import Moments, totals
from dmlframe.design.build import Design
from dmlframe.learners.regression import Regression
from dmlframe.learners.task import Task

_COPY, _SPANNED = 1e-8, 1e-11  # unexplained shares of variance below which a target is one control, or a sum of them
_ROUNDED_COPY = 1e-4  # only a warning, since last period's outcome can come this close
_WIDEST_CHECK = 500


def check_identified(design: Design, task: Task, moments: Moments, first: int) -> tuple[str, ...]:
    """Refuse a target that the controls reproduce. No learner would show it reliably: each leaves some noise."""
    layout = design.controls.layout
    gram = moments.gram(task.folds.training[0])
    used, mass = first + len(design.targets), gram.sums[-1, 0]
    columns = np.arange(first, used)
    products = totals(gram, np.arange(used) if moments.summed and layout.width <= _WIDEST_CHECK else columns)[:, :used]
    means, spread = gram.sums[-1, :used] / mass, gram.spread[:used]
    rows = slice(used - len(products), None)
    correlations = (products / mass - means[rows, None] * means) / spread[rows, None] / spread
    outcomes = len(design.outcomes)
    for outcome, other in np.argwhere(1 - correlations[-len(columns) :][:outcomes, first + outcomes :] ** 2 < 1e-13):
        raise DMLError(
            f"{design.targets[outcomes + other].name!r} is a copy of the outcome {design.outcomes[outcome].name!r}, "
            "up to its units: there is nothing to estimate."
        )
    if not layout.width:
        return ()
    left = 1 - correlations[-len(columns) :, 1:first] ** 2
    if left.min() < _COPY:
        target, control = np.unravel_index(left.argmin(), left.shape)
        raise DMLError(
            f"Control {layout.columns[control][1]!r} is a copy of {design.targets[target].name!r}, up to its units. "
            "Leave it out of x=."
        )
    if len(products) > len(columns) and design.rows > 1.5 * layout.width + 10:
        # A cheap screen: a slight ridge lets one factorisation go through collinear controls.
        np.fill_diagonal(correlations, 1 + 1e-9)
        unexplained = np.linalg.cholesky(correlations[1:, 1:])[first - 1 :, first - 1 :]
        for target, share in zip(design.targets, np.square(unexplained).sum(axis=1), strict=True):
            if share < 1e-5:
                _refuse_if_spanned(replace(task, target=target), target)
    return tuple(
        f"Control {layout.columns[shares.argmin()][1]!r} is all but a copy of {outcome.name!r} "
        f"(R² = {1 - shares.min():.6f}). If it was worked out from the outcome, leave it out of x=."
        for outcome, shares in zip(design.outcomes, left, strict=False)
        if shares.min() < _ROUNDED_COPY
    )


def _refuse_if_spanned(task: Task, target: Target) -> None:
    regression, layout = Regression(task, 0), task.features.layout
    solution = regression.refit(np.ones(layout.width, bool))
    if regression.squared_error(solution) < _SPANNED * regression.target_spread**2:
        sizes = np.abs(solution.coefs[1:]) * np.where(np.isfinite(regression.spread), regression.spread, 0)
        names = dict.fromkeys(
            layout.columns[column][1] for column in np.flatnonzero(sizes > 1e-4 * regression.target_spread)
        )
        raise DMLError(f"{target.name!r} is fully explained by the controls {listed(names)}: no effect is identified.")
