"""The causal forest beside grf's and EconML's: the figures of docs/causal_forest.md.

    python benchmarks/causal_forest.py                   # Nie and Wager's four designs
    python benchmarks/causal_forest.py --acic FOLDER     # the folder of benchmarks/acic.py
    python benchmarks/causal_forest.py --designs         # clusters, instruments and others, for our forest alone
    python benchmarks/causal_forest.py --speed

grf runs if `Rscript` is on the PATH and has it: micromamba create -n grf -c conda-forge r-grf. The peers' answers are
kept in `.draws/peers`. Accuracy is measured on one thread with 500 trees, and speed on every core with 2,000.
"""

import argparse
import hashlib
import inspect
import shutil
import subprocess
import tempfile
import time
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl
import simulation
from heterogeneity import frame_of, setup
from scipy import special

import dmlframe
from dmlframe.core.workers import usable_cores

PEERS = simulation.HERE / ".draws" / "peers"
BOUNDS = ["effect", "effect_low", "effect_high"]


def ours(frame, new, trees, threads, start="auto"):
    """Each new row's effect and interval, and the seconds from the raw rows to those."""
    began = time.perf_counter()
    try:
        analysis = dmlframe.analyze(frame, "y", "d", new.columns, estimand="ate", n_jobs=threads)
    except dmlframe.DMLError:  # some of ACIC's settings have no overlap, which the coefficient does not need
        analysis = dmlframe.analyze(frame, "y", "d", new.columns, n_jobs=threads)
    cate = analysis.cate(new.columns, learner=dmlframe.learners.CausalForest(trees=trees, start=start))
    return cate.predict(new).select(BOUNDS).to_numpy().T, time.perf_counter() - began


def grf(frame, new, trees, threads):
    script = f"""
        fitted <- as.matrix(read.csv("fitted.csv")); new <- as.matrix(read.csv("new.csv"))
        suppressMessages(library(grf)); began <- Sys.time()
        forest <- causal_forest(fitted[, -(1:2)], fitted[, 1], fitted[, 2], num.trees = {trees},
                                num.threads = {threads}, seed = 1)
        found <- predict(forest, new, estimate.variance = TRUE, num.threads = {threads})
        found$seconds <- as.numeric(Sys.time() - began, units = "secs")
        write.csv(found, "found.csv", row.names = FALSE)
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        indicators(frame.select("y", "d", *new.columns)).write_csv(folder / "fitted.csv")
        indicators(new).write_csv(folder / "new.csv")
        (folder / "forest.R").write_text(script)
        subprocess.run(["Rscript", "forest.R"], cwd=folder, check=True)
        found = pl.read_csv(folder / "found.csv", infer_schema_length=None)
    effect, margin = found["predictions"].to_numpy(), 1.96 * found["variance.estimates"].sqrt().to_numpy()
    return np.array([effect, effect - margin, effect + margin]), found["seconds"][0]


def econml(frame, new, trees, threads):
    from econml.dml import CausalForestDML

    x, points, began = indicators(frame.select(new.columns)).to_numpy(), indicators(new).to_numpy(), time.perf_counter()
    forest = CausalForestDML(discrete_treatment=True, n_estimators=trees, n_jobs=threads, random_state=1)
    found = forest.fit(frame["y"].to_numpy(), frame["d"].to_numpy(), X=x).effect_inference(points)
    return np.array([found.point_estimate, *found.conf_int()]), time.perf_counter() - began


def indicators(frame):
    labels = [name for name, kind in frame.schema.items() if not kind.is_numeric()]
    return frame.to_dummies(labels) if labels else frame


def has_grf():
    asked = ["Rscript", "-e", "library(grf)"]
    return shutil.which("Rscript") and not subprocess.run(asked, capture_output=True, check=False).returncode


def remembered(peer, frame, new, trees, threads):
    """A peer's answer does not depend on our code, so it outlives a change to that."""
    asked = [inspect.getsource(peer), version("econml") if peer is econml else "", frame.write_csv(), new.write_csv()]
    path = PEERS / f"{hashlib.sha256(repr([*asked, trees]).encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        PEERS.mkdir(parents=True, exist_ok=True)
        np.save(path, peer(frame, new, trees, threads)[0])
    return np.load(path), None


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
    return [figures(method(frame, new, 500, 1)[0], truth, unit)]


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


def speed(peers):
    frame, new, truth, _ = nie_and_wager("B", 0, 20_000, 10)
    ours(frame.head(3000), new, 100, None)  # compiles and imports
    found = {name: method(frame, new, 2000, usable_cores()) for name, method in ({"dmlframe": ours} | peers).items()}
    own = found["dmlframe"][1]
    rows = [
        [name, f"{seconds:.1f}", f"{seconds / own:.1f}", f"{figures(bounds, truth)['rmse']:.3f}"]
        for name, (bounds, seconds) in found.items()
    ]
    simulation.markdown(["Forest", "Seconds", "Times ours", "RMSE"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--acic", type=Path)
    parser.add_argument("--designs", action="store_true")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=["grf", "EconML"], default=["grf", "EconML"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    peers = {name: {"grf": grf, "EconML": econml}[name] for name in options.peers if not options.designs}
    if "grf" in peers and not has_grf():
        print("grf is left out: no Rscript on the PATH has it.")
        del peers["grf"]
    if options.speed:
        return speed(peers)
    methods = {"dmlframe": ours, "dmlframe, start=None": partial(ours, start=None)}
    methods |= {name: partial(remembered, peer) for name, peer in peers.items()}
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
    return simulation.markdown(["Design", "Forest", "Draws", "RMSE", "Coverage", "Interval length"], rows)


if __name__ == "__main__":
    main()
