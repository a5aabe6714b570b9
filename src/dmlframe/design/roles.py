"""Which column plays which part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import polars as pl

from dmlframe.errors import DMLError, unknown

Name: TypeAlias = Hashable
Columns: TypeAlias = Name | pl.Expr | Iterable[Name | pl.Expr]

_SINGLE = ("weights", "key", "propensity")
_MAY_SHARE = ({"cluster", "absorb"}, {"cluster", "key"}, {"x", "always"}, {"cluster", "stratify"})


@dataclass(frozen=True)
class Roles:
    y: tuple[Name, ...] = ()
    d: tuple[Name, ...] = ()
    z: tuple[Name, ...] = ()
    by: tuple[Name, ...] = ()
    cluster: tuple[Name, ...] = ()
    absorb: tuple[Name, ...] = ()
    weights: tuple[Name, ...] = ()
    key: tuple[Name, ...] = ()
    folds: tuple[Name, ...] = ()
    propensity: tuple[Name, ...] = ()
    stratify: tuple[Name, ...] = ()
    always: tuple[Name, ...] = ()
    x: tuple[Name, ...] = ()  # last, so that its selectors can pass over the others

    @property
    def used(self) -> tuple[Name, ...]:
        return tuple(dict.fromkeys(name for role in _ROLES for name in getattr(self, role)))


_ROLES = [role.name for role in fields(Roles)]


def resolve(columns: Sequence[Name], dtypes: Callable[[], Sequence[pl.DataType]], given: Mapping[str, Any]) -> Roles:
    """Expand selectors and check the names. `dtypes` is called only if a selector needs it."""
    counts = Counter(columns)
    found: dict[str, tuple[Name, ...]] = {}
    role_of: dict[Name, str] = {}
    for role in _ROLES:
        names: dict[Name, None] = {}
        for item in as_list(given.get(role)):
            if isinstance(item, pl.Expr):
                selected = _expand(item, columns, dtypes(), role)
                free = [name for name in selected if role_of.get(name, "always") == "always"]
                if not free:
                    raise DMLError(f"The selector {item} in {role}= matches no column that is free for that role.")
                names.update(dict.fromkeys(free))
            elif not isinstance(item, Hashable) or isinstance(item, (bool, pl.Series)):
                raise DMLError(f"{role}= takes column names, not a {type(item).__name__}. Add it to the frame first.")
            else:
                names[item] = None
        for name in names:
            if name not in counts:
                raise unknown(f"column in {role}=:", name, counts)
            if counts[name] > 1:
                raise DMLError(f"The frame has {counts[name]} columns named {name!r}. Rename or drop all but one.")
            other = role_of.setdefault(name, role)
            if other != role and {other, role} not in _MAY_SHARE:
                hint = " To hold its levels fixed, use absorb=." if {other, role} == {"cluster", "x"} else ""
                raise DMLError(f"Column {name!r} is in both {other}= and {role}=. A column has one role.{hint}")
        found[role] = tuple(names)
    for role in _SINGLE:
        if len(found[role]) > 1:
            raise DMLError(f"{role}= takes one column, not {len(found[role])}.")
    if given.get("cluster") is None:
        found["cluster"] = found["absorb"][:1]
    if len(found["cluster"]) > 2:
        raise DMLError(f"cluster= takes one or two columns, not {len(found['cluster'])}.")
    found["x"] = tuple(dict.fromkeys(found["x"] + found["always"]))
    return Roles(**found)


def as_list(value: Any) -> list[Any]:
    """One value or several, as a list. An array of data is one (wrong) value, not a list of names."""
    if value is None:
        return []
    several = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    is_data = hasattr(value, "to_numpy") and not hasattr(value, "get_loc")  # a pandas Index holds names
    return list(value) if several and not is_data else [value]


def _expand(selector: pl.Expr, columns: Sequence[Name], dtypes: Sequence[pl.DataType], role: str) -> list[Name]:
    by_text = {str(name): name for name in columns}
    schema = {str(name): dtype for name, dtype in zip(columns, dtypes, strict=True)}
    try:
        return [by_text[name] for name in pl.selectors.expand_selector(schema, selector, strict=False)]
    except TypeError:
        raise DMLError(
            f"{role}= takes names and selectors, not the expression {selector}. Add it as a column."
        ) from None
    except pl.exceptions.ColumnNotFoundError as error:
        raise DMLError(f"A selector in {role}= names a missing column: {str(error).splitlines()[0]}") from None
