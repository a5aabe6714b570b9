"""From the names, selectors, expressions and formulas in one option to the columns that they mean."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import polars as pl

from dmlframe.core.errors import DMLError, unknown
from dmlframe.design import expressions, formulas
from dmlframe.design.computed import Computed, failure, inputs_of
from dmlframe.design.roles import Name, among, as_list
from dmlframe.design.spelling import TAKE_FORMULAS, respelled


class Table(Protocol):
    """What there is to choose columns from."""

    @property
    def names(self) -> Sequence[Name]: ...

    @property
    def index_names(self) -> Sequence[Name]: ...

    def dtype(self, name: Name) -> pl.DataType: ...

    def values(self, names: Sequence[Name]) -> Sequence[pl.Series]: ...

    def check_complete(self, wanted: str) -> None: ...


class Chooser:
    """Reads the options of one call. An expression that is given twice is one column."""

    def __init__(self, table: Table, known: Iterable[Name] = ()) -> None:
        self._table = table
        self._counts = Counter([*table.names, *table.index_names])
        self._computed = [name for name in known if isinstance(name, Computed)]

    @cached_property
    def _by_text(self) -> dict[str, Name]:
        """Expressions know columns by text, in which 1 must not hide "1"."""
        found: dict[str, Name] = {}
        for name in self._counts:
            text = str(name)
            while text in found or (text in self._counts and not isinstance(name, str)):
                text += " "
            found[text] = name
        return found

    def _types(self, texts: Iterable[str]) -> dict[str, pl.DataType]:
        types = {text: self._table.dtype(self._by_text[text]) for text in texts}
        return {text: pl.Binary() if dtype == pl.Object else dtype for text, dtype in types.items()}

    @cached_property
    def _every_type(self) -> dict[str, pl.DataType]:
        """Of the columns that a selector sees, which leaves out the index."""
        return self._types(text for text, name in self._by_text.items() if name not in self._table.index_names)

    def items(self, value: Any, role: str) -> list[Any]:
        """The names, Polars expressions and formulas in one option."""
        if value is None:
            return []
        whole = isinstance(value, tuple) and _is_name(value) and value in self._counts  # pandas' several levels
        return [self._item(item, value, role) for item in ([value] if whole else as_list(value))]

    def _item(self, item: Any, value: Any, role: str) -> Any:
        if type(item) is str:
            return item
        item = item.item() if isinstance(item, (np.str_, np.number)) else expressions.translated(item)
        if isinstance(item, pl.Expr) and item.meta.is_column():
            return self._by_text.get(text := item.meta.output_name(), text)
        if expressions.is_pandas_expression(item):
            return next((name for name in self._counts if repr(item) == f"col({name!r})"), item)
        if isinstance(item, pl.Expr):
            return item
        is_data = isinstance(value, np.ndarray) and value.dtype.kind == "f" and item not in self._counts
        if is_data or not _is_name(item):
            kind = type(value if is_data else item).__name__
            raise DMLError(f"{role}= takes column names, not a {kind}. Add it to the frame, or write an expression.")
        return item

    def named(self, name: Name, role: str) -> Name:
        """The frame's column of that name, or else the computed one."""
        count = self._counts[name]
        if count > 1:
            raise DMLError(f"The frame has {count} columns named {name!r}. Rename or drop all but one.")
        aliased = (each for each in self._computed if each.title not in each.recipe.inputs)
        if count or isinstance(name := among(name, list(aliased)), Computed):
            return name
        self._table.check_complete(f"Column {name!r} in {role}=")
        if isinstance(name, str) and (code := respelled(name, role, self._counts)):
            raise DMLError(f"Unknown column in {role}=: {name!r}. Text is read as a name. Write {role}={code}")
        for column in self._counts:
            parts = [part.strip('" ') for part in re.split("[;,|\t]", str(column))]
            if len(parts) > 2 and name in parts:
                raise DMLError(
                    f"Unknown column in {role}=: {name!r}. It is part of the name {str(column)[:80]!r}: "
                    "was the file read with the wrong separator?"
                )
        raise unknown(f"column in {role}=:", name, self._counts)

    def expanded(self, item: Any, role: str, is_free: Callable[[Name], bool] = lambda _: True) -> list[Name]:
        """The columns of one item. Where it stands for several of the frame's, it takes only the free ones."""
        if type(item) is str:
            return [self.named(item, role)]
        if is_selector(item):
            self._table.check_complete(f"The selector {item} in {role}=")
            texts = self._checked(item, role, lambda: list(expressions.schema_of(item, self._every_type)))
            if not (free := [self._by_text[text] for text in texts if is_free(self._by_text[text])]):
                raise DMLError(f"The selector {item} in {role}= matches no column that is free for that role.")
            return [self.named(name, role) for name in free]
        if isinstance(item, pl.Expr):
            found: Sequence[Name] = self._checked(item, role, lambda: self._expression(item, role, is_free))
        elif isinstance(item, formulas.Formula):
            found = self._formula(item, role)
        elif expressions.is_pandas_expression(item):
            found = self._pandas(item, role)
        else:
            return [self.named(item, role)]
        for name in inputs_of(found):
            self.named(name, role)
        return [self._once(name) if isinstance(name, Computed) else name for name in found]

    def _once(self, name: Computed) -> Computed:
        """The earlier column with the same recipe, if there is one."""
        for other in self._computed:
            if other.place == name.place and other.recipe.same_as(name.recipe):
                return other
        self._computed.append(name)
        return name

    def _checked(self, expression: pl.Expr, role: str, work: Callable[[], Any]) -> Any:
        """`work()`, with any error from Polars reworded to name the expression and its option."""
        try:
            return work()
        except pl.exceptions.ColumnNotFoundError as error:
            raise DMLError(f"A selector in {role}= names a missing column: {str(error).splitlines()[0]}") from None
        except pl.exceptions.PolarsError as error:
            raise failure(f"{expression} in {role}=", error) from None

    def _expression(self, expression: pl.Expr, role: str, is_free: Callable[[Name], bool]) -> list[Computed]:
        roots = [text for text in dict.fromkeys(expression.meta.root_names()) if text]
        for text in roots:
            if text not in self._by_text:
                raise self._unknown_input(text, role)
        if not expression.meta.has_multiple_outputs():
            return expressions.computed(expression, self._types(roots), self._by_text)
        self._table.check_complete(f"The selector in {expression}")
        types = self._every_type | self._types(roots)
        outputs = expressions.schema_of(expression, types)
        read = {text: types[text] for text in expressions.read_by(expression, types)}
        free = {text: dtype for text, dtype in read.items() if text in roots or is_free(self._by_text[text])}
        # It will see only its own inputs, and must mean the same among those.
        for some in (free, read) if len(outputs) > 1 else (read,):
            with suppress(pl.exceptions.PolarsError):
                own = expressions.schema_of(expression, some)
                if own and own.items() <= outputs.items() and expressions.read_by(expression, some) == list(some):
                    return expressions.computed(expression, some, self._by_text)
        if not outputs:
            raise DMLError(f"The selector in {expression} matches no column.")
        raise DMLError(f"{expression} in {role}= has a selector that goes by position. Name its columns instead.")

    def _unknown_input(self, text: str, role: str) -> DMLError:
        self._table.check_complete(f"Column {text!r} in {role}=")
        return unknown(f"column in {role}=:", text, self._counts)

    def _formula(self, given: formulas.Formula, role: str) -> list[Name]:
        if role not in TAKE_FORMULAS:
            code = respelled(given.text, role, self._counts)
            remedy = f"Write {role}={code}" if code else "Use names or expressions."
            raise DMLError(f"{role}= takes no formula, as x=, z=, always= and on= do. {remedy}")
        texts = formulas.columns_of(given, self._by_text)
        for text in texts:
            if text not in self._by_text:
                raise self._unknown_input(text, role)
            self.named(self._by_text[text], role)
        return list(formulas.expanded(given, self._types(texts), self._by_text, self._table.values))

    def _pandas(self, expression: Any, role: str) -> list[Computed]:
        if not (inputs := expressions.pandas_columns(expression, self._by_text)):
            raise self._unknown_input(repr(expression).partition("col(")[2].partition(")")[0].strip("'"), role)
        recipe, columns = expressions.pandas_recipe(expression, inputs), self._table.values(list(inputs.values()))
        (made,) = recipe.run(columns, len(columns[0]))
        return [Computed(made.name, recipe, 0, made.dtype)]


def titled(names: Iterable[Name], fixed: Collection[Name] = ()) -> dict[Name, Name]:
    """Each of the call's columns, under a title that no other has: a computed `age` beside age is `age (2)`."""
    found = {name: name for name in names}
    taken = {str(name) for name in found if not isinstance(name, Computed) or name in fixed}
    for name in found:
        if isinstance(name, Computed) and name not in fixed:
            title, count = name.title, 1
            while title in taken:
                title = f"{name} ({(count := count + 1)})"
            taken.add(title)
            found[name] = replace(name, title=title)
    return found


def is_selector(item: Any) -> bool:
    return isinstance(item, pl.Expr) and item.meta.is_column_selection()


def _is_name(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_name, value))
    return isinstance(value, Hashable) and not isinstance(value, (bool, pl.Series, pl.Expr))
