"""A call leaves the process as it found it, keeps to its container, and stops at Ctrl-C."""

import _thread
import importlib
import json
import math
import random
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from clean_data import clean, fit
from sklearn.linear_model import LinearRegression
from threadpoolctl import threadpool_info

from dmlframe import DMLError
from dmlframe.core import workers
from dmlframe.core.interrupts import checkpoint
from dmlframe.core.libraries import library
from dmlframe.core.machine import cpu_quota, usable_memory
from dmlframe.kernels import jit
from dmlframe.learners import Lasso, Learner

DATA = clean()
HANG = 60  # seconds after which a wait counts as a failure


def calling(action):
    """A scikit-learn estimator that does something before each fit."""

    class Calling(LinearRegression):
        def fit(self, x, y):
            action()
            return super().fit(x, y)

    return Calling()


def threads(api):
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == api}


@pytest.fixture(scope="module")
def fresh():
    script = Path(__file__).with_name("fresh_process.py")
    return json.loads(subprocess.run([sys.executable, script], check=True, stdout=subprocess.PIPE).stdout)


def test_importing_does_not_move_the_allocators_threshold(fresh):
    assert fresh["mapped after import"] == fresh["mapped before import"]


def test_a_linear_fit_imports_nothing_heavy_or_optional(fresh):
    assert not {"dask", "duckdb", "pyspark", "sklearn", "statsmodels", "tqdm"} & set(fresh["modules"])


@pytest.mark.parametrize("state", ["random", "numpy", "filters", "showwarning", "blas", "signal"])
def test_first_fits_that_import_their_libraries_change_nothing(fresh, state):
    assert fresh["after"][state] == fresh["before"][state]


def test_an_import_does_not_rewind_the_draws_of_others(tmp_path, monkeypatch):
    (tmp_path / "drawing_meanwhile.py").write_text("import random\ndrawn = random.random()\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert library("drawing_meanwhile").drawn != random.random()


def test_overlapping_fits_hold_blas_to_one_thread_and_put_everything_back():
    """The first to start is the first to end, and its thread lives on."""
    started, ended, seen = [threading.Event(), threading.Event()], threading.Event(), set()

    def run(place, until):
        def meet():
            started[place].set()
            assert until.wait(HANG)
            seen.update(threads("blas"), threads("openmp"))

        return fit(DATA, learner=calling(meet), n_jobs=1, folds=2, repeats=1)

    before = threads("blas"), list(warnings.filters), warnings.showwarning
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, 0, started[1])
        assert started[0].wait(HANG)
        second = pool.submit(run, 1, ended)
        first.result()
        ended.set()
        second.result()
        assert (threads("blas"), warnings.filters, warnings.showwarning) == before
    assert seen == {1}


def test_a_fit_leaves_other_threads_warnings_to_their_own_filters():
    outcomes = []

    def bystander():
        warnings.warn("shown", FutureWarning, stacklevel=1)
        try:
            warnings.warn("raised", UserWarning, stacklevel=1)
        except UserWarning:
            outcomes.append(len(shown))

    def meanwhile():
        warnings.warn("the learner's", UserWarning, stacklevel=1)
        if not outcomes:
            thread = threading.Thread(target=bystander)
            thread.start()
            thread.join()

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        warnings.filterwarnings("error", "raised")
        fit(DATA, learner=calling(meanwhile), n_jobs=1)
    assert outcomes == [1]
    assert [str(each.message) for each in shown] == ["shown", "the learner's"]
    assert shown[1].filename == sys.modules[fit.__module__].__file__


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_does_not_wait_for_another_librarys_compiled_code(n_jobs, lazy):
    """Like compiled code, a thread that waits for a lock takes no notice of an exception."""
    blocked, once, came_back = threading.Lock(), threading.Lock(), []

    def stuck():
        if once.acquire(blocking=False):
            _thread.interrupt_main()
        if not blocked.acquire(timeout=HANG):
            came_back.append(True)

    before = threads("blas"), list(warnings.filters)
    with blocked:
        with pytest.raises(KeyboardInterrupt):
            fit(DATA.lazy() if lazy else DATA, key="id", learner=calling(stuck), n_jobs=n_jobs)
        assert not came_back
    assert (threads("blas"), warnings.filters) == before


def test_ctrl_c_reaches_another_librarys_python_code():
    stopped, never = threading.Event(), threading.Event()

    def endless():
        try:
            _thread.interrupt_main()
            for _ in range(100 * HANG):
                never.wait(0.01)
        except KeyboardInterrupt:
            stopped.set()
            raise

    with pytest.raises(KeyboardInterrupt):
        fit(DATA, learner=calling(endless), n_jobs=1)
    assert stopped.wait(HANG)


def test_ctrl_c_leaves_a_long_kernel_and_no_further_fold_starts():
    entered, released, finished = [], threading.Event(), threading.Event()

    class Slow(Learner):
        name = "slow"

        def cross_fit(self, task):
            def kernel(fold):
                entered.append(threading.current_thread())
                _thread.interrupt_main()
                with suppress(KeyboardInterrupt):  # a kernel would not notice it
                    released.wait(HANG)

            try:
                return task.each_fold(kernel)
            finally:
                finished.set()

    with pytest.raises(KeyboardInterrupt):
        fit(clean(30_000), learner=Slow(), n_jobs=1)
    released.set()
    assert finished.wait(HANG)
    assert len(entered) == 1
    assert entered[0] is not threading.main_thread()


def test_ctrl_c_stops_work_within_work_on_the_other_threads():
    both, stopped, never = threading.Barrier(2, timeout=HANG), threading.Event(), threading.Event()

    def item(_):
        both.wait()
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        try:
            workers.SERIAL.map(never.wait, [0.01] * 100 * HANG)
        except KeyboardInterrupt:
            stopped.set()

    with pytest.raises(KeyboardInterrupt):
        workers.Workers(2).map(item, [0, 1])
    assert stopped.wait(HANG)
    checkpoint()  # later work is not stopped


CONTAINERS = {
    "version 2": ("0::/", {"memory.max": "300000000", "memory.high": "max", "cpu.max": "150000 100000"}, 3e8, 1.5),
    "version 2, a parent's limit": (
        "0::/jobs/7",
        {"jobs/memory.max": "200000000", "jobs/7/memory.max": "max", "jobs/cpu.max": "1 2", "jobs/7/cpu.max": "max 9"},
        2e8,
        0.5,
    ),
    "version 1, mounted at the group": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
        {"memory/memory.limit_in_bytes": "400000000", "cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"},
        4e8,
        3,
    ),
    "version 1, no limit": (
        "4:memory:/\n3:cpu:/",
        {"memory/memory.limit_in_bytes": str(2**63), "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"},
        math.inf,
        math.inf,
    ),
    "not Linux": (None, {}, math.inf, math.inf),
}


@pytest.mark.parametrize(("groups", "files", "memory", "cores"), CONTAINERS.values(), ids=CONTAINERS)
def test_limits_come_from_the_container(tmp_path, groups, files, memory, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_memory(tmp_path) == min(memory, psutil.virtual_memory().total)
    assert cpu_quota(tmp_path) == cores


def test_a_learner_alone_keeps_to_n_jobs_and_to_the_quota(monkeypatch):
    counts, x, y = [], DATA.select("a", "b"), DATA["y"]

    class Counting(Lasso):
        def cross_fit(self, task):
            counts.append(task.sample.workers.count)
            return super().cross_fit(task)

    monkeypatch.setattr(workers, "cpu_quota", lambda: 0.5)
    Counting().fit(x, y, n_jobs=3).fit(x, y)
    assert counts == [3, 1]
    with pytest.raises(DMLError, match="n_jobs= must be"):
        Lasso().fit(x, y, n_jobs=0)


def test_a_warm_cache_is_used_until_a_step_in_another_file_changes(tmp_path, monkeypatch):
    package = tmp_path / "upgraded"
    package.mkdir()
    shutil.copy(jit.__file__, package)
    (package / "outer.py").write_text(
        "from upgraded.inner import number\nfrom upgraded.jit import kernel\n@kernel\ndef run(): return number()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run_with(number):
        (package / "inner.py").write_text(f"from upgraded.jit import step\n@step\ndef number(): return {number}\n")
        importlib.invalidate_caches()
        run = importlib.import_module("upgraded.outer").run
        found = run(), sum(run.stats.cache_hits.values())
        for name in [name for name in sys.modules if name.startswith("upgraded")]:
            del sys.modules[name]
        return found

    assert [run_with(1), run_with(1), run_with(2)] == [(1, 0), (1, 1), (2, 0)]
