"""The rows of each comparison in a difference in differences: one cohort and its comparison units, in two periods."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.core.batches import Block
from dmlframe.core.errors import listed
from dmlframe.design.build import Design, Long
from dmlframe.design.limits import FEWEST_CLUSTERS_IN_ARM, FEWEST_IN_ARM
from dmlframe.design.panel import NEVER
from dmlframe.design.roles import Name

# A row's part in a comparison. A panel has only the first two, with each unit's change in the outcome. A stand-in is
# from another small cohort, and only helps to learn the propensity of a cohort that is too small for its own.
COMPARED, TREATED, COMPARED_BEFORE, TREATED_BEFORE, STAND_IN = range(5)
_MOSTLY = 0.5  # a control that fewer of the rows have in a period counts as not measured then


class Comparison(NamedTuple):
    """The cells of one cohort that rest on the same rows."""

    cohort: int
    cells: Sequence[tuple[Name, int]]  # the outcome and the period of each
    outcomes: Floats  # (cells, rows)
    rows: Ints  # of the long frame, which give the weights and the clusters
    parts: Codes
    controls: Block
    unmeasured: tuple[Name, ...]  # controls to leave out
    whole: Ints  # the rows whose weight is the cohort's in an average
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Comparisons:
    design: Design
    long: Long
    never: bool  # whether only the never treated are compared with
    anticipation: int

    @cached_property
    def cohorts(self) -> list[int]:
        """The first treated periods that have a period to be compared with."""
        panel = self.long.panel
        return np.unique(panel.start[panel.dated & (panel.start > self.anticipation)]).tolist()

    def base(self, cohort: int) -> int:
        return cohort - 1 - self.anticipation

    def of(self, cohort: int) -> Iterator[Comparison]:
        return self._of_cross_sections(cohort) if self.long.panel.table is None else self._of_panel(cohort)

    def _treated(self, cohort: int) -> Mask:
        return self.long.panel.dated & (self.long.panel.start == cohort)

    def _untreated(self, cohort: int, period: int) -> Mask:
        """The units that neither have the treatment nor expect it, in that period and in the cohort's base period."""
        start = self.long.panel.start
        if self.never:
            return start == NEVER
        return (start > max(period, self.base(cohort)) + self.anticipation) & (start != cohort)

    @cached_property
    def _small(self) -> Mask:
        """The units of the cohorts that are too small to learn a propensity for."""
        panel, small = self.long.panel, np.zeros(len(self.long.panel.start), bool)
        for cohort in self.cohorts:
            rows = self._rows_in(self.base(cohort))
            rows = rows[self._treated(cohort)[panel.unit[rows]]]
            if (
                len(rows) < FEWEST_IN_ARM
                or np.count_nonzero(np.bincount(self.long.cluster[rows])) < FEWEST_CLUSTERS_IN_ARM
            ):
                small |= self._treated(cohort)
        return small

    def _stand_ins(self, treated: Mask) -> Mask:
        return self._small & ~treated & self._small[treated.argmax()]

    def _rows_in(self, period: int) -> Ints:
        table = self.long.panel.table
        return np.flatnonzero(self.long.panel.period == period) if table is None else table[period][table[period] >= 0]

    @cached_property
    def _gaps(self) -> dict[Name, Mask]:
        """For each control with missing values, the rows that lack it."""
        schema, raw, gaps = self.design.schema, self.long.raw, {}
        for name in schema.controls:
            if name in schema.numbers:
                gaps[name] = np.isnan(raw.numbers[schema.numbers[name]])
            else:
                gaps[name] = raw.codes[schema.codes[name]] == len(schema.values[name].labels)
        return {name: rows for name, rows in gaps.items() if rows.any()}

    def _outcome(self, name: Name) -> Floats:
        return self.long.raw.numbers[self.design.schema.numbers[name]]

    @cached_property
    def _wide(self) -> dict[Name, Floats]:
        """Each outcome as (periods, units), with NaN where there is no row."""
        table = self.long.panel.table
        assert table is not None
        return {name: np.append(self._outcome(name), np.nan)[table] for name in self.design.schema.roles.y}

    def _of_panel(self, cohort: int) -> Iterator[Comparison]:
        panel, base, treated = self.long.panel, self.base(cohort), self._treated(cohort)
        table = panel.table
        assert table is not None
        usable = table[base] >= 0
        sides = [usable & treated, usable & self._untreated(cohort, base)]
        lacking = {name: np.append(gaps, True) for name, gaps in self._gaps.items()}
        measured = {name: _latest(gaps, table[: base + 1], sides) for name, gaps in lacking.items()}
        when = {name: period for name, period in measured.items() if period is not None}
        unmeasured = tuple(name for name in measured if name not in when)
        for name, period in when.items() if self.design.schema.missing == "drop" else ():
            usable = usable & ~lacking[name][table[period]]
        for period in set(when.values()):
            usable = usable & (table[period] >= 0)
        earlier = {name: period for name, period in when.items() if period != base}
        notes = self._about_controls(cohort, unmeasured, ((sides[0] | sides[1]) & ~usable).any()) + tuple(
            f"Control {name!r} is mostly missing in {panel.title(base)}, so the cohort of {panel.title(cohort)} is "
            f"compared on its values of {panel.title(period)}."
            for name, period in earlier.items()
        )
        alike: dict[bytes, list[tuple[Name, int]]] = defaultdict(list)
        for name, wide in self._wide.items():
            seen = usable & ~np.isnan(wide[base])
            for period in set(range(len(wide))) - {base}:
                members = seen & ~np.isnan(wide[period]) & (treated | self._untreated(cohort, period))
                alike[np.packbits(members).tobytes()].append((name, period))
        stand_ins, whole = np.flatnonzero(usable & self._stand_ins(treated)), table[base, treated]
        for key, cells in alike.items():
            members = np.flatnonzero(np.unpackbits(np.frombuffer(key, np.uint8)))
            if 0 < np.count_nonzero(treated[members]) < len(members):
                units = np.concatenate([members, stand_ins])
                changes = np.zeros((len(cells), len(units)))
                for out, (name, period) in zip(changes, cells, strict=True):
                    out[: len(members)] = (self._wide[name][period] - self._wide[name][base])[members]
                rows, parts = table[base, units], np.append(treated[members], np.full(len(stand_ins), STAND_IN))
                controls = self._controls(rows, {name: table[period, units] for name, period in earlier.items()})
                yield Comparison(
                    cohort, cells, changes, rows, parts.astype(np.int32), controls, unmeasured, whole, notes
                )

    def _controls(self, rows: Ints, others: dict[Name, Ints]) -> Block:
        """The controls in some rows, with a few of them from `others`."""
        every, layout = self.long.batch.controls, self.design.controls.layout
        block = every.take(rows)
        pairs = zip([*block.numbers, *block.codes], [*every.numbers, *every.codes], layout.sources, strict=True)
        for out, values, source in pairs:
            if source in others:
                out[:] = values[others[source]]
        return block

    def _of_cross_sections(self, cohort: int) -> Iterator[Comparison]:
        panel, base, treated = self.long.panel, self.base(cohort), self._treated(cohort)
        whole, before, stand_ins = np.flatnonzero(treated[panel.unit]), self._rows_in(base), self._stand_ins(treated)
        for period in set(range(len(panel.periods))) - {base}:
            both = np.concatenate([self._rows_in(period), before])
            units = panel.unit[both]
            members, extra = both[(treated | self._untreated(cohort, period))[units]], both[stand_ins[units]]
            own = treated[panel.unit[members]] + COMPARED_BEFORE * (panel.period[members] == base)
            rows, parts = np.append(members, extra), np.append(own, np.full(len(extra), STAND_IN)).astype(np.int32)
            sizes, complete = np.bincount(own, minlength=STAND_IN), np.ones(len(rows), bool)
            unmeasured = tuple(
                name
                for name, gaps in self._gaps.items()
                if (np.bincount(own, ~gaps[members], STAND_IN) < _MOSTLY * sizes).any()
            )
            for name in self._gaps.keys() - unmeasured if self.design.schema.missing == "drop" else ():
                complete &= ~self._gaps[name][rows]
            notes = self._about_controls(cohort, unmeasured, not complete.all())
            for name in self.design.schema.roles.y:
                kept = complete & ~np.isnan(values := self._outcome(name)[rows])
                if np.bincount(parts[kept], minlength=STAND_IN)[:STAND_IN].all():
                    some, controls = rows[kept], self._controls(rows[kept], {})
                    yield Comparison(
                        cohort,
                        [(name, period)],
                        values[None, kept],
                        some,
                        parts[kept],
                        controls,
                        unmeasured,
                        whole,
                        notes,
                    )

    def _about_controls(self, cohort: int, unmeasured: Sequence[Name], drops: bool) -> tuple[str, ...]:
        notes = []
        if unmeasured:
            title = self.long.panel.title(cohort)
            notes.append(
                f"The cohort of {title} is not adjusted for {listed(unmeasured)} where that is mostly missing."
            )
        if drops:
            notes.append("Rows that lack a control which a comparison needs are left out of it.")
        return tuple(notes)


def _latest(lacking: Mask, table: Ints, sides: Sequence[Mask]) -> int | None:
    """The last of a table's periods in which most units of each side have a control."""
    for period in reversed(range(len(table))):
        if all(np.count_nonzero(~lacking[table[period, side]]) >= _MOSTLY * np.count_nonzero(side) for side in sides):
            return period
    return None
