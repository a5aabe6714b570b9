"""The time of a Qini curve and of policies under a budget: python -m benchmarks.speed.uplift [rows]"""

import sys
from functools import partial

import numpy as np

from benchmarks.measuring import best_times
from benchmarks.statistics.uplift import BUDGET, COST, X, analyze, simulate
from benchmarks.tables import figure, markdown


def main(rows=100_000):
    fit = analyze(simulate(np.random.default_rng(0), "corner", rows=rows))
    cate = fit.cate(X)
    calls = {
        "qini()": cate.qini,
        "A tree": partial(fit.policy, X, cost=COST),
        "A tree under a budget": partial(fit.policy, X, cost=COST, budget=BUDGET),
        "A ranking under a budget": partial(fit.policy, cate, cost=COST, budget=BUDGET),
    }
    times, _ = best_times(calls)
    markdown([f"Call, on {rows:,} rows", "Seconds"], [(name, figure(seconds)) for name, seconds in times.items()])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
