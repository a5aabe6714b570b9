"""A progress bar that appears only once the work has proved slow."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

_PATIENCE = 2.0  # seconds
_REDRAW = 0.1  # seconds
_WIDTH = 30


class Progress:
    def __init__(self, total: float, wanted: bool | None) -> None:
        self._start = time.monotonic()
        if wanted is None:
            watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            self._due = self._start + _PATIENCE if watched else float("inf")
        else:
            self._due = 0.0 if wanted else float("inf")
        self._total, self._done, self._lock = total, 0.0, threading.Lock()
        self._passes, self._shown = 0, 0

    def of_share(self, size: float) -> Callable[[float], None]:
        """Ticks for a part of the work, which add up to one."""
        return lambda amount: self.tick(amount * size)

    def next_pass(self) -> None:
        """Count a stream's pass beside the bar, since passes are slow and their number unknown."""
        self._passes += 1
        self.tick(0)

    def tick(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            if (now := time.monotonic()) < self._due:
                return
            self._due, share, spent = now + _REDRAW, min(self._done / (self._total or 1), 1), now - self._start
            left = f", {spent * (1 - share) / share:.0f} s left" if share else ""
            passes = f", pass {self._passes}" if self._passes else ""
            line = f"dmlframe: {share:4.0%}|{'#' * int(share * _WIDTH):{_WIDTH}}| {spent:.0f} s{left}{passes}"
            self._shown = max(self._shown, len(line))
            print(f"\r{line:{self._shown}}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Wipe the bar. Work that goes on after Ctrl-C draws no more."""
        with self._lock:
            self._due = float("inf")
            if self._shown:
                print(f"\r{'':{self._shown}}\r", end="", file=sys.stderr, flush=True)
