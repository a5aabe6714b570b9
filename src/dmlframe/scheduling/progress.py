"""A progress bar that appears only once the work has proved slow."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_PATIENCE = 2.0  # seconds


class Progress:
    def __init__(self, total: float, wanted: bool | None) -> None:
        if wanted is None:
            watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            self._due = time.monotonic() + _PATIENCE if watched else float("inf")
        else:
            self._due = 0.0 if wanted else float("inf")
        self._total, self._done, self._lock = total, 0.0, threading.Lock()
        self._bar: Any = None
        self._passes = 0

    def of_share(self, size: float) -> Callable[[float], None]:
        """Ticks for a part of the work, which add up to one."""
        return lambda amount: self.tick(amount * size)

    def next_pass(self) -> None:
        """A stream's passes are slow and their number unknown, so they are counted beside the bar."""
        self._passes += 1
        self.tick(0)
        if self._bar is not None:
            self._bar.set_postfix_str(f"pass {self._passes}")

    def tick(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            if self._bar is None and time.monotonic() >= self._due:
                from tqdm import tqdm

                layout = "dmlframe: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
                self._bar = tqdm(
                    total=self._total, initial=min(self._done, self._total), bar_format=layout, leave=False
                )
            elif self._bar is not None:
                self._bar.update(min(self._done, self._total) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
