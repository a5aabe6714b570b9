"""Warnings that arise within a fit, held back so that each is given once."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_recording = ExitStack()
_recording_lock = threading.Lock()
_records: dict[object, list[warnings.WarningMessage]] = {}


def _record(*arguments: Any) -> None:
    for caught in list(_records.values()):
        caught.append(warnings.WarningMessage(*arguments))


@contextmanager
def recorded_warnings(wanted: bool) -> Iterator[list[warnings.WarningMessage]]:
    """Hold back the warnings of other libraries' learners. The filters are global, so overlapping calls share them."""
    caught: list[warnings.WarningMessage] = []
    if not wanted:
        yield caught
        return
    with _recording_lock:
        if not _records:
            _recording.enter_context(warnings.catch_warnings(action="always"))
            warnings.showwarning = _record  # type: ignore[assignment]
        _records[token := object()] = caught
    try:
        yield caught
    finally:
        with _recording_lock:
            del _records[token]
            if not _records:
                _recording.close()
