"""From solved equations, or the causes that there are none, to the rows of a result."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.design.raw import Schema
from dmlframe.engine import notes
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.solving import Solved
from dmlframe.inference import weak
from dmlframe.planning.plan import Plan
from dmlframe.planning.requests import Request
from dmlframe.results.values import Estimate, Evidence, Repeat

# What came of one request in one repeat: each equation's outcome, labels, arms and solution; or why there is none.
Attempt = list[tuple[Hashable, Sequence[dict[str, Any]], tuple[int, ...] | None, Solved]] | InapplicableError


def failed(requests: Sequence[Request], group: int, schema: Schema, rows: int, cause: str) -> list[Estimate]:
    """Rows of nulls for a group that could not be estimated."""

    def contrasts(term: Hashable) -> Sequence[str | None]:
        labels = schema.values[term].labels if term in schema.codes else ()
        arms = labels[1:] if schema.pair is None or not labels else [labels[schema.pair[1]]]
        return [f"{label} - {labels[0]}" for label in arms] or [None]

    return [
        Estimate(group, request, outcome, {"term": term, "contrast": contrast}, rows, (cause,))
        for request in requests
        for outcome in schema.roles.y
        for term in schema.roles.d
        for contrast in contrasts(term)
    ]


def over_attempts(
    group: int,
    prepared: Prepared,
    request: Request,
    attempts: Sequence[Attempt],
    shared: tuple[str, ...],
    evidence: Evidence | None,
) -> list[Estimate]:
    """One request's rows, from its attempt in each repeat. `shared` are the notes on the group's rows and folds."""
    design, rows = prepared.design, []
    if error := next((each for each in attempts if not isinstance(each, list)), None):
        blank = failed([request], group, design.schema, design.counted or design.rows, str(error))
        return [replace(row, warns=True) for row in blank]
    for equation in zip(*attempts, strict=True):
        (outcome, labels, arms, _), solved = equation[0], [each[-1] for each in equation]
        repeats = [each for each in solved if isinstance(each, Repeat)]
        cause = next((each for each in solved if isinstance(each, InapplicableError)), None)
        for j, own in enumerate(labels):
            row = Estimate(group, request, outcome, own, design.counted or design.rows, warns=True)
            if cause is not None:
                rows.append(replace(row, notes=(str(cause),)))
            elif 2 * len(repeats) <= len(solved):
                rows.append(replace(row, notes=(notes.VOID,), unbounded=True))
            else:
                estimates = [_estimate(each, j, request) for each in repeats]
                if evidence is not None:
                    own_evidence = replace(evidence, repeats=repeats, coefficient=j, arms=arms, estimates=estimates)
                    row = replace(row, evidence=own_evidence)
                rows.append(_estimated(row, prepared, repeats, estimates, j, arms, shared))
    return rows


def _estimated(
    row: Estimate,
    prepared: Prepared,
    repeats: Sequence[Repeat],
    estimates: Sequence[float],
    j: int,
    arms: tuple[int, ...] | None,
    shared: tuple[str, ...],
) -> Estimate:
    """The row with its numbers. Where the data cannot bear an interval, it has the estimate alone, and the reason."""
    own = repeats[0].own
    row = replace(row, n_obs=own.rows or row.n_obs)
    if own.reference:
        return replace(row, estimate=0.0, warns=False)
    reasons = (prepared.shortfall(row.term, arms), *(notes.withheld(each, j, row.term) for each in repeats))
    if reason := next(filter(None, reasons), None):
        found = tuple(dict.fromkeys((reason, *shared, *notes.dropped(prepared))))
        return replace(row, notes=found, estimate=median(estimates))
    tests = [each.tests[j] for each in repeats if each.tests]
    row = row.with_interval(estimates, [each.solution for each in repeats], j, tests)
    weakness = (weak.note(row.weak, prepared.plan.level),) if row.weak else ()
    alerts = tuple(dict.fromkeys(shared + weakness + notes.alerts(repeats, prepared.plan)))
    row = replace(row, notes=alerts + own.remarks + notes.remarks(prepared, repeats, row.dof), warns=bool(alerts))
    draws = [each.wild[j] for each in repeats if each.wild]
    return row.bootstrapped(repeats[0].sandwich, estimates, draws, prepared.census.fewest_clusters(row.term, arms))


def _estimate(repeat: Repeat, coefficient: int, request: Request) -> float:
    if request.method != "dml1":
        return float(repeat.solution.estimate[coefficient])
    assert repeat.by_fold is not None
    if math.isnan(mean := float(repeat.by_fold[:, coefficient].mean())):
        raise DMLError(
            "method='dml1' solves each fold alone, and one has no rows or no treated ones. Use 'dml2' or fewer folds."
        )
    return mean


def in_order(plan: Plan, rows: list[Estimate]) -> tuple[Estimate, ...]:
    """Sort by group, and then by the result's columns, each as the caller listed it."""
    pairs = list(dict.fromkeys((request.method, request.learner) for request in plan.requests))
    estimands = list(dict.fromkeys(request.estimand for request in plan.requests))

    def place(row: Estimate) -> tuple[int, ...]:
        method, learner, estimand, _ = row.request
        term, outcome = plan.roles.d.index(row.term), plan.roles.y.index(row.outcome)
        return row.group, term, pairs.index((method, learner)), outcome, estimands.index(estimand)

    rows.sort(key=place)
    if plan.carried is None or plan.carried.named:
        return tuple(rows)
    # Rows of residuals are labelled as the fit of the columns that they were made from.
    outcomes, terms = ({name: each for fit in plan.carried.fits for name, each in fit[role].items()} for role in "yd")
    return tuple(
        replace(
            row,
            request=row.request._replace(learner=plan.carried.designs[0]["learner"]),
            outcome=outcomes.get(str(row.outcome), row.outcome),
            labels={**row.labels, **dict(zip(("term", "contrast"), terms.get(str(row.term), ()), strict=False))},
        )
        for row in rows
    )
