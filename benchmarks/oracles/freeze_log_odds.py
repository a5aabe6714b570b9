"""Writes tests/data/log_odds.json, DoubleML's log odds ratios on the programme that `freeze_peers` simulated.

    python -m benchmarks.oracles.freeze_log_odds

It needs the `bench` extra, and uses nothing of dmlframe. `tests/test_log_odds.py` reads the file.
"""

import json

import doubleml
import numpy as np
import polars as pl
from sklearn.linear_model import LinearRegression, LogisticRegression

from benchmarks.oracles import FOLDER
from benchmarks.peers import doubleml_log_odds


def freeze():
    frame = pl.read_parquet(FOLDER / "peers.parquet")
    learners = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10), LinearRegression()
    cases, centred = [], [pl.col(name) - pl.col(name).mean() for name in ("educ", "age")]
    for above in (20, 45):
        # DoubleML's answer moves with the origin of the treatment, so it gets centred ones.
        rows = frame.with_columns(*centred, saver=pl.col("savings") > above)
        for d in ("offered", "educ", "age"):
            x = [name for name in ("age", "income", "educ", "married", "owner") if name != d]
            found = {
                score: doubleml_log_odds(rows, "saver", d, x, score, *learners, frame["fold"].to_numpy())
                for score in ("instrument", "nuisance_space")
            }
            cases.append({"above": above, "d": d, "x": x, **found})
    text = json.dumps({"doubleml": doubleml.__version__, "cases": cases}, indent=1)
    (FOLDER / "log_odds.json").write_text(text + "\n")


if __name__ == "__main__":
    freeze()
