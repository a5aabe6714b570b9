"""A Polars LazyFrame, read in batches."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence

import polars as pl

from dmlframe.design.roles import Name
from dmlframe.sources.backend import LocalBackend, Make, Table, batch_rows, named, polars_table, resized
from dmlframe.sources.base import Kind


class PolarsBackend(LocalBackend):
    def __init__(self, frame: pl.LazyFrame, kind: Kind) -> None:
        super().__init__(frame, kind, frame.collect_schema().items())

    def _columns(self, names: Sequence[Name]) -> list[pl.Expr]:
        return [pl.nth(self.names.index(name)).alias(str(place)) for place, name in enumerate(names)]

    def count(self, most: int) -> int:
        return self.frame.head(min(most + 1, 2**32 - 2)).select(pl.len()).collect(engine="streaming").item()

    def batches(self, names: Sequence[Name]) -> Generator[pl.DataFrame]:
        query = self.frame.select(self._columns(names))
        # Asking Polars for a size makes it stitch its own batches together, which costs a copy of every value.
        for batch in resized(query.collect_batches(engine="streaming"), batch_rows(names)):
            batch.columns = [str(name) for name in names]
            yield batch

    def extend(self, names: Sequence[Name], make: Make, added: Mapping[str, pl.DataType]) -> pl.LazyFrame:
        places = {str(place): dtype for place, dtype in enumerate(added.values())}

        def columns(rows: pl.Series) -> pl.Series:
            made = make(named(rows.struct.unnest().get_columns(), names))
            return named(made.get_columns(), list(places)).to_struct()

        # The struct borrows the name of the first new column, which is known to be free.
        packed = pl.struct(self._columns(names)).map_batches(columns, pl.Struct(places), is_elementwise=True)
        last = pl.nth(len(self.names)).struct
        return self.frame.with_columns(packed.alias(next(iter(added)))).with_columns(
            last.field(place).alias(name) for place, name in zip(places, added, strict=True)
        )

    def extend_whole(self, names: Sequence[Name], make: Make) -> pl.LazyFrame:
        whole = self.frame.collect()
        return whole.hstack(make(whole)).lazy()

    def table(self, table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> pl.LazyFrame:
        return _table(table, keys)

    def detached(self, names: Sequence[Name]) -> Table:
        return _table


def _table(table: pl.DataFrame, keys: Mapping[Name, pl.Series]) -> pl.LazyFrame:
    return polars_table(table, keys).lazy()
