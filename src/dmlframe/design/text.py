"""Signs that a text column was read or typed wrongly. Each check sees only the column's distinct values."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from dmlframe.design.roles import Name
from dmlframe.errors import DMLError, listed

MISSING_MARKS = ("na", "n/a", "#n/a", "nan", "null", "<na>", "#value!", "#div/0!", "#null!", ".", "-", "--", "?")

_CURRENCY = r"(?:\p{Sc}|[A-Z]{1,2}\$|USD|EUR|GBP|CHF|kr)"
_SIGN = "[-+−]?"
_DIGITS = r"(?:\d+(?:[.,'’_\s]\d+)*[.,]?|[.,]\d+)(?:[eE][-+]?\d+)?"
_NUMBER = rf"""=?['"]?\(?{_SIGN}\s*{_CURRENCY}?\s*{_SIGN}{_DIGITS}\s*(?:%|{_CURRENCY})?\)?-?['"]?"""
_QUANTITY = rf"{_SIGN}{_CURRENCY}?{_DIGITS}\s*([\p{{L}}°][\p{{L}}/²³.]*)"  # captures the unit
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\p{L}*\.?"
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?i:[ap]m|z|utc|[-+]\d\d:?\d*)?"
_DAY = (
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|(?:19|20)\d\d[-/](?:0\d|1[0-2])"
    rf"|\d{{1,2}}[-. ]+{_MONTH}[-, ]+\d{{2,4}}|{_MONTH}[- ](?:\d{{1,2}},?[- ])?(?:\d\d){{1,2}}"
)
_DATE = rf"(?:\p{{L}}+, )?(?:{_DAY})(?:[T, ]+{_CLOCK})?|{_CLOCK}"
_FEW = 12  # "1 bedroom" to "6 bedrooms" are labels; more amounts than this in one unit are measurements
_MANY = 5000  # among more labels than this, ids that differ only in case are ordinary


def missing_marks(labels: pl.Series) -> list[str]:
    """The labels that probably stand for a missing value."""
    return labels.filter(labels.str.strip_chars().str.to_lowercase().is_in(MISSING_MARKS)).to_list()


def check_not_numbers(name: Name, labels: pl.Series, may_be_labels: bool = True) -> None:
    """Refuse labels most of which spell a number or a date."""
    bare = labels.str.strip_chars()
    if not bare.str.contains(r"\d").any():
        return
    meant = len(labels) - len(missing_marks(labels))
    for kind, matches in _readings(bare):
        if 2 * matches.sum() > meant:
            # Those that no reader would take for a number come first, since they are the cause.
            examples, others = labels.filter(matches), labels.filter(~matches).head(3)
            examples = examples.gather(
                examples.cast(pl.Float64, strict=False).is_not_null().to_numpy().argsort(kind="stable")[:3]
            )
            beside = f", beside {listed(others)}" if len(others) else ""
            category = ", or to a category if these are labels" if may_be_labels else ""
            raise DMLError(
                f"Column {name!r} is text that holds {kind}s (such as {listed(examples)}{beside}), "
                f"so it was probably read wrongly upstream. Cast it to a {kind}{category}."
            )


def _readings(labels: pl.Series) -> Iterator[tuple[str, pl.Series]]:
    yield "date", labels.str.contains(f"^(?:{_DATE})$")
    yield "number", labels.str.contains(f"^(?:{_NUMBER})$")
    units = labels.str.extract(f"^{_QUANTITY}$")
    if units.count() > _FEW:
        in_one_unit = units.eq_missing(units.drop_nulls().mode().min())
        if in_one_unit.sum() > _FEW:
            yield "number", in_one_unit


def check_spelling(name: Name, labels: pl.Series, remedy: str = "rename them") -> None:
    """Refuse labels that look like one label typed in several ways."""
    visible = labels.str.normalize("NFKC").str.replace_all(r"[\x00\u200b\ufeff\u00ad]", "")
    plain = visible.str.strip_chars().str.replace_all(r"\s+", " ")
    if len(labels) <= _MANY:
        plain = plain.str.to_lowercase()
    if plain.n_unique() < len(labels):
        twins = labels.filter(plain == plain.filter(plain.is_duplicated())[0])
        raise DMLError(
            f"Column {name!r} has labels that differ only in case or spaces: {listed(twins)}. "
            f"Make them the same or, if they really differ, {remedy}."
        )
