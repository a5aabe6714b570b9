"""The CPU time of `group_effects` and of a projection on one thread, in memory or on a stream."""

import argparse
import resource
import time
import warnings
from unittest import mock

import numpy as np
import polars as pl

import dmlframe
from dmlframe.sources.backend import LocalBackend

CONTROLS = [f"x{j}" for j in range(1, 6)]
QUESTIONS = {
    "5 levels": lambda fit: fit.group_effects("few"),
    "2,000 levels": lambda fit: fit.group_effects("many"),
    "a line in 3 columns": lambda fit: fit.cate(CONTROLS[:3]).tidy(),
    "a spline and 5 levels": lambda fit: fit.cate(["x1", "tier"], basis="spline").tidy(),
}


def draw(rows):
    rng = np.random.default_rng(0)
    frame = dmlframe.datasets.heterogeneous(rows).with_row_index("id")
    frame = frame.with_columns(few=rng.integers(5, size=rows), many=rng.integers(2000, size=rows))
    return frame.with_columns(tier=pl.format("tier {}", "few"), site=pl.col("id") % (rows // 10))


def seconds(question, fit, runs):
    times = []
    for _ in range(runs):
        start = time.process_time()
        question(fit)
        times.append(time.process_time() - start)
    return min(times)


def passes(question, fit):
    with mock.patch.object(LocalBackend, "scan", autospec=True, side_effect=LocalBackend.scan) as scan:
        question(fit)
    return scan.call_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 50_000, 1_000_000])
    parser.add_argument("--lazy", action="store_true")
    parser.add_argument("--cluster", action="store_true", help="clusters of ten rows")
    options = parser.parse_args()
    warnings.simplefilter("ignore", dmlframe.DMLWarning)
    print("rows", *QUESTIONS, sep=" | ")
    for rows in options.rows:
        frame, cluster = draw(rows), "site" if options.cluster else None
        settings = {"estimand": "ate", "learner": "ols", "key": "id", "cluster": cluster, "n_jobs": 1}
        fit = dmlframe.analyze(frame.lazy() if options.lazy else frame, "y", "d", CONTROLS, **settings)
        runs = 15 if rows < 10_000 else 2
        asked = [each for name, each in QUESTIONS.items() if rows >= 50_000 or name != "2,000 levels"]
        times = {each: f"{1000 * seconds(each, fit, runs):,.1f} ms" for each in asked}
        if options.lazy:
            times = {each: f"{text} in {passes(each, fit)} passes" for each, text in times.items()}
        print(f"{rows:,}", *(times.get(each, "too few rows") for each in QUESTIONS.values()), sep=" | ", flush=True)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")  # Linux counts in kB
