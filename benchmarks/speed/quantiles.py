"""Nine quantile effects beside dml-rs's: python -m benchmarks.speed.quantiles [rows]"""

import sys
import warnings
from functools import partial

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks import peers
from benchmarks.measuring import best_times
from benchmarks.tables import side_by_side
from dmlframe.estimands import QTE

LEVELS = np.arange(1, 10) / 10
X = [f"x{j}" for j in range(10)]


def main(rows=50_000):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, len(X)))
    d = (rng.random(rows) < expit(0.5 * x[:, 0])).astype(float)
    y = d + x[:, 0] + 0.5 * x[:, 1] + (1 + 0.5 * d) * rng.standard_normal(rows)
    frame = pl.DataFrame(x, schema=X).with_columns(y=y, d=d)

    def ours(learner):
        return frame.dml.fit("y", "d", X, estimand=QTE(LEVELS), learner=learner)["estimate"].to_numpy()

    jobs = {f"dmlframe with `{each}`": partial(ours, each) for each in ("linear", "auto")}
    jobs["dml-rs, logistic"] = partial(peers.dml_rs_quantiles, *peers.arrays(frame, X), LEVELS)
    times, answers = best_times(jobs)
    gaps = {name: f"{np.abs(found - answers['dml-rs, logistic']).max():.4f}" for name, found in answers.items()}
    title = f"{rows:,} rows × 10 controls, at 9 quantiles"
    side_by_side(title, times, {"Largest difference from dml-rs": gaps}, goal="15 times faster than dml-rs")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*map(int, sys.argv[1:]))
