"""What this process may use of its machine: less than all of it, in a container or under a batch scheduler."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import psutil


@functools.cache
def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the lowest limit of the process's control groups."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = (limit for folder in _control_groups(root, "memory") for limit in _numbers(folder, *names))
    return min([psutil.virtual_memory().total, *limits])


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time the process's control groups allow it. Infinite if there is no limit."""
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    pairs = (_numbers(folder, *names) for folder in _control_groups(root, "cpu"))
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2), default=math.inf)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's own group and of those above it, in both versions of Linux's interface."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The limits in these files. "max" and -1 stand for none."""
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
