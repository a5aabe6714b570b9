"""The costs and the rules that a caller gives a policy."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.errors import DMLError, listed, unknown
from dmlframe.design.columns import Field, blank_to_null, is_number, is_text
from dmlframe.design.computed import inputs_of
from dmlframe.design.expressions import is_pandas_expression
from dmlframe.design.fields import number_field
from dmlframe.design.roles import Name
from dmlframe.effects.columns import check_pretreatment, one_column
from dmlframe.effects.questions import in_memory
from dmlframe.results.values import Results


@dataclass(frozen=True, eq=False)
class Costs:
    """What treating one row costs in each arm: a number, or a column."""

    numbers: Mapping[str, float]
    names: Mapping[str, Name]
    columns: Mapping[str, np.ndarray]

    def of(self, arm: str, positions: Ints) -> Floats:
        """For some rows of the frame."""
        if arm in self.numbers:
            return np.full(len(positions), self.numbers[arm])
        values = self.columns[arm][positions].astype(float)
        if nulls := int((~np.isfinite(values)).sum()):
            raise DMLError(
                f"Column {self.names[arm]!r} in cost= is missing or infinite for {nulls:,} of the fitted rows."
            )
        return values


def costs(results: Results, cost: Any, arms: Collection[str]) -> Costs:
    """`cost` is a number, a column, or a dict with one for each arm."""
    source = in_memory(results, "policy")
    by_arm = (
        {str(arm): value for arm, value in cost.items()} if isinstance(cost, Mapping) else dict.fromkeys(arms, cost)
    )
    for arm in by_arm.keys() - set(arms):
        raise unknown("treated arm in cost=:", arm, sorted(arms))
    if lacking := sorted(set(arms) - by_arm.keys()):
        raise DMLError(f"cost= has no entry for {listed(lacking)}. Give each treated arm one, even if it is 0.")
    columns = {}
    for arm, value in by_arm.items():
        if value is not None and not isinstance(value, numbers.Number):
            by_arm[arm] = name = one_column(source, results.plan.roles, value, "cost")
            columns[arm] = source.read(number_field(source.column(name), "cost"))
        elif isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise DMLError(f"cost= must be a number, a column, or a dict with one for each arm, not {value!r}.")
    fixed = {arm: float(value) for arm, value in by_arm.items() if arm not in columns}
    return Costs(fixed, {arm: by_arm[arm] for arm in columns}, columns)


def rule_column(results: Results, rule: Any) -> tuple[Name, tuple[Name, ...]]:
    """The column of a caller's rule, which any source can give, and the frame's columns that it reads."""
    source, roles = in_memory(results, "policy"), results.plan.roles
    if callable(rule) and not is_pandas_expression(rule):
        raise DMLError(f"rule= takes a column's name or an expression, not a {type(rule).__name__}.")
    name = one_column(source, roles, rule, "rule")
    inputs = tuple(inputs_of([name]))
    if others := tuple(each for each in inputs if each not in roles.by):  # a rule may differ between groups
        check_pretreatment(source, roles, others, "rule")
    return name, inputs


def arms_given(values: pl.Series, arms: Sequence[str]) -> Ints:
    """Each row's arm, or -1 for null. With two arms, true and false, or 1 and 0, will do for their labels."""
    if not (is_number(values.dtype) or is_text(values.dtype)):
        raise DMLError(f"rule= has type {values.dtype}. It must be Boolean, or hold the arms' labels.")
    values = blank_to_null(values.cast(pl.String) if is_text(values.dtype) else values)
    field = Field("rule", "level", values.drop_nulls().unique().sort())
    for labels in (arms, ("False", "True"), ("0", "1")) if len(arms) == 2 else (arms,):
        if set(field.labels) <= set(labels):
            codes = field.read(values) if field.labels else np.full(len(values), -1)
            return np.array([*map(labels.index, field.labels), -1])[codes]
    strange = [label for label in field.labels if label not in arms]
    boolean = "be Boolean or " if len(arms) == 2 else ""
    raise DMLError(f"rule= must {boolean}name one of the arms {listed(arms)}, but it holds {listed(strange, 3)}.")
