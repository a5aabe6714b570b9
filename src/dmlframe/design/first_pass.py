"""The first pass over a group: its profile, and on a stream a search for repeated keys and copied rows.

A stream has no room to compare every row with every other. But equal rows have equal hashes, so the rows of lowest hash
are a sample that keeps them together. The first pass keeps only those hashes. If some repeat, one more pass fetches
their rows for the checks that a frame in memory gets.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Hashes
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Resident, Sample
from dmlframe.core.workers import SERIAL
from dmlframe.design.build import Design, build
from dmlframe.design.frequencies import expanded
from dmlframe.design.profile import Profile, profile
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.row_ids import identify_rows
from dmlframe.kernels.hashing import hash_rows

CHECKED_ROWS = 65_536
_HASHED_NUMBERS = 6  # enough to tell continuous rows apart; a false alarm only costs a pass
_FEW_COPIES = 0.02  # well under the share that earns a note


@dataclass(frozen=True)
class Lowest:
    """The lowest hashes of some rows, up to `CHECKED_ROWS` of them."""

    hashes: Hashes  # sorted

    def __add__(self, other: Lowest) -> Lowest:
        fresh = other.hashes
        if len(self.hashes) >= CHECKED_ROWS:
            fresh = fresh[: fresh.searchsorted(self.hashes[-1])]
        if not len(fresh):
            return self
        return Lowest(np.sort(np.concatenate([self.hashes, fresh]), kind="stable")[:CHECKED_ROWS])

    @property
    def repeated(self) -> float:
        """The share that repeat another."""
        return float((self.hashes[1:] == self.hashes[:-1]).sum() / max(len(self.hashes), 1))


def _checks(schema: Schema) -> list[tuple[Callable[[Raw], Hashes], float]]:
    """How to hash a row, and the share of repeats that needs no closer look."""
    roles = schema.roles

    def keys(raw: Raw) -> Hashes:
        return raw.hashes[schema.hashes[roles.key[0]]]

    def values(raw: Raw) -> Hashes:
        return hash_rows(raw.numbers[:_HASHED_NUMBERS], raw.codes)

    return [(keys, 0.0)] if roles.cluster or roles.frequencies else [(keys, 0.0), (values, _FEW_COPIES)]


@dataclass(frozen=True, eq=False)
class FirstPass:
    """One group's rows, with what the first pass over them found."""

    raws: Sample[Raw]
    schema: Schema
    profile: Profile
    sketches: tuple[Lowest, ...] = ()

    @staticmethod
    def of(raws: Sample[Raw], schema: Schema) -> FirstPass:
        rows = expanded(raws, schema) if schema.roles.frequencies else raws
        if raws.resident is not None or not schema.roles.key:
            return FirstPass(rows, schema, profile(rows, schema))
        jobs: list[Callable[[], Any]] = [partial(profile, rows, schema), partial(_sketch, raws, schema)]
        return FirstPass(rows, schema, *raws.sharing_passes(*jobs))

    def audit(self, design: Design) -> tuple[str, ...]:
        """Refuse a stream's repeated keys, and give notes on its copied rows."""
        notes: tuple[str, ...] = ()
        checks = _checks(self.schema) if self.sketches else []
        for (hashes, tolerated), lowest in zip(checks, self.sketches, strict=True):
            if lowest.repeated <= tolerated or (tolerated and design.clusters):
                continue
            # The rows of the last hash may be any number, so unless all rows were seen, each batch gives two at most.
            whole = len(lowest.hashes) == design.rows
            raw = Raw.join(self.raws.reduce(partial(_excerpt, hashes, lowest.hashes[-1], whole)))
            excerpt = replace(build(Resident([raw], SERIAL), self.schema, self.profile), rows=len(raw.positions))
            scope = "" if whole else f" (The count is among {excerpt.rows:,} rows checked, of {design.rows:,}.)"
            try:
                found = identify_rows(excerpt).notes
            except DMLError as error:
                raise DMLError(f"{error}{scope}") from None
            if whole or excerpt.rows > CHECKED_ROWS / 2:
                notes += tuple(note + scope for note in found)
        return notes


def _sketch(raws: Sample[Raw], schema: Schema) -> tuple[Lowest, ...]:
    checks = _checks(schema)
    return raws.reduce(lambda raw: tuple(Lowest(np.sort(hashes(raw))[:CHECKED_ROWS]) for hashes, _ in checks))


def _excerpt(hashes: Callable[[Raw], Hashes], cut: np.uint64, whole: bool, raw: Raw) -> list[Raw]:
    values = hashes(raw)
    rows = np.concatenate([np.flatnonzero(values < cut), np.flatnonzero(values == cut)[: None if whole else 2]])
    return [raw.keep(rows)] if len(rows) else []
