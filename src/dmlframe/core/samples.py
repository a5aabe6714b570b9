"""A sample is rows that can only be summarised a batch at a time. In memory the batches stay; streamed, they pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from dmlframe.core.arrays import Floats, Hashes, Ints
from dmlframe.core.interrupts import PatientLock
from dmlframe.core.workers import Workers

BATCH_ROWS = 32_768
_ONES = np.ones(BATCH_ROWS)
_ONES.flags.writeable = False

B = TypeVar("B")
C = TypeVar("C")
T = TypeVar("T")
R = TypeVar("R")


def ones(size: int) -> Floats:
    """Batches share theirs, which therefore cannot be written to."""
    return _ONES[:size] if size <= BATCH_ROWS else np.ones(size)


class Sample(ABC, Generic[B]):
    """One group's rows. Functions given to it must be pure, and picklable by value, to run on another machine."""

    @property
    def resident(self) -> Sequence[B] | None:
        """The batches, if they stay in memory."""
        return None

    def lock(self) -> AbstractContextManager[Any]:
        """A new lock for the jobs of `each`. A stream must know that a job waiting on it needs no pass."""
        return PatientLock()

    def sharing_passes(self, *jobs: Callable[[], R]) -> list[R]:
        """Jobs that are worth overlapping only on a stream. Elsewhere they run in turn."""
        return [job() for job in jobs]

    @abstractmethod
    def reduce(self, summarise: Callable[[B], T]) -> T:
        """One pass: the `merge` of every batch's summary."""

    @abstractmethod
    def map(self, change: Callable[[B], C]) -> Sample[C]:
        """The same rows with each batch changed. It costs a stream no pass."""

    @abstractmethod
    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Run independent jobs side by side: on threads in memory, and sharing their passes on a stream."""


@dataclass(frozen=True, eq=False)
class Resident(Sample[B]):
    batches: Sequence[B]
    workers: Workers

    @property
    def resident(self) -> Sequence[B]:
        return self.batches

    def reduce(self, summarise: Callable[[B], T]) -> T:
        if len(self.batches) == 1:
            return summarise(self.batches[0])
        merged: list[T] = []
        for start in range(0, len(self.batches), 8):  # a few at a time bounds memory; a fixed few fixes the rounding
            merged.append(merge(self.workers.map(summarise, self.batches[start : start + 8])))
            if not grows(merged[0]):
                merged = [merge(merged)]
        return merge(merged)

    def map(self, change: Callable[[B], C]) -> Resident[C]:
        return Resident(self.workers.map(change, self.batches), self.workers)

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.workers.map(function, items)


@dataclass(frozen=True, eq=False)
class Recipe:
    """The changes that lead from a source's batches to a sample's."""

    parent: Recipe | None = None
    change: Callable[[Any], Any] | None = None

    def replay(self, batch: Any, made: dict[Recipe, Any] | None = None) -> Any:
        """`made` holds what other recipes have already made of this batch, so that they share their common steps."""
        if self.parent is None or self.change is None:
            return batch
        made = {} if made is None else made
        if self not in made:
            made[self] = self.change(self.parent.replay(batch, made))
        return made[self]


class Replayable(Sample[B]):
    """A sample whose models must predict rows that come later. It pickles without its rows or their source."""

    def __init__(self, rows: Any, recipe: Recipe | None = None) -> None:
        self.rows, self.recipe = rows, recipe or Recipe()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "rows": None}


class TransientSample(Replayable[B]):
    """Rows that are in memory only for the fit."""

    def reduce(self, summarise: Callable[[B], T]) -> T:
        return self.rows.reduce(summarise)

    def map(self, change: Callable[[B], C]) -> TransientSample[C]:
        return TransientSample(self.rows.map(change), Recipe(self.recipe, change))

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.rows.each(function, items)


@dataclass(frozen=True)
class Keyed:
    """Sums for each distinct id, such as a cluster."""

    ids: Hashes  # sorted
    sums: Floats  # (values, ids)

    @staticmethod
    def of(ids: Hashes, place: Ints, values: Floats | Sequence[Floats]) -> Keyed:
        """Sum each row of `values` into `ids[place]`."""
        sums = np.empty((len(values), len(ids)))
        for out, row in zip(sums, values, strict=True):
            out[:] = np.bincount(place, row, len(ids))
        return Keyed(ids, sums)


def merge(summaries: Sequence[T]) -> T:
    """Numbers and arrays add, lists join, `Keyed` sums add by id, and tuples merge item by item."""
    parts: Sequence[Any] = summaries
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    merged: Any
    if isinstance(first, tuple):
        items = [merge(column) for column in zip(*parts, strict=True)]
        merged = type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    elif isinstance(first, list):
        merged = [item for part in parts for item in part]
    elif isinstance(first, Keyed):
        ids, place = np.unique(np.concatenate([part.ids for part in parts]), return_inverse=True)
        merged = Keyed(ids, np.empty((len(first.sums), len(ids))))
        for row, out in enumerate(merged.sums):  # one at a time, since the ids may be as many as the rows
            out[:] = np.bincount(place, np.concatenate([part.sums[row] for part in parts]), len(ids))
    else:
        merged = first + parts[1]
        for part in parts[2:]:
            merged += part
    return merged


def grows(summary: object) -> bool:
    """Whether merging again and again would take quadratic time."""
    return isinstance(summary, (Keyed, list)) or (isinstance(summary, tuple) and any(map(grows, summary)))
