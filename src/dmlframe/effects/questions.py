"""What every later question shares: which rows of the result it is put to, and how its answers become a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import polars as pl

from dmlframe.core.errors import DMLError, warn
from dmlframe.core.workers import Workers, single_threaded_blas
from dmlframe.engine.calls import Results
from dmlframe.engine.plan import Request, check_report
from dmlframe.engine.rows import Evidence, Row
from dmlframe.inference.weak import AndersonRubin
from dmlframe.results.tidy import counts, floats, frame, interval_kinds, numbers_of, text
from dmlframe.sources.collected import Collected
from dmlframe.sources.memory import MemorySource

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Finding:
    """One row of an answer."""

    row: Row
    labels: Mapping[str, Any] = field(default_factory=dict)  # the values of the table's own columns
    n_obs: int | None = None
    note: str | None = None
    estimate: float = math.nan
    std_error: float = math.nan
    dof: float = math.nan
    weak: Sequence[AndersonRubin] = ()  # of each repeat, where these give the interval
    joint_level: float | None = None  # replaces the level in a simultaneous interval
    unbounded: bool = False
    skew: float = 0.0  # how fast the variance grows with the effect, where events are few


def in_memory(results: Results, question: str) -> MemorySource:
    # A lazy frame that was collected for the fit has only the columns that the fit used.
    if not isinstance(results.source, MemorySource) or isinstance(results.source, Collected):
        raise DMLError(
            f"{question} reads further columns of the fitted rows, so it needs a Polars or pandas frame in memory. "
            "Collect the data first, or fit each group with by=."
        )
    return results.source


def level_of(results: Results, level: float | None) -> float:
    level = results.plan.level if level is None else level
    check_report(level, None)
    return level


def applicable(results: Results, objection: Callable[[Request], str | None]) -> list[Row]:
    """The rows that a question makes sense for. If there is none, the reason for the first is the error."""
    reasons = [objection(row.request) for row in results.rows]
    if all(reasons):
        raise DMLError(str(reasons[0]))
    return [row for row, reason in zip(results.rows, reasons, strict=True) if not reason]


def answer_each(results: Results, rows: Sequence[Row], work: Callable[[Row, Evidence], T]) -> list[T | str]:
    """`work` for each row, or the cause that there is no answer. Without `by`, a new cause is an error."""

    def attempt(row: Row) -> T | str:
        if row.evidence is None:
            return " ".join(row.notes)
        try:
            return work(row, row.evidence)
        except DMLError as error:
            if not results.groups.by:
                raise
            return str(error)

    resident = isinstance(results.source, MemorySource)
    with single_threaded_blas():
        answers = Workers(results.plan.threads if resident else 1).map(attempt, rows)
    causes = [each for row, each in zip(rows, answers, strict=True) if isinstance(each, str) and row.evidence]
    if causes:
        warn(f"{len(causes):,} of {len(rows):,} fits have no answer and get nulls. The first: {causes[0]}")
    return answers


def warn_of(notes: Sequence[str | None]) -> None:
    """One warning, however many rows have a note."""
    if found := [note for note in notes if note]:
        warn((f"{len(found):,} of {len(notes):,} rows have a note. The first: " if len(notes) > 1 else "") + found[0])


def report(
    results: Results,
    findings: Sequence[Finding],
    own: Mapping[str, Any],
    level: float,
    keys: Mapping[Any, Any] | None = None,
) -> Any:
    """The columns of a tidy result, with the table's `own` columns, of the types given, before `n_obs`."""
    numbers = numbers_of(findings, np.array([each.joint_level or level for each in findings]))
    columns = [pl.Series(name, [each.labels.get(name) for each in findings], dtype) for name, dtype in own.items()]
    columns = [column.fill_nan(None) if column.dtype.is_float() else column for column in columns]
    columns += [counts("n_obs", (each.n_obs for each in findings)), text("note", (each.note for each in findings))]
    return frame(
        results,
        [each.row for each in findings],
        [*columns, interval_kinds(findings), *map(floats, numbers, numbers.values())],
        keys,
    )
