"""Timing jobs side by side, and their peak memory (on Linux with glibc)."""

import ctypes
import gc
import re
import time
from pathlib import Path

import numpy as np


def best_times(jobs, seconds=3.0):
    """For each job, its least time and its last answer. Rounds alternate, so that a slow spell hits all alike."""
    times, answers, started, rounds = dict.fromkeys(jobs, np.inf), {}, time.perf_counter(), 0
    while rounds < 2 or time.perf_counter() - started < seconds:  # the first round pays for imports
        rounds += 1
        for name, job in jobs.items():
            spell, runs = time.perf_counter(), 0
            while not runs or time.perf_counter() - spell < 0.4:
                before = time.perf_counter()
                answers[name], runs = job(), runs + 1
                times[name] = min(times[name], time.perf_counter() - before)
    return times, answers


def peak_memory(job):
    """The most megabytes that the process grows by during the job."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse what earlier ones freed, and seem to need none
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    job()
    return status("VmHWM") - before
