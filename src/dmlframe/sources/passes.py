"""Samples whose rows are read anew for each pass. One pass answers the questions of many jobs and groups."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.samples import Recipe, Replayable
from dmlframe.design.columns import Field, as_numbers, blank_to_null, hash_labels, is_text, unnamed
from dmlframe.design.raw import Raw, Schema, gather
from dmlframe.design.roles import Name
from dmlframe.sources import lockstep
from dmlframe.sources.backend import Summarise
from dmlframe.sources.checksum import Checksum, changed
from dmlframe.sources.collected import Held
from dmlframe.sources.group_index import GroupIndex
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.tally import Failed, Summaries

B = TypeVar("B")
C = TypeVar("C")
T = TypeVar("T")
R = TypeVar("R")
Scan = Callable[[Sequence[Name], Summarise], Summaries]


def raws_of(batch: pl.DataFrame) -> Callable[[Schema, slice | Ints], Raw]:
    """Reads rows of a batch, each column once however many groups ask. Positions are within the batch."""
    read, positions = cache(partial(_read, batch)), np.arange(len(batch))
    return lambda schema, rows: gather(schema, [read(field) for field in schema.fields], rows, positions[rows])


def _read(batch: pl.DataFrame, field: Field) -> np.ndarray:
    series = batch.get_column(str(field.name))
    if field.levels is None:
        return field.read(series)
    series = unnamed(series)
    if not is_text(field.levels.dtype):
        series = series.cast(field.levels.dtype, strict=False)
    values = field.read(series)
    if blank_to_null(series.filter(~(values >= 0))).count():
        raise changed()  # a label that the first pass did not see would otherwise count as missing
    return values


class _Origin(NamedTuple):
    group: int
    schema: Schema


class Streamed(Replayable[B]):
    """One group's batches, made from the frame anew in each pass."""

    def __init__(self, reader: Reader, origin: _Origin, recipe: Recipe | None = None) -> None:
        super().__init__(reader, recipe)
        self.origin = origin

    def reduce(self, summarise: Callable[[B], T]) -> T:
        return lockstep.ask((self, summarise), _answer)

    def map(self, change: Callable[[B], C]) -> Streamed[C]:
        return Streamed(self.rows, self.origin, Recipe(self.recipe, change))

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.rows.each(function, items)

    def sharing_passes(self, *jobs: Callable[[], R]) -> list[R]:
        return self.each(lambda job: job(), jobs)

    def lock(self) -> lockstep.Lock:
        return lockstep.Lock()


class _WithFrame(Recipe):
    """A last step, which puts each batch beside the frame that its positions point into."""

    def replay(self, batch: Any, made: dict[Any, Any] | None = None) -> Any:
        assert self.parent is not None and made is not None
        return self.parent.replay(batch, made), made[_WithFrame]


Question = tuple[Streamed[Any], Callable[[Any], Any]]


class Reader:
    """Makes the passes over one frame, and checks that each sees the same rows."""

    def __init__(self, scan: Scan, index: GroupIndex, threads: int) -> None:
        self._scan, self._index, self._threads = scan, index, threads
        self._checksums: dict[_Origin, Checksum] = {}
        self._further: Mapping[Name, pl.DataType] = {}
        self._further_checksums: dict[_Origin, Checksum] = {}

    def beside(self, scan: Scan, further: Mapping[Name, pl.DataType]) -> Reader:
        """A reader of the same rows, whose passes also read some further columns."""
        reader = Reader(scan, self._index, self._threads)
        reader._checksums, reader._further = self._checksums, further
        return reader

    def with_frames(self, sample: Streamed[B]) -> Streamed[tuple[B, MemorySource]]:
        """Each batch of a sample, and the further columns, which its `positions` point into."""
        return Streamed(self, sample.origin, _WithFrame(sample.recipe))

    def sample(self, group: int, schema: Schema) -> Streamed[Raw]:
        return Streamed(self, _Origin(group, schema))

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return lockstep.each(function, items, _answer, self._threads)

    def answer(self, questions: list[Question]) -> list[Any]:
        """Make one pass, and give each question's summary. It raises if the rows differ from an earlier pass's."""
        origins = list(dict.fromkeys(sample.origin for sample, _ in questions))
        wanted: dict[int, dict[Schema, list[tuple[int, Question]]]] = {}
        for number, question in enumerate(questions):
            group, schema = question[0].origin
            wanted.setdefault(group, {}).setdefault(schema, []).append((number, question))
        fields = (field.name for _, schema in origins for field in schema.fields)
        names = dict.fromkeys([*self._index.by, *fields, *self._further])
        found = self._scan(list(names), partial(_summarise, self._index, wanted, self._further))
        checked = {"checksum": self._checksums, **({"further": self._further_checksums} if self._further else {})}
        for group, schemas in wanted.items():
            for schema, ((number, _), *_) in schemas.items():
                for kind, known in checked.items():
                    checksum = found.get((kind, number))
                    if checksum is None or not known.setdefault(_Origin(group, schema), checksum).matches(checksum):
                        raise changed()
        return [found[number] for number in range(len(questions))]


def _answer(questions: list[Question]) -> list[Any]:
    return questions[0][0].rows.answer(questions)


def _summarise(
    index: GroupIndex,
    wanted: dict[int, dict[Schema, list[tuple[int, Question]]]],
    further: Mapping[Name, pl.DataType],
    batch: pl.DataFrame,
) -> Summaries:
    out: dict[Hashable, Any] = {}
    raw_of, frame = raws_of(batch), Held.of(batch, further)
    columns = [(hash_labels if is_text(each.dtype) else as_numbers)(each) for each in frame.values(list(further))]
    texts = [is_text(dtype) for dtype in further.values()]
    for group, rows in index.split(batch):
        for schema, questions in wanted.get(group, {}).items():
            raw, made = raw_of(schema, rows), dict[Any, Any]({_WithFrame: frame})
            out["checksum", questions[0][0]] = Checksum.of(raw)
            if further:
                out["further", questions[0][0]] = _checksum_beside(raw, columns, texts)
            for number, (sample, summarise) in questions:
                # A batch with no complete rows still has missing values to count, but nothing to encode.
                if len(raw.positions) or sample.recipe.parent is None:
                    try:
                        out[number] = summarise(sample.recipe.replay(raw, made))
                    except Exception as error:  # the checksum decides whether a changed frame was the cause
                        out[number] = Failed(error)
    return out


def _checksum_beside(raw: Raw, columns: Sequence[np.ndarray], texts: Sequence[bool]) -> Checksum:
    """Of further columns, each tied to its row's labels and outcome."""
    numbers, hashes = [raw.numbers[0]], list(raw.hashes)
    for values, text in zip(columns, texts, strict=True):
        (hashes if text else numbers).append(values[raw.positions])
    labels = np.array(hashes, np.uint64).reshape(len(hashes), len(raw.positions))
    return Checksum.of(replace(raw, numbers=np.array(numbers, float), hashes=labels))
