"""Each estimand against the fastest peer with like learners: python -m benchmarks.speed.estimands [rows ...]"""

import sys
import warnings
from functools import partial

import numpy as np
import polars as pl

import dmlframe
from benchmarks import peers
from benchmarks.measuring import best_times
from benchmarks.speed.workloads import Workload
from benchmarks.tables import compared, figure, markdown

SIZES = [10_000, 100_000]
SMALL = 10_000
# The estimand, the treatment and the instrument.
CASES = {
    "ate": ("ate", "d", None),
    "att": ("att", "d", None),
    "mean": ("mean", "d", None),
    "ate with missing outcomes": ("ate", "d", None),
    "late": ("late", "taken", "d"),
    "coef with z": ("coef", "dose", "push"),
}


def compare(rows):
    job, rng = Workload(rows, 10 if rows <= SMALL else 50, binary=True), np.random.default_rng(1)
    frame = job.frame().with_columns(push=pl.col("x0") / 2 + rng.standard_normal(rows))
    frame = frame.with_columns(
        taken=pl.when(pl.Series(rng.random(rows) < 0.7)).then("d").otherwise(pl.Series(rng.integers(0, 2, rows))),
        dose=pl.col("push") + pl.col("x1") + rng.standard_normal(rows),
        reported=pl.when(pl.Series(rng.logistic(size=rows)) < 1 + pl.col("x0") / 2).then("y"),
    )
    for name, (estimand, d, z) in CASES.items():
        y, missing = ("reported", "weight") if "missing" in name else ("y", "auto")
        arrays = peers.arrays(frame, job.x, y, d)
        if estimand == "mean" or missing == "weight":
            theirs = (peers.means_with_lassos if estimand == "mean" else peers.selection_with_lassos)(*arrays)
        else:
            theirs = peers.with_lassos(estimand, *arrays, frame[z].to_numpy() if z else None)
        if rows > SMALL:  # it is the slowest by far on the small size, and takes minutes on the large
            del theirs["DoubleML"]
        ours = partial(dmlframe.fit, frame, y, d, job.x, z=z, estimand=estimand, learner="lasso", missing=missing)
        times, _ = best_times({"ours": ours} | theirs, seconds=0)
        own, peer = times["ours"], min(theirs, key=times.get)
        yield name, f"{rows:,} × {job.controls}", figure(own), peer, figure(times[peer]), compared(own, times[peer])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    table = [row for rows in sys.argv[1:] or SIZES for row in compare(int(rows))]
    markdown(["Estimand", "Size", "dmlframe, s", "Fastest peer", "Peer, s", "dmlframe is"], table)
