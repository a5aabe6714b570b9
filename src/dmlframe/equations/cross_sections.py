"""The comparisons of repeated cross-sections: the rows of both sides, in a period and in the reference period."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import special

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.equations.comparisons import (
    COMPARED,
    COMPARED_BEFORE,
    MEASURED,
    STAND_IN,
    TREATED,
    Comparison,
    Comparisons,
)

_NO_ACCIDENT = 0.001  # the p-value below which the units' shares of the rows have moved
_MOVED = "The units' shares of the rows change over time, so each keeps its share of the reference period."


class CrossSections(Comparisons):
    def rows_in(self, period: int) -> Ints:
        return np.flatnonzero(self.long.panel.period == period)

    def rows_of(self, units: Mask, period: int) -> Ints:
        rows = self.rows_in(period)
        return rows[units[self.long.panel.unit[rows]]]

    @cached_property
    def _sizes(self) -> Floats:
        """Each row's weight over the number of periods in which its unit is seen."""
        panel, count = self.long.panel, len(self.long.panel.periods)
        seen = np.count_nonzero(
            np.bincount(panel.unit * count + panel.period, None, len(panel.ids) * count).reshape(-1, count), axis=1
        )
        return self.long.batch.weights / seen[panel.unit]

    def of(self, cohort: int) -> Iterator[Comparison]:
        panel, base, treated = self.long.panel, self.base(cohort), self.treated(cohort)
        whole, before, stand_ins = np.flatnonzero(treated[panel.unit]), self.rows_in(base), self.stand_ins(treated)
        for period in sorted(set(range(len(panel.periods))) - {base}):
            both = np.concatenate([self.rows_in(period), before])
            units = panel.unit[both]
            members, extra = both[(treated | self.untreated(cohort, period))[units]], both[stand_ins[units]]
            own = treated[panel.unit[members]] + COMPARED_BEFORE * (panel.period[members] == base)
            rows, parts = np.append(members, extra), np.append(own, np.full(len(extra), STAND_IN)).astype(np.int32)
            least, complete = MEASURED * np.bincount(own, minlength=STAND_IN), np.ones(len(rows), bool)
            unmeasured = tuple(
                name for name, gaps in self.gaps.items() if (np.bincount(own, ~gaps[members], STAND_IN) < least).any()
            )
            for name in self.gaps.keys() - unmeasured if self.drops else ():
                complete &= ~self.gaps[name][rows]
            dropped = int(np.count_nonzero(~complete[: len(members)]))
            for name in self.design.schema.roles.y:
                values = self.outcome(name)[rows]
                weights, moved = self._weights(rows, parts, complete & ~np.isnan(values))
                if np.bincount(parts[kept := weights > 0], minlength=STAND_IN)[:STAND_IN].all():
                    some = rows[kept]
                    present = np.bincount(panel.unit[some[parts[kept] == TREATED]], minlength=len(treated)) > 0
                    mass = self.long.summed(
                        whole, self._sizes[whole] * (present | ~moved)[panel.unit[whole]], self.design.rows
                    )
                    yield Comparison(
                        cohort, [(name, period)], values[None, kept], some, self.long.batch.ids[some],
                        self.long.cluster[some], weights[kept], parts[kept], self.long.batch.controls.take(some),
                        unmeasured, mass, dropped, (_MOVED,) if moved else (),
                    )  # fmt: skip

    def _weights(self, rows: Ints, parts: Codes, usable: Mask) -> tuple[Floats, np.bool_]:
        """The rows' weights, and whether they had to be changed.

        The textbook pools each side's rows, so a unit's level passes for a trend if its share of them changes by more
        than chance. The default then holds the shares fixed, and leaves out the units that lack either period.
        """
        weights, units, count = (
            self.long.batch.weights[rows] * usable,
            self.long.panel.unit[rows],
            len(self.long.panel.ids),
        )
        place = parts.astype(np.int64) * count + units
        sums, squares = (
            np.bincount(place, each, (STAND_IN + 1) * count).reshape(-1, count) for each in (weights, weights**2)
        )
        later, earlier = sums[:COMPARED_BEFORE], sums[COMPARED_BEFORE:STAND_IN]
        if not (self.adapts and sums[:STAND_IN].any(axis=1).all()):
            return weights, np.False_
        moved = np.False_
        for side in (COMPARED, TREATED):
            # Under chance each of a unit's rows falls in the later period with the same probability.
            share, spread = (
                later[side].sum() / (later[side] + earlier[side]).sum(),
                squares[side] + squares[side + COMPARED_BEFORE],
            )
            excess = ((1 - share) * later[side] - share * earlier[side])[spread > 0]
            statistic = (excess**2 / spread[spread > 0]).sum() / (share * (1 - share))
            moved |= len(excess) > 1 and special.chdtrc(len(excess) - 1, statistic) < _NO_ACCIDENT
        if moved:
            factors = np.ones(sums.shape)
            factors[:COMPARED_BEFORE] = np.divide(earlier, later, out=np.zeros(later.shape), where=later > 0)
            factors[COMPARED_BEFORE:STAND_IN] = later > 0
            weights *= factors.ravel()[place]
        return weights, moved
