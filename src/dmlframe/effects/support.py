"""Whether some of the fitted rows can bear an effect of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask, constant_within
from dmlframe.core.batches import Batch, Block
from dmlframe.core.samples import Keyed, Sample
from dmlframe.core.summing import Division, Extent, Runs
from dmlframe.design.census import Census
from dmlframe.effects.fitted_rows import Rows, cluster_ids, dose_names
from dmlframe.results.values import Estimate, Evidence

_SLIGHT_PULL = 0.02  # of a difference between effects, lost to sweeping out fixed effects


class Counted(NamedTuple):
    """What `Support` needs of each level."""

    sizes: Ints
    clusters: tuple[Keyed, ...]  # with no sums
    doses: Extent
    census: tuple[Floats, tuple[Keyed, ...]]  # of the rows that were not trimmed

    @staticmethod
    def of(census: Census, rows: Rows, runs: Runs, batch: Batch | None = None) -> Counted:
        """`batch` is that of the rows in the order of the runs, if it is at hand."""
        batch, doses = batch or rows.batch.take(runs.order), rows.doses.take(runs.order, axis=1)
        clusters = tuple(runs.by_cluster(batch, way, doses[:0]) for way in range(len(batch.clusters)))
        extent = Extent(runs.reduced(np.minimum, doses, np.inf), runs.reduced(np.maximum, doses, -np.inf))
        kept = runs
        if rows.kept is not None:
            kept = runs.division.runs(np.where(rows.kept[runs.order], runs.codes, -1))
            batch = batch.take(kept.order)
        return Counted(runs.sizes, clusters, extent, census.sums(batch, batch.targets, kept))


class Support:
    """Whether each level's rows would pass the limits that a fit on them alone has to."""

    def __init__(self, row: Estimate, evidence: Evidence, division: Division, counted: Counted) -> None:
        self.sizes, self._evidence, self._term = counted.sizes, evidence, row.term
        (self._sums, of_arms), low, high = counted.census, counted.doses.low, counted.doses.high
        self._ways = [division.apart(keyed, way) for way, keyed in enumerate(counted.clusters)]
        self._of_arms = [division.apart(keyed, way) for way, keyed in enumerate(of_arms)]
        constant = high - low <= 1e-8 * (high.max(axis=1) - low.min(axis=1))[:, None]
        self._constant = dict(zip(dose_names(row, evidence), constant.tolist(), strict=True))

    def count(self, code: int) -> int:
        """The rows that the level stands for, less any that were trimmed."""
        return round(self._sums[0, 0, code])

    def clusters(self, code: int) -> tuple[int, ...]:
        return tuple(len(each[code].ids) for each in self._ways)

    def is_clustered(self, code: int) -> bool:
        """Clusters that nobody asked for must not stand in the way of each cluster's own effect."""
        census = self._evidence.census
        return bool(self._ways) and (census.serial or not (census.implied and self.clusters(code)[0] == 1))

    def shortfall(self, code: int, clustered: bool = True) -> str | None:
        """Why a level that has an estimate can have no interval."""
        return self._census(code, clustered).shortfall(self._term, self._evidence.arms)

    def unidentified(self, code: int) -> str | None:
        """Why it cannot even have an estimate."""
        if not self._sums[0, 1:, code].all():
            census, arms = self._census(code, False), self._evidence.arms
            for name, counts in census.arms.items():
                for arm in arms if arms and name == self._term else range(len(counts)):
                    if not counts[arm].rows:
                        return f"No row here has {name!r} = {census.labels[name][arm]}: no effect is identified."
        for name, constant in self._constant.items():
            if constant[code]:
                return f"{name!r} does not vary here: no effect is identified."
        return None

    def fewest_clusters(self, code: int, clustered: bool) -> int:
        return self._census(code, clustered).fewest_clusters(self._term, self._evidence.arms)

    def _census(self, code: int, clustered: bool) -> Census:
        clusters = tuple(each[code] for each in self._of_arms) if clustered else ()
        return self._evidence.census.of_sums(self._sums[..., code], clusters)


def sound_levels(
    row: Estimate, sample: Sample[tuple[Rows, Block]], count: int, codes_of: Callable[[Block], np.ndarray]
) -> tuple[Mask, Floats]:
    """Whether each of `count` levels could have an interval, and its weight."""
    evidence = row.evidence
    assert evidence is not None
    census, division = evidence.census, Division(count, cluster_ids(evidence))

    def summarise(pair: tuple[Rows, Block]) -> tuple[Counted, np.ndarray]:
        rows, codes = pair[0], codes_of(pair[1])
        return Counted.of(census, rows, division.runs(codes)), np.bincount(codes, rows.batch.weights, count)

    counted, mass = sample.reduce(summarise)
    support = Support(row, evidence, division, counted)
    return np.array([not (support.shortfall(code) or support.unidentified(code)) for code in range(count)]), mass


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
