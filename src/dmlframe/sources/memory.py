"""A frame in memory: one sort finds the groups, and each group copies only its own rows."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.batches import Block
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import BATCH_ROWS, Resident
from dmlframe.core.workers import SERIAL, Workers
from dmlframe.design.columns import Column, Field, blank_to_null, by_place, is_text, unnamed
from dmlframe.design.computed import Computed, Recipe
from dmlframe.design.encoding import Encoding
from dmlframe.design.raw import Raw, Schema, drop_singletons, gather, with_starts
from dmlframe.design.roles import Name
from dmlframe.sources.base import Groups, Kind, Source, Values, empty_frame, left_out

_WORTH_SPLITTING = 250_000  # values in a group
_FEWEST_TO_SPLIT = 4096  # rows


@dataclass(frozen=True)
class MemoryGroups(Groups):
    """The groups of a frame in memory, with the place of each one's rows."""

    order: Ints | None  # the frame's rows in group order; None without `by`
    bounds: Ints  # where each group starts and ends among them
    read: Callable[[Field], np.ndarray]  # a whole column


class MemorySource(Source):
    """Columns in memory. Each is converted, or computed, when it is first asked for."""

    def __init__(self, kind: Kind, rows: int) -> None:
        self.kind, self._rows = kind, rows
        self._series = Values()
        self._outputs: dict[Recipe, list[pl.Series]] = {}
        self._arrays: dict[Field, np.ndarray] = {}

    def __len__(self) -> int:
        return self._rows

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_arrays": {}, "_outputs": {}}

    @abstractmethod
    def _read(self, name: Name) -> pl.Series:
        """One of the frame's own columns."""

    def with_columns(self, columns: Mapping[str, pl.Series]) -> Any:
        """The caller's frame with more columns, and without any computed one."""
        raise left_out("Adding columns")

    def with_index(self, result: Any, rows: Ints) -> Any:
        """A `result` with a row for each of these rows, under their index if this kind of frame has one."""
        return result

    def series(self, name: Name) -> pl.Series:
        if name not in self._series:
            if isinstance(name, Computed):
                if (recipe := name.recipe) not in self._outputs:
                    self._outputs[recipe] = recipe.run(self.values(list(recipe.inputs.values())), len(self))
                self._series[name] = unnamed(self._outputs[recipe][name.place])
            elif self.is_narrowed and name not in self.names:
                raise left_out(f"Column {name!r}")
            else:
                self._series[name] = unnamed(self._read(name))
        return self._series[name]

    def values(self, names: Sequence[Name]) -> Sequence[pl.Series]:
        return [self.series(name) for name in names]

    def dtype(self, name: Name) -> pl.DataType:
        return self.series(name).dtype

    def take(self, name: Name, rows: Ints) -> Any:
        """Some values of a column, in the form that `result` takes."""
        return blank_to_null(self.series(name).gather(rows))

    def plain_columns(self) -> list[pl.Series]:
        """Every column that can be read, in the order of their names."""
        return [self.series(name) for name in sorted(self.names, key=str) if self.dtype(name) != pl.Object]

    def sortable(self, name: Name) -> pl.Series:
        """The column in a type that sorts as the frame's own library would sort it."""
        return self.series(name)

    def column(self, name: Name) -> Column:
        series = self.series(name)
        return Column(name, series.dtype, series.unique)

    def read(self, field: Field) -> np.ndarray:
        if (values := self._arrays.get(field)) is None:
            values = self._arrays[field] = field.read(self.series(field.name))
        return values

    @cached_property
    def height(self) -> int:
        """The number of rows, for work that needs some. `len` allows none."""
        if not self._rows:
            raise empty_frame()
        return self._rows

    def partition(self, by: tuple[Name, ...]) -> tuple[Ints, Ints, list[bool]]:
        """The rows in group order, where each group starts and ends, and which groups have a null key."""
        keys = by_place(blank_to_null(self.sortable(name)) for name in by)
        groups = keys.with_row_index("row").group_by(keys.columns).agg("row").sort(keys.columns, nulls_last=True)
        bounds = np.concatenate([[0], groups["row"].list.len().to_numpy().cumsum(dtype=np.int64)])
        has_null = groups.select(pl.any_horizontal(pl.col(keys.columns).is_null())).to_series().to_list()
        return groups["row"].explode().cast(pl.Int64).to_numpy(), bounds, has_null

    def groups(self, by: tuple[Name, ...]) -> MemoryGroups:
        whole = (None, np.array([0, self.height]), [False])
        order, bounds, has_null = self.partition(by) if by else whole
        edges, lets_go = bounds.tolist(), order is None

        def sample(group: int, schema: Schema, workers: Workers) -> Resident[Raw]:
            nonlocal lets_go
            columns = [self.read(field) for field in schema.fields]
            if lets_go:  # a fit of one group seldom reads its columns again; if it does, they are then kept
                self._arrays, lets_go = {}, False
            start, size = edges[group], edges[group + 1] - edges[group]
            count = _batch_count(schema, size)

            def batch(span: tuple[int, int]) -> Raw:
                positions = np.arange(*span) if order is None else order[span[0] : span[1]]
                rows = slice(*span) if order is None else positions
                return gather(schema, columns, rows, positions, workers if len(positions) > BATCH_ROWS else SERIAL)

            raws = workers.map(batch, list(pairwise(start + size * i // count for i in range(count + 1))))
            if schema.roles.absorb:
                raws = [drop_singletons(schema, raws[0])]
            return Resident(with_starts(raws), workers)

        first_rows = bounds[:1] if order is None else order[bounds[:-1]]
        keys = Values({name: self.take(name, first_rows) for name in by})
        return MemoryGroups(by, keys, np.diff(bounds).tolist(), has_null, sample, order, bounds, self.read)

    def replay(self, schema: Schema, encoding: Encoding) -> Block:
        """These rows' controls, encoded as an earlier frame's were. Missing and unseen values count as average."""
        size = len(self)
        numbers, codes = np.zeros((len(schema.numbers), size)), np.zeros((len(schema.codes), size), np.int32)
        self.check_has(schema.roles.x)
        for name in schema.roles.x:
            field, series = schema.values[name], self.series(name)
            if is_text(series.dtype) != (field.kind == "level") and series.null_count() < len(series):
                kind = "labels" if field.kind == "level" else "numbers"
                raise DMLError(f"Column {name!r} held {kind} in the fit, but has type {series.dtype} here.")
            if field.kind == "level":
                missing = len(field.labels) if schema.missing == "indicator" else -1
                codes[schema.codes[name]] = np.where(series.is_null().to_numpy(), missing, field.read(series))
            else:
                numbers[schema.numbers[name]] = field.read(series.cast(pl.Float64) if is_text(series.dtype) else series)
                if np.isinf(numbers[schema.numbers[name]]).any():
                    raise DMLError(f"Column {name!r} holds infinite values. Drop those rows or make them null.")
        block = encoding.apply(numbers, codes)
        return Block(np.where(np.isnan(block.numbers), encoding.layout.centre[:, None], block.numbers), block.codes)


def _batch_count(schema: Schema, rows: int) -> int:
    """The batches of one group: at least two if threads would pay, but one where rows must be seen together."""
    if schema.roles.absorb or schema.roles.unit:
        return 1
    large = rows > _FEWEST_TO_SPLIT and rows * len(schema.fields) > _WORTH_SPLITTING
    return max(math.ceil(rows / BATCH_ROWS), 2 if large else 1)
