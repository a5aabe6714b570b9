"""The columns of every role of one call, with the rules on which roles may share a column."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import polars as pl

from dmlframe.core.errors import DMLError, listed, warn
from dmlframe.design import formulas
from dmlframe.design.computed import Computed, inputs_of
from dmlframe.design.roles import OF_DESIGNS, REDUNDANT, ROLES, Name, Roles, contradict
from dmlframe.design.selection import Chooser, Table, titled

_SINGLE = ("weights", "frequencies", "key", "serial", *OF_DESIGNS)
# A selector passes over a column with any other role, except in these pairs.
_SELECTED_TWICE = ({"cluster", "absorb"}, {"cluster", "key"}, {"x", "always"}, {"cluster", "stratify"})
_HIDE_THEIR_INPUTS = ("y", "d", "z", "key")  # the sales behind an outcome of log sales are no control


def resolve(table: Table, given: Mapping[str, Any]) -> Roles:
    """The columns of each role. Only roles that contradict each other may not share one."""
    chooser = Chooser(table)
    options = {role: chooser.items(given[role], role) for role in ROLES if given.get(role) is not None}
    items = {(role, place): item for role, own in options.items() for place, item in enumerate(own)}
    chosen: dict[tuple[str, int], list[Name]] = {}
    roles_of: dict[Name, list[str]] = {}
    hidden: dict[Name, tuple[str, Computed]] = {}  # inputs that selectors pass over, and what is computed from each
    passed: dict[Name, None] = {}  # those that a selector did pass over

    def is_free(role: str, name: Name) -> bool:
        if any(other != role and {other, role} not in _SELECTED_TWICE for other in roles_of.get(name, ())):
            return False
        if name in hidden and name not in roles_of and hidden[name][0] != role:
            passed[name] = None
            return False
        return True

    # Names may refer to computed columns, and selectors pass over both, whichever role is earlier.
    for (role, place), item in sorted(items.items(), key=lambda pair: _turn(pair[1])):
        chosen[role, place] = chooser.expanded(item, role, partial(is_free, role))
        for name in chosen[role, place]:
            _claim(roles_of.setdefault(name, []), name, role)
            if isinstance(name, Computed) and role in _HIDE_THEIR_INPUTS:
                hidden |= dict.fromkeys(inputs_of([name]), (role, name))
    for (role, place), item in items.items():
        if isinstance(item, formulas.Formula):
            _check_exogenous(item, role, inputs_of(chosen[role, place]), roles_of)
    for name in passed:
        role, made = hidden[name]
        if name not in roles_of and len(made.recipe.inputs) > 1 and name != inputs_of([made])[0]:
            warn(
                f"A selector passed over {name!r}, since {made!r} in {role}= is computed from it. "
                "If it is a control, list it by name. If not, exclude it from the selector."
            )
    titles = titled(name for key in items for name in chosen[key])
    found: dict[str, list[Name]] = {role: [] for role in options}
    for role, place in items:
        found[role] += map(titles.__getitem__, chosen[role, place])
    return _roles(found)


def _turn(item: Any) -> int:
    """When an item is read: expressions and formulas first, then names, and last whatever holds a selector."""
    if type(item) is str:
        return 1
    return 2 if isinstance(item, pl.Expr) and item.meta.has_multiple_outputs() else 0


def _claim(held: list[str], name: Name, role: str) -> None:
    """Add a role to those that a column has `held` so far, unless it contradicts one."""
    for other in held:
        if contradict(other, role):
            first, second = sorted((other, role), key=ROLES.index)
            raise DMLError(
                f"Column {name!r} is in both {first}= and {second}=, which contradict each other. Leave it out of one."
            )
    held.append(role)


def _check_exogenous(
    given: formulas.Formula, role: str, inputs: list[Name], roles_of: Mapping[Name, list[str]]
) -> None:
    """A regression's formula holds the treatment too, and here its terms would be taken for controls."""
    if inside := [name for name in inputs if {"y", "d"} & set(roles_of.get(name, ()))]:
        raise DMLError(
            f"{given} in {role}= reads {listed(inside)}, an outcome or a treatment. Leave those terms out. "
            "For an effect that varies, list the interaction in d=, or use cate."
        )


def _roles(found: Mapping[str, list[Name]]) -> Roles:
    """The roles, without repeated or redundant columns. Too many columns in one role are refused."""
    names = {role: tuple(dict.fromkeys(own)) for role, own in found.items()}
    for role in _SINGLE:
        if (count := len(names.get(role, ()))) > 1:
            raise DMLError(f"{role}= takes one column, not {count}.")
    if (count := len(names.get("cluster", ()))) > 2:
        raise DMLError(f"cluster= takes one or two columns, not {count}.")
    names["x"] = tuple(dict.fromkeys(names.get("x", ()) + names.get("always", ())))
    for role, others in REDUNDANT.items():
        if fixed := {name for other in others for name in found.get(other, ())}:
            names[role] = tuple(name for name in names.get(role, ()) if name not in fixed)
    return Roles(**names)
