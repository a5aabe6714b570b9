"""A hashed sample of a design's rows, in which its structure can be looked for. It is the same on every source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask, dense
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Resident
from dmlframe.core.workers import SERIAL
from dmlframe.design.build import Design, Treatment
from dmlframe.design.roles import Name
from dmlframe.kernels.hashing import scramble

_SALT = 0x5E11  # keeps the sample apart from the folds
_FEWEST, _MOST, _MOST_VALUES = 1000, 50_000, 5_000_000
_MOST_TIED = 60  # columns that are looked at, those with the most levels first


class Tied(NamedTuple):
    """A control whose values repeat."""

    source: Name
    row: int  # in the block's numbers or codes
    category: bool
    codes: Ints  # for each surveyed row; a number's count up in the order of its values
    levels: int

    def read(self, batch: Batch) -> np.ndarray:
        return (batch.controls.codes if self.category else batch.controls.numbers)[self.row]


@dataclass(frozen=True, eq=False)
class Survey:
    """A design, with a sample of its rows."""

    design: Design
    batch: Batch

    @staticmethod
    def of(design: Design) -> Survey:
        """A sample of 8√n rows, which holds some 30 pairs from units of only two rows, however large n is."""
        return Survey(design, _excerpt(design, max(_FEWEST, int(8 * design.rows**0.5))))

    def enlarged(self) -> Survey:
        """With enough rows to test whether the levels of a control have effects."""
        count = min(_MOST, _MOST_VALUES // max(len(self.design.controls.layout.sources), 1))
        if self.batch.size >= min(count, self.design.rows):
            return self
        return Survey(self.design, _excerpt(self.design, count))

    @cached_property
    def ordered(self) -> Floats:
        """Each numeric control, sorted."""
        return np.sort(self.batch.controls.numbers, axis=1)

    @cached_property
    def tied(self) -> list[Tied]:
        """The controls whose values repeat, without the parts derived from them, such as a flag or a weekday."""
        layout, block = self.design.controls.layout, self.batch.controls
        levels = 1 + np.count_nonzero(self.ordered[:, 1:] != self.ordered[:, :-1], axis=1)
        sizes = np.concatenate([np.where(levels < self.batch.size - 4, levels, 0), layout.sizes])
        found = []
        for place in np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes > 1), _MOST_TIED)].tolist():
            source, category = layout.sources[place], place >= len(levels)
            if layout.sources.index(source) == place and source not in self.design.schema.siblings:
                row = place - category * len(levels)
                codes = dense((block.codes if category else block.numbers)[row])
                found.append(Tied(source, row, category, codes, int(codes.max()) + 1))
        return found

    def assigned(self) -> Iterator[tuple[Treatment, Floats]]:
        """Each instrument and treatment, with its values or the numbers of its arms."""
        for part in reversed(self.design.treatments + self.design.instruments):
            yield part, part.values(self.batch)


def _excerpt(design: Design, count: int) -> Batch:
    """About `count` of the rows, in one batch."""

    def some(batch: Batch) -> list[Batch]:
        return [batch if count >= design.rows else batch.take(np.flatnonzero(drawn(batch, count / design.rows)))]

    return Batch.join(design.sample.reduce(some))


def drawn(batch: Batch, share: float) -> Mask:
    """A share of the rows, drawn by their ids, so that their order and their batches do not matter."""
    return scramble(batch.ids, _SALT) <= np.uint64(min(share, 1) * (2**64 - 2**12))


def in_one_batch(design: Design, memory_limit: float, reason: str) -> Design:
    """The design with all its rows in memory together. A stream is collected, or refused for the `reason` given."""
    sample = design.sample
    if isinstance(sample, Resident):
        return replace(design, sample=Resident([Batch.join(sample.batches)], sample.workers))
    if 24.0 * design.rows * len(design.schema.fields) > memory_limit:
        raise DMLError(f"{reason} That needs the rows in memory, and they pass the limit. Raise memory_limit=.")
    batch = _excerpt(design, design.rows)
    positions = (batch.ids >> np.uint64(1)).astype(np.int64)  # a stream's own mean nothing
    return replace(design, sample=Resident([replace(batch, positions=positions, start=0, memo={})], SERIAL))
