"""The further columns that a question reads."""

from __future__ import annotations

from collections import Counter
from dataclasses import fields

import polars as pl

from dmlframe.core.errors import DMLError
from dmlframe.design.roles import Columns, Name, expand, items_of
from dmlframe.effects.derived import check_not_derived
from dmlframe.effects.questions import in_memory
from dmlframe.engine.calls import Results


def further_columns(results: Results, columns: Columns, option: str) -> tuple[Name, ...]:
    """Names that effects may vary with. A selector passes over every column with a role other than control."""
    source, roles = in_memory(results, f"{option}="), results.plan.roles
    barred = {name: role for role in ("y", "d", "z", "by") for name in getattr(roles, role)}
    passed = {name for role in fields(roles) if role.name not in ("x", "always") for name in getattr(roles, role.name)}
    counts = Counter(source.names)
    names: list[Name] = []
    for item in items_of(columns, option, counts):
        if not isinstance(item, pl.Expr):
            names.append(item)
        elif free := [name for name in expand(item, source.names, source.dtypes(), option) if name not in passed]:
            names += free
        else:
            raise DMLError(f"The selector {item} in {option}= matches no column that is free for that role.")
    if not names:
        raise DMLError(f"{option}= names no column.")
    for name in names:
        if counts[name] > 1:
            raise DMLError(f"The frame has {counts[name]} columns named {name!r}. Rename or drop all but one.")
        if name in barred:
            raise DMLError(f"Column {name!r} is in both {barred[name]}= and {option}=. A column has one role.")
    distinct = tuple(dict.fromkeys(names))
    check_not_derived(source, roles, distinct, option)
    return distinct
