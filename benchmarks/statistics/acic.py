"""The default's ATT beside the 2016 ACIC challenge's entries: python -m benchmarks.statistics.acic FOLDER [draw ...]

The folder holds `controls`, `outcomes`, `truth` and `entries` as Parquet files, made from the R package aciccomp2016.
Every method is scored on the same data sets, against the sample ATT, in standard deviations of the outcome.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import polars as pl

import dmlframe
from benchmarks.simulation import run
from benchmarks.tables import markdown

KEYS = ["setting", "draw"]
INTERVAL = ["estimate", "conf_low", "conf_high"]


def estimate(folder, draw, setting):
    outcomes = pl.scan_parquet(folder / "outcomes.parquet").filter(setting=setting, draw=draw).select("y", "d")
    frame = pl.read_parquet(folder / "controls.parquet").hstack(outcomes.collect())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = dmlframe.fit(frame, "y", "d", pl.all(), estimand=dmlframe.estimands.ATT(sample=True), n_jobs=1)
    return [{"entry": "dmlframe", "setting": setting, "draw": draw, **result.select(INTERVAL).row(0, named=True)}]


def main(folder, draws):
    truth = pl.read_parquet(folder / "truth.parquet").filter(pl.col("draw").is_in(draws) if draws else True)
    ours = [
        run(f"acic@{draw}", sets["setting"].to_list(), partial(estimate, folder, draw))
        for (draw,), sets in truth.group_by("draw", maintain_order=True)
    ]
    entries = pl.concat([pl.read_parquet(folder / "entries.parquet"), *ours], how="diagonal_relaxed")
    error = (pl.col("estimate") - pl.col("satt")) / pl.col("sd")
    table = (
        entries.join(truth, KEYS)
        .group_by("entry")
        .agg(
            rmse=(error**2).mean().sqrt(),
            bias=error.mean(),
            coverage=pl.col("satt").is_between("conf_low", "conf_high").mean(),
            length=((pl.col("conf_high") - pl.col("conf_low")) / pl.col("sd")).mean(),
        )
        .sort("rmse")
    )
    print(f"{len(truth)} data sets\n")
    markdown(
        ["Entry", "RMSE", "Bias", "Coverage", "Interval length"],
        [[name, f"{a:.4f}", f"{b:+.4f}", f"{c:.1%}", f"{d:.3f}"] for name, a, b, c, d in table.iter_rows()],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(draw) for draw in sys.argv[2:]])
