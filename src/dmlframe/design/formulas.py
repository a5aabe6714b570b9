"""Formulas as columns. formulaic parses them and computes their terms, but a factor stays one categorical column."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl

from dmlframe.core.errors import DMLError
from dmlframe.core.libraries import library
from dmlframe.design import expressions
from dmlframe.design.columns import as_numbers, blank_to_null, by_place, is_number, is_text, unnamed
from dmlframe.design.computed import Recipe, failure, outputs_of
from dmlframe.design.roles import Name
from dmlframe.design.text import check_not_numbers

_STATELESS = {"I", "Q", "log", "log2", "log10", "exp", "exp2", "exp10", "abs", "np.where", "np.clip"}
_REMEMBERING = {"C", "bs", "cc", "cr", "cs", "poly", "center", "scale", "standardize", "Treatment", "Sum", "Helmert"}


@dataclass(frozen=True)
class Formula:
    """What `formula` returns."""

    text: str

    def __repr__(self) -> str:
        return f"formula({self.text!r})"


def formula(text: str) -> Formula:
    """Columns written as the right side of a formula, for `x`, `z`, `always` and `on`.

    The grammar and the transforms are formulaic's: `"(age + educ)**2 + C(occupation) + bs(income, df=5)"`. A factor,
    or an interaction of factors, stays one categorical column. What a term learns from the rows, such as a spline's
    knots, is kept and used again on new rows.
    """
    if not isinstance(text, str):
        raise DMLError(f"formula takes text such as 'age + C(occupation)', not a {type(text).__name__}.")
    _terms(text)
    return Formula(text)


def _terms(text: str) -> list[Any]:
    formulaic = library("formulaic")
    try:
        parsed = formulaic.Formula(text)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise DMLError(f"The formula {text!r} cannot be read: {str(error).splitlines()[0]}") from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise DMLError(
            f"The formula {text!r} has several parts. Give only the terms, without ~ or |: the outcome goes in y=, "
            "fixed effects in absorb= and instruments in z=."
        )
    return [term for term in parsed if term.degree]


class _Factor(NamedTuple):
    """What one factor of a term reads and calls."""

    columns: list[str]
    calls: set[str]
    bare: bool  # whether it is just a column, or C() of one
    categories: list[str]  # the columns that it passes to C()


def _read(factor: Any, names: Mapping[str, Name]) -> _Factor:
    if factor.eval_method.value == "lookup":
        return _Factor([factor.expr], set(), True, [])
    tree = ast.parse(re.sub("`([^`]*)`", lambda quoted: f"Q({quoted[1]!r})", factor.expr), mode="eval").body
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    called, builtin = [call.func for call in calls], library("formulaic.transforms").TRANSFORMS

    def column(node: ast.AST) -> str | None:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Q" and node.args:
            return getattr(node.args[0], "value", None)
        if isinstance(node, ast.Name) and node not in called and (node.id in names or node.id not in builtin):
            return node.id
        return None

    marked = [column(call.args[0]) for call in calls if ast.unparse(call.func) == "C" and call.args]
    bare = isinstance(tree, ast.Call) and ast.unparse(tree.func) == "C" and len(tree.args) + len(tree.keywords) == 1
    return _Factor(
        list(filter(None, map(column, ast.walk(tree)))),
        {name for name in map(ast.unparse, called) if not _is_ufunc(name) and not name.startswith("contr.")},
        bare and bool(marked and marked[0]),
        list(filter(None, marked)),
    )


def _is_ufunc(name: str) -> bool:
    return name.startswith("np.") and isinstance(vars(np).get(name[3:]), np.ufunc)


def columns_of(given: Formula, names: Mapping[str, Name]) -> list[str]:
    """Every column that the formula reads, or takes for one."""
    factors = (factor for term in _terms(given.text) for factor in term.factors)
    return list(dict.fromkeys(text for factor in factors for text in _read(factor, names).columns))


def expanded(
    given: Formula,
    types: expressions.Types,
    names: Mapping[str, Name],
    values: Callable[[Sequence[Name]], Sequence[pl.Series]],
) -> Iterator[Name]:
    """The formula's columns. `values` is asked for the inputs of a term that must learn something from the rows."""
    terms = _terms(given.text)
    for term in terms:
        factors = [_read(factor, names) for factor in term.factors]
        own = {text: types[text] for factor in factors for text in factor.columns}
        categories = {text for factor in factors for text in factor.categories}
        categories |= {each.columns[0] for each in factors if each.bare and is_text(own[each.columns[0]])}
        bare, calls = all(factor.bare for factor in factors), set().union(*(factor.calls for factor in factors))
        if bare and len(factors) == 1 and not calls:
            yield names[factors[0].columns[0]]
        elif bare and all(each.categories or is_text(own[each.columns[0]]) for each in factors):
            cells = pl.struct(pl.nth(place) for place in range(len(own))).alias(str(term))
            yield from expressions.computed(cells, own, names, relabels=len(own) == 1)
        else:
            # Which of a factor's levels an interaction leaves out depends on the lower terms beside it.
            lower = [each for each in terms if set(each.factors) < set(term.factors)]
            coder = _Coder(term, lower, dict.fromkeys(categories))
            rowwise, inputs = calls <= _STATELESS | _REMEMBERING, {text: names[text] for text in own}
            if calls <= _STATELESS and all(map(is_number, own.values())):
                titles = [str(term)]
            else:
                columns = zip(own, values(list(inputs.values())), strict=True)
                coder, titles = coder.fitted(pl.DataFrame([series.alias(text) for text, series in columns]))
            recipe = Recipe(" + ".join(map(str, [*lower, term])) if categories else str(term), inputs, coder, rowwise)
            yield from outputs_of(recipe, dict.fromkeys(titles, pl.Float64()))


@dataclass(frozen=True, eq=False)
class _Coder:
    """Computes one term. A row that lacks one of its inputs, or has a level that the fit did not, gets nulls."""

    term: Any
    lower: Sequence[Any]
    levels: Mapping[str, np.ndarray | None]  # of each categorical input, once they are known
    spec: Any = None  # formulaic's record of what it learned

    def fitted(self, frame: pl.DataFrame) -> tuple[_Coder, list[str]]:
        """With what the term learns from these rows, and the names of its columns."""
        for series in frame.get_columns():
            if series.dtype == pl.String and series.name in self.levels and "C(" not in str(self.term):
                check_not_numbers(series.name, blank_to_null(unnamed(series)).drop_nulls().unique())
        try:
            rows = self._complete(frame)
            spec = self._matrix(rows).model_spec
        except Exception as error:  # the caller's own code, which may raise anything
            raise failure(self.term, error) from error
        levels = {text: rows[text].unique() for text in self.levels}
        titles = [spec.column_names[place] for place in spec.term_indices[self.term]]
        return replace(self, levels=levels, spec=spec), titles

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        rows = self._complete(frame)
        width = 1 if self.spec is None else len(self.spec.term_indices[self.term])
        made = np.full((width, len(frame)), np.nan)
        if len(rows):
            matrix = self._matrix(rows)
            made[:, rows.index] = np.asarray(matrix)[:, matrix.model_spec.term_indices[self.term]].T
        return by_place(map(pl.Series, made))

    def _complete(self, frame: pl.DataFrame) -> pd.DataFrame:
        """The usable rows, in types that do not depend on the kind of frame. Floats keep products from overflowing."""
        types: dict[str, Any] = {}
        columns, usable = {}, np.ones(len(frame), bool)
        for named in frame.get_columns():
            text, series = named.name, blank_to_null(unnamed(named))
            usable &= series.is_not_null().to_numpy()
            if is_text(series.dtype):
                values, types[text] = series.cast(pl.String).to_numpy(), "object"
            else:
                values = as_numbers(series).astype(float)
                whole = text in self.levels and not np.nan_to_num(values % 1).any()
                types[text] = "bool" if series.dtype == pl.Boolean else "int64" if whole else "float64"
            if (levels := self.levels.get(text)) is not None:
                usable &= pd.Series(values).isin(levels).to_numpy()
            columns[text] = values
        kept = np.flatnonzero(usable)
        return pd.DataFrame(
            {text: pd.Series(values[kept], kept).astype(types[text]) for text, values in columns.items()}
        )

    def _matrix(self, rows: pd.DataFrame) -> Any:
        formulaic = library("formulaic")
        terms = formulaic.SimpleFormula([*formulaic.Formula("1"), *self.lower, self.term])
        spec = self.spec or formulaic.ModelSpec(terms, output="numpy", na_action="ignore")
        with np.errstate(all="ignore"):  # the log of zero is refused by name later
            return spec.get_model_matrix(rows.reset_index(drop=True), context={})
