"""A long frame read as units over periods: when each unit is first treated, and which rows are independent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dmlframe.core.arrays import Codes, Hashes, Ints, Mask, one_each
from dmlframe.core.errors import DMLError, listed
from dmlframe.core.folds import hash_order
from dmlframe.design.columns import label_of
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Raw, Schema

NEVER = 2**40  # the first treated period of a unit that is not treated in the data
_NEARLY_EMPTY = 0.05  # of the rows in the fullest periods before and after
_STRAY = 0.1  # if a smaller share of the unit-periods have several rows, those are copies and not a survey


@dataclass(frozen=True, eq=False)
class Panel:
    """Each row's unit and period. Periods are numbered from 0 in their order, however far apart they are."""

    periods: list[Any]  # as the time column holds them
    ids: Hashes  # of each unit
    unit: Ints  # of each row
    period: Codes  # of each row
    last_off: Ints  # for each unit, the last period in which it is seen untreated, or -1
    first_on: Ints  # for each unit, the first in which it is seen treated, or `NEVER`
    entry: Ints  # for each unit, the first period in which it is seen
    table: Ints | None  # (periods, units): the row, or -1. Repeated cross-sections have none

    def title(self, period: int) -> str:
        return label_of(self.periods[period])

    def cohorts(self, anticipation: int) -> tuple[Ints, Mask]:
        """Each unit's first treated period, and whether its effect can be dated from a reference period.

        Periods of anticipation may be missing. After a longer gap the start is the earliest that it can have been.
        """
        treated, known = self.first_on != NEVER, self.first_on - self.last_off - 1 <= anticipation
        start = np.where(treated & ~known, self.last_off + 1, self.first_on)
        return start, known & (start > anticipation)


def numbered(hashes: Hashes) -> tuple[Hashes, Ints]:
    """`np.unique` with its inverse, several times faster where values repeat."""
    begins = np.append(True, hashes[1:] != hashes[:-1])
    if 2 * np.count_nonzero(begins) < len(hashes):  # as in a frame sorted by unit, where one row of each run will do
        found, places = numbered(hashes[starts := np.flatnonzero(begins)])
        return found, places.repeat(np.diff(starts, append=len(hashes)))
    places, found = pd.factorize(hashes)
    order, ranks = hash_order(found), np.empty(len(found), np.int64)
    ranks[order] = np.arange(len(found))
    return found[order], ranks.take(places)


def varies(values: np.ndarray, place: Ints) -> bool:
    """Whether the rows of some place differ."""
    return bool((one_each(values, place)[place] != values).any())


def panel_of(raw: Raw, schema: Schema, profile: Profile, memory_limit: float) -> Panel:
    """Refuse a treatment that is not an indicator which switches on once, and say how to make one."""
    (d,), (unit_name,), (time,) = schema.roles.d, schema.roles.unit, schema.roles.time
    ids, unit = numbered(raw.hashes[schema.hashes[unit_name]])
    codes, levels = raw.codes[schema.codes[time]], schema.values[time].levels
    assert levels is not None
    counts = profile.level_counts[schema.codes[time]]
    periods = levels.gather(np.flatnonzero(counts)).to_list()
    if len(periods) < 2:
        raise DMLError(f"A difference in differences needs two periods, and {time!r} has one value.")
    if 24.0 * len(periods) * len(ids) > memory_limit:
        raise DMLError(
            f"{len(ids):,} values of {unit_name!r} by {len(periods):,} of {time!r} pass the memory limit. "
            "Round the time to longer periods, or raise memory_limit=."
        )
    period = codes if counts[: len(periods)].all() else ((counts > 0).cumsum(dtype=np.int32) - 1).take(codes)
    place = period * np.int64(len(ids))
    place += unit
    off, on = _states(raw, schema, unit, place, (len(periods), len(ids)))
    if mixed := np.count_nonzero(on & off):
        raise DMLError(
            f"{d!r} differs between rows of the same {unit_name!r} and {time!r}, in {mixed:,} such pairs. "
            "The unit must be what is treated as a whole, such as a state."
        )
    seen, after_off = on | off, _leading(~off[::-1])
    first_on, last_off = np.where(on.any(axis=0), _leading(~on), NEVER), len(periods) - 1 - after_off
    if switching := np.count_nonzero(first_on < last_off):
        raise DMLError(
            f"{d!r} switches off again in {switching:,} of the {len(ids):,} values of {unit_name!r}, with the periods "
            f"in the order {listed(map(label_of, periods), 6)}. DiD takes a treatment that stays on. "
            "If that order is right, keep it true from its first period, for the effect of having been treated: "
            f"d=pl.col({str(d)!r}).cum_max().over({str(unit_name)!r}, order_by={str(time)!r}). "
            "Or leave those units out."
        )
    table, pairs = None, np.count_nonzero(seen)
    if pairs == len(place):
        table = np.full(seen.shape, -1, np.int32 if len(place) < 2**31 else np.int64)
        table.ravel()[place] = np.arange(len(place), dtype=table.dtype)
    elif (repeated := np.count_nonzero(np.bincount(place) > 1)) < _STRAY * pairs:
        raise DMLError(
            f"{repeated:,} pairs of {unit_name!r} and {time!r} have several rows, while the others have one. "
            "Drop the duplicates, or average them."
        )
    return Panel(periods, ids, unit, period, last_off, first_on, _leading(~seen), table)


def _leading(marks: Mask) -> Ints:
    """For each unit, how many of the first periods are all marked."""
    count, unbroken = np.zeros(marks.shape[1], np.int32), np.ones(marks.shape[1], bool)
    for row in marks:  # `argmax` down the periods would first transpose them
        unbroken &= row
        count += unbroken
    return count.astype(np.int64)


def _states(raw: Raw, schema: Schema, unit: Ints, place: Ints, shape: tuple[int, int]) -> Mask:
    """(2, periods, units): where there is an untreated row, and where a treated one."""
    (d,), (unit_name,), (time,) = schema.roles.d, schema.roles.unit, schema.roles.time
    values = raw.numbers[schema.numbers[d]] if d in schema.numbers else raw.codes[schema.codes[d]]
    wanted = "It must be true in just the periods in which the unit is treated."
    treated, untreated = values == values.max(), values == values.min()
    if treated.all() and not raw.dropped:
        raise DMLError(f"{d!r} has one value in all {len(values):,} rows, so no unit's treatment begins in them.")
    off, on = states = np.zeros((2, *shape), bool)
    off.ravel()[place[~treated]] = on.ravel()[place[treated]] = True
    if not (on.any(axis=0) & off.any(axis=0)).any() and not varies(values, unit):
        when, period = f"pl.col({str(d)!r})", f"pl.col({str(time)!r})"
        raise DMLError(
            f"{d!r} never changes within a value of {unit_name!r}. {wanted} If it is the first treated period, pass "
            f"d=(({when} > 0) & ({period} >= {when})).fill_null(False). If it marks the treated group, pass "
            f"d=({when} == 1) & ({period} >= the first treated period)."
        )
    if not (treated | untreated).all():
        raise DMLError(
            f"{d!r} has more than two values. {wanted} For any amount of it, pass an expression such as "
            f"d=pl.col({str(d)!r}) > 0."
        )
    return states


def without_stray_periods(raw: Raw, schema: Schema, profile: Profile) -> tuple[Raw, tuple[str, ...]]:
    """Leave out a nearly empty period between full ones, such as a mistyped date, with a note.

    It would shift every event time, and could be the reference period of a cohort that has no rows in it.
    """
    (time,) = schema.roles.time
    codes, counts = raw.codes[schema.codes[time]], profile.level_counts[schema.codes[time]]
    around = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    if not (stray := (counts > 0) & (counts < _NEARLY_EMPTY * around)).any():
        return raw, ()
    labels = listed(schema.values[time].labels[code] for code in np.flatnonzero(stray))
    note = (
        f"Left out {counts[stray].sum():,} rows in nearly empty periods of {time!r}, which are not counted: {labels}."
    )
    return raw.keep(np.flatnonzero(~stray[codes])), (note,)
