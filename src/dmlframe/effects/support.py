"""Whether some of the fitted rows can bear an effect of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Ints
from dmlframe.design.census import Census
from dmlframe.design.survey import constant_within, take
from dmlframe.results.values import Estimate, Evidence

_SLIGHT_PULL = 0.02  # of a difference between effects, lost to sweeping out fixed effects


class Support:
    """Whether some of the fitted rows would pass the limits that a fit on them alone has to."""

    def __init__(self, row: Estimate, evidence: Evidence) -> None:
        self.evidence, self.term, self.batch = evidence, row.term, evidence.batch
        self.ranges = [(name, values, 1e-8 * np.ptp(values)) for name, values in evidence.doses[row.term].items()]

    def count(self, rows: Ints) -> int:
        """The rows that these stand for, less any that were trimmed."""
        return round(take(self.batch, self._kept(rows)).stands_for.sum())

    def _kept(self, rows: Ints) -> Ints:
        kept = self.evidence.offers.get("kept")
        return rows if kept is None else rows[kept(self.batch)[rows]]

    def shortfall(self, rows: Ints, clustered: bool = True) -> str | None:
        """Why these rows can have no interval."""
        return self._census(rows, clustered).shortfall(self.term, self.evidence.arms) or self.unidentified(rows)

    def unidentified(self, rows: Ints) -> str | None:
        """Why these rows cannot even have an estimate."""
        census, arms = self._census(rows, False), self.evidence.arms
        for name, counts in census.arms.items():
            for arm in arms if arms and name == self.term else range(len(counts)):
                if not counts[arm].rows:
                    return f"No row here has {name!r} = {census.labels[name][arm]}: no effect is identified."
        for name, values, least in self.ranges:
            if len(rows) < 2 or np.ptp(values[rows]) <= least:
                return f"{name!r} does not vary here: no effect is identified."
        return None

    def fewest_clusters(self, rows: Ints, clustered: bool) -> int:
        return self._census(rows, clustered).fewest_clusters(self.term, self.evidence.arms)

    def _census(self, rows: Ints, clustered: bool) -> Census:
        batch = take(self.batch, self._kept(rows))
        return self.evidence.census.among(batch if clustered else replace(batch, clusters=batch.clusters[:0]))


def absorbed_note(evidence: Evidence, columns: Sequence[np.ndarray]) -> str | None:
    """A note if fixed effects shrink differences between effects: by about 1/T, where T is a unit's rows."""
    for name, place in evidence.effects.columns.items() if evidence.effects else ():
        pull = (place.max() + 1) / len(place)
        if pull > _SLIGHT_PULL and not all(constant_within(place, values) for values in columns):
            return (
                f"These columns vary inside {name!r}, which is absorbed, so differences between effects come out about "
                f"{pull:.0%} too small, or worse. The projection of cate(on) has no such bias."
            )
    return None
