"""The warnings of other libraries' learners, held back so that each is given once and not once for each fold.

Python keeps one list of filters for all threads. Ours matches only in the context of a recording, and is in the list
only while such a learner runs.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple


class Caught(NamedTuple):
    message: str
    category: type[Warning]
    filename: str
    lineno: int


_caught: ContextVar[list[Caught] | None] = ContextVar("caught", default=None)


@contextmanager
def recorded_warnings() -> Iterator[list[Caught]]:
    """A list of what `holding_warnings` catches in this block, and in the threads that work for it."""
    token = _caught.set(caught := list[Caught]())
    try:
        yield caught
    finally:
        _caught.reset(token)


def record(caught: Iterable[Caught]) -> None:
    """Add to the current recording what was caught elsewhere, as on another machine."""
    current = _caught.get()
    assert current is not None
    current.extend(caught)


class _MatchesWhileRecording(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _caught.get() is not None


class _Recorded(Warning, metaclass=_MatchesWhileRecording):
    """As a filter's category: every warning of a thread that records, and none of any other."""


def _show(otherwise: Callable[..., None], message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
    if _caught.get() is None:
        otherwise(message, category, filename, lineno, *rest)
    else:
        record([Caught(str(message), category, filename, lineno)])


_lock = threading.Lock()
_users: set[object] = set()
_filters = ExitStack()


@contextmanager
def holding_warnings() -> Iterator[None]:
    """Catch this context's warnings, if it records. The last of overlapping blocks puts the filters back.

    That also undoes what scikit-learn leaves behind when its own `catch_warnings` blocks overlap in our threads.
    """
    user = object()
    try:
        with _lock:
            if not _users:
                _filters.enter_context(warnings.catch_warnings(action="always", category=_Recorded))
                warnings.showwarning = partial(_show, warnings.showwarning)
            _users.add(user)
        yield
    finally:
        with _lock:
            _users.discard(user)
            if not _users:
                _filters.close()
