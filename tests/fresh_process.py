"""Run by `test_process.py` in a process that has imported nothing. It prints what it sees, as JSON."""

import ctypes
import json
import platform
import random
import signal
import sys
import warnings

import numba  # noqa: F401
import numpy as np
import pandas  # noqa: F401
import polars  # noqa: F401
import scipy.sparse
import scipy.special  # noqa: F401
from threadpoolctl import threadpool_info

kept = []  # freeing a block would itself move the threshold


class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("arena", "free", "fast", "mapped", *"abcdef")]


def large_block_is_mapped():
    """glibc maps a block apart, and so gives it back when it is freed, unless it has seen a larger one freed."""
    if platform.libc_ver()[0] != "glibc":
        return None
    counts = ctypes.CDLL(None).mallinfo
    counts.restype = Counts
    before = counts().mapped
    kept.append(np.empty(25_000_000, np.uint8))
    return counts().mapped > before


def state():
    return {
        "random": hash(random.getstate()[1]),
        "numpy": repr(np.random.get_state()),
        "filters": repr(warnings.filters),
        "showwarning": id(warnings.showwarning),
        "blas": max((each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"), default=None),
        "signal": repr(signal.getsignal(signal.SIGINT)),
    }


seen = {"mapped before import": large_block_is_mapped()}
import dmlframe  # noqa: E402

seen |= {"mapped after import": large_block_is_mapped(), "before": state()}
df = dmlframe.datasets.partially_linear(200, 3)
df.dml.fit("y", "d", ["x1", "x2"], learner="ols", adjust="holm", progress=True)
seen["modules"] = list(sys.modules)
df.dml.fit("y", "d", ["x1", "x2"], learner=dmlframe.learners.NeuralNet(epochs=2), repeats=1, n_jobs=2)
print(json.dumps(seen | {"after": state()}))
