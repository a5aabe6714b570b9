"""What the engine asks of a frame."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

import narwhals.stable.v2 as nw
import polars as pl

from dmlframe.core.errors import DMLError, unknown
from dmlframe.core.samples import Sample
from dmlframe.core.workers import Workers
from dmlframe.design.columns import Column, as_declared
from dmlframe.design.computed import inputs_of
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.resolving import resolve
from dmlframe.design.roles import Name, Roles
from dmlframe.sources.conversion import to_polars

_CASE_SENSITIVE = ("pyarrow", "dask", "unknown")  # besides Polars and pandas; the others are SQL engines


@dataclass(frozen=True)
class Kind:
    """The kind of frame that the caller gave, and so gets back."""

    library: nw.Implementation
    wrapper: str | None = None  # the narwhals module whose frame it was, if it was one

    def returned(self, native: Any) -> Any:
        return native if self.wrapper is None else import_module(self.wrapper).from_native(native)

    def check_distinct(self, added: Iterable[Name], taken: Iterable[Name] = ()) -> None:
        """Refuse new columns that this library would confuse with each other, or with those `taken`."""
        exact = self.library.is_polars() or self.library.is_pandas_like() or self.library.value in _CASE_SENSITIVE
        fold = str if exact else str.lower
        seen = {fold(str(name)): str(name) for name in taken}
        for text in map(str, added):
            if (other := seen.get(fold(text))) is not None:
                why = "" if other == text else f", since {self.library} ignores case"
                raise DMLError(f"The column {other!r} has the name of the result's column {text!r}{why}. Rename it.")
            seen[fold(text)] = text


class Values(dict[Name, Any]):
    """Columns by name, whose pickle holds their own values alone. Polars can share one list of categories among all."""

    def __reduce__(self) -> tuple[Any, ...]:
        shared = {name: each.dtype for name, each in self.items() if isinstance(each.dtype, pl.Categorical)}
        return _restored, (
            {name: each.cast(pl.String) if name in shared else each for name, each in self.items()},
            shared,
        )


def _restored(columns: dict[Name, Any], shared: dict[Name, pl.DataType]) -> Values:
    return Values(columns | {name: as_declared(columns[name], dtype) for name, dtype in shared.items()})


@dataclass(frozen=True)
class Groups:
    """The observed groups, sorted by their keys, with null last."""

    by: tuple[Name, ...]
    keys: Values  # each column's value for each group, as `take` gives them
    sizes: Sequence[int]
    has_null: Sequence[bool]
    sample: Callable[[int, Schema, Workers], Sample[Raw]]

    def key_series(self, name: Name) -> pl.Series:
        """One column of the keys in Polars, whatever the frame's library."""
        values = self.keys[name]
        return values if isinstance(values, pl.Series) else to_polars(values, name)

    def detached(self) -> Groups:
        """The keys and sizes without the way to the rows, which can be pickled."""
        return Groups(self.by, self.keys, self.sizes, self.has_null, _no_sample)


def _no_sample(group: int, schema: Schema, workers: Workers) -> Sample[Raw]:
    raise DMLError("These groups no longer have their rows. Fit again on the data.")


class Source(ABC):
    """A frame's columns by name. An index level or a `Computed` column is read as any other, but is not in `names`."""

    kind: Kind
    index_names: Sequence[Name] = ()
    is_narrowed = False

    @property
    @abstractmethod
    def names(self) -> Sequence[Name]: ...

    @abstractmethod
    def dtype(self, name: Name) -> pl.DataType:
        """`Object` for a column that cannot be read."""

    @abstractmethod
    def values(self, names: Sequence[Name]) -> Sequence[pl.Series]:
        """Whole columns, which a lazy frame must collect."""

    def resolved(self, given: Mapping[str, Any]) -> tuple[Self, Roles]:
        """The columns that each role's option names, and a source that has them all."""
        return self, resolve(self, given)

    @abstractmethod
    def narrowed(self, names: Iterable[Name]) -> Source:
        """A source that can be pickled, with copies of these columns and nothing else. A lazy one keeps no rows."""

    def check_has(self, names: Iterable[Name]) -> None:
        """Refuse new rows that lack a column which the fit used, or computed one from."""
        for name in inputs_of(names):
            if name not in self.index_names and name not in self.names:
                raise unknown("column, which the fit used:", name, self.names)

    def check_complete(self, wanted: str) -> None:
        """Refuse what is `wanted` if this source has been narrowed to some of the frame's columns."""
        if self.is_narrowed:
            raise left_out(wanted)

    @abstractmethod
    def column(self, name: Name) -> Column: ...

    @abstractmethod
    def groups(self, by: tuple[Name, ...]) -> Groups: ...

    def key_columns(self, groups: Groups, rows: Sequence[int]) -> dict[Name, Any]:
        """The keys of the groups numbered in `rows`, in their own types, for `result`."""
        return {name: groups.keys[name].gather(list(rows)) for name in groups.by}

    def result(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any:
        """The key columns and then `table`, as the caller's kind of frame."""
        if keys:
            self.kind.check_distinct([*keys, *table.columns])
        return self.kind.returned(self._table(table, keys))

    @abstractmethod
    def _table(self, table: pl.DataFrame, keys: Mapping[Name, Any]) -> Any: ...


def empty_frame() -> DMLError:
    return DMLError("The frame is empty: it has no rows.")


def left_out(wanted: str) -> DMLError:
    """The error for something that a pickled analysis cannot give."""
    return DMLError(
        f"{wanted} needs data that this analysis does not hold: a pickled one keeps only the columns that its call "
        "used, and no rows of a lazy frame. Ask before pickling, or call analyze on the data again."
    )
