"""Warnings that a new frame's column is not like the one that a model was fitted on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.errors import warn
from dmlframe.saving.inputs import Input
from dmlframe.saving.kinds import Stored, require

_CHANCE = 0.002  # below which rows like the fitted ones do not explain what is seen
_BEYOND = 3  # rows, of as many as were fitted, that a long tail may put far outside their range


@dataclass(frozen=True)
class Watch(Stored):
    """What one input was like in the fit."""

    kind = "watch"

    input: int
    matters: bool  # whether its values move the predictions noticeably
    rows: int
    missing: int
    rare: int  # levels that just one row had, which tell how often a new one is to be expected
    low: float
    high: float

    def check(self) -> None:
        require(min(self.input, self.missing, self.rare) >= 0 and self.rows > 0, "a column's counts are negative")

    def counts(self, column: Input, values: Floats) -> tuple[int, int]:
        """How many values are missing, and how many are unseen or further from the range than it is wide."""
        if column.holds == "labels":
            return int((values == len(column.labels)).sum()), int((values > len(column.labels)).sum())
        width = self.high - self.low
        return int(np.isnan(values).sum()), int(((values < self.low - width) | (values > self.high + width)).sum())

    def finding(self, column: Input, rows: int, missing: int, strange: int, among: str) -> str | None:
        def unlikely(fitted: int, count: int) -> bool:
            return min((fitted + 1) / (self.rows + 1), 1) ** count < _CHANCE

        if missing == rows and self.matters and unlikely(self.missing, rows):
            return f"is missing in all of {among}, so the predictions cannot use it. Check how the frame was made."
        if column.holds == "labels":
            if strange == rows - missing and self.matters and unlikely(self.rare, strange):
                return (
                    f"has only levels that the fit did not see in {among}, and they count as average. "
                    f"Spell them as in the fit, such as {column.labels[0]!r}."
                )
        elif strange and special.bdtrc(strange - 1, rows - missing, min(_BEYOND / self.rows, 1)) < _CHANCE:
            ends = (_shown(column, end) for end in (self.low, self.high))
            return (
                f"lies far outside what was fitted, about {' to '.join(ends)}, in {strange:,} of {among}. "
                "Those predictions are extrapolated. Check its units, and any code that stands for a missing value."
            )
        return None


def _shown(column: Input, value: float) -> str:
    if column.holds == "dates" and abs(value) < 1e9:
        return str(np.datetime64(round(value), "D"))
    return f"{value:.12g}" + (" days" if column.holds == "times" else "")


def rounded_out(low: float, high: float) -> tuple[float, float]:
    """A slightly wider range with round ends, since the true ones are two rows' own values."""
    if not 0 < high - low < math.inf:
        return -math.inf, math.inf
    unit = 10.0 ** math.floor(math.log10((high - low) / 3))
    return math.floor(low / unit) * unit, math.ceil(high / unit) * unit


class DriftCounter:
    """Counts over the rows that have been read so far, and warns once of each column."""

    def __init__(self, inputs: Sequence[Input], watches: Sequence[Watch]) -> None:
        self.watched = [(watch, inputs[watch.input]) for watch in watches]
        self.counts: Ints = np.zeros((len(watches), 3), np.int64)
        self.warned: set[int] = set()

    def count(self, values: Floats) -> Ints:
        found = [(values.shape[1], *watch.counts(column, values[watch.input])) for watch, column in self.watched]
        return np.array(found, np.int64).reshape(-1, 3)

    def report(self, counts: Ints, whole: bool) -> None:
        """Add these counts, which are either of the `whole` frame or of one more batch."""
        self.counts = self.counts + counts
        for (watch, column), (rows, missing, strange) in zip(self.watched, self.counts.tolist(), strict=True):
            among = f"the {rows:,} row{'s' * (rows != 1)}{'' if whole else ' read so far'}"
            if watch.input not in self.warned and (found := watch.finding(column, rows, missing, strange, among)):
                self.warned.add(watch.input)
                warn(f"Column {column.name!r} {found}")
