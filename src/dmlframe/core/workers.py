"""One budget of threads for a whole call, shared by every level of work within it."""

from __future__ import annotations

import contextvars
import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from threadpoolctl import LibController, ThreadpoolController

from dmlframe.core.errors import check_number
from dmlframe.core.interrupts import GRACE, PATIENCE, checkpoint, stoppable
from dmlframe.core.machine import cpu_quota

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    """The cores that this process may run on, as far as its container's quota pays for them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def threads_for(n_jobs: int | None) -> int:
    """The threads that a caller's `n_jobs=` stands for."""
    check_number("n_jobs", None if n_jobs == -1 else n_jobs, 1, 1024, whole=True, optional=True)
    return usable_cores() if n_jobs is None or n_jobs == -1 else int(n_jobs)


_several: weakref.WeakSet[Workers] = weakref.WeakSet()


def cores_to_spare() -> bool:
    """Whether a call that is under way may use more than one core, and has more than one."""
    return bool(_several) and usable_cores() > 1


class Workers:
    """Maps work over threads. The caller takes a share of it, so that nested calls cannot wait on each other."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        if count > 1:
            _several.add(self)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """The results in order, or the first failure, after which no item starts. Ctrl-C waits only briefly."""
        if self.count == 1 or len(items) < 2:
            results = []
            for item in items:
                checkpoint()
                results.append(function(item))
            return results
        work, offers = _Work(function, items), []
        try:
            with stoppable():
                # An offer can wait in the pool's queue until the work is done, and must not keep the results alive.
                pool, weak = _pool(self.count - 1, os.getpid()), weakref.WeakMethod(work.help)
                work.open()
                for _ in range(min(self.count, len(items)) - 1):
                    offers.append(pool.submit(lambda: (help_ := weak()) and help_()))
                work.drain()
                work.finish()
        finally:
            for offer in offers:
                offer.cancel()
            with work.changed:
                work.changed.wait_for(lambda: not work.helpers, 0 if work.outer else GRACE)
        if failures := work.failures:
            raise failures[min(failures, key=lambda index: (isinstance(failures[index], Exception), index))]
        return work.results


class cached(Generic[R]):
    """`functools.cached_property` without the lock that, before Python 3.12, all of a class's objects wait on."""

    def __init__(self, make: Callable[[Any], R]) -> None:
        self.make, self.__doc__ = make, make.__doc__

    def __get__(self, owner: Any, kind: Any = None) -> R:
        if owner is None:
            return self  # type: ignore[return-value]
        return vars(owner).setdefault(self.make.__name__, self.make(owner))  # of two threads' values, the first stays


_inside: contextvars.ContextVar[tuple[_Work, ...]] = contextvars.ContextVar("inside", default=())


class _Work:
    """The items of one `map`. They run in their caller's context, on whichever thread.

    Its caller, while it waits for the last of them, helps with the maps that they start. It helps with no others,
    which might need a lock that it holds.
    """

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function, self.items, self.left = function, items, iter(range(len(items)))
        self.results: list[Any] = [None] * len(items)
        self.failures: dict[int, BaseException] = {}
        self.outer: tuple[_Work, ...] = _inside.get()
        self.inner: set[_Work] = set()  # those that may still have items left
        self.changed: threading.Condition = self.outer[0].changed if self.outer else threading.Condition()
        self.helpers: set[int] = set()

    def open(self) -> None:
        """Let other threads take items, in the context that holds now."""
        self.context = contextvars.copy_context()
        with self.changed:
            for work in self.outer:
                work.inner.add(self)
            self.changed.notify_all()

    def help(self) -> None:
        with single_threaded_here():
            self.drain()

    def drain(self) -> None:
        self.context.copy().run(self._drain)

    def _drain(self) -> None:
        try:
            _inside.set((*self.outer, self))
            with self.changed:
                self.helpers.add(threading.get_ident())
            for index in self.left:
                try:
                    checkpoint()
                    if not self.failures:
                        self.results[index] = self.function(self.items[index])
                except BaseException as failure:
                    self.failures[index] = failure
                    if not isinstance(failure, Exception):
                        raise
        finally:
            with self.changed:
                self.helpers.discard(threading.get_ident())
                for work in self.outer:
                    work.inner.discard(self)
                self.changed.notify_all()

    def finish(self) -> None:
        """Wait for the items that are under way."""
        while True:
            with self.changed:
                while not self.changed.wait_for(lambda: self.inner or not self.helpers, PATIENCE):
                    checkpoint()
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
def _libraries(modules: int) -> tuple[list[LibController], list[LibController]]:
    """The loaded libraries whose number of threads is set for the process, and those where each thread sets its own.

    Finding them takes milliseconds, so look again only after an import.
    """
    shared: list[LibController] = []
    own: list[LibController] = []
    for library in ThreadpoolController().lib_controllers:
        by_thread = library.internal_api in ("mkl", "openmp") and library.prefix != "vcomp"
        (own if by_thread or getattr(library, "threading_layer", None) == "openmp" else shared).append(library)
    return shared, own


@contextmanager
def single_threaded_here() -> Iterator[None]:
    """The part of `single_threaded_blas` that every thread must do for itself."""
    before = [(library, library.num_threads) for library in _libraries(len(sys.modules))[1]]
    try:
        for library, _ in before:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in before:
            library.set_num_threads(count)


_lock = threading.Lock()
_users: set[object] = set()
_before: dict[str, tuple[LibController, int]] = {}
_NO_LIBRARIES = ThreadpoolController().select(user_api=[])


def _set_for_the_process(library: LibController, count: int) -> None:
    # threadpoolctl obeys only the thread that last set OpenBLAS's threads, until that leaves a block like this one.
    with _NO_LIBRARIES.limit():
        library.set_num_threads(count)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold BLAS and OpenMP to one thread, since ours are the whole budget. The last of overlapping calls lifts this."""
    user = object()
    try:
        with _lock:
            _users.add(user)
            for library in _libraries(len(sys.modules))[0]:
                if library.filepath not in _before:
                    _before[library.filepath] = library, library.num_threads
                    _set_for_the_process(library, 1)
        with single_threaded_here():
            yield
    finally:
        with _lock:
            _users.discard(user)
            while _before and not _users:
                _set_for_the_process(*_before.popitem()[1])
