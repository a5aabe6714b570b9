"""Dividing a design's rows at a cutoff, and refusing data that show no discontinuity there."""

from __future__ import annotations

import datetime as dt
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints, dense
from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.design import limits
from dmlframe.design.columns import as_numbers
from dmlframe.design.roles import Name
from dmlframe.equations.base import Context
from dmlframe.equations.local_polynomial import Side

_NO_ACCIDENT = 2.5  # standard errors
_COMPARED = 30  # the fewest rows of each side with which those at the cutoff are compared


def as_python(value: Any) -> Any:
    """NumPy's dates and durations as Python's."""
    if isinstance(value, (np.datetime64, np.timedelta64)):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class RunningVariable:
    """The running variable. Times are counted in days."""

    name: Name
    dtype: Any

    def place(self, cutoff: Any) -> float:
        if isinstance(self.dtype, (pl.Date, pl.Datetime)):
            fits, wanted = isinstance(cutoff, dt.date), "a date, such as datetime.date(2024, 1, 31)"
        elif isinstance(self.dtype, pl.Time):
            fits, wanted = isinstance(cutoff, dt.time), "a datetime.time"
        elif isinstance(self.dtype, pl.Duration):
            fits, wanted = isinstance(cutoff, dt.timedelta) or cutoff == 0, "a datetime.timedelta"
        else:
            fits, wanted = isinstance(cutoff, numbers.Real), "a number"
        if not fits:
            raise DMLError(f"{self.name!r} has type {self.dtype}, so cutoff= must be {wanted}, not {cutoff!r}.")
        if isinstance(cutoff, numbers.Real):
            return float(np.float32(float(cutoff)) if self.dtype == pl.Float32 else cutoff)
        moment = pl.Series([cutoff])
        if isinstance(self.dtype, pl.Datetime):
            if getattr(cutoff, "tzinfo", None) is None:
                moment = moment.cast(pl.Datetime).dt.replace_time_zone(self.dtype.time_zone)
            moment = moment.dt.cast_time_unit(self.dtype.time_unit)
        return float(as_numbers(moment)[0])

    def length(self, bandwidth: float | dt.timedelta) -> float:
        if not isinstance(bandwidth, dt.timedelta):
            return float(bandwidth)
        if not self.dtype.is_temporal():
            raise DMLError(f"{self.name!r} has type {self.dtype}, so bandwidth= must be a number, not {bandwidth!r}.")
        return bandwidth / dt.timedelta(days=1)

    def text(self, place: float) -> str:
        if isinstance(self.dtype, (pl.Date, pl.Datetime)):
            return str(dt.datetime(1970, 1, 1) + dt.timedelta(days=place)).removesuffix(" 00:00:00")
        return str(dt.timedelta(days=place)) if self.dtype.is_temporal() else f"{place:.7g}"


@dataclass(frozen=True, eq=False)
class Cutoff:
    """A design's rows, divided into the two sides of the cutoff."""

    axis: RunningVariable
    place: float
    sides: tuple[Side, Side]  # below and above
    remarks: tuple[str, ...]

    @staticmethod
    def of(context: Context, cutoff: Any, term: Name, doses: Floats) -> Cutoff:
        """Divide the rows, whose treatments are `doses`."""
        design = context.design
        (name,) = design.schema.roles.running
        axis = RunningVariable(name, design.schema.values[name].dtype or pl.Float64())
        place, running = axis.place(cutoff), np.asarray(design.joined(attrgetter("running")), float)
        order = running.argsort()
        running, doses = running[order], doses[order]
        rounding = 1e-15 * abs(place)
        first, end = int(running.searchsorted(place - rounding)), int(running.searchsorted(place + rounding, "right"))
        running[first:end] = place
        split = end if 0 < first < end < len(running) and _ties_go_below(running, doses, first, end) else first
        if not 0 < split < len(running):
            raise DMLError(
                f"The cutoff {axis.text(place)} has no rows {'above' if split else 'below'} it: {name!r} runs from "
                f"{axis.text(running[0])} to {axis.text(running[-1])}. Pass the value at which treatment changes as "
                "cutoff=."
            )
        changes = np.flatnonzero(doses[1:] != doses[:-1]) + 1
        if len(changes) == 1 and changes[0] != split and running[changes[0] - 1] < running[changes[0]]:
            low, high = map(axis.text, running[changes[0] - 1 : changes[0] + 1])
            raise DMLError(
                f"{term!r} does not jump at the cutoff {axis.text(place)}, but between {name!r} = {low} and {high}. "
                "Pass that threshold as cutoff=."
            )
        weights, clusters = design.joined(attrgetter("weights")), None
        if design.clusters:
            way = int(np.argmin([len(keyed.ids) for keyed in design.clusters]))
            clusters = dense(design.joined(lambda batch: batch.clusters[way]))

        def side(name: str, rows: Ints, distance: Floats) -> Side:
            if len(rows) < limits.FEWEST_IN_ARM:
                raise DMLError(
                    f"Too few rows lie {name} the cutoff: {len(rows)}. Each side needs at least {limits.FEWEST_IN_ARM}."
                )
            return Side(name, rows, distance, weights[rows], None if clusters is None else clusters[rows], context.vcov)

        below = side("below", order[:split][::-1], place - running[:split][::-1])
        above = side("above", order[split:], running[split:] - place)
        remark = f"Rows at the cutoff ({end - first:,}) count as below it, since they are treated as those rows are."
        return Cutoff(axis, place, (below, above), (remark,) if split > first else ())

    def divided(self, values: Floats) -> list[Floats]:
        """The values of the design's rows, for each side in its own order."""
        return [values[side.rows] for side in self.sides]

    def placed(self, parts: Sequence[Floats]) -> Floats:
        """Values for the first rows of each side, among zeros for the design's other rows."""
        values = np.zeros(sum(len(side.rows) for side in self.sides))
        for side, part in zip(self.sides, parts, strict=True):
            values[side.rows[: len(part)]] = part
        return values

    def check_values(self, fewest: int, bandwidth: float, remedy: str) -> None:
        """Refuse a side with too few distinct values within a bandwidth."""
        within = f" within bandwidth={bandwidth:g}" if np.isfinite(bandwidth) else ""
        for side in self.sides:
            if (count := side.count_values(bandwidth)) < fewest:
                raise InapplicableError(
                    f"{self.axis.name!r} has too few distinct values {side.name} the cutoff{within}: {count}. {remedy}"
                )

    def shortfall(self, bandwidth: float) -> str | None:
        """Why the rows within a bandwidth cannot bear an interval."""
        for side in self.sides:
            rows, where = side.count(bandwidth), f"{side.name} the cutoff and within the bandwidth ({bandwidth:.4g})"
            weights, clusters = side.weights[:rows], side.count_clusters(rows)
            if rows < limits.FEWEST_IN_ARM:
                return f"Too few rows lie {where}: {rows}. An interval needs {limits.FEWEST_IN_ARM}: widen bandwidth=."
            if (effective := weights.sum() ** 2 / (weights @ weights)) < limits.FEWEST_IN_ARM / 2:
                return f"The rows {where} count as {effective:.1f} equal ones. Trim the largest weights."
            if clusters < limits.FEWEST_CLUSTERS:
                needed = f"An interval needs {limits.FEWEST_CLUSTERS}: widen bandwidth=."
                return f"Too few clusters lie {where}: {clusters}. {needed}"
        return None


def _ties_go_below(running: Floats, doses: Floats, first: int, end: int) -> bool:
    """Whether the rows exactly at the cutoff are treated more like the rows just below it than those just above.

    Most rules count them as above, so the difference must be more than chance.
    """
    count = max(_COMPARED, end - first)
    start = running.searchsorted(running[max(first - count, 0)])
    stop = running.searchsorted(running[min(end + count, len(running)) - 1], "right")
    below, at, above = (doses[low:high].mean() for low, high in ((start, first), (first, end), (end, stop)))
    error = doses[end:stop].std() * (1 / (end - first) + 1 / (stop - end)) ** 0.5
    return bool(abs(at - above) * (1 - 1e-9) > max(abs(at - below), _NO_ACCIDENT * error))
