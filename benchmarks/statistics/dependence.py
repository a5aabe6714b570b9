"""The coverage of `vcov="wild"` with few clusters, and of `serial=` with errors that are dependent in time.

python -m benchmarks.statistics.dependence [wild | serial] [draws] [part of a design's name]
"""

import sys
from functools import partial

import numpy as np
import polars as pl
from scipy import signal, special

from benchmarks.simulation import draws, records, summary
from benchmarks.tables import markdown
from dmlframe.estimands import DiD

EFFECT = 0.5


def clustered(rng, clusters, unequal=False, treated=None, louder=1.0, binary=False):
    """Half of all noise is the cluster's. `treated` clusters are treated whole, and their noise is `louder`."""
    sizes = np.geomspace(8, 120, clusters).astype(int) if unequal else np.full(clusters, 40)
    cluster = np.repeat(np.arange(clusters), sizes)
    x1, x2, dose, noise = rng.standard_normal((4, clusters))[:, cluster] + rng.standard_normal((4, len(cluster)))
    d = 0.5 * x1 + dose
    if treated:
        d = (rng.permutation(clusters) < treated)[cluster]
        noise *= np.where(d, louder, 1)
    elif binary:
        d = d > 0
    return pl.DataFrame({"g": cluster, "x1": x1, "x2": x2, "d": d, "y": EFFECT * d + x1 - 0.5 * x2 + noise})


def staggered(rng, units, treated):
    """Six periods, with two cohorts. Each unit's errors wander."""
    unit, time = np.indices((units, 6)).reshape(2, -1)
    d = (unit < treated) & (time >= 2 + 2 * (unit % 2))
    y = EFFECT * d + 0.3 * time + rng.standard_normal((units, 6)).cumsum(axis=1).ravel()
    return pl.DataFrame({"g": unit, "t": time, "d": d, "y": y})


def persistent(rng, rho, *shape):
    """Stationary AR(1) series of variance 1, along the last axis."""
    shocks = rng.standard_normal(shape)
    shocks[..., 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], shocks)


def series(rng, periods, rho, binary=False, units=1, trend=0.0, lasting=0.0):
    """Controls, treatment and error are AR(1). Units have as much again of their own, and `lasting` effects."""
    parts = persistent(rng, rho, 4, 1, periods)
    if units > 1:
        parts = (parts + persistent(rng, rho, 4, units, periods)) / np.sqrt(2)
        parts[2:] += lasting * rng.standard_normal((2, units, 1))
    (x1, x2, dose, noise), (unit, time) = parts.reshape(4, -1), np.indices((units, periods)).reshape(2, -1)
    drift = trend * (np.sin(5 * time / periods) + 2 * (time / periods) ** 2 - 0.8)
    d = 0.5 * x1 + drift + dose
    d = special.expit(0.5 * x1 + drift) > special.ndtr(dose / np.hypot(1, lasting)) if binary else d
    y = EFFECT * d + x1 - 0.5 * x2 + drift + noise
    frame = pl.DataFrame({"unit": unit, "x1": x1, "x2": x2, "d": d, "y": y, "t": time})
    return frame.with_columns(date=(pl.col("t") + 18_000).cast(pl.Date))


def one(make, options, rng):
    options = {"x": ["x1", "x2"], "learner": "ols", "n_jobs": 1} | options
    result = make(rng).dml.fit("y", "d", **options)
    rows = records(result, EFFECT)
    return [row | {"interval": kind} for row, kind in zip(rows, result["interval"], strict=True)]


def wild():
    options = {"cluster": "g", "vcov": "wild"}
    for unequal, sizes in enumerate(("equal", "unequal")):
        for count in (5, 8, 12, 20):
            make = partial(clustered, clusters=count, unequal=unequal)
            yield f"{count} {sizes} clusters", make, options | {"method": ["ols", "dml2"]}
        for count, treated, louder in ((10, 5, 1), (20, 5, 1), (20, 3, 1), (20, 3, 3)):
            make = partial(clustered, clusters=count, unequal=unequal, treated=treated, louder=louder)
            name = f"{treated} of {count} {sizes} clusters treated" + ", with 3 times the noise" * (louder > 1)
            yield name, make, options
        make = partial(clustered, clusters=12, unequal=unequal, binary=True)
        yield f"12 {sizes} clusters, 0-1 within them", make, options | {"learner": "lasso", "estimand": ["coef", "ate"]}
    for units, treated in ((12, 6), (20, 5), (20, 3)):
        make = partial(staggered, units=units, treated=treated)
        yield f"DiD, {treated} of {units} units treated", make, options | {"x": None, "estimand": DiD("g", "t")}
    make = partial(clustered, clusters=10, unequal=True)
    yield "10 unequal clusters, default learner", make, options | {"learner": "auto"}


def serial():
    options, arms = {"serial": "date"}, {"serial": "date", "learner": "lasso", "estimand": ["coef", "ate"]}
    for periods in (300, 2000):
        for rho in (0, 0.5, 0.8, 0.9):
            yield f"{periods} periods, AR {rho}", partial(series, periods=periods, rho=rho), options
    for periods, rho in ((300, 0), (300, 0.5), (300, 0.8), (300, 0.9), (2000, 0.9)):
        yield f"{periods} periods, AR {rho}, 0-1", partial(series, periods=periods, rho=rho, binary=True), arms
    yield "panel of 20 by 200, AR 0.8, 0-1", partial(series, periods=200, rho=0.8, binary=True, units=20), arms
    yield "panel of 30 by 20, AR 0.5", partial(series, periods=20, rho=0.5, units=30), options
    lasting = partial(series, periods=100, rho=0.8, units=30, lasting=1)
    yield "panel of 30 by 100, AR 0.8, units absorbed", lasting, options | {"absorb": "unit"}
    yield "panel of 30 by 100, AR 0.8, units as clusters", lasting, options | {"cluster": "unit"}
    default = options | {"learner": "auto"}
    yield "500 periods, AR 0.8, default learner", partial(series, periods=500, rho=0.8), default
    trending = partial(series, periods=500, rho=0.8, trend=1.5)
    yield "500 periods, AR 0.8, curved trend, default learner", trending, default | {"x": ["x1", "x2", "date"]}


def main(which=None, count=500, part=""):
    for study in (wild, serial):
        if which not in (None, study.__name__):
            continue
        table = []
        for name, make, options in study():
            if part in name:
                found = draws(name, int(count), partial(one, make, options))
                rows = summary(found, "method", "estimand")
                labels = ", ".join(rows["method" if "method" in options else "estimand"])
                covered = ", ".join(f"{share:.1%}" for share in rows["coverage"])
                bias = rows["bias"][int(rows["bias"].abs().arg_max() or 0)]
                kinds = ", ".join(f"{n} {kind}" for kind, n in found["interval"].value_counts(sort=True).rows())
                table.append([name, labels, covered, f"{bias:+.3f}", kinds])
        markdown(["Design", "Estimate", "Coverage", "Largest bias", "Intervals"], table)


if __name__ == "__main__":
    main(*sys.argv[1:])
