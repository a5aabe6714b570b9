"""Controls and instruments as numbers and codes, in a way that can be replayed on new rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats
from dmlframe.core.batches import Block, Layout, Original
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Sample
from dmlframe.design.calendar_parts import Calendar, calendars_of
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.roles import Name

_ID_SHARE = 0.8  # a category with more levels than this for each row is an id


class _Number(NamedTuple):
    """One encoded number: a column with its missing values filled, the flag of those, or a two-level category."""

    name: str
    source: Name
    row: int
    mean: float
    flag: bool = False
    by_code: Floats | None = None


@dataclass(frozen=True, eq=False)
class Encoding:
    """The way from a `Raw`'s numbers and codes to a block of the `layout`."""

    layout: Layout
    numbers: slice | Sequence[_Number]  # a slice where the rows can be used as they are
    categories: Sequence[tuple[int, Codes]]  # each one's row, and its new code for each old one
    calendars: Sequence[Calendar] = ()  # their parts follow the other numbers

    def apply(self, numbers: Floats, codes: Codes) -> Block:
        n = numbers.shape[1]
        recoded = np.empty((len(self.categories), n), np.int32)
        for out, (row, new_codes) in zip(recoded, self.categories, strict=True):
            out[:] = new_codes[codes[row]]
        if isinstance(self.numbers, slice):
            return Block(numbers[self.numbers], recoded)
        encoded = np.empty((len(self.layout.names), n))
        for values, number in zip(encoded, self.numbers, strict=False):
            if number.by_code is not None:
                values[:] = number.by_code[codes[number.row]]
            else:
                missing = np.isnan(numbers[number.row])
                values[:] = missing if number.flag else np.where(missing, number.mean, numbers[number.row])
        start = len(self.numbers)
        for calendar in self.calendars:
            calendar.write(numbers[calendar.row], encoded[start : start + len(calendar.parts)])
            start += len(calendar.parts)
        return Block(encoded, recoded)


def encoding_of(names: tuple[Name, ...], schema: Schema, profile: Profile, raws: Sample[Raw] | None = None) -> Encoding:
    """Constant columns and unseen levels go, and a category with two levels becomes one 0/1 number.

    Given the rows, a column of times also gives its hour, weekday and season.
    """
    varies, means = (profile.low < profile.high).tolist(), profile.mean.tolist()
    incomplete = profile.incomplete.tolist()
    numbers: list[_Number] = []
    categories, sources, levels = [], [], []
    originals: dict[Name, Original] = {}
    untouched = True
    for name in names:
        field = schema.values[name]
        if (row := schema.numbers.get(name)) is not None:
            originals[name] = Original(field.dtype, field.native, means[row])
            if varies[row]:
                numbers.append(_Number(str(name), name, row, means[row]))
            if incomplete[row]:
                untouched = False
                if not np.isnan(profile.low[row]):
                    numbers.append(_Number(f"{name}[missing]", name, row, 0.0, flag=True))
            continue
        row = schema.codes[name]
        counts = profile.level_counts[row]
        seen = np.flatnonzero(counts)
        if len(seen) > _ID_SHARE * profile.rows:
            raise DMLError(
                f"Column {name!r} has {len(seen):,} levels in {profile.rows:,} rows, so it is an id and not a control. "
                "Pass it as key=, cluster= or absorb=, or leave it out."
            )
        labels = schema.level_names(name)
        present = tuple(labels[code] if code < len(field.labels) else None for code in seen)
        originals[name] = Original(field.dtype, field.native, present[0] if present else None, present)
        if len(seen) == 2:
            share = counts[seen[1]] / profile.rows
            by_code = np.full(len(counts) + 1, share)  # the extra entry answers code -1
            by_code[seen] = 0, 1
            numbers.append(_Number(f"{name}[{labels[seen[1]]}]", name, row, share, by_code=by_code))
            untouched = False
        elif len(seen) > 2:
            new_codes = np.full(len(counts) + 1, -1, np.int32)
            new_codes[seen] = np.arange(len(seen))
            categories.append((row, new_codes))
            sources.append(name)
            levels.append(tuple(labels[code] for code in seen))
    titles, origins, rows, centre, *_ = zip(*numbers, strict=True) if numbers else ((), (), (0,), ())
    calendars = [] if raws is None else calendars_of(names, schema, profile, raws)
    for calendar in calendars:
        titles, centre = titles + calendar.names, centre + calendar.centre
        origins += (calendar.source,) * len(calendar.parts)
        originals[calendar.source] = originals[calendar.source]._replace(parts=calendar.names)
    layout = Layout(titles, (*origins, *sources), tuple(levels), np.array(centre, float), originals)
    as_they_are = untouched and not calendars and rows[-1] - rows[0] < max(len(numbers), 1)
    return Encoding(layout, slice(rows[0], rows[0] + len(numbers)) if as_they_are else numbers, categories, calendars)
