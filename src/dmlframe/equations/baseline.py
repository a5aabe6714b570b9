"""The outcome's model under `score="auto"`: E[Y | X] as ĝ(X) + θ₀·m̂(X), with ĝ learned on Y − θ₀D.

Learning Y itself leaves θ times the treatment's learning error in the outcome's residual, which shrinks the estimate
towards zero. Here that term is (θ − θ₀) times the error, and so negligible. Adding c·D to Y moves θ₀ by exactly c and
leaves ĝ's target as it was, so the estimate moves by exactly c too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch, Target
from dmlframe.core.moments import slopes_from, totals
from dmlframe.equations.base import Context
from dmlframe.equations.shrinkage import unshrunk
from dmlframe.inference.scores import inverse, is_singular
from dmlframe.learners.linear_model import LinearModel, Solution
from dmlframe.learners.steadiness import as_steady_as, noise_share
from dmlframe.learners.task import Combination, Fitted, Known, Sum

ROUNDS = 2
_WIDEST = 500  # columns that the pilot's least squares takes
_UNSEEN_ERROR, _TOLERATED = 0.03, 0.15  # the treatment's learning error beyond its noise; a bias, in standard errors


def outcome_fit(context: Context, outcome: Target, treatments: Sequence[Fitted]) -> Fitted:
    """Predict an outcome from the controls, given the fits of its treatments."""
    if context.score != "auto" or context.learners.y.classifies:
        return context.fit("y", outcome)
    slopes, noise = _pilot(context, outcome, treatments), max(map(noise_share, treatments))
    remainder = remainder_of(outcome, slopes, treatments)
    # A noisy m̂ lets more of the pilot's error through. Least squares on a linear learner's own columns has little.
    for _ in range(ROUNDS if noise and not (context.learners.y.linear and _has_lines(context, [outcome])) else 0):
        step, std_errors = _regress(context, replace(context, refold=None).fit("y", remainder), treatments, treatments)
        if is_settled(step, std_errors, noise).all():
            break
        slopes = slopes + step
        remainder = remainder_of(outcome, slopes, treatments)
    fit = restored(context, outcome, context.fit("y", remainder), slopes, treatments)
    return fit if context.design.schema.roles.z else unshrunk(fit, treatments)


def is_settled(step: Floats, std_errors: Floats, noise: Floats | float) -> Mask:
    """Whether a pilot that is off by `step` leaves too little bias to be worth another fit."""
    return np.abs(step) * (noise + _UNSEEN_ERROR) < _TOLERATED * std_errors


def remainder_of(outcome: Target, slopes: Floats, treatments: Sequence[Fitted]) -> Target:
    """Y − θ₀D."""
    targets = [fit.task.target for fit in treatments]
    return Combination.of(outcome.name, [(1.0, outcome), *zip(-slopes, targets, strict=True)])


def restored(
    context: Context, outcome: Target, baseline: Fitted, slopes: Floats, treatments: Sequence[Fitted]
) -> Fitted:
    """ĝ + θ₀·m̂, from the fit of the remainder."""
    constant = float(outcome.centre - slopes @ [fit.task.target.centre for fit in treatments])
    fit = Sum(context.task("y", outcome), [(1.0, baseline), *zip(slopes, treatments, strict=True)], constant)
    return as_steady_as(baseline, fit)


def _has_lines(context: Context, targets: Sequence[Target]) -> bool:
    """Whether least squares on the controls is sound, and follows from cross-products that are there already."""
    narrow = context.design.controls.layout.width <= min(context.design.rows / 3 - 3, _WIDEST)
    return narrow and all(target in context.work.companions for target in targets)


def _pilot(context: Context, outcome: Target, treatments: Sequence[Fitted]) -> Floats:
    """Y on D, both less a line in X, with the treatments' residuals as instruments.

    That is consistent if g is linear or m̂ is right, and it is linear in Y. A linear learner takes g to be linear
    anyway, so for it least squares will do, which needs no pass over the rows.
    """
    targets = [outcome, *(fit.task.target for fit in treatments)]
    lines, products = _lines(context, targets)
    if products is not None and context.learners.y.linear:
        return _inverse(products[1:, 1:]) @ products[1:, 0]
    return _regress(context, lines[0], lines[1:], treatments)[0]


def _lines(context: Context, targets: Sequence[Target]) -> tuple[list[Fitted], Floats | None]:
    """Each target's least squares on the controls (if many, its mean), and the products of what that leaves."""
    whole, width = context.unsplit(), context.design.controls.layout.width
    tasks = [whole.task("y", target) for target in targets]
    if not _has_lines(context, targets):
        return [Known(task, task.target.centre) for task in tasks], None
    found = [task.moments() for task in tasks]
    columns = np.array([*range(1 + width), *(column for _, column in found)])
    products = totals(found[0][0].gram(whole.folds.training[0]), columns)[:, columns]
    controls, crossed = products[: 1 + width, : 1 + width], products[: 1 + width, 1 + width :]
    coefs = slopes_from(controls, crossed)
    left = products[1 + width :, 1 + width :] - crossed.T @ coefs
    coefs[0] += [target.centre for target in targets]
    return [LinearModel(task, [Solution(row)], False, False) for task, row in zip(tasks, coefs.T, strict=True)], left


def _regress(
    context: Context, outcome: Fitted, regressors: Sequence[Fitted], instruments: Sequence[Fitted]
) -> tuple[Floats, Floats]:
    """The slopes of one fit's residual on others', and rough standard errors, in the units of the targets' values."""

    def summarise(batch: Batch) -> tuple[Floats, Floats, float]:
        errors, weighted = _residuals([outcome], batch)[0], _residuals(instruments, batch) * batch.weights
        return weighted @ _residuals(regressors, batch).T, weighted @ errors, float((errors * batch.weights) @ errors)

    jacobian, moment, squares = context.work.sample.reduce(summarise)
    bread = _inverse(jacobian)
    return bread @ moment, np.sqrt(np.abs(bread.diagonal()) * squares / context.design.rows)


def _residuals(fits: Sequence[Fitted], batch: Batch) -> Floats:
    return np.array([fit.unscaled_residual(batch) for fit in fits])


def _inverse(matrix: Floats) -> Floats:
    """Zero for treatments that are not identified, which are refused once their equation is solved."""
    return np.zeros_like(matrix) if is_singular(matrix) else inverse(matrix)
