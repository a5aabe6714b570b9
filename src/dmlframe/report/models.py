"""Tidy results as models for maketables, to stand beside those of pyfixest and statsmodels."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from dmlframe.report.estimates import EFFECT, ESTIMATOR, PER_UNIT, read
from dmlframe.report.extras import optional
from dmlframe.report.formats import as_latex

if TYPE_CHECKING:
    from maketables import ETable

_COLUMNS = {"b": "estimate", "se": "std_error", "t": "statistic", "ci95l": "conf_low", "ci95u": "conf_high"}


@dataclass(frozen=True, eq=False)
class Model:
    """One column of a table, in maketables' plug-in format."""

    coefficients: pd.DataFrame
    outcome: str
    facts: dict[str, Any]
    names: dict[str, str]  # of the terms whose keys had to differ from them

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        return self.coefficients

    @property
    def __maketables_depvar__(self) -> str:
        return self.outcome

    @property
    def __maketables_var_labels__(self) -> dict[str, str]:
        return self.names

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return list(self.facts)

    def __maketables_stat__(self, key: str) -> Any:
        return self.facts.get(key)


def to_models(frame: Any) -> list[Model]:
    """A tidy result as a list for `maketables.ETable`: a model for each group, outcome, method, learner and estimand.

    `maketables.ETable` writes names into LaTeX as they are. `dmlframe.etable` escapes them.
    """
    estimates = read(frame)
    if "contrast" in estimates.columns:  # any model's slope is per unit, and rows line up across models by their names
        contrasts = [None if each == PER_UNIT else each for each in estimates.columns["contrast"]]
        estimates = replace(estimates, columns={**estimates.columns, "contrast": contrasts})
    rows = [key for key in (*EFFECT, "coefficient") if key in estimates.keys]
    facts = {f"By {estimates.title([key])}": estimates.texts(key) for key in estimates.groups if key not in rows}
    facts |= {estimates.title([key]): estimates.texts(key) for key in (*ESTIMATOR, "estimand")}
    terms, outcomes = [term or "Effect" for term in estimates.joined(rows)], estimates.texts("outcome")
    # maketables would rewrite "a:b" as an interaction, and "a[b]" as the level of a category.
    keys = [quote(term) if any(each in term for each in (":", "[", "C(")) else term for term in terms]
    numbers = {short: estimates.numbers(name) for short, name in _COLUMNS.items()} | {"p": estimates.p_values}
    counts, weak, members = estimates.numbers("n_obs"), estimates.weak, defaultdict(list)
    for i, model in enumerate(zip(outcomes, *facts.values(), strict=True)):
        members[model].append(i)

    def model_of(own: list[int]) -> Model:
        sizes = [int(size) for size in np.unique(counts[own]) if not np.isnan(size)]
        found: dict[str, Any] = {"N": sizes[0] if len(sizes) == 1 else sizes and f"{sizes[0]:,} to {sizes[-1]:,}"}
        found |= {name: texts[own[0]] for name, texts in facts.items()}
        found["p-values"] = "adjusted" if "p_adjusted" in estimates.columns else ""
        found["Weak instruments"] = "; ".join(
            f"{terms[i]}: [{numbers['ci95l'][i]:.3g}, {numbers['ci95u'][i]:.3g}]" for i in own if weak[i]
        )
        index = pd.Index([keys[i] for i in own], name="Coefficient")
        return Model(
            pd.DataFrame({name: values[own] for name, values in numbers.items()}, index),
            outcomes[own[0]],
            {name: value or None for name, value in found.items() if value or any(facts.get(name, ()))},
            {keys[i]: terms[i] for i in own if keys[i] != terms[i]},
        )

    return [model_of(own) for own in members.values()]


def etable(models: Any, **options: Any) -> ETable:
    """A `maketables.ETable` of tidy results and other models, whose text stays text. It needs `dmlframe[table]`.

    Args:
        models: A list of tidy results and of any models that maketables knows, such as pyfixest's and statsmodels'.
        options: Those of `maketables.ETable`.
    """
    kind = _escaping_table(optional("maketables").ETable)
    columns: list[Any] = []
    for model in models if isinstance(models, (list, tuple)) else [models]:
        is_frame = any(hasattr(type(model), name) for name in ("columns", "collect_schema"))
        columns += to_models(model) if is_frame else [model]
    if (labels := options.get("labels")) is not None:  # they replace the models' own
        names = {key: name for model in columns if isinstance(model, Model) for key, name in model.names.items()}
        options["labels"] = {**labels, **{key: labels.get(name, name) for key, name in names.items()}}
    return kind(columns, **options)


@cache
def _escaping_table(base: Any) -> Any:
    def escape(value: Any) -> Any:
        return as_latex(value) if isinstance(value, str) else value

    def part_braces(value: Any) -> Any:
        """Part double braces, which Great Tables would read as units."""
        return re.sub("{(?={)", "{\N{ZERO WIDTH SPACE}", value) if isinstance(value, str) else value

    class EscapingTable(base):
        """A table that escapes LaTeX, and braces in HTML headings, on every route to either."""

        def _output_gt(self, *args: Any, **kwargs: Any) -> Any:
            escaped = copy.copy(self)
            escaped.df, escaped.notes = self.df.rename(columns=part_braces), part_braces(self.notes)
            return base._output_gt(escaped, *args, **kwargs)

        def _output_tex(self, *args: Any, **kwargs: Any) -> str:
            escaped = copy.copy(self)
            escaped.df = self.df.astype(object).map(escape).rename(index=escape, columns=escape)
            escaped.notes, escaped.caption = escape(self.notes), escape(self.caption)
            return base._output_tex(escaped, *args, **kwargs)

    return EscapingTable
