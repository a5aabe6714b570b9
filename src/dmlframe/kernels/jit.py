"""The one way that kernels are compiled."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

from dmlframe.core.workers import cores_to_spare
from dmlframe.kernels.ahead import compile_ahead
from dmlframe.kernels.compiler import KernelCompiler, StepCompiler
from dmlframe.kernels.references import by_reference

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered and fused so that they vectorise; NaN and infinity keep their meaning.
_FAST_SUMS = {"reassoc", "contract", "nsz"}
_OPTIONS: dict[str, Any] = {"fastmath": _FAST_SUMS, "error_model": "numpy", "no_cfunc_wrapper": True}


def _stamp() -> str:
    """A hash of the source of every kernel and step, and of the version of their compiler."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"\0".join([numba.__version__.encode(), *sources])).hexdigest()[:12]


_STAMP = _stamp()


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk."""
    # numba watches only a kernel's own file, not those of its steps, and pip leaves the cache behind on an upgrade.
    # The cache's files are named after the function, so with the stamp in its name no other version's are opened.
    function.__qualname__ += f"_{_STAMP}"
    for name in function.__annotations__.values():
        if hasattr(kind := function.__globals__.get(name), "_fields"):
            by_reference(kind)
    try:
        return cast(F, numba.njit(cache=True, nogil=True, pipeline_class=KernelCompiler, **_OPTIONS)(function))
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return cast(F, numba.njit(nogil=True, pipeline_class=KernelCompiler, **_OPTIONS)(function))


def step(function: F) -> F:
    """A piece that only kernels call and that allocates nothing, so it needs no reference counts."""
    return cast(F, register_jitable(_nrt=False, pipeline_class=StepCompiler, **_OPTIONS)(function))


def inlined(function: F) -> F:
    """A step with one caller and so many arrays that passing them would cost as much as its work."""
    return cast(F, register_jitable(_nrt=False, pipeline_class=StepCompiler, forceinline=True, **_OPTIONS)(function))


class _FirstCompile(event.Listener):
    """When a kernel has to be compiled, explains the pause and gives a spare core the next ones. Each happens once."""

    said = helped = False

    def on_start(self, event: Any) -> None:
        dispatcher = event.data["dispatcher"]
        if not dispatcher.py_func.__module__.startswith("dmlframe."):
            return
        if not self.said:
            self.said = True
            print("dmlframe: compiling for this machine, which takes a few seconds on first use.", file=sys.stderr)
        if not self.helped and dispatcher.stats.cache_path and cores_to_spare():
            self.helped = True
            compile_ahead()

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _FirstCompile())
