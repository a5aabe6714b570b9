"""Shrunk estimates as rows of their own, so that a chart or a table sets them beside the raw ones."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from dmlframe.effects.shrinkage import COLUMNS

_OF_THE_RAW = ("std_error", "statistic", "p_value", "p_adjusted", "p_equal", "note", "interval")


def with_shrunk_rows(columns: dict[Hashable, Sequence[Any]]) -> dict[Hashable, Sequence[Any]]:
    """Each shrunk estimate follows the raw ones, under a method of its own. It has an interval, and no test."""
    if not {"estimate", *COLUMNS} <= columns.keys():
        return columns
    blank = [None] * len(columns["estimate"])
    raw = {name: values for name, values in columns.items() if name not in COLUMNS}
    raw.setdefault("method", ["raw"] * len(blank))
    own = dict.fromkeys(_OF_THE_RAW, blank) | {"interval": ["shrunk"] * len(blank)}
    own["method"] = [f"{each}, shrunk" if "method" in columns else "shrunk" for each in raw["method"]]
    for name, source in zip(("estimate", "conf_low", "conf_high"), COLUMNS, strict=True):
        own[name] = list(columns[source])
    raw.setdefault("interval", blank)
    rows = [row for row, value in enumerate(columns[COLUMNS[0]]) if value is not None]
    return {name: [*values, *(own.get(name, values)[row] for row in rows)] for name, values in raw.items()}  # type: ignore[call-overload]
