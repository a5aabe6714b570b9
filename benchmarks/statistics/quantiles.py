"""Quantile effects: coverage with the default learner.

    python -m benchmarks.statistics.quantiles [--draws 500] [--processes -1] [design ...]

Each design has an offer `z` that is as good as random given the controls, and a treatment `d` that people choose. One
draw gives the offer's quantile effects and tail means, and those of the treatment on the compliers.
"""

import argparse
import warnings
from functools import cache, partial

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.simulation import draws, records, summary
from benchmarks.tables import markdown
from dmlframe.estimands import QTE

LEVELS = (0.25, 0.5, 0.75, 0.9)
X = ["x1", "x2", "x3", "x4"]


def shift(rng, x, taste):
    """Normal outcomes, which the treatment moves and widens. Some take it without an offer."""
    mean, noise = x[0] + 0.5 * x[1] + 0.5 * taste, rng.standard_normal(len(taste))
    return 0.5 * x[0] - 0.3 * x[2], (taste > 1.2, taste > -1), (mean + noise, 1 + mean + 1.5 * noise)


def skewed(rng, x, taste):
    """Lognormal outcomes whose spread follows a control. A third are offered, and nobody else can take it."""
    logs = 0.4 * x[0] + 0.2 * taste + 0.4 * np.exp(0.3 * x[1].clip(-2, 2)) * rng.standard_normal(len(taste))
    return -0.7 + 0.4 * x[0] + 0.3 * x[1], (taste > np.inf, taste > -0.8), (np.exp(logs), np.exp(0.3 + 1.1 * logs))


def curved(rng, x, taste):
    """A curve and a step confound, the noise has long tails, and the effect is negative and varies."""
    bend = np.abs(x[0]) - 0.8 + 0.7 * (x[1] > 0)
    untreated = 1.5 * bend + 0.4 * taste + rng.standard_t(5, len(taste))
    return 0.8 * bend - 0.3, (taste > 1.5, taste > -1), (untreated, untreated - 1 + 0.5 * x[2])


def zeros(rng, x, taste):
    """Revenue, of which about half is zero. So the median lies at the edge of the mass."""
    wish, size = 0.6 * x[0] + 0.3 * taste + rng.standard_normal(len(taste)), rng.lognormal(0.3 * x[1], 0.6)
    return 0.4 * x[0], (taste > np.inf, taste > -1), ((wish > 0) * size, (wish > -0.2) * 1.2 * size)


def wages(rng, x, taste):
    """Wages in steps of 10 cents, of which a fifth are at the minimum."""
    logs = 2.4 + 0.3 * x[0] + 0.1 * taste + 0.35 * rng.standard_normal(len(taste))
    paid = tuple(np.maximum(np.exp(logs + rise), 7.25).round(1) for rise in (0, 0.1))
    return 0.5 * x[0], (taste > 1.2, taste > -1), paid


def counts(rng, x, taste):
    """Visits, about three on average."""
    rate = np.exp(1 + 0.3 * x[0] + 0.1 * taste)
    return 0.5 * x[0], (taste > 1.2, taste > -1), (rng.poisson(rate), rng.poisson(1.3 * rate))


DESIGNS = {each.__name__: each for each in (shift, skewed, curved, zeros, wages, counts)}
ROWS = 1000


def population(design, rng, rows):
    x, taste = rng.standard_normal((len(X), rows)), rng.standard_normal(rows)
    return x, *design(rng, x, taste)


@cache
def truth(design):
    """The offer's quantile effects and tail means, and then the compliers', from four million rows."""
    _, _, takes, outcomes = population(design, np.random.default_rng(0), 4_000_000)

    def measures(values):
        at = np.quantile(values, LEVELS, method="inverted_cdf")
        return np.r_[
            at, [q + np.maximum(values - q, 0).mean() / (1 - level) for q, level in zip(at, LEVELS, strict=True)]
        ]

    offered = [measures(np.where(taken, outcomes[1], outcomes[0])) for taken in takes]
    compliers = [measures(outcome[takes[1] & ~takes[0]]) for outcome in outcomes]
    return offered[1] - offered[0], compliers[1] - compliers[0]


def sample(design, rng, rows=ROWS):
    x, odds, takes, outcomes = population(design, rng, rows)
    z = rng.random(rows) < expit(odds)
    d = np.where(z, takes[1], takes[0])
    return pl.DataFrame(dict(zip(X, x, strict=True)) | {"z": z, "d": d, "y": np.where(d, outcomes[1], outcomes[0])})


def one(design, effects, rng):
    frame, found = sample(design, rng), []
    for whom, roles, true in zip(("all", "compliers"), ({"d": "z"}, {"d": "d", "z": "z"}), effects, strict=True):
        result = frame.dml.fit("y", x=X, estimand=[QTE(LEVELS), QTE(LEVELS, tail=True)], n_jobs=1, **roles)
        rows = records(result, true.round(9), whom=whom)
        found += [row | {"quantile": level} for row, level in zip(rows, result["quantile"], strict=True)]
    return found


def coverage(names, count, processes):
    rows = []
    for name in names:
        found = draws(f"quantiles_{name}", count, partial(one, DESIGNS[name], truth(DESIGNS[name])), processes)
        table = summary(found, "whom", "estimand", "quantile")
        for (whom, estimand), part in table.group_by("whom", "estimand", maintain_order=True):
            cells = [
                (f"{covered:.1%}" if answered else "none") + (f" ({refused} null)" if refused else "")
                for covered, answered, refused in part.select("coverage", "draws", "refused").rows()
            ]
            rows.append([name, whom, estimand, *cells, f"{(part['bias'].abs() / part['rmse']).max() or 0:.2f}"])
    markdown(["Design", "Of", "Estimand", *LEVELS, "Largest bias / RMSE"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    coverage(arguments.designs, arguments.draws, arguments.processes)
