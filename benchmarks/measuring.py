"""Timing jobs side by side, and their peak memory (on Linux with glibc)."""

import ctypes
import gc
import re
import time
from pathlib import Path

import numpy as np


def timed(job, cpu=False):
    """The seconds that one run takes, and its answer. With `cpu` they are the processor's, which load moves less."""
    clock = time.process_time if cpu else time.perf_counter
    before = clock()
    answer = job()
    return clock() - before, answer


def best_times(jobs, seconds=3.0, rounds=2, spell=0.4, cpu=False):
    """For each job, its least time and its last answer. Rounds alternate, so that a slow spell hits all alike.

    In a round, each job repeats for `spell` seconds. There are at least `rounds`, of which the first pays for imports,
    and more until `seconds` have passed.
    """
    times, answers, spent = dict.fromkeys(jobs, np.inf), {}, 0.0
    while rounds > 0 or spent < seconds:
        rounds -= 1
        for name, job in jobs.items():
            end = spent + spell
            while True:
                taken, answers[name] = timed(job, cpu)
                times[name], spent = min(times[name], taken), spent + taken
                if spent >= end:
                    break
    return times, answers


def peak_memory(job):
    """The most megabytes that the process grows by during the job."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse what earlier ones freed, and seem to need none
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    job()
    return _status("VmHWM") - before


def process_peak():
    """The most megabytes that this process has ever held."""
    return _status("VmHWM")


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
