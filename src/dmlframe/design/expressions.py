"""Expressions as columns. Polars evaluates narwhals' and its own, so that one means the same on every kind of frame."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import narwhals
import narwhals.stable.v2 as nw
import polars as pl
from polars.io.plugins import register_io_source

from dmlframe.core.errors import DMLError
from dmlframe.design.columns import blank_to_null, by_place, unnamed
from dmlframe.design.computed import Computed, Recipe, failure, outputs_of
from dmlframe.design.roles import Name

Types = Mapping[str, pl.DataType]


class _Recorder(pl.DataFrame):
    """A frame that keeps the Polars expression into which narwhals translates one of its own."""

    def select(self, *exprs: Any, **_: Any) -> pl.DataFrame:
        (self.given,) = exprs
        return pl.DataFrame()


def translated(item: Any) -> Any:
    """A narwhals expression, of any version, as a Polars one. Anything else stays as it is."""
    if not isinstance(item, narwhals.Expr):
        return item
    try:
        nw.from_native(recorder := _Recorder()).select(item)
    except (narwhals.exceptions.NarwhalsError, NotImplementedError, TypeError) as error:
        raise failure(item, error) from None
    return recorder.given


def is_pandas_expression(item: Any) -> bool:
    return type(item).__name__ == "Expression" and type(item).__module__.startswith("pandas.")


def pandas_columns(expression: Any, names: Mapping[str, Name]) -> dict[str, Name]:
    """The columns that a `pd.col` expression reads, in its own order. Only its text tells."""
    places = {text: repr(expression).find(f"col({name!r})") for text, name in names.items()}
    return {text: names[text] for text in sorted(places, key=places.__getitem__) if places[text] >= 0}


def pandas_recipe(expression: Any, inputs: Mapping[str, Name]) -> Recipe:
    def evaluate(frame: pl.DataFrame) -> pl.DataFrame:
        rows = frame.to_pandas().set_axis(list(inputs.values()), axis=1)
        return pl.from_pandas(rows.assign(made=expression)["made"]).to_frame(next(iter(inputs)))

    return Recipe(repr(expression), inputs, evaluate, rowwise=False)


class _Request(NamedTuple):
    """What Polars' optimiser asks of a query's source."""

    columns: list[str] | None
    predicate: pl.Expr | None
    rows: int | None


def _request(types: Types, query: Callable[[pl.LazyFrame], pl.LazyFrame]) -> _Request:
    """Plan a query, and stop it before it computes anything."""
    asked = [_Request([], None, None)]

    def source(columns: Any, predicate: Any, rows: Any, _: Any) -> Iterator[pl.DataFrame]:
        asked.append(_Request(columns, predicate, rows))
        raise LookupError

    with suppress(LookupError, pl.exceptions.PolarsError):
        query(register_io_source(source, schema=dict(types))).collect()
    return asked[-1]


def read_by(expression: pl.Expr, types: Types) -> list[str]:
    """The columns that an expression reads, also through selectors, in the frame's order."""
    if not expression.meta.has_multiple_outputs() and set(roots := expression.meta.root_names()) <= types.keys():
        return [text for text in types if text in roots]
    columns = _request(types, lambda frame: frame.select(expression)).columns
    return [text for text in types if columns is None or text in columns]


def _is_rowwise(expression: pl.Expr, types: Types) -> bool:
    """Whether the optimiser would move both a slice and a filter ahead of the expression."""
    spare = "_" * (1 + max(map(len, types), default=0))
    types, made = types or {"_": pl.Int64()}, pl.struct(expression).alias(spare + "_")
    sliced = _request(types, lambda frame: frame.with_columns(made).head(1))
    filtered = _request(types, lambda frame: frame.with_columns(made).filter(pl.first().is_null()))
    return sliced.rows is not None and filtered.predicate is not None


def schema_of(expression: pl.Expr, types: Types) -> Types:
    """The names and types of an expression's outputs. It raises what Polars does."""
    return pl.LazyFrame(schema=types).select(expression).collect_schema()


def computed(expression: pl.Expr, types: Types, names: Mapping[str, Name], relabels: bool = False) -> list[Computed]:
    """The outputs of an expression that reads just the columns of `types`."""
    inputs = {text: names[text] for text in types}
    recipe = Recipe(expression, inputs, partial(_evaluate, expression), _is_rowwise(expression, types), relabels)
    schema = schema_of(expression, types)
    return outputs_of(
        recipe, {title: pl.Categorical() if dtype == pl.Struct else dtype for title, dtype in schema.items()}
    )


def _evaluate(expression: pl.Expr, frame: pl.DataFrame) -> pl.DataFrame:
    # Polars puts NaN above every number, so a missing value would pass a threshold.
    if not re.search(r'_nan\(|""', str(expression)):  # unless the expression itself looks for NaN or blank text
        frame = pl.DataFrame([blank_to_null(unnamed(series)).alias(series.name) for series in frame.get_columns()])
    made = frame.select(expression).get_columns()
    return pl.DataFrame([_cells(series) if series.dtype == pl.Struct else series for series in made])


def _cells(struct: pl.Series) -> pl.Series:
    """A label for each combination of a struct's fields, which is missing where any of them is."""
    parts = [as_text(blank_to_null(unnamed(series))) for series in struct.struct.unnest().get_columns()]
    if len(parts) > 1:
        parts = [part.str.replace_all(r"([\\,])", r"\$1") for part in parts]
    labels = by_place(parts).select(pl.concat_str(pl.all(), separator=", ").cast(pl.Categorical))
    return labels.to_series().alias(struct.name)


def as_text(series: pl.Series) -> pl.Series:
    """Values as text. A whole number reads the same in every numeric type, and a moment in every unit."""
    dtype = series.dtype
    if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
        raise DMLError(f"A column of type {dtype} cannot be part of a category. Cast it to a number or to text.")
    if dtype.is_float():
        return series.cast(pl.String).str.strip_suffix(".0").replace("-0", "0")
    if dtype == pl.Datetime:
        return series.dt.to_string("%F %T%.f").str.strip_suffix(" 00:00:00")
    return series.dt.to_string("iso") if dtype == pl.Duration else series.cast(pl.String)
