"""A second process that compiles into the cache, since numba compiles on one thread at a time.

Nothing waits for it. A kernel that it has not finished is compiled where it is called, as it would be anyway.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import numba

# The package's own `__init__` is passed over: it imports the dataframe libraries, which would take a second.
# The pipe closes however the parent ends.
_PROGRAM = """
import sys
folder, *sys.path = sys.argv[1:]
import gc, os, threading, types
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
gc.disable()
sys.modules["dmlframe"] = package = types.ModuleType("dmlframe")
package.__path__ = [folder]
from dmlframe.kernels.usual import usual_calls
import numba
for kernel, values in usual_calls():
    kernel.compile(tuple(map(numba.typeof, values)))
os._exit(0)
"""


def compile_ahead() -> subprocess.Popen[bytes] | None:
    """Start on the kernels that a default fit needs last, unless this program has no Python to start."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    with contextlib.suppress(OSError, ValueError):
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(Path(__file__).parents[1]), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"NUMBA_CACHE_DIR": str(numba.config.CACHE_DIR), "OPENBLAS_NUM_THREADS": "1"},  # type: ignore[attr-defined]
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        threading.Thread(target=_reap, args=(process,), name="dmlframe-compiler", daemon=True).start()
        atexit.register(_end, process, os.getpid())
        return process
    return None


def _reap(process: subprocess.Popen[bytes]) -> None:
    process.wait()
    assert process.stdin is not None
    process.stdin.close()


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    """numba renames each file of its cache into place, so none is left half written."""
    if os.getpid() == parent:
        process.kill()
        process.wait()
