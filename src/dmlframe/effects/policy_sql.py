"""A policy's rule as one SQL expression. Labels and column names are only ever written as quoted text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Literal, TypeAlias

from dmlframe.core.errors import DMLError
from dmlframe.effects.policy_conditions import Among, Bound, Case, Condition, Equal, Group, Value

DialectName: TypeAlias = Literal["duckdb", "spark", "postgresql"]


@dataclass(frozen=True)
class Dialect:
    """Standard SQL, as DuckDB reads it."""

    double: str = "DOUBLE"
    string: str = "VARCHAR"
    timestamp: str = "TIMESTAMP"
    instant: str = "TIMESTAMPTZ"
    interval: str = "INTERVAL '{} seconds'"
    time: str | None = "TIME"
    # Each pattern is Unicode's white space, of which a label that counts as missing is made.
    blank: tuple[str, str] = ("regexp_full_match({}, {})", r"[\t-\r\x{85}\p{Z}]*")

    def name(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def text(self, text: str) -> str:
        return " || chr(0) || ".join("'" + part.replace("'", "''") + "'" for part in text.split("\0"))


class _PostgreSQL(Dialect):
    def text(self, text: str) -> str:
        if "\0" in text:
            raise DMLError(f"PostgreSQL's text cannot hold the NUL character in the label {text!r}. Rename that level.")
        quoted = super().text(text)
        # An E string reads the same whatever standard_conforming_strings is.
        return "E" + quoted.replace("\\", "\\\\") if "\\" in text else quoted


class _Spark(Dialect):
    """Spark replaces ${...} with settings before it parses, even inside quotes, so that pair must never appear."""

    def name(self, name: str) -> str:
        quoted = "`" + name.replace("`", "``") + "`"
        return f"IDENTIFIER({self.text(quoted)})" if "${" in name else quoted

    def text(self, text: str) -> str:
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("${", "\\u0024{") + "'"


DIALECTS: dict[str, Dialect] = {
    "duckdb": Dialect(),
    "spark": _Spark(
        string="STRING",
        timestamp="TIMESTAMP_NTZ",
        instant="TIMESTAMP_LTZ",
        interval="INTERVAL '{}' SECOND",
        time=None,
        blank=("{} RLIKE {}", r"\A[\t-\r\x{85}\p{Z}]*\z"),
    ),
    "postgresql": _PostgreSQL(
        double="DOUBLE PRECISION",
        string="TEXT",
        blank=("{} ~ {}", r"^[\t-\r \u0085\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]*$"),
    ),
}


def sql_of(groups: Sequence[Group], dialect: Dialect) -> str:
    """A row of no group gets NULL."""
    if not groups[0].keys:
        return _rule(groups[0].rule, dialect, "")
    lines = [
        f"  WHEN {' AND '.join(_condition(key, dialect) for key in keys)} THEN {_rule(rule, dialect, '  ')}"
        for keys, rule in groups
    ]
    return "\n".join(["CASE", *lines, "END"])


def _rule(rule: Case | str | bool, dialect: Dialect, indent: str) -> str:
    if not isinstance(rule, Case):
        return _literal(rule, dialect)
    lines, inner = ["CASE"], indent + "  "
    while isinstance(rule, Case):
        lines.append(f"{inner}WHEN {_condition(rule.condition, dialect)} THEN {_rule(rule.then, dialect, inner)}")
        rule = rule.otherwise
    return "\n".join([*lines, f"{inner}ELSE {_literal(rule, dialect)}", f"{indent}END"])


def _condition(condition: Condition, dialect: Dialect) -> str:
    """SQL that is true where the condition holds, and false or NULL elsewhere."""
    column = dialect.name(condition.column)
    if isinstance(condition, Among):
        text, (test, pattern) = f"CAST({column} AS {dialect.string})", dialect.blank
        tests = [f"{text} IN ({', '.join(map(dialect.text, condition.labels))})"] if condition.labels else []
        if not condition.missing:
            return tests[0]
        return f"({' OR '.join([*tests, f'{column} IS NULL', test.format(text, dialect.text(pattern))])})"
    if condition.unit == "time" and dialect.time is None:
        raise DMLError(f"Spark has no type for the times of day in {condition.column!r}. Make them numbers in the fit.")
    column = f"CAST({column} AS TIME)" if condition.unit == "time" else column  # DuckDB has a finer type too
    # A single-precision column must be widened, or the engine may round the threshold to meet it.
    double, nan = f"CAST({column} AS {dialect.double})", f"CAST('NaN' AS {dialect.double})"
    is_number = condition.unit == "number"
    if isinstance(condition, Equal):
        if condition.value is None:
            return f"({column} IS NULL OR {double} = {nan})" if is_number else f"{column} IS NULL"
        return f"{double if isinstance(condition.value, float) else column} = {_literal(condition.value, dialect)}"
    assert isinstance(condition, Bound)
    if condition.limit is None:
        return f"{double} <> {nan}" if is_number else f"{column} IS NOT NULL"
    if condition.unit == "boolean":
        return column if condition.above else f"NOT {column}"
    test = f"{double if is_number else column} {'>' if condition.above else '<='} {_literal(condition.limit, dialect)}"
    # These engines sort NaN above every number.
    return f"{test} AND {double} <> {nan}" if is_number and condition.above else test


def _literal(value: Value, dialect: Dialect) -> str:
    if isinstance(value, str):
        return dialect.text(value)
    if isinstance(value, int):
        return str(value).upper()
    if isinstance(value, float):
        if math.isinf(value):
            return f"CAST('{'-' if value < 0 else ''}Infinity' AS {dialect.double})"
        # Without an exponent it would be a decimal, which need not become the nearest double.
        return repr(value) if "e" in repr(value) else f"{value!r}e0"
    if isinstance(value, datetime):
        return f"{dialect.instant if value.tzinfo else dialect.timestamp} '{value.isoformat(' ')}'"
    if isinstance(value, (date, time)):
        return f"{'DATE' if isinstance(value, date) else dialect.time} '{value.isoformat()}'"
    return dialect.interval.format(f"{Decimal(value // timedelta(microseconds=1)).scaleb(-6):f}")
