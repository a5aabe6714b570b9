"""Time and peak memory of every feature: python benchmarks/sweep.py [rows ...]

The data is unlike the workloads': controls correlated 0.95, half of them skewed, and a signal in all of them. A cell
holds milliseconds on Polars / pandas, and then how many times faster that is than a peer, or the peak memory.
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
import polars as pl
import workloads
from designs import expit, normals
from measuring import peak_memory
from simulation import markdown
from statsmodels.datasets import randhie
from sweep_peers import peers

import dmlframe
from dmlframe.learners import NAMED
from dmlframe.planning.requests import METHODS

SIZES = [500, 50_000, 2_000_000]
X = [f"x{j}" for j in range(12)]
IN_MEMORY_ONLY = 50_000  # past this, these learners are meant to be given max_train_rows


def data(rows):
    rng = np.random.default_rng(rows)
    x = normals(rng, rows, 12, 0.95)
    x[::2] = np.exp(x[::2] / 2)
    level, unit = rng.integers(0, max(rows // 50, 10) if rows < 10**5 else 2000, rows), np.arange(rows) // 10
    signal = (x.sum(axis=0) - 7) / 8 + 0.3 * np.sin(level)
    offer = rng.random(rows) < expit(signal / 2)
    arm, push = offer & (rng.random(rows) < 0.8), rng.standard_normal(rows)
    d = signal + push + rng.standard_normal(rows)
    columns = {
        "y": 0.5 * d + arm + signal + rng.standard_normal(rows), "y2": signal + rng.standard_normal(rows), "d": d,
        "arm": arm, "offer": offer, "push": push, "unit": unit, "period": np.arange(rows) % 10,
        "w": rng.lognormal(0, 0.4, rows), "id": np.arange(rows), "fifth": np.arange(rows) % 5,
        "tiny": np.arange(rows) // 100, "lopsided": np.where(np.arange(rows) < rows / 5, np.arange(rows) // 100, -1),
        "level": pl.Series(level).cast(pl.String).cast(pl.Categorical),
        "gaps": np.where(rng.random(rows) < 0.1, np.nan, x[0] + push / 9),
    }  # fmt: skip
    return pl.DataFrame({**columns, **dict(zip(X, x, strict=True))})


def fit(**options):
    return lambda frame: frame.dml.fit(**{"y": "y", "d": "d", "x": X, "learner": "lasso", **options})


def cases(rows):
    bound = {"max_train_rows": IN_MEMORY_ONLY} if rows > IN_MEMORY_ONLY else {}
    for name, kind in NAMED.items():
        if kind.linear or name in ("auto", "spline_lasso"):
            yield f"learner {name}", fit(learner=name)
        elif rows <= IN_MEMORY_ONLY or name in ("tree", "boosting"):
            yield f"learner {name}", fit(learner=name, **bound)
    for name in [*METHODS][:-1]:
        yield f"method {name}", fit(method=name)
    yield "method all", fit(method="all")
    yield "score iv_type", fit(score="iv_type")
    for name in ("coef", "ate", "att"):
        yield f"binary {name}", fit(d="arm", estimand=name)
    yield "late", fit(d="arm", z="offer", estimand="late")
    yield "one instrument", fit(z="push")
    yield "two instruments", fit(z=["push", "offer"])
    yield "weights", fit(weights="w")
    yield "clusters of 10", fit(cluster="unit")
    yield "two-way clusters", fit(cluster=["unit", "period"])
    yield "two absorbed effects", fit(absorb=["unit", "period"])
    yield "a many-level control", fit(x=[*X, "level"])
    yield "nulls dropped", fit(x=[*X, "gaps"])
    yield "nulls flagged", fit(x=[*X, "gaps"], missing="indicator")
    yield "key", fit(key="id")
    yield "5 repeats", fit(repeats=5)
    yield "2 outcomes, Romano-Wolf", fit(y=["y", "y2"], adjust="romano_wolf")
    yield "groups of 100", fit(by="tiny")
    yield "one huge group among small", fit(by="lopsided")
    yield "with_folds", lambda frame: frame.dml.with_folds()
    yield "with_residuals", lambda frame: frame.dml.with_residuals("y", "d", X, learner="lasso")
    yield "estimate", lambda frame: frame.dml.estimate("y", "d")
    yield "with_effects", lambda frame: frame.dml.with_effects("y", "arm", X, on=X[:2], learner="lasso")


QUESTIONS = {
    **{
        name: lambda analysis, name=name: getattr(analysis, name)()
        for name in ("tidy", "glance", "splits", "selected", "learners")
    },
    "group_effects": lambda analysis: analysis.group_effects("fifth"),
    "cate": lambda analysis: analysis.cate(X[:2]),
    "policy": lambda analysis: analysis.policy(X[:2]),
    "sensitivity": lambda analysis: analysis.sensitivity(0.03, 0.03),
    "plot_overlap": lambda analysis: analysis.plot_overlap(),
    "plot_residuals": lambda analysis: analysis.plot_residuals(),
    "plot_sensitivity": lambda analysis: analysis.plot_sensitivity(),
}


def seconds(job):
    """The best of a few runs."""
    best, started = np.inf, time.perf_counter()
    while best == np.inf or time.perf_counter() - started < 0.2:
        began = time.perf_counter()
        job()
        best = min(best, time.perf_counter() - began)
    return best


def sweep(rows):
    frames = (frame := data(rows)), frame.to_pandas()
    for name, job in cases(rows):
        yield name, [partial(job, each) for each in frames]
    analyses = [dmlframe.analyze(each, "y", "arm", X, estimand="ate", learner="lasso") for each in frames]
    for name, job in QUESTIONS.items():
        yield f"Analysis.{name}", [partial(job, each) for each in analyses]


def real_data():
    """Doctor visits on coinsurance in the RAND Health Insurance Experiment, public-domain data from statsmodels."""
    frame = pl.from_pandas(randhie.load_pandas().data).rename({"mdvis": "y", "lncoins": "d"})
    controls, as_pandas = frame.drop("y", "d").columns, frame.to_pandas()
    arrays = frame["y"].to_numpy().astype(float), frame["d"].to_numpy(), frame.select(controls).to_numpy()
    for learner, peer in ("lasso", workloads.dml_rs), ("forest", workloads.dml_rs), ("boosting", workloads.doubleml):
        job, like = fit(x=controls, learner=learner), workloads.Workload(len(frame), len(controls), 2, learner)
        ours, theirs = seconds(partial(job, frame)), seconds(partial(peer, like, *arrays))
        yield learner, f"{1000 * ours:,.0f} / {1000 * seconds(partial(job, as_pandas)):,.0f}, **{theirs / ours:.3g}×**"


def main(sizes):
    warnings.simplefilter("ignore")
    for _, (job, _) in sweep(500):  # compile and import
        job()
    cells = {}
    for rows in sizes:
        theirs = peers(data(rows), X) if rows <= IN_MEMORY_ONLY else {}
        for name, (polars, pandas) in sweep(rows):
            cell = f"{1000 * (ours := seconds(polars)):,.{int(ours < 0.01)}f} / "
            cell += f"{1000 * seconds(pandas):,.{int(ours < 0.01)}f}"
            if name in theirs:
                ratio = float(f"{seconds(theirs[name]) / ours:.3g}")
                cell += f", **{ratio:,g}×**"
            if rows > IN_MEMORY_ONLY:
                cell += f", {peak_memory(polars):,.0f} MB"
            cells.setdefault(name, {})[rows] = cell
            print(rows, name, cell, file=sys.stderr, flush=True)
    markdown(
        ["Case", *(f"{rows:,} rows" for rows in sizes)],
        [[name, *(found.get(rows, "") for rows in sizes)] for name, found in cells.items()],
    )
    markdown(["Learner", "RAND, 20,190 rows × 8 controls"], real_data())


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or SIZES)
