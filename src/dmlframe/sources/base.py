"""What the engine asks of a frame."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from dmlframe.core.samples import Sample
from dmlframe.core.workers import Workers
from dmlframe.design.columns import Column
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.roles import Name, Roles, resolve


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

    def resolved(self, given: Mapping[str, Any]) -> tuple[Self, Roles]:
        """The columns that each role's option names, and a source that has them all."""
        return self, resolve(self.names, self.dtypes, given)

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
