"""Which column plays which part."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from dmlframe.core.errors import DMLError, unknown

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
    design: tuple[Name, ...] = ()  # the column in which residuals carry their design
    marks: tuple[Name, ...] = ()  # columns whose cells that design may cluster on or absorb
    always: tuple[Name, ...] = ()
    x: tuple[Name, ...] = ()  # last, so that its selectors can pass over the others

    @property
    def used(self) -> tuple[Name, ...]:
        return tuple(dict.fromkeys(name for role in _ROLES for name in getattr(self, role)))


_ROLES = [role.name for role in fields(Roles)]


def resolve(columns: Sequence[Name], dtypes: Callable[[], Sequence[pl.DataType]], given: Mapping[str, Any]) -> Roles:
    """Expand selectors and check the names. `dtypes` is called only if a selector needs it."""
    counts = Counter(columns)
    role_of: dict[Name, str] = {}

    def claim(name: Name, role: str) -> None:
        if counts[name] > 1:
            raise DMLError(f"The frame has {counts[name]} columns named {name!r}. Rename or drop all but one.")
        other = role_of.setdefault(name, role)
        if not _is_free(other, role) and {other, role} != {"cluster", "x"}:  # strata, if named in both
            raise DMLError(f"Column {name!r} is in both {other}= and {role}=. A column has one role.")

    # Names come first, so that a selector passes over them whichever role is earlier.
    items = {role: items_of(given.get(role), role, counts) for role in _ROLES}
    for role in _ROLES:
        for item in items[role]:
            if not isinstance(item, pl.Expr):
                claim(item, role)
    found: dict[str, tuple[Name, ...]] = {}
    for role in _ROLES:
        names: list[Name] = []
        for item in items[role]:
            if not isinstance(item, pl.Expr):
                names.append(item)
                continue
            selected = expand(item, columns, dtypes(), role)
            free = [name for name in selected if _is_free(role_of.get(name, role), role)]
            if not free:
                raise DMLError(f"The selector {item} in {role}= matches no column that is free for that role.")
            for name in free:
                claim(name, role)
            names += free
        found[role] = tuple(dict.fromkeys(names))
    for role in _SINGLE:
        if len(found[role]) > 1:
            raise DMLError(f"{role}= takes one column, not {len(found[role])}.")
    if len(found["cluster"]) > 2:
        raise DMLError(f"cluster= takes one or two columns, not {len(found['cluster'])}.")
    found["x"] = tuple(dict.fromkeys(found["x"] + found["always"]))
    return Roles(**found)


def _is_free(taken: str, wanted: str) -> bool:
    return taken == wanted or {taken, wanted} in _MAY_SHARE


def items_of(value: Any, role: str, columns: Collection[Name]) -> list[Any]:
    """The selectors and the known names in one option."""
    whole = isinstance(value, tuple) and _is_name(value) and value in columns  # pandas columns of several levels
    items = [value] if whole else as_list(value)
    items = [item.item() if isinstance(item, (np.str_, np.number)) else item for item in items]
    for item in items:
        if isinstance(item, pl.Expr):
            continue
        if not _is_name(item) or (isinstance(value, np.ndarray) and value.dtype.kind == "f" and item not in columns):
            kind = type(value if _is_name(item) else item).__name__
            raise DMLError(f"{role}= takes column names, not a {kind}. Add it to the frame first.")
        if item not in columns:
            raise _unknown_column(item, role, columns)
    return items


def _is_name(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_name, value))
    return isinstance(value, Hashable) and not isinstance(value, (bool, pl.Series, pl.Expr))


def _unknown_column(name: Name, role: str, columns: Collection[Name]) -> DMLError:
    for column in columns:
        parts = [part.strip('" ') for part in re.split("[;,|\t]", str(column))]
        if len(parts) > 2 and name in parts:
            return DMLError(
                f"Unknown column in {role}=: {name!r}. It is part of the name {str(column)[:80]!r}: "
                "was the file read with the wrong separator?"
            )
    return unknown(f"column in {role}=:", name, columns)


def as_list(value: Any) -> list[Any]:
    """One value or several, as a list. An array of data is one (wrong) value, not a list of names."""
    if value is None:
        return []
    several = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    is_data = hasattr(value, "to_numpy") and not hasattr(value, "get_loc")  # a pandas Index holds names
    return list(value) if several and not is_data else [value]


def expand(selector: pl.Expr, columns: Sequence[Name], dtypes: Sequence[pl.DataType], role: str) -> list[Name]:
    by_text: dict[str, Name] = {}
    for name in columns:
        text = str(name)
        while text in by_text:  # a name that is repeated, or 1 beside "1", must still hold its place
            text += " "
        by_text[text] = name
    schema = dict(zip(by_text, dtypes, strict=True))
    try:
        return [by_text[name] for name in pl.selectors.expand_selector(schema, selector, strict=False)]
    except TypeError:
        raise DMLError(
            f"{role}= takes names and selectors, not the expression {selector}. Add it as a column."
        ) from None
    except pl.exceptions.ColumnNotFoundError as error:
        raise DMLError(f"A selector in {role}= names a missing column: {str(error).splitlines()[0]}") from None
    except pl.exceptions.PolarsError as error:
        raise DMLError(f"A selector in {role}= cannot be used: {str(error).splitlines()[0]}") from None
