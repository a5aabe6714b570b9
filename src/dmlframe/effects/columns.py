"""The further columns that a question reads."""

from __future__ import annotations

from typing import Any

from dmlframe.core.errors import DMLError
from dmlframe.design.computed import Computed, inputs_of
from dmlframe.design.roles import ROLES, Columns, Name, Roles
from dmlframe.design.selection import Chooser, titled
from dmlframe.effects.derived import check_not_derived
from dmlframe.effects.fitted_rows import whole_frame
from dmlframe.results.values import Results
from dmlframe.sources.base import Source
from dmlframe.sources.memory import MemorySource


def further_columns(results: Results, columns: Columns, option: str) -> tuple[Name, ...]:
    """Columns that effects may vary with. A selector passes over every column with a role other than control."""
    source, roles = whole_frame(results), results.plan.roles
    passed = {name for role in ROLES for name in getattr(roles, role)} - set(roles.x)
    passed |= set(inputs_of(roles.y + roles.d + roles.z + roles.key)) - set(roles.x)
    chooser = Chooser(source, roles.used)
    items = chooser.items(columns, option)
    names = [name for item in items for name in chooser.expanded(item, option, lambda name: name not in passed)]
    if not names:
        raise DMLError(f"{option}= names no column.")
    for name in names:
        if name in roles.by:
            raise _contradiction(name, "by", option)
    distinct = tuple(titled(names, roles.used).values())
    check_pretreatment(source, roles, distinct, option)
    return distinct


def one_column(source: MemorySource, roles: Roles, given: Any, option: str) -> Name:
    """The column that a name or an expression stands for."""
    chooser = Chooser(source, roles.used)
    if isinstance(given, (list, set)) or len(items := chooser.items(given, option)) != 1:
        raise DMLError(f"{option}= takes a column's name or an expression, not a {type(given).__name__}.")
    if len(names := chooser.expanded(items[0], option)) != 1:
        raise DMLError(f"{option}= takes one column, but its selector gives {len(names)}.")
    return names[0]


def check_pretreatment(source: Source, roles: Roles, names: tuple[Name, ...], option: str) -> None:
    """Refuse columns that were not fixed before treatment. A lag of the outcome was."""
    barred = {name: role for role in ("y", "d", "z") for name in getattr(roles, role)}
    rowwise = [name for name in names if isinstance(name, Computed) and name.recipe.rowwise and name not in roles.x]
    for name in (*names, *inputs_of(rowwise)):
        if name in barred:
            raise _contradiction(name, barred[name], option)
    check_not_derived(source, roles, names, option)


def _contradiction(name: Name, role: str, option: str) -> DMLError:
    return DMLError(
        f"Column {name!r} is in both {role}= and {option}=, which contradict each other. Leave it out of {option}=."
    )
