"""Whether some rows can bear an interval: one set of limits, for a fit and for any part of it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.samples import Keyed
from dmlframe.design import limits
from dmlframe.design.build import Design, Treatment

_FEWEST_TO_LEARN = 5  # rows in an arm


@dataclass(frozen=True, eq=False)
class Count:
    """Of all the rows, or of one arm."""

    rows: int
    effective: float  # equal rows that would be as precise as these, with their weights
    clusters: tuple[int, ...]  # in each cluster column

    @property
    def learnable(self) -> bool:
        """Whether every training set will hold some of them."""
        return self.rows >= _FEWEST_TO_LEARN and min(self.clusters, default=self.rows) >= limits.FEWEST_CLUSTERS_IN_ARM


@dataclass(frozen=True, eq=False)
class Census:
    design: Design
    whole: Count
    arms: dict[Treatment, Sequence[Count]]

    @staticmethod
    def of(design: Design, batch: Batch | None = None) -> Census:
        """Count the design's rows, or a `batch` of some of them."""
        parts = [part for part in design.treatments + design.instruments if part.arms]

        def summarise(batch: Batch) -> tuple[Floats, tuple[Keyed, ...]]:
            arms = (part.arm(batch) == np.arange(len(part.arms))[:, None] for part in parts)
            members = np.concatenate([np.ones((1, batch.size)), *arms])
            sums = np.array([members.sum(axis=1), members @ batch.weights, members @ batch.weights**2])
            return sums, tuple(batch.by_cluster(way, members) for way in range(len(batch.clusters)))

        if batch is None and not design.clusters and not design.schema.roles.weights:
            counts = [
                Count(rows, rows, ()) for rows in (design.rows, *(rows for part in parts for rows in part.counts))
            ]
        else:
            (rows, mass, squares), clusters = design.sample.reduce(summarise) if batch is None else summarise(batch)
            present = [np.count_nonzero(keyed.sums, axis=1) for keyed in clusters]
            counts = [
                Count(
                    int(rows[row]),
                    mass[row] ** 2 / max(squares[row], 1e-300),
                    tuple(int(each[row]) for each in present),
                )
                for row in range(len(rows))
            ]
        rest = iter(counts[1:])
        return Census(design, counts[0], {part: [next(rest) for _ in part.arms] for part in parts})

    def shortfall(self, term: object, arms: Collection[int] | None = None) -> str | None:
        """Why there can be no interval for a treatment, or for a comparison of some of its `arms`."""
        if reason := self._reason(self.whole, "", limits.FEWEST_ROWS, limits.FEWEST_CLUSTERS):
            return reason
        assigned = self.design.assigned
        for part, counts in self.arms.items():
            if part.name != term and (part not in assigned or assigned is self.design.treatments):
                continue
            for arm in arms if arms is not None and part.name == term else range(len(counts)):
                # Clusters count in the arms of what was assigned, which is the instrument if there is one.
                clusters = limits.FEWEST_CLUSTERS_IN_ARM if part in assigned else 0
                where = f" with {part.name!r} = {part.arms[arm]}"
                if reason := self._reason(counts[arm], where, limits.FEWEST_IN_ARM, clusters):
                    return reason
        return None

    def _reason(self, count: Count, where: str, rows: int, clusters: int) -> str | None:
        if count.rows < rows:
            return f"Too few rows{where}: {count.rows}. An interval needs at least {rows}."
        if count.effective < rows * (1 - 1e-9):
            return (
                f"Too few rows{where} carry the weight in {self.design.schema.roles.weights[0]!r}: the {count.rows:,} "
                f"count as {count.effective:.1f} equal ones, and an interval needs {rows}. Trim the largest weights."
            )
        for name, found in zip(self.design.cluster_names, count.clusters, strict=False):
            if found < clusters:
                hint = " Nobody named them: pass another cluster=, or cluster=[] for none."
                reason = f"Too few clusters of {name}{where}: {found}. An interval needs at least {clusters}."
                return reason + hint if self.design.implied else reason
        return None
