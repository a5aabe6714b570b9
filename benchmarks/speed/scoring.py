"""Saved models: the time and memory of scoring from Parquet to Parquet, and the size of a file.

python -m benchmarks.speed.scoring score [rows]
python -m benchmarks.speed.scoring sizes [rows ...]
"""

import os
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks import ROOT
from benchmarks.measuring import timed
from dmlframe import datasets

EXAMPLE = ROOT / "docs" / "examples" / "saved_model.py"
X = [f"x{j}" for j in range(1, 6)]
# A child's peak starts at its parent's size, so a small process in between starts it and reports.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def rugged(rows, seed=0):
    """An effect with curves, jumps and products, and little noise, so that every member of the stack has work."""
    rng = np.random.default_rng(seed)
    x, d = rng.standard_normal((5, rows)), rng.random(rows) < 0.5
    effect = 2 * np.sin(2 * x[0]) * x[1] + np.sign(x[2] * x[3]) * (np.sin(3 * x[0]) > 0)
    return pl.DataFrame(
        {"y": effect * (d - 0.5) + 0.1 * rng.standard_normal(rows), "d": d, **dict(zip(X, x, strict=True))}
    )


def noiseless(rows):
    """Products of steps in 12 columns, and 200 levels, without noise: trees go on gaining for as long as they may."""
    rng = np.random.default_rng(0)
    x, d, level = rng.standard_normal((12, rows)), rng.random(rows) < 0.5, rng.integers(0, 200, rows)
    effect = (np.sign(x[:8] - 0.3) * np.sign(x[1:9] + 0.2) * (x[2:10] > -0.5) * np.sin(3 * x[3:11])).sum(axis=0)
    effect += rng.standard_normal(200)[level] * (x[0] > 0)
    columns = {f"x{j}": values for j, values in enumerate(x, 1)} | {"level": "k" + pl.Series(level).cast(pl.String)}
    return pl.DataFrame({"y": effect * (d - 0.5), "d": d, **columns})


def train_on(draw, path, rows):
    frame = draw(rows)
    analysis = frame.dml.analyze("y", "d", "x1", estimand="ate", propensity=0.5, learner="linear")
    analysis.cate(frame.columns[2:], learner="auto").save(path)


def designs():
    example = runpy.run_path(str(EXAMPLE))
    return {
        "ab_test": (example["train"], lambda rows, seed: datasets.ab_test(rows, seed=seed).select(example["TRAITS"])),
        "rugged": (partial(train_on, rugged), lambda rows, seed: rugged(rows, seed).select(X)),
    }


def score(folder, rows=10_000_000):
    """The example's second process, whole: start, imports, load, read, predict and write."""
    model, visitors, scores = (str(folder / name) for name in ("uplift.dml", "visitors.parquet", "scores.parquet"))
    for name, (train, draw) in designs().items():
        train(model, 20_000)
        with pq.ParquetWriter(visitors, draw(10, 0).to_arrow().schema) as writer:
            for start in range(0, rows, 250_000):
                writer.write_table(draw(min(250_000, rows - start), 1 + start).to_arrow())
        command = [sys.executable, "-c", LAUNCHER, sys.executable, EXAMPLE, model, visitors, scores]
        wall, process = timed(partial(subprocess.run, command, check=True, stdout=subprocess.PIPE))
        cpu, peak = map(float, process.stdout.split())
        assert pl.scan_parquet(scores).select(pl.col("effect").count()).collect().item() == rows
        print(f"{name}: {rows:,} rows in {wall:.1f} s ({cpu:.1f} s of CPU), with a peak of {peak / 1e6:.0f} MB")


def sizes(folder, *counts):
    for name, (train, _) in (designs() | {"noiseless": (partial(train_on, noiseless), None)}).items():
        for rows in counts or (400_000,):
            train(folder / "model.dml", rows)
            print(f"{name}: {os.path.getsize(folder / 'model.dml') / 1e3:,.0f} kB from {rows:,} rows")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        job, *numbers = sys.argv[1:] or ["score"]
        {"score": score, "sizes": sizes}[job](Path(scratch), *map(int, numbers))
