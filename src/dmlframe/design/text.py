"""Signs that a text column was read or typed wrongly. Each check sees only the column's distinct values."""

from __future__ import annotations

import polars as pl

from dmlframe.design.roles import Name
from dmlframe.errors import DMLError, listed

MISSING_MARKS = ("na", "n/a", "#n/a", "nan", "null", "<na>", "#value!", "#div/0!", "#null!", ".", "-", "--", "?")

_CURRENCY = r"(?:\p{Sc}|[A-Z]{1,2}\$|USD|EUR|GBP|CHF|kr)"
_SIGN = "[-+−]?"
_DIGITS = r"(?:\d+(?:[.,'’_\s]\d+)*[.,]?|[.,]\d+)(?:[eE][-+]?\d+)?"
_NUMBER = rf"'?\(?{_SIGN}\s*{_CURRENCY}?\s*{_SIGN}{_DIGITS}\s*(?:%|{_CURRENCY})?\)?-?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\p{L}*\.?"
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?i:[ap]m|z|utc|[-+]\d\d:?\d*)?"
_DAY = (
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|(?:19|20)\d\d[-/](?:0\d|1[0-2])"
    rf"|\d{{1,2}}[-. ]+{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}}"
)
_DATE = rf"(?:{_DAY})(?:[T, ]+{_CLOCK})?|{_CLOCK}"
_MANY = 5000  # among more labels than this, ids that differ only in case are ordinary


def missing_marks(labels: pl.Series) -> list[str]:
    """The labels that probably stand for a missing value."""
    return labels.filter(labels.str.strip_chars().str.to_lowercase().is_in(MISSING_MARKS)).to_list()


def check_not_numbers(name: Name, labels: pl.Series) -> None:
    bare = labels.str.strip_chars()
    if not bare.str.contains(r"\d").any():
        return
    meant = len(labels) - len(missing_marks(labels))
    for pattern, kind, cast in ((_DATE, "dates", "a date"), (_NUMBER, "numbers", "a number")):
        matches = bare.str.contains(f"^(?:{pattern})$")
        if 2 * matches.sum() > meant:
            others = labels.filter(~matches).head(3)
            beside = f", beside {listed(others)}" if len(others) else ""
            raise DMLError(
                f"Column {name!r} is text that holds {kind} (such as {listed(labels.filter(matches).head(3))}{beside}), "
                f"so it was probably read wrongly upstream. Cast it to {cast}, or to a category if these are labels."
            )


def check_spelling(name: Name, labels: pl.Series) -> None:
    plain = labels.str.strip_chars().str.replace_all(r"\s+", " ").str.normalize("NFKC")
    if len(labels) <= _MANY:
        plain = plain.str.to_lowercase()
    if plain.n_unique() < len(labels):
        twins = labels.filter(plain == plain.filter(plain.is_duplicated())[0])
        raise DMLError(
            f"Column {name!r} has labels that differ only in case or spaces: {listed(twins)}. "
            "Make them the same or, if they really differ, rename them."
        )
