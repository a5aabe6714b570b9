"""A regression discontinuity beside dml-rs's: python -m benchmarks.speed.discontinuity [rows]"""

import sys
from functools import partial

import numpy as np
import polars.selectors as cs

import dmlframe
from benchmarks import peers
from benchmarks.measuring import best_times
from benchmarks.statistics.discontinuity import draw
from benchmarks.tables import estimates, side_by_side
from dmlframe.estimands import RD


def main(rows=50_000):
    frame, x = draw(np.random.default_rng(0), rows=rows, controls=10), cs.starts_with("x")

    def ours():
        result = dmlframe.fit(frame, "y", "d", x, estimand=RD("running"), learner="lasso")
        return result["estimate"][0], result["std_error"][0]

    theirs = partial(peers.dml_rs_discontinuity, *peers.arrays(frame, x), frame["running"].to_numpy())
    times, answers = best_times({"dmlframe": ours, "dml-rs": theirs})
    side_by_side(f"{rows:,} rows × 10 controls, with `lasso`", times, estimates(answers), goal="3 times faster")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
