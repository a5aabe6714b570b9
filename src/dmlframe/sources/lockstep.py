"""Jobs that share their passes over a stream.

Each job is ordinary code on a thread of its own. When every job is waiting, for a pass or for another job, the thread
that started them all makes one pass that answers every question asked. Engines are therefore only ever called from the
caller's thread, which is also the one that Ctrl-C reaches.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, TypeVar

from dmlframe.core.interrupts import PATIENCE, stoppable
from dmlframe.sources.tally import Failed

T = TypeVar("T")
R = TypeVar("R")
Answer = Callable[[list[Any]], list[Any]]  # one pass: for each question, its answer or `Failed`

_MOST_THREADS = 128  # for one list of jobs
_current = threading.local()


class _Stopped(BaseException):
    """Unwinds a job after a pass has failed or was interrupted."""


class _Waiter:
    """A thread about to wait. Whoever wakes it counts it as busy first, so that no pass starts in between."""

    def __init__(self) -> None:
        self.crew: _Crew | None = getattr(_current, "crew", None)
        self.value: Any = None
        self._woken = threading.Event()

    def wait(self) -> Any:
        if self.crew is not None:
            self.crew.count(-1)
            self.crew.cores.release()
        self._woken.wait()
        if self.crew is not None:
            self.crew.cores.acquire()
        return self.value

    def wake(self, value: Any = None) -> None:
        if self._woken.is_set():
            return
        if self.crew is not None:
            self.crew.count(1)
        self.value = value
        self._woken.set()


class _Crew:
    """The threads under one outermost `each`."""

    def __init__(self, cores: int) -> None:
        self.cores = threading.Semaphore(cores)
        self.stopped = False
        self.questions: list[tuple[Any, _Waiter]] = []
        self.threads: list[threading.Thread] = []
        self._busy = 0
        self._changed = threading.Condition()

    def count(self, change: int) -> None:
        with self._changed:
            self._busy += change
            if not self._busy:
                self._changed.notify()

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            _current.crew = self
            try:
                with self.cores:
                    work()
            finally:
                self.count(-1)

        thread = threading.Thread(target=copy_context().run, args=[run], name="dmlframe-job", daemon=True)
        self.count(1)
        try:
            thread.start()
        except RuntimeError:
            self.count(-1)
            raise
        self.threads.append(thread)

    def serve(self, answer: Answer) -> None:
        """Answer questions until there are none. They stay listed until answered, in case the pass is interrupted."""
        while True:
            with self._changed:
                while self._busy:
                    self._changed.wait(PATIENCE)
            if not self.questions:
                break
            asked = list(self.questions)
            answers = answer([question for question, _ in asked])
            for (_, waiter), value in zip(asked, answers, strict=True):
                waiter.wake(value)
            del self.questions[: len(asked)]
        for thread in self.threads:
            thread.join()

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Called by a job, which takes a share of the items. After a failure no item starts."""
        results: list[Any] = [None] * len(items)
        failures: dict[int, BaseException] = {}
        queue, finished = iter(range(len(items))), []

        def drain(done: Lock | None = None) -> None:
            for index in queue:
                try:
                    if self.stopped:
                        raise _Stopped
                    if not failures:
                        results[index] = function(items[index])
                except BaseException as failure:
                    failures[index] = failure
            if done is not None:
                done.__exit__()

        for _ in range(min(len(items), _MOST_THREADS) - 1):
            done = Lock().__enter__()
            try:
                self.start(lambda done=done: drain(done))  # type: ignore[misc]
            except RuntimeError:  # the system has no more threads, so these jobs share fewer passes
                break
            finished.append(done)
        drain()
        for done in finished:
            done.__enter__()
        if failures:
            raise failures[min(failures)]
        return results


class Lock:
    """A lock whose waiting jobs count as idle."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._held = False
        self._queue: deque[_Waiter] = deque()

    def __enter__(self) -> Lock:
        with self._guard:
            if not self._held:
                self._held = True
                return self
            self._queue.append(waiter := _Waiter())
        waiter.wait()
        return self

    def __exit__(self, *_: object) -> None:
        with self._guard:
            if self._queue:
                self._queue.popleft().wake()
            else:
                self._held = False


def ask(question: Any, answer: Answer) -> Any:
    """The answer to one question: from the next shared pass in a job, and from a pass of its own elsewhere."""
    waiter = _Waiter()
    if waiter.crew is None:
        (value,) = answer([question])
    else:
        waiter.crew.questions.append((question, waiter))
        value = waiter.wait()
        if waiter.crew.stopped:
            raise _Stopped
    if isinstance(value, Failed):
        raise value.error
    return value


def each(function: Callable[[T], R], items: Sequence[T], answer: Answer, cores: int) -> list[R]:
    """The results in order, with at most `cores` jobs computing at once. No thread outlives the call."""
    if len(items) < 2:
        return [function(item) for item in items]
    if (outer := getattr(_current, "crew", None)) is not None:
        return outer.each(function, items)
    crew, outcome = _Crew(cores), list[Any]()

    def lead() -> None:
        try:
            outcome.append(crew.each(function, items))
        except BaseException as failure:
            outcome.append(failure)

    try:
        with stoppable():
            crew.start(lead)
            crew.serve(answer)
    except BaseException:
        crew.stopped = True
        crew.serve(lambda questions: [None] * len(questions))
        raise
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0]
