"""Ctrl-C reaches only the main thread, and only while it runs Python. Here it is passed on to the rest of a fit."""

from __future__ import annotations

import atexit
import contextvars
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

R = TypeVar("R")

PATIENCE = 0.1  # seconds; once Polars is imported, Ctrl-C no longer ends a wait that has no time limit
GRACE = 0.5  # seconds that stopped threads get to put back what they had changed, such as the warning filters
_ASIDE = "dmlframe-aside"

# For each block of `stoppable` around this code, a list that is filled when the block has failed.
_blocks: contextvars.ContextVar[tuple[list[None], ...]] = contextvars.ContextVar("stoppable", default=())


@contextmanager
def stoppable() -> Iterator[None]:
    """If this block raises, threads that run in a copy of its context stop at their next `checkpoint`."""
    failed: list[None] = []
    token = _blocks.set((*_blocks.get(), failed))
    try:
        yield
    except BaseException:
        failed.append(None)
        raise
    finally:
        _blocks.reset(token)


def checkpoint() -> None:
    """Stop here if nobody waits for this work any more. A loop that can last a second calls it in each round."""
    if any(_blocks.get()):
        raise KeyboardInterrupt


class PatientLock:
    """A lock that Ctrl-C can stop a thread from waiting for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        while not self._lock.acquire(timeout=PATIENCE):
            checkpoint()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def aside(work: Callable[[], R], grace: float = GRACE) -> R:
    """Run work that may not look up for a long time on a thread of its own, so that waiting for it can be stopped.

    Work that is stopped gets a KeyboardInterrupt, as it would on the main thread. Compiled code takes no notice of it
    until it returns, so that runs to its end in the background.
    """
    results: list[R] = []
    failures: list[BaseException] = []
    running = threading.Lock()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as failure:
            failures.append(failure)
        finally:
            running.release()

    running.acquire()
    thread = None
    try:
        with stoppable():
            thread = threading.Thread(target=contextvars.copy_context().run, args=[run], name=_ASIDE, daemon=True)
            thread.start()
            while not running.acquire(timeout=PATIENCE):
                checkpoint()
    except BaseException:
        if thread is not None and thread.ident is not None and not (results or failures):
            interrupt = ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), interrupt)
            running.acquire(timeout=grace)
        raise
    if failures:
        raise failures.pop()
    return results.pop()


@atexit.register
def _wait_for_stopped_work() -> None:
    """An orderly exit unloads libraries, which would crash code that still runs. Death by Ctrl-C unloads none."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for thread in threading.enumerate():
            while thread.name == _ASIDE and thread.is_alive():
                thread.join(PATIENCE)
