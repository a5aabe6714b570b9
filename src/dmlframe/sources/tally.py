"""Merging the summaries of a pass as they arrive, in bounded memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Hashes
from dmlframe.core.samples import grows, merge
from dmlframe.design.columns import by_place, is_text

Summaries = Mapping[Hashable, Any]  # what each of the questions that share a pass learned from some rows

_FAN_IN = 4


@dataclass(frozen=True)
class Failed:
    """Stands for a summary that raised, so that the other questions of the pass are still answered."""

    error: Exception


def tally(parts: Iterable[Summaries]) -> Summaries:
    """Merge by key, in the order given. Summaries that grow are merged as a tree, which avoids quadratic time."""
    stacks: dict[Hashable, list[tuple[int, Any]]] = {}
    failures: dict[Hashable, Failed] = {}
    for part in parts:
        for key, summary in part.items():
            if isinstance(summary, Failed):
                failures.setdefault(key, summary)
                continue
            stack = stacks.setdefault(key, [])
            stack.append((0, summary))
            if len(stack) > 1 and not grows(summary):
                stack[:] = [(0, merge([each for _, each in stack]))]
            while len(stack) >= _FAN_IN and stack[-_FAN_IN][0] == stack[-1][0]:
                stack[-_FAN_IN:] = [(stack[-1][0] + 1, merge([each for _, each in stack[-_FAN_IN:]]))]
    return {key: merge([each for _, each in stack]) for key, stack in stacks.items()} | failures


@dataclass(frozen=True)
class Excerpt:
    """The rows of lowest hash, up to `most` of them."""

    hashes: Hashes
    rows: pl.DataFrame
    most: int

    def __add__(self, other: Excerpt) -> Excerpt:
        both = pl.concat([self.rows, other.rows], how="vertical_relaxed")
        return Excerpt.of(np.concatenate([self.hashes, other.hashes]), both, self.most)

    @staticmethod
    def of(hashes: Hashes, rows: pl.DataFrame, most: int) -> Excerpt:
        lowest = hashes.argpartition(most)[:most] if len(hashes) > most else np.arange(len(hashes))
        return Excerpt(hashes[lowest], portable(rows[lowest].get_columns()), most)


def portable(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Columns by their place, with labels as plain text, since each batch can have categories of its own."""
    return by_place(each.cast(pl.String) if is_text(each.dtype) else each for each in columns)


@dataclass(frozen=True)
class Distinct:
    """The distinct rows of some columns, and how often each occurs. Once there are more than `most`, it stops."""

    parts: tuple[pl.DataFrame, ...]  # the columns by their place, and then "rows"; only the first is free of repeats
    most: int

    @staticmethod
    def of(columns: Sequence[pl.Series], most: int) -> Distinct:
        frame = by_place(columns)
        counted = frame.group_by(frame.columns).agg(rows=pl.len().cast(pl.Int64))
        return Distinct((counted.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String)),), most)

    def __add__(self, other: Distinct) -> Distinct:
        if len(self.parts[0]) > self.most:
            return self
        joined = Distinct(self.parts + other.parts, self.most)
        waiting = sum(len(part) + 256 for part in joined.parts[1:])
        return Distinct((joined.table(),), self.most) if waiting > len(self.parts[0]) + 4096 else joined

    def table(self) -> pl.DataFrame:
        frame = pl.concat(self.parts, how="vertical_relaxed")  # one partition's integers can be another's floats
        return frame.group_by(frame.columns[:-1]).agg(pl.col("rows").sum())
