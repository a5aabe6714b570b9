"""A fit's rows beside further columns of its frame, as one sample, in memory or on a stream."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Hashes, Ints, Mask, distinct
from dmlframe.core.batches import Batch, bare_batch
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Resident, Sample
from dmlframe.core.workers import SERIAL, Workers
from dmlframe.design.build import Treatment
from dmlframe.design.columns import Field, hash_labels
from dmlframe.design.roles import Name, Roles
from dmlframe.effects.scored import Scored
from dmlframe.results.values import Estimate, Evidence, Repeat, Results
from dmlframe.sources.base import Source
from dmlframe.sources.collected import Collected
from dmlframe.sources.group_index import places_among
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.passes import Streamed
from dmlframe.sources.stream import StreamGroups, StreamSource, Use

T = TypeVar("T")
R = TypeVar("R")


class _Fit(NamedTuple):
    """What a batch's arrays are worked out from. Unlike `Evidence`, it keeps its models on the way to a worker."""

    repeats: Sequence[Repeat]
    coefficient: int
    doses: dict[Hashable, Callable[[Batch], Floats]]
    assigned: Sequence[Treatment] | None  # on a stream


@dataclass(frozen=True, eq=False)
class Rows:
    """A batch of one estimate's rows. Each array is made only if a pass asks for it."""

    _fit: _Fit
    _whole: Batch
    frame: MemorySource | None  # has the further columns
    positions: Ints  # in that frame

    def read(self, field: Field) -> np.ndarray:
        """One of the further columns."""
        assert self.frame is not None
        return self.frame.read(field)[self.positions]

    def values(self, names: Sequence[Name]) -> list[pl.Series]:
        """Some of the further columns."""
        assert self.frame is not None
        return [series.gather(self.positions) for series in self.frame.values(names)]

    @cached_property
    def batch(self) -> Batch:
        """As a fit in memory keeps it: without controls, and with the numbers of the arms as its targets."""
        whole = self._whole
        if self._fit.assigned is None:
            return whole
        arms = np.array([part.arm(whole) for part in self._fit.assigned if part.arms], float).reshape(-1, whole.size)
        return replace(
            bare_batch(whole.weights, whole.ids, whole.clusters, whole.positions, whole.counts), targets=arms
        )

    @cached_property
    def repeats(self) -> list[Scored]:
        return [replace(Scored.of(repeat, self._whole), batch=self.batch) for repeat in self._fit.repeats]

    @cached_property
    def doses(self) -> Floats:
        """A row for each of `dose_names`."""
        return np.array([values(self._whole) for values in self._fit.doses.values()]).reshape(-1, self._whole.size)

    @cached_property
    def kept(self) -> Mask | None:
        """The rows that were not trimmed, if any were."""
        kept = self._fit.repeats[0].offers[self._fit.coefficient].get("kept")
        return kept and kept(self._whole)

    def offered(self, name: str, number: int) -> Floats:
        """The values of one repeat's offer."""
        return self._fit.repeats[number].offers[self._fit.coefficient][name](self._whole)


def _fit_of(row: Estimate, evidence: Evidence) -> _Fit:
    if evidence.rows.resident is not None:
        held = {name: partial(_held, values) for name, values in evidence.doses[row.term].items()}
        return _Fit(evidence.repeats, evidence.coefficient, dict(held), None)
    targets = next(part.targets for part in evidence.assigned if part.name == row.term)
    doses: dict[Hashable, Callable[[Batch], Floats]] = {each.name: each.values for each in targets if not each.binary}
    return _Fit(evidence.repeats, evidence.coefficient, doses, evidence.assigned)


def _held(values: Floats, batch: Batch) -> Floats:
    return values


def dose_names(row: Estimate, evidence: Evidence) -> list[Hashable]:
    """The continuous targets of an estimate's treatment."""
    return list(_fit_of(row, evidence).doses)


def cluster_ids(evidence: Evidence) -> tuple[Hashes, ...]:
    """The sorted clusters of each cluster column."""
    return evidence.clusters if evidence.rows.resident is None else tuple(map(distinct, evidence.batch.clusters))


def resident_rows(row: Estimate, evidence: Evidence, frame: MemorySource | None = None) -> Rows:
    """All the rows of a fit in memory."""
    return Rows(_fit_of(row, evidence), evidence.batch, frame, evidence.batch.positions)


def whole_frame(results: Results) -> Source:
    """The source with every column, of which a lazy frame that was collected for the fit holds only some."""
    if not isinstance(source := results.source, Collected):
        return source
    return StreamSource(source.backend, Use(Roles(), results.plan.threads, results.plan.bytes_allowed))


class FurtherColumns:
    """Reads some further columns beside the rows of any of a result's estimates."""

    source: MemorySource | StreamSource  # has those columns, and the fit's own

    def __init__(self, results: Results, names: Sequence[Name]) -> None:
        self._plan, self.names, source = results.plan, tuple(names), whole_frame(results)
        if isinstance(source, MemorySource):
            self.source = source
            return
        assert isinstance(source, StreamSource)
        self.source = stream = source.reading(results.plan.roles.used, names)
        if isinstance(results.source, Collected):
            self.source = results.source.beside(stream.backend, results.plan.roles.used, names)
            return
        assert isinstance(results.groups, StreamGroups)
        self._reader = results.groups.reader.beside(stream.scan, {name: stream.dtype(name) for name in names})
        # A fit whose thin levels had to be absorbed holds its rows. Jobs that share passes must not start their own.
        if any(row.evidence and row.evidence.rows.resident for row in results.rows):
            self._gathered = self._collect(stream)

    def _collect(self, stream: StreamSource) -> Collected:
        roles = self._plan.roles
        if not roles.key or roles.frequencies:
            raise DMLError(
                "This fit collected its rows to absorb thin levels, and can find them again in a lazy frame only by "
                "key=, and without frequencies=. Pass key=, or collect the frame first."
            )
        names = list(dict.fromkeys([*roles.key, *self.names]))
        stream.backend.admit(len(names), "The fit holds its rows, to absorb thin levels. Raise memory_limit=.")
        return stream.collect(names)

    def rows(self, row: Estimate, evidence: Evidence) -> Sample[Rows]:
        if isinstance(self.source, MemorySource):
            return Resident([resident_rows(row, evidence, self.source)], SERIAL)
        fit = _fit_of(row, evidence)
        if isinstance(evidence.rows, Streamed):
            return self._reader.with_frames(evidence.rows).map(lambda pair: Rows(fit, *pair, pair[0].positions))
        ids = hash_labels(self._gathered.series(self._plan.roles.key[0]))
        order = ids.argsort()
        positions = order[places_among(ids[order], evidence.batch.ids)]
        return Resident([Rows(fit, evidence.batch, self._gathered, positions)], SERIAL)

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Run jobs side by side: on threads in memory, and sharing their passes on a stream."""
        if isinstance(self.source, MemorySource):
            return Workers(self._plan.threads).map(function, items)
        return self._reader.each(function, items)
