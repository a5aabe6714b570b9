"""The cores and the memory that this process may use."""

from __future__ import annotations

import functools

import psutil


@functools.cache
def usable_memory() -> int:
    """The bytes of memory."""
    return psutil.virtual_memory().total
