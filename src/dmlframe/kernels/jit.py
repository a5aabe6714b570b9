"""The one way that kernels are compiled."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered and fused so that they vectorise; NaN and infinity keep their meaning.
_FAST_SUMS = {"reassoc", "contract", "nsz"}


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk."""
    return _compile(function)


def step(function: F) -> F:
    """A piece that only kernels call and that allocates nothing, so it needs no reference counts or wrapper."""
    return _compile(function, _nrt=False, no_cpython_wrapper=True)


def _compile(function: F, **extra: bool) -> F:
    options = {"nogil": True, "fastmath": _FAST_SUMS, "error_model": "numpy", "no_cfunc_wrapper": True, **extra}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))  # type: ignore[call-overload]
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return cast(F, numba.njit(**options)(function))  # type: ignore[call-overload]


class _Notice(event.Listener):
    """Explains the pause, once, when a kernel has to be compiled."""

    said = False

    def on_start(self, event: Any) -> None:
        if not self.said and event.data["dispatcher"].py_func.__module__.startswith("dmlframe."):
            self.said = True
            print("dmlframe: compiling for this machine, which takes a few seconds on first use.", file=sys.stderr)

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _Notice())
