"""A Spark DataFrame. Rows reach the Python workers as Arrow batches."""

from __future__ import annotations

import pickle
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import polars as pl
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, functions, types
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type

from dmlframe.design.roles import Name
from dmlframe.sources import remote
from dmlframe.sources.backend import Backend, Deal, Make, Summarise, batch_rows, dtype_of, from_arrow, resized, to_arrow
from dmlframe.sources.tally import Summaries, tally

T = TypeVar("T")

_PARCEL = "place long, data binary"  # a partition's or a bucket's number, and bytes


@contextmanager
def _arrow_only() -> Iterator[None]:
    """Spark warns about the version of pandas at every step, though these steps never use pandas."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
        yield


class SparkBackend(Backend):
    distributed = True

    def __init__(self, frame: DataFrame) -> None:
        super().__init__(frame, ((field.name, _dtype(field.dataType)) for field in frame.schema))
        self._by_place = frame.toDF(*(f"c{place}" for place in range(len(self.names))))
        self._partitions: int | None = None  # known after a pass; asking Spark would run the query's shuffles

    def _select(self, names: Sequence[Name]) -> DataFrame:
        return self._by_place.select(*(f"c{self.names.index(name)}" for name in names))

    @contextmanager
    def _cancellable(self) -> Iterator[None]:
        """Ctrl-C only ends the wait for a job, so the job is tagged and cancelled by that tag."""
        if "connect" in type(self.frame).__module__:  # Spark Connect has no context
            yield
            return
        context, tag = self.frame.sparkSession.sparkContext, f"dmlframe-{uuid.uuid4().hex}"
        context.addJobTag(tag)
        try:
            yield
        except BaseException:  # an interrupted call can also surface as a Py4J error
            context.cancelJobsWithTag(tag)
            raise
        finally:
            context.removeJobTag(tag)

    def _collect(self, parcels: DataFrame) -> list[Any]:
        with self._cancellable():
            return sorted(parcels.collect(), key=lambda parcel: parcel.place)

    def count(self, most: int) -> int:
        with self._cancellable():
            return self.frame.count()

    @_arrow_only()
    def scan(self, names: Sequence[Name], summarise: Summarise, threads: int) -> Summaries:
        packed, rows = remote.pack(summarise), batch_rows(names)

        def on_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            context = TaskContext.get()
            yield _parcel(
                context.partitionId() if context else 0, remote.summarise(packed, _batches(batches, names, rows))
            )

        def combine(parts: pa.Table) -> pa.Table:
            parts = parts.sort_by("place")
            return pa.table(_parcel(parts["place"][-1].as_py(), remote.combine(parts["data"].to_pylist())))

        parcels = self._select(names).mapInArrow(on_partition, _PARCEL)
        if self._partitions is None or self._partitions > remote.FAN_IN:
            fan_in = max(remote.FAN_IN, int((self._partitions or 0) ** 0.5))
            parcels = parcels.withColumn("set", functions.floor(functions.col("place") / fan_in))
            parcels = parcels.groupBy("set").applyInArrow(combine, _PARCEL)
        found = self._collect(parcels)
        self._partitions = found[-1].place + 1 if found else 0
        return tally(remote.unpack(parcel.data) for parcel in found)

    @_arrow_only()
    def in_buckets(
        self, names: Sequence[Name], deal: Deal, count: int, work: Callable[[pl.DataFrame], T]
    ) -> Iterator[T]:
        dealer, worker, rows = remote.pack(deal), remote.pack(work), 8 * batch_rows(names)

        def on_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            return (_parcel(*part) for part in remote.deal(dealer, _batches(batches, names, rows)))

        def on_bucket(parts: pa.Table) -> pa.Table:
            return pa.table(_parcel(0, remote.work_on(worker, (part.as_py() for part in parts["data"]))))

        # An explicit count, since Spark would merge buckets that are small in bytes but long to fit.
        parcels = self._select(names).mapInArrow(on_partition, _PARCEL).repartition(count, "place")
        return (
            remote.unpack(each.data)
            for each in self._collect(parcels.groupBy("place").applyInArrow(on_bucket, _PARCEL))
        )

    @_arrow_only()
    def extend(self, names: Sequence[Name], make: Make, added: Mapping[str, pl.DataType]) -> DataFrame:
        packed, places = remote.pack(make), [self.names.index(name) for name in names]
        new = [_field(f"n{place}", series) for place, series in enumerate(pl.DataFrame(schema=added).get_columns())]

        def on_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            function = pickle.loads(packed)
            for batch in batches:
                made = function(from_arrow(batch.select(places).columns, names))
                for place, series in enumerate(made.get_columns()):
                    batch = batch.append_column(f"n{place}", to_arrow(series))
                yield batch

        schema = types.StructType([*self._by_place.schema, *new])
        return self._by_place.mapInArrow(on_partition, schema).toDF(*self.frame.columns, *added)

    def extend_whole(self, names: Sequence[Name], make: Make) -> DataFrame:
        whole = self._by_place.toArrow()
        made = make(from_arrow((whole.column(self.names.index(name)) for name in names), names))
        return self._frame(list(zip(self.frame.schema, whole.columns, strict=True)), made)

    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> DataFrame:
        fields = [
            types.StructField(str(name), self.frame.schema[name].dataType)
            if name in self.schema
            else _field(name, each)
            for name, each in keys.items()
        ]
        return self._frame(list(zip(fields, map(to_arrow, keys.values()), strict=True)), table)

    def _frame(self, own: list[tuple[types.StructField, Any]], table: pl.DataFrame) -> DataFrame:
        columns = own + [(_field(series.name, series), to_arrow(series)) for series in table.get_columns()]
        schema = types.StructType([field for field, _ in columns])
        return self.frame.sparkSession.createDataFrame(pa.table([array for _, array in columns], schema.names), schema)


def _dtype(declared: types.DataType) -> pl.DataType:
    try:
        return dtype_of(to_arrow_type(declared, timezone="UTC"))
    except TypeError:
        return pl.Object()


def _field(name: Name, series: pl.Series) -> types.StructField:
    return types.StructField(str(name), from_arrow_type(to_arrow(series).type))


def _parcel(place: int, data: bytes) -> pa.RecordBatch:
    return pa.record_batch({"place": pa.array([place], pa.int64()), "data": pa.array([data], pa.binary())})


def _batches(batches: Iterable[pa.RecordBatch], names: Sequence[Name], rows: int) -> Iterator[pl.DataFrame]:
    return resized((from_arrow(batch.columns, names) for batch in batches), rows)
