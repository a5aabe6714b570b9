"""The goals beside the nine workloads': python -m benchmarks.speed.goals [growth interfaces default start]"""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import numpy as np
import polars as pl

from benchmarks import peers
from benchmarks.measuring import best_times, peak_memory, timed
from benchmarks.speed.workloads import WORKLOADS, Workload
from benchmarks.tables import compared, markdown
from dmlframe.planning.requests import METHODS

SMALL = """
import numpy as np, polars as pl, dmlframe
frame = pl.DataFrame(np.random.default_rng(0).standard_normal((10_000, 12)), ["y", "d", *"abcefghijk"])
frame.dml.fit("y", "d", pl.all(), learner={!r})
"""


def fit(frame, job, **options):
    return frame.dml.fit("y", "d", job.x, **{"learner": "lasso", **options})


def growth():
    def rows(times, base=200_000, **options):
        job = Workload(base * times, 20)
        return partial(fit, job.frame().with_columns(firm=pl.row_index() // 2), job, **options)

    def groups(times):
        job = Workload(500, 20, groups=100 * times)
        return partial(fit, job.frame(), job, by="group")

    cases = {
        "20,000 rows": partial(rows, base=20_000),
        "200,000 rows": rows,
        "1,000,000 rows": partial(rows, base=1_000_000),
        "200,000 rows, `auto`": partial(rows, learner="auto"),
        "5,000 rows, `forest`": partial(rows, base=5000, learner="forest"),
        "100 groups": groups,
        "100,000 clusters": partial(rows, cluster="firm"),
        "2 repeats": lambda times: rows(1, repeats=2 * times),
    }
    for name, make in cases.items():
        jobs = {times: make(times) for times in (1, 10)}
        seconds, memory = best_times(jobs)[0], {times: peak_memory(job) for times, job in jobs.items()}
        yield f"Ten times {name}: the time", f"{seconds[10] / seconds[1]:.1f}×", "12×"
        yield f"Ten times {name}: the memory", f"{memory[10]:.0f} MB", f"{12 * memory[1]:.0f} MB"


def interfaces():
    for name in ("small", "p100", "tall"):
        job = WORKLOADS[name]
        frame = job.frame()

        def chain(frame=frame, job=job):
            residuals = frame.dml.with_folds().dml.with_residuals("y", "d", job.x, learner="lasso", folds="fold")
            return residuals.dml.estimate("y_resid", "d_resid", folds="fold")

        jobs = {method: partial(fit, frame, job, method=method) for method in [*METHODS, "all"]}
        seconds = best_times(jobs | {"chain": chain})[0]
        yield f"The chain over `fit`, `{name}`", f"{seconds['chain'] / seconds['dml2']:.2f}×", "1.5×"
        dearest = max(seconds[method] for method in METHODS)
        yield f'`method="all"` over its dearest member, `{name}`', f"{seconds['all'] / dearest:.2f}×", "2×"
    job = WORKLOADS["p100"]
    jobs = {method: partial(fit, job.frame(), job, method=method, learner="auto") for method in ("dml2", "all")}
    dearest, together = best_times(jobs)[0].values()
    yield '`method="all"` over its dearest member, `p100` with `auto`', f"{together / dearest:.2f}×", "2×"


def default():
    for label, job, theirs, goal in (
        ("EconML's default, 2,000 × 10", Workload(2000, 10, learner="forest"), peers.econml_default, "10 times faster"),
        ("EconML's lasso, `tall`", WORKLOADS["tall"], peers.econml_coef, "as fast"),
    ):
        frame = job.frame()
        arrays = peers.arrays(frame, job.x)
        ours, peer = best_times({"ours": partial(fit, frame, job, learner="auto"), "peer": partial(theirs, *arrays)})[
            0
        ].values()
        yield f"`auto` against {label}", compared(ours, peer), goal


def start():
    def process(code, **environment):
        command = [sys.executable, "-c", code]
        return timed(partial(subprocess.run, command, env=os.environ | environment, check=True, capture_output=True))[0]

    for learner in ("lasso", "auto"):
        with tempfile.TemporaryDirectory() as empty:
            run = partial(process, SMALL.format(learner), NUMBA_CACHE_DIR=empty)
            first, rounds = run(), [(run(), process("import doubleml")) for _ in range(3)]
        ours, peer = np.min(rounds, axis=0)
        yield f"The first `small` after installing, `{learner}`", f"{first:.1f} s", "15 s"
        yield f"A new process and `small`, `{learner}`", f"{ours:.2f} s", f"{peer:.2f} s, DoubleML's import"


def main(chosen):
    warnings.simplefilter("ignore")
    parts = [part for part in (growth, interfaces, default, start) if not chosen or part.__name__ in chosen]
    markdown(["What", "Measured", "Goal"], [row for part in parts for row in part()])


if __name__ == "__main__":
    main(sys.argv[1:])
