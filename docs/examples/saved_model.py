"""From an experiment's rows to a model file, with which a second process scores a Parquet file of visitors.

The data is simulated. The new variant raises conversion by 30% on mobile, and does nothing on desktop.
Given three paths (model, visitors, scores), this script is that second process.
"""

import subprocess
import sys

import polars as pl

import dmlframe

TRAITS = ["device", "past_spend", "tenure"]


def train(model, rows=20_000):
    trial = dmlframe.datasets.ab_test(rows)
    analysis = trial.dml.analyze("converted", "variant", TRAITS, estimand="ate", propensity=0.5)
    analysis.cate(TRAITS, learner="auto").save(model)


def score(model, visitors, scores):
    dmlframe.load(model).predict(pl.scan_parquet(visitors)).sink_parquet(scores)


if __name__ == "__main__" and len(sys.argv) == 4 and sys.argv[1].endswith(".dml"):
    score(*sys.argv[1:])
elif __name__ == "__main__":
    train("uplift.dml")
    print(dmlframe.load("uplift.dml"))
    dmlframe.datasets.ab_test(50_000, seed=1).select(TRAITS).write_parquet("visitors.parquet")
    subprocess.run([sys.executable, __file__, "uplift.dml", "visitors.parquet", "scores.parquet"], check=True)
    print(pl.read_parquet("scores.parquet").group_by("device").agg(pl.col("effect").mean()).sort("device"))
