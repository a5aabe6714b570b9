"""Encoded rows, turned into the table that another library's estimator expects."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Block, Features, Original
from dmlframe.design.columns import label_of
from dmlframe.design.computed import Computed
from dmlframe.design.raw import MISSING_LEVEL

Form = Literal["array", "named", "own"]
_MICROSECONDS = 86_400e6  # in a day


class _Places(NamedTuple):
    """The rows of a block that hold one of the caller's columns. A constant or left-out column has none."""

    number: int | None
    missing_flag: int | None
    codes: int | None


@dataclass(frozen=True, eq=False)
class TableFormat:
    """One way to hand over features, with the columns in the caller's order.

    Attributes:
        form: "array" has only numbers, with an indicator for each level. "own" is a pandas frame with the caller's
            names, types and labels. "named" is that frame for a model that reads it directly: text is a category, and a
            time is in days, with its hour, weekday and season at the end.
        with_nan: Whether missing values are NaN again. Otherwise they stay filled, beside their flags.
        nan_labels: Whether that holds for labels too. Otherwise a missing label is a level.
    """

    features: Features
    form: Form
    with_nan: bool
    nan_labels: bool

    def of(self, block: Block) -> Any:
        layout = self.features.layout
        block = Block(self._numbers(block), block.codes)
        if self.form == "array":
            return np.ascontiguousarray(layout.dense(block)[self.features.as_listed].T)
        columns = {source: self._column(source, block) for source in self._places}
        columns |= {name: block.numbers[row] for name, row in self._added.items()}
        frame = pd.DataFrame(columns)
        computed = any(isinstance(name, Computed) for name in columns)
        return (
            frame.rename(columns=str) if self._added or computed else frame
        )  # scikit-learn refuses names of mixed types

    @property
    def added(self) -> list[str]:
        """The names of a frame's columns that are not the caller's."""
        return list(self._added)

    @cached_property
    def _places(self) -> dict[Hashable, _Places]:
        layout, count = self.features.layout, len(self.features.layout.names)
        numbers = {pair: row for row, pair in reversed(list(enumerate(layout.columns[:count])))}
        categories = {source: row for row, source in enumerate(layout.sources[count:])}
        places = {}
        for source in (*self.features.order, *layout.originals):
            if (original := layout.originals.get(source)) is None:
                continue
            if original.labels:
                last = original.labels[-1] or MISSING_LEVEL
                places[source] = _Places(numbers.get((f"{source}[{last}]", source)), None, categories.get(source))
            else:
                flag = numbers.get((f"{source}[missing]", source))
                places[source] = _Places(numbers.get((str(source), source)), flag, None)
        return places

    @cached_property
    def _added(self) -> dict[str, int]:
        """The row of each number that the caller's own columns do not stand for."""
        layout = self.features.layout
        covered = {places.number for places in self._places.values()}
        if self.with_nan:
            covered |= {places.missing_flag for places in self._places.values()}
        parts = {part for original in layout.originals.values() for part in original.parts if self.form == "own"}
        taken, added = set(map(str, self._places)), {}
        for row, name in enumerate(layout.names):
            if row not in covered and name not in parts:
                # LightGBM refuses brackets in a name.
                title = name.replace("[", "_").replace("]", "")
                while title in taken:
                    title += "_"
                taken.add(title)
                added[title] = row
        return added

    def _numbers(self, block: Block) -> Floats:
        flagged = [
            p for p in self._places.values() if self.with_nan and p.number is not None and p.missing_flag is not None
        ]
        numbers = block.numbers.copy() if flagged else block.numbers
        for places in flagged:
            numbers[places.number, numbers[places.missing_flag] == 1] = np.nan
        return numbers

    def _column(self, source: Hashable, block: Block) -> Any:
        original, places, size = self.features.layout.originals[source], self._places[source], block.numbers.shape[1]
        if original.labels:
            codes = np.zeros(size, np.int32) if places.codes is None else block.codes[places.codes]
            if places.number is not None:
                flag = block.numbers[places.number]
                codes = np.select([flag == 0, flag == 1], [0, 1], -1)
            return self._labels(original, codes)
        values = np.full(size, original.typical, float) if places.number is None else block.numbers[places.number]
        if self.with_nan and places.missing_flag is not None:
            values = np.where(block.numbers[places.missing_flag] == 1, np.nan, values)
        if self.form == "named" or original.dtype is None:
            return values
        if original.dtype.is_temporal():
            return _times(values, original.dtype)
        if original.dtype.is_float() or original.dtype.is_decimal() or original.dtype == pl.Null:
            return values.astype(np.float32) if original.dtype == pl.Float32 else values
        if places.missing_flag is not None:  # neither NaN nor a mean is a whole number
            return values
        return pl.Series(np.rint(values)).cast(original.dtype, strict=False).to_numpy()

    def _labels(self, original: Original, codes: np.ndarray) -> Any:
        """Codes as the caller's labels. Code -1, an unseen level, is missing."""
        labels = [MISSING_LEVEL if label is None and not self.nan_labels else label for label in original.labels]
        if isinstance(original.native, pd.CategoricalDtype):
            declared, ordered = original.native.categories.tolist(), bool(original.native.ordered)
        elif isinstance(original.dtype, pl.Enum):
            declared, ordered = original.dtype.categories.to_list(), True
        else:
            declared, ordered = [], False
        levels = {label_of(value): value for value in declared}
        categories = getattr(original.native, "categories", None)
        if any(label is not None and label not in levels for label in labels):
            levels, categories = {label: label for label in (*levels, *labels) if label is not None}, None
        if categories is None or len(categories) != len(levels):
            categories = pd.Index(list(levels.values()))
        place = {label: code for code, label in enumerate(levels)}
        new_codes = np.array([*(-1 if label is None else place[label] for label in labels), -1])
        column = pd.Series(pd.Categorical.from_codes(new_codes[codes], categories, ordered))
        if self.form == "own" and original.dtype == pl.String:
            return column.astype(pd.Series([""]).dtype if original.native is None else original.native)
        return column


def _times(days: Floats, dtype: Any) -> pd.Series:
    """Days as times again, to the microsecond."""
    if isinstance(dtype, pl.Time):
        return pl.Series(np.rint(days * _MICROSECONDS) * 1000).cast(pl.Int64, strict=False).cast(pl.Time).to_pandas()
    ticks = pl.Series(np.rint(days * _MICROSECONDS)).cast(pl.Int64, strict=False)
    if isinstance(dtype, pl.Duration):
        return ticks.cast(pl.Duration("us")).cast(dtype).to_pandas()
    return ticks.cast(pl.Datetime("us", getattr(dtype, "time_zone", None))).cast(dtype).to_pandas()
