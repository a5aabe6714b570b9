"""A Spark DataFrame. Rows reach the Python workers as Arrow batches."""

from __future__ import annotations

import itertools
import pickle
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import narwhals.stable.v2 as nw
import polars as pl
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, functions, types
from pyspark.sql.pandas.types import from_arrow_type

from dmlframe.core.errors import DMLError
from dmlframe.design.roles import Name
from dmlframe.sources import remote
from dmlframe.sources.backend import Backend, Deal, Make, Summarise, batch_rows, from_arrow, resized
from dmlframe.sources.base import Kind, empty_frame
from dmlframe.sources.conversion import to_arrow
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

    def __init__(self, frame: DataFrame, kind: Kind) -> None:
        self._by_place = _by_place(frame)
        declared = zip(frame.schema, nw.from_native(self._by_place).collect_schema().dtypes(), strict=True)
        super().__init__(frame, kind, ((field.name, _dtype(field.dataType, dtype)) for field, dtype in declared))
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
        try:
            with self._cancellable():
                return sorted(parcels.collect(), key=lambda parcel: parcel.place)
        except Exception as error:  # its class depends on the version, and on Spark Connect
            if "spark.driver.maxResultSize" not in str(error):
                raise
        raise DMLError(
            "What this call brings to the driver is larger than spark.driver.maxResultSize. Raise that setting, or "
            "bring less: pass key= so that the fit streams, and max_train_rows= for learners that need rows."
        )

    def count(self, most: int) -> int:
        with self._cancellable():
            return self.frame.count()

    @_arrow_only()
    def scan(self, names: Sequence[Name], summarise: Summarise, threads: int) -> Summaries:
        packed, rows = remote.pack(summarise), batch_rows(names)

        def on_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            yield _parcel(_partition(), remote.summarise(packed, _batches(batches, names, rows)))

        fan_in = max(remote.FAN_IN, int((self._partitions or 0) ** 0.5))

        def combine(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for _, found in itertools.groupby(_opened(batches), lambda parcel: parcel[0] // fan_in):
                places, parts = zip(*found, strict=True)
                yield _parcel(places[-1], remote.combine(parts))

        parcels = self._select(names).mapInArrow(on_partition, _PARCEL)
        if self._partitions is None or self._partitions > remote.FAN_IN:
            sets = parcels.repartition(functions.floor(functions.col("place") / fan_in))
            parcels = sets.sortWithinPartitions("place").mapInArrow(combine, _PARCEL)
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

        def on_buckets(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for bucket, found in itertools.groupby(_opened(batches), lambda parcel: parcel[0]):
                yield _parcel(bucket, remote.work_on(worker, (part for _, part in found)))

        # An explicit count, since Spark would merge buckets that are small in bytes but long to fit.
        parcels = self._select(names).mapInArrow(on_partition, _PARCEL).repartition(count, "place")
        found = self._collect(parcels.sortWithinPartitions("place").mapInArrow(on_buckets, _PARCEL))
        return (remote.unpack(each.data) for each in found)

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

    @_arrow_only()
    def extend_whole(self, names: Sequence[Name], make: Make) -> DataFrame:
        def on_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            return (_parcel(_partition(), pickle.dumps(batch)) for batch in batches)

        parcels = self._collect(self._by_place.mapInArrow(on_partition, _PARCEL))
        if not parcels:
            raise empty_frame()
        whole = pa.Table.from_batches(pickle.loads(parcel.data) for parcel in parcels)
        made = make(from_arrow((whole.column(self.names.index(name)) for name in names), names))
        return self._frame(list(zip(self.frame.schema, whole.columns, strict=True)), made)

    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> DataFrame:
        made = self._frame([(_field(name, series), to_arrow(series)) for name, series in keys.items()], table)
        own = [self.frame.schema[self.names.index(name)].dataType if name in self.names else None for name in keys]
        placed = _by_place(made)
        pairs = itertools.zip_longest(map(functions.col, placed.columns), own)
        return placed.select(*(column.cast(dtype) if dtype else column for column, dtype in pairs)).toDF(*made.columns)

    @_arrow_only()
    def _frame(self, own: list[tuple[types.StructField, Any]], table: pl.DataFrame) -> DataFrame:
        """Rows go out as parcels too, since Spark 3.5 makes no frame from an Arrow table."""
        columns = own + [(_field(series.name, series), to_arrow(series)) for series in table.get_columns()]
        schema = types.StructType([types.StructField(f"c{i}", field.dataType) for i, (field, _) in enumerate(columns)])
        rows = pa.table([array for _, array in columns], schema.names)
        parcels = [(0, _written(batch)) for batch in rows.to_batches(batch_rows(schema.names))]

        def on_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            return (batch for _, data in _opened(batches) for batch in pa.ipc.open_stream(data))

        made = self.frame.sparkSession.createDataFrame(parcels, _PARCEL).mapInArrow(on_partition, schema)
        return made.toDF(*(field.name for field, _ in columns))


def _by_place(frame: DataFrame) -> DataFrame:
    """With columns named c0, c1 and so on, since Spark reads a name as SQL."""
    return frame.toDF(*(f"c{place}" for place in range(len(frame.columns))))


def _dtype(declared: types.DataType, known: nw.dtypes.DType) -> pl.DataType:
    if isinstance(declared, types.DecimalType):
        return pl.Decimal(declared.precision, declared.scale)
    if isinstance(declared, (types.DayTimeIntervalType, types.NullType)):  # narwhals knows neither
        return pl.Null() if isinstance(declared, types.NullType) else pl.Duration("us")
    return pl.Object() if known.is_nested() or known == nw.Unknown else nw.Schema({"": known}).to_polars()[""]


def _field(name: Name, series: pl.Series) -> types.StructField:
    return types.StructField(str(name), from_arrow_type(to_arrow(series).type, prefer_timestamp_ntz=True))


def _written(batch: pa.RecordBatch) -> bytes:
    """Only these rows, where a pickle would hold the whole table that they are a slice of."""
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue().to_pybytes()


def _opened(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, bytes]]:
    for batch in batches:
        yield from zip(batch["place"].to_pylist(), batch["data"].to_pylist(), strict=True)


def _partition() -> int:
    """The number of the partition that this worker is on."""
    context = TaskContext.get()
    return context.partitionId() if context else 0


def _parcel(place: int, data: bytes) -> pa.RecordBatch:
    return pa.record_batch({"place": pa.array([place], pa.int64()), "data": pa.array([data], pa.binary())})


def _batches(batches: Iterable[pa.RecordBatch], names: Sequence[Name], rows: int) -> Iterator[pl.DataFrame]:
    return resized((from_arrow(batch.columns, names) for batch in batches), rows)
