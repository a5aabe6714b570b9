"""From roles and columns to the schema of a fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dmlframe.design import columns
from dmlframe.design.columns import Column, Field
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Name, Roles
from dmlframe.errors import DMLError, unknown


def schema_of(
    roles: Roles, column: Callable[[Name], Column], missing: str = "drop", reference: Any = None, arms: bool = False
) -> Schema:
    """Decide how to read each column. `reference` is one level, or a dict with one for each treatment."""
    references = reference if isinstance(reference, Mapping) else _references(roles, column, reference)
    for name in references:
        if name not in roles.d:
            raise unknown("treatment in reference=:", name, roles.d)
    values: dict[Name, Field] = {name: columns.outcome_field(column(name)) for name in roles.y}
    values |= {name: columns.treatment_field(column(name), references.get(name), arms) for name in roles.d}
    for role in ("x", "z"):
        values |= {name: columns.control_field(column(name), role) for name in getattr(roles, role)}
    for role in ("weights", "propensity"):
        values |= {name: columns.number_field(column(name), role) for name in getattr(roles, role)}
    values |= {name: columns.fold_field(column(name)) for name in roles.folds}
    labels = {
        name: columns.label_field(column(name), role)
        for role in ("key", "absorb", "cluster", "by")
        for name in getattr(roles, role)
    }
    return Schema(roles, values, labels, missing)


def _references(roles: Roles, column: Callable[[Name], Column], reference: Any) -> dict[Name, Any]:
    if reference is None:
        return {}
    labelled = roles.d if len(roles.d) == 1 else [name for name in roles.d if columns.is_text(column(name).dtype)]
    if not labelled:
        raise DMLError("With several numeric treatments, reference= must be a dict of treatment to untreated level.")
    # Beside a treatment that has the level, a yes/no treatment keeps its own order.
    if len(labelled) > 1:
        labelled = [name for name in labelled if str(reference) in columns.observed_levels(column(name))] or labelled
    return dict.fromkeys(labelled, reference)
