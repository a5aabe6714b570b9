"""Which column plays which part, and which parts one column cannot play at once."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import polars as pl

Name: TypeAlias = Hashable  # a column's label, the name of an index level, or a `Computed` column
Columns: TypeAlias = Name | pl.Expr | Iterable[Name | pl.Expr]  # also narwhals expressions and formulas


@dataclass(frozen=True)
class Roles:
    y: tuple[Name, ...] = ()
    d: tuple[Name, ...] = ()
    z: tuple[Name, ...] = ()
    by: tuple[Name, ...] = ()
    cluster: tuple[Name, ...] = ()
    serial: tuple[Name, ...] = ()
    absorb: tuple[Name, ...] = ()
    weights: tuple[Name, ...] = ()
    frequencies: tuple[Name, ...] = ()
    key: tuple[Name, ...] = ()
    folds: tuple[Name, ...] = ()
    propensity: tuple[Name, ...] = ()
    unit: tuple[Name, ...] = ()  # this and the next four are named by an estimand
    time: tuple[Name, ...] = ()
    running: tuple[Name, ...] = ()
    denominator: tuple[Name, ...] = ()
    response_instrument: tuple[Name, ...] = ()
    stratify: tuple[Name, ...] = ()
    design: tuple[Name, ...] = ()  # the column in which residuals carry their design
    marks: tuple[Name, ...] = ()  # columns whose cells that design may cluster on or absorb
    always: tuple[Name, ...] = ()
    x: tuple[Name, ...] = ()  # last, so that its selectors can pass over the others

    @property
    def used(self) -> tuple[Name, ...]:
        return tuple(dict.fromkeys(name for role in ROLES for name in getattr(self, role)))


ROLES = [role.name for role in fields(Roles)]
OF_DESIGNS = ("unit", "time", "running")
OF_ESTIMANDS = (*OF_DESIGNS, "denominator", "response_instrument")

# A pair that is not listed, in either order, may share a column.
_CONTRADICTIONS = {
    "y": set(ROLES) - {"y", "denominator"},
    "d": {"z", "x", "always", "by", "absorb", "folds", "weights", "propensity", *OF_ESTIMANDS},
    "z": {"x", "always", "by", "absorb", "folds", "weights", "propensity"},
    "folds": {"x", "always", "by", "weights", "propensity"},
    "by": {"cluster", "key", *OF_DESIGNS},  # a group would be a single cluster, row, unit or period
    "time": {"unit", "weights"},
    "frequencies": set(ROLES) - {"frequencies"},
    "response_instrument": {"x", "always", "by", "absorb", "folds", "weights"},
    "key": {"absorb"},
    "serial": {"by", "cluster"},
}
# A column with one of the later roles is held fixed already, so the first role has nothing left to do.
REDUNDANT = {"x": ("by", "absorb"), "always": ("by", "absorb"), "absorb": ("by",)}


def contradict(first: str, second: str) -> bool:
    """Whether one column cannot have both roles."""
    return second in _CONTRADICTIONS.get(first, ()) or first in _CONTRADICTIONS.get(second, ())


def among(name: Any, names: Collection[Name]) -> Name:
    """The one of `names` that the caller means: itself, or else the one that reads as this text."""
    if not isinstance(name, str) or name in names:
        return name
    return next((each for each in names if str(each) == name), name)


def as_list(value: Any) -> list[Any]:
    """One value or several, as a list. An array of data is one (wrong) value, not a list of names."""
    if value is None:
        return []
    several = isinstance(value, (Collection, Iterator)) and not isinstance(value, (str, bytes))
    is_data = hasattr(value, "to_numpy") and not hasattr(value, "get_loc")  # a pandas Index holds names
    return list(value) if several and not is_data else [value]
