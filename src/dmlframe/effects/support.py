"""Whether some of the fitted rows can bear an effect of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Ints
from dmlframe.core.batches import Batch
from dmlframe.design.census import Census
from dmlframe.design.survey import take
from dmlframe.effects.scored import joined
from dmlframe.engine.rows import Evidence, Row

_SLIGHT_PULL = 0.02  # of a difference between effects, lost to sweeping out fixed effects


class Support:
    """Whether some of the fitted rows would pass the limits that a fit on them alone has to."""

    def __init__(self, row: Row, evidence: Evidence, batch: Batch) -> None:
        self.design, self.term, self.arms = evidence.prepared.design, row.term, evidence.trials[0].equation.arms
        self.batch = replace(batch, targets=joined(evidence, lambda batch: batch.targets))
        # Under fixed effects these are the swept values, so that a treatment has to vary within the effects.
        parts = [part for part in evidence.trials[0].context.design.treatments if part.name == row.term]
        self.doses = [
            (each.name, joined(evidence, each.values)) for part in parts for each in part.targets if not each.binary
        ]
        self.least = [1e-8 * np.ptp(values) for _, values in self.doses]

    def shortfall(self, rows: Ints, clustered: bool = True) -> str | None:
        """Why these rows can have no interval."""
        return self._census(rows, clustered).shortfall(self.term, self.arms) or self.unidentified(rows)

    def unidentified(self, rows: Ints) -> str | None:
        """Why they cannot even have an estimate."""
        for part, counts in self._census(rows, False).arms.items():
            for arm in self.arms if self.arms and part.name == self.term else range(len(counts)):
                if not counts[arm].rows:
                    return f"No row here has {part.name!r} = {part.arms[arm]}: no effect is identified."
        for (name, values), least in zip(self.doses, self.least, strict=True):
            if len(rows) < 2 or np.ptp(values[rows]) <= least:
                return f"{name!r} does not vary here: no effect is identified."
        return None

    def _census(self, rows: Ints, clustered: bool) -> Census:
        batch = take(self.batch, rows)
        return Census.of(self.design, batch if clustered else replace(batch, clusters=batch.clusters[:0]))


def absorbed_note(evidence: Evidence, columns: Sequence[np.ndarray]) -> str | None:
    """Sweeping out a unit's mean mixes the effects of its T rows, which pulls each to their mean by about 1/T."""
    within = evidence.prepared.within
    if within is None:
        return None
    for name, place in zip(within.effects.names, within.effects.places, strict=True):
        example = np.empty(place.max() + 1, np.int64)
        example[place] = np.arange(len(place))
        pull = len(example) / len(place)
        if pull > _SLIGHT_PULL and any((values[example[place]] != values).any() for values in columns):
            return (
                f"These columns vary inside {name!r}, which is absorbed, so differences between effects come out about "
                f"{pull:.0%} too small, or worse. The projection of cate(on) has no such bias."
            )
    return None
