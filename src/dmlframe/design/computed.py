"""Columns that an expression or a formula makes. Each carries its recipe, so any frame with the inputs can give it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import polars as pl

from dmlframe.core.errors import DMLError
from dmlframe.design.roles import Name

COMPUTED = " (computed)"  # ends the name of a column in which `with_residuals` leaves an expression's values


@dataclass(frozen=True, eq=False)
class Recipe:
    """How some columns are made from others."""

    spelling: Any  # a Polars expression or text, by which two mentions are known to be the same
    inputs: Mapping[str, Name]  # the frame's columns, by the names that `function` knows them under
    function: Callable[[pl.DataFrame], pl.DataFrame]
    rowwise: bool  # whether a row's values depend on that row alone, so that batches and new rows can have them
    relabels: bool = False  # whether it only reads its one input as a category

    def run(self, columns: Iterable[pl.Series], height: int) -> list[pl.Series]:
        """The outputs, from the values of the inputs."""
        frame = pl.DataFrame([series.alias(text) for text, series in zip(self.inputs, columns, strict=True)])
        try:
            made = self.function(frame if self.inputs else pl.int_range(height, eager=True).to_frame())
        except DMLError:
            raise
        except Exception as error:  # the caller's own code, which may raise anything
            raise failure(self.spelling, error) from error
        if len(made) not in (1, height):
            raise DMLError(f"{self.spelling} gives {len(made):,} values for {height:,} rows. It must give one a row.")
        return [each if len(made) == height else each.new_from_index(0, height) for each in made.get_columns()]

    def same_as(self, other: Recipe) -> bool:
        mine, theirs = self.spelling, other.spelling
        if isinstance(mine, pl.Expr) != isinstance(theirs, pl.Expr) or self.inputs != other.inputs:
            return False
        return mine.meta.eq(theirs) if isinstance(mine, pl.Expr) else mine == theirs

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        """Pickle by value, since an expression may hold the caller's small functions."""
        return _restored, (cloudpickle.dumps(self.__dict__),)


def _restored(packed: bytes) -> Recipe:
    return Recipe(**cloudpickle.loads(packed))


@dataclass(frozen=True, repr=False)
class Computed:
    """The name of one output of a recipe. It prints as its title, but never equals a frame's column of that title."""

    title: str
    recipe: Recipe = field(compare=False)
    place: int = field(compare=False)  # among the outputs
    dtype: pl.DataType = field(compare=False)
    token: uuid.UUID = field(default_factory=uuid.uuid4)  # keeps it equal to its copy in another process

    def __str__(self) -> str:
        return self.title

    def __repr__(self) -> str:
        return repr(self.title)


def outputs_of(recipe: Recipe, schema: Mapping[str, pl.DataType]) -> list[Computed]:
    return [Computed(title, recipe, place, dtype) for place, (title, dtype) in enumerate(schema.items())]


def inputs_of(names: Iterable[Name]) -> list[Name]:
    """The frame's own columns that are needed for `names`."""
    found = (each for name in names for each in (name.recipe.inputs.values() if isinstance(name, Computed) else [name]))
    return list(dict.fromkeys(found))


def is_rowwise(names: Sequence[Name]) -> bool:
    return all(name.recipe.rowwise for name in names if isinstance(name, Computed))


def stored_name(name: Name) -> str:
    """The text by which a later step can look a column up in the frame, and not find another in its place."""
    if not isinstance(name, Computed):
        return str(name)
    return next(iter(name.recipe.inputs)) if name.recipe.relabels else name.title + COMPUTED


def failure(spelling: Any, error: Exception) -> DMLError:
    cause = next(iter(str(error).splitlines()), type(error).__name__)
    return DMLError(f"{spelling} cannot be computed: {cause}")
