"""A tidy frame of any kind, read into labels and numbers. Nothing after this knows a column's name or type."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.exceptions import DuplicateError

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.errors import DMLError, unknown
from dmlframe.design.roles import as_list
from dmlframe.estimands.base import NAMED
from dmlframe.report.shrunk import with_shrunk_rows
from dmlframe.sources import is_dask, is_narwhals

EFFECT = ("term", "contrast")
ESTIMATOR = ("method", "learner")
_LABELS = (*EFFECT, *ESTIMATOR, "outcome", "estimand")
_NUMBERS = (
    *("estimate", "std_error", "conf_low", "conf_high", "band_low", "band_high"),
    *("statistic", "p_value", "p_adjusted", "p_equal", "n_obs"),
)
_ALWAYS_KEYS = ("coefficient", "quantile", "dose", "cohort", "period", "event_time")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]+")
_SCALE = re.compile(r"scale='\w+'|denominator=[^,]+(?=[,)])|^log_odds")  # in an estimand's label
ROW = "(row)"  # the key that tells rows apart when no column does
MISSING = "(missing)"
PER_UNIT = "per unit"  # the contrast of a numeric treatment with a few values

Labels = Mapping[Any, str]


@dataclass(frozen=True, eq=False)
class Estimates:
    height: int
    keys: tuple[Hashable, ...]  # the columns that say what a row is; together they tell every row apart
    columns: Mapping[Hashable, Sequence[Any]]  # null is None
    renamed: Labels

    @property
    def groups(self) -> list[Hashable]:
        """The keys that are the caller's own columns."""
        return [key for key in self.keys if key not in _LABELS]

    def numbers(self, name: str) -> Floats:
        """A column as floats, with NaN for a null, and throughout for a column that was dropped."""
        try:
            return np.array(self.columns.get(name, [None] * self.height), float)
        except (TypeError, ValueError):
            raise DMLError(
                f"Column {name!r} must hold numbers. Format them after the chart or table is made."
            ) from None

    @property
    def notes(self) -> list[str]:
        return [printable(note or "") for note in self.columns.get("note", [None] * self.height)]

    @property
    def weak(self) -> Mask:
        """The rows with an Anderson-Rubin interval, whose standard error would mislead."""
        return np.array([kind == "anderson_rubin" for kind in self.columns.get("interval", [None] * self.height)])

    @property
    def shrunk(self) -> Mask:
        """The rows of empirical Bayes estimates, which have an interval and no standard error."""
        return np.array([kind == "shrunk" for kind in self.columns.get("interval", [None] * self.height)])

    @property
    def bare(self) -> Mask:
        """The rows with an estimate but neither a standard error nor an interval, in a frame with columns for them."""
        names = [name for name in ("std_error", "conf_low", "conf_high") if name in self.columns]
        if not names:
            return np.zeros(self.height, bool)
        lacking = np.isnan([self.numbers(name) for name in names]).all(axis=0)
        return ~np.isnan(self.numbers("estimate")) & lacking & ~self.reference

    @property
    def reference(self) -> Mask:
        """The rows of a DiD's reference period, which are zero by construction."""
        labels = self.columns.get("estimand", ["did" if "event_time" in self.columns else None] * self.height)
        lacking = np.isnan(self.numbers("std_error")) & np.isnan(self.numbers("conf_low"))
        return np.array([str(each).startswith("did") for each in labels]) & lacking & (self.numbers("estimate") == 0)

    @property
    def scales(self) -> list[str]:
        """Text that is equal for the rows whose estimands share their units, such as all the lifts."""
        labels = self.columns.get("estimand", [None] * self.height)
        return [" ".join(_SCALE.findall(str(label))) for label in labels]

    @property
    def lifts(self) -> list[bool]:
        """The rows that are read as percentages."""
        return [scale.startswith("scale='lift'") for scale in self.scales]

    @property
    def no_effect(self) -> Floats:
        """What each row would be if the treatment did nothing: 1 for a ratio, and otherwise 0."""
        return np.array([bool(re.match(r"scale='\w*ratio'", scale)) for scale in self.scales], float)

    @property
    def p_values(self) -> Floats:
        return self.numbers("p_adjusted" if "p_adjusted" in self.columns else "p_value")

    def texts(self, name: Hashable) -> list[str]:
        """A column as text. A null is a group of its own, but in a label such as `learner` it means none."""
        if name not in self.columns:
            return [""] * self.height
        texts = _texts(self.columns[name], "" if name in (*_LABELS, "quantile") else MISSING)
        usual = {text: _estimand_title(text) for text in set(texts)} if name == "estimand" else {}
        if usual and "versus" in self.columns and "share_treated" in self.columns:  # the rows of `Policy.tidy`
            usual = dict.fromkeys(texts, "Gain of the policy")
        return texts if name == ROW else [self.renamed.get(text, usual.get(text, text)) for text in texts]

    def joined(self, names: Iterable[Hashable], named: bool = False) -> list[str]:
        """One label for each row. With `named`, a group's value follows the name of its column."""
        parts = [
            [f"{self.title([name])} = {text}" for text in self.texts(name)]
            if named and name not in _LABELS
            else self.texts(name)
            for name in names
        ]
        return [", ".join(filter(None, row)) for row in zip([""] * self.height, *parts, strict=True)]

    def title(self, names: Iterable[Hashable]) -> str:
        return ", ".join(
            self.renamed.get(text := printable(name), text.capitalize() if name in _LABELS else text) for name in names
        )

    def count(self, names: Iterable[Hashable]) -> int:
        """The number of distinct combinations."""
        return len(set(zip([""] * self.height, *map(self.texts, names), strict=True)))

    def crossed(self, first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
        """Whether most pairs of their values occur, so that a grid of one against the other is not mostly blank."""
        return self.count([*first, *second]) > 0.7 * self.count(first) * self.count(second)

    def varying(self, names: Iterable[Hashable]) -> list[Hashable]:
        return [name for name in names if self.count([name]) > 1]

    def constant(self, name: Hashable) -> str:
        """The one label of a column, or nothing if it has several."""
        return self.texts(name)[0] if self.count([name]) == 1 else ""

    def shared(self, names: Iterable[Hashable]) -> str:
        """What every row has in common, among `names`."""
        return " ".join(
            f"{'Treatment' if name == 'term' else self.title([name])}: {text}."
            for name in names
            if (text := self.constant(name))
        )

    def chosen(self, option: str, given: Any) -> list[Hashable] | None:
        if given is None:
            return None
        for name in (names := as_list(given)):
            if not isinstance(name, Hashable) or name not in self.columns:
                raise unknown(f"column in {option}=:", name, list(self.columns))
        return list(names)


def _estimand_title(label: str) -> str:
    """A label with the estimand's title in place of its name: "ate(scale='lift')" is "ATE as lift"."""
    name, _, options = label.partition("(")
    if name not in NAMED:
        return label
    words = ""
    if scale := re.match(r"scale='(\w+)'(, )?", options):
        words, options = f" as {scale[1].replace('_', ' ')}", options[scale.end() :]
    if denominator := re.match(r"denominator='([^']*)'(, )?", options):
        words, options = f"{words} per {denominator[1]}", options[denominator.end() :]
    return NAMED[name].title + words + (f"({options}" if options[:-1] else "")


def printable(value: object) -> str:
    """Text without control characters, which are not valid in SVG, or line breaks, which end a row of LaTeX."""
    return _UNPRINTABLE.sub(" ", str(value))


def _texts(values: Sequence[Any], null: str) -> list[str]:
    present = [value for value in values if value is not None]
    show: Any = printable
    if all(isinstance(value, dt.datetime) and value.time() == dt.time() for value in present):
        show = lambda value: value.date().isoformat()  # noqa: E731
    elif all(isinstance(value, float) for value in present):
        brief = len({f"{value:.7g}" for value in present}) == len(set(present))
        show = "{:.7g}".format if brief and all(abs(value) < 1e7 for value in present) else "{:.16g}".format
    return [null if value is None else show(value) for value in values]


def read(frame: Any, labels: Labels | None = None, needs: str = "estimate", bounds: bool = False) -> Estimates:
    """Read a tidy frame of any kind. With `bounds`, it may be the result of `sensitivity`."""
    columns = with_shrunk_rows(_columns(frame, needs))
    height = len(columns[needs])
    if not height:
        raise DMLError("The result has no rows, so there is nothing to show. Check the filter before this step.")
    if labels is not None and not isinstance(labels, Mapping):
        raise DMLError(f"labels= takes a dict of old text to new, not a {type(labels).__name__}.")
    renamed = {printable(old): printable(new) for old, new in (labels or {}).items()}
    if not bounds and "bound_low" in columns and "conf_low" in columns:
        raise DMLError(
            "This is a table of sensitivity bounds, whose limits would read as confidence intervals of the estimate. "
            "Use plot_sensitivity(), or dmlframe.table(frame)."
        )
    names = list(columns)
    own = [name for name in names if name not in (*_LABELS, *_NUMBERS, "note", "interval")]
    first = min(place for place, name in enumerate(names) if name not in own)
    keys = [name for name in names if name in _LABELS or name in names[:first] or name in _ALWAYS_KEYS]
    # A column that came later may be a key or a joined measurement. It counts only if it tells rows apart.
    later = sorted((name for name in own if name not in keys), key=lambda name: float in map(type, columns[name]))
    columns[ROW] = list(range(1, height + 1))
    probe = Estimates(height, (), columns, renamed)
    distinct = probe.count(keys)
    for name in (*later, ROW):
        if distinct < height and (more := probe.count([*keys, name])) > distinct:
            keys, distinct = [*keys, name], more
    return Estimates(height, tuple(keys), columns, renamed)


def _columns(frame: Any, needs: str) -> dict[Hashable, Sequence[Any]]:
    frame = frame.to_native() if is_narwhals(frame) else frame
    dask = is_dask(frame)  # narwhals is given the pandas frames inside
    try:
        wrapped = nw.from_native(pd.DataFrame(columns=frame.columns) if dask else frame, pass_through=True)
    except DuplicateError:
        raise DMLError("The result has two columns of one name. Drop or rename one.") from None
    if not isinstance(wrapped, (nw.DataFrame, nw.LazyFrame)):
        hint = " Call .tidy() on it first." if hasattr(frame, "tidy") else ""
        raise DMLError(f"Expected a tidy result as a data frame, not {type(frame).__name__}.{hint}")
    # Checked before collecting, since a frame without it is likely to be the data, of any size.
    if needs not in (wrapped.columns if isinstance(wrapped, nw.DataFrame) else wrapped.collect_schema().names()):
        raise DMLError(f"This frame has no {needs!r} column. Pass a tidy result, such as that of fit().")
    if dask:
        wrapped = nw.from_native(frame.compute())
    table = wrapped.collect() if isinstance(wrapped, nw.LazyFrame) else wrapped
    return {name: _values(table.get_column(name)) for name in table.columns}


def _values(series: Any) -> list[Any]:
    pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
    return [None if null or (isinstance(value, float) and value != value) else value for value, null in pairs]


def distinct(texts: Iterable[Any]) -> list[Any]:
    """The distinct values, in the order of their first rows."""
    return list(dict.fromkeys(texts))
