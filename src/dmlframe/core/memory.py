"""Large allocations take turns, so that threads together stay within the limit that each of them is checked against."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dmlframe.core.interrupts import PATIENCE, checkpoint

_MANY_ROWS = 500_000

_changed = threading.Condition()
_held: dict[object, float] = {}


def hand_back(rows: int) -> None:
    """After work on many rows, return what it freed to the system, where the allocator is glibc's.

    It saves what each thread has freed for that thread, so the next step's arrays would come on top.
    """
    if rows > _MANY_ROWS and sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def reserved(needed: float, limit: float) -> Iterator[None]:
    """Wait until `needed` bytes fit beside what other threads have reserved, or until they hold nothing.

    The block must not wait for other threads' work. Small needs are not worth counting.
    """
    if needed < limit / 256:
        yield
        return
    holder = object()
    try:
        with _changed:
            while not _changed.wait_for(lambda: not _held or sum(_held.values()) + needed <= limit, PATIENCE):
                checkpoint()
            _held[holder] = needed
        yield
    finally:
        with _changed:
            _held.pop(holder, None)
            _changed.notify_all()
