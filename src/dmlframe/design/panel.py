"""A long frame read as units over periods: when each unit is first treated, and which rows are independent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dmlframe.core.arrays import Hashes, Ints, Mask
from dmlframe.core.errors import DMLError
from dmlframe.design.columns import label_of
from dmlframe.design.raw import Raw, Schema

NEVER = 2**40  # the first treated period of a unit that is not treated in the data
_STRAY = 0.1  # if a smaller share of the unit-periods have several rows, those are copies and not a survey


@dataclass(frozen=True, eq=False)
class Panel:
    """Periods are numbered from 0 in their order, however far apart they are."""

    periods: list[Any]  # as the time column holds them
    ids: Hashes  # of each unit
    unit: Ints  # of each row
    period: Ints  # of each row
    start: Ints  # for each unit, the earliest period in which its treatment can have begun
    dated: Mask  # for each unit, whether it was seen untreated in the period before that
    entry: Ints  # for each unit, the first period in which it is seen
    table: Ints | None  # (periods, units): the row, or -1. Repeated cross-sections have none

    def title(self, period: int) -> str:
        return label_of(self.periods[period])


def numbered(hashes: Hashes) -> tuple[Hashes, Ints]:
    """`np.unique` with its inverse, several times faster where values repeat."""
    places, found = pd.factorize(hashes)
    order = found.argsort()
    return found[order], order.argsort()[places]


def one_each(values: np.ndarray, place: Ints) -> np.ndarray:
    """The value of any one row in each place."""
    out = np.empty(place.max() + 1, values.dtype)
    out[place] = values
    return out


def varies(values: np.ndarray, place: Ints) -> bool:
    """Whether the rows of some place differ."""
    return bool((one_each(values, place)[place] != values).any())


def panel_of(raw: Raw, schema: Schema, memory_limit: float) -> Panel:
    """Refuse a treatment that is not an indicator which switches on once, and say how to make one."""
    (d,), (unit_name,), (time,) = schema.roles.d, schema.roles.unit, schema.roles.time
    ids, unit = numbered(raw.hashes[schema.hashes[unit_name]])
    codes, levels = raw.codes[schema.codes[time]], schema.values[time].levels
    assert levels is not None
    seen = np.bincount(codes) > 0
    period, periods = (seen.cumsum() - 1)[codes], levels.gather(np.flatnonzero(seen)).to_list()
    if len(periods) < 2:
        raise DMLError(f"A difference in differences needs two periods, and {time!r} has one value.")
    if 24.0 * len(periods) * len(ids) > memory_limit:
        raise DMLError(
            f"{len(ids):,} values of {unit_name!r} by {len(periods):,} of {time!r} pass the memory limit. "
            "Round the time to longer periods, or raise memory_limit=."
        )
    shape, place = (len(periods), len(ids)), period * len(ids) + unit
    treated = _indicator(raw, schema, unit)
    counts, given = (
        np.bincount(rows, minlength=shape[0] * shape[1]).reshape(shape) for rows in (place, place[treated])
    )
    on, off = given > 0, given < counts
    if mixed := np.count_nonzero(on & off):
        raise DMLError(
            f"{d!r} differs between rows of the same {unit_name!r} and {time!r}, in {mixed:,} such pairs. "
            "The unit must be what is treated as a whole, such as a state."
        )
    numbers = np.arange(len(periods))[:, None]
    first_on, last_off = np.where(on.any(axis=0), on.argmax(axis=0), NEVER), ((numbers + 1) * off).max(axis=0) - 1
    if switching := np.count_nonzero(first_on < last_off):
        raise DMLError(
            f"{d!r} switches off again in {switching:,} of the {len(ids):,} values of {unit_name!r}, and DiD takes a "
            "treatment that stays on. For the effect of having been treated, keep it true from its first period: "
            f"d=pl.col({str(d)!r}).cum_max().over({str(unit_name)!r}, order_by={str(time)!r}). "
            "Or leave those units out."
        )
    table, repeated = None, np.count_nonzero(counts > 1)
    if not repeated:
        table = np.full(shape, -1)
        table.ravel()[place] = np.arange(len(place))
    elif repeated < _STRAY * np.count_nonzero(counts):
        raise DMLError(
            f"{repeated:,} pairs of {unit_name!r} and {time!r} have several rows, while the others have one. "
            "Drop the duplicates, or average them."
        )
    start = np.where(first_on == NEVER, NEVER, last_off + 1)
    return Panel(
        periods,
        ids,
        unit,
        period,
        start,
        (start == first_on) & (start > 0) & (start != NEVER),
        (counts > 0).argmax(axis=0),
        table,
    )


def _indicator(raw: Raw, schema: Schema, unit: Ints) -> Mask:
    (d,), (unit_name,), (time,) = schema.roles.d, schema.roles.unit, schema.roles.time
    values = raw.numbers[schema.numbers[d]] if d in schema.numbers else raw.codes[schema.codes[d]]
    wanted = "It must be true in just the periods in which the unit is treated."
    if not varies(values, unit):
        when, period = f"pl.col({str(d)!r})", f"pl.col({str(time)!r})"
        raise DMLError(
            f"{d!r} never changes within a value of {unit_name!r}. {wanted} If it is the first treated period, pass "
            f"d=(({when} > 0) & ({period} >= {when})).fill_null(False). If it marks the treated group, pass "
            f"d=({when} == 1) & ({period} >= the first treated period)."
        )
    treated = values == values.max()
    if not (treated | (values == values.min())).all():
        raise DMLError(
            f"{d!r} has more than two values. {wanted} For any amount of it, pass an expression such as "
            f"d=pl.col({str(d)!r}) > 0."
        )
    return treated


def left_out(panel: Panel, anticipation: int) -> tuple[str, ...]:
    """Notes that count the treated units which have no period to be compared with, and those that come late."""
    treated, late = panel.start != NEVER, panel.entry > 0
    always = treated & (panel.start == 0)
    counts = {
        "are treated from the start, and are left out": always & ~late,
        "enter late and already treated, and are left out": always & late,
        "lack the period before their first treated one, and serve only for comparison": treated
        & ~always
        & ~panel.dated,
        "have no period before those of anticipation, and are left out": panel.dated & (panel.start <= anticipation),
        "enter late, and count in the periods that they have": late & ~always,
    }
    return tuple(
        f"{np.count_nonzero(units):,} of {len(late):,} units {what}." for what, units in counts.items() if units.any()
    )
