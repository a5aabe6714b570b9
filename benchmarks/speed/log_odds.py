"""The log odds ratio beside dml-rs's and DoubleML's: python -m benchmarks.speed.log_odds [rows]"""

import sys
from functools import partial

import numpy as np
import polars.selectors as cs
from sklearn.linear_model import LinearRegression, LogisticRegression

import dmlframe
from benchmarks import peers
from benchmarks.measuring import best_times
from benchmarks.statistics.log_odds import draw
from benchmarks.tables import estimates, side_by_side


def main(rows=50_000):
    frame = draw(np.random.default_rng(0), rows=rows, controls=20)
    x = frame.select(cs.starts_with("x")).columns

    def ours():
        result = dmlframe.fit(frame, "y", "d", x, estimand="log_odds", learner="linear")
        return result["estimate"][0], result["std_error"][0]

    learners = LogisticRegression(C=np.inf), LinearRegression()
    jobs = {
        "dmlframe": ours,
        "dml-rs": partial(peers.dml_rs_log_odds, *peers.arrays(frame, x)),
        "DoubleML": partial(peers.doubleml_log_odds, frame, "y", "d", x, "nuisance_space", *learners),
    }
    times, answers = best_times(jobs)
    side_by_side(f"{rows:,} rows × 20 controls, with `linear`", times, estimates(answers))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
