"""The fit, from a plan to estimates: for each group, prepare its rows, learn, solve, and sum up the repeats."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dmlframe.core.errors import DMLError, InapplicableError, warn
from dmlframe.design.computed import inputs_of
from dmlframe.design.first_pass import FirstPass
from dmlframe.design.roles import Name
from dmlframe.engine import rows
from dmlframe.engine.bulk import fit_ordinary_groups
from dmlframe.engine.evidence import evidence_of, kept
from dmlframe.engine.panels import prepare_panel
from dmlframe.engine.prepare import Prepared, prepare
from dmlframe.engine.solving import solve_all
from dmlframe.equations.base import Context, Equation
from dmlframe.equations.responses import with_responses
from dmlframe.planning.options import FitOptions
from dmlframe.planning.plan import Plan, check_keys
from dmlframe.planning.requests import Request
from dmlframe.planning.schemas import schemas_of, whole_schema
from dmlframe.results.values import Estimate, Results
from dmlframe.scheduling.jobs import Job, Tick
from dmlframe.scheduling.routes import choose_route
from dmlframe.scheduling.run import run_groups, warn_about
from dmlframe.sources.base import Source


def fit(source: Source, plan: Plan, keep: bool) -> Results:
    """Estimate all that the plan asks for. With `keep`, each row holds the evidence that later questions need."""
    check_keys(plan, source.kind)
    source = choose_route(source, plan, keep)
    job = _job(source, plan, keep)
    groups = source.groups(plan.roles.by)
    reports = run_groups(groups, job)
    every = rows.in_order(plan, [row for report in reports for row in report.results])
    found = tuple(row for row in every if row.request.estimand.shows(row.labels))
    if not plan.roles.by and all(row.failed for row in found):
        raise DMLError(found[0].notes[0])
    warn_about(reports, job.schemas, len(groups.sizes))
    if alerted := [row.note for row in found if row.warns]:
        count = f"{len(alerted):,} of {len(found):,} rows of the result have a note. The first: "
        warn(f"{count if len(found) > 1 else ''}{alerted[0]}")
    return Results(source, plan, groups, found, every=every)


def refit_without(results: Results, controls: Collection[Name]) -> list[Estimate]:
    """The rows of a fit again, on the same folds but without some controls."""
    plan, source = replace(results.plan, omitted=tuple(controls), progress=False), results.source
    reports = run_groups(source.groups(plan.roles.by), _job(source, plan, True), {row.group for row in results.rows})
    return [row for report in reports for row in report.results]


def fit_other_rows(results: Results, source: Source) -> Results:
    """The same fit on another frame, which may lack the columns that only served to make the folds."""
    plan, names = results.plan, {*source.names, *source.index_names}
    lacking = [role for role in ("folds", "key") if not names.issuperset(inputs_of(getattr(plan.roles, role)))]
    roles = replace(plan.roles, **dict.fromkeys(lacking, ()))
    source.check_has(roles.used)
    folds = FitOptions.folds if "folds" in lacking else plan.folds
    return fit(source, replace(plan, roles=roles, folds=folds, progress=False), keep=True)  # type: ignore[arg-type]


def _job(source: Source, plan: Plan, keep: bool) -> Job[Estimate]:
    schemas = schemas_of(whole_schema(source, plan), plan)
    job = Job(plan, schemas, partial(_fit_group, keep), rows.failed)
    return replace(job, keeps="rows") if keep else replace(job, in_bulk=fit_ordinary_groups)


def _fit_group(keep: bool, group: int, first: FirstPass, plan: Plan, tick: Tick) -> list[Estimate]:
    """One group's estimates, on the rows and columns of one schema."""
    found, forms = [], (prepare_panel if first.schema.roles.unit else prepare)(first, plan)
    for prepared in forms:
        requests, notes = prepared.plan.requests, prepared.notes
        attempts: dict[Any, list[rows.Attempt]] = defaultdict(list)
        for repeat in range(plan.repeats if any(request.crossed for request in requests) else 1):
            due = {_shared(request): request for request in requests if repeat == 0 or request.crossed}
            contexts, about_folds = prepared.contexts(repeat, list(due.values()), keep)
            notes += about_folds
            learned = []
            for request, context in zip(due.values(), contexts, strict=True):
                learned.append(_learn(request, context))
                tick(1 / len(due) / plan.repeats / len(forms))
            for key, attempt in zip(due, _solve(prepared, contexts, learned, keep), strict=True):
                attempts[key].append(attempt)
            prepared.work.forget()
        evidence = evidence_of(prepared, first.raws.resident is None) if keep else None
        for request in requests:
            found += rows.over_attempts(group, prepared, request, attempts[_shared(request)], notes, evidence)
    return found


def _shared(request: Request) -> tuple[Any, ...]:
    """A key that requests with the same equations share: DML1 and DML2 differ only in how they solve them."""
    return request.estimand, request.learner, request.crossed or request.method


def _learn(request: Request, context: Context) -> list[Equation] | InapplicableError:
    try:
        return with_responses(context, request.estimand.equations)
    except InapplicableError as error:
        return error


def _solve(
    prepared: Prepared, contexts: Sequence[Context], learned: Sequence[list[Equation] | InapplicableError], keep: bool
) -> list[rows.Attempt]:
    """Solve every request's equations in the same passes, and keep no more of them than their rows need."""
    solved = solve_all(prepared, [each for own in learned if isinstance(own, list) for each in own], contexts[0].seed)
    solved = kept(prepared, solved) if keep else solved
    return [
        [(each.outcome.name, each.labels, each.arms, solved[each]) for each in own] if isinstance(own, list) else own
        for own in learned
    ]
