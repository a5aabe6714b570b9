"""A stored model's columns on any kind of frame: a batch at a time, and on a lazy frame when that is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.errors import DMLError, check_free, listed, warn
from dmlframe.core.workers import Workers, single_threaded_blas
from dmlframe.design.computed import Computed, inputs_of, is_rowwise
from dmlframe.design.roles import Name
from dmlframe.saving.drift import DriftCounter, Watch
from dmlframe.saving.inputs import Input, Key, Wanted
from dmlframe.saving.kinds import Stored, require
from dmlframe.saving.programs import Program
from dmlframe.sources.backend import batch_rows, named
from dmlframe.sources.base import Source
from dmlframe.sources.collected import Held
from dmlframe.sources.group_index import GroupIndex, joint_hash, rows_of_each
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.stream import StreamSource


@dataclass(frozen=True, eq=False)
class Predictor(Stored):
    """One fit's model. What it makes of its program's outputs is up to each kind."""

    program: Program


@dataclass(frozen=True, eq=False)
class Part(Stored):
    """The predictor for the rows of one `group`, whose columns start with `stem`."""

    kind = "part"

    group: int
    stem: str
    predictor: Predictor


@dataclass(frozen=True, eq=False)
class Scorer(Stored):
    """The columns that a model reads, and the predictor for each group's rows."""

    kind = "scorer"

    inputs: tuple[Input, ...]
    watches: tuple[Watch, ...]
    keys: tuple[Key, ...]
    stems: tuple[str, ...]  # also of columns that no group has a model for
    parts: tuple[Part, ...]

    def check(self) -> None:
        sizes = {len(key.values) for key in self.keys} or {1}
        require(self.inputs and self.stems and len(sizes) == 1, "its columns do not match")
        for part in self.parts:
            require(0 <= part.group < min(sizes) and part.stem in self.stems, "a model has no group or no column")
            require(part.predictor.program.width == len(self.inputs), "a model reads other columns than are listed")
        require(all(watch.input < len(self.inputs) for watch in self.watches), "a watched column does not exist")

    @property
    def wanted(self) -> tuple[Wanted, ...]:
        return (*self.inputs, *self.keys)

    @cached_property
    def _groups(self) -> tuple[GroupIndex, dict[int, list[Part]]]:
        parts: dict[int, list[Part]] = {}
        for part in self.parts:
            parts.setdefault(part.group, []).append(part)
        keys = [key.series() for key in self.keys]
        return GroupIndex.of((), keys) if keys and parts else GroupIndex.whole(), parts

    def read(self, columns: Sequence[pl.Series]) -> Floats:
        """(inputs, rows), from one batch of the `wanted` columns."""
        return np.array([each.read(series) for each, series in zip(self.inputs, columns, strict=False)])

    def split(self, columns: Sequence[pl.Series]) -> Iterator[tuple[Part, slice | Ints]]:
        """Each part that the batch has rows for, with those rows."""
        index, parts = self._groups
        groups: Any = [(0, slice(None))]
        if self.keys:
            hashes = joint_hash(columns[len(self.inputs) :])
            places = index.hashes.searchsorted(hashes).clip(max=len(index.hashes) - 1)
            groups = rows_of_each(np.where(index.hashes[places] == hashes, index.numbers[places], -1))
        return ((part, rows) for group, rows in groups for part in parts.get(group, ()))

    def batches(self, source: MemorySource) -> list[list[pl.Series]]:
        """The `wanted` columns in slices, which copy nothing."""
        columns = [each.present(source.series(each.name)) for each in self.wanted]
        size = batch_rows(self.wanted)
        return [[each.slice(start, size) for each in columns] for start in range(0, len(source), size)]


def _floats(values: Floats) -> pl.Series:
    return pl.Series(values, nan_to_null=True)


@dataclass(frozen=True)
class Answer:
    """What one call adds to a frame: a column for each of the scorer's stems and each of `ends`."""

    ends: tuple[str, ...]
    numbers: Callable[[Any, Floats], Sequence[Floats]]  # for each end, from a predictor and its rows' inputs
    series: Callable[[Floats], pl.Series] = _floats  # a column from its numbers, which are NaN where there is no model


def check_columns(scorer: Scorer, source: Source, fitted: Source | None = None) -> None:
    """Refuse a frame that the model cannot read. Only the `fitted` rows can repeat a column made from them all."""
    source.check_has(each.name for each in scorer.wanted)
    for each in scorer.wanted:
        if not is_rowwise([name := each.name]) and not (
            isinstance(source, MemorySource)
            and isinstance(fitted, MemorySource)
            and source.series(name).equals(fitted.series(name))
        ):
            raise DMLError(
                f"Column {name!r} is computed from other rows too, so on these rows it would mean something else than "
                "in the fit. Add it to both frames as a column, or use a formula's center() or scale()."
            )
        if isinstance(source, StreamSource) and not isinstance(name, Computed):
            each.check_type(source.dtype(name))


def extended(scorer: Scorer, source: MemorySource | StreamSource, answer: Answer, threads: int = 1) -> Any:
    """The caller's frame with the answer's columns. It has been through `check_columns`."""
    titles = [stem + end for stem in scorer.stems for end in answer.ends]
    if len(set(titles)) < len(titles):
        raise DMLError(f"The columns of {listed(scorer.stems)} would share a name. Rename a label.")
    check_free(titles, source.names)
    drift = DriftCounter(scorer.inputs, scorer.watches)
    if isinstance(source, MemorySource):
        with single_threaded_blas():
            columns = _columns(scorer, answer, drift, source, Workers(threads), whole=True)
        return source.with_columns(dict(zip(titles, columns, strict=True)))
    source.kind.check_distinct(titles, source.names)
    names = inputs_of(each.name for each in scorer.wanted)
    types: Mapping[str, pl.DataType] = dict.fromkeys(titles, answer.series(np.empty(0)).dtype)
    make = partial(_of_batch, scorer, answer, drift, names, titles)
    return source.kind.returned(source.backend.extend(names, make, types))


def _of_batch(
    scorer: Scorer, answer: Answer, drift: DriftCounter, names: list[Name], titles: list[str], batch: pl.DataFrame
) -> pl.DataFrame:
    source = Held({name: batch.get_column(str(name)) for name in names})
    return named(_columns(scorer, answer, drift, source, Workers(1), whole=False), titles)


def _columns(
    scorer: Scorer, answer: Answer, drift: DriftCounter, source: MemorySource, workers: Workers, whole: bool
) -> list[pl.Series]:
    out = {stem: [np.full(len(source), np.nan) for _ in answer.ends] for stem in scorer.stems}

    def fill(numbered: tuple[int, list[pl.Series]]) -> Ints:
        place, columns = numbered
        values, start = scorer.read(columns), place * batch_rows(scorer.wanted)
        for part, rows in scorer.split(columns):
            for column, numbers in zip(out[part.stem], answer.numbers(part.predictor, values[:, rows]), strict=True):
                column[start : start + values.shape[1]][rows] = numbers
        return drift.count(values)

    if counts := workers.map(fill, list(enumerate(scorer.batches(source)))):
        drift.report(np.sum(counts, axis=0), whole)
        if whole and scorer.keys and len(source) > 1 and all(np.isnan(each[0]).all() for each in out.values()):
            names = listed(key.name for key in scorer.keys)
            warn(f"No row's value of {names} is a group that has a model, so every prediction is null.")
    return [answer.series(column) for columns in out.values() for column in columns]
