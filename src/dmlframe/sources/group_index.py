"""Which group each row of a batch belongs to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from dmlframe.core.arrays import Hashes, Ints
from dmlframe.design.columns import hash_labels
from dmlframe.design.roles import Name
from dmlframe.kernels.hashing import hash_in_order
from dmlframe.sources.checksum import changed


def joint_hash(columns: Sequence[pl.Series]) -> Hashes:
    """The same for equal labels in any type, so that batches need not agree on types."""
    return hash_in_order(map(hash_labels, columns), len(columns[0]))


@dataclass(frozen=True, eq=False)
class GroupIndex:
    """Finds each row's place in a table of distinct keys."""

    by: tuple[Name, ...]
    hashes: Hashes  # sorted
    numbers: Ints

    @staticmethod
    def of(by: tuple[Name, ...], keys: Sequence[pl.Series]) -> GroupIndex:
        return GroupIndex(by, *np.unique(joint_hash(keys), return_index=True))

    @staticmethod
    def whole() -> GroupIndex:
        return GroupIndex((), np.zeros(1, np.uint64), np.zeros(1, np.int64))

    def find(self, batch: pl.DataFrame) -> Ints:
        return self.places([batch.get_column(str(name)) for name in self.by])

    def places(self, columns: Sequence[pl.Series]) -> Ints:
        return self.numbers[places_among(self.hashes, joint_hash(columns))]

    def split(self, batch: pl.DataFrame) -> Iterator[tuple[int, slice | Ints]]:
        """Each group that the batch has rows of, with those rows."""
        return rows_of_each(self.find(batch)) if self.by else iter([(0, slice(None))])


def places_among(known: Hashes, hashes: Hashes) -> Ints:
    """An earlier pass found all the `known` ones, so any other means that the frame has changed."""
    places = known.searchsorted(hashes).clip(max=len(known) - 1)
    if (known[places] != hashes).any():
        raise changed()
    return places


def rows_of_each(numbers: Ints) -> Iterator[tuple[int, Ints]]:
    order = numbers.argsort(kind="stable")
    present, starts = np.unique(numbers[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts[1:]), strict=False)
