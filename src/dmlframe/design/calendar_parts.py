"""The hour, weekday and season of a time, as further controls.

Behaviour follows the clock and the calendar, and no learner finds hundreds of evenings in elapsed time alone. The parts
are numbers, since as a category a rare hour, or a month inside one cluster, would be a level that cannot be learned.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.samples import Sample
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.roles import Name

_DAY = 86_400_000  # milliseconds
_FURTHEST = 90_000_000  # days from 1970 that Polars can place in a zone
_TURNS = 1.25  # of a cycle, before it counts as repeating; within one turn, elapsed time says as much
_ROWS_A_FLAG = 30
_ROWS_A_WAVE = 250
_MOST_WAVES = 4
_LENGTHS = {"hour": 24, "weekday": 7, "month": 12, "day": 31}
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


class _Part(NamedTuple):
    """A function of the position in one cycle: the position itself, a flag for some of its steps, or a wave."""

    title: str
    cycle: str
    steps: tuple[int, ...] = ()
    waves: int = 0  # in one turn
    phase: float = 0.0

    def values(self, position: Floats) -> Floats:
        if self.steps:
            return np.bincount(self.steps, minlength=_LENGTHS[self.cycle]).astype(float)[position.astype(np.int64)]
        if self.waves:
            return np.sin(2 * np.pi * self.waves / _LENGTHS[self.cycle] * position + self.phase).round(12)
        return position


@dataclass(frozen=True, eq=False)
class Calendar:
    """The parts that one column of times gives."""

    source: Name
    row: int  # in `Raw.numbers`
    zone: str | None
    parts: tuple[_Part, ...]
    centre: tuple[float, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{self.source}[{part.title}]" for part in self.parts)

    def write(self, days: Floats, out: Floats) -> None:
        """Fill a row of `out` for each part. A missing time counts as average."""
        missing = np.isnan(days)
        positions = _positions(np.where(missing, 0, days), self.zone)
        for values, part, centre in zip(out, self.parts, self.centre, strict=True):
            values[:] = part.values(positions[part.cycle])
            values[missing] = centre


def calendars_of(names: tuple[Name, ...], schema: Schema, profile: Profile, raws: Sample[Raw]) -> list[Calendar]:
    """The parts that vary and repeat in a group's rows. It takes a pass over them only if some column holds times."""
    times = [
        (name, schema.numbers[name], getattr(dtype, "time_zone", None))
        for name in names
        if isinstance(dtype := schema.values[name].dtype, (pl.Date, pl.Datetime, pl.Time))
    ]
    if not times:
        return []

    def summarise(raw: Raw) -> tuple[tuple[Ints, ...], ...]:
        return tuple(_tally(raw.numbers[row], zone) for _, row, zone in times)

    calendars = []
    for (name, row, zone), tally in zip(times, raws.reduce(summarise), strict=True):
        counts, span = dict(zip(_LENGTHS, tally, strict=True)), profile.high[row] - profile.low[row]
        if schema.values[name].dtype == pl.Time:
            # The column is the hour already. Waves join the two sides of midnight.
            parts = _hours(counts["hour"])[1:] if span > 0.5 else []
        else:
            parts = _parts(counts, span)
        centre = tuple(_mean(part, counts[part.cycle]) for part in parts)
        if parts:
            calendars.append(Calendar(name, row, zone, tuple(parts), centre))
    return calendars


def _positions(days: Floats, zone: str | None) -> dict[str, Floats]:
    """Where each time lies in each cycle, counted from 0 on the local clock."""
    ticks = np.rint(days.clip(-_FURTHEST, _FURTHEST) * _DAY).astype(np.int64)
    if zone not in (None, "UTC"):
        ticks = pl.Series(ticks).cast(pl.Datetime("ms", zone)).dt.replace_time_zone(None).to_physical().to_numpy()
    day, rest = np.divmod(ticks, _DAY)
    month = day.astype("M8[D]").astype("M8[M]")
    of_month = day - month.astype("M8[D]").astype(np.int64)
    return {
        "hour": rest / (_DAY / 24),
        "weekday": (day + 3.0) % 7,  # 1970 began on a Thursday
        "month": month.astype(np.int64) % 12 + of_month / 31,
        "day": of_month.astype(float),
    }


def _tally(days: Floats, zone: str | None) -> tuple[Ints, ...]:
    """The rows in each step of each cycle."""
    positions = _positions(days[~np.isnan(days)], zone)
    return tuple(np.bincount(positions[cycle].astype(np.int64), minlength=size) for cycle, size in _LENGTHS.items())


def _mean(part: _Part, counts: Ints) -> float:
    middles = np.arange(len(counts), dtype=np.float64) + (0.0 if part.cycle == "weekday" else 0.5)
    return float(np.average(part.values(middles), weights=counts))


def _parts(counts: Mapping[str, Ints], span: float) -> list[_Part]:
    """The parts of every cycle that `span` days go round more than once."""
    parts = _hours(counts["hour"]) if span > _TURNS else []
    # The first or last days of months fall on any weekday, which says nothing about them.
    monthly = np.count_nonzero(counts["day"]) <= 4 and span > 56
    if span > _TURNS * 7 and not monthly:
        parts += _weekdays(counts["weekday"])
    if span > _TURNS * 365:
        parts += _seasons(counts["month"])
    return parts


def _hours(counts: Ints) -> list[_Part]:
    if np.count_nonzero(counts) < 2:
        return []
    waves = _waves("hour", counts, min(1 + counts.sum() // _ROWS_A_WAVE, _MOST_WAVES))
    # Waves follow a rush hour but blur a closing time, which one of these jumps gives exactly.
    jumps = [
        _Part(f"from {hour}h", "hour", tuple(range(hour, 24)))
        for hour in range(1, 24)
        if min(counts[hour], counts[:hour].sum()) >= _ROWS_A_FLAG
    ]
    return [_Part("hour", "hour"), *waves, *jumps]


def _weekdays(counts: Ints) -> list[_Part]:
    if np.count_nonzero(counts) < 2:
        return []
    weekend = [_Part("weekend", "weekday", (5, 6))] if counts[:5].any() and counts[5:].any() else []
    return weekend + (_flags("weekday", counts, _WEEKDAYS) or [_Part("weekday", "weekday")])


def _seasons(counts: Ints) -> list[_Part]:
    if np.count_nonzero(counts) < 2:
        return []
    return [_Part("month", "month"), *_waves("month", counts, 1), *_flags("month", counts, _MONTHS)]


def _flags(cycle: str, counts: Ints, titles: tuple[str, ...]) -> list[_Part]:
    return [_Part(title, cycle, (step,)) for step, title in enumerate(titles) if counts[step] >= _ROWS_A_FLAG]


def _waves(cycle: str, counts: Ints, most: int) -> list[_Part]:
    """Sines and cosines, no more than the steps that occur can tell apart."""
    return [
        _Part(f"{cycle} {title} {waves}", cycle, waves=waves, phase=phase)
        for waves in range(1, min(most, (int(np.count_nonzero(counts)) - 1) // 2) + 1)
        for title, phase in (("sin", 0.0), ("cos", np.pi / 2))
    ]
