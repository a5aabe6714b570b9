"""An event study beside diff-diff's: python -m benchmarks.speed.did [units]"""

import sys
import warnings
from functools import partial

import numpy as np
import polars as pl

import dmlframe
from benchmarks import peers
from benchmarks.measuring import best_times
from benchmarks.statistics.did import NEVER, Rollout
from benchmarks.tables import side_by_side
from dmlframe.estimands import DiD


def main(units=100_000):
    design, x = Rollout(units, 10, (3, 4, 5, 6, 7, NEVER), controls=10), [f"x{j}" for j in range(10)]
    frame = design.frame(np.random.default_rng(0)).with_columns(pl.col("start") % NEVER)
    table = frame.to_pandas()
    ours = partial(dmlframe.fit, y="y", d="d", x=x, estimand=DiD("unit", "time", "event_time"), learner="linear")
    jobs = {
        "dmlframe": partial(ours, frame),
        "dmlframe, pandas": partial(ours, table),
        "diff-diff": partial(peers.diff_diff_event_study, table, "y", "unit", "time", "start", x),
    }
    title = f"{units:,} units × 10 periods × 10 controls, in 5 cohorts, with `linear`"
    side_by_side(title, best_times(jobs)[0], goal="5 times faster than diff-diff")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*map(int, sys.argv[1:]))
