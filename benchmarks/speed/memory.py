"""Each fit's peak memory beside its goal: python -m benchmarks.speed.memory [--times FACTOR] [part of a name ...]

The goal is 1.5 times the bytes of the columns used, plus 300 MB. Each fit has a process of its own, since one that
follows another would inherit its allocator's state.
"""

import argparse
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import dmlframe
from benchmarks.measuring import peak_memory
from benchmarks.speed.sweep_cases import DOSES, X, data
from benchmarks.speed.workloads import Workload
from benchmarks.statistics.designs import jumps
from benchmarks.tables import markdown
from dmlframe.estimands import QTE, DoseResponse

_WARM_UP_ROWS = 20_000


class Case(NamedTuple):
    rows: int
    make: Callable  # the frame, given its rows
    options: dict
    verb: Callable = dmlframe.fit

    def call(self, frame):
        return self.verb(frame, **self.options)

    def goal(self, rows):
        roles = (self.options.get(role, []) for role in ("y", "d", "x", "absorb", "cluster"))
        used = {name for names in roles for name in ([names] if isinstance(names, str) else names)}
        return 1.5 * 8 * rows * len(used) / 1e6 + 300


def swept(rows, verb=dmlframe.fit, **options):
    """On the sweep's data, with its 12 controls."""
    return Case(rows, data, {"y": "y", "d": "d", "x": X, "learner": "lasso", **options}, verb)


def tall(learner):
    options = {"y": "y", "d": "d", "x": Workload(0, 50).x, "learner": learner}
    return Case(1_000_000, lambda rows: Workload(rows, 50).frame(), options)


def curved(rows):
    """Two jumps and a wave in six controls."""
    options = {"y": "y", "d": "d", "x": [f"x{j}" for j in range(6)]}
    return Case(rows, lambda rows: jumps(np.random.default_rng(0), rows), options)


DECILES, EFFECTS = QTE(np.arange(1, 10) / 10), ["unit", "period"]
CASES = {
    "50 controls, `lasso`": tall("lasso"),
    "50 controls, default learner": tall("auto"),
    "Two absorbed effects, `lasso`": swept(2_000_000, absorb=EFFECTS),
    "Two-way clusters, `lasso`": swept(2_000_000, cluster=EFFECTS),
    "A control with many levels, `lasso`": swept(2_000_000, x=[*X, "level"]),
    "`with_effects`, `lasso`": swept(2_000_000, dmlframe.with_effects, d="arm", on=X[:2]),
    "A dose response at 25 doses, `lasso`": swept(500_000, estimand=DoseResponse(DOSES)),
    "Nine quantile effects, `linear`": swept(500_000, d="arm", estimand=DECILES, learner="linear"),
    "Nine quantile effects, default learner": swept(500_000, d="arm", estimand=DECILES, learner="auto"),
    "Two absorbed effects, default learner": swept(1_000_000, absorb=EFFECTS, learner="auto"),
    "Curved confounding, default learner": curved(1_000_000),
}


def measured_here(case, rows):
    warnings.simplefilter("ignore")
    case.call(case.make(_WARM_UP_ROWS))  # compiles and imports
    return peak_memory(partial(case.call, case.make(rows)))


def table_row(name, times):
    rows = round(CASES[name].rows * times)
    command = [sys.executable, "-m", __spec__.name, "--here", str(rows), name]
    peak = float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)
    return name, f"{rows:,}", f"{peak:,.0f}", f"{CASES[name].goal(rows):,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=float, default=1, help="a factor on every fit's rows")
    parser.add_argument("--here", type=int, metavar="ROWS", help="print one fit's megabytes, measured in this process")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    if options.here:
        print(measured_here(CASES[options.names[0]], options.here))
        return
    chosen = [name for name in CASES if not options.names or any(part in name for part in options.names)]
    markdown(["Fit", "Rows", "Peak, MB", "Goal, MB"], (table_row(name, options.times) for name in chosen))


if __name__ == "__main__":
    main()
