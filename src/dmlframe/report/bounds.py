"""The table of a sensitivity analysis: for each fit, its estimate, its bounds, and its robustness values."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from dmlframe.report.estimates import ROW, Estimates
from dmlframe.report.formats import number_formats
from dmlframe.report.grid import Cell, Column, Grid, footnotes, note_marks

_OF_A_SCENARIO = (
    *("benchmark", "times", "cf_y", "cf_d", "rho", "shift", "bound_low", "bound_high"),
    *("robustness_value", "robustness_value_conf", ROW),
)
_HEADINGS = (("", "Confounder"), ("Strength", "Outcome"), ("Strength", "Treatment"), ("", "Bounds"), ("", "Limits"))
_KEY = (
    "Strength is the confounder's share of the residual variance of the outcome (cf_y), and of the treatment or its "
    "Riesz representer (cf_d). "
    "The bounds are the estimate less and plus the largest bias, and the limits are their one-sided confidence limits. "
    "The robustness value is the least strength, equal on both sides, at which each takes in zero."
)


def benchmark_names(estimates: Estimates) -> list[str]:
    """Each row's benchmark, with its multiple unless all are 1. A scenario that the caller chose has no name."""
    times, given = estimates.numbers("times"), estimates.columns.get("benchmark", [None] * estimates.height)
    multiplied = any(each != 1 for each in times if not math.isnan(each))
    return [
        "" if value is None else f"{k:g}\N{MULTIPLICATION SIGN} {name}" if multiplied else name
        for value, name, k in zip(given, estimates.texts("benchmark"), times, strict=True)
    ]


def arrange_bounds(estimates: Estimates, digits: int | None) -> Grid:
    estimates = replace(estimates, keys=tuple(key for key in estimates.keys if key not in _OF_A_SCENARIO))
    keys = estimates.varying([*estimates.keys, "rho"])
    fits, names, marks = estimates.joined(keys), benchmark_names(estimates), note_marks(estimates)
    shows, notes = number_formats(estimates, digits), estimates.notes
    estimate, cf_y, cf_d, value, value_conf = map(
        estimates.numbers, ("estimate", "cf_y", "cf_d", "robustness_value", "robustness_value_conf")
    )
    ends = [(estimates.numbers(f"{stem}_low"), estimates.numbers(f"{stem}_high")) for stem in ("bound", "conf")]
    members = defaultdict(list)
    for i, fit in enumerate(fits):
        members[fit, str(estimate[i])].append(i)  # stacked results may differ in nothing but their numbers
    rows: list[list[Cell]] = []
    rules = []
    for (fit, _), own in members.items():
        first, show = own[0], shows[own[0]]
        rules.append(len(rows))
        rows.append([Cell(fit), Cell("None"), Cell(), Cell(), Cell(show(estimate[first]) or "—"), Cell()])
        for i in own:
            name = Cell(f"Like {names[i]}" if names[i] else "Assumed", marks.get(notes[i], "+") if notes[i] else "")
            spans = [
                "—" if math.isnan(high[i] - low[i]) else f"[{show(low[i])}, {show(high[i])}]" for low, high in ends
            ]
            rows.append([Cell(), name, _share(cf_y[i]), _share(cf_d[i]), *map(Cell, spans)])
        rows.append([Cell(), Cell("Robustness value"), Cell(), Cell(), _share(value[first]), _share(value_conf[first])])
    headings = [("", estimates.title(keys)), *_HEADINGS]
    columns = [Column(*heading, [row[j] for row in rows], j < 2) for j, heading in enumerate(headings)]
    shared = estimates.shared(key for key in (*estimates.keys, "rho") if key not in keys)
    return Grid(columns[0 if keys else 1 :], [*filter(None, [shared]), _KEY, *footnotes(estimates, marks)], rules[1:])


def _share(value: float) -> Cell:
    return Cell("—" if math.isnan(value) else "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}")
