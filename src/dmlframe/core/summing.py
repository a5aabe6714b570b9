"""Sums over a batch's rows: all together, or apart for each level of a column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np

from dmlframe.core.arrays import Floats, Hashes, Ints
from dmlframe.core.batches import Batch
from dmlframe.core.samples import Keyed, merge

T = TypeVar("T")

_VALUES_A_CALL = 1000  # that NumPy multiplies and adds in the time that one call costs


class Summing:
    """Over all the rows, which lie on the last axis."""

    def sums(self, values: Floats) -> Floats:
        return values.sum(axis=1)

    def dots(self, left: Floats, right: Floats) -> Floats:
        return np.einsum("ki,ki->k", left, right)

    def products(self, left: Floats, right: Floats) -> Floats:
        return left @ right.T

    def by_cluster(self, batch: Batch, way: int, values: Floats | Sequence[Floats]) -> Keyed:
        return batch.by_cluster(way, values)


TOGETHER = Summing()


@dataclass(frozen=True, eq=False)
class Division:
    """Some levels into which a fit's rows fall. Knowing every cluster, it gives each one a number in each level."""

    count: int
    clusters: tuple[Hashes, ...]  # the sorted ids of each cluster column

    def runs(self, codes: Ints) -> Runs:
        """A batch's rows in the order of their levels. Those of level -1 are left out."""
        sizes = np.bincount(codes + 1, minlength=self.count + 1)
        order = (codes.astype(np.int16) if self.count < 2**15 else codes).argsort(kind="stable")  # a radix sort
        return Runs(self, order[sizes[0] :], sizes[1:])

    def cells(self, way: int) -> int:
        """How many clusters a level could have, or for `way` 2 how many pairs."""
        return len(self.clusters[way]) if way < 2 else self.cells(0) * self.cells(1)

    def apart(self, keyed: Keyed, way: int) -> list[Keyed]:
        """Each level's own sums, under its clusters' ids, from those of `Runs.by_cluster`."""
        return split(keyed, self.count, self.cells(way), self.clusters[way] if way < 2 else None)


def split(keyed: Keyed, count: int, cells: int, names: Hashes | None = None) -> list[Keyed]:
    """The sums of each of `count` levels, whose ids are level · `cells` + cell. The cells may have `names`."""
    edges = keyed.ids.searchsorted(np.arange(count + 1, dtype=np.uint64) * np.uint64(cells)).tolist()
    ids = keyed.ids if names is None else names[keyed.ids % np.uint64(cells)]
    return [Keyed(ids[start:end], keyed.sums[:, start:end]) for start, end in pairwise(edges)]


@dataclass(frozen=True, eq=False)
class Runs(Summing):
    """Over rows that were taken in `order`, so that each level is one run. A sum has the levels as a last axis."""

    division: Division
    order: Ints
    sizes: Ints  # of every level

    @cached_property
    def present(self) -> Ints:
        return np.flatnonzero(self.sizes)

    @cached_property
    def starts(self) -> Ints:
        return (self.sizes.cumsum() - self.sizes)[self.present]

    @cached_property
    def codes(self) -> Ints:
        return np.arange(len(self.sizes)).repeat(self.sizes)

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each level that has rows here, and where they lie."""
        starts = self.starts.tolist()
        return zip(self.present.tolist(), map(slice, starts, [*starts[1:], len(self.order)]), strict=False)

    def reduced(self, how: np.ufunc, values: Floats, empty: float) -> Floats:
        out = np.full((*values.shape[:-1], len(self.sizes)), empty)
        out[..., self.present] = how.reduceat(values, self.starts, axis=-1)
        return out

    def sums(self, values: Floats) -> Floats:
        return self.reduced(np.add, values, 0.0)

    def dots(self, left: Floats, right: Floats) -> Floats:
        return self.sums(left * right)

    def products(self, left: Floats, right: Floats) -> Floats:
        if len(left) * right.size < _VALUES_A_CALL * len(self.present):
            return self.sums((left if right.ndim == 1 else left[:, None]) * right)
        out = np.zeros((len(left), *right.shape[:-1], len(self.sizes)))
        for code, span in self.spans():
            out[..., code] = left[:, span] @ right[..., span].T
        return out

    def by_cluster(self, batch: Batch, way: int, values: Floats | Sequence[Floats]) -> Keyed:
        return Keyed.of(*batch.once((self, way), lambda batch: self._places(batch, way)), values)

    def _places(self, batch: Batch, way: int) -> tuple[Hashes, Ints]:
        division, cells = self.division, self.codes.view(np.uint64)
        for own in (way,) if way < 2 else (0, 1):
            known = division.clusters[own]
            cells = cells * np.uint64(len(known)) + known.searchsorted(batch.clusters[own]).view(np.uint64)
        if division.count * division.cells(way) > 4 * batch.size:
            return np.unique(cells, return_inverse=True)
        seen = np.bincount(cells.view(np.int64)) > 0
        return np.flatnonzero(seen).view(np.uint64), (seen.cumsum() - 1)[cells.view(np.int64)]


class ByLevel(dict[int, T]):
    """A summary for each level that a batch has rows of. They merge level by level."""

    def __add__(self, other: ByLevel[T]) -> ByLevel[T]:
        shared = {code: merge([self[code], other[code]]) for code in self.keys() & other.keys()}
        return ByLevel({**self, **other, **shared})


@dataclass(frozen=True)
class Extent:
    """The least and the greatest of some values, as a summary that merges."""

    low: Floats
    high: Floats

    def __add__(self, other: Extent) -> Extent:
        return Extent(np.minimum(self.low, other.low), np.maximum(self.high, other.high))
