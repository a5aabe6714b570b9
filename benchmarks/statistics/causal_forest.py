"""The accuracy of the causal forest beside grf's and EconML's, with 500 trees on one thread.

    python -m benchmarks.statistics.causal_forest                # Nie and Wager's four designs
    python -m benchmarks.statistics.causal_forest --acic FOLDER  # the folder that the ACIC study takes
    python -m benchmarks.statistics.causal_forest --designs      # clusters, instruments and others, for ours alone

grf runs if `Rscript` is on the PATH and has it: micromamba create -n grf -c conda-forge r-grf. `--peers` with no names
leaves out both peers.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from scipy import special

import dmlframe
from benchmarks import peers, simulation
from benchmarks.measuring import timed
from benchmarks.statistics.heterogeneity import frame_of, setup
from benchmarks.tables import markdown

BOUNDS = ["effect", "effect_low", "effect_high"]


def ours(frame, new, trees, threads, start="auto"):
    """The seconds from the raw rows to each new row's effect and interval, and those."""

    def bounds():
        try:
            analysis = dmlframe.analyze(frame, "y", "d", new.columns, estimand="ate", n_jobs=threads)
        except dmlframe.DMLError:  # some of ACIC's settings have no overlap, which the coefficient does not need
            analysis = dmlframe.analyze(frame, "y", "d", new.columns, n_jobs=threads)
        cate = analysis.cate(new.columns, learner=dmlframe.learners.CausalForest(trees=trees, start=start))
        return cate.predict(new).select(BOUNDS).to_numpy().T

    return timed(bounds)


def nie_and_wager(name, seed, rows=4000, columns=6):
    rng = np.random.default_rng([ord(name), seed])
    x, baseline, chance, effect = setup(name, rng, rows, columns)
    d = 1 * (rng.random(rows) < chance)
    new, _, _, truth = setup(name, rng, rows, columns)
    return frame_of(x, y=baseline + (d - 0.5) * effect + rng.standard_normal(rows), d=d), frame_of(new), truth, 1.0


def acic(folder, setting):
    controls, chosen = pl.read_parquet(folder / "controls.parquet"), {"setting": setting, "draw": 1}
    outcomes = pl.scan_parquet(folder / "outcomes.parquet").filter(**chosen).collect()
    spread = pl.read_parquet(folder / "truth.parquet").filter(**chosen)["sd"][0]
    return (
        controls.hstack(outcomes.select("y", pl.col("d").cast(pl.Int64))),
        controls,
        outcomes["effect"].to_numpy(),
        spread,
    )


def figures(bounds, truth, unit=1.0):
    effect, low, high = bounds
    error, covered = np.sqrt(np.mean((effect - truth) ** 2)), np.mean((low <= truth) & (truth <= high))
    return {"rmse": float(error / unit), "coverage": float(covered), "length": float(np.mean(high - low) / unit)}


def scored(method, make, seed):
    frame, new, truth, unit = make(seed)
    return [figures(method(frame, new, 500, 1)[1], truth, unit)]


def other_design(name, seed, rows=4000):
    """The effect is 1 + x1 for x1 > 0 and 1 below, in designs that the peers' defaults do not cover."""
    rng, site = np.random.default_rng([len(name), seed]), np.arange(rows) % 100
    x, new = rng.standard_normal((2, rows, 5))
    shock, noise, dose = rng.standard_normal((3, rows))
    columns, options = {}, {"estimand": "ate"}
    d = 1.0 * (rng.random(rows) < special.expit(0.5 * x[:, 1] - 3 * (name == "5% treated")))
    if name == "continuous treatment":
        d, options = 0.5 * x[:, 1] + dose, {}
    elif name == "100 clusters":
        x[:, 0], d, noise = x[site, 0], 0.5 * x[:, 1] + 0.7 * dose[site] + 0.7 * dose, 0.7 * shock[site] + 0.7 * noise
        columns, options = {"site": site}, {"cluster": "site"}
    elif name == "weights":
        columns, options = {"w": rng.lognormal(0, 0.7, rows)}, options | {"weights": "w"}
    elif name in ("instrument, coef", "instrument, late"):
        z, d, noise = d, 1.0 * ((2 + 0.5 * x[:, 2]) * d + shock > 1), 0.7 * shock + 0.7 * noise
        columns, options = {"z": z}, {"z": "z", "estimand": name[-4:]}
    y = (1 + x[:, 0].clip(0)) * d + x[:, 1] + noise
    points = frame_of(new)
    analysis = dmlframe.analyze(frame_of(x, y=y, d=d, **columns), "y", "d", points.columns, n_jobs=1, **options)
    found = analysis.cate(points.columns, learner="causal_forest").predict(points)
    return [figures(found.select(BOUNDS).to_numpy().T, 1 + new[:, 0].clip(0))]


def line(design, method, seeds, one):
    means = simulation.run(f"causal-forest-{design}-{method}", seeds, one).mean().row(0)
    return [design, method, len(seeds), f"{means[0]:.3f}", f"{means[1]:.1%}", f"{means[2]:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--acic", type=Path)
    parser.add_argument("--designs", action="store_true")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=list(peers.FORESTS), default=list(peers.FORESTS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    methods = {"dmlframe": ours, "dmlframe, start=None": partial(ours, start=None)}
    methods |= {} if options.designs else peers.forests(options.peers)
    seeds = range(1, 77, 5) if options.acic else range(options.draws)
    if options.designs:
        names = "continuous treatment", "100 clusters", "weights", "5% treated", "instrument, coef", "instrument, late"
        rows = [line(name, "dmlframe", seeds, partial(other_design, name)) for name in names]
    else:
        designs = {name: partial(nie_and_wager, name) for name in "ABCD"}
        rows = [
            line(design, name, seeds, partial(scored, method, make))
            for design, make in ({"ACIC": partial(acic, options.acic)} if options.acic else designs).items()
            for name, method in methods.items()
        ]
    markdown(["Design", "Forest", "Draws", "RMSE", "Coverage", "Interval length"], rows)


if __name__ == "__main__":
    main()
