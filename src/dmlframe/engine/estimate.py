"""One group's estimates: fit each model once for each repeat, solve every score in two passes, and combine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np

from dmlframe.batches import Batch
from dmlframe.engine import notes
from dmlframe.engine.plan import Request
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.rows import Evidence, Loss, Row, Trial
from dmlframe.errors import DMLError, InapplicableError
from dmlframe.inference import weak
from dmlframe.inference.scores import Root, Solution, Sums, fold_estimates, is_singular, root_of
from dmlframe.inference.summary import over_repeats
from dmlframe.learners.task import Fitted
from dmlframe.models.base import Context, Equation

Key = tuple[Any, ...]  # requests with one key share their equations
Attempt = Trial | Equation | InapplicableError  # an equation stays unsolved if its instruments are void
Outcome = list[Any] | InapplicableError


def estimate_group(group: int, prepared: Prepared, keep: bool, tick: Callable[[float], None]) -> list[Row]:
    plan = prepared.plan
    keys = [(request.model, request.learner) for request in plan.requests]
    outcomes: dict[Key, list[Outcome]] = {key: [] for key in keys}
    fold_notes: tuple[str, ...] = ()
    for repeat in range(plan.repeats):
        due = {key: request for key, request in zip(keys, plan.requests, strict=True) if repeat == 0 or request.crossed}
        if not due:
            break
        contexts, found = prepared.contexts(repeat, [request.learners for request in due.values()])
        fold_notes += found
        built: dict[Key, tuple[Context, list[Equation]]] = {}
        for (key, request), context in zip(due.items(), contexts, strict=True):
            try:
                built[key] = context, request.model(context)
                for equation in built[key][1]:
                    prepared.sandwich.dof(len(equation.labels) + equation.score.others)
            except InapplicableError as error:
                built.pop(key, None)
                outcomes[key].append(error)
            tick(1 / len(due) / plan.repeats)
        trials = iter(
            _solve(prepared, [(context, equation) for context, equations in built.values() for equation in equations])
        )
        for key, (_, equations) in built.items():
            own = [next(trials) for _ in equations]
            outcomes[key].append(next((each for each in own if isinstance(each, InapplicableError)), own))
        prepared.work.memo.clear()
        if not keep:
            for batch in prepared.design.sample.resident or ():
                batch.memo.clear()
    failures = [next((each for each in found if not isinstance(each, list)), None) for found in outcomes.values()]
    if all(failures):
        raise failures[0]  # type: ignore[misc]
    shared = prepared.design.notes + fold_notes
    return [
        row
        for key, request in zip(keys, plan.requests, strict=True)
        for row in _rows(group, prepared, request, outcomes[key], shared, keep)
    ]


def _solve(prepared: Prepared, built: Sequence[tuple[Context, Equation]]) -> list[Attempt]:
    sample, sandwich = prepared.design.sample, prepared.sandwich
    equations = [equation for _, equation in built]
    fits = list(dict.fromkeys(fit for equation in equations for role in equation.fits.values() for fit in role))
    by_fold = any(request.method == "dml1" for request in prepared.plan.requests)

    def first_pass(batch: Batch) -> tuple[tuple[Any, ...], tuple[Loss, ...]]:
        return tuple(
            (
                equation.score.sums(batch),
                equation.score.fold_sums(batch, equation.folds) if by_fold and equation.folds.count > 1 else None,
                equation.propensity and equation.propensity.overlap(batch),
            )
            for equation in equations
        ), tuple(_loss(fit, batch) for fit in fits)

    if not built:
        return []
    summaries, fit_losses = sample.reduce(first_pass)
    losses = dict(zip(fits, fit_losses, strict=True))
    roots: dict[Equation, Root] = {}
    refused: dict[Equation, Attempt] = {}
    for equation, (sums, _, overlap) in zip(equations, summaries, strict=True):
        try:
            if equation.propensity is not None:
                equation.propensity.check(overlap)
            elif not prepared.plan.given:
                notes.check_variation(equation, losses, prepared.design.schema.siblings)
            if not _is_void(equation, sums, losses):
                root = root_of(equation.score, sums)
                notes.check_spread(equation, sums)
                roots[equation] = root
        except InapplicableError as error:
            refused[equation] = error

    def second_pass(batch: Batch) -> tuple[Any, ...]:
        return tuple(
            (
                sandwich.meat(batch, root.influence(batch)),
                equation.instrument and sandwich.meat(batch, weak.reduced_form(root, batch)),
            )
            for equation, root in roots.items()
        )

    meats = dict(zip(roots, sample.reduce(second_pass), strict=True))

    def trial(context: Context, equation: Equation, fold_sums: Any, overlap: Any) -> Attempt:
        root, (meat, reduced) = roots[equation], meats[equation]
        try:
            solution = Solution(root, *sandwich.solved(meat, root.parameters))
        except InapplicableError as error:
            return error
        tests = []
        if equation.instrument is not None:
            tests = weak.AndersonRubin.each(
                root, sandwich.covariance(reduced, root.parameters), solution.dofs, equation.instrument
            )
        found = {role: [losses[fit] for fit in role_fits] for role, role_fits in equation.fits.items()}
        return Trial(
            context, equation, solution, None if fold_sums is None else fold_estimates(fold_sums), found, overlap, tests
        )

    return [
        trial(*pair, *summary[1:]) if pair[1] in roots else refused.get(pair[1], pair[1])
        for pair, summary in zip(built, summaries, strict=True)
    ]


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


def _rows(
    group: int, prepared: Prepared, request: Request, repeats: list[Outcome], shared: tuple[str, ...], keep: bool
) -> list[Row]:
    design = prepared.design
    solved = [outcome for outcome in repeats if isinstance(outcome, list)]
    if len(solved) < len(repeats):
        error = next(outcome for outcome in repeats if not isinstance(outcome, list))
        return [
            Row(group, request, part.name, outcome.name, contrast, design.rows, (str(error),), True)
            for outcome in design.outcomes
            for part in design.treatments
            for contrast in part.contrasts
        ]
    rows = []
    for attempts in zip(*solved, strict=True):
        trials = [attempt for attempt in attempts if isinstance(attempt, Trial)]
        equation = attempts[0] if isinstance(attempts[0], Equation) else attempts[0].equation
        for j, (term, contrast) in enumerate(equation.labels):
            label = group, request, term, equation.outcome.name, contrast, design.rows
            if 2 * len(trials) <= len(attempts):
                rows.append(Row(*label, (notes.VOID,), True, unbounded=True))
                continue
            estimates = [_estimate(trial, j, request) for trial in trials]
            estimate, std_error = over_repeats(
                estimates, [math.sqrt(trial.solution.covariance[j, j]) for trial in trials]
            )
            tests = [trial.tests[j] for trial in trials if trial.tests]
            strength = median(test.first_stage_f for test in tests) if tests else math.inf
            alerts = tuple(dict.fromkeys(shared + notes.alerts(trials, strength, prepared.plan.given)))
            dof = float(trials[0].solution.dofs[j])
            remarks = (*notes.remarks(trials, design.rows), *filter(None, [prepared.sandwich.note(dof)]))
            evidence = Evidence(prepared, trials, j, estimates) if keep else None
            weak_tests = tests if strength < weak.STRONG else ()
            rows.append(
                Row(*label, alerts + remarks, bool(alerts), estimate, std_error, dof, weak_tests, False, evidence)
            )
    return rows


def _estimate(trial: Trial, coefficient: int, request: Request) -> float:
    if request.method != "dml1":
        return float(trial.solution.estimate[coefficient])
    assert trial.by_fold is not None
    mean = float(trial.by_fold[:, coefficient].mean())
    if math.isnan(mean):
        raise DMLError(
            "method='dml1' solves each fold alone, and one has no rows or no treated ones. Use 'dml2' or fewer folds."
        )
    return mean
