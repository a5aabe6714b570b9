"""Large allocations take turns, so that threads together stay within the limit that each of them is checked against."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dmlframe.core.interrupts import PATIENCE, checkpoint

_changed = threading.Condition()
_held: dict[object, float] = {}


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
