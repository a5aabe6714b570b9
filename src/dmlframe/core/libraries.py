"""Other libraries: importing the heavy ones only when they are used, and calling their learners."""

from __future__ import annotations

import functools
import importlib
import random
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from dmlframe.core.interrupts import GRACE, aside
from dmlframe.core.recording import holding_warnings
from dmlframe.core.workers import single_threaded_blas, single_threaded_here

R = TypeVar("R")

_lock = threading.Lock()


@functools.cache
def library(name: str) -> Any:
    """The module, imported by one thread at a time."""
    with _lock:
        state, loaded = random.getstate(), "rich.style" in sys.modules
        module = importlib.import_module(name)
        # scikit-learn imports rich, which draws one number. That is taken back, unless another thread has drawn too.
        after_one = random.Random()
        after_one.setstate(state)
        after_one.getrandbits(1)
        if not loaded and "rich.style" in sys.modules and random.getstate() == after_one.getstate():
            random.setstate(state)
    return module


def guarded(work: Callable[[], R]) -> R:
    """Run another library's learner: on one thread, with its warnings held back, and where Ctrl-C can leave it."""
    with single_threaded_blas(), holding_warnings():
        return aside(single_threaded_here()(work), GRACE / 4)
