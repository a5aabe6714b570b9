"""Solving the equations of one repeat together, in two passes: one for the estimates and one for their variances."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError
from dmlframe.engine import notes
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.rows import Loss, Trial
from dmlframe.inference import weak
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Root, Solution, Sums, fold_estimates, is_singular, root_of
from dmlframe.learners.steadiness import inflation
from dmlframe.learners.task import Fitted
from dmlframe.models.base import Context, Equation
from dmlframe.models.leftovers import correlations_of, widened
from dmlframe.models.overlap import Reach


class Unsolved(NamedTuple):
    equation: Equation
    cause: InapplicableError | None  # None if its instruments predict nothing


class _Summary(NamedTuple):
    sums: Sums
    by_fold: Floats | None
    clipped: int | None
    reach: Reach | None


def solve_all(prepared: Prepared, built: Sequence[tuple[Context, Equation]]) -> list[Trial | Unsolved]:
    if not built:
        return []
    sample, sandwich = prepared.design.sample, prepared.sandwich
    equations = [equation for _, equation in built]
    fits = list(dict.fromkeys(fit for equation in equations for role in equation.fits.values() for fit in role))
    by_fold = any(request.method == "dml1" for request in prepared.plan.requests)

    def first_pass(batch: Batch) -> tuple[tuple[_Summary, ...], tuple[Loss, ...]]:
        return tuple(
            _Summary(
                equation.score.sums(batch),
                equation.score.fold_sums(batch, equation.folds) if by_fold and equation.folds.count > 1 else None,
                equation.propensity.clipped(batch) if equation.propensity else None,
                equation.overlap.sums(batch) if equation.overlap else None,
            )
            for equation in equations
        ), tuple(_loss(fit, batch) for fit in fits)

    jobs: list[Any] = [partial(sample.reduce, first_pass), *(partial(_leftovers, prepared, *pair) for pair in built)]
    (summaries, fit_losses), *correlations = sample.sharing_passes(*jobs)
    leftovers = dict(zip(equations, correlations, strict=True))
    losses = dict(zip(fits, fit_losses, strict=True))
    roots: dict[Equation, Root] = {}
    causes: dict[Equation, InapplicableError] = {}
    for (context, equation), (sums, *_) in zip(built, summaries, strict=True):
        try:
            if equation.propensity is None and not prepared.plan.given:
                notes.check_variation(context, equation, losses)
            if not _is_void(equation, sums, losses):
                roots[equation] = root_of(equation.score, sums)
        except InapplicableError as error:
            causes[equation] = error

    def second_pass(batch: Batch) -> tuple[Any, ...]:
        return tuple(
            (
                sandwich.meat(batch, root.influence(batch)),
                equation.instrument and sandwich.meat(batch, weak.reduced_form(root, batch)),
            )
            for equation, root in roots.items()
        )

    meats = dict(zip(roots, sample.reduce(second_pass), strict=True))

    def trial(context: Context, equation: Equation, summary: _Summary) -> Trial | Unsolved:
        if equation not in roots:
            return Unsolved(equation, causes.get(equation))
        root, (meat, reduced), own = roots[equation], meats[equation], _sandwich_of(prepared, equation)
        withheld, tests, alert = None, [], None
        try:
            solution = Solution(root, *own.solved(meat, root.parameters))
        except InapplicableError as error:
            count = len(root.estimate)
            solution, withheld = (
                Solution(root, np.full((count, count), np.nan), *np.full((2, count), np.nan)),
                str(error),
            )
        if equation.instrument is not None and withheld is None:
            tests = weak.AndersonRubin.each(
                root, own.covariance(reduced, root.parameters), solution.dofs, equation.instrument
            )
        if (
            equation.overlap is not None
            and summary.reach is not None
            and not prepared.shortfall(equation.labels[0][0], equation.arms)
        ):
            unit, std_error = abs(root.bread[0, 0]) * summary.reach.whole[0], float(solution.std_error[0])
            try:
                shift, alert = equation.overlap.judge(
                    context.plain, summary.reach, unit, math.inf if withheld else std_error
                )
            except InapplicableError as error:
                return Unsolved(equation, error)
            if own.kind == "auto":
                solution = solution._replace(covariance=solution.covariance + shift**2)
        solution, missed = widened(solution, sum(losses[fit].errors for fit in equation.fits["y"]), leftovers[equation])
        found = {role: [losses[fit] for fit in role_fits] for role, role_fits in equation.fits.items()}
        estimates = None if summary.by_fold is None else fold_estimates(summary.by_fold)
        return Trial(
            context,
            equation,
            solution,
            estimates,
            found,
            summary.clipped,
            tests,
            own,
            tuple(filter(None, (alert, missed))),
            withheld,
        )

    return [trial(*pair, summary) for pair, summary in zip(built, summaries, strict=True)]


def _sandwich_of(prepared: Prepared, equation: Equation) -> Sandwich:
    if prepared.sandwich.kind != "auto":
        return prepared.sandwich
    if prepared.plan.given:
        return replace(prepared.sandwich, inflation=prepared.facts.inflation.get(equation.outcome.name, 1.0))
    fits = equation.fits
    return replace(prepared.sandwich, inflation=inflation(fits["y"], fits.get("z") or fits["d"]))


def _leftovers(prepared: Prepared, context: Context, equation: Equation) -> list[float]:
    if prepared.sandwich.kind != "auto":
        return []
    if prepared.plan.given:
        carried = prepared.facts.leftovers.get(equation.outcome.name, {})
        return [carried.get(str(term), 0.0) for term, _ in equation.labels]
    return correlations_of(context, equation)


def _loss(fit: Fitted, batch: Batch) -> Loss:
    task = fit.task
    weights, observed, scale = task.weights(batch), task.observed(batch), task.target.scale
    centred, error = observed - task.target.centre, observed - fit.held_out(batch)
    weighted = weights * centred
    squares, errors = float(weighted @ centred), float((weights * error) @ error)
    return Loss(weights.sum(), scale * weighted.sum(), scale**2 * squares, scale**2 * errors)


def _is_void(equation: Equation, sums: Sums, losses: dict[Fitted, Loss]) -> bool:
    """Whether the instruments predict nothing, as when a lasso keeps none of them."""
    if equation.instrument is None:
        return False
    if equation.instrument == weak.Instrument():
        return is_singular(sums.jacobian)
    sizes = np.array([losses[fit].squares for fit in equation.fits["d"]])
    return is_singular(sums.jacobian) or bool((sums.squares.diagonal() < 1e-14 * sizes).any())
