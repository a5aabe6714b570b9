"""Heavy libraries, imported only when they are used."""

from __future__ import annotations

import functools
import importlib
import random
import threading
from typing import Any

_lock = threading.Lock()


@functools.cache
def library(name: str) -> Any:
    """The module. Some draw from `random` as they load, and a fit must leave that as it was."""
    with _lock:
        state = random.getstate()
        try:
            module = importlib.import_module(name)
        except OSError as error:
            raise ImportError(
                f"{name} could not load ({error}). LightGBM needs the system's OpenMP library: "
                "`apt install libgomp1` on a minimal Linux, or `brew install libomp` on macOS."
            ) from error
        random.setstate(state)
    return module
