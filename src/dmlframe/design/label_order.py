"""Which label means "no" or "untreated", where the words themselves say so."""

from __future__ import annotations

import re
from collections.abc import Sequence

_NO_THEN_YES = (
    *(("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("0", "1"), ("off", "on")),
    *(("absent", "present"), ("negative", "positive"), ("failure", "success"), ("disabled", "enabled")),
    *(("nein", "ja"), ("non", "oui"), ("no", "si"), ("no", "sí"), ("não", "sim"), ("c", "t")),
    *(("untreated", "treated"), ("unexposed", "exposed"), ("control", "treated"), ("control", "treatment")),
)
_UNTREATED = re.compile(
    r"(?:controls?|ctrl|ctl|placebo|sham|baseline|comparison|reference|untreated|unexposed|hold ?out|held ?out|none|no"
    r"|wait(?:ing)? ?list|(?:usual|standard(?: of)?) care|(?:business|treatment) as usual|status quo"
    r"|no (?:treatment|intervention)|(?:not|non|never) (?:treated|exposed))(?: (?:group|arm|condition))?"
)
_TREATED = re.compile(r"(?:treated|treatment|treat|intervention|exposed)(?: (?:group|arm|condition))?")
_CODE = re.compile(r"^[(\[]?-?\d+\s*[.:=)\]\s-]\s*(?=[^\W\d])")  # Stata's "1. Yes"


def _words(label: str) -> str:
    """A label in lower case, without its punctuation or a leading code."""
    plain = _CODE.sub("", label.strip().lower())
    return re.sub(r"[\s_,.()]+|(?<=\w)-(?=\w)", " ", plain).strip()


def place_of_no(labels: Sequence[str]) -> int | None:
    """Which of two labels is the "no", if they are a yes and a no in any common spelling."""
    if len(labels) != 2:
        return None
    words = [_words(label) for label in labels]
    for place, (no, yes) in enumerate((words, words[::-1])):
        answers = no.split()[:1] == ["no"] and yes.split()[:1] == ["yes"]
        if (no, yes) in _NO_THEN_YES or answers or no in (f"no {yes}", f"not {yes}", f"non {yes}"):
            return place
    return None


def place_of_untreated(labels: Sequence[str]) -> int | None:
    """Which label is the untreated one, if exactly one plainly is."""
    if (place := place_of_no(labels)) is not None:
        return place
    words = [_words(label) for label in labels]
    places = [place for place, word in enumerate(words) if _UNTREATED.fullmatch(word)]
    if not places and len(words) == 2:
        places = [1 - place for place, word in enumerate(words) if _TREATED.fullmatch(word)]
    return places[0] if len(places) == 1 else None
