"""What a frame that is not in memory must be able to do. Its batches are Polars frames, named by `str(name)`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from typing import Any, TypeVar

import polars as pl
import pyarrow as pa

from dmlframe.core.arrays import Ints
from dmlframe.core.errors import DMLError
from dmlframe.core.interrupts import stoppable
from dmlframe.core.machine import usable_memory
from dmlframe.core.samples import BATCH_ROWS
from dmlframe.design.columns import by_place
from dmlframe.design.roles import Name
from dmlframe.sources.base import Kind, empty_frame
from dmlframe.sources.conversion import to_polars
from dmlframe.sources.tally import Summaries, tally

T = TypeVar("T")
Summarise = Callable[[pl.DataFrame], Summaries]
Deal = Callable[[pl.DataFrame], Mapping[int, Ints]]  # a batch's rows for each bucket
Make = Callable[[pl.DataFrame], pl.DataFrame]  # new columns for the same rows
Table = Callable[[pl.DataFrame, Mapping[Name, pl.Series]], Any]  # as `Backend.table`

BYTES_A_VALUE = 24  # a collected value, its copy in the fit, and room to work
_BATCH_VALUES = 4_000_000


def batch_rows(names: Sequence[Name]) -> int:
    return min(BATCH_ROWS, _BATCH_VALUES // max(len(names), 1))


class Backend(ABC):
    """One engine's lazy frame."""

    distributed = False  # whether its batches are summarised in other processes
    index_names: Sequence[Name] = ()

    def __init__(self, frame: Any, kind: Kind, schema: Iterable[tuple[Name, pl.DataType]]) -> None:
        self.frame, self.kind = frame, kind
        pairs = list(schema)
        self.names, self.schema = [name for name, _ in pairs], dict(pairs)
        self.memory_limit = usable_memory() / 2

    def admit(self, columns: int, reason: str) -> int:
        """Refuse to collect so many columns past the memory limit. Gives the number of rows."""
        most = int(self.memory_limit / BYTES_A_VALUE / max(columns, 1))
        if (rows := self.count(most)) > most:
            raise DMLError(
                f"This frame is too large to collect: the memory limit of {self.memory_limit / 1e9:.3g} GB holds "
                f"{most:,} rows of {columns:,} columns, and it has more. {reason}"
            )
        return rows

    def collect(self, names: Sequence[Name]) -> pl.DataFrame:
        if not (found := self.scan(names, lambda batch: {"rows": [batch]}, 1)):
            raise empty_frame()
        return joined(found["rows"])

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

    def extend(self, names: Sequence[Name], make: Make, added: Mapping[str, pl.DataType]) -> Any:
        """The frame with more columns, each row's made from its own values: when it is read, if the engine can."""
        self.admit(len(self.names), "Here new columns cannot be made as the frame is read. Raise memory_limit=.")
        return self.extend_whole(names, make)

    @abstractmethod
    def extend_whole(self, names: Sequence[Name], make: Make) -> Any:
        """The frame, collected, with more columns made from all the rows at once."""

    @abstractmethod
    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> Any:
        """The keys, in the types of the frame's own columns, and then `table`, as this kind of frame."""

    def detached(self, names: Sequence[Name]) -> Table:
        """`table` in a form that can be pickled. An engine that needs its connection gives a Polars frame."""
        return polars_table


def polars_table(table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> pl.DataFrame:
    return named([*keys.values(), *table.get_columns()], [*keys, *table.columns]) if keys else table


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
    ) -> Iterable[T]:
        """A pass for each bucket, so that only one is in memory at a time."""
        for bucket in range(count):
            with closing(self.batches(names)) as batches:
                parts = [
                    batch[rows] for batch in batches if len(batch) and (rows := deal(batch).get(bucket)) is not None
                ]
            if parts:
                yield work(joined(parts))


class CollectingBackend(LocalBackend):
    """Passes over columns that can only be had whole. They are fetched once."""

    reason: str  # why, and what to do if they are too large
    _held: tuple[Sequence[Name], pl.DataFrame] = ((), pl.DataFrame())

    @abstractmethod
    def fetch(self, names: Sequence[Name]) -> pl.DataFrame: ...

    def batches(self, names: Sequence[Name]) -> Generator[pl.DataFrame]:
        if not set(names) <= set(self._held[0]):
            self.admit(len(names), self.reason)
            self._held = names, self.fetch(names)
        columns = (self._held[1].get_column(str(name)) for name in names)
        yield from named(columns, names).iter_slices(batch_rows(names))


def _in_order(futures: Iterable[Future[T]], ahead: int) -> Iterator[T]:
    """The results in order, with at most `ahead` more submitted. `Executor.map` would read every batch at once."""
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
    frame = by_place(columns)
    frame.columns = [str(name) for name in names]
    return frame


def from_arrow(columns: Iterable[pa.Array | pa.ChunkedArray], names: Sequence[Name]) -> pl.DataFrame:
    return named(map(to_polars, columns, names), names)
