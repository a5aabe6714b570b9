"""The few rows of a stream at which a curve is drawn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.order_statistics import Bracket, order_statistics
from dmlframe.core.samples import Sample
from dmlframe.core.summing import Extent
from dmlframe.design.columns import Field
from dmlframe.design.roles import Name
from dmlframe.effects.fitted_rows import Rows
from dmlframe.sources.tally import portable

ENDS = (0.01, 0.99)  # the quantiles between which a curve runs


@dataclass(frozen=True)
class _Least:
    """The row of least value in each of the first `most` cells."""

    cells: Floats
    values: Floats
    rows: pl.DataFrame
    most: int | None

    @staticmethod
    def of(cells: Floats, values: Floats, rows_at: Callable[[Ints], pl.DataFrame], most: int | None) -> _Least:
        order = values.argsort()[: np.count_nonzero(~np.isnan(values))]
        chosen = order[np.unique(cells[order], return_index=True)[1][:most]]
        return _Least(cells[chosen], values[chosen], rows_at(chosen), most)

    def __add__(self, other: _Least) -> _Least:
        rows = pl.concat([self.rows, other.rows], how="vertical_relaxed")
        cells, values = np.append(self.cells, other.cells), np.append(self.values, other.values)
        return _Least.of(cells, values, rows.__getitem__, self.most)


def curve_rows(sample: Sample[Rows], field: Field, names: Sequence[Name], points: int) -> pl.DataFrame:
    """The columns `names` of a row for each value of `field`, or for at most `points` evenly spread numbers."""
    most = None if field.kind == "level" else points + 1

    def values_of(rows: Rows) -> Floats:
        values = rows.read(field).astype(float)
        return np.where(values < 0, np.nan, values) if field.kind == "level" else values

    def rows_at(rows: Rows, chosen: Ints) -> pl.DataFrame:
        return portable([series.gather(chosen) for series in rows.values(names)])

    def distinct(rows: Rows) -> tuple[Any, ...]:
        present = (values := values_of(rows))[~np.isnan(values)]
        extent = Extent(present.min(initial=np.inf), present.max(initial=-np.inf))
        return _Least.of(values, values, partial(rows_at, rows), most), extent, len(present)

    found, extent, count = sample.reduce(distinct)
    if len(found.values) != most:
        return found.rows
    ranks = np.around((count - 1) * np.array(ENDS)).astype(np.int64)
    low, high = order_statistics(sample, values_of, ranks, Bracket(extent.low, extent.high, count))
    starts = np.linspace(low, high, points)

    def spread(rows: Rows) -> _Least:
        values = values_of(rows)
        cells = starts.searchsorted(values, "right").astype(float)
        return _Least.of(cells, np.where(cells > 0, values, np.nan), partial(rows_at, rows), None)

    return sample.reduce(spread).rows
