"""What every later question shares: which rows of the result it is put to, and how its answers become a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from dmlframe.core.errors import DMLError, warn
from dmlframe.core.samples import BATCH_ROWS
from dmlframe.core.workers import Workers, single_threaded_blas
from dmlframe.estimands.base import Question
from dmlframe.planning.plan import check_report
from dmlframe.planning.requests import Request
from dmlframe.results.tidy import numbers_of, report
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.sources.collected import Collected
from dmlframe.sources.memory import MemorySource

T = TypeVar("T")


def in_memory(results: Results, question: str) -> MemorySource:
    """The fit's frame, or an error if the question needs one in memory and it is lazy."""
    # A lazy frame that was collected for the fit has only the columns that the fit used.
    if not isinstance(results.source, MemorySource) or isinstance(results.source, Collected):
        raise DMLError(
            f"{question} reads further columns of the fitted rows, so it needs a frame in memory. "
            "Collect the data first. A lazy frame answers group_effects, and cate without a learner."
        )
    return results.source


def level_of(results: Results, level: float | None) -> float:
    """The level that was asked for, checked, or else the fit's."""
    level = results.plan.level if level is None else level
    check_report(level, None)
    return level


def check_not_wild(results: Results, question: str) -> None:
    """Refuse a question whose intervals the bootstrap cannot give."""
    if results.plan.vcov == "wild":
        raise DMLError(
            f"vcov='wild' tests one effect at a time, and cannot give the intervals of {question}. "
            "Fit with vcov='auto', which also allows for few clusters."
        )


def applicable(
    results: Results, question: Question, objection: Callable[[Request], str | None] = lambda _: None
) -> list[Estimate]:
    """The rows that a question makes sense for. If there is none, the reason for the first is the error."""
    reasons = [objection(row.request) or row.request.refusal(question) for row in results.rows]
    if all(reasons):
        raise DMLError(str(reasons[0]))
    return [row for row, reason in zip(results.rows, reasons, strict=True) if not reason]


def workers_within(threads: int, rows: int) -> Workers:
    """For the steps of one answer. Each holds many arrays as long as the rows, so no more than two run at once."""
    return Workers(min(threads, 2) if rows > BATCH_ROWS else 1)


def answer_each(
    results: Results,
    rows: Sequence[Estimate],
    work: Callable[[Estimate, Evidence], T],
    side_by_side: Callable[[Any, Sequence[Estimate]], list[Any]] | None = None,
) -> list[T | str]:
    """`work` for each row, or the cause that there is no answer. Without `by`, a new cause is an error."""

    def attempt(row: Estimate) -> T | str:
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
        answers = (side_by_side or Workers(results.plan.threads if resident else 1).map)(attempt, rows)
    causes = [each for row, each in zip(rows, answers, strict=True) if isinstance(each, str) and row.evidence]
    if causes:
        warn(f"{len(causes):,} of {len(rows):,} fits have no answer and get nulls. The first: {causes[0]}")
    return answers


def findings_of(rows: Sequence[Estimate], answers: Iterable[Sequence[Estimate] | str]) -> list[Estimate]:
    """Every row's findings in one list. A row with no answer gets a blank one, with the cause as its note."""
    pairs = zip(rows, answers, strict=True)
    return [each for row, own in pairs for each in ([row.finding({}, None, own)] if isinstance(own, str) else own)]


def findings_of_models(
    results: Results, models: Mapping[Estimate, T | str], work: Callable[[T, Evidence], list[Estimate]]
) -> list[Estimate]:
    """What `work` finds for each row's model. A row that has a cause in place of a model gets a blank finding."""

    def findings(row: Estimate, evidence: Evidence) -> list[Estimate] | str:
        return model if isinstance(model := models[row], str) else work(model, evidence)

    return findings_of(rows := list(models), answer_each(results, rows, findings))


def warn_of(notes: Sequence[str | None]) -> None:
    """Warn of the notes once, however many rows have one."""
    if found := [note for note in notes if note]:
        warn((f"{len(found):,} of {len(notes):,} rows have a note. The first: " if len(notes) > 1 else "") + found[0])


def answer(
    results: Results, findings: Sequence[Estimate], own: Mapping[str, Any], level: float, keys: Any = None
) -> Any:
    """The columns of a tidy result, with the table's `own` columns, of the types given, before `n_obs`."""
    return report(results, findings, numbers_of(findings, level), own, keys)
