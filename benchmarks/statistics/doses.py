"""Coverage of `DoseResponse` and `Slope` on unlike designs.

python -m benchmarks.statistics.doses [--draws 500] [--learner auto] [--rows N] [design ...]
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

import dmlframe
from benchmarks.simulation import draws
from benchmarks.tables import markdown
from dmlframe.estimands import DoseResponse, Slope

X = ["x0", "x1", "x2", "x3"]
PRICES = np.array([8.0, 9.0, 10.0, 12.0])


class Design(NamedTuple):
    dose: Callable  # of the generator and the controls
    mean: Callable  # of the dose and the controls
    doses: tuple
    outcome: Callable = lambda rng, mean: mean + rng.standard_normal(len(mean))
    rows: int = 600
    cluster_rows: int = 1  # which share their dose, their first control and a shock


def _noise(rng, x):
    return rng.standard_normal(x.shape[1])


DESIGNS = {
    "wave": Design(
        lambda rng, x: 0.5 * x[0] + 0.3 * x[1] + _noise(rng, x),
        lambda d, x: np.sin(1.5 * d) + 0.5 * d * x[0] + x[0] + x[2],
        (-1.5, -0.75, 0, 0.75, 1.5),
    ),
    "skewed_counts": Design(
        lambda rng, x: np.exp(0.4 * x[0] + 0.7 * _noise(rng, x)),
        lambda d, x: np.exp(0.5 + 0.3 * x[0] + 0.2 * x[1]) * np.sqrt(d),
        (0.4, 0.7, 1, 2, 3),
        lambda rng, mean: rng.poisson(mean),
    ),
    "price_points": Design(
        lambda rng, x: PRICES[np.digitize(0.6 * x[0] + rng.logistic(size=x.shape[1]), [-1, 0, 1])],
        lambda d, x: expit(0.8 * x[0] + 0.4 * x[1] - (0.5 + 0.1 * x[2]) * (d - 9.5) - 0.4 * (d >= 10)),
        tuple(PRICES),
        lambda rng, mean: rng.random(len(mean)) < mean,
    ),
    "mass_at_zero": Design(
        lambda rng, x: (rng.logistic(size=x.shape[1]) < 0.7 + 0.7 * x[0]) * rng.gamma(4, np.exp(0.2 * x[1]) / 2),
        lambda d, x: 0.5 * (d > 0) + np.log1p(d) * (1 + 0.5 * x[0]) + x[0] + x[1],
        (0, 1, 2, 3, 4),
    ),
    "uneven_spread": Design(
        lambda rng, x: 0.5 * x[0] + np.exp(0.35 * x[1]) * _noise(rng, x),
        lambda d, x: d * (1 + 0.7 * x[1]) - 0.2 * d**2 + x[0] + x[1],
        (-1.5, -0.75, 0, 0.75, 1.5),
    ),
    "confounded": Design(
        lambda rng, x: x[0] + 0.5 * x[1] + _noise(rng, x),
        lambda d, x: 2 * np.tanh(d) + 0.3 * d * x[0] + 2 * x[0] + x[1],
        (-1.5, -0.75, 0, 0.75, 1.5),
    ),
    "curved_controls": Design(
        lambda rng, x: np.abs(x[0]) + 0.5 * np.sin(2 * x[1]) - 0.8 + _noise(rng, x),
        lambda d, x: d * (1 + 0.5 * (x[1] > 0)) + 0.2 * d**2 + 0.7 * x[0] ** 2 + np.sin(2 * x[1]),
        (-1.5, -0.75, 0, 0.75, 1.5),
    ),
    "kink": Design(
        lambda rng, x: rng.beta(np.exp(0.7 + 0.3 * x[0]), 2) * 4,
        lambda d, x: 1.5 * np.maximum(d - 1.7, 0) + x[0] + x[1],
        (0.7, 1.2, 1.7, 2.5, 3.3),
    ),
    "clustered": Design(
        lambda rng, x: 0.5 * x[0] + _noise(rng, x),
        lambda d, x: d - 0.3 * d**2 + x[0] + x[1],
        (-1, -0.5, 0, 0.5, 1),
        cluster_rows=8,
    ),
}


def sample(design, rng, rows):
    x, first = rng.standard_normal((len(X), rows)), np.arange(rows) // design.cluster_rows * design.cluster_rows
    x[0] = x[0, first]
    dose = design.dose(rng, x)[first]
    shock = 0.7 * rng.standard_normal(rows)[first] if design.cluster_rows > 1 else 0
    y = design.outcome(rng, design.mean(dose, x) + shock)
    return pl.DataFrame({"y": y, "d": dose, "cluster": first, **dict(zip(X, x, strict=True))})


@cache
def truths(name):
    """The curve and then the slope, from a million rows."""
    design, rng = DESIGNS[name], np.random.default_rng(0)
    x = rng.standard_normal((len(X), 1_000_000))
    dose = design.dose(rng, x)
    below, above = np.maximum(dose - 1e-5, dose / 2 if dose.min() >= 0 else -np.inf), dose + 1e-5
    if name == "price_points":
        below, above = (PRICES.take(PRICES.searchsorted(dose) + step, mode="clip") for step in (-1, 1))
    slopes = (design.mean(above, x) - design.mean(below, x)) / (above - below)
    return np.array([*(design.mean(np.float64(at), x).mean() for at in design.doses), slopes[dose != 0].mean()])


def one(name, learner, rows, rng):
    design = DESIGNS[name]
    analysis = dmlframe.analyze(
        sample(design, rng, rows or design.rows), "y", "d", X, estimand=[DoseResponse(design.doses), Slope()],
        learner=learner, cluster="cluster" if design.cluster_rows > 1 else None, n_jobs=1,
    )  # fmt: skip
    truth = pl.Series(truths(name))
    covers = (pl.col("conf_low") <= truth) & (truth <= pl.col("conf_high"))
    found = analysis.tidy().select("std_error", error=pl.col("estimate") - truth, covers=covers).with_row_index("place")
    return [*found.to_dicts(), {"place": -1, "covers": analysis.tidy(joint=True).select(covers.all()).item()}]


def coverage(names, count, learner, rows):
    table = []
    for name in names:
        found = draws(f"doses_{name}@{learner}_{rows}", count, partial(one, name, learner, rows))
        figures = (
            found.drop_nulls("place")
            .group_by("place")
            .agg(pl.col("covers").mean(), bias=(pl.col("error").mean() / pl.col("error").std()).abs())
            .sort("place")
        )
        joint, *pointwise, slope = (f"{100 * share:.1f}" for share in figures["covers"])
        nulls = found["covers"].null_count()
        table.append([name, ", ".join(pointwise), joint, slope, f"{figures['bias'].max():.2f}", nulls])
    header = ["design", "at each dose, %", "all at once, %", "slope, %", "largest bias / sd", "nulls"]
    markdown(header, table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--learner", default="auto")
    parser.add_argument("--rows", type=int)
    options = parser.parse_args()
    coverage(options.designs, options.draws, options.learner, options.rows)
