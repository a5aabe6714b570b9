"""A lazy frame with computed columns. They are made from each batch, and never become part of the caller's query."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import polars as pl

from dmlframe.design.computed import Computed, inputs_of, is_rowwise
from dmlframe.design.roles import Name
from dmlframe.sources.backend import Backend, CollectingBackend, Deal, Make, Summarise, Table, named
from dmlframe.sources.collected import Held
from dmlframe.sources.tally import Summaries

T = TypeVar("T")


class ComputingBackend(CollectingBackend):
    """If any column depends on other rows, as a mean or a lag does, the columns used are collected."""

    reason = "An expression that looks at other rows needs them all. Add its column to the frame first."
    _inner: Backend

    def __init__(self, inner: Backend, computed: Sequence[Computed]) -> None:
        inner = inner._inner if isinstance(inner, ComputingBackend) else inner
        super().__init__(inner.frame, inner.kind, ())
        self._inner, self._rowwise = inner, is_rowwise(computed)
        self.names, self.index_names = inner.names, inner.index_names
        self.schema = inner.schema | {name: name.dtype for name in computed}
        self.distributed = inner.distributed and self._rowwise

    def _fed(self, names: Sequence[Name], function: Callable[[pl.DataFrame], T]) -> tuple[list[Name], Any]:
        """The inputs to ask the engine for, and `function` as one of those."""
        self._inner.memory_limit = self.memory_limit
        types = {name: self.schema[name] for name in inputs_of(names) or self.names[:1]}
        return list(types), partial(_with_computed, types, names, function)

    def declared_order(self, name: Name) -> pl.Series | None:
        return self._inner.declared_order(name)

    def count(self, most: int) -> int:
        return self._inner.count(most)

    def fetch(self, names: Sequence[Name]) -> pl.DataFrame:
        inputs, compute = self._fed(names, lambda rows: rows)
        return compute(self._inner.collect(inputs))

    def scan(self, names: Sequence[Name], summarise: Summarise, threads: int) -> Summaries:
        if not self._rowwise:
            return super().scan(names, summarise, threads)
        return self._inner.scan(*self._fed(names, summarise), threads)

    def in_buckets(
        self, names: Sequence[Name], deal: Deal, count: int, work: Callable[[pl.DataFrame], T]
    ) -> Iterable[T]:
        if not self._rowwise:
            return super().in_buckets(names, deal, count, work)
        return self._inner.in_buckets(*self._fed(names, deal), count, self._fed(names, work)[1])

    def extend(self, names: Sequence[Name], make: Make, added: Mapping[str, pl.DataType]) -> Any:
        if not self._rowwise:
            return super().extend(names, make, added)
        return self._inner.extend(*self._fed(names, make), added)

    def extend_whole(self, names: Sequence[Name], make: Make) -> Any:
        return self._inner.extend_whole(*self._fed(names, make))

    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> Any:
        return self._inner.table(table, keys)

    def detached(self, names: Sequence[Name]) -> Table:
        return self._inner.detached(names)


def _with_computed(
    types: Mapping[Name, pl.DataType], names: Sequence[Name], function: Callable[[pl.DataFrame], T], batch: pl.DataFrame
) -> T:
    rows = Held.of(batch, types)
    return function(named(rows.values(names), names))
