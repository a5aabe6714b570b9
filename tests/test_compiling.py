"""The first run: what is compiled ahead, by whom, and what that leaves behind."""

import gc
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numba
import numpy as np
import pytest

import dmlframe
from dmlframe.core import workers
from dmlframe.kernels import ahead, jit
from dmlframe.kernels.usual import usual_calls


def test_what_is_compiled_ahead_is_what_a_default_fit_calls(monkeypatch):
    called = set()

    def watch(kernel):
        def watched(*values):
            called.add((kernel, tuple(map(numba.typeof, values))))
            return kernel(*values)

        for module in [module for name, module in sys.modules.items() if name.startswith("dmlframe.")]:
            if vars(module).get(kernel.__name__) is kernel:
                monkeypatch.setattr(module, kernel.__name__, watched)

    listed = {(kernel, tuple(map(numba.typeof, values))) for kernel, values in usual_calls()}
    for kernel, _ in listed:
        watch(kernel)
    dmlframe.datasets.partially_linear(1000, 5, nonlinear=True).dml.fit("y", "d", ["x1", "x2", "x3"], repeats=1)
    assert called <= listed
    assert "boost" in {kernel.__name__ for kernel, _ in called}


def test_the_second_process_fills_the_cache_and_ends_with_its_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    process = ahead.compile_ahead()
    while not list(tmp_path.rglob("*.nbc")):
        with pytest.raises(ahead.subprocess.TimeoutExpired):
            process.wait(0.05)
    process.stdin.close()
    assert process.wait() == 0
    assert list(tmp_path.rglob(f"*{usual_calls()[0][0].py_func.__qualname__}*"))


@pytest.mark.parametrize("program", ["", "/absent/python", "/absent/server"])
def test_no_process_starts_without_a_python(monkeypatch, program):
    monkeypatch.setattr(sys, "executable", program)
    assert ahead.compile_ahead() is None


@pytest.mark.parametrize(
    ("threads", "cores", "cache", "starts"), [(2, 2, "a", 1), (1, 2, "a", 0), (2, 1, "a", 0), (2, 2, None, 0)]
)
def test_one_process_starts_and_only_with_a_spare_core_and_a_cache(monkeypatch, threads, cores, cache, starts):
    started = []
    monkeypatch.setattr(jit, "compile_ahead", lambda: started.append(1))
    monkeypatch.setattr(workers, "_several", set())
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    workers.Workers(threads)
    listener, kernel = jit._FirstCompile(), SimpleNamespace(py_func=jit.kernel, stats=SimpleNamespace(cache_path=cache))
    for _ in range(2):
        listener.on_start(SimpleNamespace(data={"dispatcher": kernel}))
    assert len(started) == starts


class Inner(NamedTuple):
    values: np.ndarray


class Outer(NamedTuple):
    scale: float
    inner: Inner


@jit.step
def scaled(outer):
    return outer.scale * outer.inner.values[1]


def test_a_tuple_by_reference_is_read_and_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    @jit.kernel
    def run(outer: "Outer"):
        outer.inner.values[0] = scaled(outer)

    values = np.array([0.0, 3.0])
    outer = Outer(2.0, Inner(values))
    before = sys.getrefcount(values)
    run(outer)
    assert gc.isenabled()
    gc.collect()
    assert (values[0], sys.getrefcount(values)) == (6, before)
    assert "Reference" in str(run.signatures)
