"""One budget of threads for a whole call, shared by every level of work within it."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Maps work over threads. The caller takes a share of it, so that nested calls cannot wait on each other."""

    def __init__(self, count: int = 1) -> None:
        self.count = count

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """The results in order. After a failure or Ctrl-C no item starts, and the first failure is raised."""
        if self.count == 1 or len(items) < 2:
            return [function(item) for item in items]
        results: list[Any] = [None] * len(items)
        failures: dict[int, BaseException] = {}
        queue = iter(range(len(items)))

        def drain() -> None:
            for index in queue:
                try:
                    if not failures:
                        results[index] = function(items[index])
                except BaseException as failure:
                    failures[index] = failure

        # A cancelled helper waits in the pool's queue until a thread is free, and must not keep the results alive.
        helpers: list[Future[None]] = []
        weak: Any = weakref.ref(drain)
        try:
            pool = _pool(self.count - 1, os.getpid())
            helpers.extend(pool.submit(lambda: weak()()) for _ in range(min(self.count, len(items)) - 1))
            drain()
        finally:
            for _ in queue:
                pass
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        if failures:
            raise failures[min(failures, key=lambda index: (isinstance(failures[index], Exception), index))]
        return results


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
    """A context for an outside learner. OpenMP's limit belongs to the thread that sets it."""
    return _libraries(len(sys.modules)).select(user_api="openmp").limit(limits=1)
