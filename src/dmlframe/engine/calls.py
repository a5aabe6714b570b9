"""From a frame and options to rows: what `fit`, `analyze` and `estimate` share."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from dmlframe.core.errors import DMLError, one_of, warn
from dmlframe.design.raw import Schema
from dmlframe.engine.carried import Carried
from dmlframe.engine.estimate import estimate_group
from dmlframe.engine.groups import Job, run_groups, warn_about
from dmlframe.engine.plan import Plan, Request, choices, requests_of
from dmlframe.engine.routes import choose_route
from dmlframe.engine.rows import Row
from dmlframe.engine.schemas import schemas_of, whole_schema
from dmlframe.learners.given import Given
from dmlframe.models.base import Learners
from dmlframe.sources.base import Groups, Source

S = TypeVar("S", bound=Source)
_SETTINGS = {setting.name for setting in fields(Plan)} - {"folds", "propensity", "repeats"}
RESULT_COLUMNS = (
    *("term", "method", "learner", "outcome", "estimand", "contrast", "n_obs", "note", "interval"),
    *("statistic", "p_value", "p_adjusted", "estimate", "std_error", "conf_low", "conf_high"),
)


@dataclass(frozen=True, eq=False)
class Results:
    source: Source
    plan: Plan
    groups: Groups
    rows: tuple[Row, ...]


def plan_of(source: S, options: Mapping[str, Any]) -> tuple[S, Plan]:
    """Check a verb's options. Without `x`, the columns are residuals already."""
    carried = None
    if "x" not in options:
        carried = Carried.find(source, options["y"])
        if carried is None and (options["y"] is None or options["d"] is None):
            raise DMLError("Name the residuals in y= and d=: the frame has no 'dml_design' column from with_residuals.")
        options = options if carried is None else carried.completed(dict(options))
    folds, propensity, repeats = options.get("folds"), options.get("propensity"), options.get("repeats", 1)
    counted = isinstance(folds, numbers.Number)
    in_column = not isinstance(propensity, numbers.Number | None) and str(propensity) != "constant"
    columns = {**options, "folds": None if counted else folds, "propensity": propensity if in_column else None}
    source, roles = source.resolved(columns)
    for role in ("y", "d"):
        if not getattr(roles, role):
            raise DMLError(f"{role}= names no column.")
    if roles.propensity and len(roles.z or roles.d) > 1:
        raise DMLError("A propensity= column describes one treatment or instrument. Fit each in a call of its own.")
    if "x" in options:
        if options["x"] is None:
            raise DMLError("x= is required: name the controls, or pass x=[] for none.")
        if not counted and not roles.folds:
            raise DMLError("folds= must be a count, a column or a list of columns.")
        replaced = {role: options[f"learner_{role}"] for role in "ydz"}
        requests = requests_of(
            roles, options.get("method", "dml2"), options["learner"], replaced, options.get("estimand", "coef")
        )
    else:
        if counted:
            raise DMLError("folds= must name the fold column that the residuals were made on.")
        methods = choices("method", options["method"], ("dml1", "dml2"))
        requests = tuple(Request(method, None, "coef", Learners(Given(), Given(), Given())) for method in methods)
    if carried is not None:
        roles = replace(roles, marks=carried.marks, design=(carried.column,) if len(carried.designs) > 1 else ())
    if steadies := isinstance(repeats, str):
        one_of("repeats=", repeats, ("auto",))
        repeats = 1
    if roles.folds and repeats not in (1, len(roles.folds)):
        raise DMLError(f"repeats={repeats!r} needs a fold column for each repeat, but folds= names {len(roles.folds)}.")
    return source, Plan(
        roles,
        requests,
        folds=folds if counted else 1,  # type: ignore[arg-type]
        repeats=len(roles.folds) or repeats,
        steadies=steadies and not roles.folds,
        infers=options.get("cluster") is None or bool(roles.cluster),
        carried=carried,
        propensity="column" if in_column else propensity,
        **{name: value for name, value in options.items() if name in _SETTINGS},
    )


def estimation_job(plan: Plan, keep: bool) -> Job[Row]:
    def failure(group: int, schema: Schema, rows: int, cause: str) -> list[Row]:
        return [
            Row(group, request, term, outcome, contrast, rows, (cause,))
            for request in plan.serving(schema).requests
            for outcome in schema.roles.y
            for term in schema.roles.d
            for contrast in _contrasts(schema, term)
        ]

    return Job(
        lambda group, prepared, tick: estimate_group(group, prepared, keep, tick),
        failure,
        True,
        "rows" if keep else None,
    )


def _contrasts(schema: Schema, term: Any) -> list[str | None]:
    labels = schema.values[term].labels if term in schema.codes else ()
    arms = labels[1:] if schema.pair is None or not labels else [labels[schema.pair[1]]]
    return [f"{label} - {labels[0]}" for label in arms] or [None]


def run(source: Source, plan: Plan, keep: bool) -> Results:
    """With `keep`, each row holds on to its evidence."""
    for name in plan.roles.by:
        if str(name) in RESULT_COLUMNS:
            raise DMLError(f"The by= column {name!r} has the name of a column of the result. Rename it.")
    source.kind.check_distinct(RESULT_COLUMNS, plan.roles.by)
    source = choose_route(source, plan, keep)
    schemas = schemas_of(whole_schema(source, plan), plan)
    groups = source.groups(plan.roles.by)
    reports = run_groups(groups, schemas, plan, estimation_job(plan, keep))
    rows = _in_order(plan, [row for report in reports for row in report.results])
    if not plan.roles.by and all(row.failed for row in rows):
        raise DMLError(rows[0].notes[0])
    warn_about(reports, schemas)
    if alerted := [row for row in rows if row.warns]:
        where = (
            f"{len(alerted):,} of {len(rows):,} rows of the result have a note. The first: " if len(rows) > 1 else ""
        )
        warn(where + " ".join(alerted[0].notes))
    if plan.carried is not None and not plan.carried.named:
        rows = _as_first_named(plan.carried, rows)
    return Results(source, plan, groups, rows)


def _as_first_named(carried: Carried, rows: tuple[Row, ...]) -> tuple[Row, ...]:
    """Rows of residuals, labelled as the fit of the columns that they were made from."""
    outcomes, terms = ({name: each for fit in carried.fits for name, each in fit[role].items()} for role in "yd")

    def renamed(row: Row) -> Row:
        term, contrast = terms.get(str(row.term), (row.term, row.contrast))
        request = row.request._replace(learner=carried.designs[0]["learner"])
        return replace(
            row, request=request, outcome=outcomes.get(str(row.outcome), row.outcome), term=term, contrast=contrast
        )

    return tuple(map(renamed, rows))


def _in_order(plan: Plan, rows: list[Row]) -> tuple[Row, ...]:
    """By group, and then in the order of the result's columns, each as the caller listed it."""
    roles = plan.roles
    pairs = list(dict.fromkeys(request[:2] for request in plan.requests))
    estimands = list(dict.fromkeys(request.estimand for request in plan.requests))
    return tuple(
        sorted(
            rows,
            key=lambda row: (
                row.group,
                roles.d.index(row.term),
                pairs.index(row.request[:2]),
                roles.y.index(row.outcome),
                estimands.index(row.request.estimand),
            ),
        )
    )
