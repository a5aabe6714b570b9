"""How an `Analysis` looks in a terminal and in a notebook. Neither view needs an extra, or a pass over the data."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from dmlframe.report.estimates import distinct, printable, read
from dmlframe.report.formats import count_text, number_formats, p_text
from dmlframe.results.tidy import tidy
from dmlframe.results.values import Results

_MOST_ROWS = 20
_MOST_NOTES = 5


class Summary(NamedTuple):
    title: str
    settings: list[str]
    labels: dict[str, list[str]]  # the columns that say what a row is
    numbers: dict[str, list[str]]
    notes: list[str]


def _few(names: Sequence[object], most: int = 5) -> str:
    return ", ".join(map(printable, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _settings(results: Results) -> list[str]:
    plan, roles = results.plan, results.plan.roles
    columns = {
        "Instruments": roles.z,
        "Running variable": roles.running,
        "Unit and time": roles.unit + roles.time,
        "By": roles.by,
        "Clusters": roles.cluster,
        "Serial": roles.serial,
        "Weights": roles.weights,
        "Frequencies": roles.frequencies,
        "Absorbed": roles.absorb,
    }
    lines = [f"Controls: {_few(roles.x) or 'none'}"]
    lines += [f"{name}: {_few(names)}" for name, names in columns.items() if names]
    folds = f"folds from {_few(roles.folds)}" if roles.folds else f"{plan.folds} fold{'s' if plan.folds > 1 else ''}"
    repeats = f", {plan.repeats} repeats" if plan.repeats > 1 else ""
    splits = f"{folds}{repeats}, " if any(request.crossed for request in plan.requests) else ""
    return [*lines, f"Settings: {splits}seed {plan.seed}, {plan.vcov} errors"]


def summarise(results: Results) -> Summary:
    plan = results.plan
    title = f"Analysis: the effect of {_few(plan.roles.d)} on {_few(plan.roles.y)}"
    if not results.rows:
        return Summary(title, _settings(results), {}, {}, ["There are no rows."])
    resampled = plan.adjust == "romano_wolf"
    estimates = read(tidy(results, plan.level, None if resampled else plan.adjust))
    shown = range(min(estimates.height, _MOST_ROWS))
    keys = [key for key in estimates.keys if key not in ("term", "outcome") or estimates.varying([key])]
    labels = {printable(key): texts[: len(shown)] for key in keys if any(texts := estimates.texts(key))}
    shows, notes = number_formats(estimates), estimates.notes
    estimate, error, low, high, count = map(
        estimates.numbers, ("estimate", "std_error", "conf_low", "conf_high", "n_obs")
    )
    marks = {note: f"[{place}]" for place, note in enumerate(distinct(filter(None, notes[: len(shown)])), 1)}
    numbers = {
        "n_obs": [count_text(count[i]) for i in shown],
        "estimate": [shows[i](estimate[i]) for i in shown],
        "std_error": [shows[i](error[i]) for i in shown],
        f"{100 * plan.level:g}% interval": [
            shows[i](low[i]) and f"[{shows[i](low[i])}, {shows[i](high[i])}]" for i in shown
        ],
    }
    for name in ("p_value", "p_adjusted"):
        if name in estimates.columns:
            numbers[name] = list(map(p_text, estimates.numbers(name)[: len(shown)]))
    if marks:
        numbers["note"] = [marks.get(notes[i], "") for i in shown]
    footer = [f"{mark} {note}" for note, mark in marks.items()][:_MOST_NOTES]
    if len(marks) > _MOST_NOTES:
        footer.append("tidy() has the other notes.")
    if hidden := estimates.height - len(shown):
        failed = sum(row.failed for row in results.rows[len(shown) :])
        footer.insert(0, f"{hidden:,} more in tidy()" + (f", {failed:,} with no estimate." if failed else "."))
    if resampled:
        footer.append("tidy() has the Romano-Wolf p-values.")
    return Summary(title, _settings(results), labels, numbers, footer)


def as_text(results: Results) -> str:
    summary, columns = summarise(results), []
    for part, pad in ((summary.labels, str.ljust), (summary.numbers, str.rjust)):
        for name, texts in part.items():
            if pad is str.rjust:  # ASCII numbers print on any console
                texts = [text.replace("−", "-").replace("∞", "inf") for text in texts]
            cells = [name, *texts]
            width = max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
    rows = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    notes = [textwrap.fill(note, 100, subsequent_indent="    ") for note in summary.notes]
    return "\n\n".join("\n".join(part) for part in ([summary.title, *summary.settings], rows, notes) if part)


def as_notebook(results: Results) -> str:
    summary = summarise(results)
    sides = ["left"] * len(summary.labels) + ["right"] * len(summary.numbers)

    def row(tag: str, cells: Iterable[str]) -> str:
        pairs = zip(sides, map(escape, cells), strict=True)
        inner = "".join(f'<{tag} style="text-align:{side};padding:2px 8px">{cell}</{tag}>' for side, cell in pairs)
        return f"<tr>{inner}</tr>"

    body = "".join(row("td", cells) for cells in zip(*summary.labels.values(), *summary.numbers.values(), strict=True))
    # The classes keep MathJax from reading what lies between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(summary.title)}</strong><br>'
        f"{'<br>'.join(map(escape, summary.settings))}</p>"
        f"<table><thead>{row('th', [*summary.labels, *summary.numbers])}</thead><tbody>{body}</tbody></table>"
        f"<p><small>{'<br>'.join(map(escape, summary.notes))}</small></p></div>"
    )
