"""A policy's rule as a narwhals expression."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import date, datetime, time
from functools import reduce
from operator import and_

import narwhals.stable.v2 as nw

from dmlframe.core.errors import DMLError
from dmlframe.effects.policy_conditions import Among, Case, Condition, Equal, Group, Value

# Libraries differ in what they strip by default. This is Unicode's white space, as the fit reads it.
_BLANK = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def expression_of(groups: Sequence[Group]) -> nw.Expr:
    """A row of no group gets null."""
    if not groups[0].keys:
        return _rule(groups[0].rule)
    return nw.coalesce([nw.when(reduce(and_, map(_condition, keys))).then(_rule(rule)) for keys, rule in groups])


def _rule(rule: Case | str | bool) -> nw.Expr:
    if not isinstance(rule, Case):
        return nw.lit(rule)
    return nw.when(_condition(rule.condition)).then(_rule(rule.then)).otherwise(_rule(rule.otherwise))


def _condition(condition: Condition) -> nw.Expr:
    """True where the condition holds, and false elsewhere, also on nulls."""
    name = condition.column
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        raise DMLError(f"An expression would read the name of the column {name!r} as a pattern. Rename it in the fit.")
    column = nw.col(name)
    present = ~column.is_null()
    if isinstance(condition, Among):
        text = column.cast(nw.String)
        among = present & text.is_in(list(condition.labels)) if condition.labels else ~present
        return among | ~present | (text.str.strip_chars(_BLANK) == "") if condition.missing else among
    values = column
    if condition.unit in ("number", "boolean"):
        values = column.cast(nw.Float64)
        present &= values <= math.inf  # false for NaN, whether a library sorts it last or compares it with nothing
    elif condition.unit in ("date", "timestamp"):
        values = column.cast(nw.Datetime("us"))
    elif condition.unit == "instant":
        values = column.dt.convert_time_zone("UTC").cast(nw.Datetime("us", "UTC"))
    if isinstance(condition, Equal):
        if condition.value is None:
            return ~present
        return present & (values == _comparable(condition.value))
    if condition.limit is None:
        return present
    limit = _comparable(condition.limit)
    return present & (values > limit if condition.above else values <= limit)


def _comparable(value: Value) -> Value:
    if type(value) is date:  # pandas holds dates as timestamps
        return datetime.combine(value, time())
    return float(value) if isinstance(value, bool) else value
