"""The CPU time of `group_effects` and of a projection on one thread: python -m benchmarks.speed.questions [--lazy]"""

import argparse
import warnings
from functools import partial
from unittest import mock

import numpy as np
import polars as pl

import dmlframe
from benchmarks.measuring import best_times, process_peak
from benchmarks.tables import figure, markdown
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


def passes(question, fit):
    with mock.patch.object(LocalBackend, "scan", autospec=True, side_effect=LocalBackend.scan) as scan:
        question(fit)
    return scan.call_count


def measure(rows, lazy, cluster):
    frame = draw(rows)
    settings = {"estimand": "ate", "learner": "ols", "key": "id", "cluster": "site" if cluster else None, "n_jobs": 1}
    fit = dmlframe.analyze(frame.lazy() if lazy else frame, "y", "d", CONTROLS, **settings)
    jobs = {name: partial(each, fit) for name, each in QUESTIONS.items() if rows >= 50_000 or name != "2,000 levels"}
    for name, seconds in best_times(jobs, seconds=0, spell=0.1, cpu=True)[0].items():
        yield f"{rows:,}", name, figure(seconds), passes(QUESTIONS[name], fit)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 50_000, 1_000_000])
    parser.add_argument("--lazy", action="store_true")
    parser.add_argument("--cluster", action="store_true", help="clusters of ten rows")
    options = parser.parse_args()
    warnings.simplefilter("ignore", dmlframe.DMLWarning)
    table = (row for rows in options.rows for row in measure(rows, options.lazy, options.cluster))
    markdown(["Rows", "Question", "CPU seconds", "Passes over a stream"], table)
    print(f"peak memory {process_peak() / 1000:.2f} GB")
