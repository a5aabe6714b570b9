"""`DoseResponse` and `Slope` beside the nearest peers: python -m benchmarks.speed.doses [rows]

No peer has either estimand. The nearest are DML with a polynomial dose, and the means of binned doses.
"""

import sys
from functools import partial

import numpy as np
import polars as pl

import dmlframe
from benchmarks import peers
from benchmarks.measuring import best_times
from benchmarks.statistics.doses import DESIGNS, X, sample
from benchmarks.tables import side_by_side
from dmlframe.estimands import DoseResponse, Slope


def main(rows=20_000):
    rng = np.random.default_rng(0)
    frame = sample(DESIGNS["wave"], rng, rows)
    frame = frame.with_columns(pl.Series(f"x{place}", rng.standard_normal(rows)) for place in range(len(X), 20))
    names, doses = [f"x{place}" for place in range(20)], np.linspace(-1.8, 1.8, 25)
    arrays, ours = peers.arrays(frame, names), partial(dmlframe.fit, frame, "y", "d", names, learner="lasso")
    curve = {
        "dmlframe": partial(ours, estimand=DoseResponse(doses)),
        "EconML, a cubic": partial(peers.econml_cubic, *arrays, doses),
        "dml-rs, 25 bins": partial(peers.dml_rs_binned, *arrays, doses),
    }
    slope = {"dmlframe": partial(ours, estimand=Slope()), "EconML, a cubic": partial(peers.econml_cubic, *arrays)}
    for name, jobs in {"The curve at 25 doses": curve, "The slope": slope}.items():
        side_by_side(f"{name}, on {rows:,} rows × 20 controls, with `lasso`", best_times(jobs)[0])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
