"""What a frame that is not in memory must be able to do. Its batches are Polars frames, named by `str(name)`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from typing import Any, ClassVar, TypeVar

import polars as pl
import pyarrow as pa

from dmlframe.core.arrays import Ints
from dmlframe.core.interrupts import stoppable
from dmlframe.core.samples import BATCH_ROWS
from dmlframe.design.roles import Name
from dmlframe.sources.tally import Summaries, tally

T = TypeVar("T")
Summarise = Callable[[pl.DataFrame], Summaries]
Deal = Callable[[pl.DataFrame], Mapping[int, Ints]]  # a batch's rows for each bucket
Make = Callable[[pl.DataFrame], pl.DataFrame]  # new columns for the same rows

_BATCH_VALUES = 4_000_000


def batch_rows(names: Sequence[Name]) -> int:
    return min(BATCH_ROWS, _BATCH_VALUES // max(len(names), 1))


class Backend(ABC):
    distributed: ClassVar[bool] = False

    def __init__(self, frame: Any, schema: Iterable[tuple[Name, pl.DataType]]) -> None:
        self.frame = frame
        pairs = list(schema)
        self.names, self.dtypes = [name for name, _ in pairs], [dtype for _, dtype in pairs]
        self.schema = dict(pairs)

    def declared_order(self, name: Name) -> pl.Series | None:
        """The labels of a category that this engine sorts in its own order."""
        return None

    @abstractmethod
    def count(self, most: int) -> int:
        """The rows. It may stop counting once there are more than `most`."""

    @abstractmethod
    def scan(self, names: Sequence[Name], summarise: Summarise, threads: int) -> Summaries:
        """One pass: the `tally` over every batch that has rows."""

    @abstractmethod
    def in_buckets(
        self, names: Sequence[Name], deal: Deal, count: int, work: Callable[[pl.DataFrame], T]
    ) -> Iterable[T]:
        """`work` on all the rows of each of `count` buckets."""

    @abstractmethod
    def extend(self, names: Sequence[Name], make: Make, added: Mapping[str, pl.DataType]) -> Any:
        """The frame with more columns, each row's made from its own values when it is read."""

    @abstractmethod
    def extend_whole(self, names: Sequence[Name], make: Make) -> Any:
        """The frame, collected, with more columns made from all the rows at once."""

    @abstractmethod
    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> Any:
        """The keys, in the types of the frame's own columns, and then `table`, as this kind of frame."""


class LocalBackend(Backend):
    """An engine in this process: the caller's thread reads, and a few others summarise."""

    @abstractmethod
    def batches(self, names: Sequence[Name]) -> Generator[pl.DataFrame]:
        """Closing it must stop the query."""

    def scan(self, names: Sequence[Name], summarise: Summarise, threads: int) -> Summaries:
        with closing(self.batches(names)) as batches:
            if threads == 1:
                return tally(map(summarise, filter(len, batches)))
            with ThreadPoolExecutor(threads, thread_name_prefix="dmlframe-pass") as pool, stoppable():
                futures = (pool.submit(copy_context().run, summarise, batch) for batch in batches if len(batch))
                return tally(_in_order(futures, threads + 1))

    def in_buckets(
        self, names: Sequence[Name], deal: Deal, count: int, work: Callable[[pl.DataFrame], T]
    ) -> Iterator[T]:
        """A pass for each bucket, so that only one is in memory at a time."""
        for bucket in range(count):
            with closing(self.batches(names)) as batches:
                parts = [
                    batch[rows] for batch in batches if len(batch) and (rows := deal(batch).get(bucket)) is not None
                ]
            if parts:
                yield work(joined(parts))


def _in_order(futures: Iterable[Future[T]], ahead: int) -> Iterator[T]:
    waiting: deque[Future[T]] = deque()
    for future in futures:
        waiting.append(future)
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def joined(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """One frame from the parts, which are let go."""
    whole = parts[0] if len(parts) == 1 else pl.concat(parts, how="vertical_relaxed")
    parts.clear()
    return whole


def resized(batches: Iterable[pl.DataFrame], most: int) -> Iterator[pl.DataFrame]:
    """Large batches are cut evenly, which copies nothing, and small ones are joined, since each has a fixed cost."""
    held: list[pl.DataFrame] = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += len(batch)
        if 3 * size >= most:
            yield from joined(held).iter_slices(math.ceil(size / math.ceil(size / most)))
            size = 0
    if size:
        yield joined(held)


def named(columns: Iterable[pl.Series], names: Sequence[Name]) -> pl.DataFrame:
    """Engines read names as patterns or as SQL, so columns travel by their place and are named here."""
    return pl.DataFrame([series.alias(str(name)) for series, name in zip(columns, names, strict=True)])


def from_arrow(columns: Iterable[pa.Array | pa.ChunkedArray], names: Sequence[Name]) -> pl.DataFrame:
    return named(map(pl.Series, columns), names)


def to_arrow(series: pl.Series) -> pa.Array:
    """In the plain types that every engine reads."""
    labelled = isinstance(series.dtype, (pl.Categorical, pl.Enum))
    return (series.cast(pl.String) if labelled else series).rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())


def dtype_of(arrow: pa.DataType) -> pl.DataType:
    """Anything nested or unusual is an `Object`, which no role accepts."""
    kinds = ("integer", "floating", "decimal128", "boolean", "string", "large_string", "string_view", "null")
    kinds += ("date", "time", "timestamp", "duration")  # type: ignore[assignment]
    plain = any(getattr(pa.types, f"is_{kind}")(arrow) for kind in kinds)
    return pl.Series(pa.array([], arrow)).dtype if plain else pl.Object()
