"""A stored tree in the terms of the frame's own columns, ready to be written as an expression or as SQL."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple, TypeAlias

from dmlframe.core.errors import DMLError, listed, one_of
from dmlframe.design.computed import Computed
from dmlframe.effects.policy_stored import Fork, GivenRule, Membership, StoredPolicy, Threshold, TreeRule
from dmlframe.saving.inputs import Key, Wanted

Value: TypeAlias = str | bool | int | float | date | datetime | time | timedelta
_EPOCH = datetime(1970, 1, 1)
_MICROSECONDS = 86_400 * 10**6  # in a day


@dataclass(frozen=True)
class Bound:
    """Holds where a value is at most `limit`, or else `above` it, and never where it is missing."""

    column: str
    unit: str
    limit: Value | None  # None holds for every value that is there
    above: bool


@dataclass(frozen=True)
class Among:
    """Holds for some labels, and with `missing` for null and blank text."""

    column: str
    labels: tuple[str, ...]
    missing: bool


@dataclass(frozen=True)
class Equal:
    """Holds for one key of a group that is not text. None stands for null and NaN."""

    column: str
    unit: str
    value: Value | None


Condition: TypeAlias = Bound | Among | Equal


@dataclass(frozen=True)
class Case:
    """A branch is another case, or what `treat` holds."""

    condition: Condition
    then: Case | str | bool
    otherwise: Case | str | bool


class Group(NamedTuple):
    keys: Sequence[Condition]
    rule: Case | str | bool


def groups_of(rules: StoredPolicy, column: str | None) -> tuple[str, list[Group]]:
    """The name of one of the columns that `predict` adds, and each group's rule for it."""
    scorer, groups = rules.scorer, []
    if column is None and len(scorer.stems) > 1:
        raise DMLError(f"This policy has a rule for each of {listed(scorer.stems)}. Choose one with column=.")
    column = scorer.stems[0] if column is None else one_of("column=", column, scorer.stems)
    for part in scorer.parts:
        if isinstance(part.predictor, GivenRule):
            raise DMLError("Only a learned tree can be written out, and this policy is the one you gave as rule=.")
        if not isinstance(part.predictor, TreeRule):
            raise DMLError(
                "Only a tree can be written out, and this policy is a CATE's ranking. Use predict or save, or learn a "
                "tree with policy(on=columns)."
            )
        if part.stem == column:
            units = rules.units[len(scorer.inputs) :]
            keys = [_key(key, unit, key.values[part.group]) for key, unit in zip(scorer.keys, units, strict=True)]
            groups.append(Group(keys, _case(part.predictor.root, rules, rules.actions(part.predictor))))
    if not groups:
        raise DMLError(f"No group has a rule for {column!r}, so there is nothing to write.")
    return column, groups


def _name(column: Wanted) -> str:
    if isinstance(column.name, Computed):
        raise DMLError(
            f"The rule reads {column.name!r}, which an expression or a formula computes, and that cannot be written "
            "out. Add its values as a column before fitting."
        )
    if not isinstance(column.name, str):
        raise DMLError(f"The rule reads the column {column.name!r}, whose name is not text. Rename it before fitting.")
    return column.name


def _spellings(column: Wanted, labels: tuple[str, ...]) -> tuple[str, ...]:
    """The labels, and for a category of Booleans or numbers, what other engines make of those as text."""
    if not column.is_coded:
        return labels
    return (*labels, *(each.lower() if each.isalpha() else f"{each}.0" for each in labels if "." not in each))


def _case(branch: Fork | int, rules: StoredPolicy, actions: Sequence[str | bool]) -> Case | str | bool:
    if not isinstance(branch, Fork):
        return actions[branch]
    column, unit = rules.scorer.inputs[branch.input], rules.units[branch.input]
    condition: Condition
    if isinstance(branch, Membership):
        labels = tuple(column.labels[level] for level in branch.levels if level < len(column.labels))
        condition = Among(_name(column), _spellings(column, labels), len(column.labels) in branch.levels)
    else:
        assert isinstance(branch, Threshold)
        condition = Bound(_name(column), unit, _limit(branch.edge, unit), branch.above)
    return Case(condition, _case(branch.then, rules, actions), _case(branch.otherwise, rules, actions))


def _limit(edge: float, unit: str) -> Value | None:
    """The greatest value that is at most `edge`, which for a time is in days."""
    if edge == math.inf:
        return None
    if unit in ("number", "boolean"):
        return edge
    # Days are rounded, so the last microsecond is the one that division itself puts at or below the edge.
    ticks = math.floor(edge * _MICROSECONDS) - 64
    while (ticks + 1) / _MICROSECONDS <= edge:
        ticks += 1
    return _temporal(ticks, unit)


def _temporal(microseconds: int, unit: str) -> Value:
    span = timedelta(microseconds=microseconds)
    if unit == "duration":
        return span
    moment = _EPOCH + span
    parts: dict[str, Value] = {"date": moment.date(), "time": moment.time(), "instant": moment.replace(tzinfo=UTC)}
    return parts.get(unit, moment)


def _key(key: Key, unit: str, value: str | int | float | None) -> Condition:
    name = _name(key)
    if unit == "label":
        return Among(name, _spellings(key, () if value is None else (str(value),)), value is None)
    if unit == "number":  # a double cannot tell large whole keys apart
        return Equal(name, "integer" if any(isinstance(each, int) for each in key.values) else unit, value)
    if value is None:
        return Equal(name, unit, None)
    if unit == "boolean":
        return Equal(name, unit, bool(value))
    if int(value) % 1000:
        raise DMLError(f"A key in {name!r} is finer than a microsecond, and cannot be written out. Round that column.")
    return Equal(name, unit, _temporal(int(value) // 1000, unit))
