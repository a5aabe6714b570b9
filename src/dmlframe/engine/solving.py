"""Solving the equations of one repeat together, in two passes: one for the estimates and one for their variances."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError
from dmlframe.core.memory import hand_back
from dmlframe.engine.prepare import Prepared
from dmlframe.equations.base import Equation, Nuisance
from dmlframe.equations.leftovers import widened
from dmlframe.inference import weak, wild
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Root, Solution, Sums, fold_estimates, is_singular, root_of
from dmlframe.learners.steadiness import inflation
from dmlframe.results.values import Repeat

Solved = Repeat | InapplicableError | None  # None if its instruments predict nothing


def solve_all(prepared: Prepared, equations: Sequence[Equation], seed: int) -> dict[Equation, Solved]:
    """Each equation's solution, or the cause that it has none."""
    solved: dict[Equation, Solved] = dict.fromkeys(equations)
    if not equations:
        return solved
    sample, sandwich = prepared.design.sample, prepared.sandwich
    fits = list(dict.fromkeys(fit for equation in equations for role in equation.fits.values() for fit in role))
    by_fold = any(request.method == "dml1" for request in prepared.plan.requests)

    def first_pass(batch: Batch) -> tuple[Any, ...]:
        return (
            tuple(each.score.sums(batch) for each in equations),
            tuple(each.score.fold_sums(batch, each.folds) if by_fold else None for each in equations),
            tuple(Nuisance.sums_of(fit, batch) for fit in fits),
        )

    jobs: list[Any] = [partial(sample.reduce, first_pass), *(partial(_leftovers, prepared, each) for each in equations)]
    (all_sums, fold_sums, losses), *leftovers = sample.sharing_passes(*jobs)
    summaries = dict(zip(fits, map(Nuisance.of, fits, losses), strict=True))
    found: dict[Equation, tuple[Root, Any, Any, Any]] = {}
    for equation, sums, of_folds, missed in zip(equations, all_sums, fold_sums, leftovers, strict=True):
        nuisances = equation.own.nuisances or {
            role: [summaries[fit] for fit in own] for role, own in equation.fits.items()
        }
        try:
            if not prepared.plan.given:
                equation.screen(nuisances)
            if not _is_void(equation, sums, nuisances):
                found[equation] = root_of(equation.score, sums), nuisances, of_folds, missed
        except InapplicableError as error:
            solved[equation] = error

    if prepared.within:  # its rows are one batch, so the variance needs several whole columns at once
        hand_back(prepared.design.rows)

    def second_pass(batch: Batch) -> tuple[Any, ...]:
        summaries = tuple(
            (
                sandwich.meat(batch, root.influence(batch)),
                equation.instrument and sandwich.meat(batch, weak.reduced_form(root, batch)),
                wild.summarise(root, sandwich, batch),
                *(check.summarise(root, batch) for check in equation.checks),
            )
            for equation, (root, *_) in found.items()
        )
        batch.forget_pairs()
        return summaries

    for (equation, first), second in zip(found.items(), sample.reduce(second_pass), strict=True):
        try:
            solved[equation] = _repeat(equation, _sandwich_of(prepared, equation), seed, *first, second)
        except InapplicableError as error:
            solved[equation] = error
    return solved


def _repeat(
    equation: Equation,
    sandwich: Sandwich,
    seed: int,
    root: Root,
    nuisances: Mapping[str, Sequence[Nuisance]],
    fold_sums: Floats | None,
    leftovers: list[float],
    second_pass: tuple[Any, ...],
) -> Repeat:
    """A root with its variance, the tests of its first stage, and the verdicts of its checks."""
    meat, reduced_form, by_cluster, *summaries = second_pass
    count, withheld, tests, alerts = len(root.estimate), equation.own.withheld, [], []
    try:
        solution = Solution(root, *sandwich.solved(meat, root.parameters))
    except InapplicableError as error:
        solution, withheld = (
            Solution(root, np.full((count, count), np.nan), *np.full((2, count), np.nan)),
            withheld or str(error),
        )
    variances = solution.covariance.diagonal()
    if equation.instrument is not None and withheld is None:
        covariance = sandwich.covariance(reduced_form, root.parameters)
        tests = weak.AndersonRubin.each(root, covariance, solution.dofs, equation.instrument)
    for check, summary in zip(equation.checks, summaries, strict=True):
        shift, alert = check.judge(summary, root, math.inf if withheld else float(solution.std_error[0]))
        alerts += [alert] if alert else []
        if sandwich.kind == "auto":
            solution = solution._replace(covariance=solution.covariance + shift**2)
    solution, missed = widened(solution, sum(each.sums[3] for each in nuisances.get("y", ())), leftovers)
    alerts += [missed] if missed else []
    by_fold = None if fold_sums is None else fold_estimates(fold_sums)
    return Repeat(
        solution=solution,
        sandwich=sandwich,
        folds=equation.folds,
        seed=seed,
        nuisances=nuisances,
        instrument=equation.instrument,
        tests=tests,
        wild=[] if withheld else wild.tests_of(by_cluster, solution, sandwich, variances),
        by_fold=by_fold,
        alerts=tuple(alerts),
        withheld=withheld,
        own=equation.own,
    )


def _sandwich_of(prepared: Prepared, equation: Equation) -> Sandwich:
    """The group's sandwich, with the allowance for the dependence between this equation's folds."""
    if equation.own.corrected and prepared.sandwich.kind.startswith("HC"):
        return replace(prepared.sandwich, kind="HC0")
    if prepared.sandwich.kind != "auto":
        return prepared.sandwich
    if prepared.plan.given:
        return replace(prepared.sandwich, inflation=prepared.facts.get("inflation", {}).get(equation.outcome.name, 1.0))
    if not (fits := equation.fits):
        return replace(prepared.sandwich, inflation=equation.own.inflation)
    return replace(prepared.sandwich, inflation=inflation(fits["y"], fits.get("z") or fits["d"]))


def _leftovers(prepared: Prepared, equation: Equation) -> list[float]:
    """How far the learners' errors go together, which only the default variance allows for."""
    if prepared.sandwich.kind != "auto":
        return []
    if not prepared.plan.given:
        return equation.leftovers()
    carried = prepared.facts.get("leftovers", {}).get(equation.outcome.name, {})
    return [carried.get(str(labels["term"]), 0.0) for labels in equation.labels]


def _is_void(equation: Equation, sums: Sums, nuisances: Mapping[str, Sequence[Nuisance]]) -> bool:
    """Whether the instruments predict nothing, as when a lasso keeps none of them."""
    if equation.instrument is None:
        return False
    if equation.instrument == weak.Instrument():
        return is_singular(sums.jacobian)
    sizes = np.array([each.sums[2] for each in nuisances["d"]])
    return is_singular(sums.jacobian) or bool((sums.squares.diagonal() < 1e-14 * sizes).any())
