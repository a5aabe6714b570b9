"""Columns that follow cheaply from a batch. On many rows they are made again for each pass, and not held."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from dmlframe.equations.base import Context

T = TypeVar("T")

_WORTH_HOLDING = 5_000_000  # values
_CHEAP = 16  # columns that one which is quick to make counts as


def remembered(
    make: Callable[..., T], context: Context, columns: float = _CHEAP, slow: bool = False
) -> Callable[..., T]:
    """`make`, with its results kept if together they are few enough `columns` of the context's rows.

    Otherwise each thread keeps only its last result, since a pass asks for the same one several times in a row.
    What is `slow` to make gets twice the room.
    """
    holds_all = context.design.rows * columns <= _WORTH_HOLDING * (2 if slow else 1)
    held: dict[Hashable, tuple[Any, T]] = {}

    def recall(*arguments: Hashable) -> T:
        slot = arguments if holds_all else threading.get_ident()
        if (found := held.get(slot)) is None or found[0] != arguments:
            found = held[slot] = arguments, make(*arguments)
        return found[1]

    return recall
