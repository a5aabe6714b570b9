"""A Dask DataFrame, on whichever scheduler is the default. Tasks are pure, so a lost worker's are simply run again."""

from __future__ import annotations

import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import dask
import dask.bag
import dask.dataframe as dd
import pandas as pd
import polars as pl

from dmlframe.core.errors import DMLError
from dmlframe.design.columns import is_text
from dmlframe.design.roles import Name
from dmlframe.sources import remote
from dmlframe.sources.backend import Backend, Deal, Make, Summarise, Table, batch_rows, named
from dmlframe.sources.base import Kind
from dmlframe.sources.conversion import dtype_of, from_polars, to_polars
from dmlframe.sources.pandas_frame import index_levels, pandas_table
from dmlframe.sources.tally import Summaries

T = TypeVar("T")
Types = Mapping[Name, pl.DataType]


class DaskBackend(Backend):
    distributed = True

    def __init__(self, frame: dd.DataFrame, kind: Kind) -> None:
        self._meta = frame._meta
        self.index_names = list(index_levels(self._meta))
        # The metadata cannot say what an object column holds, so the first rows are asked.
        objects = [name for name, dtype in self._meta.dtypes.items() if pd.api.types.is_object_dtype(dtype)]
        dtypes = {name: dtype_of(series) for name, series in self._meta.items()}
        if objects:
            first = frame[objects].partitions[0].map_partitions(pd.DataFrame.head, 1000, meta=self._meta[objects])
            dtypes |= {name: dtype_of(series) for name, series in first.compute().items()}
        self._types = dict(self._meta.dtypes.items())
        for name, dtype in self._types.items():
            if isinstance(dtype, pd.CategoricalDtype) and not frame[name].cat.known:
                dtypes[name], self._types[name] = pl.Categorical(), pd.CategoricalDtype()
        super().__init__(frame, kind, ((name, dtypes[name]) for name in self._meta.columns))
        for name, series in index_levels(self._meta).items():
            self.schema[name] = pl.String() if series.dtype == object else dtype_of(series)

    def declared_order(self, name: Name) -> pl.Series | None:
        return _declared_order(self._types.get(name))

    def count(self, most: int) -> int:
        """Ever more partitions at a time, so that a large frame is refused after a few."""
        sizes, rows, start = self.frame[self.names[:1]].map_partitions(len).to_delayed(), 0, 0
        while rows <= most and start < len(sizes):
            rows += sum(int(pd.Series(size).sum()) for size in _compute(sizes[start : 4 * start + 8]))
            start = 4 * start + 8
        return rows

    def _schema_of(self, names: Sequence[Name]) -> Types:
        return {name: self.schema[name] for name in names}

    def _on_partitions(self, task: Callable[..., Any], function: Any, names: Sequence[Name]) -> list[Any]:
        packed, types = _shared(function), _shared(self._schema_of(names))
        run, own = dask.delayed(task, pure=False), [name for name in names if name not in self.index_names]
        return [run(packed, part, types, batch_rows(names)) for part in self.frame[own].to_delayed()]

    def scan(self, names: Sequence[Name], summarise: Summarise, threads: int) -> Summaries:
        parts, combine = self._on_partitions(_summarise, summarise, names), dask.delayed(remote.combine, pure=False)
        while len(parts) > 1:
            parts = [combine(parts[start : start + remote.FAN_IN]) for start in range(0, len(parts), remote.FAN_IN)]
        return remote.unpack(_compute(parts)[0])

    def in_buckets(
        self, names: Sequence[Name], deal: Deal, count: int, work: Callable[[pl.DataFrame], T]
    ) -> Iterator[T]:
        parts = self._on_partitions(_deal, deal, names)
        # A shuffle keeps the number of partitions, and each bucket needs one.
        parts += [dask.delayed(_no_rows, pure=False)() for _ in range(count - len(parts))]
        buckets = dask.bag.from_delayed(parts).groupby(itemgetter(0), shuffle="tasks").to_delayed()
        packed, run = _shared(work), dask.delayed(_work_on, pure=False)
        return (remote.unpack(each) for part in _compute([run(packed, bucket) for bucket in buckets]) for each in part)

    def extend(self, names: Sequence[Name], make: Make, added: Mapping[str, pl.DataType]) -> dd.DataFrame:
        packed = remote.pack((make, self._schema_of(names)))
        meta = _with_columns(self._meta, pl.DataFrame(schema=added))
        return self.frame.map_partitions(_extend, packed, meta=meta, enforce_metadata=False)

    def extend_whole(self, names: Sequence[Name], make: Make) -> dd.DataFrame:
        whole = self.frame.compute()
        made = make(_to_polars(whole, self._schema_of(names)))
        return _from_pandas(_with_columns(whole, made), self.frame.npartitions)

    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> dd.DataFrame:
        return _table(self._types, table, keys)

    def detached(self, names: Sequence[Name]) -> Table:
        return partial(_table, {name: self._types[name] for name in names if name in self._types})


def _declared_order(dtype: Any) -> pl.Series | None:
    if not isinstance(dtype, pd.CategoricalDtype) or dtype.categories is None:
        return None
    return to_polars(pd.Series(dtype.categories, dtype=dtype), "").cast(pl.String)


def _table(types: Mapping[Name, Any], table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> dd.DataFrame:
    return _from_pandas(pandas_table(table, {name: _key(each, types.get(name)) for name, each in keys.items()}), 1)


def _key(series: pl.Series, dtype: Any) -> Any:
    if (labels := _declared_order(dtype)) is not None:
        codes = series.cast(pl.String).cast(pl.Enum(labels)).to_physical().cast(pl.Int64).fill_null(-1)
        return pd.Categorical.from_codes(codes.to_numpy(), dtype=dtype)
    if isinstance(dtype, pd.CategoricalDtype):
        return series.cast(pl.String).to_pandas().astype("category")
    if dtype is None or (series.has_nulls() and not pd.api.types.is_extension_array_dtype(dtype)):
        return series.to_pandas()
    return series.to_pandas(use_pyarrow_extension_array=series.dtype.is_integer()).astype(dtype)


def _shared(value: Any) -> Any:
    """One node of the graph, however many tasks use it."""
    return dask.delayed(remote.pack(value), name=f"dmlframe-{uuid.uuid4().hex}", traverse=False)


def _compute(tasks: Sequence[Any]) -> Sequence[Any]:
    # Fitted forests are large, and belong in the graph: scattered data would be lost with its worker.
    # Leaving this block would also remove the defaults of a `distributed` that was first imported inside it.
    settings = {"distributed.admin.large-graph-warning-threshold": "100GB"} if "distributed" in sys.modules else {}
    with dask.config.set(settings):
        return dask.compute(*tasks)


def _from_pandas(frame: pd.DataFrame, partitions: int) -> dd.DataFrame:
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(frame, npartitions=partitions, sort=False)


def _to_polars(partition: pd.DataFrame, types: Types) -> pl.DataFrame:
    """A partition's types can differ from the metadata's: a text column with only missing values holds floats."""
    columns = []
    for name, dtype in types.items():
        series = to_polars(partition[name] if name in partition else index_levels(partition)[name], name)
        if is_text(dtype):
            series = (series.fill_nan(None) if series.dtype.is_float() else series).cast(pl.String)
        elif is_text(series.dtype):
            if series.null_count() < len(series):
                raise DMLError(f"Column {name!r} has type {dtype}, but one partition holds text. Cast it to one type.")
            series = series.cast(pl.String).cast(dtype)
        columns.append(series)
    return named(columns, list(types))


def _batches(partition: pd.DataFrame, types: bytes, rows: int) -> Iterator[pl.DataFrame]:
    yield from _to_polars(partition, pickle.loads(types)).iter_slices(rows)


def _summarise(function: bytes, partition: pd.DataFrame, types: bytes, rows: int) -> bytes:
    return remote.summarise(function, _batches(partition, types, rows))


def _deal(function: bytes, partition: pd.DataFrame, types: bytes, rows: int) -> list[tuple[int, bytes]]:
    return list(remote.deal(function, _batches(partition, types, max(len(partition), 1))))


def _no_rows() -> list[tuple[int, bytes]]:
    return []


def _work_on(function: bytes, buckets: Sequence[tuple[int, Sequence[tuple[int, bytes]]]]) -> list[bytes]:
    return [remote.work_on(function, (rows for _, rows in parts)) for _, parts in buckets]


def _extend(partition: pd.DataFrame, packed: bytes) -> pd.DataFrame:
    make, types = pickle.loads(packed)
    return _with_columns(partition, make(_to_polars(partition, types)))


def _with_columns(frame: pd.DataFrame, made: pl.DataFrame) -> pd.DataFrame:
    """Whole numbers are nullable in every partition, whether or not it has missing values."""
    frame = frame.copy(deep=False)
    for series in made.get_columns():
        values = from_polars(series)
        frame[series.name] = pd.array(values, dtype="Int64") if series.dtype.is_integer() else values
    return frame
