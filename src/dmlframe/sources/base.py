"""What the engine asks of a frame."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from dmlframe.design.columns import Column
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.roles import Name
from dmlframe.samples import Sample
from dmlframe.workers import Workers


@dataclass(frozen=True)
class Groups:
    """The observed groups, sorted by their keys, with null last."""

    by: tuple[Name, ...]
    keys: Any  # a row for each group, in a form that the source knows
    sizes: Sequence[int]
    has_null: Sequence[bool]
    sample: Callable[[int, Schema, Workers], Sample[Raw]]


class Source(ABC):
    @property
    @abstractmethod
    def names(self) -> Sequence[Name]: ...

    @abstractmethod
    def dtypes(self) -> Sequence[pl.DataType]:
        """Of each of `names`, for selectors."""

    @abstractmethod
    def column(self, name: Name) -> Column: ...

    @abstractmethod
    def groups(self, by: tuple[Name, ...]) -> Groups: ...

    @abstractmethod
    def result(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any:
        """The key columns and then `table`, as the caller's kind of frame."""

    @abstractmethod
    def key_columns(self, groups: Groups, rows: Sequence[int]) -> dict[Name, Any]:
        """The keys of the groups numbered in `rows`, in their own types, for `result`."""
