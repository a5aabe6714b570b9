"""One budget of threads for a whole call, shared by every level of work within it."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from dmlframe.core.errors import check_number

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(n_jobs: int | None) -> int:
    """The threads that a caller's `n_jobs=` stands for."""
    check_number("n_jobs", None if n_jobs == -1 else n_jobs, 1, 1024, whole=True, optional=True)
    return usable_cores() if n_jobs is None or n_jobs == -1 else int(n_jobs)


class Workers:
    """Maps work over threads. The caller takes a share of it, so that nested calls cannot wait on each other."""

    def __init__(self, count: int = 1) -> None:
        self.count = count

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """The results in order. After a failure or Ctrl-C no item starts, and the first failure is raised."""
        if self.count == 1 or len(items) < 2:
            return [function(item) for item in items]
        work = _Work(function, items)
        # An offer can wait in the pool's queue until the work is done, and must not keep the results alive.
        offers, weak = [], weakref.WeakMethod(work.drain)
        try:
            pool = _pool(self.count - 1, os.getpid())
            for _ in range(min(self.count, len(items)) - 1):
                offers.append(pool.submit(lambda: (drain := weak()) and drain()))
            work.drain()
        finally:
            for offer in offers:
                offer.cancel()
            work.finish()
        if failures := work.failures:
            raise failures[min(failures, key=lambda index: (isinstance(failures[index], Exception), index))]
        return work.results


_thread = threading.local()


class _Work:
    """The items of one `map`.

    Its caller, while it waits for the last of them, helps with the maps that they start. It helps with no others,
    which might need a lock that it holds.
    """

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function, self.items, self.left = function, items, iter(range(len(items)))
        self.results: list[Any] = [None] * len(items)
        self.failures: dict[int, BaseException] = {}
        self.outer: tuple[_Work, ...] = getattr(_thread, "inside", ())
        self.inner: set[_Work] = set()  # those that may still have items left
        self.changed: threading.Condition = self.outer[0].changed if self.outer else threading.Condition()
        self.helpers: set[int] = set()
        with self.changed:
            for work in self.outer:
                work.inner.add(self)
            self.changed.notify_all()

    def drain(self) -> None:
        before = getattr(_thread, "inside", ())
        try:
            _thread.inside = (*self.outer, self)
            with self.changed:
                self.helpers.add(threading.get_ident())
            for index in self.left:
                try:
                    if not self.failures:
                        self.results[index] = self.function(self.items[index])
                except BaseException as failure:
                    self.failures[index] = failure
        finally:
            _thread.inside = before
            with self.changed:
                self.helpers.discard(threading.get_ident())
                for work in self.outer:
                    work.inner.discard(self)
                self.changed.notify_all()

    def finish(self) -> None:
        """Start no more items, and wait for those under way."""
        for _ in self.left:
            pass
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.inner or not self.helpers)
                if not self.inner:
                    return
                largest = min(self.inner, key=lambda work: len(work.outer))
            largest.drain()
            del largest


SERIAL = Workers()


@functools.cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """Keyed by process, since a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(size, thread_name_prefix="dmlframe")


@functools.lru_cache(maxsize=1)
def _libraries(modules: int) -> ThreadpoolController:
    """Finding the loaded libraries takes milliseconds, so look again only after an import."""
    return ThreadpoolController()


_blas_lock = threading.Lock()
_blas_users: list[None] = []
_blas_limit = ExitStack()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Our threads are the whole budget. The limit is global, so the last of overlapping calls lifts it."""
    with _blas_lock:
        if not _blas_users:
            _blas_limit.enter_context(_libraries(len(sys.modules)).limit(limits=1, user_api="blas"))
        _blas_users.append(None)
    try:
        yield
    finally:
        with _blas_lock:
            _blas_users.pop()
            if not _blas_users:
                _blas_limit.close()


def single_threaded_openmp() -> Any:
    """A context for a scikit-learn estimator. OpenMP's limit belongs to the thread that sets it."""
    return _libraries(len(sys.modules)).select(user_api="openmp").limit(limits=1)
