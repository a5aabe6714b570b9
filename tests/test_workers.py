"""The shared threads: order, failures, and work within work."""

import threading

import pytest

from dmlframe.core.workers import Workers


def nested(workers, depth, path=()):
    return workers.map(lambda item: nested(workers, depth - 1, (*path, item)), range(3)) if depth else path


@pytest.mark.parametrize("count", [2, 3, 8])
def test_work_within_work_gives_what_one_thread_gives(count):
    for _ in range(20):
        assert nested(Workers(count), 4) == nested(Workers(1), 4)


def on_the_other_thread(job):
    """The caller's own item ends at once, and the pool's only thread runs `job`."""
    caller, started = threading.current_thread(), threading.Barrier(2, timeout=60)

    def item(_):
        started.wait()
        return None if threading.current_thread() is caller else job()

    return next(result for result in Workers(2).map(item, [0, 1]) if result is not None)


def test_a_caller_that_waits_helps_with_the_work_it_waits_for():
    both = threading.Barrier(2, timeout=60)
    assert sorted(on_the_other_thread(lambda: Workers(2).map(lambda _: both.wait(), [0, 1]))) == [0, 1]


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_a_failure_while_helping_reaches_the_caller(kind):
    caller, both = threading.current_thread(), threading.Barrier(2, timeout=60)

    def item(_):
        both.wait()
        if threading.current_thread() is caller:
            raise kind

    with pytest.raises(kind):
        on_the_other_thread(lambda: Workers(2).map(item, [0, 1]))


@pytest.mark.parametrize("count", [2, 4])
def test_work_started_under_a_lock_does_not_deadlock(count):
    workers, lock = Workers(count), threading.Lock()

    def item(_):
        assert lock.acquire(timeout=60)
        try:
            return nested(workers, 2)
        finally:
            lock.release()

    assert workers.map(item, range(200)) == [nested(Workers(1), 2)] * 200
