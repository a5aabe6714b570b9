"""What Dask and Spark workers run. Functions, summaries and shuffled rows all travel as opaque bytes."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import cloudpickle
import polars as pl
from numba.core.dispatcher import Dispatcher

from dmlframe.core.errors import DMLError
from dmlframe.core.workers import single_threaded_blas
from dmlframe.sources.backend import joined
from dmlframe.sources.tally import Failed, tally

FAN_IN = 16  # summaries that one task merges
_REFUSED = "refused"


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # numba sends a kernel by value, and a worker would then compile it again and not read its cache.
        if isinstance(value, Dispatcher):
            function = value.py_func
            if function.__module__.startswith("dmlframe."):
                return _kernel, (function.__module__, function.__name__)
        return super().reducer_override(value)


def _kernel(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def pack(value: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, protocol=5).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise DMLError(f"A learner must be picklable to run on the workers, and this one is not: {error}") from error
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    """An error that a worker met is raised here as itself, and not wrapped in the engine's own."""
    value = pickle.loads(packed)
    if isinstance(value, dict) and _REFUSED in value:
        raise value[_REFUSED].error
    return value


def _refusal(error: DMLError) -> bytes:
    return pack({_REFUSED: Failed(error)})


def summarise(function: bytes, batches: Iterable[pl.DataFrame]) -> bytes:
    """One partition's summaries."""
    work = pickle.loads(function)  # it may load a BLAS of its own, which must then be limited too
    try:
        with single_threaded_blas():
            return pack(tally(map(work, filter(len, batches))))
    except DMLError as error:
        return _refusal(error)


def combine(parts: Iterable[bytes]) -> bytes:
    return pack(tally(map(pickle.loads, parts)))


def deal(function: bytes, batches: Iterable[pl.DataFrame]) -> Iterator[tuple[int, bytes]]:
    """One partition's rows, by bucket."""
    split = pickle.loads(function)
    try:
        for batch in filter(len, batches):
            yield from ((bucket, pack(batch[rows])) for bucket, rows in split(batch).items())
    except DMLError as error:
        yield 0, _refusal(error)


def work_on(function: bytes, parts: Iterable[bytes]) -> bytes:
    """One bucket's result."""
    try:
        return pack(pickle.loads(function)(joined([unpack(part) for part in parts])))
    except DMLError as error:
        return _refusal(error)
