"""Columns that are held apart from their frame."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from dmlframe.design.columns import as_declared, unnamed
from dmlframe.design.computed import Computed
from dmlframe.design.roles import Name
from dmlframe.sources.backend import Backend, Table, polars_table
from dmlframe.sources.base import Kind, Source, left_out
from dmlframe.sources.checksum import changed
from dmlframe.sources.group_index import joint_hash
from dmlframe.sources.memory import MemoryGroups, MemorySource


class Held(MemorySource):
    """Columns in memory, with no frame behind them."""

    def __init__(
        self, columns: Mapping[Name, pl.Series], kind: Kind | None = None, table: Table = polars_table
    ) -> None:
        super().__init__(kind or Kind(nw.Implementation.POLARS), len(next(iter(columns.values()), ())))
        self._series.update({name: unnamed(series) for name, series in columns.items()})
        self._names, self._make_table = [name for name in columns if not isinstance(name, Computed)], table

    @staticmethod
    def of(batch: pl.DataFrame, types: Mapping[Name, pl.DataType]) -> Held:
        """Some columns of a lazy frame's batch."""
        return Held(_declared(batch, types))

    @property
    def names(self) -> Sequence[Name]:
        return self._names

    def _read(self, name: Name) -> pl.Series:
        raise left_out(f"Column {name!r}")

    def groups(self, by: tuple[Name, ...]) -> MemoryGroups:
        if not self._series:
            self.check_complete("Fitting again")
        return super().groups(by)

    def narrowed(self, names: Iterable[Name]) -> Source:
        narrow = Held({name: self.series(name) for name in names}, self.kind, self._make_table)
        narrow.is_narrowed = True
        return narrow

    def _table(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any:
        return self._make_table(table, keys)


class Collected(Held):
    """Some columns of a lazy frame, brought into memory. Results still go back as the lazy frame's kind."""

    def __init__(self, backend: Backend, names: Sequence[Name], rows: pl.DataFrame) -> None:
        columns = _declared(rows, {name: backend.schema[name] for name in names})
        super().__init__(columns, backend.kind, backend.table)
        self.backend = backend

    def beside(self, backend: Backend, used: Sequence[Name], names: Sequence[Name]) -> Collected:
        """The same rows with more columns. An engine may give them in another order, so the `used` ones match them."""
        if all(name in self._series for name in names):
            return self
        every = list(dict.fromkeys([*used, *names]))
        backend.admit(len(every), "The fit collected its columns, and this question needs more. Raise memory_limit=.")
        rows = backend.collect(every)
        if len(rows) != len(self):
            raise changed()
        old, new = (joint_hash(each) for each in (self.values(used), [rows.get_column(str(name)) for name in used]))
        if (old != new).any():
            order = np.empty(len(old), np.int64)
            order[old.argsort(kind="stable")] = new.argsort(kind="stable")
            if (old != new[order]).any():
                raise changed()
            rows = rows[order]
        return Collected(backend, every, rows)

    def plain_columns(self) -> list[pl.Series]:
        return [self.series(name) for name in sorted(self.names, key=str) if name in self.backend.names]

    def sortable(self, name: Name) -> pl.Series:
        labels = self.backend.declared_order(name)
        return self.series(name) if labels is None else self.series(name).cast(pl.String).cast(pl.Enum(labels))

    def narrowed(self, names: Iterable[Name]) -> Source:
        return detached(self.backend, names)


def _declared(batch: pl.DataFrame, types: Mapping[Name, pl.DataType]) -> dict[Name, pl.Series]:
    """Some columns of a batch, by their own names and in their frame's types."""
    return {name: as_declared(unnamed(batch.get_column(str(name))), dtype) for name, dtype in types.items()}


def detached(backend: Backend, names: Iterable[Name]) -> Source:
    """A lazy frame without its rows or its connection, which can only make results."""
    table = backend.detached(list(names))
    kind = replace(backend.kind, library=nw.Implementation.POLARS) if table is polars_table else backend.kind
    return Held({}, kind, table).narrowed(())
