"""Signs that a text column was read or typed wrongly. Each check sees only the column's distinct values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from dmlframe.core.errors import DMLError, listed
from dmlframe.design.roles import Name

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
_VERSION = r"\d+(?:\.\d+){2,}"
_OF_MONTH = r"(?:0?[1-9]|[12]\d|3[01])"
_DOTTED_DATE = rf"{_OF_MONTH}\.{_OF_MONTH}\.(?:\d\d){{1,2}}|(?:19|20)\d\d\.{_OF_MONTH}\.{_OF_MONTH}"
_DOTTED_THOUSANDS = r"[1-9]\d{0,2}(?:\.\d{3})+"
_FEW = 12  # "1 bedroom" to "6 bedrooms" are labels; more amounts than this in one unit are measurements
_SHOWN = 5  # columns whose values an error quotes
_MANY = 5000  # among more labels than this, ids that differ only in case are ordinary


class Misreading(NamedTuple):
    """A text column most of whose labels spell a number or a date."""

    name: Name
    kind: str
    examples: str
    may_be_labels: bool


class MisreadTextError(DMLError):
    """Some text columns hold numbers or dates."""

    def __init__(self, found: Sequence[Misreading]) -> None:
        super().__init__(_describe(found))
        self.found = tuple(found)

    def __reduce__(self) -> tuple[type, tuple[tuple[Misreading, ...]]]:
        return type(self), (self.found,)


def _describe(found: Sequence[Misreading]) -> str:
    """Name every column, with examples from the first few, and give the code that makes them categories."""
    causes = [f"Column {each.name!r} is text that holds {each.kind}s ({each.examples})" for each in found[:_SHOWN]]
    if rest := [each.name for each in found[_SHOWN:]]:
        causes.append(f"The same goes for {listed(rest, len(rest))}")
    kinds = " or a ".join(dict.fromkeys(each.kind for each in found))
    if len(found) == 1:
        message = f"{causes[0]}, so it was probably read wrongly upstream. Cast it to a {kinds}"
    else:
        message = f"{'. '.join(causes)}. They were probably read wrongly upstream. Cast each to a {kinds}"
    if not (names := [each.name for each in found if each.may_be_labels]):
        return f"{message}."
    return (
        f"{message}, or to a category if these are labels, such as zip codes or versions: "
        f"`df.cast(dict.fromkeys({names!r}, pl.Categorical))` in Polars, "
        f"`df.astype(dict.fromkeys({names!r}, 'category'))` in pandas. "
        "In a frame without categories, put a letter before each label."
    )


def missing_marks(labels: pl.Series) -> list[str]:
    """The labels that probably stand for a missing value."""
    return labels.filter(labels.str.strip_chars().str.to_lowercase().is_in(MISSING_MARKS)).to_list()


def check_not_numbers(name: Name, labels: pl.Series, may_be_labels: bool = True) -> None:
    """Refuse labels most of which spell a number or a date, unless they plainly are codes."""
    bare = labels.str.strip_chars()
    if not bare.str.contains(r"\d").any():
        return
    marks = missing_marks(labels)
    if may_be_labels and _are_codes(bare.filter(~labels.is_in(marks))):
        return
    meant = len(labels) - len(marks)
    for kind, matches in _readings(bare):
        if 2 * matches.sum() > meant:
            # Those that no reader would take for a number come first, since they are the cause.
            examples, others = labels.filter(matches), labels.filter(~matches).head(3)
            examples = examples.gather(
                examples.cast(pl.Float64, strict=False).is_not_null().to_numpy().argsort(kind="stable")[:3]
            )
            beside = f", beside {listed(others)}" if len(others) else ""
            raise MisreadTextError([Misreading(name, kind, f"such as {listed(examples)}{beside}", may_be_labels)])


def _are_codes(labels: pl.Series) -> bool:
    """Whether the labels are digits of one width with a leading zero among them, or versions such as 1.2.3."""
    digits = labels.str.extract(r"^(\d{2,})(?:-\d{4})?$")  # a zip code may have four digits more
    if not digits.has_nulls() and digits.str.len_chars().n_unique() == 1:
        return bool(digits.str.starts_with("0").any())
    versions = labels.str.contains(f"^{_VERSION}$") & ~labels.str.contains(f"^(?:{_DOTTED_DATE}|{_DOTTED_THOUSANDS})$")
    # Some versions look like dates or decimals, but a few mistyped dates do not make a column of versions.
    return 4 * versions.sum() >= len(labels)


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
