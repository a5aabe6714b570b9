"""Whether some rows can bear an interval: one set of limits, for a fit and for any part of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.samples import Keyed
from dmlframe.core.summing import TOGETHER, Summing
from dmlframe.design import limits
from dmlframe.design.build import Design
from dmlframe.design.roles import Name


@dataclass(frozen=True, eq=False)
class Count:
    """The size of all the rows, or of one arm."""

    rows: int
    effective: float  # equal rows that would be as precise as these, with their weights
    clusters: tuple[int, ...]  # in each cluster column

    @property
    def learnable(self) -> bool:
        """Whether every training set will hold some of them."""
        clusters = min(self.clusters, default=self.rows)
        return self.rows >= limits.FEWEST_TO_LEARN and clusters >= limits.FEWEST_CLUSTERS_IN_ARM


def size_sums(batch: Batch, members: Floats, over: Summing = TOGETHER) -> tuple[Floats, tuple[Keyed, ...]]:
    """What `counts_of` needs of one batch. `members` has a row of 0 and 1 for each set of rows to count."""
    rows = batch.stands_for
    sums = over.products(np.array([rows, batch.weights, batch.weights**2 / rows]), members)
    return sums, tuple(over.by_cluster(batch, way, members) for way in range(len(batch.clusters)))


def counts_of(sums: Floats, clusters: tuple[Keyed, ...]) -> list[Count]:
    """The size of each set of rows, from the `size_sums` of all the batches."""
    present = [np.count_nonzero(keyed.sums, axis=1) for keyed in clusters]
    return [
        Count(round(rows), mass**2 / max(squares, 1e-300), tuple(int(each[place]) for each in present))
        for place, (rows, mass, squares) in enumerate(sums.T.tolist())
    ]


@dataclass(frozen=True, eq=False)
class Census:
    """The rows and clusters of a fit and of each of its arms."""

    whole: Count
    arms: Mapping[Name, Sequence[Count]]  # of each treatment and instrument that has them
    labels: Mapping[Name, tuple[str, ...]]  # of those arms
    instruments: tuple[Name, ...]  # whatever was assigned, where that is not the treatment
    weights: tuple[Name, ...]
    cluster_names: tuple[str, ...]
    implied: bool  # whether nobody asked for those clusters
    serial: bool = False  # whether the first are periods

    @staticmethod
    def of(design: Design) -> Census:
        """Count the design's rows."""
        parts = [part for part in design.treatments + design.instruments if part.arms]
        weights = design.schema.roles.weights
        arms = {part.name: [Count(rows, rows, ()) for rows in part.counts] for part in parts}
        instruments = () if design.assigned is design.treatments else tuple(part.name for part in design.assigned)
        whole, labels = Count(design.rows, design.rows, ()), {part.name: part.arms for part in parts}
        serial = bool(design.schema.roles.serial)
        census = Census(whole, arms, labels, instruments, weights, design.cluster_names, design.implied, serial)
        if not design.clusters and not weights and not design.counted:
            return census
        return census.of_sums(*design.sample.reduce(lambda batch: census.sums(batch, [p.arm(batch) for p in parts])))

    def sums(
        self, batch: Batch, arms: Iterable[np.ndarray], over: Summing = TOGETHER
    ) -> tuple[Floats, tuple[Keyed, ...]]:
        """What `of_sums` needs of some rows, given the numbers of their arms."""
        each = (own == np.arange(len(labels))[:, None] for own, labels in zip(arms, self.labels.values(), strict=True))
        return size_sums(batch, np.concatenate([np.ones((1, batch.size)), *each]), over)

    def of_sums(self, sums: Floats, clusters: tuple[Keyed, ...]) -> Census:
        """The census of the rows whose `sums` these are."""
        counts = iter(counts_of(sums, clusters))
        whole = next(counts)
        return replace(self, whole=whole, arms={name: [next(counts) for _ in own] for name, own in self.labels.items()})

    def shortfall(self, term: Name, arms: Collection[int] | None = None) -> str | None:
        """Why there can be no interval for a treatment, or for a comparison of some of its `arms`."""
        if reason := self.too_few(self.whole, "", limits.FEWEST_ROWS, limits.FEWEST_CLUSTERS, limits.FEWEST_PERIODS):
            return reason
        for name, counts in self.arms.items():
            if name != term and name not in self.instruments:
                continue
            # Clusters and periods count in the arms of what was assigned, which is the instrument if there is one.
            assigned = name in (self.instruments or (term,))
            clusters, periods = (limits.FEWEST_CLUSTERS_IN_ARM, limits.FEWEST_IN_ARM) if assigned else (0, 0)
            for arm in arms if arms is not None and name == term else range(len(counts)):
                where = f" with {name!r} = {self.labels[name][arm]}"
                if reason := self.too_few(counts[arm], where, limits.FEWEST_IN_ARM, clusters, periods):
                    return reason
        return None

    def fewest_clusters(self, term: Name, arms: Collection[int] | None = None) -> int:
        """The clusters, or else the rows, of the smallest arm of whatever was assigned."""
        counts = [self.whole]
        for name in self.instruments or (term,):
            own = enumerate(self.arms.get(name, ()))
            counts += [count for arm, count in own if arms is None or name != term or arm in arms]
        return min(min(count.clusters, default=count.rows) for count in counts)

    def too_few(self, count: Count, where: str, rows: int, clusters: int, periods: int = 0) -> str | None:
        """Why a set of rows, described by `where`, falls short of so many rows, clusters or periods."""
        if count.rows < rows:
            return f"Too few rows{where}: {count.rows}. An interval needs at least {rows}."
        if count.effective < rows * (1 - 1e-9):
            return (
                f"Too few rows{where} carry the weight in {self.weights[0]!r}: the {count.rows:,} "
                f"count as {count.effective:.1f} equal ones, and an interval needs {rows}. Trim the largest weights."
            )
        if self.serial and count.clusters and count.clusters[0] < periods:
            return (
                f"Too few periods of {self.cluster_names[0]}{where}: {count.clusters[0]}. An interval needs at least "
                f"{periods}. For a short panel, pass its unit as cluster= in place of serial=."
            )
        for name, found in zip(self.cluster_names, count.clusters, strict=False):
            if found < clusters:
                hint = " Nobody named them: pass another cluster=, or cluster=[] for none."
                reason = f"Too few clusters of {name}{where}: {found}. An interval needs at least {clusters}."
                return reason + hint if self.implied else reason
        return None
