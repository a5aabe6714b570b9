"""The comparisons of a panel: each unit's change since the reference period, with its controls of that period."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.batches import Block
from dmlframe.design.roles import Name
from dmlframe.equations.comparisons import MEASURED, STAND_IN, TREATED, Comparison, Comparisons


class PanelComparisons(Comparisons):
    @property
    def table(self) -> Ints:
        assert self.long.panel.table is not None
        return self.long.panel.table

    def rows_of(self, units: Mask, period: int) -> Ints:
        return self.table[period][units & (self.table[period] >= 0)]

    @cached_property
    def _wide(self) -> dict[Name, Floats]:
        """Each outcome as (periods, units), with NaN where there is no row."""
        wide = {name: self.outcome(name).take(self.table) for name in self.design.schema.roles.y}
        for values in wide.values():
            values[self.table < 0] = np.nan
        return wide

    def of(self, cohort: int) -> Iterator[Comparison]:
        table, title, base, treated = self.table, self.long.panel.title, self.base(cohort), self.treated(cohort)
        usable = table[base] >= 0
        sides = [usable & treated, usable & self.untreated(cohort, base)]
        lacking = {name: np.append(gaps, True) for name, gaps in self.gaps.items()}
        measured = {name: _latest(gaps, table[: base + 1], sides) for name, gaps in lacking.items()}
        when = {name: period for name, period in measured.items() if period is not None}
        for name, period in when.items():
            usable = usable & (~lacking[name][table[period]] if self.drops else table[period] >= 0)
        unmeasured = tuple(name for name in measured if name not in when)
        dropped = int(np.count_nonzero((sides[0] | sides[1]) & ~usable))
        earlier = {name: period for name, period in when.items() if period != base}
        notes = tuple(
            f"Control {name!r} is mostly missing in {title(base)}, so the cohort of {title(cohort)} is compared on its "
            f"values of {title(period)}."
            for name, period in earlier.items()
        )
        yield from self._among(cohort, usable, earlier, unmeasured, dropped, notes)

    def _among(
        self,
        cohort: int,
        usable: Mask,
        earlier: Mapping[Name, int],
        unmeasured: tuple[Name, ...],
        dropped: int,
        notes: tuple[str, ...],
    ) -> Iterator[Comparison]:
        """The comparisons of the `usable` units, with some controls from `earlier` periods than the reference."""
        long, base, treated = self.long, self.base(cohort), self.treated(cohort)
        small = self.stand_ins(treated)
        # The long rows lie far apart, so the cohort reads its own once, and each comparison takes some of those.
        units = np.flatnonzero(usable & (treated | self.untreated(cohort, base) | small))
        rows, stand_ins = self.table[base].take(units).astype(np.int64), np.flatnonzero(small.take(units))
        controls = self._controls(rows, {name: self.table[period, units] for name, period in earlier.items()})
        every: list[np.ndarray] = [rows, long.panel.ids[units], long.cluster[rows], long.batch.weights[rows]]
        for members, cells in self._alike(cohort, usable):
            places = np.flatnonzero(members.take(units))
            own, chosen = units.take(places), np.concatenate([places, stand_ins])
            changes = np.zeros((len(cells), len(chosen)))
            for out, (name, period) in zip(changes, cells, strict=True):
                np.subtract(self._wide[name][period].take(own), self._wide[name][base].take(own), out=out[: len(own)])
            parts = np.concatenate([treated.take(own), np.full(len(stand_ins), STAND_IN)], dtype=np.int32)
            positions, ids, clusters, weights = (values.take(chosen) for values in every)
            mass = np.bincount(clusters, weights * (parts == TREATED), self.design.rows).astype(float, copy=False)
            yield Comparison(
                cohort, cells, changes, positions, ids, clusters, weights, parts, controls.take(chosen), unmeasured,
                mass, dropped, notes,
            )  # fmt: skip

    def _alike(self, cohort: int, usable: Mask) -> Iterator[tuple[Mask, list[tuple[Name, int]]]]:
        """Each set of units with both sides among them, and the outcomes and periods that have just those units."""
        base, treated = self.base(cohort), self.treated(cohort)
        alike: dict[bytes, list[tuple[Name, int]]] = defaultdict(list)
        for name, wide in self._wide.items():
            seen = usable & ~np.isnan(wide[base])
            for period in sorted(set(range(len(wide))) - {base}):
                members = seen & ~np.isnan(wide[period]) & (treated | self.untreated(cohort, period))
                alike[np.packbits(members).tobytes()].append((name, period))
        for key, cells in alike.items():
            members = np.unpackbits(np.frombuffer(key, np.uint8), count=len(usable)).view(bool)
            if 0 < np.count_nonzero(treated & members) < np.count_nonzero(members):
                yield members, cells

    def _controls(self, rows: Ints, others: Mapping[Name, Ints]) -> Block:
        """The controls in some rows, with a few of them from `others`."""
        every, layout = self.long.batch.controls, self.design.controls.layout
        block = every.take(rows)
        pairs = zip([*block.numbers, *block.codes], [*every.numbers, *every.codes], layout.sources, strict=True)
        for out, values, source in pairs:
            if source in others:
                out[:] = values[others[source]]
        return block


def _latest(lacking: Mask, table: Ints, sides: Sequence[Mask]) -> int | None:
    """The last of a table's periods in which both sides have a control at least half as often as in the best."""
    shares = np.min([(~lacking[table[:, side]]).sum(axis=1) / max(side.sum(), 1) for side in sides], axis=0)
    return None if shares.max() < MEASURED else int(np.flatnonzero(shares >= shares.max() / 2)[-1])
