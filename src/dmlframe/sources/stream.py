"""A frame that stays where it is. One first pass finds its labels and its groups, if the fit has any."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.errors import DMLError, listed
from dmlframe.design.columns import Column, as_declared, is_text
from dmlframe.design.computed import Computed
from dmlframe.design.raw import Schema
from dmlframe.design.resolving import resolve
from dmlframe.design.roles import Name, Roles
from dmlframe.kernels.hashing import scramble
from dmlframe.sources.backend import BYTES_A_VALUE, Backend, Summarise, joined, named
from dmlframe.sources.base import Groups, Source, Values, empty_frame
from dmlframe.sources.checksum import changed
from dmlframe.sources.collected import Collected, detached
from dmlframe.sources.computing import ComputingBackend
from dmlframe.sources.group_index import GroupIndex, joint_hash
from dmlframe.sources.passes import Reader
from dmlframe.sources.tally import Distinct, Excerpt, Summaries, portable

MOST_LEVELS = 100_000
_MOST_NUMBERS = 1_000  # distinct values that are enough to tell a continuous treatment from one with arms
_BYTES_A_GROUP = 1_000


@dataclass(frozen=True)
class Use:
    """What a call wants of a stream, so that one pass can answer every question about its columns."""

    roles: Roles
    threads: int
    memory_limit: float
    arms: bool = False  # whether a numeric treatment's values may be levels

    @property
    def most_rows(self) -> int:
        """How many rows may be in memory at once."""
        return int(self.memory_limit / BYTES_A_VALUE / max(len(self.roles.used), 1))


@dataclass(frozen=True)
class StreamGroups(Groups):
    """The groups of a lazy frame. Without `by`, the one group's size is unknown and given as 1."""

    source: StreamSource
    index: GroupIndex
    reader: Reader


class StreamSource(Source):
    """A lazy frame, read through its backend."""

    def __init__(self, backend: Backend, use: Use | None = None) -> None:
        self.backend, self.use = backend, use or Use(Roles(), 1, 1e9)
        self.kind, self.index_names = backend.kind, backend.index_names
        if use is not None:
            backend.memory_limit = use.memory_limit
        self.on_pass: Callable[[], None] = lambda: None
        self._found: dict[tuple[Name, ...], pl.DataFrame] = {}  # what `_distinct` has counted so far

    @property
    def names(self) -> Sequence[Name]:
        return self.backend.names

    def dtype(self, name: Name) -> pl.DataType:
        return self.backend.schema[name]

    def values(self, names: Sequence[Name]) -> Sequence[pl.Series]:
        self.backend.admit(len(names), "The term must learn from all the rows. Add its columns to the frame first.")
        return Collected(self.backend, names, self.backend.collect(names)).values(names)

    def resolved(self, given: Mapping[str, Any]) -> tuple[Self, Roles]:
        roles = resolve(self, given)
        computed = [name for name in roles.used if isinstance(name, Computed)]
        return type(self)(ComputingBackend(self.backend, computed)) if computed else self, roles

    def reading(self, used: Sequence[Name], further: Sequence[Name]) -> StreamSource:
        """The frame for a later question, which reads the columns that the fit `used`, and some `further` ones."""
        computed, backend = [name for name in (*used, *further) if isinstance(name, Computed)], self.backend
        if any(name not in backend.schema for name in computed):
            backend = ComputingBackend(backend, computed)
        roles = Roles(by=self.use.roles.by, x=tuple(further))  # so that one pass finds all their labels
        source = StreamSource(backend, Use(roles, self.use.threads, self.use.memory_limit))
        source._found = dict(self._found)
        return source

    def narrowed(self, names: Iterable[Name]) -> Source:
        return detached(self.backend, names)

    def scan(self, names: Sequence[Name], summarise: Summarise) -> Summaries:
        self.on_pass()
        summaries = self.backend.scan(names, summarise, self.use.threads)
        if not summaries and not self._found:
            raise empty_frame()
        return summaries

    def collect(self, names: Sequence[Name]) -> Collected:
        return Collected(self.backend, names, joined(self.scan(names, lambda batch: {"rows": [batch]})["rows"]))

    def excerpt(
        self, names: Sequence[Name], most: int, key: Sequence[Name], index: GroupIndex, group: int
    ) -> Collected:
        """Up to `most` rows of one group, drawn by their `key` if they have one."""
        if not (found := self.scan(names, partial(_excerpt, most, key, index, group))):
            raise changed()
        return Collected(self.backend, names, named(found["rows"].rows.get_columns(), names))

    def column(self, name: Name) -> Column:
        dtype = self.backend.schema[name]
        return Column(name, dtype, lambda: as_declared(self._distinct((name,)).to_series(), dtype))

    def _expected(self) -> Iterator[tuple[Name, ...]]:
        """The columns whose values a fit will ask for. A key's are never among them."""
        roles, schema = self.use.roles, self.backend.schema
        values = roles.y + roles.z + roles.x + roles.weights + roles.response_instrument
        yield from ((name,) for name in values if is_text(schema[name]))
        yield from ((name,) for name in roles.d if self.use.arms or is_text(schema[name]))
        yield from (
            (name,) for name in roles.cluster + roles.absorb + roles.by + roles.unit if schema[name] == pl.String
        )
        yield from ((name,) for name in roles.folds + roles.time)
        yield from filter(None, [roles.by])

    def _most(self, names: tuple[Name, ...]) -> int:
        """How many distinct rows of these columns are worth counting."""
        roles = self.use.roles
        if len(names) > 1 or names == roles.by:
            return max(MOST_LEVELS, int(self.use.memory_limit / _BYTES_A_GROUP))
        return _MOST_NUMBERS if names[0] in roles.d else MOST_LEVELS

    def _distinct(self, names: tuple[Name, ...]) -> pl.DataFrame:
        """The distinct rows of some columns, with their counts. Past `_most`, some were left out."""
        if names not in self._found:
            sets = {each: self._most(each) for each in (names, *self._expected()) if each not in self._found}
            columns = list(dict.fromkeys(name for each in sets for name in each))
            found = self.scan(columns, partial(_count_distinct, sets))
            self._found |= {each: found[each].table() for each in sets}
        return self._found[names]

    def check_levels(self, schema: Schema) -> None:
        """Refuse a category whose levels were too many to count."""
        for name in schema.codes:
            if len(self._distinct((name,))) > (most := self._most((name,))):
                raise DMLError(
                    f"Column {name!r} has more than {most:,} levels, too many for its role. "
                    "If it is an id, pass it as key= or cluster=, or leave it out."
                )

    def combinations(
        self, names: tuple[Name, ...], most: int | None = None, remedy: str = ""
    ) -> tuple[Collected, Ints]:
        """The distinct rows of some columns, and how often each occurs."""
        if most is None:
            most, table = self._most(names), self._distinct(names)
        else:
            table = self.scan(names, partial(_count_distinct, {names: most}))[names].table()
        if len(table) > most:
            raise DMLError(
                f"There are more than {most:,} distinct values of {listed(names)}, too many for the memory limit. "
                f"{remedy}".rstrip()
            )
        *columns, sizes = table.get_columns()
        return Collected(self.backend, names, named(columns, names)), sizes.to_numpy()

    def groups(self, by: tuple[Name, ...]) -> StreamGroups:
        keys = Values()
        index, sizes, has_null = GroupIndex.whole(), [1], [False]
        if by:
            table, counts = self.combinations(by)
            order, bounds, has_null = table.partition(by)
            first = order[bounds[:-1]]
            keys = Values({name: table.take(name, first) for name in by})
            index, sizes = GroupIndex.of(by, list(keys.values())), np.add.reduceat(counts[order], bounds[:-1]).tolist()
        reader = Reader(self.scan, index, self.use.threads)
        return StreamGroups(
            by, keys, sizes, has_null, lambda group, schema, _: reader.sample(group, schema), self, index, reader
        )

    def _table(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any:
        return self.backend.table(table, keys)


def _excerpt(most: int, key: Sequence[Name], index: GroupIndex, group: int, batch: pl.DataFrame) -> Summaries:
    if index.by and not len(batch := batch[np.flatnonzero(index.find(batch) == group)]):
        return {}
    hashes = joint_hash([batch.get_column(str(name)) for name in key] or batch.get_columns())
    if not key:  # equal rows must not be drawn together
        hashes = scramble(np.arange(len(batch), dtype=np.uint64) + hashes.sum(), 0)
    return {"rows": Excerpt.of(hashes, portable(batch.get_columns()), most)}


def _count_distinct(sets: Mapping[tuple[Name, ...], int], batch: pl.DataFrame) -> Summaries:
    return {names: Distinct.of([batch.get_column(str(name)) for name in names], most) for names, most in sets.items()}
