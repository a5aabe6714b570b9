"""Which rows and columns each request of a call is fitted on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dmlframe.design.columns import Field
from dmlframe.design.raw import Schema
from dmlframe.design.roles import OF_ESTIMANDS, Name
from dmlframe.design.schemas import schema_of
from dmlframe.planning.plan import Plan
from dmlframe.planning.requests import Request
from dmlframe.sources.base import Source


def whole_schema(source: Source, plan: Plan) -> Schema:
    """How to read every column that the plan uses."""
    whole = schema_of(plan.roles, source.column, _missing(plan, plan.requests[0]), plan.reference, plan.compares_arms)
    if plan.carried is None:
        return whole
    values = {name: Field(name, "level", plan.carried.texts) for name in plan.roles.design}
    labels = {name: Field(name, "hash") for name in plan.roles.marks}
    return replace(whole, values={**whole.values, **values}, labels={**labels, **whole.labels})


def _missing(plan: Plan, request: Request) -> str:
    """How a request treats a missing control. By default an experiment keeps the row, as do learners that can."""
    if plan.missing not in ("auto", "weight"):
        return plan.missing
    experiment = plan.propensity is not None or request.estimand.randomised
    keeps = experiment or (request.crossed and all(each.takes_missing for each in request.learners))
    return "indicator" if keeps else "drop"


def _keeps_unobserved(plan: Plan, request: Request) -> bool:
    """Whether a request adjusts for missing outcomes. A regression on the complete rows has no need to."""
    asked = plan.missing == "weight" or "response_instrument" in request.estimand.columns
    return asked and request.crossed and plan.missing != "raise"


def schemas_of(whole: Schema, plan: Plan) -> list[Schema]:
    """The schemas to fit, each of which says which requests it serves."""
    if plan.given:
        return _of_residuals(whole, plan)
    roles = whole.roles
    divides = not roles.z and (len(roles.d) > 1 or bool(_arms(whole, roles.d[0])))
    kinds = defaultdict(list)
    for place, request in enumerate(plan.requests):
        jointly = divides and plan.adapts(request) and request.estimand.treatment == "regressors"
        own = tuple(request.estimand.columns.items())
        kinds[_missing(plan, request), _keeps_unobserved(plan, request), jointly, own].append(place)
    schemas: list[Schema] = []
    for (missing, unobserved, jointly, own), places in kinds.items():
        schema = replace(whole, keeps_unobserved=True) if unobserved else whole
        if len(kinds) > 1:
            columns: dict[str, Any] = dict.fromkeys(OF_ESTIMANDS, ()) | {role: (name,) for role, name in own}
            columns |= {"z": ()} if columns["response_instrument"] else {}
            schema = replace(schema, roles=replace(roles, **columns), missing=missing, requests=tuple(places))
        schema = schema.as_panel() if schema.roles.unit else schema
        if jointly:
            schemas += _joint_or_paired(schema)
        else:
            schemas += [schema] if schema.roles.z else [_only(schema, (name,)) for name in roles.d]
    return schemas


def pairs_of(schema: Schema, name: Name) -> list[Schema]:
    """A schema for each arm beside the reference, since one regression would charge an arm's effect to the others."""
    return [replace(schema, pair=(name, arm)) for arm in _arms(schema, name)]


def _arms(schema: Schema, name: Name) -> range:
    """The arms other than the reference, if there are several."""
    count = len(schema.values[name].labels) if name in schema.codes else 0
    return range(1, count if count > 2 else 0)


def _joint_or_paired(schema: Schema) -> Iterator[Schema]:
    """One schema for all treatments, so that one may be another's square, but pairs for one with several arms."""
    if joint := tuple(name for name in schema.roles.d if not _arms(schema, name)):
        yield _only(schema, joint)
    for name in schema.roles.d:
        yield from pairs_of(_only(schema, (name,)), name)


def _only(schema: Schema, names: tuple[Name, ...]) -> Schema:
    """Some of the treatments, with the others among the controls."""
    roles = schema.roles
    if not (rest := tuple(name for name in roles.d if name not in names)):
        return schema
    return replace(schema, roles=replace(roles, d=names, x=roles.x + rest), siblings=rest)


def _of_residuals(whole: Schema, plan: Plan) -> list[Schema]:
    """The schemas of residuals. Those that were made for pairs of arms are estimated by those pairs."""
    roles, schemas = whole.roles, []
    for fit in plan.carried.fits if plan.carried else ():
        y, d = (tuple(name for name in getattr(roles, role) if str(name) in fit[role]) for role in "yd")
        if "arm" in fit and y and d:
            schemas.append(replace(whole, roles=replace(roles, y=y, d=d), pair=(d[0], fit["arm"])))
    return schemas or [whole]
