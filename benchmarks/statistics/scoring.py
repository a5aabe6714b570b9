"""False alarms of the warnings of `predict`: python -m benchmarks.statistics.scoring [fits]"""

import sys
import warnings

import numpy as np
import polars as pl

import dmlframe
from benchmarks.tables import markdown


def alarms(fits=40):
    """How often a frame from the fit's own population gets a warning. Every column matters."""

    def draw(rng, rows):
        return pl.DataFrame(
            {
                "normal": rng.standard_normal(rows),
                "lognormal": rng.lognormal(0, 1.5, rows),
                "pareto": rng.pareto(1.5, rows),
                "gaps": np.where(rng.random(rows) < 0.6, np.nan, rng.random(rows)),
                "label": "kind " + pl.Series(rng.zipf(2.5, rows)).cast(pl.String),
            }
        )

    found = []
    for seed in range(fits):
        rng = np.random.default_rng(seed)
        frame, d = draw(rng, 2000), rng.random(2000) < 0.5
        parts = frame.with_columns(pl.col("label") == "kind 1").fill_nan(2).to_numpy()
        y = d * (parts / parts.std(axis=0)).sum(axis=1) + rng.standard_normal(2000)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            analysis = dmlframe.analyze(frame.with_columns(y=y, d=d), "y", "d", "normal", learner="linear", n_jobs=1)
            cate = analysis.cate(frame.columns)
            for rows, times in (1, 100), (100, 25), (100_000, 1):
                for _ in range(times):
                    caught.clear()
                    cate.predict(draw(rng, rows))
                    found.append((rows, bool(caught)))
    table = pl.DataFrame(found, ["rows", "warned"], orient="row").group_by("rows", maintain_order=True)
    markdown(["Rows in a frame", "Frames", "Frames with a warning"], table.agg(pl.len(), pl.col("warned").sum()).rows())


if __name__ == "__main__":
    alarms(*map(int, sys.argv[1:]))
