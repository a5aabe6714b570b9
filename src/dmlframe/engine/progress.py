"""A progress bar that appears only once the work has proved slow."""

from __future__ import annotations

import sys
import threading
import time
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

    def tick(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            if self._bar is None and time.monotonic() >= self._due:
                from tqdm import tqdm

                layout = "dmlframe: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
                self._bar = tqdm(
                    total=self._total, initial=min(self._done, self._total), bar_format=layout, leave=False
                )
            elif self._bar is not None:
                self._bar.update(min(self._done, self._total) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
