"""One group's estimates: fit each model once for each repeat, solve its scores, and combine the repeats."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.engine import notes
from dmlframe.engine.doses import curvature_note, unit_of
from dmlframe.engine.plan import Request
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.rows import Evidence, Row, Trial
from dmlframe.engine.solving import Unsolved, solve_all
from dmlframe.inference import weak
from dmlframe.inference.summary import over_repeats
from dmlframe.models.base import Context, Equation

Key = tuple[Any, ...]  # requests with one key share their equations
Outcome = list[Trial | Unsolved] | InapplicableError  # of one repeat


def estimate_group(group: int, prepared: Prepared, keep: bool, tick: Callable[[float], None]) -> list[Row]:
    plan = prepared.plan
    keys = [(request.model, request.learner) for request in plan.requests]
    outcomes: dict[Key, list[Outcome]] = {key: [] for key in keys}
    shared = prepared.design.notes + _column_notes(prepared)
    for repeat in range(plan.repeats):
        due = {key: request for key, request in zip(keys, plan.requests, strict=True) if repeat == 0 or request.crossed}
        if not due:
            break
        contexts, found = prepared.contexts(repeat, list(due.values()))
        shared += found
        built: dict[Key, tuple[Context, list[Equation]]] = {}
        for (key, request), context in zip(due.items(), contexts, strict=True):
            try:
                built[key] = context, request.model(context)
            except InapplicableError as error:
                outcomes[key].append(error)
            tick(1 / len(due) / plan.repeats)
        trials = iter(
            solve_all(prepared, [(context, each) for context, equations in built.values() for each in equations])
        )
        for key, (_, equations) in built.items():
            own = [next(trials) for _ in equations]
            if repeat == 0 and due[key].estimand == "coef":
                own = [_with_curvature(prepared, each) for each in own]
            outcomes[key].append(own)
        prepared.work.memo.clear()
        if not keep:
            for batch in prepared.design.sample.resident or ():
                batch.memo.clear()
    return [
        row
        for key, request in zip(keys, plan.requests, strict=True)
        for row in _rows(group, prepared, request, outcomes[key], shared, keep)
    ]


def _column_notes(prepared: Prepared) -> tuple[str, ...]:
    schema = prepared.design.schema
    return tuple(note for name in schema.roles.y if (note := schema.values[name].note))


def _with_curvature(prepared: Prepared, trial: Trial | Unsolved) -> Trial | Unsolved:
    if isinstance(trial, Trial) and (note := curvature_note(prepared, trial)):
        return replace(trial, alerts=(*trial.alerts, note))
    return trial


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
        cause = next((each.cause for each in attempts if isinstance(each, Unsolved) and each.cause), None)
        equation = attempts[0].equation
        for j, (term, contrast) in enumerate(equation.labels):
            row = Row(group, request, term, equation.outcome.name, contrast, design.rows, warns=True)
            if cause is not None:
                rows.append(replace(row, notes=(str(cause),)))
            elif 2 * len(trials) <= len(attempts):
                rows.append(replace(row, notes=(notes.VOID,), unbounded=True))
            else:
                rows.append(_estimated(row, prepared, trials, j, shared, keep))
    return rows


def _estimated(
    row: Row, prepared: Prepared, trials: Sequence[Trial], j: int, shared: tuple[str, ...], keep: bool
) -> Row:
    """The row with its numbers. Where the data cannot bear an interval, it has the estimate alone, and the reason."""
    estimates = [_estimate(trial, j, row.request) for trial in trials]
    evidence = Evidence(prepared, trials, j, estimates) if keep else None
    unit = unit_of(prepared, row.term, row.request.estimand)
    reasons = (prepared.shortfall(row.term, trials[0].equation.arms), *(notes.withheld(trial, j) for trial in trials))
    if reason := next(filter(None, reasons), None):
        found = tuple(dict.fromkeys((reason, *shared, *notes.dropped(prepared))))
        return replace(row, notes=found, estimate=median(estimates), evidence=evidence, unit=unit)
    estimate, std_error = over_repeats(estimates, [math.sqrt(trial.solution.covariance[j, j]) for trial in trials])
    dof, skew = (float(median(getattr(trial.solution, name)[j] for trial in trials)) for name in ("dofs", "skews"))
    tests = [trial.tests[j] for trial in trials if trial.tests]
    tests = tests if weak.is_weak(tests) else []
    weakness = (weak.note(tests, prepared.plan.level),) if tests else ()
    alerts = tuple(dict.fromkeys(shared + weakness + notes.alerts(trials, prepared.plan.given)))
    remarks = notes.remarks(prepared, trials, dof)
    return replace(
        row, notes=alerts + remarks, warns=bool(alerts), estimate=estimate, std_error=std_error, dof=dof, skew=skew,
        weak=tests, evidence=evidence, unit=unit,
    )  # fmt: skip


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
