"""A progress bar that appears only once the work has proved slow."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

_PATIENCE = 2.0  # seconds
_REDRAW = 0.1  # seconds
_CLOCK = 0.5  # seconds between redraws when nothing ticks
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
        self._passes, self._shown, self._ticked = 0, 0, self._start
        self._closed = threading.Event()
        # A single fit ticks only when its learners have finished, so a clock has to show that it is under way.
        self._clock = threading.Thread(target=self._keep_time, name="dmlframe-progress", daemon=True)
        if self._due < float("inf"):
            self._clock.start()

    def of_share(self, size: float) -> Callable[[float], None]:
        """Ticks for a part of the work, which add up to one."""
        return lambda amount: self.tick(amount * size)

    def next_pass(self) -> None:
        """Count a stream's pass beside the bar, since passes are slow and their number unknown."""
        self._passes += 1
        self._draw()

    def tick(self, amount: float) -> None:
        with self._lock:
            self._done, self._ticked = self._done + amount, time.monotonic()
        self._draw()

    def close(self) -> None:
        """Wipe the bar. Work that goes on after Ctrl-C draws no more."""
        self._closed.set()
        with self._lock:
            self._due = float("inf")
            if self._shown:
                print(f"\r{'':{self._shown}}\r", end="", file=sys.stderr, flush=True)
        if self._clock.is_alive():
            self._clock.join()

    def _keep_time(self) -> None:
        while not self._closed.wait(_CLOCK):
            self._draw()

    def _draw(self) -> None:
        with self._lock:
            if (now := time.monotonic()) < self._due:
                return
            self._due, line = now + _REDRAW, self._line(now)
            self._shown = max(self._shown, len(line))
            print(f"\r{line:{self._shown}}", end="", file=sys.stderr, flush=True)

    def _line(self, now: float) -> str:
        """A share is shown only while it says something: after the first part of the work, and before the last."""
        share, spent = self._done / (self._total or 1), now - self._start
        passes = f", pass {self._passes}" if self._passes else ""
        if not 0 < share < 1 - 1e-9:
            return f"dmlframe: {'finishing' if share else 'fitting'}, {spent:.0f} s{passes}"
        left = (self._ticked - self._start) / share - spent
        bar = f"{int(100 * share):3}%|{'#' * int(share * _WIDTH):{_WIDTH}}|"
        return f"dmlframe: {bar} {spent:.0f} s{f', {left:.0f} s left' if left >= 0.5 else ''}{passes}"
