"""A DuckDB relation, read in batches. Results are relations on its connection, so they can be joined to its tables."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa

from dmlframe.core.interrupts import PATIENCE
from dmlframe.design.roles import Name
from dmlframe.sources.backend import LocalBackend, Make, batch_rows, from_arrow, named
from dmlframe.sources.base import Kind
from dmlframe.sources.conversion import dtype_of, to_arrow

_ADDED_TYPES: dict[Any, str] = {
    pl.Int64(): "BIGINT",
    pl.Float64(): "DOUBLE",
    pl.Boolean(): "BOOLEAN",
    pl.Date(): "DATE",
    pl.Datetime("us"): "TIMESTAMP",
}


class DuckDBBackend(LocalBackend):
    def __init__(self, frame: duckdb.DuckDBPyRelation, kind: Kind) -> None:
        self._types = dict(zip(frame.columns, frame.types, strict=True))
        # Only a connection can be interrupted or take a function, and no public way leads to a relation's. Where
        # there is none at all, Ctrl-C waits for the batch, and new columns are made on the collected frame.
        self._connection: Any = getattr(frame, "_con", None)
        arrow = frame.limit(0).to_arrow_table().schema.types
        super().__init__(frame, kind, zip(frame.columns, map(_dtype, frame.types, arrow), strict=True))

    def _column(self, name: Name) -> str:
        column = f"#{self.names.index(name) + 1}"
        return f"epoch_us({column})" if self.schema[name] == pl.Duration else column

    def _select(self, names: Sequence[Name]) -> list[str]:
        return [f"{self._column(name)} AS c{place}" for place, name in enumerate(names)]

    def _batch(self, columns: Iterable[Any], names: Sequence[Name]) -> pl.DataFrame:
        batch = from_arrow(columns, names)
        if not any(self.schema[name] == pl.Duration for name in names):
            return batch
        pairs = zip(batch.get_columns(), map(self.schema.get, names), strict=True)
        return named((series.cast(dtype) if dtype == pl.Duration else series for series, dtype in pairs), names)

    @contextmanager
    def _interruptible(self) -> Iterator[Callable[[Callable[[], Any]], Any]]:
        """DuckDB can miss Ctrl-C for a long time, so it works on another thread while this one listens."""

        def call(step: Callable[[], Any]) -> Any:
            future = thread.submit(step)
            try:
                while not wait([future], PATIENCE).done:
                    pass
                return future.result()
            finally:
                while not future.done():  # closing a reader that is still in use would crash the process
                    if self._connection:
                        self._connection.interrupt()
                    wait([future], PATIENCE)

        with ThreadPoolExecutor(1, thread_name_prefix="dmlframe-duckdb") as thread:
            yield call

    def count(self, most: int) -> int:
        with self._interruptible() as call:
            return call(self.frame.limit(most + 1).aggregate("count(*)").fetchall)[0][0]

    def batches(self, names: Sequence[Name]) -> Generator[pl.DataFrame]:
        query = self.frame.project(", ".join(self._select(names)))
        with self._interruptible() as call, call(lambda: query.arrow(batch_rows(names))) as reader:
            while (batch := call(lambda: next(reader, None))) is not None:
                yield self._batch(batch.columns, names)

    def extend(self, names: Sequence[Name], make: Make, added: Mapping[str, pl.DataType]) -> Any:
        """The function stays registered as long as the connection is open, since derived relations call it."""
        if self._connection is None:
            return super().extend(names, make, added)
        function = f"dmlframe_{uuid.uuid4().hex}"
        types = {f"c{place}": _ADDED_TYPES.get(dtype, "VARCHAR") for place, dtype in enumerate(added.values())}
        # The connection holds the function, which must not hold the relation and with it the connection.
        durations = [self.schema[name] == pl.Duration for name in names]

        def columns(rows: Any) -> pa.StructArray:
            arrays = (
                each.cast(pa.duration("us")) if timed else each
                for each, timed in zip(rows.flatten(), durations, strict=True)
            )
            made = make(from_arrow(arrays, names))
            return pa.StructArray.from_arrays([to_arrow(series) for series in made.get_columns()], list(types))

        self._connection.create_function(
            function, columns, None, duckdb.struct_type(types), type="arrow", null_handling="special"
        )
        arguments = ", ".join(f"c{place} := {self._column(name)}" for place, name in enumerate(names))
        fields = ", ".join(f"{function}.{field} AS {_quoted(name)}" for field, name in zip(types, added, strict=True))
        packed = self.frame.project(f"*, {function}(struct_pack({arguments})) AS {function}")
        return packed.project(f"* EXCLUDE ({function}), {fields}")

    def extend_whole(self, names: Sequence[Name], make: Make) -> Any:
        whole = self.frame.project(", ".join(["*", *self._select(names)])).to_arrow_table()
        made = make(self._batch(whole.columns[len(self.names) :], names))
        return self._relation(dict(zip(self.names, whole.columns, strict=False)), made)

    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> Any:
        return self._relation({name: to_arrow(series) for name, series in keys.items()}, table)

    def _relation(self, own: Mapping[Name, Any], table: pl.DataFrame) -> Any:
        """Arrow has no enums or UUIDs, so the frame's `own` columns are cast back."""
        names, arrays = [*own, *table.columns], [*own.values(), *map(to_arrow, table.get_columns())]
        columns = [
            f"CAST(c{place} AS {self._types[name]})" if name in own and name in self._types else f"c{place}"
            for place, name in enumerate(names)
        ]
        # DuckDB finds the table among this function's variables, by its name.
        dmlframe_rows = pa.table(arrays, [f"c{place}" for place in range(len(names))])  # noqa: F841
        relation = self.frame.limit(0).project("1").query("dmlframe_nothing", "FROM dmlframe_rows")
        return relation.project(
            ", ".join(f"{column} AS {_quoted(name)}" for column, name in zip(columns, names, strict=True))
        )


def _dtype(declared: Any, arrow: pa.DataType) -> pl.DataType:
    if declared.id == "enum":
        return pl.Enum(dict(declared.children)["values"])
    return pl.Duration("us") if declared.id == "interval" else dtype_of(arrow)


def _quoted(name: Name) -> str:
    return '"' + str(name).replace('"', '""') + '"'
