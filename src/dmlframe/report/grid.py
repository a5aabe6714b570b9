"""A publication table as plain text: which estimate goes in which cell, and what stands beneath it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np

from dmlframe.report.estimates import EFFECT, ESTIMATOR, Estimates, distinct
from dmlframe.report.formats import STARS, count_text, number_formats, p_text, stars

_MOST_COLUMNS = 6  # what fits across a page
_MOST_NOTES = 12


class Cell(NamedTuple):
    text: str = ""
    raised: str = ""  # stars, and the letter of a note


class Column(NamedTuple):
    spanner: str
    heading: str
    cells: list[Cell]
    is_label: bool = False


class Grid(NamedTuple):
    columns: list[Column]
    notes: list[str]
    rules: list[int]  # the rows that have a line above them


def arrange(
    estimates: Estimates, across: list[Hashable] | None, beneath: str, digits: int | None, starred: bool
) -> Grid:
    across = _across(estimates) if across is None else across
    down = estimates.varying(key for key in estimates.keys if key not in across)
    down = down or [key for key in EFFECT if key not in across and any(estimates.texts(key))]
    row_of, column_of = (
        list(zip([""] * estimates.height, *map(estimates.texts, keys), strict=True)) for keys in (down, across)
    )
    members: dict[tuple[str, ...], dict[tuple[str, ...], int]] = defaultdict(dict)
    for i, (row, column) in enumerate(zip(row_of, column_of, strict=True)):
        members[row][column] = i
    spanned = "outcome" in across and len(across) > 1
    spanners = estimates.texts("outcome") if spanned else [""] * estimates.height
    inner = [key for key in across if not (spanned and key == "outcome")]
    headings = estimates.joined(inner, named=True)
    first = {column: column_of.index(column) for column in distinct(column_of)}
    order = sorted(first, key=lambda column: spanners.index(spanners[first[column]]))

    counts = list(map(count_text, estimates.numbers("n_obs")))
    by_column, by_row = _one_each(column_of, counts), _one_each(row_of, counts)
    if set(down) & set(estimates.groups):  # beneath groups of one size, that size would read as the total
        by_column = None
    marks = note_marks(estimates)
    stacks, robust = _stacks(estimates, beneath, digits, starred, marks)
    if by_column is None and by_row is None:
        stacks = [[*stack, Cell(count and f"N = {count}")] for stack, count in zip(stacks, counts, strict=True)]
    # Effects are compared within one fit, so a column that holds several fits has several tests.
    p_equal = estimates.numbers("p_equal")
    tests = list(map(p_text, p_equal))
    one_test = _one_each(column_of, [test and str(value) for test, value in zip(tests, p_equal, strict=True)])
    equal = one_test and _one_each(column_of, tests)
    if not equal:
        stacks = [
            [*stack, Cell(test and f"Equal effects (p): {test}")] for stack, test in zip(stacks, tests, strict=True)
        ]

    labels = [Column("", estimates.title([key]), [], True) for key in down] or [Column("", "", [], True)]
    fallback = estimates.constant("estimand") or "Estimate"
    values = [Column(spanners[first[each]], headings[first[each]] or fallback, []) for each in order]
    sizes = [Column("", "N", [])] if by_column is None and by_row and any(counts) else []
    columns = [*labels, *values, *sizes]

    def add(stacked: list[list[Cell]]) -> None:
        depth = max(map(len, stacked))
        for column, stack in zip(columns, stacked, strict=True):
            column.cells.extend(stack + [Cell()] * (depth - len(stack)))

    for row, found in members.items():
        cells = [stacks[found[column]] if column in found else [] for column in order]
        size = [[Cell(by_row[row])]] if sizes and by_row else []
        add([*([Cell(text)] for text in row[1:] or ("",)), *cells, *size])
    foot = len(columns[0].cells)
    for name, totals in (("Observations", by_column), ("Equal effects (p)", equal)):
        if totals and any(totals.values()):
            cells = [[Cell(totals[each])] for each in order]
            add([[Cell(name)], *[[]] * (len(labels) - 1), *cells, *[[]] * len(sizes)])
    return Grid(columns, _notes(estimates, [*across, *down], beneath, starred, robust, marks), [foot])


def _across(estimates: Estimates) -> list[Hashable]:
    across: list[Hashable] = []
    down = estimates.varying([*estimates.groups, *EFFECT])
    for kind in (["outcome"], ESTIMATOR, ["estimand"] if down and estimates.crossed(down, ["estimand"]) else []):
        if estimates.count([*across, *kind]) <= _MOST_COLUMNS:
            across += estimates.varying(kind)
    return across


def _one_each(places: list[tuple[str, ...]], texts: list[str]) -> dict[tuple[str, ...], str] | None:
    """The one text of each place, or None if some place has two."""
    found = dict.fromkeys(places, "")
    for place, text in zip(places, texts, strict=True):
        if text and found[place] not in ("", text):
            return None
        found[place] = text or found[place]
    return found


def _stacks(
    estimates: Estimates, beneath: str, digits: int | None, starred: bool, marks: dict[str, str]
) -> tuple[list[list[Cell]], bool]:
    """The lines of each estimate's cell, and whether any has a weak-instrument interval beside its standard error."""
    estimate, error, low, high = map(estimates.numbers, ("estimate", "std_error", "conf_low", "conf_high"))
    weak, bare, shrunk, reference = estimates.weak, estimates.bare, estimates.shrunk, estimates.reference
    p_values, notes, stacks = estimates.p_values, estimates.notes, []
    for i, show in enumerate(number_formats(estimates, digits)):
        mark = marks.get(notes[i], "+") if notes[i] else ""
        stack = [Cell(show(estimate[i]) or "—", (stars(p_values[i]) if starred else "") + mark)]
        if beneath == "std_error" and not math.isnan(error[i]):
            stack.append(Cell(f"({show(error[i])})"))
        if (beneath == "interval" or weak[i] or shrunk[i]) and not math.isnan(high[i] - low[i]):
            stack.append(Cell(f"[{show(low[i])}, {show(high[i])}]"))
        if bare[i]:
            stack.append(Cell("(—)" if beneath == "std_error" else "[—]"))
        if reference[i]:
            stack.append(Cell("(reference)"))
        stacks.append(stack)
    return stacks, bool(weak.any())


def _notes(
    estimates: Estimates, shown: list[Hashable], beneath: str, starred: bool, robust: bool, marks: dict[str, str]
) -> list[str]:
    shared, key = estimates.shared(name for name in estimates.keys if name not in shown), []
    if beneath == "std_error":
        key += ["Standard errors in parentheses.", "Weak-instrument intervals in brackets." if robust else ""]
    elif "conf_low" in estimates.columns:
        key.append("Confidence intervals in brackets.")
    if estimates.shrunk.any():
        key.append("Shrunk estimates have empirical Bayes intervals in brackets, which cover on average.")
    if estimates.bare.any():
        key.append("A dash beneath an estimate means that its uncertainty is unknown.")
    if starred and not np.isnan(estimates.p_values).all():
        key.append(", ".join(f"{'*' * count} p < {cutoff}" for count, cutoff in enumerate(STARS, 1)))
        key[-1] += ", adjusted for multiple testing." if "p_adjusted" in estimates.columns else "."
    return list(filter(None, [shared, " ".join(filter(None, key)), *footnotes(estimates, marks)]))


def note_marks(estimates: Estimates) -> dict[str, str]:
    """A letter for each of the first few notes."""
    return dict(zip(distinct(filter(None, estimates.notes)), ascii_lowercase[:_MOST_NOTES], strict=False))


def footnotes(estimates: Estimates, marks: dict[str, str]) -> list[str]:
    notes = [f"{mark}: {note}" for note, mark in marks.items()]
    if unmarked := len(set(filter(None, estimates.notes)) - set(marks)):
        notes.append(f"+: One of {unmarked:,} further notes. See the note column of the result.")
    return notes
