"""From roles and columns to the schema of a fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dmlframe.core.errors import DMLError, unknown
from dmlframe.design import fields
from dmlframe.design.columns import Column, Field, is_text, observed_levels
from dmlframe.design.periods import period_field, serial_field
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Name, Roles, among
from dmlframe.design.text import Misreading, MisreadTextError


def schema_of(
    roles: Roles, column: Callable[[Name], Column], missing: str = "drop", reference: Any = None, arms: bool = False
) -> Schema:
    """Decide how to read each column. `reference` is one level, or a dict with one for each treatment."""
    references = reference if isinstance(reference, Mapping) else _references(roles, column, reference)
    references = {among(name, roles.d): level for name, level in references.items()}
    for name in references:
        if name not in roles.d:
            raise unknown("treatment in reference=:", name, roles.d)
    values: dict[Name, Field] = {}
    misread: list[Misreading] = []

    def read(name: Name, field_of: Callable[..., Field], *options: Any) -> None:
        try:
            values[name] = field_of(column(name), *options)
        except MisreadTextError as error:  # a file that spoils one column tends to spoil several
            misread.extend(error.found)
        except DMLError:
            if not misread:  # otherwise it probably has the same cause
                raise

    for name in roles.y:
        read(name, fields.outcome_field)
    for name in roles.d:
        read(name, fields.treatment_field, references.get(name), arms)
    for role in ("weights", "frequencies", "propensity"):
        for name in getattr(roles, role):
            read(name, fields.number_field, role)
    for name in roles.denominator:
        if name not in values:
            read(name, fields.number_field, "denominator")
    for name in roles.running:
        read(name, fields.number_field, "running")
    for role in ("x", "z", "response_instrument"):  # after the weights: a column that is both counts as a control
        for name in getattr(roles, role):
            read(name, fields.control_field, role)
    if misread:
        raise MisreadTextError(misread)
    values |= {name: fields.fold_field(column(name)) for name in roles.folds}
    periods = {name: period_field(column(name)) for name in roles.time}
    labels = {
        name: fields.label_field(column(name), role)
        for role in ("key", "absorb", "cluster", "by", "unit")
        for name in getattr(roles, role)
    }
    labels |= {name: serial_field(column(name)) for name in roles.serial}
    return Schema(roles, periods | values, labels, missing, periods=periods)


def _references(roles: Roles, column: Callable[[Name], Column], reference: Any) -> dict[Name, Any]:
    if reference is None:
        return {}
    labelled = roles.d if len(roles.d) == 1 else [name for name in roles.d if is_text(column(name).dtype)]
    if not labelled:
        raise DMLError("With several numeric treatments, reference= must be a dict of treatment to untreated level.")
    # Beside a treatment that has the level, a yes/no treatment keeps its own order.
    if len(labelled) > 1:
        labelled = [name for name in labelled if str(reference) in observed_levels(column(name))] or labelled
    return dict.fromkeys(labelled, reference)
