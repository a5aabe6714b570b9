"""The errors and warnings that users see."""

from __future__ import annotations

import difflib
import math
import numbers
import warnings
from collections.abc import Collection, Iterable
from inspect import currentframe
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parents[1])


class DMLError(ValueError):
    """The data or the options do not allow an estimate. The message names the cause."""


class InapplicableError(DMLError):
    """One method cannot run on these rows, though others in the same call can."""


class DMLWarning(UserWarning):
    """There is an answer, but something about it needs attention."""


def warn(message: str, category: type[Warning] = DMLWarning) -> None:
    """Warn at the caller's own line, however deep in the package we are."""
    frame, level = currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listed(names: Iterable[object], most: int = 8) -> str:
    """Quote the first few names and count the rest."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def unknown(what: str, name: object, known: Collection[object]) -> DMLError:
    """An error for a name that is not among `known`, with the nearest one that is."""
    by_text = {str(option).lower().strip(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower().strip(), by_text, n=1)
    others = f"Choose from {listed(known, 20)}." if by_text else "There are none to choose from."
    hint = f"Did you mean {by_text[nearest[0]]!r}?" if nearest else others
    return DMLError(f"Unknown {what} {name!r}. {hint}")


def one_of(what: str, value: object, known: Collection[str]) -> str:
    """`value`, if it is one of the `known` names."""
    if not isinstance(value, str) or value not in known:
        raise unknown(what, value, known)
    return value


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, whole: bool = False, optional: bool = False
) -> None:
    """`value` must be a number from `low` to `high`, or None if it is optional."""
    if value is None and optional:
        return
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high or value == math.inf:  # type: ignore[operator]
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise DMLError(f"{name}= must be {'a whole number' if whole else 'a number'} {span}, not {value!r}.")


def check_free(names: Iterable[str], taken: Iterable[object]) -> None:
    """Refuse to add columns that the frame has already."""
    existing = set(taken)
    if clashes := [name for name in names if name in existing]:
        raise DMLError(f"The frame already has {listed(clashes)}, which would be overwritten. Drop or rename it first.")


def check_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise DMLError(f"{name}= must be True or False, not {value!r}.")
