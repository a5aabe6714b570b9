"""Whether some of the fitted rows can bear an effect of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Codes, Ints, distinct
from dmlframe.batches import Batch
from dmlframe.design import limits
from dmlframe.design.build import Treatment
from dmlframe.effects.scored import joined
from dmlframe.engine.rows import Evidence, Row

_SLIGHT_PULL = 0.02  # of a difference between effects, lost to sweeping out fixed effects


class _Arms(NamedTuple):
    part: Treatment
    codes: Codes
    needed: Sequence[int]


class Support:
    """Whether some of the fitted rows would pass the limits that a fit on them alone has to."""

    def __init__(self, row: Row, evidence: Evidence, batch: Batch) -> None:
        design = evidence.prepared.design
        self.batch, self.cluster_names = batch, design.schema.roles.cluster
        self.arms = []
        for part in design.treatments + design.instruments:
            if part.arms:
                paired = row.request.estimand in ("ate", "att") and part.name == row.term
                needed = (0, 1 + part.contrasts.index(row.contrast)) if paired else range(len(part.arms))
                self.arms.append(_Arms(part, joined(evidence, part.arm), needed))
        # Under fixed effects these are the swept values, so that a treatment has to vary within the effects.
        doses = [target for part in evidence.trials[0].context.design.treatments for target in part.targets]
        self.doses = [(target.name, joined(evidence, target.values)) for target in doses if not target.binary]
        self.least = [1e-8 * np.ptp(values) for _, values in self.doses]

    def shortfall(self, rows: Ints) -> str | None:
        weights = self.batch.weights[rows]
        if len(rows) < limits.FEWEST_ROWS:
            return f"Too few rows: {len(rows)}. An interval needs at least {limits.FEWEST_ROWS}."
        if (effective := weights.sum() ** 2 / (weights @ weights)) < limits.FEWEST_ROWS * (1 - 1e-9):
            return f"Too few rows carry the weight: {effective:.1f}. An interval needs at least {limits.FEWEST_ROWS}."
        clusters = list(zip(self.cluster_names, self.batch.clusters[:, rows], strict=True))
        for name, ids in clusters:
            if (count := len(distinct(ids))) < limits.FEWEST_CLUSTERS:
                return f"Too few clusters in {name!r}: {count}. An interval needs at least {limits.FEWEST_CLUSTERS}."
        for part, codes, needed in self.arms:
            for arm in needed:
                members = codes[rows] == arm
                sizes = [("rows", int(members.sum()), limits.FEWEST_IN_ARM)]
                if part is self.arms[-1].part:  # the instrument, if there is one, is what was assigned
                    fewest = limits.FEWEST_CLUSTERS_IN_ARM
                    sizes += [(f"clusters of {name!r}", len(distinct(ids[members])), fewest) for name, ids in clusters]
                for unit, count, fewest in sizes:
                    if count < fewest:
                        where = f"{part.name!r} = {part.arms[arm]}"
                        return f"Too few {unit} with {where}: {count}. An interval needs at least {fewest}."
        for (name, values), least in zip(self.doses, self.least, strict=True):
            if np.ptp(values[rows]) <= least:
                return f"{name!r} does not vary here: no effect is identified."
        return None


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
